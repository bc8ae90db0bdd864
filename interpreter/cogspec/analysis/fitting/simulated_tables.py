"""A spec's input tables, with simulated data sets in place of the recorded responses."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cogspec.compiler.fit_statements import resolve_fit_statement
from cogspec.compiler.model import Model
from cogspec.compiler.responses import find_base_fit
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.data.cell_parser import Cell, Text
from cogspec.data.records import Indices
from cogspec.data.table import Column, DataTable, ParsedColumn, Usage
from cogspec.errors import Span, UnsupportedError
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse_expression

BLANK_COLUMN, _DATA_SET_COLUMN = Text("simulated blank"), Text("simulated data set")


class SimulatedFiles(SourceLoader):
    """`files`, in which `table` is repeated `data_set_count` times and has `columns`, by index, in place of its own.

    If it is repeated, it gains a column that numbers the data sets. Otherwise, `columns` may add `BLANK_COLUMN`.
    """

    def __init__(
        self, files: SourceLoader, table: DataTable, columns: Mapping[int, Column], data_set_count: int = 1
    ) -> None:
        vars(self).update(vars(files))
        self._files, self._original, self.data_set_count = files, table, data_set_count
        self._simulated = _SimulatedTable(table, columns, data_set_count)
        self._selections: dict[object, DataTable] = {}  # the shared cache would keep every simulated table alive

    def group_by_data_set(self, model: Model, binding: Binding) -> None:
        """Extend the `by` of the fit `binding` in `model`, so that no group spans two data sets."""
        if self.data_set_count > 1:
            base, table = find_base_fit(model, binding), resolve_fit_statement(model, binding).table
            key = make_column_reference(base.node.span, table.name, _DATA_SET_COLUMN)
            base.replace_node(base.node._replace(by=(*base.node.by, key)))

    def resolve_path(self, literal: ast.Literal) -> Path:
        return self._files.resolve_path(literal)  # a pack's files resolve paths differently

    def load_table(self, node: ast.Table | ast.Matrix, source: ast.Literal | Span, name: str) -> DataTable:
        table = self._files.load_table(node, source, name)
        if table is self._original:
            return self._simulated
        if not _list_origins(table).isdisjoint(_list_origins(self._original)):
            message = f"`{name}` reads the file of the simulated responses again, and would keep the recorded ones"
            raise UnsupportedError(node.span, message, "Derive it from the fit's table, using `where`.")
        return table

    def select_rows(self, table: DataTable, row_indices: Indices) -> DataTable:
        key = table, row_indices.tobytes()
        if key not in self._selections:
            self._selections[key] = table.select_rows(row_indices)
        return self._selections[key]


class _SimulatedTable(DataTable):
    def __init__(self, original: DataTable, columns: Mapping[int, Column], data_set_count: int) -> None:
        vars(self).update(vars(original))
        vars(self).pop("_row_offsets", None)
        self.segments, self._field_indices = self.segments * data_set_count, self._field_indices * data_set_count
        self._parsed_columns = {}
        self._original, self._columns = original, dict(columns)
        self._rows = np.arange(len(original) * data_set_count)  # into `_columns`
        if data_set_count > 1:
            self._columns[len(self.names)] = tuple(range(data_set_count)), self._rows // len(original)
        if len(self.names) in self._columns:
            self.usage = Usage()  # the original has no such column to record
            self.names = (*self.names, _DATA_SET_COLUMN if data_set_count > 1 else BLANK_COLUMN)

    def select_rows(self, row_indices: Indices) -> DataTable:
        table = super().select_rows(row_indices)
        assert isinstance(table, _SimulatedTable)
        table._rows = self._rows[row_indices]
        return table

    def _parse_column(self, column_index: int) -> ParsedColumn:
        if column_index in self._columns:
            cells, codes = self._columns[column_index]
            # Unused labels stay, or comparing with an option that was never chosen would count as a misspelling.
            used, codes = _drop_unused_cells(cells, codes[self._rows])
            return ParsedColumn((tuple(dict.fromkeys([*used, *filter(_is_label, cells)])), codes), None)
        if len(self._rows) % len(self._original):  # a selection of rows, whose columns are typed anew
            return super()._parse_column(column_index)
        (cells, codes), error = self._original.parse_column(column_index)
        return ParsedColumn(_drop_unused_cells(cells, codes[self._rows % len(self._original)]), error)


def make_column_reference(span: Span, table_name: str, column: str) -> ast.Member:
    return ast.Member(span, parse_expression(make_source("<expression>", table_name)), ast.Name(span, column))


def _drop_unused_cells(cells: Sequence[Cell], codes: Indices) -> Column:
    """Return the `cells` that `codes` select, in order of first appearance, with the new code of each row."""
    used, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    return tuple([cells[code] for code in used[order].tolist()]), np.argsort(order)[inverse]


def _is_label(cell: Cell) -> bool:
    return isinstance(cell, str)


def _list_origins(table: DataTable) -> set[tuple[Path, str | None]]:
    return {(segment.path, segment.sheet) for segment in table.segments if segment.path}
