"""Finds the rows that every derived table excludes, so that reports and packs omit them."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from copy import copy

import numpy as np

from cogspec.compiler.elaboration.declarations import get_design_factor
from cogspec.compiler.semantics.design_axes import Table
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.data.records import Indices
from cogspec.data.table import DataTable, Usage
from cogspec.errors import Span, SpecError
from cogspec.reporting.column_usage import isolate_usage
from cogspec.results import Result
from cogspec.session import Session
from cogspec.syntax import ast


class _RedactedFiles(SourceLoader):
    """`files`, with each key of `replacements` replaced. What is read through it is recorded separately."""

    def __init__(self, files: SourceLoader, replacements: Mapping[DataTable, DataTable]) -> None:
        vars(self).update(vars(files))
        self._replacements = replacements
        self.copies: dict[DataTable, DataTable] = {}  # by original

    def load_table(self, node: ast.Table | ast.Matrix, source: ast.Literal | Span, name: str) -> DataTable:
        original = super().load_table(node, source, name)
        if original not in self.copies:
            self.copies[original] = copy(self._replacements.get(original, original))
            self.copies[original].usage = Usage()
        return self.copies[original]


def redact_excluded_rows(session: Session, results: Mapping[str, Result], inline_only: bool = False) -> None:
    """Set `usage.redacted` on each table of `session` whose excluded rows don't affect `results`.

    Those rows are dropped or, if a condition needs them, as `!= practice` needs its label, reduced to the
    columns that conditions read. `inline_only` restricts this to the tables written in the spec.
    """
    files = _RedactedFiles(session.files, {})
    selections = _find_selected_rows(isolate_usage(session, files))
    accepted: dict[DataTable, DataTable] = {}
    for table, isolated in files.copies.items():
        if isolated not in selections or (inline_only and not table.segments[0].dialect.is_inline):
            continue
        rows = np.unique(np.concatenate(selections[isolated]))
        if len(rows) == len(table):
            continue
        for candidate in (table.select_rows(rows), table.mask_other_rows(rows, isolated.usage)):
            if _is_reproduced(session, accepted | {table: candidate}, results):
                accepted[table] = table.usage.redacted = candidate
                break


def _find_selected_rows(session: Session) -> dict[DataTable, list[Indices]]:
    """Return the row indices that each derived table of `session` selects, by its parent's data."""
    selections: dict[DataTable, list[Indices]] = defaultdict(list)
    for binding in (binding for scope in session.model.module_scopes for binding in scope.names.values()):
        if isinstance(binding, Binding) and isinstance(binding.node, ast.Table) and binding.node.row_filter:
            with suppress(SpecError), session.locate_errors(None):  # no result reads an invalid table
                table = get_design_factor(session.model.make_frame(), binding)
                if isinstance(table, Table) and table.selection:
                    selections[table.selection.parent.data].append(table.selection.row_indices)
    return selections


def _is_reproduced(session: Session, tables: Mapping[DataTable, DataTable], expected: Mapping[str, Result]) -> bool:
    """Return whether `session` gives the `expected` results, apart from row labels, with `tables` replaced."""

    def serialize_rows(results: Mapping[str, Result]) -> str:
        return repr({name: [{**row, "at": None} for row in result.rows] for name, result in results.items()})

    try:
        actual = isolate_usage(session, _RedactedFiles(session.files, tables)).run_statements()
        return serialize_rows(actual) == serialize_rows(expected)
    except SpecError:
        return False
