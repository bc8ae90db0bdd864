"""Simulation of fits whose predictions read their own responses, such as a learner that chooses."""
