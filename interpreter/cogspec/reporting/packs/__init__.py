"""Packs: archives of a spec with its data and results."""
