"""Linear-time operations on the elements of SymPy's polynomial rings. Variables are identified by index."""

from functools import cache
from itertools import accumulate
from typing import Any

from sympy import ZZ, Symbol
from sympy.polys.rings import PolyElement as Polynomial
from sympy.polys.rings import PolyRing

__all__ = ["Polynomial", "divide_by_boundary", "get_coefficients", "get_ring", "get_variables"]


@cache
def get_ring(variable_count: int) -> PolyRing:
    """Return the ring of polynomials with integer coefficients in `variable_count` variables."""
    return PolyRing([Symbol(f"x{index}") for index in range(variable_count)], ZZ)


def get_variables(polynomial: Polynomial) -> list[int]:
    return [index for index, exponents in enumerate(zip(*polynomial, strict=True)) if any(exponents)]


def get_coefficients(polynomial: Polynomial, variable: int) -> list[Polynomial]:
    """Return the coefficient of each power of `variable` in `polynomial`, starting with power 0."""
    degree = max((monomial[variable] for monomial in polynomial), default=0)
    terms: list[dict[tuple[int, ...], Any]] = [{} for _ in range(degree + 1)]
    for monomial, coefficient in polynomial.items():
        terms[monomial[variable]][(*monomial[:variable], 0, *monomial[variable + 1 :])] = coefficient
    return list(map(polynomial.new, terms))


def divide_by_boundary(polynomial: Polynomial, variable: int, root: int) -> tuple[Polynomial, Polynomial]:
    """Return the quotient and remainder of `polynomial` divided by `variable - root`, for `root` 0 or 1.

    This is synthetic division. SymPy's `div` takes quadratic time in the number of terms.
    """
    coefficients = get_coefficients(polynomial, variable)
    remainder, *quotient_coefficients = list(accumulate(coefficients[::-1]))[::-1] if root else coefficients
    quotient = {
        (*monomial[:variable], exponent, *monomial[variable + 1 :]): number
        for exponent, coefficient in enumerate(quotient_coefficients)
        for monomial, number in coefficient.items()
    }
    return polynomial.new(quotient), remainder
