"""Splits delimited text into records, and maps their fields back to source spans."""

import csv
import re
from _thread import RLock
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from cogspec.data.cell_parser import is_number
from cogspec.data.records import Record, Records
from cogspec.errors import Span
lazy from cogspec.data.arrow_reader import read_arrow_records
lazy from cogspec.data.csv_quoting import QUOTED_FIELD, normalize_quotes

_SAMPLE_CHARACTERS = 200_000
_SAMPLE_LINES = 50
_HEAD_RECORDS = 16
_FIELD_LIMIT_LOCK = RLock()  # the `csv` module's field size limit is process-wide
_QUOTED = r'"[^"]*"'
_QUOTED_NAMES = r'"[^"]*"(?: +"[^"]*")+ *'
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def detect_separator(text: str, may_use_spaces: bool) -> str:
    """Return the separator that splits most of the first lines of `text` into equally many fields.

    A comma loses ties, since it may be a decimal mark. `may_use_spaces` allows unquoted columns of numbers.
    """
    raw_lines = text[:_SAMPLE_CHARACTERS].lstrip("\n").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    if raw_lines[0].startswith('"') and re.fullmatch(_QUOTED_NAMES, raw_lines[0]):  # R's write.table
        return " "
    lines = re.sub(_QUOTED, "_", "\n".join(raw_lines)).split("\n")

    def count_agreeing_lines(separator: str) -> int:
        return max(Counter(line.count(separator) for line in lines if separator in line).values(), default=0)

    best = max("\t;,", key=count_agreeing_lines)
    if count_agreeing_lines(best) > 1 or best in lines[0]:
        return best
    rows = [fields for line in lines[1:] if (fields := line.split())]
    is_rectangular = len(set(map(len, rows))) == 1 and 1 < len(lines[0].split()) <= len(rows[0])
    return " " if may_use_spaces and is_rectangular and all(any(map(is_number, row)) for row in rows) else ","


class DelimitedText:
    """Delimited `text` whose lines correspond to the lines of the source from `origin` on."""

    def __init__(self, text: str, separator: str, origin: Span) -> None:
        self.separator, self._origin = separator, origin
        self._text = normalize_quotes(text, separator, self._get_line_span) if '"' in text else text

    def read_records(self, use_arrow: bool = False) -> Records:
        """Parse the text with the `csv` module or, given `use_arrow`, with the faster PyArrow."""
        # PyArrow does not merge a run of separators, as columns aligned with spaces need.
        is_aligned = self.separator == " " and ("  " in self._text or "\n " in self._text)
        if use_arrow and not is_aligned:
            head = list(islice(self._parse_records(self._text), _HEAD_RECORDS))
            if records := read_arrow_records(self._text, self.separator, head, self._parse_records, self.get_span):
                return records
        return Records(list(self._parse_records(self._text)), self.get_span)

    def get_span(self, record_index: int, field_index: int) -> Span:
        """Return the source span of a field."""
        source, start, _ = self._get_line_span(self._get_line_index(record_index))
        padding = " " if self.separator == "\t" else "[ \t]"
        field = re.compile(rf"{padding}*({QUOTED_FIELD}|[^{re.escape(self.separator)}\n]*){padding}*")
        end = next_start = start
        for _ in range(field_index + 1):
            if match := field.match(source.text, next_start):
                start, end = match.start(1), match.start(1) + len(match[1].rstrip())
                next_start = match.end() + (self.separator != " ")
        return Span(source, start, end)

    def _parse_records(self, text: str) -> Iterator[Record]:
        lines = map(re.Match.group, _LINE.finditer(text))
        with _FIELD_LIMIT_LOCK:
            original_limit = csv.field_size_limit(2**31 - 1)  # jsPsych can put a gaze recording in one field
            try:
                yield from csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
            finally:
                csv.field_size_limit(original_limit)

    def _get_line_span(self, line_index: int) -> Span:
        source, start, _ = self._origin
        for _ in range(line_index):
            start = source.text.find("\n", start) + 1
        end = source.text.find("\n", start)
        return Span(source, start, len(source.text) if end < 0 else end)

    def _get_line_index(self, record_index: int) -> int:
        return self._line_indices[record_index] if '"' in self._text else record_index

    @cached_property
    def _line_indices(self) -> list[int]:
        """The first line of each record. Only errors need it, so it is computed on demand."""
        indices = [0]
        for record in self._parse_records(self._text):
            indices.append(indices[-1] + 1 + "".join(record).count("\n"))
        return indices
