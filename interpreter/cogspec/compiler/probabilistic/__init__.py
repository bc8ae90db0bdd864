"""Elaborates distributions, random variables, edges and queries to IR."""
