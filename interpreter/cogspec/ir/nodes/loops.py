"""Fixed-point iteration."""

from collections.abc import Callable, Sequence

import numpy as np

from cogspec.ir.axes import Axes, Axis, broadcast_array, expand_to_axes, get_shape, remove_axes, union_axes
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.domains import FLOAT64, NumericDomain
from cogspec.ir.evaluator import Schedule
from cogspec.ir.forward_mode import propagate_tangents
from cogspec.ir.node import (
    CARRIED,
    INEXACT,
    MAY_BE_NAN,
    Builder,
    Fetch,
    Node,
    Operand,
    define_node,
    get_axes,
    merge_flags,
)
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import REAL_RANGE, Array, Interval

MAX_ITERATIONS = 20_000
MAX_LOOP_ELEMENTS = 1_000_000_000  # summed over all the iterations of one loop
_TANGENT_TOLERANCE_FACTOR = 1000  # so that a loop that stops early has the derivative of the value that it returns


@define_node
class Carry(Node):
    """A placeholder that a loop binds in each iteration. It is an input of the schedule of the loop's body."""

    def infer_axes(self) -> Axes:
        return self.axes

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return REAL_RANGE


@define_node
class FixedPoint(Node):
    """The last of `carries`, after they have been replaced by `updates` until `converged` holds; otherwise NaN.

    The operands are the initial values, followed by the loop-invariant nodes that the body reads.
    """

    carries: tuple[Carry, ...]
    updates: tuple[Node, ...]
    converged: Node  # the loop runs independently at each of its elements
    tolerance: Operand

    def infer_axes(self) -> Axes:
        return self.carries[-1].axes

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        values, has_failed = self.run_iterations(lambda operand: domain.to_float64(fetch(operand)))
        has_failed = expand_to_axes(has_failed, self.converged.axes, self.axes)
        return domain.from_float64(np.where(has_failed, np.nan, values[self.carries[-1]]))

    def run_iterations(self, fetch: Fetch) -> tuple[dict[Node, Array], Array]:
        """Return the last defined value of each carry, and a mask of the elements where the loop failed.

        Each element is frozen when it converges, so that its value does not depend on the rest of the batch.
        """
        values = {read: fetch(read) for read in self.operands[len(self.carries) :] if isinstance(read, Node)}
        for carry, initial in zip(self.carries, self.operands, strict=False):
            values[carry] = broadcast_array(fetch(initial), get_axes(initial), carry.axes)
        body = Schedule([self.converged, *self.updates], values.__contains__)
        is_active: Array = np.ones((*get_shape(self.converged.axes), 1), bool)
        has_failed, checkpoint = ~is_active, dict(values)
        for iteration in range(1, min(MAX_ITERATIONS, MAX_LOOP_ELEMENTS // sum(body.array_sizes) + 100)):
            converged, *updated = body.run(FLOAT64, values)
            has_failed, is_active = has_failed | (is_active & np.isnan(converged)), is_active & ~np.isnan(converged)
            for carry, update in zip(self.carries, updated, strict=True):
                mask = expand_to_axes(is_active, self.converged.axes, carry.axes)
                values[carry] = np.where(mask, update, values[carry])
            is_active = is_active & (converged == 0)
            if not is_active.any() or all((values[carry] == checkpoint[carry]).all() for carry in self.carries):
                break
            if iteration.bit_count() == 1:  # Brent's cycle detection
                checkpoint = dict(values)
        return {carry: values[carry] for carry in self.carries}, has_failed | is_active

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return REAL_RANGE

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        """Return a loop that iterates the tangents beside the values, until both have converged."""
        count, apply_op = len(self.carries), builder.apply_op
        tangent_carries = [make_carry(union_axes(carry.axes, (tangent_axis,))) for carry in self.carries]
        pairs = zip((*self.operands[count:], *self.carries), (*tangents[count:], *tangent_carries), strict=True)
        seeds = {node: tangent for node, tangent in pairs if isinstance(node, Node)}
        tangent_updates = propagate_tangents(builder, self.updates, seeds, tangent_axis)
        change = apply_op("abs", apply_op("sub", tangent_updates[-1], tangent_carries[-1]))
        change = builder.reduce_axes("add", change, remove_axes(tangent_carries[-1].axes, self.converged.axes))
        is_stable = apply_op("lt", change, apply_op("mul", _TANGENT_TOLERANCE_FACTOR, self.tolerance))
        loop = make_fixed_point(
            builder,
            [*self.carries, *tangent_carries],
            [*self.operands[:count], *tangents[:count]],
            [*self.updates, *tangent_updates],
            apply_op("and", self.converged, is_stable),
            self.tolerance,
        )
        loop.metadata.origin = self
        return loop


def make_carry(axes: Axes) -> Carry:
    return Carry((), axes, CARRIED)


def make_fixed_point(
    builder: Builder,
    carries: Sequence[Carry],
    initial_values: Sequence[Operand],
    updates: Sequence[Operand],
    converged: Operand,
    tolerance: Operand,
) -> FixedPoint:
    """Return a loop over `carries`. Each of `updates` may have only the axes of its carry."""
    updates = [builder.broadcast_to(update, carry.axes) for update, carry in zip(updates, carries, strict=True)]
    converged, *updates = resolve_queries([converged, *updates])
    assert isinstance(converged, Node)
    update_nodes = tuple([update for update in updates if isinstance(update, Node)])
    operands = (*initial_values, *find_loop_invariants(carries, [converged, *update_nodes]))
    flags = merge_flags(operands) | INEXACT | MAY_BE_NAN
    return FixedPoint(operands, carries[-1].axes, flags, tuple(carries), update_nodes, converged, tolerance)


def find_loop_invariants(carries: Sequence[Carry], body_outputs: Sequence[Node]) -> list[Node]:
    """Return the nodes that do not depend on `carries`, and that are among `body_outputs` or read by their body."""
    variant: set[Node] = set(carries)
    reads: list[Node] = []
    for node in sort_topologically(body_outputs, lambda node: node.get_inputs() if node.flags & CARRIED else []):
        if node.flags & CARRIED and not variant.isdisjoint(node.get_inputs()):
            variant.add(node)
            reads += node.get_inputs()
    return [node for node in dict.fromkeys([*reads, *body_outputs]) if node not in variant]
