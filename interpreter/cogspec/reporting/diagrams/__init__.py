"""Diagrams and exports of a spec's network."""
