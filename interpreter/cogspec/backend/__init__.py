"""Compiles IR for evaluation at many parameter points."""
