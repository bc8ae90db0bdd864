"""A spec's input tables with some cells replaced, to test what depends on those cells."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cogspec.compiler.elaboration.declarations import get_design_factor
from cogspec.compiler.model import Model
from cogspec.compiler.semantics.design_axes import RowSelection, Table
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.data.cell_parser import Cell, get_cell_key
from cogspec.data.records import Indices
from cogspec.data.table import DataTable, ParsedColumn, Usage
from cogspec.errors import Span
from cogspec.syntax import ast


class Perturbation(NamedTuple):
    """The rows at `row_indices` of one column of `table` take the `cells` that `codes` select."""

    table: DataTable
    column_index: int
    row_indices: Indices
    cells: Sequence[Cell]
    codes: Indices


class PerturbedFiles(SourceLoader):
    """`files`, with `perturbation` applied to every table that holds the same cells.

    Columns that are read through it are not recorded as read by the spec.
    """

    def __init__(self, files: SourceLoader, perturbation: Perturbation | None = None) -> None:
        vars(self).update(vars(files))
        self._files, self._perturbation = files, perturbation

    def resolve_path(self, literal: ast.Literal) -> Path:
        return self._files.resolve_path(literal)  # a pack's files resolve paths differently

    def load_table(self, node: ast.Table | ast.Matrix, source: ast.Literal | Span, name: str) -> DataTable:
        return _PerturbedTable(super().load_table(node, source, name), self._perturbation)

    def select_rows(self, table: DataTable, row_indices: Indices) -> DataTable:
        assert isinstance(table, _PerturbedTable)
        return _PerturbedTable(super().select_rows(table.original, row_indices), self._perturbation)


def copy_row_selection(model: Model, table: Table) -> Table | None:
    """Declare `table` in the unused `model` with the same rows, even if its `where` reads perturbed cells."""
    if not isinstance(binding := model.main.names.get(table.name), Binding):
        return None
    if table.selection and (parent := copy_row_selection(model, table.selection.parent)):
        selection = RowSelection(parent, table.selection.row_indices)
        data = model.files.select_rows(parent.data, selection.row_indices)
        binding.cache = Table(model.design, table.name, data, table.order, selection)
    copied = get_design_factor(model.make_frame(), binding)
    assert isinstance(copied, Table)
    return copied


class _PerturbedTable(DataTable):
    def __init__(self, original: DataTable, perturbation: Perturbation | None) -> None:
        vars(self).update(vars(original))
        self.original, self.usage = original, Usage()
        self._replaced_columns: dict[int, ParsedColumn] = {}
        if perturbation and (name := perturbation.table.names[perturbation.column_index]) in self.names:
            index = self.names.index(name)
            self._replaced_columns[index] = _perturb_column(original, index, perturbation)

    def parse_column(self, column_index: int) -> ParsedColumn:
        return self._replaced_columns.get(column_index) or self.original.parse_column(column_index)


def _perturb_column(table: DataTable, column_index: int, perturbation: Perturbation) -> ParsedColumn:
    """Return the column at `column_index` of `table`, with `perturbation` in the rows that they share."""
    (cells, codes), error = table.parse_column(column_index)
    source_cells, source_codes = perturbation.table.read_column(perturbation.column_index)
    if cells == source_cells and np.array_equal(codes, source_codes):  # the same table, or a copy of it
        rows, new_codes = perturbation.row_indices, perturbation.codes
    else:
        keys, source_keys = _make_record_keys(table, perturbation.table)
        _, rows, shared = np.intersect1d(keys, source_keys[perturbation.row_indices], return_indices=True)
        new_codes = perturbation.codes[shared]
    if len(rows):
        cells_by_key = {get_cell_key(cell): cell for cell in (*cells, *perturbation.cells)}
        code_of_key = {key: code for code, key in enumerate(cells_by_key)}
        cells, codes = tuple(cells_by_key.values()), codes.copy()
        codes[rows] = np.array([code_of_key[get_cell_key(cell)] for cell in perturbation.cells])[new_codes]
    return ParsedColumn((cells, codes), error)


def _make_record_keys(*tables: DataTable) -> list[Indices]:
    """Return a key for each row of each of `tables`. Rows from the same record of a file have equal keys."""
    offsets: dict[Hashable, int] = {}
    return [
        np.concatenate(
            [
                segment.row_indices
                + offsets.setdefault((segment.path or id(segment.records), segment.sheet), len(offsets) << 32)
                for segment in table.segments
            ]
        )
        for table in tables
    ]
