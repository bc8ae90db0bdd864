"""Exact algebra on the scalar IR: closed forms for `derive`, and proofs for `prove`."""
