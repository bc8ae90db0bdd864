"""Rewrites vectorized IR to compute one index of an axis: the inverse of vectorization.

The constants that vary along that axis become inputs. This turns a recurrence into the body of a scan, and a
likelihood for all groups into one for the group that each parameter point belongs to.
"""

from collections.abc import Callable, Mapping

import numpy as np

from cogspec.ir import builder
from cogspec.ir.axes import Axes, Axis, count_elements, remove_axes, sort_axes
from cogspec.ir.builder import (
    broadcast_to,
    make_contraction,
    make_dynamic_gather,
    make_iota,
    replace_operands,
    substitute_axes,
)
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import CARRIED, INFERRED, NON_CONSTANT, Node, Operand, get_axes, merge_axes
from cogspec.ir.nodes.elementwise import Elementwise, Identity, Select
from cogspec.ir.nodes.indexing import Broadcast, DynamicGather, Gather
from cogspec.ir.nodes.loops import Carry, FixedPoint, make_carry, make_fixed_point
from cogspec.ir.nodes.reductions import Contract, Rank, Reduce
from cogspec.ir.nodes.scan import Scan, make_scan
from cogspec.ir.primitives import UNDERFLOW_THRESHOLD
from cogspec.ir.traversal import Recursion, run_trampoline, sort_topologically

type Indices = Mapping[Axis, Operand]


