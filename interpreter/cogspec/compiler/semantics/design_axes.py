"""The axes of an experimental design (factors, tables and groupings of rows), and the joins between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from cogspec.compiler.semantics.cell_matching import find_colliding_keys, get_match_key, merge_spellings
from cogspec.compiler.semantics.coercion import Column, to_member_index
from cogspec.compiler.semantics.symbolic_unions import make_union, substitute_value_axes
from cogspec.compiler.semantics.values import (
    LabeledValue,
    MissingCell,
    Scalar,
    Set,
    StructuredValue,
    SymbolicUnion,
    Value,
    format_value,
    to_python_scalar,
)
from cogspec.data.cell_parser import Cell
from cogspec.errors import DataError, DomainError, Span, SpecError, UnsupportedError, format_list
from cogspec.ir.axes import Axis
from cogspec.ir.axis_mapping import Partition
from cogspec.ir.builder import apply_op, make_constant, make_guard, make_iota, substitute_axes
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.joins import RowAxis
from cogspec.ir.node import Node, Operand
from cogspec.ir.types import Array
lazy from cogspec.data.segment import HEADER
lazy from cogspec.data.table import DataTable

STATE_AXIS_NAME = "state "  # the trailing space prevents a collision with the name of a factor


class Factor:
    """An axis of results with the given `levels`. `order` is its sort key among the axes of `design`."""

    def __init__(self, design: Design, name: str, levels: Set, order: tuple[int, ...]) -> None:
        self.name, self.levels, self.order = name, levels, order
        self.axis = self._create_axis()
        design[self.axis] = self

    def _create_axis(self) -> Axis:
        return Axis(self.name, len(self.levels), is_factor=True)

    def get_level_labels(self, index: int) -> dict[str, Scalar]:
        """Return the columns that identify the level at `index` in a row of a result."""
        return {self.name: to_python_scalar(self.levels.members[index])}

    def describe_level(self, index: int) -> str:
        return ", ".join(f"{name} = {format_value(level)}" for name, level in self.get_level_labels(index).items())

    def get_level_index(self, level: Value, span: Span | None) -> Operand:
        return to_member_index(level, self.levels, span, f"among the levels of `{self.name}`")


class Design(dict[Axis, Factor]):
    """Maps each axis of results to its factor."""

    exact_keys: frozenset[str] = frozenset()  # match keys for which the spec lists several spellings
    hides_unread_columns = False  # whether row labels omit the columns that the spec does not read

    def __init__(self) -> None:
        self.notes: list[str] = []  # about how the columns that were read are interpreted


class RowSelection(NamedTuple):
    """The rows of `parent` that a derived table holds."""

    parent: Table
    row_indices: Array


class Row(LabeledValue):
    """A row of `table`, labelled by its first cell."""

    kind = "a row"

    def __init__(self, table: Table, row_index: int) -> None:
        self.table, self.row_index = table, row_index

    def get_label(self) -> Value:
        return self.table.get_cell(self.row_index, 0)


class RowSequence(Sequence[Row]):
    """The rows of `table` at `row_indices`. Each is created on first use, because most specs read whole columns."""

    def __init__(self, table: Table, row_indices: Array) -> None:
        self.table, self.row_indices = table, row_indices

    def __len__(self) -> int:
        return len(self.row_indices)

    def __iter__(self) -> Iterator[Row]:
        return map(self.table.get_row, self.row_indices.tolist())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(RowSequence(self.table, self.row_indices[index]))
        return self.table.get_row(int(self.row_indices[index]))


class Table(Factor):
    """A factor whose levels are the rows of `data`."""

    def __init__(
        self, design: Design, name: str, data: DataTable, order: tuple[int, ...], selection: RowSelection | None = None
    ) -> None:
        self.data, self.selection, self._design = data, selection, design
        self.header: Set[str] = Set(data.header)
        self.columns_read: set[int] = set()
        self.input_columns: dict[int, Value] = {}  # by index: the columns that a simulation supplies at run time
        self.groupings: dict[object, Grouping] = {}
        self._file_names: SymbolicUnion | None = None
        self._display_columns: dict[int, list[Scalar]] = {}
        self._columns: dict[int, SymbolicUnion] = {}
        self._cells: dict[int, tuple[Sequence[Cell], Array]] = {}
        self._join_indices: dict[Axis, Operand | None] = {}
        self._spelling_notes: dict[int, str] = {}  # by column index
        self.root: Table = selection.parent.root if selection else self  # the ancestor that is not derived
        self.root_rows: Array = selection.parent.root_rows[selection.row_indices] if selection else np.arange(len(data))
        self._rows: dict[int, Row] = {}
        super().__init__(design, name, Set(RowSequence(self, np.arange(len(data)))), order)

    def _create_axis(self) -> Axis:
        return RowAxis(self.name, len(self.levels), self.get_join_index)

    def get_row(self, row_index: int) -> Row:
        if row_index not in self._rows:
            self._rows[row_index] = Row(self, row_index)
        return self._rows[row_index]

    def get_level_labels(self, index: int) -> dict[str, Scalar]:
        return self.get_labels(index, all_columns=not self._design.hides_unread_columns)

    def get_labels(self, row_index: int, all_columns: bool) -> dict[str, Scalar]:
        """Return the cells at `row_index`. Unless `all_columns`, the row number replaces the unread ones."""
        indices = range(len(self.header)) if all_columns else sorted(self.data.usage.column_indices)
        labels: dict[str, Scalar] = {f"position({self.name})": row_index + 1} if len(indices) < len(self.header) else {}
        for column_index in indices:
            if name := self.header.members[column_index]:
                labels[str(name)] = self.get_display_column(column_index)[row_index]
        if self._file_names:
            code = int(evaluate_constant(self._file_names.selector)[row_index])
            labels[f"filename({self.name})"] = to_python_scalar(self._file_names.options.members[code])
        return labels

    def describe_level(self, index: int) -> str:
        span = self.data.get_span(index, 0)
        return f"row {index + 1} of `{self.name}` ({span.source.name}:{span.line})"

    def get_level_index(self, level: Value, span: Span | None) -> Operand:
        try:
            return to_member_index(level, self.levels, span, f"the first cell of exactly one row of `{self.name}`")
        except SpecError as error:
            raise error.replace(hint=self._spelling_notes.get(0)).with_default_span(span) from None

    def find_column(self, name: Value, span: Span | None) -> int:
        """Return the index of the column `name`, and record it in `columns_read`."""
        column_index = self.header.find_index(name)
        if column_index is None:
            raise self.header.make_membership_error(name, span, f"among the columns of `{self.name}`")
        self.columns_read.add(column_index)
        return column_index

    def read_cells(self, column_index: int) -> tuple[Sequence[Cell], Array]:
        """Return the distinct cells at `column_index`, with matching spellings merged, and each row's code."""
        if column_index not in self._cells:
            self.data.usage.column_indices.add(column_index)
            cells, codes = self.data.read_column(column_index)
            self._cells[column_index] = self._merge_spellings(column_index, cells, codes)
            self._add_notes(column_index, cells, self._cells[column_index][0])
        return self._cells[column_index]

    def _add_notes(self, column_index: int, cells: Sequence[Cell], merged: Sequence[Cell]) -> None:
        """Record the files that lack a column, and the `cells` of it that were `merged` with other spellings."""
        notes, column = self._design.notes, f"`{self.root.name}.{self.header.members[column_index]}`"
        if paths := self.data.find_files_without(column_index):
            notes.append(f"{column} is missing in every row of {format_list(map(str, paths))}, which lacks it.")
        if len(merged) < len(cells):
            key = min(find_colliding_keys(cell for cell in cells if isinstance(cell, str)) - self._design.exact_keys)
            spellings = [f'"{cell}"' for cell in cells if isinstance(cell, str) and get_match_key(cell) == key]
            self._spelling_notes[column_index] = (
                f"Labels that differ only in letter case are one value in {column}. "
                f"To distinguish them, list them in a set: `set distinct = {{{', '.join(spellings)}}}`."
            )
            notes.append(self._spelling_notes[column_index])

    def _merge_spellings(self, column_index: int, cells: Sequence[Cell], codes: Array) -> tuple[Sequence[Cell], Array]:
        return merge_spellings(cells, codes, self._design.exact_keys, lambda row: self.data.get_span(row, column_index))

    def get_cell(self, row_index: int, column_index: int) -> Value:
        cells, codes = self.read_cells(column_index)
        cell: Cell = cells[codes[row_index]]
        return MissingCell(self.name, self.data, row_index, column_index) if cell is None else cell

    def get_column(self, index: int) -> SymbolicUnion:
        if index not in self._columns:
            cells, codes = self.read_cells(index)
            name = self.header.members[index]
            missing = self.get_cell(int(np.argmax(codes == cells.index(None))), index) if None in cells else None
            members = [missing if cell is None else cell for cell in cells]
            options = Column(
                members, name, lambda row: self.data.get_span(row, index), lambda: self.data.get_row_texts(index)
            )
            self._columns[index] = self._make_row_union(options, codes, f"{self.name}.{name}")
        return self._columns[index]

    def get_file_names(self) -> SymbolicUnion:
        """Return `filename(table)`. A column named like that, as `simulate` writes, takes precedence."""
        name = f"filename({self.name})"
        if (index := self.data.find_file_name_column()) is not None:
            return self.get_column(self.find_column(self.header.members[index], None))
        if self._file_names is None:
            if (file_names := self.data.get_file_names()) is None:
                message = f"`{self.name}` is not read from files, so its rows have no file name"
                raise DataError(None, message, f"Give the table a column named `{name}`.")
            self.data.usage.file_name_columns.add(name)
            self._file_names = self._make_row_union(Set(file_names[0]), file_names[1], name)
        return self._file_names

    def _make_row_union(self, options: Set, codes: Array, owner: str) -> SymbolicUnion:
        return SymbolicUnion(options, cast(Node, make_constant(codes, (self.axis,))), owner, make_iota(self.axis))

    def has_labels(self, labels: Sequence[Value]) -> bool:
        """Return whether one of the columns that were read so far holds all of `labels`."""
        columns = [Set(cells) for cells, _ in self._cells.values()]
        return any(all(column.find_index(label) is not None for label in labels) for column in columns)

    def get_join_index(self, axis: Axis) -> Operand | None:
        """Return the index along `axis` that each row determines, by a key column or through another table."""
        if axis not in self._join_indices:
            self._join_indices[axis] = None  # ends the recursion if two tables refer to each other
            try:
                other = self._design.get(axis)
                join_index = None if other is None or other is self else self._build_join_index(other)
            finally:
                del self._join_indices[axis]
            self._join_indices[axis] = join_index
        return self._join_indices[axis]

    def is_derived_from(self, other: Factor) -> bool:
        parent = self.selection.parent if self.selection else None
        return parent is not None and (parent is other or parent.is_derived_from(other))

    def _build_join_index(self, other: Factor) -> Operand | None:
        if isinstance(other, Grouping) and (
            other.table is self or (other.table.root is self.root and other.root_codes is not None)
        ):
            return other.split_table(self).build_group_index()
        if isinstance(other, Table) and other.is_derived_from(self):
            return None
        if self.selection and self.is_derived_from(other.table if isinstance(other, Grouping) else other):
            parent, row_indices = self.selection
            parent_index = make_iota(parent.axis) if other is parent else parent.get_join_index(other.axis)
            if parent_index is None:
                return None
            return substitute_axes(parent_index, {parent.axis: make_constant(row_indices, (self.axis,))})
        if (column_index := self._find_key_column(other)) is not None:
            return self._build_level_indices(column_index, other)
        for table in list(self._design.values()):
            if isinstance(table, Table) and table not in (self, other) and self._find_key_column(table) is not None:
                second_index = table.get_join_index(other.axis)
                if second_index is not None and (first_index := self.get_join_index(table.axis)) is not None:
                    return substitute_axes(second_index, {table.axis: first_index})
        return None

    def _find_key_column(self, other: Factor) -> int | None:
        """Return the index of the column that is named after `other`, if there is one."""
        name = other.name.rpartition(".")[2]
        index = self.header.find_index(name)
        if index is None:
            if len(matches := [heading for heading in self.header if heading.casefold() == name.casefold()]) > 1:
                message = f"the columns `{matches[0]}` and `{matches[1]}` could both set `{name}`"
                raise DataError(self.data.get_span(HEADER, 0), message, "Rename one of them.")
            return None
        heading = self.header.members[index]
        return None if heading != name and any(factor.name == heading for factor in self._design.values()) else index

    def _build_level_indices(self, column_index: int, other: Factor) -> Operand:
        """Return the index among the levels of `other` of each cell at `column_index`."""
        column = self.get_column(column_index)
        for code, cell in enumerate(column.options):
            if not isinstance(cell, MissingCell) and other.levels.find_index(cell) is None:
                row_index = int(np.argmax(self.read_cells(column_index)[1] == code))
                other.get_level_index(cell, self.data.get_span(row_index, column_index))  # raises at this cell
        return other.get_level_index(column, None)

    def get_display_column(self, index: int) -> list[Scalar]:
        """Return the cells of the column at `index` for display, without recording it as read."""
        if index not in self._display_columns:
            cells: Sequence[Cell]
            cells, codes = self.data.parse_column(index).column
            with suppress(SpecError):  # an ambiguous spelling is an error only in a column that the spec reads
                cells, codes = self._merge_spellings(index, cells, codes)
            self._display_columns[index] = [to_python_scalar(cells[code]) for code in codes.tolist()]
        return self._display_columns[index]


