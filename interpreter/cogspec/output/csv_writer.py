"""Writes results as one long-format CSV table, whose first column names the result of each row."""

import csv
import re
from collections.abc import Sequence
from typing import TextIO

from cogspec.output.result_data import Field, ResultData
from cogspec.output.table_layout import format_entry

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\n]")
_COLUMN_RANKS = {"result": 0, "at": 1, "state": 2, "notes": 4}  # Any other key is an output, with rank 3.


def write_csv(results: Sequence[ResultData], stream: TextIO) -> None:
    """Write `results` to `stream`. The notes of a result are in the last column of its first row."""
    tables = [_list_csv_fields(result) for result in results]
    keys_by_heading = {field.heading: field.key for result_fields in tables for field in result_fields}
    headings = sorted(keys_by_heading, key=lambda heading: _COLUMN_RANKS.get(keys_by_heading[heading], 3)) or ["result"]
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_format_cell, headings))
    for result, result_fields in zip(results, tables, strict=True):
        cells = {field.heading: map(_format_cell, field.entries) for field in result_fields}
        blank = [""] * len(result.rows)
        writer.writerows(zip(*(cells.get(heading, blank) for heading in headings), strict=True))


def _list_csv_fields(result: ResultData) -> list[Field]:
    if result.kind == "simulation":  # The output is a data file that a `table` can read.
        return [field for field in result.list_fields() if field.key == "at"]
    row_count = len(result.rows)
    csv_fields = [Field("result", "result", [result.name] * row_count)]
    for field in result.list_fields():
        is_reserved = field.heading in ("result", "notes")
        csv_fields.append(field._replace(heading=f"{field.key}.{field.heading}") if is_reserved else field)
    if result.notes and row_count:
        csv_fields.append(Field("notes", "notes", [" ".join(result.notes), *[None] * (row_count - 1)]))
    return csv_fields


def _format_cell(entry: object) -> object:
    """Return `entry` as a cell. Text that a spreadsheet would evaluate is prefixed with an apostrophe."""
    if isinstance(entry, int | float) and not isinstance(entry, bool):
        return entry
    text = _CONTROL_CHARACTER.sub("\ufffd", format_entry(entry))
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text
