"""Binds the arguments of a call to the formal parameters of a function or a template."""

from collections.abc import Sequence

from cogspec.errors import Span, SpecTypeError, format_list, suggest_name
from cogspec.syntax import ast


def bind_arguments(
    name: str, formals: Sequence[str], required_count: int, arguments: Sequence[ast.Argument], span: Span
) -> dict[str, ast.Expression]:
    """Map `formals` to `arguments` in a call of `name`. The first `required_count` formals must be bound."""
    signature = f"`{name}({', '.join(formals)})`"
    bound: dict[str, ast.Expression] = {}
    for index, argument in enumerate(arguments):
        if argument.loops:
            raise SpecTypeError(argument.span, f"{signature} takes no `for`", "Put the loop in braces to pass a set.")
        if argument.key is None and index >= len(formals):
            message = f"{signature} takes {len(formals)} argument{'s' * (len(formals) != 1)}, not {len(arguments)}"
            raise SpecTypeError(argument.span, message)
        formal = formals[index] if argument.key is None else argument.key.span.text
        if formal not in formals:
            raise SpecTypeError(argument.span, f"{signature} has no argument `{formal}`", suggest_name(formal, formals))
        if formal in bound:
            raise SpecTypeError(argument.span, f"{signature} is given `{formal}` twice")
        bound[formal] = argument.value
    if missing := [f"`{formal}`" for formal in formals[:required_count] if formal not in bound]:
        raise SpecTypeError(span, f"{signature} also needs {format_list(missing)}")
    return bound


def bind_builtin_arguments(node: ast.Call, *formals: str) -> list[ast.Expression]:
    """Return the arguments of the call `node` in the order of `formals`, all of which are required."""
    name = node.function.span.text
    if node.given or node.over:
        raise SpecTypeError(node.span, f"`{name}` takes neither `|` nor `over`")
    bound = bind_arguments(name, formals, len(formals), node.arguments, node.span)
    return [bound[formal] for formal in formals]


def bind_definition_arguments(
    definition: ast.Def | ast.Model, arguments: Sequence[ast.Argument], span: Span
) -> dict[str, ast.Expression]:
    """Map the formals of `definition` to `arguments`. A formal with a default may be left unbound."""
    names = [formal.name.text for formal in definition.formals]
    bound = bind_arguments(definition.name.text, names, 0, arguments, span)
    required = [formal.name.text for formal in definition.formals if formal.default is None]
    if missing := [f"`{name}`" for name in required if name not in bound]:
        raise SpecTypeError(span, f"`{definition.name.text}({', '.join(names)})` also needs {format_list(missing)}")
    return bound
