"""A loop of fixed length that records its state after every step."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from cogspec.ir.axes import Axes, Axis, broadcast_array, count_elements, get_shape, remove_axes, sort_axes, union_axes
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.domains import NumericDomain
from cogspec.ir.evaluator import Schedule
from cogspec.ir.forward_mode import propagate_tangents
from cogspec.ir.node import CARRIED, Builder, Fetch, Node, Operand, define_node, get_axes, merge_axes, merge_flags
from cogspec.ir.nodes.loops import Carry, find_loop_invariants, make_carry
from cogspec.ir.nodes.tangent_sparsity import find_nonzero_directions
from cogspec.ir.reverse_mode import is_differentiable, propagate_cotangents
from cogspec.ir.types import REAL_RANGE, Array, Interval


@define_node
class Scan(Node):
    """The values of `carries` after each step along `axis`, where a step replaces them by `updates`.

    The operands are the initial values, then the sequence of which each of `slices` is the current element, and then
    the loop-invariant nodes that the body reads. The carries are concatenated along `state_axis`, into which the axes
    that they do not all share are flattened.
    """

    axis: Axis
    state_axis: Axis
    carries: tuple[Carry, ...]
    slices: tuple[Carry, ...]
    updates: tuple[Operand, ...]
    is_reversed: bool

    def get_sequences(self) -> tuple[Operand, ...]:
        return self.operands[len(self.carries) : len(self.carries) + len(self.slices)]

    def get_invariants(self) -> list[Node]:
        return [node for node in self.operands[len(self.carries) + len(self.slices) :] if isinstance(node, Node)]

    def get_shared_axes(self) -> Axes:
        return remove_axes(self.axes, (self.axis, self.state_axis))

    def list_state_segments(self) -> Iterator[tuple[int, Axes]]:
        """Yield the offset of each carry along `state_axis`, with the axes of that carry that are flattened there."""
        private_axes = [remove_axes(carry.axes, self.get_shared_axes()) for carry in self.carries]
        return zip(itertools.accumulate(map(count_elements, private_axes), initial=0), private_axes, strict=False)

    def is_extension_of(self, other: Scan) -> bool:
        """Return whether this scan's first states are those of `other`, as they are if it adds their tangents."""
        count = len(other.carries)
        sequences = dict(zip(self.slices, self.get_sequences(), strict=True))
        return (
            (self.axis, self.is_reversed, self.get_shared_axes())
            == (other.axis, other.is_reversed, other.get_shared_axes())
            and (self.carries[:count], self.updates[:count]) == (other.carries, other.updates)
            and self.operands[:count] == other.operands[:count]
            and tuple(map(sequences.get, other.slices)) == other.get_sequences()
        )

    def schedule_body(self) -> Schedule:
        return Schedule(self.updates, {*self.carries, *self.slices, *self.get_invariants()}.__contains__)

    def infer_axes(self) -> Axes:
        return sort_axes([self.axis, self.state_axis, *_find_shared_axes(self.carries)])

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        values = {node: fetch(node) for node in self.get_invariants()}
        sequences = [np.moveaxis(fetch(node), get_axes(node).index(self.axis), 0) for node in self.get_sequences()]
        state = [
            broadcast_array(fetch(x), get_axes(x), c.axes) for x, c in zip(self.operands, self.carries, strict=False)
        ]
        batch_size = max(array.shape[-1] for array in (*values.values(), *sequences, *state))
        result = np.empty((*get_shape(self.axes), batch_size), domain.from_number(0).dtype)
        histories, body = self.view_histories(result), self.schedule_body()
        for step in range(self.axis.size)[:: -1 if self.is_reversed else 1]:
            values.update(zip(self.carries, state, strict=True))
            values.update(zip(self.slices, [sequence[step] for sequence in sequences], strict=True))
            state = body.run(domain, values)
            for history, array in zip(histories, state, strict=True):
                history[step] = array
        return result

    def view_histories(self, value: Array) -> list[Array]:
        """Return a view of the scan's `value` for each carry, whose dimensions are the steps and the carry's own."""
        shared_axes, views = self.get_shared_axes(), []
        value = value.transpose([*map(self.axes.index, (self.axis, self.state_axis, *shared_axes)), len(self.axes)])
        for carry, (offset, axes) in zip(self.carries, self.list_state_segments(), strict=True):
            segment = value[:, offset : offset + count_elements(axes)]
            segment = segment.reshape((len(value), *get_shape(axes), *value.shape[2:]), copy=False)
            order = [1 + (*axes, *shared_axes).index(axis) for axis in carry.axes]
            views.append(segment.transpose([0, *order, segment.ndim - 1]))
        return views

    def get_state_indices(self, builder: Builder) -> list[Operand]:
        """Return the index along `state_axis` of each element of each carry."""
        return [
            builder.make_constant(offset + np.arange(count_elements(axes)).reshape(get_shape(axes)), axes)
            for offset, axes in self.list_state_segments()
        ]

    def extract_histories(self, builder: Builder, packed: Operand | None = None) -> list[Operand]:
        """Return each carry's part of `packed`, which has the layout of the scan and is by default the scan."""
        packed = self if packed is None else packed
        return [builder.substitute_axes(packed, {self.state_axis: index}) for index in self.get_state_indices(builder)]

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return REAL_RANGE

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        """Return the tangents from a scan that carries them beside the values, in the directions that reach it."""
        directions = find_nonzero_directions(list(tangents), tangent_axis)
        if not 0 < len(directions) < tangent_axis.size - 1:
            scan, indices = self._build_tangent_scan(builder, tangents, tangent_axis, has_zero_carry=False)
        else:
            axis = Axis(tangent_axis.name, len(directions))
            selection = {tangent_axis: builder.make_constant(directions, (axis,))}
            selected = [builder.substitute_axes(tangent, selection) for tangent in tangents]
            scan, nonzero_indices = self._build_tangent_scan(builder, selected, axis, has_zero_carry=True)
            indices = np.full((self.state_axis.size, tangent_axis.size), scan.state_axis.size - 1)
            indices[:, directions] = nonzero_indices
        index = builder.make_constant(indices, (self.state_axis, tangent_axis))
        return builder.substitute_axes(scan, {scan.state_axis: index})

    def _build_tangent_scan(
        self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis, has_zero_carry: bool
    ) -> tuple[Scan, Array]:
        """Return that scan, and its state index for each state and direction. `has_zero_carry` appends a state of 0."""
        count = len(self.carries)
        tangent_carries = [make_carry(union_axes(carry.axes, (tangent_axis,))) for carry in self.carries]
        sequences = dict(zip(self.slices, self.get_sequences(), strict=True))
        seeds: dict[Node, Operand] = dict(zip(self.carries, tangent_carries, strict=True))
        for node, tangent in zip((*self.slices, *self.get_invariants()), tangents[count:], strict=True):
            if node in sequences and self.axis in get_axes(tangent):
                seeds[node] = tangent_slice = make_carry(remove_axes(get_axes(tangent), (self.axis,)))
                sequences[tangent_slice] = tangent
            else:
                seeds[node] = tangent
        tangent_updates = propagate_tangents(builder, self.updates, seeds, tangent_axis)
        initial_values = dict(zip((*self.carries, *tangent_carries), (*self.operands[:count], *tangents), strict=False))
        updates = [*self.updates, *tangent_updates]
        if has_zero_carry:
            initial_values[make_carry(self.get_shared_axes())] = 0
            updates.append(0)
        scan = make_scan(builder, self.axis, initial_values, sequences, updates, self.is_reversed)
        segments = list(scan.list_state_segments())[count : 2 * count]
        indices = []
        for offset, axes in segments:
            flat_indices = offset + np.arange(count_elements(axes)).reshape(get_shape(axes))
            indices.append(np.moveaxis(flat_indices, axes.index(tangent_axis), -1).reshape(-1, tangent_axis.size))
        return scan, np.concatenate(indices)

    def build_cotangents(self, builder: Builder, cotangent: Operand) -> list[Operand]:
        """Return the cotangents from a scan in the opposite direction, which reads the recorded carries."""
        count, invariants = len(self.carries), self.get_invariants()
        seed_axes = remove_axes(get_axes(cotangent), self.axes)
        sequences = dict(zip(self.slices, self.get_sequences(), strict=True))
        sequences |= dict(zip(self.carries, self._build_previous_values(builder), strict=True))
        adjoints = [make_carry(union_axes(node.axes, seed_axes)) for node in (*self.carries, *self.slices, *invariants)]
        seeds: list[Operand] = []
        for adjoint, history in zip(adjoints, self.extract_histories(builder, cotangent), strict=False):
            history_slice = make_carry(remove_axes(get_axes(history), (self.axis,)))
            sequences[history_slice] = builder.broadcast_to(history, (self.axis,))
            seeds.append(builder.apply_op("add", adjoint, history_slice))
        updates = propagate_cotangents(builder, self.updates, seeds, [*self.carries, *self.slices, *invariants])
        first_invariant = count + len(self.slices)
        for index in range(first_invariant, len(adjoints)):  # an invariant's cotangent is a sum over the steps
            updates[index] = builder.apply_op("add", adjoints[index], updates[index])
        # Data has no cotangent, so it needs no carry.
        kept = [index for index, node in enumerate(self.operands) if index < count or is_differentiable(node)]
        initial_values = {adjoints[index]: 0 for index in kept}
        scan = make_scan(
            builder, self.axis, initial_values, sequences, [updates[i] for i in kept], not self.is_reversed
        )
        last_step = {self.axis: 0 if scan.is_reversed else self.axis.size - 1}
        results: list[Operand] = [0] * len(self.operands)
        for index, history in zip(kept, scan.extract_histories(builder), strict=True):
            results[index] = (
                history if count <= index < first_invariant else builder.substitute_axes(history, last_step)
            )
        for index, carry in enumerate(self.carries):
            results[index] = builder.reduce_axes(
                "add", results[index], remove_axes(carry.axes, get_axes(self.operands[index]))
            )
        return results

    def _build_previous_values(self, builder: Builder) -> list[Operand]:
        """Return the value of each carry before each step."""
        steps = np.arange(self.axis.size) + (1 if self.is_reversed else -1)
        is_first = builder.make_constant((steps < 0) | (steps == self.axis.size), (self.axis,))
        previous = {self.axis: builder.make_constant(steps.clip(0, self.axis.size - 1), (self.axis,))}
        return [
            builder.broadcast_to(
                builder.make_select(is_first, [builder.substitute_axes(history, previous), initial]), (self.axis,)
            )
            for history, initial in zip(self.extract_histories(builder), self.operands, strict=False)
        ]


