"""The rule by which a data cell matches a value: letter case and leading zeros are ignored.

A table applies it when it reads a column, so `=`, `in`, `by`, sets and joins all see the same cells.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from cogspec.data.cell_parser import Cell, Text
from cogspec.errors import DataError, Span
from cogspec.ir.types import Array

_DOTTED_IDENTIFIER = re.compile(r"[1-9][0-9]*[.,]0*[1-9][0-9]*")


def get_match_key(text: str) -> str:
    """Return the key that `text` shares with every spelling that matches it."""
    key = text.strip().casefold()
    return key.lstrip("0") or "0" if key.isdecimal() else key


def find_colliding_keys(spellings: Iterable[str]) -> set[str]:
    """Return the match keys that two or more distinct `spellings` have."""
    return {key for key, count in Counter(map(get_match_key, set(spellings))).items() if count > 1}


def merge_spellings(
    cells: Sequence[Cell], codes: Array, exact_keys: Collection[str], get_span: Callable[[int], Span]
) -> tuple[Sequence[Cell], Array]:
    """Replace each label in the dictionary-encoded column (`cells`, `codes`) by its first spelling.

    A label with a key in `exact_keys` becomes a plain `str`, which matches only its own spelling.
    Two paddings of one number may be one identifier or two sequences, so they raise an error at the
    span that `get_span` returns for the row.
    """
    keys = {code: get_match_key(cell) for code, cell in enumerate(cells) if isinstance(cell, str)}
    if any(key.isdecimal() for key in keys.values()):
        keys |= {code: str(cell) for code, cell in enumerate(cells) if type(cell) is int}
    is_padding_exact = any(key.isdecimal() and key in exact_keys for key in keys.values())
    merged: list[Cell] = []
    new_codes: list[int] = []
    code_by_key: dict[str, int] = {}
    for code, cell in enumerate(cells if keys else ()):
        key, new_code = keys.get(code), len(merged)
        if key is not None and (key in exact_keys or (is_padding_exact and key.isdecimal())):
            cell = str(cell) if isinstance(cell, Text) else cell  # type: ignore[assignment]
        elif key is not None:
            new_code = code_by_key.setdefault(key, new_code)
            if new_code < len(merged) and key.isdecimal():
                raise DataError(
                    get_span(int(np.argmax(codes == code))),
                    f"`{merged[new_code]}` and `{cell}` in this column differ only in leading zeros, "
                    "so they may be one value or two",
                    "If they are one, write them alike. If they are two, list both in the spec: "
                    f'`set distinct = {{"{merged[new_code]}", "{cell}"}}`.',
                )
        new_codes.append(new_code)
        if new_code == len(merged):
            merged.append(cell)
    return (merged, np.array(new_codes)[codes]) if keys else (cells, codes)


def find_ambiguous_numbers(texts: Sequence[str]) -> dict[float, tuple[str, str]]:
    """Return each number that the column `texts` spells in two ways, such as 1.1 and 1.10, with both."""
    first_spellings: dict[float, str] = {}
    ambiguous: dict[float, tuple[str, str]] = {}
    for text in filter(_DOTTED_IDENTIFIER.fullmatch, map(str.strip, dict.fromkeys(texts))):
        number = float(text.replace(",", "."))
        first = first_spellings.setdefault(number, text)
        if len(first) != len(text):
            ambiguous.setdefault(number, (first, text))
    return ambiguous
