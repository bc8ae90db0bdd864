"""Loads tables from files, from rows written in a spec, and from data frames."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cogspec.data.column_parser import Dialect
from cogspec.data.csv_reader import DelimitedText, detect_separator
from cogspec.data.file_io import decode_text, get_format_suffix, read_decompressed_bytes
from cogspec.data.header_detection import find_segments, get_missing_words
from cogspec.data.options import ReadOptions
from cogspec.data.records import Record, Records, make_synthetic_span
from cogspec.data.segment import HEADER, Segment, SkippedRows
from cogspec.data.table import DataTable
from cogspec.errors import DataError, SizeLimitError, Source, Span, SpecError, SpecTypeError, UsageError
lazy from cogspec.data.workbook_reader import read_sheet

MAX_TABLE_BYTES = 1_000_000_000
ARROW_THRESHOLD_BYTES = 3_000_000  # below this, importing PyArrow takes longer than it saves

_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
_UNSUPPORTED_SUFFIXES = {".xlsb", ".numbers", ".sav", ".rds", ".rdata", ".mat", ".parquet", ".json", ".psydat"}
_ENCODING_HINT = (
    'Name its encoding, as in `with encoding = "utf-16"` (Qualtrics, E-Prime) or `"cp1252"` (Excel on '
    'Windows), or save it as "CSV UTF-8".'
)
_OTHER_SEPARATOR = r'\s*+[^,;"\t\n]++([;\t])[ \t]*+[^,\n]++\n'  # in a header with no comma
_CODE_BEFORE_COMMENT = r'(?:[^"#]+|"[^"]*")*+'
_NO_OPTIONS = ReadOptions()


def load_files(paths: Sequence[Path], span: Span, options: ReadOptions = _NO_OPTIONS) -> DataTable:
    """Load one table from the text files and workbooks at `paths`, which the spec names at `span`."""
    _check_options_apply(paths, span, options)
    stored_bytes = 0
    for path in paths:
        with suppress(OSError, ValueError):  # reading reports it
            stored_bytes += os.path.getsize(path)
    segments: list[Segment] = []
    total_bytes = 0
    for path in paths:
        if get_format_suffix(path) in _UNSUPPORTED_SUFFIXES:
            message = f"`{path}` is not a CSV, TSV, xlsx, xls or ods file"
            raise DataError(span, message, "Save it in one of those formats.")
        if len(paths) > 1:
            _check_total_size(stored_bytes, span)
        content = read_decompressed_bytes(path, span, MAX_TABLE_BYTES)
        total_bytes += len(content)
        _check_total_size(total_bytes, span)
        if get_format_suffix(path) in _WORKBOOK_SUFFIXES:
            sheet, records = read_sheet(content, path, span, options.sheet)
            file_segments = find_segments(records, Dialect(has_typed_numbers=True), options)
        else:
            source = Source(str(path), decode_text(content, path, span, options.encoding or "UTF-8", _ENCODING_HINT))
            del content
            use_arrow = max(stored_bytes, total_bytes) > ARROW_THRESHOLD_BYTES
            sheet, file_segments = None, _find_text_segments(source, get_format_suffix(path), options, use_arrow)
        segments += [segment._replace(path=path, sheet=sheet) for segment in file_segments]
    if not segments:
        raise _make_empty_table_error(Span(Source(str(paths[0]), ""), 0, 0))
    _check_shared_columns(segments)
    return DataTable(segments, options)


def load_inline(rows: Span, options: ReadOptions = _NO_OPTIONS) -> DataTable:
    """Load the table whose text between the braces of `table d { ... }` is at `rows`."""
    lines, start = [], rows.start
    for line in rows.text.split("\n"):
        lines.append(_blank_out_comment(line, Span(rows.source, start, start + len(line))))
        start += len(line) + 1
    text = "\n".join(lines)
    _check_inline_separator(text, rows)
    # A line of spaces would be a missing value in a table of one column.
    text = "\n".join(line if line.strip() else "" for line in text.replace("\t", " ").split("\n"))
    segments = find_segments(DelimitedText(text, ",", rows).read_records(), Dialect(is_inline=True), options)
    if not segments:
        raise _make_empty_table_error(rows)
    if segments[0].table_error:
        raise segments[0].table_error
    return DataTable(segments, options)


def load_frame(frame: Any, name: str, options: ReadOptions = _NO_OPTIONS) -> DataTable:
    """Load the table `name` from `frame`: a pandas or polars DataFrame, or a dictionary of columns."""
    named_columns = _get_frame_columns(frame, name)
    names = [str(key).strip() for key, _ in named_columns]
    columns = [_format_values(values, f"column `{key}` of `{name}`") for key, values in named_columns]
    for key, column in zip(names, columns, strict=True):
        if len(column) != len(columns[0]):
            lengths = f"`{names[0]}` has {len(columns[0])} and `{key}` has {len(column)}"
            raise DataError(None, f"the columns of `{name}` differ in their numbers of rows: {lengths}")
    rows: list[Record] = [names, *zip(*columns, strict=True)]

    def get_span(record_index: int, field_index: int) -> Span:
        return make_synthetic_span(name, max(record_index - 1, 0), rows[record_index], field_index)

    dialect = Dialect(missing_words=get_missing_words(names), has_typed_numbers=True)
    return DataTable([Segment(Records(rows, get_span), 0, np.arange(1, len(rows)), names, dialect)], options)


def _find_text_segments(source: Source, suffix: str, options: ReadOptions, use_arrow: bool) -> list[Segment]:
    # The lines above a declared header need not be valid CSV, so they are blanked before parsing.
    *preamble, text = source.text.split("\n", min(max((options.header or 1) - 1, 0), len(source.text)))
    separator = options.separator or detect_separator(text, may_use_spaces=suffix not in (".csv", ".tsv"))
    delimited = DelimitedText("\n" * len(preamble) + text, separator, Span(source, 0, 0))
    if preamble and not text.strip():
        message = f"`header = {options.header}`, but the file ends before line {options.header}"
        raise DataError(Span(source, 0, 0), message)
    segments = find_segments(delimited.read_records(use_arrow), Dialect(separator), options)
    if segments and (indices := [index for index, line in enumerate(preamble) if line.strip()]):
        skipped = [SkippedRows("above the header", indices), *segments[0].skipped]
        segments[0] = segments[0]._replace(skipped=skipped)
    return segments


def _check_options_apply(paths: Sequence[Path], span: Span, options: ReadOptions) -> None:
    are_workbooks = [get_format_suffix(path) in _WORKBOOK_SUFFIXES for path in paths]
    if options.sheet is not None and not any(are_workbooks):
        raise SpecTypeError(span, f"`sheet` applies to workbooks, and `{paths[0]}` is not one")
    for name in ("separator", "encoding"):
        if getattr(options, name) and all(are_workbooks):
            raise SpecTypeError(span, f"`{name}` applies to text files, and `{paths[0]}` is a workbook")


def _check_shared_columns(segments: Sequence[Segment]) -> None:
    """Reject a file whose header shares no name with another header, such as a README or a file without one."""
    by_header = {frozenset(map(str.casefold, filter(None, segment.names))): segment for segment in segments}
    name_counts = Counter(name for names in by_header for name in names)
    for names, segment in by_header.items() if len(by_header) > 1 else ():
        if all(name_counts[name] == 1 for name in names):
            other = next(other for other in by_header.values() if other is not segment)
            message = f"`{segment.path}` and `{other.path}` have no column name in common"
            hint = "Give each file a header, or narrow the pattern to the files of one table."
            raise DataError(segment.get_span(HEADER, 0), message, hint)


def _check_total_size(byte_count: int, span: Span) -> None:
    if byte_count > MAX_TABLE_BYTES:
        message = f"these files together are larger than the limit of {MAX_TABLE_BYTES // 10**6:,} MB"
        raise SizeLimitError(span, message, "Match fewer files, or keep only the columns that the model needs.")


def _make_empty_table_error(span: Span) -> SpecError:
    return DataError(span, "the table is empty", "Start it with a row of column names.")


def _check_inline_separator(text: str, rows: Span) -> None:
    """Reject cells pasted from a spreadsheet, which would otherwise be read as one column."""
    if match := re.match(_OTHER_SEPARATOR, text):
        kind = "tabs" if match[1] == "\t" else "semicolons"
        raise DataError(
            Span(rows.source, rows.start + match.start(1), rows.start + match.end(1)),
            f"these cells are separated by {kind}, and a table in a spec needs commas",
            'Put commas between them, or save the rows in a file and name it: `table d = "rows.csv"`.',
        )


def _blank_out_comment(line: str, span: Span) -> str:
    """Return `line`, which is at `span`, with its comment replaced by spaces."""
    end = match.end() if (match := re.match(_CODE_BEFORE_COMMENT, line)) else 0
    if line.startswith('"', end):
        quote = Span(span.source, span.start + end, span.end)
        raise DataError(quote, "this quote is not closed", "Close it on the same line.")
    return line[:end].ljust(len(line))


def _get_frame_columns(frame: Any, name: str) -> list[tuple[object, Any]]:
    columns: list[tuple[object, Any]] = []
    if hasattr(frame, "get_columns"):  # polars
        columns = [(series.name, series) for series in frame.get_columns()]
    elif hasattr(frame, "reset_index") and hasattr(frame, "columns"):  # pandas
        levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
        columns = [(level, frame.index.get_level_values(level)) for level in levels]
        if frame.index.names == [None] and frame.index.inferred_type == "string":
            columns = [("", frame.index)]  # the row names of a matrix
        columns += frame.items()
    elif isinstance(frame, Mapping):
        columns = list(frame.items())
    if not columns:
        raise UsageError(
            None,
            f"the {type(frame).__name__} given for the table `{name}` has no columns to read",
            "Pass a pandas or polars DataFrame, or a dictionary from column names to lists.",
        )
    return columns


def _format_values(values: Any, description: str) -> list[str]:
    """Format `values` as CSV fields, so that a frame and its CSV file give the same table."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(None, f"{description} is not a list of values", "Give one value for each row.")
    values = values.tolist() if hasattr(values, "tolist") else values
    return [
        "" if (text := str(value)) in {"None", "nan", "<NA>", "NaT"} and not isinstance(value, str) else text
        for value in values
    ]
