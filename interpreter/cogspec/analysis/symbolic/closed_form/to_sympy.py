"""Conversion of simplified expressions to SymPy.

The trees are unevaluated, because SymPy's canonical form reorders terms and distributes coefficients. They
are built from objects, never from text, so a parameter named `I` or `lambda` is an ordinary symbol.
"""

from collections.abc import Callable, Mapping
from typing import Any

import sympy

from cogspec.analysis.symbolic.budget import Rational
from cogspec.analysis.symbolic.closed_form.expressions import BOOLEAN_KINDS, Expression

# Unevaluated functions. `Piecewise` rewrites its conditions even with `evaluate=False`.
CONDITIONAL, INDICATOR, LOGISTIC = map(sympy.Function, ["conditional", "indicator", "logistic"])
ROUND, NORMAL_CDF, LOG_GAMMA = map(sympy.Function, ["round", "normal_cdf", "lgamma"])

_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le}
_CONNECTIVES = {"and": sympy.And, "or": sympy.Or, "not": sympy.Not}
_FUNCTIONS = {"exp": sympy.exp, "log": sympy.log, "sqrt": sympy.sqrt, "pow": sympy.Pow, "mod": sympy.Mod}
_FUNCTIONS |= {"abs": sympy.Abs, "min": sympy.Min, "max": sympy.Max, "floor": sympy.floor}
_FUNCTIONS |= {"logistic": LOGISTIC, "round": ROUND, "normal_cdf": NORMAL_CDF, "lgamma": LOG_GAMMA}
_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    CONDITIONAL: lambda test, then, otherwise: sympy.Piecewise((then, test), (otherwise, True)),
    INDICATOR: lambda test: sympy.Piecewise((1, test), (0, True)),
    LOGISTIC: lambda x: 1 / (1 + sympy.exp(-x)),
    ROUND: lambda x: sympy.sign(x) * sympy.floor(abs(x) + sympy.S.Half),
    NORMAL_CDF: lambda x: sympy.erfc(-x / sympy.sqrt(2)) / 2,
    LOG_GAMMA: sympy.loggamma,
    sympy.Abs: lambda x: sympy.Piecewise((-x, x < 0), (x, True)),  # `Abs` of a complex symbol has no derivative
    sympy.log: lambda x: -sympy.oo if x == 0 else sympy.log(x),
}


def convert_expression(expression: Expression) -> sympy.Expr:
    match expression.kind, expression.arguments:
        case "name", _:
            return sympy.Symbol(expression.name)
        case "sum", _:
            return _convert_sum(expression, 1)
        case "number" | "product", _:
            return _convert_product(expression.number, expression.factors, absorb_sign=True)
        case "if", [test, *branches]:
            return CONDITIONAL(convert_condition(test), *map(convert_expression, branches))
        case kind, _ if kind in BOOLEAN_KINDS:
            return INDICATOR(convert_condition(expression))
        case kind, arguments:
            return _FUNCTIONS[kind](*map(convert_expression, arguments), evaluate=False)


def convert_condition(condition: Expression) -> sympy.Basic:
    """Return the SymPy Boolean that is true where `condition` is nonzero."""
    if condition.kind == "number":
        return sympy.true if condition.number else sympy.false
    if condition.kind in _CONNECTIVES:
        return _CONNECTIVES[condition.kind](*map(convert_condition, condition.arguments), evaluate=False)
    if condition.kind not in _RELATIONS:
        return sympy.Ne(convert_expression(condition), 0, evaluate=False)
    relation = _RELATIONS[condition.kind](*map(convert_expression, condition.arguments), evaluate=False)
    return relation.reversed if relation.lhs.is_Number else relation


def canonicalize_tree(tree: sympy.Basic) -> Any:
    """Return the unevaluated `tree` in SymPy's canonical form, using only SymPy's own functions."""
    if not tree.args:
        return tree
    return _DEFINITIONS.get(tree.func, tree.func)(*map(canonicalize_tree, tree.args))


def _convert_sum(expression: Expression, sign: int) -> sympy.Expr:
    terms = [(sign * number, term.as_product()[1]) for term, number in expression.terms.items()]
    if expression.number:
        terms.insert(0, (sign * expression.number, {}))
    terms.sort(key=lambda term: term[0] < 0)
    return sympy.Add(*(_convert_product(*term) for term in terms), evaluate=False)


def _convert_product(number: Rational, factors: Mapping[Expression, int], absorb_sign: bool = False) -> sympy.Expr:
    """Convert `number` times `factors`. With `absorb_sign`, `-(1 - w)` becomes `w - 1`."""
    operands = []
    for base in sorted(factors, key=lambda base: (base.size, base.kind != "name", _get_first_name(base))):
        exponent = factors[base]
        if absorb_sign and number < 0 and exponent == 1 and min(base.terms.values(), default=0) < 0:
            number, operand = -number, _convert_sum(base, -1)
        else:
            operand = convert_expression(base)
        operands.append(operand if exponent == 1 else sympy.Pow(operand, exponent, evaluate=False))
    if number != 1:
        operands.insert(0, sympy.Rational(*number.as_integer_ratio()))
    return sympy.Mul(*operands, evaluate=False)


def _get_first_name(expression: Expression) -> str:
    while children := expression.terms or expression.factors or expression.arguments:
        expression = next(iter(children))
    return expression.name
