"""Files to tables, matrices and networks."""
