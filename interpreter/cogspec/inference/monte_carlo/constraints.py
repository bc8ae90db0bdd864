"""Separates evidence into observed values and constraints, and measures how far a constraint is from holding."""

import functools
from collections.abc import Iterator

import numpy as np

from cogspec.errors import UnsupportedError
from cogspec.inference.monte_carlo.conditionals import VIOLATION_PENALTY, Expressions
from cogspec.inference.tabulation import VariableCollector, tabulate_expression
from cogspec.ir.axes import Axis
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.builder import apply_op as op
from cogspec.ir.builder import broadcast_to, fold_op, make_select, reduce_axis
from cogspec.ir.node import CONTINUOUS, NON_CONSTANT, Operand, get_flags, is_random
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.probabilistic import RandomVariableRef
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.primitives import Op
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.traversal import list_random_nodes
from cogspec.ir.types import Array

_MIN_DISTANCE = 1e-12  # of a constraint that does not hold
_UNREACHABLE_DISTANCE = 1e6  # of an alternative that no variable can make true
_SMOOTH_OPS = ("add", "sub", "neg", "mul", "div", "pow", "exp", "log", "sqrt", "logistic", "abs", "guard")


class Constraint(Expressions):
    """A `condition` that must hold at each index of `axis`. Its operand is a log likelihood of 0 where it does.

    Elsewhere the penalty grows with the distance, so that tempering reaches a rare event by stages, as in subset
    simulation (Au & Beck 2001).
    """

    def __init__(self, axis: Axis, condition: Operand) -> None:
        distance = op("mul_no_nan", op("not", condition), op("max", _build_distance(condition), _MIN_DISTANCE))
        super().__init__(axis, [op("mul", distance, -VIOLATION_PENALTY)])


def find_observations(condition: Operand, axis: Axis) -> tuple[RandomVariableRef, Array] | None:
    """Return a variable and its value at each index of `axis`, if that is all that `condition` states."""
    references = VariableCollector().collect_variables(condition)
    if len(references) != 1 or not set((reference := references[0]).axes) <= {axis}:
        return None
    if reference.group.support:
        for value in _iterate_equated_values(condition, reference):
            values = evaluate_as_matrix(value, (axis,))[:, 0]
            return None if np.isnan(values).any() else (reference, values)
        return None
    state_axis = Axis("state", reference.group.state_count)
    table = broadcast_to(tabulate_expression(condition, {reference: state_axis}), (state_axis,))
    if get_flags(table) & NON_CONSTANT or not ((is_allowed := evaluate_as_matrix(table, (axis,))).sum(1) == 1).all():
        return None
    return reference, is_allowed.argmax(1).astype(float)


def reject_null_event(condition: Operand) -> None:
    """Raise an error if `condition` equates smooth functions of continuous variables, which defines no posterior."""
    if _is_null_event(condition):
        message = "`estimate` conditions on a density only where a continuous variable equals a fixed number"
        hint = "Observe one variable, as in `x = 1.2`. To observe a function, make it the mean of a `normal`."
        raise UnsupportedError(None, message, hint)


def _is_null_event(condition: Operand) -> bool:
    if not isinstance(condition, Elementwise | Reduce) or not condition.flags & CONTINUOUS:
        return False
    if condition.op in ("and", "or"):
        return (any if condition.op == "and" else all)(map(_is_null_event, condition.operands))
    if condition.op != "eq":
        return False
    nodes = [node for node in list_random_nodes(*condition.operands) if node.flags & CONTINUOUS]
    references = [node for node in nodes if isinstance(node, RandomVariableRef)]
    is_smooth = all(getattr(node, "op", None) in _SMOOTH_OPS for node in nodes if node not in references)
    return is_smooth and not all(infer_range(reference).is_integer for reference in references)


def _iterate_equated_values(condition: Operand, reference: RandomVariableRef) -> Iterator[Operand]:
    if isinstance(condition, Elementwise) and condition.op == "eq":
        for variable, value in (condition.operands, condition.operands[::-1]):
            if variable is reference and not get_flags(value) & NON_CONSTANT:
                yield value


def _build_distance(condition: Operand) -> Operand:
    @functools.cache
    def visit_condition(node: Operand, expected: bool) -> Operand:
        is_violated = op("not", node) if expected else node
        if not is_random(node):
            return op("mul", is_violated, _UNREACHABLE_DISTANCE)
        if isinstance(node, Select):
            return make_select(node.operands[0], [visit_condition(option, expected) for option in node.operands[1:]])
        if not isinstance(node, Elementwise | Reduce):
            return is_violated
        if node.op == "not":
            return visit_condition(node.operands[0], not expected)
        if node.op in ("and", "or"):
            distances = [visit_condition(operand, expected) for operand in node.operands]
            combine: Op = "add" if (node.op == "and") == expected else "min"
            if isinstance(node, Reduce):
                return reduce_axis(combine, distances[0], node.axis)
            return fold_op(combine, distances)
        if node.op in ("eq", "lt", "le") and _is_quantitative(node):
            difference = op("sub", *node.operands)
            return op(
                "mul_no_nan", is_violated, op("add", op("abs", difference), int(infer_range(difference).is_integer))
            )
        return is_violated

    return visit_condition(condition, True)


def _is_quantitative(comparison: Elementwise | Reduce) -> bool:
    """Return whether `comparison` is of magnitudes. One or two finite variables may have labels as states."""
    nodes = list_random_nodes(comparison)
    counts = [node.axis.size if isinstance(node, Reduce) else isinstance(node, RandomVariableRef) for node in nodes]
    return bool(comparison.flags & CONTINUOUS) or sum(counts) > 2
