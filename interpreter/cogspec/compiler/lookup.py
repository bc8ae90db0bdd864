"""Looks up names that are passed from Python, the command line or a REPL command."""

from collections.abc import Collection

from cogspec.compiler.model import Model
from cogspec.compiler.semantics.scopes import Binding
from cogspec.errors import UsageError, format_list, suggest_name


def require_known_name(name: str, known_names: Collection[str], kind: str) -> None:
    if name not in known_names:
        hint = suggest_name(str(name), known_names) or f"It has {format_list(known_names, 20) or 'none'}."
        raise UsageError(None, f"the spec has no {kind} `{name}`", hint)


def find_declarations[N](model: Model, *node_types: type[N]) -> dict[str, Binding[N]]:
    """Return the top-level bindings of `model` with one of `node_types`, keyed by qualified name."""
    return {binding.scope.prefix + binding.name: binding for binding in model.iterate_declarations(*node_types)}