class Grouping(Factor):
    """The partition `groups` of the rows of `table` that `by` defines, with one tuple of `keys` per group.

    `partition_root` applies the same `by` to `table.root`, or returns None if it is defined only on `table`.
    """

    def __init__(
        self,
        table: Table,
        groups: Partition,
        names: Sequence[str],
        keys: Sequence[tuple[Value, ...]],
        partition_root: Callable[[], Partition | None],
    ) -> None:
        self._partition_root = partition_root
        self._splits: dict[Table, GroupedRows] = {}
        self.table, self.groups, self.names, self._keys = table, groups, names, keys
        self._join_indices: dict[Axis, Operand | None] = {}
        levels = Set([key[0] if len(key) == 1 else Set(key) for key in keys])
        super().__init__(table._design, ", ".join(names), levels, (*table.order, len(table.groupings)))

    def _create_axis(self) -> Axis:
        return RowAxis(self.name, len(self.levels), self.get_join_index)

    def get_level_labels(self, index: int) -> dict[str, Scalar]:
        return dict(zip(self.names, map(to_python_scalar, self._keys[index]), strict=True))

    def get_join_index(self, axis: Axis) -> Operand | None:
        """Return the index along `axis` of each group, if the key columns determine it."""
        if axis not in self._join_indices:
            other = self.table._design.get(axis)
            names = other.names if isinstance(other, Grouping) else [other.name] if other else [""]
            is_key = {name.casefold() for name in names} <= {name.casefold() for name in self.names}
            by_row = self.table.get_join_index(axis) if is_key else None
            substitution = {self.table.axis: make_constant(self.groups.first_indices, (self.axis,))}
            self._join_indices[axis] = None if by_row is None else substitute_axes(by_row, substitution)
        return self._join_indices[axis]

    @cached_property
    def root_codes(self) -> Array | None:
        """The group of each row of `table.root`, which is the number of groups for a row that is in none."""
        if self.table is self.table.root:
            return self.groups.codes
        if (partition := self._partition_root()) is None:
            return None
        codes = np.full(len(partition.first_indices), self.axis.size)
        codes[partition.codes[self.table.root_rows]] = self.groups.codes
        codes = codes[partition.codes]
        return codes if np.array_equal(codes[self.table.root_rows], self.groups.codes) else None

    def split_table(self, table: Table) -> GroupedRows:
        """Return the rows of `table`, which has the same root as the grouped table, in these groups."""
        return self._splits.setdefault(table, GroupedRows(table, self))

    def reject_missing_keys(self, row_indices: Array) -> None:
        """Raise an error if a key is missing in one of `row_indices`, which would otherwise form an extra group."""
        for group_index, key in enumerate(self._keys):
            missing = next((cell for cell in key if isinstance(cell, MissingCell)), None)
            if missing and len(invalid_rows := row_indices[self.groups.codes[row_indices] == group_index]):
                raise missing.make_error(invalid_rows[0])

    @property
    def row_indices_by_group(self) -> list[Array]:
        return self.split_table(self.table).row_indices_by_group