class AxisSlicer:
    """Pushes constant indices that vary along `axis` down through the nodes that have one of `variant_flags`.

    `inputs` maps each invariant operand that was reached and has `axis` to the node that stands for its current
    element. By default, that is a placeholder from `make_input`.
    """

    def __init__(self, axis: Axis, variant_flags: int, make_input: Callable[[Axes], Node] = make_carry) -> None:
        self.axis, self._variant_flags, self._make_input = axis, variant_flags, make_input
        self.inputs: dict[Node, Operand] = {}
        self._results: dict[tuple[Node, frozenset[tuple[Axis, Operand]]], Operand] = {}
        self._constants: dict[tuple[Axes, bytes], Operand] = {}
        self._prefixes: dict[Scan, Scan] = {}

    def slice_operand(self, operand: Operand, indices: Indices) -> Operand:
        """Return the current element of `operand` at `indices`. It must have no deferred query."""
        return run_trampoline(self._visit_operand(operand, self._compress_indices(indices)))

    def _visit_operand(self, node: Operand, indices: Indices) -> Recursion[Operand]:
        if not isinstance(node, Node):
            return node
        indices = {axis: indices[axis] for axis in node.axes if axis in indices}
        key = node, frozenset(indices.items())
        if key not in self._results:
            if node.flags & self._variant_flags:
                self._results[key] = yield self._visit_variant(node, indices)
            else:
                self._results[key] = self._get_input(substitute_axes(node, indices))
        return self._results[key]

    def _visit_variant(self, node: Node, indices: Indices) -> Recursion[Operand]:
        if isinstance(node, Gather):
            composed = self._compress_indices(node.compose_indices(builder, indices))
            result = yield from self._visit_operand(node.operands[0], composed)
            return broadcast_to(result, self._get_result_axes(node, indices))
        if isinstance(node, Scan) and (prefix := self._get_scan_prefix(node, indices)) is not node:
            renaming = {node.axis: prefix.axis, node.state_axis: prefix.state_axis}
            indices = {node.state_axis: make_iota(node.state_axis), **indices}
            return (yield from self._visit_operand(prefix, {renaming.get(x, x): indices[x] for x in indices}))
        pushed = {axis: index for axis, index in indices.items() if self.axis in get_axes(index)}
        pushed = self._select_pushed_indices(node, pushed)
        outer = {axis: index for axis, index in indices.items() if axis not in pushed}
        if pushed and outer:
            # An outer index must not capture an axis that a pushed index brings in.
            renaming = {axis: Axis(axis.name, axis.size) for axis in merge_axes(pushed.values()) if axis in outer}
            iotas = {axis: make_iota(renamed) for axis, renamed in renaming.items()}
            inner = yield from self._visit_operand(node, {x: substitute_axes(pushed[x], iotas) for x in pushed})
            return self._gather_elements(inner, outer | {new: make_iota(old) for old, new in renaming.items()})
        rebuilt = (yield from self._push_indices(node, pushed)) if pushed else None
        return (yield from self._visit_opaque(node, indices)) if rebuilt is None else rebuilt

    def _get_scan_prefix(self, scan: Scan, indices: Indices) -> Scan:
        """Return `scan`, without the later half of its steps if `indices` reads none of them."""
        if scan.is_reversed or scan.axis not in indices or scan.axis.size < 2:
            return scan
        length = scan.axis.size // 2
        if (evaluate_constant(indices[scan.axis]) >= length).any():
            return scan
        if scan not in self._prefixes:  # lengths are halved, so that reads of about the same steps share one scan
            axis = Axis(scan.axis.name, length)
            sequences = [substitute_axes(sequence, {scan.axis: make_iota(axis)}) for sequence in scan.get_sequences()]
            self._prefixes[scan] = make_scan(
                builder,
                axis,
                dict(zip(scan.carries, scan.operands, strict=False)),
                {x: broadcast_to(sequence, (axis,)) for x, sequence in zip(scan.slices, sequences, strict=True)},
                scan.updates,
            )
        return self._prefixes[scan]

    def _select_pushed_indices(self, node: Node, indices: Indices) -> dict[Axis, Operand]:
        """Return the members of `indices` that commute with `node`, and that make its operands no larger."""
        scalar = {axis: index for axis, index in indices.items() if get_axes(index) == (self.axis,)}
        if isinstance(node, Scan):
            return {axis: index for axis, index in scalar.items() if axis in node.get_shared_axes()}
        if isinstance(node, FixedPoint):
            indices = {axis: index for axis, index in indices.items() if axis in node.converged.axes}
        if isinstance(node, Rank):
            indices = {axis: index for axis, index in indices.items() if axis is not node.axis}
        if isinstance(node, Contract):
            indices = {axis: index for axis, index in indices.items() if _is_batch_axis(node, axis)}
        added_axes = remove_axes(merge_axes(indices.values()), (self.axis, *node.axes))
        is_smaller = count_elements(added_axes) < count_elements(tuple(indices))
        return {axis: index for axis, index in indices.items() if is_smaller or axis in scalar}

    def _visit_opaque(self, node: Node, indices: Indices) -> Recursion[Operand]:
        """Compute all of `node`, which `indices` cannot be pushed through, and gather from it."""
        yield from ()
        return self._gather_elements(node, indices)

    def _push_indices(self, node: Node, indices: Indices) -> Recursion[Operand | None]:
        """Return `node` rebuilt from its operands at `indices`, or None if it has no rule for that."""
        if isinstance(node, Scan):
            return (yield from self._push_into_scan(node, indices))
        if not set(merge_axes(indices.values())).isdisjoint(_list_bound_axes(node)):
            return None
        if isinstance(node, FixedPoint):
            return (yield from self._push_into_fixed_point(node, indices))
        if not isinstance(node, Elementwise | Select | Identity | Broadcast | Reduce | Contract | DynamicGather | Rank):
            return None
        operands = []
        for operand in node.operands:
            operands.append((yield from self._visit_operand(operand, indices)))
        if isinstance(node, Contract):
            result = _rebuild_contraction(node, operands)
        elif isinstance(node, DynamicGather):
            result = make_dynamic_gather(operands[0], node.axis, operands[1])
        elif isinstance(node, Rank):
            result = builder.make_rank(operands[0], operands[1], node.axis)
        else:
            result = operands[0] if isinstance(node, Identity | Broadcast) else replace_operands(node, operands)
        return broadcast_to(result, self._get_result_axes(node, indices))

    def _push_into_scan(self, scan: Scan, indices: Indices) -> Recursion[Operand | None]:
        placeholders = [self._slice_placeholder(old, indices) for old in (*scan.carries, *scan.slices)]
        operands = []
        for operand in (*scan.operands[: len(placeholders)], *scan.updates):
            operands.append((yield from self._visit_operand(operand, indices)))
        pairs, count = list(zip(placeholders, operands, strict=False)), len(scan.carries)
        updates = operands[len(placeholders) :]
        result = make_scan(builder, scan.axis, dict(pairs[:count]), dict(pairs[count:]), updates, scan.is_reversed)
        if result.flags & CARRIED:
            return None  # the body mixes the elements of a sliced axis, and so still reads an old carry
        return substitute_axes(result, {result.state_axis: make_iota(scan.state_axis)})

    def _push_into_fixed_point(self, loop: FixedPoint, indices: Indices) -> Recursion[Operand | None]:
        carries, operands = [self._slice_placeholder(old, indices) for old in loop.carries], []
        for operand in (loop.converged, loop.tolerance, *loop.operands[: len(carries)], *loop.updates):
            operands.append((yield from self._visit_operand(operand, indices)))
        converged, tolerance, *values = operands
        result = make_fixed_point(
            builder, carries, values[: len(carries)], values[len(carries) :], converged, tolerance
        )
        result.metadata.origin = loop
        return None if result.flags & CARRIED & ~loop.flags else result

    def _slice_placeholder(self, old: Carry, indices: Indices) -> Carry:
        """Return the placeholder that stands for `old` at `indices` in the sliced body of its loop."""
        own_indices = {axis: indices[axis] for axis in old.axes if axis in indices}
        key = old, frozenset(own_indices.items())
        if key not in self._results:
            self._results[key] = make_carry(sort_axes(self._get_result_axes(old, own_indices))) if own_indices else old
        placeholder = self._results[key]
        assert isinstance(placeholder, Carry)
        return placeholder

    def _get_result_axes(self, node: Node, indices: Indices) -> Axes:
        return remove_axes(node.axes, indices) + remove_axes(merge_axes(indices.values()), (self.axis,))

    def _gather_elements(self, source: Operand, indices: Indices) -> Operand:
        """Return `source` at `indices`, reading each index that varies along the sliced axis from an input."""
        dynamic = {axis: Axis(axis.name, axis.size) for axis in indices if self.axis in get_axes(indices[axis])}
        static = {**indices, **{axis: make_iota(renamed) for axis, renamed in dynamic.items()}}
        while isinstance(source, Gather):  # each gather of a chain would be a copy
            static = source.compose_indices(builder, static)
            source = source.operands[0]
        source = substitute_axes(source, static)
        # The longest axis goes first, since each gather adds the axes of its index to all that remain.
        for axis, renamed in sorted(dynamic.items(), key=lambda item: -item[0].size):
            source = make_dynamic_gather(source, renamed, self._get_input(indices[axis]))
        return source

    def _get_input(self, operand: Operand) -> Operand:
        operand = self._compress_constant(operand)
        if not isinstance(operand, Node) or self.axis not in operand.axes:
            return operand
        if operand not in self.inputs:
            self.inputs[operand] = self._build_element(operand)
        return self.inputs[operand]

    def _build_element(self, operand: Node) -> Operand:
        return self._make_input(remove_axes(operand.axes, (self.axis,)))

    def _compress_indices(self, indices: Indices) -> dict[Axis, Operand]:
        return {axis: self._compress_constant(index, drops_any_axis=True) for axis, index in indices.items()}

    def _compress_constant(self, operand: Operand, drops_any_axis: bool = False) -> Operand:
        """Return one node for equal constants, without the sliced axis, or any axis, along which it is uniform."""
        if not isinstance(operand, Node) or operand.flags & (NON_CONSTANT | INFERRED) or self.axis not in operand.axes:
            return operand
        values = evaluate_constant(operand)
        if np.isnan(values).any() or may_be_out_of_range(operand):  # its derivation is needed again
            return operand
        axes = operand.axes
        for axis in operand.axes if drops_any_axis else (self.axis,):
            first = values.take([0], axes.index(axis))
            if (values == first).all() and (axis.size > 1 or axis is not self.axis):
                values, axes = first.squeeze(axes.index(axis)), remove_axes(axes, (axis,))
        return self._constants.setdefault((axes, values.tobytes()), builder.make_constant(values, axes))


