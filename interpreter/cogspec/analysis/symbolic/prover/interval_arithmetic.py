"""Evaluation of the scalar IR at one point: exact, or as a narrow rational interval if irrational."""

import math
import operator
from collections.abc import Callable, Mapping
from decimal import Context
from fractions import Fraction
from itertools import product
from typing import Any

from cogspec.analysis.symbolic.budget import (
    Budget,
    Rational,
    compute_power,
    count_bits,
    find_rational_sqrt,
    normalize_rational,
)
from cogspec.ir.primitives import compute_exact_round
from cogspec.ir.scalar.nodes import Scalar, ScalarNode

# One exact value, or a lower and an upper bound. It is empty if the value may be undefined.
type RationalInterval = tuple[Rational, ...]

_DECIMAL = Context(prec=50)  # its `exp`, `ln` and `sqrt` are correctly rounded
_MARGIN = Fraction(1, 10**30)
_MAX_EXPONENT = 1_000

# Each is monotonic in each argument, so its extrema are at the endpoints of their intervals.
_MONOTONIC: dict[str, Callable[..., Any]] = {"min": min, "max": max, "mul_no_nan": operator.mul}
_MONOTONIC |= {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")}


class IntervalEvaluator:
    def __init__(self, nodes: list[ScalarNode], point: Mapping[str, Fraction], budget: Budget) -> None:
        """Evaluate `nodes`, which are in topological order, at `point`."""
        self.values: dict[ScalarNode, RationalInterval] = {}
        self.is_exact = True  # if true, an empty interval means that the value is undefined
        for node in nodes:
            if node.op == "parameter":
                value: RationalInterval = (point[node.name],)
            else:
                value = self._apply_primitive(node.op, [self._get_interval(argument) for argument in node.operands])
            budget.consume_steps(
                8 + sum(4 + count_bits(normalize_rational(endpoint)) // 16 for endpoint in value) * len(value) ** 2
            )
            self.values[node] = value

    def get_truth_value(self, scalar: Scalar) -> bool | None:
        match _to_boolean(self._get_interval(scalar)):
            case [value]:
                return bool(value)
        return None

    def _get_interval(self, scalar: Scalar) -> RationalInterval:
        if isinstance(scalar, ScalarNode):
            return self.values[scalar]
        if isinstance(scalar, float):
            self.is_exact &= scalar != scalar  # an infinity is not undefined
            return ()
        return (scalar,)

    def _apply_primitive(self, operation: str, arguments: list[RationalInterval]) -> RationalInterval:
        match operation, arguments:
            case "select", [[index], *options] if index in range(len(options)):
                return options[int(index)]
            case "guard", [value, ok, *_] if _to_boolean(ok) == (1,):
                return value
            case "mul_no_nan" | "and", _ if (0,) in arguments:
                return (0,)
            case "or", _ if (1,) in arguments:
                return (1,)
            case _ if not all(arguments):
                return ()
            case _ if operation in _MONOTONIC:
                return _compute_hull(_MONOTONIC[operation], *arguments)
            case "div" | "prob_div", [a, b] if _to_boolean(b) == (1,):
                return _compute_hull(Fraction, a, b)
            case "mod", [[x], [y]] if y:
                return (x % y,)
            case "floor" | "round" as op, [a]:
                return _compute_hull(math.floor if op == "floor" else compute_exact_round, a)
            case "abs", [a]:
                return _compute_hull(abs, _include_zero(a))
            case "ne", [a, b]:
                return _to_boolean(_compute_hull(operator.sub, a, b))
            case "eq", _:
                return self._apply_primitive("not", [self._apply_primitive("ne", arguments)])
            case "not", [a]:
                return _compute_hull(operator.not_, _to_boolean(a))
            case "and" | "or", _:
                return _compute_hull(min if operation == "and" else max, *map(_to_boolean, arguments))
            case "pow", [a, [n]] if n.denominator == 1:
                return (
                    _compute_hull(compute_power, _include_zero(a), (int(n),))
                    if n >= 0 or _to_boolean(a) == (1,)
                    else ()
                )
            case "pow", [[0], b] if b[0] > 0:
                return (0,)
            case "pow", [a, b]:
                return self._apply_primitive(
                    "exp", [self._apply_primitive("mul", [b, self._apply_primitive("log", [a])])]
                )
            case "logistic", [a]:
                return _compute_hull(lambda odds: Fraction(odds, 1 + odds), self._apply_primitive("exp", [a]))
            case "lgamma", _:
                self.is_exact = False  # it has no enclosure, which does not mean that it is undefined
            case "exp" | "log" | "sqrt" | "normal_cdf", [a]:
                self.is_exact = False
                bounds = [_enclose_function(operation, endpoint) for endpoint in a]
                return _compute_hull(operator.pos, (bounds[0][0], bounds[-1][-1])) if all(bounds) else ()
        return ()


def _compute_hull(function: Callable[..., Rational], *arguments: RationalInterval) -> RationalInterval:
    values = [function(*corner) for corner in product(*arguments)]
    if len(values) < 2:
        return tuple(values)
    lower, upper = min(values), max(values)
    return (lower,) if lower == upper else (lower, upper)


def _include_zero(value: RationalInterval) -> RationalInterval:
    """Add 0, the turning point of `abs` and of even powers, if the interval `value` contains it."""
    return (*value, 0) if value[0] < 0 < value[-1] else value


def _to_boolean(value: RationalInterval) -> RationalInterval:
    return _compute_hull(bool, _include_zero(value)) if value else ()


def _enclose_function(function: str, x: Rational) -> RationalInterval:
    decimal = _DECIMAL.divide(x.numerator, x.denominator)
    if function == "exp" and -_MAX_EXPONENT < x < _MAX_EXPONENT:
        y = Fraction(_DECIMAL.exp(decimal))
        return (y - y * _MARGIN, y + y * _MARGIN) if x else (1,)
    if function == "log" and x > 0:
        y = Fraction(_DECIMAL.ln(decimal))
        return (y - _MARGIN, y + _MARGIN) if x != 1 else (0,)
    if function == "normal_cdf" and -30 < x < 30:
        y = Fraction(math.erfc(-float(x) / math.sqrt(2))) / 2
        return (y - y / 10**9, y + y / 10**9) if x else (Fraction(1, 2),)  # far wider than float64's error
    if function == "sqrt" and x >= 0:
        y, root = Fraction(_DECIMAL.sqrt(decimal)), find_rational_sqrt(x)
        return (y - y * _MARGIN, y + y * _MARGIN) if root is None else (root,)
    return ()
