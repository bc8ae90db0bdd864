"""Mathematical comparison of printed formulas. The text is parsed, never evaluated."""

import ast
import re
from fractions import Fraction

from cogspec.analysis.symbolic.budget import BudgetExceededError
from cogspec.analysis.symbolic.closed_form.expressions import Expression
from cogspec.analysis.symbolic.closed_form.translate import Translator, Value

# A parameter's name may be qualified, indexed or a Python keyword, so it is replaced before parsing.
_PARAMETER = re.compile(
    r"(?<![\w.])(?!(?:if|else|and|or|not)\b|\w+\()[^\s\d()*/%+\-<>=!,.](?:[^\s()*/%+\-<>=!,\[]|\[[^\]]*+\])*+"
)
_FUNCTION_ARITIES = {"exp": 1, "log": 1, "sqrt": 1, "logistic": 1, "abs": 1, "min": 2, "max": 2}
_FUNCTION_ARITIES |= {"floor": 1, "round": 1, "normal_cdf": 1, "lgamma": 1}
_PRIMITIVES: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.Mod: "mod"},
    **{ast.USub: "neg", ast.Not: "not", ast.And: "and", ast.Or: "or"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le"},
}


def are_formulas_equivalent(first: str, second: str) -> bool:
    """Return whether `first` and `second` are equal as rational functions of their parameters and calls.

    Two calls are equal if their arguments are. Text that is not a formula equals only itself.
    """
    if first == second:
        return True
    translator = Translator()
    try:
        value = _parse_formula(first, translator)
        return isinstance(value, Expression) and value == _parse_formula(second, translator)
    except SyntaxError, ValueError, KeyError, RecursionError, MemoryError, BudgetExceededError:
        return False


def _parse_formula(text: str, translator: Translator) -> Value:
    source = _PARAMETER.sub(lambda name: f"_{name[0].encode().hex()}", text)
    root = ast.parse(source, mode="eval").body
    values: dict[ast.AST, Value] = {}
    for node in reversed([node for node in ast.walk(root) if isinstance(node, ast.expr)]):
        translator.builder.budget.consume_steps(5)
        match node:
            case ast.Name(name):
                values[node] = translator.builder.make_atom("name", name=name)
            case ast.Constant(int() | float() as number):
                values[node] = translator.builder.make_number(Fraction(str(number)))
            case _:
                primitive, operands = _get_primitive(node)
                values[node] = translator.apply_primitive(primitive, [values[operand] for operand in operands])
    return values[root]


def _get_primitive(node: ast.expr) -> tuple[str, list[ast.expr]]:
    match node:
        case ast.UnaryOp(operator, operand):
            return _PRIMITIVES[type(operator)], [operand]
        case ast.Compare(left, [ast.Gt() | ast.GtE() as relation], [right]):
            return _PRIMITIVES[type(relation)], [right, left]
        case ast.BinOp(left, binary, right) | ast.Compare(left, [binary], [right]):
            return _PRIMITIVES[type(binary)], [left, right]
        case ast.BoolOp(connective, operands):
            return _PRIMITIVES[type(connective)], operands
        case ast.IfExp(test, then, otherwise):
            return "select", [test, otherwise, then]
        case ast.Call(ast.Name(function), arguments, []) if len(arguments) == _FUNCTION_ARITIES[function]:
            return function, arguments
    raise ValueError(f"a formula has no {type(node).__name__} node")
