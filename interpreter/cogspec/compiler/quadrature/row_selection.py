"""Restricts an integral to some rows of its result, so that its tables are computed for those rows alone."""

from collections.abc import Mapping

from cogspec.ir.axes import Axis, remove_axes
from cogspec.ir.builder import broadcast_to, make_contraction, replace_operands, substitute_axes
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.node import UNVERIFIED_QUADRATURE, Node, Operand, get_axes
from cogspec.ir.nodes.elementwise import Elementwise, Identity, Select
from cogspec.ir.nodes.indexing import Broadcast, Gather
from cogspec.ir.nodes.reductions import Contract, Reduce
from cogspec.ir.traversal import sort_topologically


def select_rows(integral: Operand, substitution: Mapping[Axis, Operand]) -> Operand:
    """Return `integral` at the row indices in `substitution`, which is applied to the leaves of its IR."""

    def get_children(node: Node) -> list[Node]:
        if not _commutes_with_selection(node, substitution):
            return []
        return [child for child in node.operands if isinstance(child, Node) and substitution.keys() & child.axes]

    [integral] = resolve_queries([integral])
    selected: dict[Operand, Operand] = {}
    for node in sort_topologically([integral], get_children):
        operands = [selected.get(argument, argument) for argument in node.operands]
        if not _commutes_with_selection(node, substitution):
            result = substitute_axes(node, substitution)
        elif isinstance(node, Identity | Broadcast):
            result = operands[0]
        elif isinstance(node, Contract):
            result = _rebuild_contraction(node, operands)
        else:
            result = replace_operands(node, operands)
        selected[node] = broadcast_to(result, remove_axes(node.axes, substitution))
    return selected.get(integral, integral)


def _commutes_with_selection(node: Node, substitution: Mapping[Axis, Operand]) -> bool:
    """Return whether `node` is part of an integrand, and reads its operands only in its own row."""
    if not node.flags & UNVERIFIED_QUADRATURE:
        return False
    match node:
        case Gather():
            return substitution.keys().isdisjoint(node.indexed_axes)
        case Reduce():
            return node.axis not in substitution
        case Contract():
            return all(
                axis is name and axis in node.axes
                for operand, view in zip(node.operands, node.views, strict=True)
                for axis, name in zip(get_axes(operand), view, strict=True)
                if axis in substitution or name in substitution
            )
    return isinstance(node, Elementwise | Select | Identity | Broadcast)


def _rebuild_contraction(node: Contract, operands: list[Operand]) -> Operand:
    views = []
    for old, new, view in zip(node.operands, operands, node.views, strict=True):
        names = dict(zip(get_axes(old), view, strict=True))
        views.append(tuple(names.get(axis, axis) for axis in get_axes(new)))
    summed_axes = remove_axes(node.views[0] + node.views[1], node.axes)
    return make_contraction(node.op, operands[0], operands[1], (views[0], views[1]), summed_axes)
