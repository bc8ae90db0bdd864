"""Translation of the scalar IR to simplified expressions, in topological order.

The nesting that variable elimination produced is kept, because the expanded form is slow and unreadable.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cogspec.analysis.symbolic.budget import Budget, Rational, find_rational_sqrt
from cogspec.analysis.symbolic.closed_form.expressions import Expression, ExpressionBuilder
from cogspec.analysis.symbolic.closed_form.simplify import SumSimplifier
from cogspec.ir.primitives import evaluate_exact
from cogspec.ir.scalar.nodes import Scalar, ScalarNode

MAX_STEPS = 4_000_000


@dataclass(frozen=True)
class Undefined:
    """The value of a node that is undefined for all parameter values. An untaken branch discards it."""

    reason: str


IMPOSSIBLE_EVIDENCE = Undefined("the evidence is impossible")
DIVISION_BY_ZERO = Undefined("it divides by zero")
NOT_A_NUMBER = Undefined("it is not a number")

type Value = Expression | Undefined

COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_CONSTANT_FOLDERS: dict[str, Callable[..., Rational]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "mod": operator.mod,
    "not": operator.not_,
}


class Translator:
    """Builds expressions that equal their nodes wherever the nodes are defined."""

    def __init__(self) -> None:
        self.builder = builder = ExpressionBuilder(Budget(MAX_STEPS))
        self.log_zero = builder.make_atom("log", builder.zero)  # represents negative infinity
        self._simplifier = SumSimplifier(builder)
        self._values: dict[ScalarNode, Value] = {}

    def get_value(self, scalar: Scalar) -> Value:
        """Return the value of `scalar`, which is a constant or a translated node."""
        if isinstance(scalar, ScalarNode):
            return self._values[scalar]
        if not isinstance(scalar, float):
            return self.builder.make_number(scalar)
        if math.isnan(scalar):
            return NOT_A_NUMBER
        return self.builder.scale(1 if scalar < 0 else -1, self.log_zero)

    def translate_node(self, node: ScalarNode) -> None:
        self.builder.budget.consume_steps(5)
        if node.op == "parameter":
            self._values[node] = self.builder.make_atom("name", name=node.name)
        else:
            self._values[node] = self.apply_primitive(node.op, list(map(self.get_value, node.operands)))

    def apply_primitive(self, primitive: str, values: Sequence[Value]) -> Value:
        zero = self.builder.zero
        match primitive, values:
            case "select", [Expression() as selector, *options]:
                return self._select_option(selector, options)
            case "guard", [value, condition, *_]:
                return NOT_A_NUMBER if condition == zero else value
            case "mul_no_nan", _ if zero in values:
                return zero
            case "mul_no_nan" | "and" | "or", [Undefined(), Expression() as other] | [
                Expression() as other,
                Undefined(),
            ]:
                absorbing = self.builder.one if primitive == "or" else zero
                if other == absorbing or other.is_piecewise:
                    return absorbing
        arguments = [value for value in values if isinstance(value, Expression)]
        if len(arguments) < len(values):
            return next(value for value in values if isinstance(value, Undefined))
        return self._apply_strict_primitive(primitive, arguments)

    def _apply_strict_primitive(self, primitive: str, arguments: list[Expression]) -> Value:
        builder = self.builder
        match primitive, arguments:
            case "add", [a, b]:
                return self._add_expressions(a, b)
            case "sub", [a, b]:
                return self._add_expressions(a, builder.scale(-1, b))
            case "neg", [a]:
                return builder.scale(-1, a)
            case "mul" | "mul_no_nan", [a, b]:
                return self._simplifier.multiply(a, b)
            case "prob_div", [_, builder.zero]:
                return IMPOSSIBLE_EVIDENCE
            case "div" | "mod", [_, builder.zero]:
                return DIVISION_BY_ZERO
            case "div" | "prob_div", [a, b]:
                return self._divide_expressions(a, b)
            case "pow", [a, b]:
                return self._raise_to_power(a, b)
            case "exp", [a]:
                return self._apply_exp(a)
            case "log", [builder.one]:
                return builder.zero
            case "log", [Expression(kind="exp", arguments=[a])]:
                return a
            case "log" | "sqrt", [Expression(kind="number") as a] if a.number < 0:
                return NOT_A_NUMBER
            case "sqrt", [Expression(kind="number") as a] if (root := find_rational_sqrt(a.number)) is not None:
                return builder.make_number(root)
            case "lgamma", [Expression(kind="number") as a] if a.number <= 0:
                return NOT_A_NUMBER
            case "floor" | "round" | "normal_cdf" | "lgamma" as op, [Expression(kind="number") as a]:
                if (exact := evaluate_exact(op, (a.number,))) is not None:
                    return builder.make_number(exact)
            case "and" | "or", _:
                return builder.make_connective(primitive, *arguments)
            case "min" | "max", [a, b] if a == b:
                return a
            case _, [a, b] if primitive in COMPARISONS:
                if difference := builder.find_constant(a.fingerprint - b.fingerprint):
                    return builder.make_number(int(COMPARISONS[primitive](difference.number, 0)))
            case _ if primitive in _CONSTANT_FOLDERS and all(a.kind == "number" for a in arguments):
                return builder.make_number(_CONSTANT_FOLDERS[primitive](*(a.number for a in arguments)))
        return builder.make_atom(primitive, *arguments)

    def _is_infinite(self, expression: Expression) -> bool:
        return expression.as_product()[1] == {self.log_zero: 1}

    def _add_expressions(self, left: Expression, right: Expression) -> Value:
        infinities = [operand for operand in (left, right) if self._is_infinite(operand)]
        if len({infinity.number > 0 for infinity in infinities}) > 1:
            return NOT_A_NUMBER
        return infinities[0] if infinities else self._simplifier.add(left, right)

    def _divide_expressions(self, numerator: Expression, denominator: Expression) -> Value:
        builder = self.builder
        if self._is_infinite(denominator):
            return NOT_A_NUMBER if self._is_infinite(numerator) else builder.zero
        ratio = builder.multiply(numerator, denominator, -1)
        return builder.find_constant(ratio.fingerprint) or builder.find_shortest(ratio.fingerprint) or ratio

    def _raise_to_power(self, base: Expression, exponent: Expression) -> Value:
        """Return `base**exponent` in the one form that SymPy prints, so that it parses back unchanged."""
        builder = self.builder
        if base == builder.one:
            return base
        if exponent.kind == "number":
            if base == builder.zero and exponent.number < 0:
                return DIVISION_BY_ZERO
            if isinstance(exponent.number, int):
                return builder.multiply(builder.one, base, exponent.number)
            if 2 * exponent.number == 1:
                return self._apply_strict_primitive("sqrt", [base])
        if exponent.as_product()[0] < 0 and not any(factor.kind == "sum" for factor in exponent.factors):
            return self.apply_primitive("div", [builder.one, self._raise_to_power(base, builder.scale(-1, exponent))])
        return builder.make_atom("pow", base, exponent)

    def _apply_exp(self, argument: Expression) -> Value:
        """Rewrite `exp(k*log(x))`, which a softmax of log probabilities produces, as `x**k`."""
        logs = [base for base, n in argument.as_product()[1].items() if base.kind == "log" and n == 1]
        if len(logs) == 1:
            return self._raise_to_power(logs[0].arguments[0], self.builder.multiply(argument, logs[0], -1))
        return self.builder.make_atom("exp", argument) if argument.fingerprint else self.builder.one

    def _select_option(self, selector: Expression, options: list[Value]) -> Value:
        builder = self.builder
        if selector.kind == "number":
            return options[int(selector.number)] if selector.number in range(len(options)) else NOT_A_NUMBER
        defined = [(index, option) for index, option in enumerate(options) if isinstance(option, Expression)]
        if not defined:
            return options[0]
        _, result = defined.pop(0)
        for index, option in defined:
            test = selector if len(options) == 2 else builder.make_atom("eq", selector, builder.make_number(index))
            result = result if option == result else builder.make_atom("if", test, option, result)
        return result