class GroupedRows:
    """The rows of `table` in each group of `grouping`. A group may have none."""

    def __init__(self, table: Table, grouping: Grouping) -> None:
        self.table, self.axis, self._grouping = table, grouping.axis, grouping

    @cached_property
    def _codes(self) -> Array:
        grouping = self._grouping
        if self.table is grouping.table:
            return grouping.groups.codes
        if grouping.root_codes is None:
            message = f"`by {grouping.name}` reads `{grouping.table.name}`, so it can't group `{self.table.name}`"
            raise UnsupportedError(None, message, f"Write it in terms of `{self.table.root.name}`.")
        return np.asarray(grouping.root_codes[self.table.root_rows])

    def build_group_index(self) -> Operand:
        """Return the index of each row's group, guarded against the groups that `where` excludes."""

        def make_error() -> SpecError:
            return DomainError(None, f"`where` leaves no rows with this row's `{self._grouping.name}`")

        codes = make_constant(self._codes, (self.table.axis,))
        return make_guard(codes, apply_op("lt", codes, self.axis.size), make_error)

    @cached_property
    def row_indices_by_group(self) -> list[Array]:
        ends = np.cumsum(np.bincount(self._codes, minlength=self.axis.size))
        return np.split(np.argsort(self._codes, kind="stable"), ends)[: self.axis.size]

    @cached_property
    def rows(self) -> Value:
        row_sets = [Set(RowSequence(self.table, indices)) for indices in self.row_indices_by_group]
        return make_union(Set(row_sets), make_iota(self.axis))

    @cached_property
    def index_within_group(self) -> Operand:
        indices = np.zeros(self.table.axis.size)
        for row_indices in self.row_indices_by_group:
            indices[row_indices] = np.arange(len(row_indices))
        return make_constant(indices, (self.table.axis,))


