"""A segment: the data rows under one header in one file. A table is a sequence of segments."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cogspec.data.column_parser import Dialect
from cogspec.data.records import Indices, Records
from cogspec.errors import Span, SpecError

HEADER = -1  # the row index that stands for the header


class SkippedRows(NamedTuple):
    """Records that are not data, and why."""

    reason: str
    record_indices: Sequence[int]


class Segment(NamedTuple):
    records: Records
    header_index: int  # of the header's record or, if there is no header, of the first row's
    row_indices: Indices  # of the records that are data
    names: Sequence[str]
    dialect: Dialect
    skipped: Sequence[SkippedRows] = ()
    path: Path | None = None  # None for an inline table or a data frame
    sheet: str | None = None
    has_row_names: bool = False  # the header has no field for the first column, as R writes it
    table_error: SpecError | None = None  # set if the row lengths are valid only in a matrix

    def get_span(self, row_index: int, column_index: int) -> Span:
        """Return the span of a cell or, if `row_index` is `HEADER`, of a column name."""
        if row_index == HEADER:
            return self.records.get_span(self.header_index, max(0, column_index - self.has_row_names))
        return self.records.get_span(int(self.row_indices[row_index]), column_index)
