"""Loads labelled matrices from wide or long tables, or from entries listed in a spec."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from cogspec.data.cell_parser import Cell, Text, get_cell_key, is_number, parse_cell
from cogspec.data.segment import HEADER
from cogspec.data.table import DataTable
from cogspec.errors import DataError, SizeLimitError, Span

MAX_CELLS = 25_000_000

_SHAPE_HINT = "A matrix has a label for each row and numbers after it, or three columns: row, column, value."
_DUPLICATE_HINT = "Keep one of the two, or choose among a table's rows: `= t.a, t.b, t.value where condition`."


class LabelledMatrix[L = Cell](NamedTuple):
    rows: tuple[L, ...]
    columns: tuple[L, ...]
    values: NDArray[np.float64]  # NaN where a cell is blank or unlisted
    is_listed: NDArray[np.bool_]  # false only where the source has no entry at all


def load_matrix(table: DataTable, kind: str = "features") -> LabelledMatrix:
    """Load the matrix in the wide or long `table`. `kind` is the keyword that declares it."""
    if len(table.names) < 2 or not len(table):
        raise DataError(table.get_span(HEADER, 0), "this table holds no matrix", _SHAPE_HINT)
    if _is_long_format(table):
        return _load_long_format(table)
    table.usage.column_indices.update(range(len(table.names)))
    has_header, is_square = table.options.header != 0, kind != "features"
    # Without row labels, a square matrix has as many rows as the table has columns.
    has_row_labels = _has_labels(table, 0) or not table.names[0]
    has_row_labels |= has_header and not (is_square and len(table) == len(table.names))
    indices = range(has_row_labels, len(table.names))
    values = np.column_stack([_get_numbers(table, index) for index in indices])
    columns: Sequence[Cell] = range(1, len(indices) + 1)
    if has_header:
        columns = [_get_column_label(table, index) for index in indices]
    rows = columns if has_header else range(1, len(table) + 1)
    if has_row_labels:
        rows = _get_row_labels(table, columns)
        columns = rows if is_square and not has_header and len(rows) == len(columns) else columns
    _check_unique(rows, "row", lambda index: table.get_span(index, 0))
    _check_unique(columns, "column", lambda index: table.get_span(HEADER, indices[index]))
    if is_square:
        columns = _match_column_labels(rows, columns)
    if kind == "similarity":
        _check_same_labels(rows, columns, lambda index: table.get_span(HEADER, indices[index]))
    return LabelledMatrix(tuple(rows), tuple(columns), values, np.ones(values.shape, np.bool_))


def build_matrix[L](entries: Iterable[tuple[L, L, float]], get_span: Callable[[int], Span]) -> LabelledMatrix[L]:
    """Build a matrix from (row, column, value) `entries`. `get_span` maps an entry's index to its span."""
    rows, columns = _LabelIndex[L](), _LabelIndex[L]()
    cells: dict[tuple[int, int], float] = {}
    for index, (row, column, value) in enumerate(entries):
        earlier = cells.setdefault((rows.add_label(row, index), columns.add_label(column, index)), value)
        if earlier != value and not (math.isnan(earlier) and math.isnan(value)):
            both = f"as {_format_value(earlier)} and as {_format_value(value)}"
            raise DataError(get_span(index), f"`{row}` and `{column}` are given twice, {both}", _DUPLICATE_HINT)
        if len(rows.labels) * len(columns.labels) > MAX_CELLS:
            raise SizeLimitError(get_span(index), f"the matrix here passes the limit of {MAX_CELLS:,} cells")
    for axis in (rows, columns):
        _check_spelling(axis, get_span)
    shape = len(rows.labels), len(columns.labels)
    values, is_listed = np.full(shape, np.nan), np.zeros(shape, np.bool_)
    if cells:
        coordinates = tuple(zip(*cells, strict=True))
        values[coordinates], is_listed[coordinates] = list(cells.values()), True
    return LabelledMatrix(tuple(rows.labels), tuple(columns.labels), values, is_listed)


class _LabelIndex[L]:
    """Distinct labels in order of first appearance."""

    def __init__(self) -> None:
        self.labels: list[L] = []
        self.first_entries: list[int] = []
        self._indices: dict[object, int] = {}

    def add_label(self, label: L, entry_index: int) -> int:
        """Return the index of `label`, recording `entry_index` if the label is new."""
        index = self._indices.setdefault(get_cell_key(label), len(self.labels))
        if index == len(self.labels):
            self.labels.append(label)
            self.first_entries.append(entry_index)
        return index


def _is_long_format(table: DataTable) -> bool:
    """Return whether `table` ends in (row, column, value). Other columns of labels may come first."""
    width = len(table.names)
    if width < 3 or not table.names[0]:
        return False
    if all(_has_labels(table, index) for index in range(1, width - 1)):
        return True
    if width > 3 or table.options.header == 0:
        return False
    # Integers in the second column may number the items. Then the first column has several repeats.
    is_numbered = all(type(cell) is int for cell in table.read_column(1)[0])
    repeat_count = len(table) - len(table.read_column(0)[0])
    return (is_numbered and repeat_count > 1) or [name.lower() for name in table.names] == ["row", "column", "value"]