def make_scan(
    builder: Builder,
    axis: Axis,
    initial_values: Mapping[Carry, Operand],
    sequences: Mapping[Carry, Operand],
    updates: Sequence[Operand],
    is_reversed: bool = False,
) -> Scan:
    """Return a scan along `axis` that gives each carry of `initial_values` the corresponding one of `updates`.

    In the body, each key of `sequences` is the element of its value at the current step.
    """
    carries = tuple(initial_values)
    updates = resolve_queries([builder.broadcast_to(x, carry.axes) for x, carry in zip(updates, carries, strict=True)])
    update_nodes = [update for update in updates if isinstance(update, Node)]
    invariants = find_loop_invariants([*carries, *sequences], update_nodes)
    is_read = set(Schedule(updates, {*carries, *sequences, *invariants}.__contains__).inputs).__contains__
    slices = tuple(filter(is_read, sequences))
    operands = (*initial_values.values(), *map(sequences.__getitem__, slices), *invariants)
    shared_axes = _find_shared_axes(carries)
    state_axis = Axis("state", sum(count_elements(remove_axes(carry.axes, shared_axes)) for carry in carries))
    flags = merge_flags(operands) | merge_flags(updates) & ~CARRIED
    axes = sort_axes([axis, state_axis, *shared_axes])
    return Scan(operands, axes, flags, axis, state_axis, carries, slices, tuple(updates), is_reversed)


def _find_shared_axes(carries: Sequence[Carry]) -> Axes:
    return tuple([axis for axis in merge_axes(carries) if all(axis in carry.axes for carry in carries)])
