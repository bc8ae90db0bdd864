"""Checks on one fit: identifiability, intervals, cross-validation and data dependencies."""
