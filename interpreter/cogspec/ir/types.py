"""The numbers, arrays and intervals that IR nodes denote."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from numpy.typing import NDArray

type Array = NDArray[Any]  # a node's value has one dimension for each axis, then the batch dimension
type Number = int | Fraction | float  # a float denotes the shortest decimal that rounds to it
type Rational = int | Fraction


class Interval(NamedTuple):
    """Bounds on the values of a node, wherever it is not NaN."""

    low: float
    high: float
    is_integer: bool = False

    @property
    def is_boolean(self) -> bool:
        return self.is_integer and self.low >= 0 and self.high <= 1


REAL_RANGE = Interval(-math.inf, math.inf)
PROBABILITY_RANGE = Interval(0, 1)
BOOLEAN_RANGE = Interval(0, 1, is_integer=True)


def to_rational(number: Number) -> Rational | None:
    """Return `number` exactly, or None if it is infinite or NaN."""
    if not isinstance(number, float):
        return number
    if number.is_integer():
        return int(number)
    return Fraction(repr(number)) if math.isfinite(number) else None


def to_float(number: Number) -> float:
    """Return the float nearest to `number`, or an infinity on overflow."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def to_literal(value: float) -> Number:
    """Return `value` as an int if it is an exactly representable integer, and otherwise unchanged."""
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
