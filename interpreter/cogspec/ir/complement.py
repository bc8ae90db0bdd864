"""Numerically stable 1 - p, so that rounding does not decide what is possible: in float64, 1 - logistic(37) is 0."""

from fractions import Fraction

from cogspec.ir.builder import apply_op, make_select, replace_operands
from cogspec.ir.node import PARAMETRIC, RANDOM, UNVERIFIED_QUADRATURE, ErrorFactory, Node, Operand, get_flags
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.indexing import Broadcast, Gather
from cogspec.ir.nodes.leaves import Constant
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.traversal import Recursion, run_trampoline

COMPLEMENT = "complement"  # the key of a constant's precomputed complement in its intern table


def build_complement(probability: Operand) -> Operand:
    complement = find_stable_complement(probability)
    return build_difference(1, probability) if complement is None else complement


def build_difference(left: Operand, right: Operand, make_error: ErrorFactory | None = None) -> Operand:
    """Return `left` - `right`, which is exactly 0 where several parameters that are subtracted from 1 sum to 1."""
    flags = get_flags(left) | get_flags(right)
    is_remainder = _is_sum(right) if left == 1 else _is_subtracted_from_one(left)
    snaps_to_zero = is_remainder and flags & PARAMETRIC and not flags & (RANDOM | UNVERIFIED_QUADRATURE)
    return apply_op("sub_snap_to_zero" if snaps_to_zero else "sub", left, right, make_error=make_error)


def _is_sum(operand: Operand) -> bool:
    while isinstance(operand, Elementwise) and operand.op == "check_probability":
        operand = operand.operands[0]
    return isinstance(operand, Elementwise | Reduce) and operand.op == "add"


def _is_subtracted_from_one(operand: Operand) -> bool:
    match operand:
        case Elementwise(op="sub_snap_to_zero") | Elementwise(op="sub", operands=(1, _)):
            return True
    return False


def find_stable_complement(probability: Operand) -> Operand | None:
    """Return 1 - `probability` without a subtraction, or None if its form does not allow that."""
    return run_trampoline(_visit_operand(probability, {}))


def _visit_operand(operand: Operand, complements: dict[Node, Operand | None]) -> Recursion[Operand | None]:
    if not isinstance(operand, Node):
        return 1 - operand if isinstance(operand, Fraction) else None
    if operand not in complements:
        complements[operand] = yield _rewrite_node(operand, complements)
    return complements[operand]


def _rewrite_node(node: Node, complements: dict[Node, Operand | None]) -> Recursion[Operand | None]:
    match node:
        case Elementwise(op="sub" | "sub_snap_to_zero", operands=(1, subtrahend)):
            return subtrahend
        case Constant():
            return node.metadata.intern_table.get(COMPLEMENT)
        case Elementwise(op="logistic" | "normal_cdf"):
            return apply_op(node.op, apply_op("neg", node.operands[0]))
        case Elementwise(op="div", operands=(addend, Elementwise(op="add") as total)) if addend in total.operands:
            other_addend = total.operands[total.operands[0] == addend]
            return apply_op("div", other_addend, total, make_error=node.get_error_factory())
        case Elementwise(op="check_probability" | "guard") | Gather() | Broadcast():
            if (inner := (yield from _visit_operand(node.operands[0], complements))) is None:
                return None
            if isinstance(node, Elementwise) and node.op != "guard" and (make_error := node.get_error_factory()):
                return apply_op(node.op, inner, make_error=lambda value: make_error(1 - value))
            return replace_operands(node, [inner, *node.operands[1:]])
        case Select(operands=(selector, *options)):
            inners = []
            for option in options:
                inners.append((yield from _visit_operand(option, complements)))
            if any(inner is not None for inner in inners):
                pairs = zip(inners, options, strict=True)
                return make_select(selector, [apply_op("sub", 1, p) if q is None else q for q, p in pairs])
    return None
