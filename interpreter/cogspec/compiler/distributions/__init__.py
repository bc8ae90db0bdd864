"""Probability distributions of variables and responses. They depend on the IR, and not on the elaborator."""
