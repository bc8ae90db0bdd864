"""Rows of probabilities as text, gathered from a whole file so that they are read and checked in bulk."""

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 1e-3  # how far from 1 a row may sum and still be normalised


class InvalidRowError(Exception):
    """A row that is not a distribution. `args` holds the row's text and a message."""


def parse_distributions(rows: list[str], width: int) -> NDArray[np.float64]:
    """Parse and normalise `rows` of `width` numbers. Bisection finds the first invalid row."""
    try:
        return _parse_rows(rows, width)
    except ValueError as error:
        if len(rows) == 1:
            raise InvalidRowError(rows[0], str(error)) from None
    half = len(rows) // 2
    return np.concatenate([parse_distributions(rows[:half], width), parse_distributions(rows[half:], width)])


def split_numbers(row: str) -> list[str]:
    return row.replace(",", " ").split()


def _parse_rows(rows: list[str], width: int) -> NDArray[np.float64]:
    """Parse `rows` in bulk. A `ValueError` has an accurate message only if there is one row."""
    text = " nan ".join([*rows, ""])  # marks where each row ends
    tokens = split_numbers(text)
    try:
        numbers = np.fromiter(map(float, tokens), np.float64, len(tokens))
    except ValueError:
        numbers = np.empty(0)
    if "_" in text or len(numbers) - np.isfinite(numbers).sum() != len(rows):
        raise ValueError("this row holds something other than probabilities")
    if len(numbers) != len(rows) * (width + 1) or not np.isnan(numbers[width :: width + 1]).all():
        raise ValueError(f"{width} probabilities are needed here, not {len(numbers) - 1}")
    table = numbers.reshape(len(rows), width + 1)[:, :width]
    if table.min() < 0:
        raise ValueError(f"the probability {table.min():g} is negative")
    with np.errstate(over="ignore"):
        totals = table.sum(axis=1, keepdims=True)
    if abs(totals - 1).max() > TOLERANCE + 1e-12:  # three times 0.333 is just inside
        raise ValueError(f"the probabilities sum to {totals[0, 0]:.6g}, not 1")
    normalised: NDArray[np.float64] = table / totals
    return normalised
