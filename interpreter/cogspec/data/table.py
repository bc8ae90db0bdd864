"""`DataTable`: named, typed columns over the rows of one or more files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cogspec.data.cell_parser import Cell, Text, is_number, make_label, parse_value
from cogspec.data.column_parser import Dialect, are_plain_numbers, find_decimal_marks, parse_column
from cogspec.data.options import ReadOptions
from cogspec.data.records import EncodedTexts, Indices, encode_texts
from cogspec.data.segment import HEADER, Segment
from cogspec.errors import DataError, Span, SpecError

__all__ = ["FILE_NAME_COLUMN", "HEADER", "Cell", "Column", "DataTable", "Text"]

type Column = tuple[tuple[Cell, ...], Indices]  # distinct cells by first appearance, and each row's index

_SAMPLE_ROWS = 1000
FILE_NAME_COLUMN = re.compile(r"filename\(.+\)")


class ParsedColumn(NamedTuple):
    column: Column
    error: SpecError | None  # why the spec may not read it, in which case `column` is only for display


class Usage:
    """The columns that a spec has read from a table or its derived tables. Packs and reports include only these."""

    def __init__(self) -> None:
        self.column_indices: set[int] = set()
        self.identifier_indices: set[int] = set()  # columns by which error bars group the rows
        self.file_name_columns: set[str] = set()  # `filename(d)`, for each table `d` that reads it
        self.file_identifier: str | None = None  # `filename(d)`, if error bars group the rows by file
        self.is_header_listed = False  # by `columns(d)`
        self.redacted: DataTable | None = None  # what to share in place of the table


class _Mask(NamedTuple):
    """In the records at `record_indices`, by segment, only what `visible` has read is kept."""

    record_indices: Sequence[Indices]
    visible: Usage


class DataTable:
    """The rows of `segments`, with columns matched by name. A column is typed when it is first read."""

    def __init__(self, segments: Sequence[Segment], options: ReadOptions) -> None:
        self.segments, self.options = tuple(segments), options
        self.names, self._field_indices = _match_columns(segments)
        self.usage = Usage()
        self._mask: _Mask | None = None
        self._parsed_columns: dict[int, ParsedColumn] = {}
        self._decimal_marks: dict[Dialect, set[str]] = {}

    def __len__(self) -> int:
        return int(self._row_offsets[-1])

    @property
    def header(self) -> tuple[Text, ...]:
        """The column names, of which an unnamed column's is empty.

        A short header or a triangle of rows suits a matrix, which reads `names`. In a table it is an error.
        """
        for segment in self.segments:
            if segment.table_error:
                raise segment.table_error
        return self.names

    def read_column(self, column_index: int) -> Column:
        """Return a column that the spec reads. Raise if its name or one of its cells is ambiguous."""
        column, error = self.parse_column(column_index)
        if error:
            raise error
        return column

    def parse_column(self, column_index: int) -> ParsedColumn:
        """Return a column for display, without raising its error."""
        if column_index not in self._parsed_columns:
            self._parsed_columns[column_index] = self._parse_column(column_index)
        return self._parsed_columns[column_index]

    def get_texts(self, segment_index: int, column_index: int, row_count: int | None = None) -> EncodedTexts:
        """Return a column's untyped text in one segment, or in its first `row_count` rows."""
        segment = self.segments[segment_index]
        indices = segment.row_indices[:row_count]
        if fields := self._field_indices[segment_index].get(column_index):
            texts, codes = segment.records.get_fields(fields[0], indices)
            if self._mask and column_index not in self._mask.visible.column_indices:
                is_masked = np.isin(indices, self._mask.record_indices[segment_index])
                return encode_texts([texts[code] if code >= 0 else "" for code in np.where(is_masked, -1, codes)])
            return texts, codes
        return [""] * bool(len(indices)), np.zeros(len(indices), np.intp)

    def get_row_texts(self, column_index: int) -> list[str]:
        """Return a column's untyped text in every row."""
        encoded = (self.get_texts(index, column_index) for index in range(len(self.segments)))
        return [texts[code] for texts, codes in encoded for code in codes.tolist()]

    def get_span(self, row_index: int, column_index: int) -> Span:
        """Return the source span of a cell or, if `row_index` is `HEADER`, of a column's name."""
        if row_index == HEADER:
            segment_index = [column_index in fields for fields in self._field_indices].index(True)
        else:
            segment_index = int(np.searchsorted(self._row_offsets, row_index, "right")) - 1
            row_index -= int(self._row_offsets[segment_index])
        field_index = self._field_indices[segment_index].get(column_index, [0])[0]
        return self.segments[segment_index].get_span(row_index, field_index)

    def select_rows(self, row_indices: Indices) -> DataTable:
        """Return the table of the rows at the ascending `row_indices`, whose columns are typed anew."""
        groups = np.split(row_indices, np.searchsorted(row_indices, self._row_offsets[1:-1]))
        table = copy(self)
        table.segments = tuple(
            segment._replace(row_indices=segment.row_indices[group - offset])
            for segment, group, offset in zip(self.segments, groups, self._row_offsets, strict=False)
        )
        table._parsed_columns, table._decimal_marks = {}, {}
        del table._row_offsets
        return table

    def mask_other_rows(self, row_indices: Indices, visible: Usage) -> DataTable:
        """Return a copy in which the rows outside `row_indices` are blank, except in what `visible` has read."""
        masked = self.select_rows(np.setdiff1d(np.arange(len(self)), row_indices))
        table = self.select_rows(np.arange(len(self)))
        table._mask = _Mask([segment.row_indices for segment in masked.segments], visible)
        return table

    def find_file_name_column(self) -> int | None:
        """Return the index of a column named like `filename(d)`, which stands in for the file names."""
        return next((index for index, name in enumerate(self.names) if FILE_NAME_COLUMN.fullmatch(name)), None)

    def get_file_codes(self) -> Indices | None:
        """Return an integer for each row that identifies its file, or None if the rows have no file names."""
        index = self.find_file_name_column()
        column = self.get_file_names() if index is None else self.parse_column(index).column
        return column[1] if column else None

    def get_file_names(self) -> Column | None:
        """Return the column of each row's file name, or None if the rows are not from files."""
        paths = [segment.path for segment in self.segments if segment.path]
        if not paths:
            return None
        names = _name_files(paths)
        cells = [
            value if type(value := parse_value(name)) is int and name.isdigit() else make_label(name) for name in names
        ]
        codes = np.repeat(np.arange(len(cells)), np.diff(self._row_offsets))
        if self._mask and not self._mask.visible.file_name_columns:
            pairs = zip(self.segments, self._mask.record_indices, strict=True)
            codes[np.concatenate([np.isin(segment.row_indices, masked) for segment, masked in pairs])] = len(cells)
        return _deduplicate_cells([*cells, Text("(excluded)")], codes)

    def find_files_without(self, column_index: int) -> list[Path]:
        """Return the files that have rows in this table but lack the column at `column_index`."""
        pairs = zip(self.segments, self._field_indices, strict=True)
        segments = [segment for segment, fields in pairs if column_index not in fields and len(segment.row_indices)]
        return list(dict.fromkeys(segment.path for segment in segments if segment.path))

    def iterate_labels(self, has_numbers: bool) -> Iterator[Text]:
        """Yield the labels of the columns whose first rows have numbers, or of the others and the files."""
        if not has_numbers and len(self.segments) > 1 and (file_names := self.get_file_names()):
            yield from (cell for cell in file_names[0] if isinstance(cell, Text))
        segment_indices = range(len(self.segments))
        for column_index in range(len(self.names)):
            if any(map(is_number, self.get_texts(0, column_index, 20)[0])) != has_numbers:
                continue
            if column_index in self._parsed_columns or not all(
                are_plain_numbers(self.get_texts(index, column_index)[0]) for index in segment_indices
            ):
                yield from (cell for cell in self.parse_column(column_index).column[0] if isinstance(cell, Text))

    @cached_property
    def _row_offsets(self) -> Indices:
        return np.cumsum([0, *(len(segment.row_indices) for segment in self.segments)])

    def _find_decimal_marks(self, dialect: Dialect) -> set[str]:
        """Return the decimal marks that a sample of the rows in `dialect` uses unambiguously."""
        if dialect not in self._decimal_marks:
            step = 1 + len(self) // _SAMPLE_ROWS
            self._decimal_marks[dialect] = find_decimal_marks(
                text.strip()
                for segment in self.segments
                if segment.dialect == dialect
                for index in segment.row_indices[::step].tolist()
                for text in segment.records.get_record(index)
            )
        return self._decimal_marks[dialect]

    def _parse_column(self, column_index: int) -> ParsedColumn:
        # Files in one dialect are typed together, so that a cell's type does not depend on its file.
        segment_indices: dict[Dialect, list[int]] = defaultdict(list)
        for segment_index, segment in enumerate(self.segments):
            segment_indices[segment.dialect].append(segment_index)
        cells: list[Cell] = []
        codes = np.empty(len(self), np.intp)
        error = self._find_duplicate_name(column_index)
        for dialect, indices in segment_indices.items():
            texts: list[str] = []
            for segment_index in indices:
                segment_texts, segment_codes = self.get_texts(segment_index, column_index)
                start, end = self._row_offsets[segment_index : segment_index + 2]
                codes[start:end] = segment_codes + len(cells) + len(texts)
                texts += map(str.strip, segment_texts)
            distinct = list(dict.fromkeys(texts))
            parsed, ambiguity = parse_column(
                distinct, dialect, self.options, partial(self._find_decimal_marks, dialect)
            )
            if ambiguity and not error:
                code = len(cells) + texts.index(ambiguity.text)
                rows = np.concatenate([np.arange(*self._row_offsets[index : index + 2]) for index in indices])
                message = f"`{ambiguity.text}` in column `{self.names[column_index]}` {ambiguity.cause}"
                span = self.get_span(int(rows[np.argmax(codes[rows] == code)]), column_index)
                error = DataError(span, message, ambiguity.hint)
            if len(distinct) < len(texts):
                parsed = list(map(dict(zip(distinct, parsed, strict=True)).__getitem__, texts))
            cells += parsed
        return ParsedColumn(_deduplicate_cells(cells, codes), error)

    def _find_duplicate_name(self, column_index: int) -> SpecError | None:
        """Return an error if a file has two columns with this column's name and different contents."""
        for segment, field_indices in zip(self.segments, self._field_indices, strict=True):
            first, *others = field_indices.get(column_index, [0])
            for other in others:
                one, two = (segment.records.get_fields(field, segment.row_indices) for field in (first, other))
                if one[0] != two[0] or not np.array_equal(one[1], two[1]):
                    message = f"columns {first + 1} and {other + 1} are both named `{self.names[column_index]}`"
                    return DataError(segment.get_span(HEADER, other), message, "Rename or remove one of them.")
        return None