def _list_bound_axes(node: Node) -> Axes:
    """Return the axes that `node` combines elements along, which an index must not bring into its operands."""
    if isinstance(node, Rank):
        return (node.axis,)
    if isinstance(node, FixedPoint):
        return remove_axes(merge_axes(node.carries), node.converged.axes)
    if isinstance(node, Reduce | Contract | DynamicGather):
        return remove_axes(merge_axes(node.operands) + node.get_iteration_axes(), node.axes)
    return ()


def may_be_out_of_range(constant: Node) -> bool:
    """Return whether an element of `constant` may have underflowed or overflowed in float64."""
    magnitudes = np.abs(evaluate_constant(constant))
    return not (magnitudes.min() >= UNDERFLOW_THRESHOLD and magnitudes.max() < np.inf) and any(
        node.flags & INFERRED
        or (isinstance(node, Elementwise) and node.op in ("exp", "pow", "logistic", "binomial"))
        or (isinstance(node, Reduce) and node.op == "mul")
        for node in sort_topologically([constant], lambda node: node.get_inputs())
    )


def _is_batch_axis(node: Contract, axis: Axis) -> bool:
    return all(
        own is name
        for operand, view in zip(node.operands, node.views, strict=True)
        for own, name in zip(get_axes(operand), view, strict=True)
        if axis in (own, name)
    )


def _rebuild_contraction(node: Contract, operands: list[Operand]) -> Operand:
    views = []
    for old, new, view in zip(node.operands, operands, node.views, strict=True):
        renaming = dict(zip(get_axes(old), view, strict=True))
        views.append(tuple([renaming.get(axis, axis) for axis in get_axes(new)]))
    summed = remove_axes(node.get_iteration_axes(), node.axes)
    return make_contraction(node.op, operands[0], operands[1], (views[0], views[1]), summed)
