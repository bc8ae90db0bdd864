"""Searches of a syntax tree for names, statements and path literals."""

from collections.abc import Iterable, Iterator

from cogspec.errors import Span
from cogspec.syntax import ast


def find_referenced_names(tree: object) -> Iterator[ast.Name]:
    """Yield the names that `tree` reads as values, which excludes function, member and argument names."""
    pending = [tree]
    while pending:
        match node := pending.pop():
            case ast.Name():
                yield node
            case ast.Member():
                pending.append(node.owner)
            case ast.Call():
                pending += [node.arguments, node.given, node.over]
            case ast.Argument():
                pending += [node.value, node.loops]
            case tuple() if not isinstance(node, Span):
                pending += node


def find_all_names(tree: object) -> Iterator[ast.Name]:
    """Yield every name in `tree`, including those that `find_referenced_names` omits."""
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), ast.Name):
            yield node
        elif isinstance(node, tuple) and not isinstance(node, Span):
            pending += node


def walk_statements(statements: Iterable[ast.Statement]) -> Iterator[ast.Statement]:
    """Yield `statements`, and those nested in their blocks."""
    for statement in statements:
        yield statement
        if isinstance(statement, ast.When | ast.Model | ast.Def):
            yield from walk_statements(statement.statements)


def find_path_literals(statements: Iterable[ast.Statement]) -> Iterator[ast.Literal]:
    for statement in walk_statements(statements):
        match statement:
            case (
                ast.Table(path=ast.Literal(value=str()) as path)
                | ast.Use(target=ast.Literal(value=str()) as path)
                | ast.Matrix(origin=ast.Columns(columns=(ast.Literal(value=str()) as path,)))
                | ast.Category(origin=ast.Columns(columns=(ast.Literal(value=str()) as path,)))
            ):
                yield path
