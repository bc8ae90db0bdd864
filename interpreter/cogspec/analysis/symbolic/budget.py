"""Limits on exact algebra. They count steps, not seconds, so every machine gives the same result."""

from collections.abc import Mapping
from fractions import Fraction
from math import isqrt

type Rational = int | Fraction
type Bounds = Mapping[str, tuple[Fraction, Fraction]]  # lower and upper bound, by parameter name

MAX_DIGITS = 3_000
_MAX_BITS = MAX_DIGITS * 10 // 3


class BudgetExceededError(Exception):
    """A computation exceeded a limit. The message is a clause that names the limit."""


class Budget:
    """A count of remaining steps. One step takes about a microsecond."""

    def __init__(self, steps: int) -> None:
        self.remaining_steps = steps

    def consume_steps(self, steps: int) -> None:
        self.remaining_steps -= steps
        if self.remaining_steps < 0:
            raise BudgetExceededError("the algebra takes too many steps")


def count_bits(number: Rational) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def normalize_rational(number: Rational) -> Rational:
    """Check `number` against `MAX_DIGITS`, and convert an integer value to `int`, which is faster."""
    _check_bit_count(count_bits(number))
    return number.numerator if number.denominator == 1 else number


def compute_power(base: Rational, exponent: int) -> Rational:
    if base == 1:
        return 1
    _check_bit_count((count_bits(base) - 1) * abs(exponent))
    return normalize_rational(Fraction(base) ** exponent)


def find_rational_sqrt(number: Rational) -> Rational | None:
    """Return the square root of the non-negative `number`, or None if it is irrational."""
    root = Fraction(isqrt(number.numerator), isqrt(number.denominator))
    return root if root * root == number else None


def _check_bit_count(bit_count: int) -> None:
    if bit_count > _MAX_BITS:
        raise BudgetExceededError(f"an exact number has more than {MAX_DIGITS:,} digits")
