"""Integrates over continuous variables by discretizing them."""
