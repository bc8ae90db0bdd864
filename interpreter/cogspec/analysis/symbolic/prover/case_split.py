"""Case analysis of a claim. Within one case, every scalar node is one rational function.

A case is a conjunction of sign conditions on polynomials. Parameters are rescaled to the unit cube. The value
of a function such as `exp` is an auxiliary variable, constrained only by its range and by monotonicity. This
over-approximates: a claim that holds in every case is true, but a case may contain infeasible points.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from math import prod
from typing import NamedTuple

from cogspec.analysis.symbolic.budget import Bounds, BudgetExceededError, Rational, compute_power, normalize_rational
from cogspec.analysis.symbolic.polynomials import Polynomial
from cogspec.analysis.symbolic.prover.bernstein import UnitCube, get_sign
from cogspec.analysis.symbolic.prover.subdivision import RegionSearch
from cogspec.ir.scalar.nodes import Scalar, ScalarNode, sort_scalar_nodes

MAX_VARIABLES = 200

_PRUNING_REGION_LIMIT = 12  # regions searched before a case is assumed to be nonempty
_SATISFYING_SIGNS = {"eq": (0,), "ne": (-1, 1), "lt": (-1,), "le": (-1, 0)}


class RationalFunction(NamedTuple):
    """A coefficient times powers of primitive polynomials. Those with negative exponents are nonzero."""

    coefficient: Rational
    factors: Mapping[Polynomial, int] = frozendict()

    def multiply(self, other: RationalFunction, power: int = 1) -> RationalFunction:
        coefficient = normalize_rational(self.coefficient * compute_power(other.coefficient, power))
        factors = dict(self.factors)
        for base, exponent in other.factors.items():
            factors[base] = factors.get(base, 0) + exponent * power
        return RationalFunction(coefficient, {base: n for base, n in factors.items() if n and coefficient})


_ZERO, _ONE = RationalFunction(0), RationalFunction(1)
_KNOWN_POINTS = {"exp": (_ZERO, _ONE), "log": (_ONE, _ZERO), "sqrt": (_ZERO, _ZERO)}
_KNOWN_POINTS["logistic"] = _KNOWN_POINTS["normal_cdf"] = (_ZERO, RationalFunction(Fraction(1, 2)))


class _UndeterminedSignError(Exception):
    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial


def count_variables(nodes: list[ScalarNode]) -> int:
    """Return how many polynomial variables `nodes` can need, up to `MAX_VARIABLES`."""
    counts = {"parameter": 1, "pow": 2} | dict.fromkeys(_KNOWN_POINTS, 1)
    needed = [node for node in nodes if node.op != "pow" or not isinstance(node.operands[1], int)]
    return min(1 + sum(counts.get(node.op, 0) for node in needed), MAX_VARIABLES)


def find_failing_cases(
    claim: Scalar, assumption: Scalar, bounds: Bounds, cube: UnitCube
) -> Iterator[dict[Polynomial, int]]:
    """Yield cases that cover every point where `assumption` is undefined, or is true and `claim` is not.

    Variable i of `cube` is the ith parameter of `bounds`.
    """
    nodes = list(dict.fromkeys(sort_scalar_nodes([assumption]) + sort_scalar_nodes([claim])))
    stack = [_Case(cube, bounds, {}, {}, [])]
    while stack:
        case = stack.pop()
        try:
            if case.is_failing(claim, assumption, nodes):
                yield case.signs
        except _UndeterminedSignError as error:
            subcases = [case.with_sign(error.polynomial, sign) for sign in (0, -1, 1)]
            stack += [subcase for subcase in subcases if not subcase.is_trivially_empty()]


@dataclass
class _Case:
    """One case. In `values`, None means undefined, infinite or unsupported, and is never true."""

    cube: UnitCube
    bounds: Bounds
    signs: dict[Polynomial, int]
    values: dict[ScalarNode, RationalFunction | None]
    calls: list[tuple[str, RationalFunction, RationalFunction]]  # function, argument and value

    def with_sign(self, polynomial: Polynomial, sign: int) -> _Case:
        self.cube.budget.consume_steps(20 + len(self.values) // 16)
        return _Case(self.cube, self.bounds, self.signs | {polynomial: sign}, {**self.values}, [*self.calls])

    def is_trivially_empty(self) -> bool:
        points = enumerate(islice(RegionSearch(self.cube).find_points(self.signs), _PRUNING_REGION_LIMIT), 1)
        return not any(point is not None or count == _PRUNING_REGION_LIMIT for count, point in points)

    def is_failing(self, claim: Scalar, assumption: Scalar, nodes: list[ScalarNode]) -> bool:
        """Return whether `claim` fails, resuming at the element of `nodes` that caused the last split."""
        for node in nodes[len(self.values) :]:
            if self._is_evaluated(assumption) and self._get_truth_value(assumption) is False:
                return False
            self.cube.budget.consume_steps(15)
            self.values[node] = self._evaluate_node(node, [self._get_value(argument) for argument in node.operands])
        is_assumed = self._get_truth_value(assumption)
        return is_assumed is None or is_assumed and not self._get_truth_value(claim)

    def _is_evaluated(self, scalar: Scalar) -> bool:
        return not isinstance(scalar, ScalarNode) or scalar in self.values

    def _get_truth_value(self, scalar: Scalar) -> bool | None:
        value = self._get_value(scalar)
        return None if value is None else self._get_sign(value) != 0

    def _get_value(self, scalar: Scalar) -> RationalFunction | None:
        if isinstance(scalar, ScalarNode):
            return self.values[scalar]
        return None if isinstance(scalar, float) else RationalFunction(scalar)

    def _evaluate_node(self, node: ScalarNode, values: list[RationalFunction | None]) -> RationalFunction | None:
        match node.op, values:
            case "parameter", _:
                low, high = self.bounds[node.name]
                x = self._get_variable(list(self.bounds).index(node.name))
                return self._add_values(RationalFunction(low), RationalFunction(high - low, {x: 1}))
            case "select", [RationalFunction() as selector, *options]:
                chosen = (o for i, o in enumerate(options) if not self._compare_values(selector, RationalFunction(i)))
                return next(chosen, None)
            case "guard", [value, RationalFunction() as ok, *_]:
                return value if self._get_sign(ok) else None
            case "mul_no_nan" | "and", [None, RationalFunction() as other] | [RationalFunction() as other, None]:
                return None if self._get_sign(other) else _ZERO
            case "or", [None, RationalFunction() as other] | [RationalFunction() as other, None]:
                return _ONE if self._get_sign(other) else None
        arguments = [value for value in values if value is not None]
        return self._apply_primitive(node.op, arguments) if len(arguments) == len(values) else None

    def _apply_primitive(self, operation: str, arguments: list[RationalFunction]) -> RationalFunction | None:
        match operation, arguments:
            case "add", [a, b]:
                return self._add_values(a, b)
            case "sub", [a, b]:
                return self._subtract_values(a, b)
            case "neg", [a]:
                return a.multiply(RationalFunction(-1))
            case "mul" | "mul_no_nan", [a, b]:
                return a.multiply(b)
            case "div" | "prob_div", [a, b]:
                return a.multiply(b, -1) if self._get_sign(b) else None
            case "pow", [a, b]:
                return self._raise_to_power(a, b)
            case "mod", [a, b] if b.coefficient and not a.factors and not b.factors:
                return RationalFunction(a.coefficient % b.coefficient)
            case "abs", [a]:
                return a.multiply(RationalFunction(self._get_sign(a)))
            case "min" | "max", [a, b]:
                return a if (self._compare_values(a, b) < 0) == (operation == "min") else b
            case "eq" | "ne" | "lt" | "le", [a, b]:
                return RationalFunction(int(self._compare_values(a, b) in _SATISFYING_SIGNS[operation]))
            case "and" | "or", _:
                return RationalFunction(int((all if operation == "and" else any)(map(self._get_sign, arguments))))
            case "not", [a]:
                return _ZERO if self._get_sign(a) else _ONE
            case "log", [a] if self._get_sign(a) <= 0:
                return None
            case "sqrt", [a] if self._get_sign(a) < 0:
                return None
            case "exp" | "log" | "sqrt" | "logistic" | "normal_cdf", [a]:
                return self._apply_function(operation, a)
        return None

    def _get_sign(self, ratio: RationalFunction) -> int:
        signs = []
        for base, power in ratio.factors.items():
            sign = self.signs[base] if base in self.signs else self.cube.find_constant_sign(base)
            if sign is None:
                raise _UndeterminedSignError(base)
            if not sign:
                return 0
            signs.append(sign if power % 2 else 1)
        return get_sign(ratio.coefficient) * prod(signs)

    def _compare_values(self, left: RationalFunction, right: RationalFunction) -> int:
        return self._get_sign(self._subtract_values(left, right))

    def _from_polynomial(self, polynomial: Polynomial) -> RationalFunction:
        if not polynomial:
            return _ZERO
        coefficient, factors, cofactor = self.cube.extract_boundary_factors(polynomial)
        return RationalFunction(coefficient, factors if cofactor == self.cube.one else factors | {cofactor: 1})

    def _subtract_values(self, left: RationalFunction, right: RationalFunction) -> RationalFunction:
        return self._add_values(left, RationalFunction(-right.coefficient, right.factors))

    def _add_values(self, left: RationalFunction, right: RationalFunction) -> RationalFunction:
        if not left.coefficient or not right.coefficient:
            return left if left.coefficient else right
        powers = {
            base: min(left.factors.get(base, 0), right.factors.get(base, 0)) for base in (*left.factors, *right.factors)
        }
        common = RationalFunction(Fraction(1, left.coefficient.denominator * right.coefficient.denominator), powers)
        first, second = (
            self.cube.expand_factors(cofactor.factors) * int(cofactor.coefficient)
            for cofactor in (left.multiply(common, -1), right.multiply(common, -1))
        )
        return common.multiply(self._from_polynomial(first + second))

    def _raise_to_power(self, base: RationalFunction, exponent: RationalFunction) -> RationalFunction | None:
        if not exponent.factors and exponent.coefficient.denominator == 1:
            is_defined = exponent.coefficient >= 0 or self._get_sign(base)
            return _ONE.multiply(base, int(exponent.coefficient)) if is_defined else None
        if not self._get_sign(base):
            return {1: _ZERO, 0: _ONE, -1: None}[self._get_sign(exponent)]
        return (
            self._apply_function("exp", exponent.multiply(self._apply_function("log", base)))
            if self._get_sign(base) > 0
            else None
        )

    def _apply_function(self, function: str, argument: RationalFunction) -> RationalFunction:
        """Return a variable for the strictly increasing `function` at `argument`, ordered among its calls."""
        points = [_KNOWN_POINTS[function], *((x, y) for name, x, y in self.calls if name == function)]
        order = []
        for known_argument, value in points:
            if not (sign := self._compare_values(argument, known_argument)):
                return value
            order.append((value, sign))

        x = self._get_variable(len(self.bounds) + len(self.calls))
        odds = RationalFunction(1, {x: 1, self.cube.one - x: -1})
        result = self._from_polynomial(x) if function in ("logistic", "normal_cdf") else odds
        if function == "log":
            result = self._subtract_values(odds, _ONE.multiply(odds, -1))
        constraints = [(self._subtract_values(result, value), sign) for value, sign in order]
        if function == "sqrt":
            constraints.append((self._subtract_values(result.multiply(result), argument), 0))
        for difference, sign in constraints:  # where the sign is not 0, the denominators are `x` and `1 - x`
            self.signs[self.cube.expand_factors(difference.factors)] = sign * get_sign(difference.coefficient)
        self.calls.append((function, argument, result))
        return result

    def _get_variable(self, index: int) -> Polynomial:
        if index >= MAX_VARIABLES:
            raise BudgetExceededError(f"it has more than {MAX_VARIABLES} variables")
        return self.cube.variables[index]
