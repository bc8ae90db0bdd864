"""Maximum likelihood estimation, model comparison, simulation and experimental design."""
