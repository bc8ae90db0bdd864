"""Records of a large CSV file, held by PyArrow so that unread fields never become Python strings."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from cogspec.data.records import Counts, EncodedTexts, Indices, Record, Records, SpanGetter, get_extent, strip_field

_BLOCK_BYTES = 1 << 23


def read_arrow_records(
    text: str, separator: str, head: Sequence[Record], parse: Callable[[str], Iterator[Record]], get_span: SpanGetter
) -> Records | None:
    """Parse `text`, whose first records are `head`, or return None if PyArrow can't.

    Records with an unusual field count, such as titles, are parsed by `parse` instead.
    """
    widths = Counter(len(record) for record in head if len(record) > 1)
    if not widths:
        return None  # with one column, PyArrow does not distinguish an empty line from an empty field
    names = [str(index) for index in range(max(widths, key=lambda width: (widths[width], width)))]
    irregular: dict[int, Record] = {}

    def keep_irregular_row(row: Any) -> str:
        irregular[row.number - 1] = next(parse(row.text), [])
        return "skip"

    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(text.encode()),
            # Rows are numbered only when they are read on one thread.
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=keep_irregular_row,
            ),
            arrow_csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:  # a record that is longer than a block
        return None
    return ArrowRecords(table, irregular, head, get_span)


class ArrowRecords(Records):
    """The rows of the Arrow `table`, interleaved with the `irregular` records, which are keyed by index."""

    def __init__(self, table: Any, irregular: dict[int, Record], head: Sequence[Record], get_span: SpanGetter) -> None:
        super().__init__(head, get_span)
        self._table, self._irregular = table, irregular
        self._is_regular = np.ones(table.num_rows + len(irregular), np.bool_)
        self._is_regular[list(irregular)] = False
        self._table_rows = np.cumsum(self._is_regular, dtype=np.int32) - 1

    @cached_property
    def field_counts(self) -> Counts:
        counts = np.full(len(self._is_regular), self._table.num_columns, np.int32)
        counts[list(self._irregular)] = list(map(len, self._irregular.values()))
        return counts

    @cached_property
    def extents(self) -> Counts:
        extents = np.zeros(len(self._is_regular), np.int32)
        pending = np.flatnonzero(self._is_regular)
        for field_index in reversed(range(self._table.num_columns)):
            lengths = pc.binary_length(pc.utf8_trim_whitespace(self._take_fields(field_index, pending)))
            is_filled = np.from_dlpack(lengths) > 0
            extents[pending[is_filled]] = field_index + 1
            if not len(pending := pending[~is_filled]):
                break
        extents[list(self._irregular)] = list(map(get_extent, self._irregular.values()))
        return extents

    def get_record(self, index: int) -> Record:
        if index < len(self._rows):
            return self._rows[index]
        if index in self._irregular:
            return self._irregular[index]
        return [column[int(self._table_rows[index])].as_py() for column in self._table.columns]

    def get_fields(self, field_index: int, indices: Indices) -> EncodedTexts:
        is_regular = self._is_regular[indices]
        if len(indices) and is_regular.all():
            encoded = self._take_fields(field_index, indices).dictionary_encode()
            return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices).astype(np.intp)
        texts: list[str] = []
        codes = np.empty(len(indices), np.intp)
        if is_regular.any():
            texts, codes[is_regular] = self.get_fields(field_index, indices[is_regular])
        others = [self._irregular[index][field_index] for index in indices[~is_regular].tolist()]
        codes[~is_regular] = len(texts) + np.arange(len(others))
        return texts + others, codes

    def find_first_fields(self, texts: Collection[str], indices: Indices) -> list[int]:
        is_regular = self._is_regular[indices]
        regular, irregular = indices[is_regular], indices[~is_regular]
        keys = set(map(str.lower, texts))
        fields = pc.utf8_trim_whitespace(pc.utf8_ltrim(self._take_fields(0, regular), "\ufeff"))
        matches = pc.indices_nonzero(pc.is_in(pc.utf8_lower(fields), _to_string_array(keys)))
        others = [index for index in irregular.tolist() if strip_field(self._irregular[index][0]).lower() in keys]
        return sorted(regular[matches.to_pylist()].tolist() + others)

    def _take_fields(self, field_index: int, indices: Indices) -> Any:
        """Return one field of the regular records at `indices` as a contiguous Arrow array."""
        rows = self._table_rows[indices]
        array = pa.Array.from_buffers(pa.int32(), len(rows), [None, pa.py_buffer(rows)])
        column = self._table.column(field_index)
        if column.num_chunks == 1:
            return column.chunk(0).take(array)
        fields = column.combine_chunks().take(array)
        pa.default_memory_pool().release_unused()  # numpy can't reuse what Arrow's allocator keeps
        return fields


def _to_string_array(texts: Collection[str]) -> Any:
    """Build an Arrow array from buffers, because `pyarrow.array` imports pandas where it is installed."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)
