"""Compile-time values, scopes, modules and name resolution."""
