"""Sign tests and arithmetic for polynomials on the open unit cube, where every variable is in (0, 1)."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import chain
from math import prod

from cogspec.analysis.symbolic.budget import Budget, BudgetExceededError, Rational
from cogspec.analysis.symbolic.polynomials import (
    Polynomial,
    divide_by_boundary,
    get_coefficients,
    get_ring,
    get_variables,
)

_MAX_DEGREE = 255  # in any one variable
# SymPy's factorization can't be interrupted, so its input is limited instead.
_MAX_FACTORIZATION_COST = 20_000  # terms * total degree * variables
_MAX_FACTORIZATION_DEGREE = 24
_MAX_FACTORIZATION_BITS = 400


def get_sign(number: Rational) -> int:
    return (number > 0) - (number < 0)


class UnitCube:
    """Polynomial arithmetic in `variable_count` variables, which consumes steps from `budget`."""

    def __init__(self, variable_count: int, budget: Budget) -> None:
        self.budget = budget
        ring = get_ring(variable_count)
        self.one: Polynomial = ring.one
        self.variables: tuple[Polynomial, ...] = ring.gens
        self._signs: dict[Polynomial, int | None] = {}
        self._factors: dict[Polynomial, dict[Polynomial, int]] = {}

    def multiply(self, left: Polynomial, right: Polynomial) -> Polynomial:
        word_count = (1 + _count_coefficient_bits(left) // 512) * (1 + _count_coefficient_bits(right) // 512)
        self.budget.consume_steps(4 + len(left) + len(right) + len(left) * len(right) * word_count // 4)
        product = left * right
        if max(chain.from_iterable(product), default=0) > _MAX_DEGREE:
            raise BudgetExceededError("its degree is too high")
        return product

    def expand_factors(self, factors: Mapping[Polynomial, int]) -> Polynomial:
        """Return the product of the `factors` that have positive exponents."""
        result = self.one
        for base, exponent in factors.items():
            for _ in range(exponent):
                result = self.multiply(result, base)
        return result

    def substitute_variable(
        self, polynomial: Polynomial, variable: int, numerator: Polynomial, denominator: Polynomial
    ) -> Polynomial:
        """Replace `variable` in `polynomial` by `numerator / denominator`, and clear the denominator."""
        *coefficients, result = get_coefficients(polynomial, variable)
        scale = self.one
        for coefficient in reversed(coefficients):
            scale = self.multiply(scale, denominator)
            result = self.multiply(result, numerator) + self.multiply(coefficient, scale)
        return result

    def evaluate(self, polynomial: Polynomial, point: Mapping[int, Fraction]) -> Rational:
        variables = get_variables(polynomial)
        self.budget.consume_steps(6 * len(polynomial) * (1 + len(variables)))
        return sum(
            int(coefficient) * prod(point[index] ** monomial[index] for index in variables)
            for monomial, coefficient in polynomial.items()
        )

    def get_center_sign(self, polynomial: Polynomial) -> int:
        """Return the sign of `polynomial` at the point where every variable is 1/2."""
        self.budget.consume_steps(2 * len(polynomial))
        degree = max(map(sum, polynomial))
        return get_sign(sum(int(number) << degree - sum(monomial) for monomial, number in polynomial.items()))

    def find_constant_sign(self, polynomial: Polynomial) -> int | None:
        """Return the sign of `polynomial` on the whole cube, or None if its Bernstein coefficients differ.

        A polynomial of degree d in x is a sum of the positive terms x**k * (1 - x)**(d - k), each times a
        polynomial in the other variables. It has any sign that all the nonzero ones among those share.
        """
        self.budget.consume_steps(4 + len(polynomial) // 4)
        signs = {1 if coefficient > 0 else -1 for coefficient in polynomial.values()}
        if len(signs) < 2:
            return sum(signs)
        if polynomial not in self._signs:
            self._signs[polynomial] = self._find_bernstein_sign(polynomial)
        return self._signs[polynomial]

    def _find_bernstein_sign(self, polynomial: Polynomial) -> int | None:
        constant, *coefficients = get_coefficients(polynomial, get_variables(polynomial)[0])
        weights = [constant]
        for coefficient in coefficients:
            self.budget.consume_steps(sum(3 + len(weight) // 2 for weight in (*weights, coefficient)))
            weights = [constant, *(a + b for a, b in zip(weights, [*weights[1:], coefficient], strict=True))]
        common_sign = 0
        for weight in (weights.pop(), *weights):  # the first and last are the most likely to differ
            sign = self.find_constant_sign(weight)
            if sign is None or sign * common_sign < 0:
                return None
            common_sign = common_sign or sign
        return common_sign

    def extract_boundary_factors(self, polynomial: Polynomial) -> tuple[int, dict[Polynomial, int], Polynomial]:
        """Split a nonzero `polynomial` into its content, powers of `x` and `1 - x`, and a primitive part."""
        factors: dict[Polynomial, int] = {}
        for variable in get_variables(polynomial):
            x = self.variables[variable]
            for root in (0, 1):
                while _has_root(polynomial, variable, root):
                    self.budget.consume_steps(10 + 2 * len(polynomial))
                    quotient, _ = divide_by_boundary(polynomial, variable, root)
                    factor, polynomial = (self.one - x, -quotient) if root else (x, quotient)
                    factors[factor] = factors.get(factor, 0) + 1
            self.budget.consume_steps(8 + len(polynomial) // 2)
        content, primitive_part = _split_content(polynomial)
        return content, factors, primitive_part

    def factor_polynomial(self, polynomial: Polynomial) -> dict[Polynomial, int]:
        """Return the factors of the primitive `polynomial`, with exponents. A large one is not factored."""
        if polynomial not in self._factors:
            degree = max(map(sum, polynomial))
            cost = len(polynomial) * degree * len(get_variables(polynomial))
            factors = {polynomial: 1}
            if (
                cost <= _MAX_FACTORIZATION_COST
                and degree <= _MAX_FACTORIZATION_DEGREE
                and _count_coefficient_bits(polynomial) <= _MAX_FACTORIZATION_BITS
            ):
                self.budget.consume_steps(2_000 + 100 * cost)
                factors = {_split_content(base)[1]: n for base, n in polynomial.factor_list()[1]}
            is_exact = self.expand_factors(factors) == polynomial
            self._factors[polynomial] = factors if is_exact else {polynomial: 1}
        return self._factors[polynomial]


def _has_root(polynomial: Polynomial, variable: int, root: int) -> bool:
    if root == 0:
        return all(monomial[variable] for monomial in polynomial)
    return not sum(polynomial.values()) and not divide_by_boundary(polynomial, variable, 1)[1]


def _split_content(polynomial: Polynomial) -> tuple[int, Polynomial]:
    """Return the content and primitive part of `polynomial`. The part's lowest term is positive."""
    content, part = polynomial.primitive()
    return (int(content), part) if part[min(part)] > 0 else (-int(content), -part)


def _count_coefficient_bits(polynomial: Polynomial) -> int:
    return max((int(coefficient).bit_length() for coefficient in polynomial.values()), default=0)
