"""Scans a workbook's XML for what calamine does not report before it allocates a sheet's whole rectangle."""

import posixpath
import re
from typing import IO, NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

# A cell that has content: its column, its row and, if it is a formula without a value, its `<f` tag.
_XLSX_CELL = re.compile(
    rb"""<(?:\w+:)?c\s(?=[^<>]*?\br=["']([A-Za-z]+)(\d+))([^<>]*+)(?<!/)>\s*+"""
    rb"(?:(<(?:\w+:)?f)\b[^<>]*+>(?:[^<>]*+</(?:\w+:)?f>)?\s*+(?!<(?:\w+:)?(?:v>[^<]|is>)))?"
)
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


class SheetScan(NamedTuple):
    cell_count: int  # of the rectangle from A1 to the last row and column with content
    unsaved_formulas: list[tuple[int, int]]  # row and column indices of formulas without a cached value


def scan_sheets(archive: ZipFile) -> dict[str, SheetScan]:
    """Scan each sheet of the xlsx or ods `archive`, and return the results by sheet name."""
    if "content.xml" in archive.namelist():
        with archive.open("content.xml") as content:
            return _scan_ods(content)
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    members = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
    scans = {}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet"):
        target = targets.get(next((value for key, value in sheet.items() if key.endswith("}id")), None), "")
        if member := members.get(posixpath.normpath(posixpath.join("/xl", target)).lstrip("/").lower()):
            scans[sheet.get("name", "")] = _scan_xlsx_sheet(archive.read(member))
    return scans


def _scan_xlsx_sheet(content: bytes) -> SheetScan:
    columns, rows, formulas = {b"A"}, {b"0"}, []
    for match in _XLSX_CELL.finditer(content):
        column, row, attributes, formula = match.groups()
        columns.add(column)
        rows.add(row)
        if formula and b'"str"' not in attributes:  # that type has a saved value, the empty string
            formulas.append((int(row) - 1, _parse_column_letters(column) - 1))
    return SheetScan(max(map(_parse_column_letters, columns)) * max(map(int, rows)), formulas)


def _parse_column_letters(letters: bytes) -> int:
    number = 0
    for letter in letters.upper()[:8]:
        number = number * 26 + letter - ord("A") + 1
    return number


def _scan_ods(content: IO[bytes]) -> dict[str, SheetScan]:
    scans = {}
    formulas: list[tuple[int, int]] = []
    row_index = height = width = 0
    for _, element in ElementTree.iterparse(content):
        if element.tag == f"{_ODS_TABLE}table-row":
            column_index = extent = 0
            for cell in element:
                has_value, has_formula = _ODS_VALUE_TYPE in cell.attrib, f"{_ODS_TABLE}formula" in cell.attrib
                if has_formula and not has_value and not len(cell):
                    formulas.append((row_index, column_index))
                column_index += int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1))
                extent = column_index if has_value or has_formula or len(cell) else extent
            row_index += int(element.get(f"{_ODS_TABLE}number-rows-repeated", 1))
            height, width = row_index if extent else height, max(width, extent)
            element.clear()
        elif element.tag == f"{_ODS_TABLE}table":
            scans[element.get(f"{_ODS_TABLE}name", "")] = SheetScan(height * width, formulas)
            formulas, row_index, height, width = [], 0, 0, 0
    return scans