def _load_long_format(table: DataTable) -> LabelledMatrix:
    row, column, value = range(len(table.names))[-3:]
    table.usage.column_indices.update((row, column, value))
    if table.options.header is None and is_number(table.names[value]):
        hint = "Add `with header = false`, or a first row such as `row,column,value`."
        raise DataError(table.get_span(HEADER, value), "this row is an entry, not a header", hint)
    entries = zip(_get_labels(table, row), _get_labels(table, column), _get_numbers(table, value).tolist(), strict=True)
    return build_matrix(entries, lambda index: table.get_span(index, value))


def _has_labels(table: DataTable, column_index: int) -> bool:
    cells, codes = table.read_column(column_index)
    return bool(np.array([isinstance(cell, Text) for cell in cells])[codes].mean() > 0.5)


def _get_labels(table: DataTable, column_index: int) -> list[Cell]:
    cells, codes = table.read_column(column_index)
    labels = [cells[code] for code in codes.tolist()]
    if None in cells:
        raise DataError(table.get_span(labels.index(None), column_index), "a name is missing here", _SHAPE_HINT)
    return labels


def _get_row_labels(table: DataTable, columns: Sequence[Cell]) -> list[Cell]:
    """Return the first column, unless it holds fractions, which are values of a matrix without row labels."""
    labels = _get_labels(table, 0)
    for index, label in enumerate(labels):
        if type(label) is float and table.names[0] and table.options.header is None and label not in columns:
            span = table.get_span(HEADER, 0)
            hint = f"Start each row with its label. If these are labels, add `with header = {span.line}`."
            raise DataError(table.get_span(index, 0), f"`{label}` looks like a value, not a row label", hint)
    return labels


def _get_column_label(table: DataTable, column_index: int) -> Cell:
    """Return a column's name typed like a cell, so that numbered rows and columns agree."""
    name = table.names[column_index]
    if not name:
        raise DataError(table.get_span(HEADER, column_index), "this column has no name", _SHAPE_HINT)
    cell = parse_cell(name)
    return name if cell is None else cell


def _get_numbers(table: DataTable, column_index: int) -> NDArray[np.float64]:
    cells, codes = table.read_column(column_index)
    for code, cell in enumerate(cells):
        if isinstance(cell, Text):
            span = table.get_span(int(np.argmax(codes == code)), column_index)
            raise DataError(span, f"`{cell}` in column `{table.names[column_index]}` is not a number", _SHAPE_HINT)
    return np.array(cells, np.float64)[codes]


def _match_column_labels(rows: Sequence[Cell], columns: Sequence[Cell]) -> list[Cell]:
    """Replace each of `columns` by the one of `rows` that differs only in case or by R's `make.names`."""

    def get_syntactic_name(label: Cell) -> str:
        name = re.sub(r"\W|_", ".", str(label)).casefold()
        return name if name[:1].isalpha() else f"x{name}"

    row_set, column_set = set(rows), set(columns)
    unmatched: dict[str, list[Cell]] = {}
    for row in rows:
        if row not in column_set:
            unmatched.setdefault(get_syntactic_name(row), []).append(row)
    return [
        matches.pop()
        if column not in row_set and len(matches := unmatched.get(get_syntactic_name(column), [])) == 1
        else column
        for column in columns
    ]


def _check_same_labels(rows: Sequence[Cell], columns: Sequence[Cell], get_span: Callable[[int], Span]) -> None:
    """Reject a label that only the rows have beside one that only the columns have, except in a triangle."""
    is_triangle = list(rows[:-1]) == list(columns[1:]) or list(rows[1:]) == list(columns[:-1])
    only_rows, only_columns = set(rows) - set(columns), set(columns) - set(rows)
    if only_rows and only_columns and not is_triangle:
        row = next(label for label in rows if label in only_rows)
        index = next(index for index, label in enumerate(columns) if label in only_columns)
        raise DataError(
            get_span(index),
            f"the column `{columns[index]}` has no row with that label, and the row `{row}` has no column",
            "Spell the labels alike or, if they are different items, declare the matrix with `features`.",
        )


def _check_spelling[L](axis: _LabelIndex[L], get_span: Callable[[int], Span]) -> None:
    """Reject `Robin` beside `robin`, which would start a second row and leave a 0 in the first."""
    spellings: dict[str, Text] = {}
    for label, entry_index in zip(axis.labels, axis.first_entries, strict=True):
        if isinstance(label, Text):
            first = spellings.setdefault(normalize("NFKC", label).casefold().removesuffix("."), label)
            if first != label:
                hint = "Spell them alike or, if they are different items, give them labels that differ more."
                raise DataError(get_span(entry_index), f"this entry has `{label}`, and an earlier one `{first}`", hint)


def _check_unique(labels: Sequence[Cell], axis_name: str, get_span: Callable[[int], Span]) -> None:
    seen = _LabelIndex[Cell]()
    for index, label in enumerate(labels):
        if seen.add_label(label, index) != index:
            raise DataError(get_span(index), f"two {axis_name}s are named `{label}`", "Rename or remove one of them.")


def _format_value(value: float) -> str:
    return "a blank" if math.isnan(value) else f"{value:.15g}"