def _name_files(paths: Sequence[Path]) -> list[str]:
    """Return a name for each of `paths`, with directories and then extensions only if names would collide."""
    root = os.path.commonpath([os.path.abspath(path.parent) for path in paths])
    relative = [Path(os.path.relpath(path, root)) for path in paths]
    stems = [(path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("") for path in relative]
    for names in ([stem.name for stem in stems], [stem.as_posix() for stem in stems]):
        if len(set(map(str.casefold, names))) == len(set(paths)):
            return names
    return [path.as_posix() for path in relative]


def _match_columns(segments: Sequence[Segment]) -> tuple[tuple[Text, ...], list[dict[int, list[int]]]]:
    """Return the union of the column names and, for each segment, the fields that hold each column.

    Names match regardless of case, unless one file has two that differ only in case.
    """
    headers = {tuple(segment.names): [make_label(name) for name in segment.names] for segment in segments}
    case_sensitive = {
        folded
        for names in headers.values()
        for folded, count in Counter(name.casefold() for name in set(names)).items()
        if count > 1
    }
    column_indices: dict[str | int, int] = {}
    column_names: list[Text] = []
    mappings: dict[tuple[str, ...], dict[int, list[int]]] = {}
    for header, names in headers.items():
        mapping = mappings[header] = {}
        for field_index, name in enumerate(names):
            key = (name if name.casefold() in case_sensitive else name.casefold()) or field_index
            if key not in column_indices:
                column_indices[key] = len(column_names)
                column_names.append(name)
            mapping.setdefault(column_indices[key], []).append(field_index)
    return tuple(column_names), [mappings[tuple(segment.names)] for segment in segments]


def _deduplicate_cells(cells: Sequence[Cell], codes: Indices) -> Column:
    """Merge equal `cells`, drop those that `codes` never uses, and order the rest by first appearance."""
    first_rows = np.full(len(cells), len(codes))
    np.minimum.at(first_rows, codes, np.arange(len(codes)))
    used = np.argsort(first_rows, kind="stable")[: np.count_nonzero(first_rows < len(codes))]
    ordered = list(map(cells.__getitem__, used.tolist()))
    distinct = dict.fromkeys(ordered)  # `TRUE` equals 1, as it does in a spec
    new_codes = np.zeros(len(cells), np.intp)
    if len(distinct) == len(ordered):
        new_codes[used] = np.arange(len(ordered))
    else:
        code_of_cell = {cell: code for code, cell in enumerate(distinct)}
        new_codes[used] = list(map(code_of_cell.__getitem__, ordered))
    codes = new_codes[codes]
    codes.flags.writeable = False
    return tuple(distinct), codes
