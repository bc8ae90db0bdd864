"""The options after the `with` of a table or matrix declaration."""

import codecs
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from cogspec.errors import Span, SpecTypeError, format_list, suggest_name

_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}
_NON_FILE_CODECS = {"punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined"}


class ReadOptions(NamedTuple):
    """How to read a table. An option that is None is inferred from the file."""

    sheet: str | int | None = None
    header: int | None = None  # a line number from 1, or 0 for `header = false`
    footer: int | None = None  # the number of final rows that are not data
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing_values: frozenset[str] | None = None


def parse_option(name: str, value: object, span: Span) -> Any:
    """Validate the literal `value` of the option `name`. A set literal is passed as a tuple."""
    if name not in _PARSERS:
        hint = suggest_name(name, _PARSERS) or f"The options are {format_list(_PARSERS)}."
        raise SpecTypeError(span, f"there is no option `{name}` for reading a table", hint)
    parse, expected = _PARSERS[name]
    parsed = parse(value)
    if parsed is None:
        raise SpecTypeError(span, f"`{name}` must be {expected}")
    return parsed


def _parse_sheet(value: object) -> str | int | None:
    return value if isinstance(value, str) or (type(value) is int and value > 0) else None


def _parse_header(value: object) -> int | None:
    return int(value) if isinstance(value, int) and (value > 0 or value is False) else None


def _parse_footer(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def _parse_separator(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    separator = _SEPARATOR_NAMES.get(value, value)
    is_valid = len(separator) == 1 and separator.isascii() and separator not in '"\r\n\0'
    return separator if is_valid else None


def _parse_decimal(value: object) -> str | None:
    return str(value) if value in (".", ",") else None


def _parse_encoding(value: object) -> str | None:
    try:
        if isinstance(value, str) and codecs.lookup(value).name not in _NON_FILE_CODECS:
            "a".encode(value)  # raises for codecs that are not text encodings, such as zlib
            return value
    except LookupError, ValueError:
        pass
    return None


def _parse_missing_values(value: object) -> frozenset[str] | None:
    members = value if isinstance(value, tuple) else (value,)
    return frozenset(
        "" if member is None else str(float(member) if isinstance(member, Fraction) else member).strip()
        for member in members
    )


_PARSERS: dict[str, tuple[Callable[[object], object], str]] = {
    "sheet": (_parse_sheet, "a sheet's name, or its number from 1"),
    "header": (_parse_header, "a line number from 1, or `false`"),
    "footer": (_parse_footer, "a number of rows, from 0"),
    "separator": (_parse_separator, 'one ASCII character in quotes, such as ";", or "tab"'),
    "decimal": (_parse_decimal, '"." or ","'),
    "encoding": (_parse_encoding, 'the name of a text encoding, such as "utf-16" or "cp1252"'),
    "missing_values": (_parse_missing_values, "a set of values"),
}
