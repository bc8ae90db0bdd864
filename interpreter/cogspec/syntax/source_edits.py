"""Edits to the source text of a spec, which preserve all other text, including comments."""

import os
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cogspec.errors import Source, Span, SpecError
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse, parse_entry
from cogspec.syntax.traversal import find_path_literals, find_referenced_names


class Entry(NamedTuple):
    """A statement with its comments."""

    node: ast.Statement
    leading_comment: str
    trailing_comment: str

    @property
    def text(self) -> str:
        return f"{self.leading_comment}{self.node.span.text}{self.trailing_comment}\n"


class Leaf(NamedTuple):
    """A statement other than a `when`, with the conditions of the enclosing `when` blocks."""

    node: ast.Statement
    conditions: frozenset[str]


class Revision(NamedTuple):
    text: str
    entry_ranges: list[range]  # the offsets of each entry in `text`
    replaced: list[ast.Statement]


class Document:
    def __init__(self, text: str, name: str = "<repl>", previous: Document | None = None) -> None:
        """Parse `text`. If it extends the text of `previous`, only the appended part is parsed."""
        self.source: Source = make_source(name, text if not text or text.endswith("\n") else f"{text}\n")
        self.text: str = self.source.text
        self.statements: tuple[ast.Statement, ...]
        if previous and previous.source.name == name and self.text.startswith(previous.text):
            self.statements = previous.statements + parse(self.source, len(previous.text))
        else:
            self.statements = parse(self.source)

    def find_statements(self, reference: str) -> list[ast.Statement]:
        """Return the statements that `reference`, such as `w`, `C -> E` or `use testimony`, names under any `when`."""
        is_edge = "->" in reference or "-|" in reference
        expected_edge = _parse_edge(reference) if is_edge else None

        def is_match(node: ast.Statement) -> bool:
            if isinstance(node, ast.Edge):
                return expected_edge is not None and _get_endpoints(node) == _get_endpoints(expected_edge)
            return get_statement_name(node).split() == reference.split()

        return [leaf.node for leaf in iterate_leaves(self.statements) if is_match(leaf.node)]

    def insert_entries(self, entries: Sequence[Entry]) -> Revision:
        """Insert each of `entries` at the statement that it redefines, preserving factor order, or at the end."""
        leaves_by_key: dict[Hashable, list[tuple[Leaf, int]]] = {}
        for index, entry in enumerate(entries):
            for leaf in iterate_leaves([entry.node]):
                leaves_by_key.setdefault(get_statement_key(leaf.node), []).append((leaf, index))
        text, copied_offset = "", 0
        entry_ranges: dict[int, range] = {}
        replaced: list[ast.Statement] = []

        def append_entry(index: int, old_comment: str = "") -> None:
            nonlocal text
            node, leading_comment, trailing_comment = entries[index]
            start, text = len(text), f"{text}{leading_comment}{node.span.text}{trailing_comment or old_comment}\n"
            entry_ranges[index] = range(start, len(text))

        for statement in self.statements:
            redefined = [
                (old.node, index)
                for old in iterate_leaves([statement])
                for new, index in leaves_by_key.get(get_statement_key(old.node), ())
                if _has_overlapping_conditions(old, new)
            ]
            if redefined:
                removed = list({id(node): node for node, _ in redefined}.values())
                replaced += removed
                start, end = _get_line_bounds(statement.span)
                remainder = _apply_edits(self.text, _find_deletions([statement], removed), start, end)
                text, copied_offset = text + self.text[copied_offset:start] + remainder, end
                comment = "" if remainder else self.text[statement.span.end : end].rstrip()
                for index in sorted({index for _, index in redefined} - entry_ranges.keys()):
                    append_entry(index, comment)
        text += self.text[copied_offset:]
        for index in sorted(set(range(len(entries))) - entry_ranges.keys()):
            append_entry(index)
        return Revision(text, [entry_ranges[index] for index in range(len(entries))], replaced)

    def remove_statements(self, removed: Sequence[ast.Statement]) -> str:
        return _apply_edits(self.text, _find_deletions(self.statements, removed))

    def replace_parameter_values(self, values: dict[str, str]) -> str:
        """Return the text with the parameter `values` replaced, preserving bounds and comments."""
        declared = [statement for statement in self.statements if isinstance(statement, ast.Param)]
        return _apply_edits(
            self.text,
            [
                (parameter.value.span.start, parameter.value.span.end, values[parameter.name.text])
                for parameter in declared
                if parameter.name.text in values
            ],
        )

    def relocate_paths(self, origin: Path, destination: Path, copied: Container[str] = ()) -> str:
        """Return the text with paths relative to `destination`, not `origin`. A path in `copied` names its copy."""
        if os.path.abspath(origin) == os.path.abspath(destination) and not copied:
            return self.text
        edits = []
        for literal in find_path_literals(self.statements):
            if not os.path.isabs(old_path := str(literal.value).replace("\\", "/")):
                path = Path(os.path.relpath(origin / old_path, destination))
                new_path = path.name if old_path in copied else path.as_posix()
                edits.append((literal.span.start, literal.span.end, f'"{new_path}"'))
        return _apply_edits(self.text, edits)


