"""Reverse-mode automatic differentiation, as a rewrite from IR to IR.

The cotangent of a node is implicitly broadcast to the node's axes. Any further axis indexes independent seeds.
"""

from collections.abc import Sequence

import numpy as np

from cogspec.ir.axes import Axes, Axis, get_shape, remove_axes
from cogspec.ir.node import CARRIED, PARAMETRIC, Builder, Node, Operand, get_axes, get_flags
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array


def propagate_cotangents(
    builder: Builder, outputs: Sequence[Operand], seeds: Sequence[Operand], inputs: Sequence[Node]
) -> list[Operand]:
    """Return the cotangent of each of `inputs`, given the cotangent `seeds` of `outputs`."""
    addends: dict[Operand, list[Operand]] = {}
    for output, seed in zip(outputs, seeds, strict=True):
        addends.setdefault(output, []).append(seed)
    is_input = set(inputs).__contains__

    def get_active_inputs(node: Node) -> list[Node]:
        return [] if is_input(node) else list(filter(is_differentiable, node.get_inputs()))

    for node in reversed(sort_topologically(filter(is_differentiable, outputs), get_active_inputs)):
        if node.operands and not is_input(node) and (cotangent := builder.fold_op("add", addends.pop(node, []))) != 0:
            for operand, addend in zip(node.operands, node.build_cotangents(builder, cotangent), strict=False):
                if is_differentiable(operand) and addend != 0:
                    addends.setdefault(operand, []).append(addend)
    return [builder.fold_op("add", addends.get(node, [])) for node in inputs]


def is_differentiable(operand: Operand) -> bool:
    return bool(get_flags(operand) & (PARAMETRIC | CARRIED))


def sum_broadcast_axes(builder: Builder, cotangent: Operand, node: Node, operand: Operand) -> Operand:
    """Return `cotangent` summed over the axes of `node` that its `operand` lacks: the transpose of a broadcast."""
    if cotangent == 0 or not is_differentiable(operand):
        return 0
    return builder.reduce_axes("add", cotangent, remove_axes(node.axes, get_axes(operand)))


def build_scatter_add(builder: Builder, values: Operand, axes: Axes, targets: Array, target_axes: Axes) -> Operand:
    """Return the sum of the `values` along `axes` that `targets` sends to each flat index of `target_axes`.

    A negative target discards its value. Since `targets` is constant, this is a gather and a reduction. Targets are
    bucketed by the bit length of their multiplicity, so that padding at most doubles the gathered array.
    """
    sources = np.flatnonzero(targets >= 0)
    sources = sources[np.argsort(targets[sources], kind="stable")]
    counts = np.bincount(targets[sources], minlength=int(np.prod(get_shape(target_axes))))
    starts, buckets = counts.cumsum() - counts, np.frexp(counts)[1]
    subtotals = []
    for bucket in np.unique(buckets[counts > 0]):
        members = np.flatnonzero(buckets == bucket)
        member_axis, addend_axis = Axis("target", len(members)), Axis("addend", int(counts[members].max()))
        offsets, bucket_axes = np.arange(addend_axis.size), (member_axis, addend_axis)
        is_addend = offsets < counts[members, None]
        indices = (
            np.unravel_index(sources[starts[members, None] + offsets * is_addend], get_shape(axes)) if axes else ()
        )
        substitution = {axis: builder.make_constant(i, bucket_axes) for axis, i in zip(axes, indices, strict=True)}
        addends = builder.substitute_axes(values, substitution)
        addends = builder.make_select(builder.make_constant(is_addend, bucket_axes), [0, addends])
        subtotal = builder.reduce_axes("add", addends, (addend_axis,))
        is_member = (buckets == bucket).reshape(get_shape(target_axes))
        ranks = (is_member.cumsum() - 1).clip(0).reshape(is_member.shape)
        subtotal = builder.substitute_axes(subtotal, {member_axis: builder.make_constant(ranks, target_axes)})
        subtotals.append(builder.make_select(builder.make_constant(is_member, target_axes), [0, subtotal]))
    return builder.fold_op("add", subtotals)
