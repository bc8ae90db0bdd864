"""Plots of queries, sweeps and fits."""
