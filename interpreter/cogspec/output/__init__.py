"""Writes results as terminal tables, CSV, JSON, HTML and LaTeX."""
