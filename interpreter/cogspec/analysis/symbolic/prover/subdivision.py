"""Search for a point of the open unit cube at which polynomials have given signs.

A region is split into simpler ones that cover it exactly, until each has a condition that its Bernstein
coefficients contradict. A variable that is restricted to a subinterval is rescaled to (0, 1), so the
condition `s > weak` is replaced by the substitution `s = weak + t*(1 - weak)`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from heapq import heappop, heappush
from itertools import combinations, count, product
from math import prod

from cogspec.analysis.symbolic.polynomials import Polynomial, get_coefficients, get_variables
from cogspec.analysis.symbolic.prover.bernstein import UnitCube, get_sign

type Point = defaultdict[int, Fraction]
type SignCondition = tuple[Polynomial, int]

_HALF = Fraction(1, 2)
_SIGNS = (1, -1, 0)


@dataclass(frozen=True)
class _Region:
    conditions: tuple[SignCondition, ...]
    # Each computes a variable's value before a substitution from the point after it.
    back_substitutions: tuple[tuple[int, Callable[[Point], Fraction]], ...] = ()
    bisection_count: int = 0
    is_ordered: bool = False

    def with_conditions(self, conditions: Iterable[SignCondition], replaced: Polynomial | None = None) -> _Region:
        remaining = (condition for condition in self.conditions if condition[0] is not replaced)
        return replace(self, conditions=(*conditions, *remaining))

    def with_back_substitution(self, variable: int, compute_value: Callable[[Point], Fraction]) -> _Region:
        return replace(self, back_substitutions=((variable, compute_value), *self.back_substitutions))


class RegionSearch:
    def __init__(self, cube: UnitCube) -> None:
        self.cube = cube

    def find_points(self, signs: Mapping[Polynomial, int]) -> Iterator[Point | None]:
        """Yield a point that satisfies `signs`, or None, for each region that is not shown to be empty.

        If the iterator ends without yielding a point, none exists. It may run until the budget is exceeded.
        """
        serials = count()
        queue = [(0, next(serials), _Region(tuple(signs.items())))]
        while queue:
            depth, _, candidate = heappop(queue)
            if region := self._simplify_region(candidate):
                yield self._try_center(region)
                for subregion in self._split_region(region) if region.conditions else ():
                    heappush(queue, (depth + 1, next(serials), subregion))

    def _simplify_region(self, region: _Region) -> _Region | None:
        """Remove the conditions of `region` that always hold. Return None if one never holds."""
        self.cube.budget.consume_steps(40 + len(region.back_substitutions))
        undecided: dict[Polynomial, int] = {}
        for polynomial, sign in sorted(region.conditions, key=lambda condition: len(condition[0])):
            if (known_sign := self.cube.find_constant_sign(polynomial)) is None:
                content, _, polynomial = self.cube.extract_boundary_factors(polynomial)
                sign *= get_sign(content)
                known_sign = undecided.setdefault(polynomial, sign)
            if known_sign != sign:
                return None
        return replace(region, conditions=tuple(undecided.items()))

    def _try_center(self, region: _Region) -> Point | None:
        if any(self.cube.get_center_sign(polynomial) != sign for polynomial, sign in region.conditions):
            return None
        point: Point = defaultdict(lambda: _HALF)
        for variable, compute_value in region.back_substitutions:
            point[variable] = compute_value(point)
        return point

    def _split_region(self, region: _Region) -> Iterator[_Region]:
        variable_lists = [get_variables(polynomial) for polynomial, _ in region.conditions]
        for polynomial, sign in region.conditions:
            if linear := [index for index, degree in enumerate(polynomial.degrees()) if degree == 1]:
                use_counts = {index: sum(index in used for used in variable_lists) for index in linear}
                variable = min(linear, key=use_counts.__getitem__)
                split = self._split_by_endpoints if sign and use_counts[variable] == 1 else self._split_at_root
                return split(region, polynomial, sign, variable)
        variables = sorted({index for used in variable_lists for index in used})
        if not region.bisection_count:
            for polynomial, sign in region.conditions:
                if (factors := self.cube.factor_polynomial(polynomial)) != {polynomial: 1}:
                    return self._split_by_factors(region, polynomial, sign, factors)
            has_corner_root = any(_has_corner_root(polynomial) for polynomial, _ in region.conditions)
            if has_corner_root and not region.is_ordered and 1 < len(variables) < 4:
                return self._split_by_order(region, variables)
        return self._bisect_region(region, variables[region.bisection_count % len(variables)])

    def _split_by_endpoints(self, region: _Region, linear: Polynomial, sign: int, variable: int) -> Iterator[_Region]:
        """Eliminate `variable`, which only `linear` reads: it attains `sign` if it does at an endpoint."""
        endpoint_values = _evaluate_endpoints(linear, variable)

        def compute_value(point: Point) -> Fraction:
            start, end = (sign * self.cube.evaluate(value, point) for value in endpoint_values)
            return _HALF if min(start, end) >= 0 else (Fraction(start, start - end) + (end > 0)) / 2

        for value in endpoint_values:
            yield region.with_conditions([(value, sign)], linear).with_back_substitution(variable, compute_value)

    def _split_at_root(self, region: _Region, linear: Polynomial, sign: int, variable: int) -> Iterator[_Region]:
        """Split by the signs of `linear` at the endpoints, and restrict `variable` to one side of a root."""
        start, end = _evaluate_endpoints(linear, variable)
        x = self.cube.variables[variable]
        for start_sign, end_sign in product(self._get_possible_signs(start), self._get_possible_signs(end)):
            subregion = region.with_conditions([(start, start_sign), (end, end_sign)], linear)
            if start_sign * end_sign < 0:
                left, right = start * start_sign, end * end_sign  # the root is left / (left + right)
                numerator = left * x if sign == start_sign else left + right * x if sign == end_sign else left
                yield self._substitute_variable(subregion, variable, numerator, left + right)
            elif get_sign(start_sign + end_sign) == sign:
                yield subregion

    def _split_by_factors(
        self, region: _Region, polynomial: Polynomial, sign: int, factors: Mapping[Polynomial, int]
    ) -> Iterator[_Region]:
        if not sign:
            yield from (region.with_conditions([(factor, 0)], polynomial) for factor in factors)
            return
        for signs in product(*(set(self._get_possible_signs(factor)) - {0} for factor in factors)):
            self.cube.budget.consume_steps(20)
            if prod(map(pow, signs, factors.values(), strict=True)) == sign:
                yield region.with_conditions(zip(factors, signs, strict=True), polynomial)

    def _split_by_order(self, region: _Region, variables: list[int]) -> Iterator[_Region]:
        """Split by the order of `variables`. Bisection never isolates the root of `p*p + q*q - p*q` at 0."""
        differences = [self.cube.variables[i] - self.cube.variables[j] for i, j in combinations(variables, 2)]
        for signs in product(_SIGNS, repeat=len(differences)):
            yield replace(region, is_ordered=True).with_conditions(zip(differences, signs, strict=True))

    def _bisect_region(self, region: _Region, variable: int) -> Iterator[_Region]:
        x, one = self.cube.variables[variable], self.cube.one
        region = replace(region, bisection_count=region.bisection_count + 1)
        for numerator in (x, one + x, one):
            yield self._substitute_variable(region, variable, numerator, 2 * one)

    def _get_possible_signs(self, polynomial: Polynomial) -> tuple[int, ...]:
        sign = self.cube.find_constant_sign(polynomial)
        return _SIGNS if sign is None else (sign,)

    def _substitute_variable(
        self, region: _Region, variable: int, numerator: Polynomial, denominator: Polynomial
    ) -> _Region:
        """Replace `variable` by a ratio. `denominator` is positive in `region`, so signs are preserved."""
        cube = self.cube
        conditions = tuple(
            (cube.substitute_variable(polynomial, variable, numerator, denominator), sign)
            for polynomial, sign in region.conditions
        )
        return replace(region, conditions=conditions).with_back_substitution(
            variable,
            lambda point: Fraction(cube.evaluate(numerator, point), cube.evaluate(denominator, point)),
        )


def _evaluate_endpoints(linear: Polynomial, variable: int) -> tuple[Polynomial, Polynomial]:
    intercept, slope = get_coefficients(linear, variable)
    return intercept, intercept + slope


def _has_corner_root(polynomial: Polynomial) -> bool:
    """Return whether `polynomial` is zero where all variables are 0, or where all are 1."""
    return not polynomial.const() or not sum(polynomial.values())
