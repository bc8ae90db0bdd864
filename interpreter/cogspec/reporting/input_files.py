"""The files that a spec reads, which no output may replace and only some outputs may embed."""

import os
from collections.abc import Iterable
from pathlib import Path

from cogspec.compiler.semantics.scopes import Binding, FailureDeclaration, PrefixDeclaration, Scope
from cogspec.data.network_builder import NetworkNode
from cogspec.errors import FileError
from cogspec.session import Session
from cogspec.syntax import ast
from cogspec.syntax.traversal import find_path_literals


def list_named_files(session: Session) -> dict[Path, ast.Literal]:
    """Map each file that `session` or one of its modules names, read yet or not, to the literal that does so."""
    statements = [
        guarded.node
        for scope in session.model.module_scopes
        for owner in (scope, *scope.names.values(), *scope.functions.values())
        if isinstance(owner, Scope | Binding)
        for guarded in owner.statements
        if not isinstance(guarded.node, NetworkNode | FailureDeclaration | PrefixDeclaration | ast.Name)
    ]
    return {path: literal for literal in find_path_literals(statements) for path in session.files.find_paths(literal)}


def list_input_paths(session: Session) -> list[Path]:
    """Return the absolute paths of the source file of `session` and of every file that it names."""
    source_paths = {Path(statement.span.source.name) for statement in session.statements}
    return [path.absolute() for path in (*source_paths, *list_named_files(session))]


def check_embeddable(session: Session, include: Iterable[str | os.PathLike[str]]) -> None:
    """Raise unless each file that `session` names is in its directory, the current one, or one of `include`.

    Otherwise an untrusted spec could copy a private file into a report or pack that is returned to its author.
    """
    include = [include] if isinstance(include, str | os.PathLike) else include
    included = [Path(os.path.expanduser(root)) for root in include]
    roots = [_resolve_path(root) for root in (session.files.directory, Path(), *included)]
    for path, literal in list_named_files(session).items():
        target = _resolve_path(path)
        relative_paths = [target.relative_to(root) for root in roots if target.is_relative_to(root)]
        if os.path.exists(target) and all(map(_is_hidden, relative_paths)):
            cause = (
                "is hidden or in a hidden directory"
                if relative_paths
                else "is outside both the spec's directory and the current one"
            )
            subject = f"`{path}`" if target == Path(os.path.abspath(path)) else f"`{path}`, a link to `{target}`,"
            hint = f"To share its contents, add `--include {path}`, or `include=` in Python."
            raise FileError(literal.span, f"{subject} {cause}", hint)


def _resolve_path(path: str | os.PathLike[str]) -> Path:
    """Follow symbolic links in `path`. An impossible file name is left for its reader to report."""
    return Path(os.path.realpath(path) if "\0" not in str(path) else path)


def _is_hidden(relative_path: Path) -> bool:
    return any(part.startswith(".") for part in relative_path.parts)
