"""The source text, file name and library versions that reports and packs record."""

from collections.abc import Iterable, Sequence
from pathlib import Path
lazy from importlib.metadata import version
lazy from platform import python_version

from cogspec.errors import Span
from cogspec.syntax import ast


def get_source_text(statements: Sequence[ast.Statement]) -> str:
    """Return the source of `statements`, with comments. In the REPL only the last span has the complete text."""
    return statements[-1].span.source.text if statements else ""


def get_source_file_name(statements: Sequence[ast.Statement]) -> str:
    """Return the base name of the .cog file that `statements` came from."""
    names = [Path(statement.span.source.name).name for statement in statements]
    return next((name for name in names if name.endswith(".cog")), "model.cog")


def get_versions() -> dict[str, str]:
    return {name: version(name) for name in ("cogspec", "numpy", "sympy")} | {"Python": python_version()}


def replace_spans(text: str, replacements: Iterable[tuple[Span, str]]) -> str:
    """Return `text` with each of the disjoint spans in `replacements` replaced."""
    for span, replacement in sorted(replacements, key=lambda pair: -pair[0].start):
        text = text[: span.start] + replacement + text[span.end :]
    return text
