"""Elaborates the deterministic language to IR."""
