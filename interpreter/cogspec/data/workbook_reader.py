"""Reads one sheet of an xlsx, xls or ods workbook as records."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from cogspec.data.column_parser import UNSAVED_FORMULA
from cogspec.data.file_io import MAX_BYTES
from cogspec.data.records import Record, Records, make_synthetic_span
from cogspec.data.workbook_scanner import SheetScan, scan_sheets
from cogspec.errors import DataError, SizeLimitError, Span, format_list, suggest_name

MAX_CELLS = 10_000_000

_HEADER_SEARCH_ROWS = 20
_FORMAT_ERRORS = (
    CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    ParseError,
    EOFError,
    KeyError,
    RuntimeError,
    ValueError,
)


def read_sheet(content: bytes, path: Path, span: Span, requested: str | int | None) -> tuple[str, Records]:
    """Return the name and records of the `requested` sheet in the workbook `content`, read from `path`."""
    try:
        scans = _scan_archive(content, path, span)
        if path.name.lower().removesuffix(".gz").endswith(".ods"):  # calamine loads every sheet on opening
            for name, scan in scans.items():
                _check_cell_count(scan.cell_count, name, path, span)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))

        def load_sheet(name: str) -> CalamineSheet:
            _check_cell_count(scans[name].cell_count if name in scans else 0, name, path, span)
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            _check_cell_count(sheet.height * sheet.width, name, path, span)
            return sheet

        if requested is None:
            visible_names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
            ]
            sheet = _choose_sheet(map(load_sheet, visible_names), path, span)
        else:
            sheet = load_sheet(_find_sheet_name(workbook.sheet_names, requested, path, span))
    except _FORMAT_ERRORS as error:
        hint = "Save it again as xlsx, with no password, or as CSV UTF-8."
        if isinstance(error, zipfile.BadZipFile):
            hint = f"If it is delimited text, as lab software often writes, change its extension to `.txt`. {hint}"
        raise DataError(span, f"`{path}` can't be read as a workbook: {error}", hint) from None
    name = sheet.name if sheet else ""
    rows = _read_rows(sheet, scans[name].unsaved_formulas if name in scans else []) if sheet else []
    return name, Records(rows, partial(_get_span, str(path), rows))


def _scan_archive(content: bytes, path: Path, span: Span) -> dict[str, SheetScan]:
    if content.startswith(b"\xd0\xcf\x11\xe0"):  # xls is not an archive, and has at most 2^24 cells in a sheet
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            message = f"`{path}` unpacks to more than the limit of {MAX_BYTES // 10**6} MB"
            raise SizeLimitError(span, message, "Save the sheet as CSV UTF-8.")
        return scan_sheets(archive)


def _check_cell_count(cell_count: int, name: str, path: Path, span: Span) -> None:
    if cell_count > MAX_CELLS:
        raise SizeLimitError(
            span,
            f"the sheet `{name}` of `{path}` spans {cell_count:,} cells, and the limit is {MAX_CELLS:,}",
            "Clear any stray cell beyond the data (Ctrl+End finds it), or save the sheet as CSV UTF-8.",
        )


def _find_sheet_name(names: list[str], requested: str | int, path: Path, span: Span) -> str:
    for name in names:
        if name.strip().casefold() == str(requested).strip().casefold():
            return name
    if isinstance(requested, int) and requested <= len(names):
        return names[requested - 1]
    message = f"`{path}` has no sheet `{requested}`; it has {format_list(names)}"
    raise DataError(span, message, suggest_name(str(requested), names))


def _choose_sheet(sheets: Iterator[CalamineSheet], path: Path, span: Span) -> CalamineSheet | None:
    """Return the first non-empty sheet, unless a later one is as large or shares a column name with it."""
    filled_sheets = (sheet for sheet in sheets if sheet.start is not None)
    first = next(filled_sheets, None)
    if first is None:
        return None
    first_names = _get_column_names(first)
    rivals = [
        sheet.name
        for sheet in filled_sheets
        if sheet.height * sheet.width >= first.height * first.width or first_names & _get_column_names(sheet)
    ]
    if rivals:
        raise DataError(
            span,
            f"`{path}` has several sheets that could hold the data: {format_list([first.name, *rivals])}",
            f'Choose one, as in `with sheet = "{rivals[0]}"`.',
        )
    return first


def _get_column_names(sheet: CalamineSheet) -> set[str]:
    """Return the texts in the first row of `sheet` that has several, or else in its first row."""
    rows = [set(map(_format_cell, row)) - {""} for row in sheet.to_python(nrows=_HEADER_SEARCH_ROWS)]
    return next((row for row in rows if len(row) > 1), rows[0])


def _read_rows(sheet: CalamineSheet, unsaved_formulas: list[tuple[int, int]]) -> list[Record]:
    """Return a record for each row from row 1, without the empty columns on the left."""
    top, left = sheet.start or (0, 0)
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(preserve_errors=True)]
    for row_index, column_index in unsaved_formulas:
        if 0 <= row_index - top < len(rows) and 0 <= column_index - left < sheet.width:
            rows[row_index - top][column_index - left] = UNSAVED_FORMULA
    return [*[()] * top, *rows]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value.value if isinstance(value, CellError) else str(value).strip()


def _get_span(source_name: str, rows: list[Record], record_index: int, field_index: int) -> Span:
    return make_synthetic_span(source_name, record_index, rows[record_index], field_index)