def split_comments(source: Source, statements: Sequence[ast.Statement]) -> tuple[list[Entry], str]:
    """Return `statements` with their comments, and the comment lines after the last statement."""
    entries, position = [], 0
    for statement in statements:
        start, end = _get_line_bounds(statement.span)
        entries.append(Entry(statement, source.text[position:start], source.text[statement.span.end : end].rstrip()))
        position = end
    remainder = source.text[position:].strip()
    return entries, remainder and f"{remainder}\n"


def is_redefinition(new: ast.Statement, old: ast.Statement) -> bool:
    return any(
        get_statement_key(new_leaf.node) == get_statement_key(old_leaf.node)
        and _has_overlapping_conditions(new_leaf, old_leaf)
        for new_leaf in iterate_leaves([new])
        for old_leaf in iterate_leaves([old])
    )


def iterate_leaves(statements: Iterable[ast.Statement], conditions: frozenset[str] = frozenset()) -> Iterator[Leaf]:
    for node in statements:
        if isinstance(node, ast.When):
            yield from iterate_leaves(node.statements, conditions | {_normalize_text(node.condition)})
        else:
            yield Leaf(node, conditions)


def get_statement_name(node: ast.Statement) -> str:
    """Return the name of `node` in messages, and in `:show` and `:remove`."""
    match node:
        case ast.Edge():
            return f"{node.cause.span.text} {'-|' if node.is_preventive else '->'} {_format_endpoint(node.effect)}"
        case ast.When():
            return f"when {node.condition.span.text}"
        case ast.Agency():
            return "agency"
        case ast.Compare():
            return "compare"
        case ast.Plot():
            return f"plot {node.subject.text}"
        case ast.Use():
            return f"use {node.target.span.text}"
    return node.name.text


def get_source_excerpt(node: ast.Statement) -> str:
    """Return the source lines of `node`, with the comment lines directly above them."""
    text, (start, end) = node.span.source.text, _get_line_bounds(node.span)
    while start and text[(line_start := text.rfind("\n", 0, start - 1) + 1) : start].lstrip().startswith("#"):
        start = line_start
    return text[start:end].rstrip()


def find_incident_edges(document: Document, variable: str) -> list[ast.Edge]:
    edges = [leaf.node for leaf in iterate_leaves(document.statements) if isinstance(leaf.node, ast.Edge)]
    return [
        edge
        for edge in edges
        if any(name.text == variable for name in find_referenced_names((edge.cause, edge.effect)))
    ]


def get_statement_key(node: ast.Statement) -> Hashable:
    """Return the key of `node`. A later statement with the same key redefines it."""
    match node:
        case ast.Def() | ast.Model():
            return "called", node.name.text
        case ast.Edge():
            return _get_endpoints(node), node.loops and _normalize_text(node.loops)
        case ast.Compare():
            return "compare", *(fit.text for fit in node.fits)
        case ast.Use(prefix=ast.Name() as prefix):
            return "value", prefix.text
    return "value" if isinstance(node, ast.Declaration) else "other", get_statement_name(node)


def _has_overlapping_conditions(first: Leaf, second: Leaf) -> bool:
    return first.conditions <= second.conditions or second.conditions <= first.conditions


def _get_endpoints(edge: ast.Edge) -> Hashable:
    return edge.is_preventive, _normalize_text(edge.cause), _normalize_text(edge.effect)


def _parse_edge(reference: str) -> ast.Edge | None:
    """Parse `reference` as an edge, whose strength is optional."""
    for text in (f"{reference} : 1", reference):
        try:
            match parse_entry(make_source("<repl>", text)):
                case (ast.Edge() as edge,):
                    return edge
        except SpecError:
            continue
    return None


def _format_endpoint(end: ast.Expression) -> str:
    return f"({end.span.text})" if isinstance(end, ast.Link) else end.span.text


def _normalize_text(node: ast.Expression | ast.Comprehension) -> str:
    return "".join(node.span.text.split()).replace("==", "=")


def _get_line_bounds(span: Span) -> tuple[int, int]:
    text = span.source.text
    return text.rfind("\n", 0, span.start) + 1, text.find("\n", span.end) + 1 or len(text)


def _find_deletions(
    statements: Iterable[ast.Statement], removed: Sequence[ast.Statement]
) -> Iterator[tuple[int, int, str]]:
    """Yield the edits that delete `removed`. A `when` is deleted with its last statement."""
    for node in statements:
        is_removed = [any(leaf.node is statement for statement in removed) for leaf in iterate_leaves([node])]
        if is_removed and all(is_removed):
            text, (start, end) = node.span.source.text, _get_line_bounds(node.span)
            has_own_line = not text[start : node.span.start].strip() and text[node.span.end : end].strip()[:1] in "#"
            yield (start, end, "") if has_own_line else (node.span.start, node.span.end, "")
        elif isinstance(node, ast.When):
            yield from _find_deletions(node.statements, removed)


def _apply_edits(text: str, edits: Iterable[tuple[int, int, str]], start: int = 0, end: int | None = None) -> str:
    pieces = []
    for first, last, replacement in edits:
        pieces += [text[start:first], replacement]
        start = last
    return "".join(pieces) + text[start:end]
