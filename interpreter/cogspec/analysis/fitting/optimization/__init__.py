"""Global maximization of a log likelihood, for many problems at once."""
