"""Exact inference by variable elimination: a rewrite from IR with random variables to IR without."""
