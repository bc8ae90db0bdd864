"""Translation of the scalar IR to a compact SymPy expression and its domain."""
