"""Presentations of a loaded spec: explanations, plots, diagrams, reports and packs."""