class _TableViewFields(NamedTuple):
    table: Table
    row: Operand  # the index of the current row
    grouping: Grouping | None


class TableView(_TableViewFields, StructuredValue):
    """The value of a table's name: `table` at the index `row`, within a group of `grouping` if there is one."""

    kind = "a table"

    def get_label(self) -> str:
        return self.table.name

    def get_rows(self) -> Value:
        return groups.rows if (groups := self._get_groups()) else self.table.levels

    def _get_groups(self) -> GroupedRows | None:
        return self.grouping.split_table(self.table) if self.grouping else None

    def get_current_row(self) -> Value:
        return make_union(self.table.levels, self.row, self.table.name)

    def get_file_name(self) -> Value:
        return substitute_value_axes(self.table.get_file_names(), {self.table.axis: self.row})

    def build_position(self) -> Operand:
        """Return the one-based index of the current row within its group or table."""
        index = groups.index_within_group if (groups := self._get_groups()) else make_iota(self.table.axis)
        return apply_op("add", substitute_axes(index, {self.table.axis: self.row}), 1)

    def get_cell(self, name: Value, span: Span) -> Value:
        column_index = self.table.find_column(name, span)
        if column_index in self.table.input_columns:
            return substitute_value_axes(self.table.input_columns[column_index], {self.table.axis: self.row})
        if isinstance(self.row, int):
            return self.table.get_cell(self.row, column_index)
        return substitute_value_axes(self.table.get_column(column_index), {self.table.axis: self.row})
