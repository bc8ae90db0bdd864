"""Analyses of floating-point edge cases: products with log(0), and catastrophic cancellation."""

import math
from functools import cache

from cogspec.ir.builder import apply_op, make_select, replace_operands
from cogspec.ir.constant_folding import get_uniform_value
from cogspec.ir.node import Node, Operand
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.indexing import Broadcast, Gather
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.traversal import get_node_operands, sort_topologically

_LOG_OF_ZERO = "may be log(0)"  # the key of a memoized result in `Node.metadata.intern_table`
_FINITE_LIMIT = 1e150  # small enough that a product with further factors does not overflow
_MAX_MAGNITUDE_DEPTH = 8  # deeper into a recurrence, the bound would grow faster than the error


def may_be_log_of_zero(operand: Operand) -> bool:
    """Return whether `operand` is linear in a logarithm whose argument may be 0."""
    if not isinstance(operand, Node):
        return False
    for node in sort_topologically([operand], _get_linear_operands):
        if _LOG_OF_ZERO not in node.metadata.intern_table:
            if isinstance(node, Elementwise) and node.op == "log":
                result = infer_range(node.operands[0]).low <= 0
            else:
                result = any(child.metadata.intern_table[_LOG_OF_ZERO] for child in _get_linear_operands(node))
            node.metadata.intern_table[_LOG_OF_ZERO] = result
    return bool(operand.metadata.intern_table[_LOG_OF_ZERO])


def _get_linear_operands(node: Node) -> list[Node]:
    """Return the operands through which an infinity propagates to `node`, or none if its result is memoized."""
    match node:
        case Node() if _LOG_OF_ZERO in node.metadata.intern_table:
            return []
        case Elementwise(op="add" | "sub" | "neg" | "mul" | "mul_no_nan") | Select():
            return get_node_operands(node)
        case Elementwise(op="div" | "guard" | "abs") | Gather() | Broadcast() | Reduce():
            return [operand for operand in node.operands[:1] if isinstance(operand, Node)]
    return []


def clip_where_zero(logarithm: Operand, weight: Operand) -> Operand:
    """Return `logarithm`, made finite where `weight` is 0, so that 0 * log(0) is 0.

    Unlike a product in which 0 absorbs everything, this leaves 0 * log(-1) undefined.
    """
    if infer_range(weight).low > 0 or infer_range(weight).high < 0:
        return logarithm
    limit = make_select(apply_op("eq", weight, 0), [math.inf, _FINITE_LIMIT])
    return apply_op("min", apply_op("max", logarithm, apply_op("neg", limit)), limit)


def estimate_magnitude(operand: Operand) -> Operand:
    """Return the magnitude of `operand` before any cancellation, to which its rounding error is proportional."""

    @cache
    def bound_node(node: Operand, depth: int) -> Operand:
        if not isinstance(node, Node) or depth == _MAX_MAGNITUDE_DEPTH:
            return apply_op("abs", node)
        first, rest = (bound_node(node.operands[0], depth + 1), node.operands[1:]) if node.operands else (node, ())
        match node:
            case Elementwise(op="add" | "sub" | "sub_snap_to_zero"):
                return apply_op("max", first, bound_node(rest[0], depth + 1))
            case Elementwise(op="mul"):
                return apply_op("mul_no_nan", first, bound_node(rest[0], depth + 1))
            case Elementwise(op="div"):
                return apply_op("div", first, apply_op("abs", rest[0]))
            case Elementwise(op="pow") if (exponent := get_uniform_value(rest[0])) is not None and exponent >= 1:
                return apply_op("mul_no_nan", first, apply_op("pow", apply_op("abs", node.operands[0]), exponent - 1))
            case Elementwise(op="log"):
                return apply_op("max", apply_op("abs", node), 1)
            case Elementwise(op="neg" | "abs" | "guard"):
                return first
            case Gather() | Broadcast() | Reduce(op="add" | "max"):
                return replace_operands(node, [first, *rest])
            case Select():
                return make_select(node.operands[0], [bound_node(option, depth + 1) for option in rest])
        return apply_op("abs", node)

    return bound_node(operand, 0)
