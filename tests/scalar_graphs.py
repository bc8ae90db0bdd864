"""Scalar IR built directly, and a reference evaluator, for the tests of closed forms and of the prover."""

import itertools
import math
import operator
from fractions import Fraction
from functools import reduce

from cogspec.ir.scalar.nodes import ScalarNode, sort_scalar_nodes

SERIALS = itertools.count()
HALF = Fraction(1, 2)


def make_operator(op, reflected=False):
    return lambda *operands: make_node(op, *(operands[::-1] if reflected else operands))


class Node(ScalarNode):
    """A scalar node with Python's operators overloaded."""

    __add__, __radd__ = make_operator("add"), make_operator("add", True)
    __sub__, __rsub__ = make_operator("sub"), make_operator("sub", True)
    __mul__, __rmul__ = make_operator("mul"), make_operator("mul", True)
    __truediv__, __rtruediv__ = make_operator("div"), make_operator("div", True)
    __lt__, __gt__ = make_operator("lt"), make_operator("lt", True)
    __le__, __ge__ = make_operator("le"), make_operator("le", True)
    __pow__, __neg__ = make_operator("pow"), make_operator("neg")
    __and__, __or__, __invert__ = make_operator("and"), make_operator("or"), make_operator("not")


def make_node(op, *arguments):
    return Node(op, arguments, next(SERIALS))


def make_parameters(names):
    return [Node("parameter", (), next(SERIALS), name) for name in names.split()]


w, b, f, s, weak, p, q, r = make_parameters("w b f s weak p q r")

FUNCTIONS = {"exp": math.exp, "log": math.log, "sqrt": math.sqrt, "abs": abs, "min": min, "max": max}
FUNCTIONS["logistic"] = lambda x: 1 / (1 + math.exp(-x))
PRIMITIVES = FUNCTIONS | {
    name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "pow", "mod", "eq", "ne", "lt", "le"]
}
PRIMITIVES |= {"div": operator.truediv, "prob_div": operator.truediv, "mul_no_nan": operator.mul, "not": operator.not_}
PRIMITIVES |= {"and": lambda x, y: bool(x and y), "or": lambda x, y: bool(x or y)}


def evaluate_scalar(root, point):
    """Return `root` at `point`: exact for rational operations, and None if it is undefined."""
    values = {}

    def get_value(scalar):
        return values[scalar] if isinstance(scalar, ScalarNode) else Fraction(scalar)

    for node in sort_scalar_nodes([root]):
        match node.op, [get_value(argument) for argument in node.operands]:
            case "parameter", _:
                result = point[node.name]
            case "select", [selector, *options]:
                result = None if selector is None else options[int(selector)]
            case "guard", [guarded, ok, *_]:
                result = guarded if ok else None
            case "mul_no_nan" | "and", operands if 0 in operands:
                result = 0
            case "or", operands if 1 in operands:
                result = 1
            case _, arguments if None in arguments:
                result = None
            case op, arguments:
                try:
                    result = Fraction(PRIMITIVES[op](*arguments))
                except TypeError, ValueError, ArithmeticError:
                    result = None
        values[node] = None if result is None else Fraction(result)
    return get_value(root)


# Ways in which elimination may write the probabilities that a noisy-OR effect is present and absent.
GATES = {
    "by complement": lambda link: (1 - (1 - b) * (1 - link), (1 - b) * (1 - link)),
    "base first": lambda link: (b + (1 - b) * link, (1 - b) * (1 - link)),
    "link first": lambda link: (link + (1 - link) * b, (1 - link) * (1 - b)),
    "every state": lambda link: ((1 - b) * link + b * (1 - link) + b * link, (1 - link) * (1 - b)),
}


def get_effect_probabilities(gate, strength):
    """For each state of the hidden preventer: its prior, and the probabilities of an effect and of none."""
    if gate in GATES:
        return [(1 - f, *GATES[gate](w)), (f, *GATES[gate](w * (1 - strength)))]
    links = [(w, 1 - w), (w * (1 - strength), (1 - w) * (1 - strength) + (1 - w) * strength + w * strength)]
    return [
        (prior, (1 - b) * p_present + b * p_absent + b * p_present, (1 - b) * p_absent)
        for prior, (p_present, p_absent) in zip((1 - f, f), links, strict=True)
    ]


def build_common_cause(present, absent, gate="base first", strength=s):
    """Mayrhofer & Waldmann's equation 3: one more effect, given the cause and the other effects."""
    present_terms, absent_terms = [], []
    for prior, p_present, p_absent in get_effect_probabilities(gate, strength):
        weight = reduce(operator.mul, [p_present] * present + [p_absent] * absent, prior * HALF)
        present_terms.append(weight * p_present)
        absent_terms.append(weight * p_absent)
    numerator = present_terms[0] + present_terms[1]
    return make_node("prob_div", numerator, numerator + (absent_terms[0] + absent_terms[1]))


BOUNDS = dict.fromkeys(["w", "b", "f", "s", "weak", "p", "q", "r"], (Fraction(0), Fraction(1)))
