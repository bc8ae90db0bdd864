"""`beliefs`, `why` and `describe`."""
