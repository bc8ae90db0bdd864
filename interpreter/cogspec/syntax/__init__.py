"""The lexer, the parser and the AST."""
