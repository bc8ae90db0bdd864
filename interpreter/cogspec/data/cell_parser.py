"""Parses the text of one cell into a typed value."""

import math
import re
from unicodedata import normalize


class Text(str):
    """A label read from a file, which may match without regard to case and outer spaces."""

    __slots__ = ()


type Cell = bool | int | float | Text | None  # None is a missing cell

MISSING_MARKERS = frozenset({"", "NA", "#N/A", "n/a", "N/A", "<NA>", "NaN", "#NULL!"})

# A leading zero, or more digits than a float can hold, marks an identifier.
NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")

_BOOLEANS = {"true": True, "false": False}
_TO_ASCII = str.maketrans("０１２３４５６７８９．－\N{MINUS SIGN}", "0123456789.--")

# Patterns that few files need are strings, so that `re` compiles them on first use instead of at import.
_GROUPED_DECIMAL = r"[-+]?[1-9][0-9]{0,2}([., '\u2019\xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*(?!\1)[.,][0-9]+"
_GROUPED_INTEGER = r"[-+]?[1-9][0-9]{0,2}([.,'\u2019\xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*"


def parse_cell(text: str) -> Cell:
    """Parse the stripped `text` with the default missing markers and a decimal point."""
    return None if text in MISSING_MARKERS else parse_value(text)


def parse_value(text: str, decimal_comma: bool = False, thousands: str | None = None) -> Cell:
    """Parse the stripped `text` as a number, a boolean or a label. An integral number is an `int`.

    `decimal_comma` also accepts `0,5`. `thousands` is a mark, `.` or `,`, that only ever groups digits.
    """
    digits = text if text.isascii() else text.translate(_TO_ASCII)
    if thousands != "." and NUMBER.fullmatch(digits):
        return _to_number(digits, text)
    if digits[-1:].isdigit() and not digits[0].isalpha():
        grouped = re.fullmatch(_GROUPED_DECIMAL, digits) or re.fullmatch(_GROUPED_INTEGER, digits)
        if grouped and (grouped.re.pattern == _GROUPED_DECIMAL or grouped[1] == thousands or grouped[1] not in ".,"):
            digits = digits.replace(grouped[1], "").replace(",", ".")
        elif thousands and thousands in digits:
            return make_label(text)
        elif decimal_comma:
            digits = digits.replace(",", ".")
        if NUMBER.fullmatch(digits):
            return _to_number(digits, text)
    return _BOOLEANS.get(text.lower(), make_label(text))


def is_number(text: str) -> bool:
    """Return whether `text` is a number with either decimal mark."""
    return type(parse_value(text.strip(), decimal_comma=True)) in (int, float)


def make_label(text: str) -> Text:
    """Return `text` in NFC with non-breaking spaces replaced, so that it equals the same label in a spec."""
    return Text(text if text.isascii() else normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " "))


def get_cell_key(cell: object) -> object:
    """Return a dictionary key for `cell` that, unlike `==`, distinguishes `True` from 1."""
    return (cell,) if type(cell) is bool else cell


def _to_number(digits: str, text: str) -> Cell:
    number = float(digits)
    if number.is_integer():
        return int(number) if abs(number) < 2**53 else number
    return number if math.isfinite(number) else Text(text)
