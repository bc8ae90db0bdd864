"""Information criteria and likelihood-ratio tests."""
