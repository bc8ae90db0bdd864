"""Rewrites tables with only the columns that a spec has read."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.data.cell_parser import Cell, get_cell_key, parse_value
from cogspec.data.options import ReadOptions
from cogspec.data.records import Indices
from cogspec.data.table import Column, DataTable
from cogspec.data.table_loader import load_files
from cogspec.errors import DataError, Span, SpecError
from cogspec.syntax import ast
from cogspec.syntax.traversal import walk_statements

ALL_COLUMNS_HINT = "`--all-columns` keeps the data whole, including any columns that identify participants."

_ROW_NUMBER_NAME = "(row)"  # no factor can have this name, so nothing joins on it


class ProjectedFile(NamedTuple):
    content: bytes
    column_names: list[str]
    options: list[str]  # that the file needs besides `missing_values`, as a spec writes them


class _ProjectedColumn(NamedTuple):
    name: str
    texts: Sequence[str]
    expected: Column | None = None  # what reading `texts` must give


def project_file(table: DataTable, span: Span, all_columns: bool, is_plotted: bool) -> ProjectedFile:
    """Return `table`, which is declared at `span`, as one CSV file that reads back as the same cells.

    If `is_plotted`, row numbers replace the omitted columns, so that a plot can still tell the rows apart.
    """
    table = table.usage.redacted or table
    columns = _select_columns(table, all_columns, is_inline=False)
    columns += [_number_rows(table)] * (is_plotted and len(columns) < len(table.names))
    if file_names := table.usage.file_name_columns and table.get_file_names():
        texts = [str(file_names[0][code]) for code in file_names[1].tolist()]
        columns += [_ProjectedColumn(name, texts, file_names) for name in sorted(table.usage.file_name_columns)]
    elif table.usage.file_identifier and (codes := table.get_file_codes()) is not None:
        columns.append(_make_pseudonyms(table.usage.file_identifier, codes))
    has_header = table.options.header != 0
    default_options = ReadOptions(header=None if has_header else 0, missing_values=table.options.missing_values)
    # Fewer columns give the detection of headers and separators less evidence, and can leave rows blank.
    explicit = default_options._replace(header=int(has_header), footer=0, separator=",")
    for attempt, options in (
        (columns, default_options),
        (columns, explicit),
        ([*columns, _number_rows(table)], explicit),
    ):
        if attempt and _is_round_trip_exact(content := _format_csv(attempt, has_header), attempt, options, span):
            option_texts = [f"header = {options.header or 'false'}"] * (options.header is not None)
            option_texts += ["footer = 0", 'separator = ","'] * bool(options.separator)
            return ProjectedFile(content, [column.name for column in attempt], option_texts)
    raise DataError(
        span, "the columns that the spec reads can't be written as an equivalent CSV file", ALL_COLUMNS_HINT
    )


def project_inline_tables(
    statements: Sequence[ast.Statement], files: SourceLoader, is_plotted: bool = False
) -> Iterator[tuple[Span, str]]:
    """Yield the replacement for the rows of each inline table in `statements` that has unread data."""
    for node in walk_statements(statements):
        if not (isinstance(node, ast.Table) and node.rows):
            continue
        try:
            table = files.load_table(node, node.rows, "")
        except SpecError:  # then no result has read it
            yield node.rows, "\n  # The unread rows are omitted.\n"
            continue
        if len(table.usage.column_indices) == len(table.names) and not table.usage.redacted:
            continue
        table = table.usage.redacted or table
        columns = _select_columns(table, all_columns=False, is_inline=True)
        if (
            (is_plotted and len(columns) < len(table.names))
            or not columns
            or not all(map(any, zip(*(column.texts for column in columns), strict=True)))
        ):
            columns.append(_number_rows(table))  # a blank line would be skipped
        records = _list_records(columns, table.options.header != 0)
        comment = f"# Unread columns{' and excluded rows' * bool(table.usage.redacted)} are omitted."
        lines = [comment, *(", ".join(map(_quote_inline, record)) for record in records)]
        yield node.rows, "".join(f"\n  {line}" for line in lines) + "\n"


def _select_columns(table: DataTable, all_columns: bool, is_inline: bool) -> list[_ProjectedColumn]:
    """Return the read columns, and placeholders for the unread ones that still affect results.

    A column that only clusters error bars gets pseudonyms. One whose name or index is used is left empty.
    """
    read_indices = range(len(table.names)) if all_columns else table.usage.column_indices
    declared = table.options.missing_values
    missing_text = "NA" if declared is None or (declared and "" not in declared) else ""
    columns = []
    for index, name in enumerate(table.names):
        if index in read_indices:
            texts, (column, error) = table.get_row_texts(index), table.parse_column(index)
            cells = map(column[0].__getitem__, column[1].tolist())
            formatted = [
                missing_text if cell is None else text.strip() if is_inline else _format_cell(cell, text.strip())
                for cell, text in zip(cells, texts, strict=True)
            ]
            columns.append(_ProjectedColumn(name, formatted, None if error else column))
        elif index in table.usage.identifier_indices:
            columns.append(_make_pseudonyms(name, table.parse_column(index).column[1]))
        elif table.usage.is_header_listed or table.options.header == 0:
            columns.append(_ProjectedColumn(name, [missing_text] * len(table)))
    return columns


def _format_cell(cell: Cell, text: str) -> str:
    """Return `cell` in the default dialect, keeping the digits of its original `text`, as in `1.10`."""
    if isinstance(cell, str):
        return cell
    for candidate in (text, text.replace(",", ".")):
        if candidate == str(cell) and len(candidate) < 16:
            return candidate
        if candidate.isascii() and "," not in candidate and get_cell_key(parse_value(candidate)) == get_cell_key(cell):
            return candidate
    return str(cell) if abs(cell or 0) < 1e15 else f"{cell:.17e}"


def _make_pseudonyms(name: str, codes: Indices) -> _ProjectedColumn:
    return _ProjectedColumn(name, [f"id{code + 1}" for code in codes.tolist()])


def _number_rows(table: DataTable) -> _ProjectedColumn:
    return _ProjectedColumn(_ROW_NUMBER_NAME, list(map(str, range(1, len(table) + 1))))


def _list_records(columns: Sequence[_ProjectedColumn], has_header: bool) -> Iterable[Sequence[str]]:
    return [
        *[[column.name for column in columns]] * has_header,
        *zip(*(column.texts for column in columns), strict=True),
    ]


def _format_csv(columns: Sequence[_ProjectedColumn], has_header: bool) -> bytes:
    csv.writer(stream := io.StringIO(), lineterminator="\n").writerows(_list_records(columns, has_header))
    return stream.getvalue().encode()


def _quote_inline(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;"#{}]', text) else text


def _is_round_trip_exact(content: bytes, columns: Sequence[_ProjectedColumn], options: ReadOptions, span: Span) -> bool:
    """Return whether the CSV `content`, read with `options`, gives exactly `columns`."""
    with TemporaryDirectory(prefix="cogspec-") as directory, suppress(SpecError):
        (path := Path(directory, "table.csv")).write_bytes(content)
        table = load_files([path], span, options)
        if (len(table.names), len(table)) != (len(columns), len(columns[0].texts)):
            return False
        return all(
            column.expected is None or _are_equal(table.read_column(index), column.expected)
            for index, column in enumerate(columns)
        )
    return False


def _are_equal(actual: Column, expected: Column) -> bool:
    keys = [list(map(get_cell_key, cells)) for cells, _ in (actual, expected)]
    return keys[0] == keys[1] and np.array_equal(actual[1], expected[1])
