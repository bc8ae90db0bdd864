"""Numeric queries, claims and compiled functions."""
