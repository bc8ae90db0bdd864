"""Records: the rows of text fields in a file or sheet, before a header is chosen."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from cogspec.errors import Source, Span

type Record = Sequence[str]
type Indices = NDArray[np.intp]
type Counts = NDArray[np.int32]
type EncodedTexts = tuple[list[str], Indices]  # dictionary encoding: texts, and an index into them for each row
type SpanGetter = Callable[[int, int], Span]


class Records:
    """Records held as Python strings. `get_span` maps a record index and a field index to a source span."""

    def __init__(self, rows: Sequence[Record], get_span: SpanGetter) -> None:
        self._rows, self.get_span = rows, get_span

    @cached_property
    def field_counts(self) -> Counts:
        return np.fromiter(map(len, self._rows), np.int32, len(self._rows))

    @cached_property
    def extents(self) -> Counts:
        """Each record's number of fields, not counting trailing blanks."""
        return np.array([len(row) if row and row[-1].strip() else get_extent(row) for row in self._rows], np.int32)

    def get_record(self, index: int) -> Record:
        return self._rows[index]

    def get_fields(self, field_index: int, indices: Indices) -> EncodedTexts:
        """Return field `field_index` of the records at `indices`, all of which must have that field."""
        rows = self._rows
        return encode_texts([rows[index][field_index] for index in indices.tolist()])

    def find_first_fields(self, texts: Collection[str], indices: Indices) -> list[int]:
        """Return those of `indices` whose record's first field, stripped, is in `texts` in any case."""
        keys = set(map(str.lower, texts))
        fields, codes = self.get_fields(0, indices)
        is_match = np.array([strip_field(field).lower() in keys for field in fields], np.bool_)
        return list(indices[is_match[codes]].tolist())


def encode_texts(texts: Sequence[str]) -> EncodedTexts:
    """Dictionary-encode `texts`."""
    code_of_text: dict[str, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(code_of_text.__getitem__, texts), np.intp, len(texts))
    return list(code_of_text), codes


def strip_field(text: str) -> str:
    """Strip whitespace from `text`, and the byte-order mark that concatenating files leaves in a header."""
    return text.removeprefix("\ufeff").strip()


def get_extent(record: Record) -> int:
    """Return the length of `record` without its trailing blank fields."""
    length = len(record)
    while length and not record[length - 1].strip():
        length -= 1
    return length


def make_synthetic_span(source_name: str, line_index: int, record: Record, field_index: int) -> Span:
    """Return a span for a field that has no source text, by printing `record` on line `line_index`."""
    fields = [text.replace("\n", " ") for text in record] or [""]
    field_index = min(field_index, len(fields) - 1)
    start = line_index + sum(len(text) + 2 for text in fields[:field_index])
    source = Source(source_name, "\n" * line_index + ", ".join(fields))
    return Span(source, start, start + len(fields[field_index]))
