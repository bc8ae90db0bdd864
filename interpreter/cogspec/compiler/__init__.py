"""Compiles the AST to IR. `dispatch` maps each AST node type to its elaborator."""
