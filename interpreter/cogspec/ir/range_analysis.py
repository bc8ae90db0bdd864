"""Interval analysis. It removes checks that cannot fail, and bounds the number of states of a sum."""

import numpy as np

from cogspec.ir.axes import count_elements
from cogspec.ir.constant_folding import is_large_mask
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import INEXACT, INFERRED, NON_CONSTANT, Node, Operand
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array, Interval, to_float

_MAX_EVALUATED_ELEMENTS = 2_000_000


def infer_range(operand: Operand) -> Interval:
    """Return bounds on the values of `operand`, wherever it is not NaN."""
    if not isinstance(operand, Node):
        value = to_float(operand)
        return Interval(value, value, operand % 1 == 0)
    if operand.metadata.value_range is None:
        for node in sort_topologically([operand], _get_unanalyzed_inputs):
            node.metadata.value_range = (
                _measure_range(evaluate_constant(node)) if _is_measurable(node) else node.infer_range(infer_range)
            )
    assert operand.metadata.value_range is not None
    return operand.metadata.value_range


def assume_range[T: Operand](operand: T, value_range: Interval) -> T:
    """Record that `operand` is within `value_range`, which the caller knows and the analysis cannot derive."""
    if isinstance(operand, Node):
        operand.metadata.value_range = value_range
    return operand


def _get_unanalyzed_inputs(node: Node) -> list[Node]:
    return [] if _is_measurable(node) else [read for read in node.get_inputs() if read.metadata.value_range is None]


def _is_measurable(node: Node) -> bool:
    is_cheap = not node.flags & (NON_CONSTANT | INFERRED | INEXACT) and not is_large_mask(node)
    return is_cheap and count_elements(node.axes) <= _MAX_EVALUATED_ELEMENTS


def _measure_range(values: Array) -> Interval:
    defined = values[~np.isnan(values)]
    if not defined.size:
        return Interval(0, 0, is_integer=True)
    low, high = float(defined.min()), float(defined.max())
    return Interval(low, high, bool(high - low < np.inf and (defined == np.floor(defined)).all()))
