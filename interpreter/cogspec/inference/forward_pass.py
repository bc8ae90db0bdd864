"""Emits the scaled forward algorithm (Rabiner 1989, section V.A) for a plan, as scans.

Rescaling keeps a message's sum in range, but a state can still underflow and then be made probable by later evidence.
Each message therefore has a bound on its underflow error, which obeys the same recurrence. Where that bound is
significant the message is NaN, so that it is recomputed in extended range.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cogspec.inference.conditioning import slice_table
from cogspec.inference.forward_plan import Step, Template, group_into_loops
from cogspec.inference.slots import SlotAxes, is_slot_axis
from cogspec.inference.variable_elimination import Potential, VariableElimination
from cogspec.ir import builder
from cogspec.ir.axes import Axes, Axis, count_elements, remove_axes, sort_axes
from cogspec.ir.axis_mapping import make_index_substitution
from cogspec.ir.builder import (
    apply_op,
    broadcast_to,
    make_constant,
    make_contraction,
    make_iota,
    make_select,
    reduce_axes,
    substitute_axes,
)
from cogspec.ir.joins import find_join_substitution
from cogspec.ir.node import NON_CONSTANT, UNVERIFIED_QUADRATURE, Operand, get_axes, merge_axes, merge_flags
from cogspec.ir.nodes.loops import Carry, make_carry
from cogspec.ir.nodes.reductions import Contract
from cogspec.ir.nodes.scan import make_scan

_MIN_STEPS_PER_TEMPLATE = 4  # a shorter loop is unrolled
_MAX_TRANSITION_ELEMENTS = 64  # a transition of this size is computed for all steps at once, outside the loop
_BLOCK_SIZE, _MIN_BLOCKED_STEPS = 16, 100
_MIN_SCALE = 1e-200  # impossible evidence leaves a message of zeros, which only the final division reports
# The error bound is in units of the smallest subnormal, 5e-324, and `prob_div` fails below 1e-250. These two allow an
# error of about 1e-23 times the message, plus 1e-273.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e50, 1e-200

type _Factors = Mapping[Template, list[Potential]]


class ForwardPass:
    """The message after each of `steps`, which is proportional to the posterior of its outgoing interface."""

    def __init__(self, slots: SlotAxes, steps: Sequence[Step]) -> None:
        self._slots = slots
        self._error_axis = Axis("value_or_error", 2)
        self._step_axes: dict[Operand, Axis] = {}
        self._messages: list[tuple[Operand, int]] = []  # by step: a table of messages, and an index along its steps
        state = make_constant([1, 0], (self._error_axis,))
        for run in group_into_loops(steps):
            if len(run) >= _MIN_STEPS_PER_TEMPLATE * len({step.template for step in run}):
                axis = Axis("step", len(run))
                history = self._build_loop(state, run, axis)
                messages, state = self._check_underflow(history), substitute_axes(history, {axis: axis.size - 1})
                self._step_axes[messages] = axis
                self._messages += [(messages, index) for index in range(axis.size)]
                continue
            for template, arguments in run:
                state = self._rescale_state(self._apply_factors(state, template, _slice_factors(template, arguments)))
                self._messages.append((self._check_underflow(state), 0))

    def get_max_history_size(self) -> int:
        """Return the element count of the largest scan."""
        return self._error_axis.size * max([count_elements(get_axes(x)) for x in self._step_axes], default=0)

    def build_readouts(self, readouts: Sequence[tuple[int, Step]], axis: Axis) -> Operand:
        """Return, along `axis`, the number that each of `readouts` computes from the message after a step."""
        groups: dict[tuple[Operand, Template], list[int]] = {}
        for case, (step, readout) in enumerate(readouts):
            groups.setdefault((self._messages[step][0], readout.template), []).append(case)
        codes, results = np.zeros(axis.size), []
        for code, cases in enumerate(groups.values()):
            codes[cases] = code
        for (messages, template), cases in groups.items():
            group_axes = (Axis("case", len(cases)),) if len(cases) > 1 else ()
            rows = [[self._messages[readouts[case][0]][1], *readouts[case][1].arguments] for case in cases]
            index, *arguments = _make_columns(rows, group_axes)
            if messages in self._step_axes:
                messages = substitute_axes(messages, {self._step_axes[messages]: index})
            result = self._apply_factors(messages, template, _slice_factors(template, arguments))
            for group_axis in group_axes:
                positions = np.zeros(axis.size)
                positions[cases] = np.arange(len(cases))
                result = substitute_axes(result, {group_axis: make_constant(positions, (axis,))})
            results.append(result)
        return make_select(make_constant(codes, (axis,)), results)

    def _build_loop(self, initial: Operand, run: Sequence[Step], axis: Axis) -> Operand:
        """Return the state after each step of `run` along `axis`, starting from `initial`."""
        # Every template is computed at every step, so each needs valid arguments at the steps of the others.
        defaults = {step.template: step.arguments for step in run}
        codes = {template: code for code, template in enumerate(defaults)}
        step_codes = [codes[step.template] for step in run]
        factors = {}
        for code, (template, default) in enumerate(defaults.items()):
            rows = [step.arguments if own == code else default for step, own in zip(run, step_codes, strict=True)]
            factors[template] = self._merge_factors(template, _slice_factors(template, _make_columns(rows, (axis,))))
        selector = make_constant(step_codes, (axis,))
        tables = [initial, *(factor.table for own in factors.values() for factor in own)]
        # Native code runs a parametric loop quickly, and quadrature needs the degree of a plain one.
        if not merge_flags(tables) & (NON_CONSTANT | UNVERIFIED_QUADRATURE) and axis.size >= _MIN_BLOCKED_STEPS:
            shape, _ = run[0].template.get_shapes()
            batch_axes = [x for x in merge_axes(tables) if x not in (axis, self._error_axis) and not is_slot_axis(x)]
            if math.prod(shape) ** 2 * count_elements(tuple(batch_axes)) <= _MAX_TRANSITION_ELEMENTS:
                return self._build_blocked_scan(initial, factors, selector, axis)
        return self._build_scan(initial, factors, selector, axis, self._rescale_state)

    def _build_blocked_scan(self, initial: Operand, factors: _Factors, selector: Operand, axis: Axis) -> Operand:
        """Like `_build_scan`, in far fewer iterations: one scan multiplies out every block, and another chains them."""
        shape, _ = next(iter(factors)).get_shapes()
        offsets, blocks = Axis("offset", _BLOCK_SIZE), Axis("block", math.ceil(axis.size / _BLOCK_SIZE))
        steps = np.arange(blocks.size * _BLOCK_SIZE).reshape(blocks.size, -1).clip(max=axis.size - 1)
        blocking = {axis: make_constant(steps, (blocks, offsets))}
        blocked = {
            template: [Potential(substitute_axes(factor.table, blocking), factor.scope) for factor in own]
            for template, own in factors.items()
        }
        origins, slots = tuple([Axis("origin", size) for size in shape]), self._get_slots(shape * 2)
        identity = make_constant(np.eye(math.prod(shape)).reshape(shape * 2), origins + slots[: len(shape)])
        products = self._build_scan(
            broadcast_to(identity, (blocks,)), blocked, substitute_axes(selector, blocking), offsets, lambda x: x
        )
        products = _rename_axes(products, dict(zip(origins + slots[: len(shape)], slots, strict=True)))
        scope = tuple(range(len(slots)))
        transition = Template(shape * 2, len(shape), (), (), scope[len(shape) :])
        whole_blocks = [Potential(substitute_axes(products, {offsets: _BLOCK_SIZE - 1}), scope)]
        ends = self._build_scan(initial, {transition: whole_blocks}, 0, blocks, self._rescale_state)
        previous = np.arange(blocks.size) - 1
        starts = make_select(
            make_constant(previous >= 0, (blocks,)),
            [initial, substitute_axes(ends, {blocks: make_constant(previous.clip(0), (blocks,))})],
        )
        states = self._rescale_state(self._apply_factors(starts, transition, [Potential(products, scope)]))
        return substitute_axes(states, make_index_substitution(np.arange(axis.size), (blocks, offsets), (axis,)))

    def _build_scan(
        self, initial: Operand, factors: _Factors, selector: Operand, axis: Axis, rescale: Callable[[Operand], Operand]
    ) -> Operand:
        """Return the state after each step along `axis`, which applies the entry of `factors` at `selector`."""
        batch_axes = merge_axes([factor.table for own in factors.values() for factor in own])
        axes = sort_axes([*get_axes(initial), *(x for x in batch_axes if x is not axis and not is_slot_axis(x))])
        join = find_join_substitution(axes)
        carry, sequences = make_carry(remove_axes(axes, join)), dict[Carry, Operand]()

        def read_current(sequence: Operand) -> Operand:
            sequence = substitute_axes(sequence, join)
            if axis not in get_axes(sequence):
                return sequence
            sequences[element := make_carry(remove_axes(get_axes(sequence), (axis,)))] = sequence
            return element

        updates = [
            self._apply_factors(carry, template, [Potential(read_current(x.table), x.scope) for x in own])
            for template, own in factors.items()
        ]
        if len(updates) > 1:
            updates = [make_select(read_current(selector), updates)]
        initial = broadcast_to(substitute_axes(initial, join), carry.axes)
        scan = make_scan(builder, axis, {carry: initial}, sequences, [rescale(updates[0])])
        return scan.extract_histories(builder)[0]

    def _merge_factors(self, template: Template, factors: list[Potential]) -> list[Potential]:
        """Return `factors` as one transition table between the interfaces of `template`, if that is small."""
        kept = {*range(template.input_count), *template.outputs}
        if math.prod([template.sizes[variable] for variable in kept]) > _MAX_TRANSITION_ELEMENTS:
            return factors
        return [VariableElimination(self._slots, dict(enumerate(template.sizes)), factors, kept).joint]

    def _apply_factors(self, message: Operand, template: Template, factors: list[Potential]) -> Operand:
        """Return `message` times `factors`, summed onto the outputs of `template`, which take the leading slots."""
        potentials = [Potential(message, tuple(range(template.input_count))), *factors]
        joint = VariableElimination(self._slots, dict(enumerate(template.sizes)), potentials, template.outputs).joint
        slots = dict(zip(template.outputs, self._get_slots(template.get_shapes()[1]), strict=True))
        renaming = {axis: slots[variable] for variable, axis in zip(joint.scope, get_axes(joint.table), strict=False)}
        return broadcast_to(_rename_axes(joint.table, renaming), tuple(slots.values()))

    def _get_slots(self, shape: Sequence[int]) -> Axes:
        return tuple([self._slots.get_axis(slot, size) for slot, size in enumerate(shape)])

    def _rescale_state(self, state: Operand) -> Operand:
        """Return `state` with one more unit of error, divided by the sum of its message."""
        message = substitute_axes(state, {self._error_axis: 0})
        scale = apply_op("add", reduce_axes("add", message, filter(is_slot_axis, get_axes(message))), _MIN_SCALE)
        return apply_op("div", apply_op("add", state, make_iota(self._error_axis)), scale)

    def _check_underflow(self, state: Operand) -> Operand:
        """Return the message of `state`, which in float64 is NaN wherever its error bound is significant."""
        message, error = (substitute_axes(state, {self._error_axis: index}) for index in (0, 1))
        margin = apply_op("div", apply_op("add", apply_op("mul", message, _RELATIVE_MARGIN), _ABSOLUTE_MARGIN), error)
        return apply_op("guard", message, apply_op("lt", 0, apply_op("prob_div", margin, margin)))


def _rename_axes(table: Operand, renaming: Mapping[Axis, Axis]) -> Operand:
    """Return `table` with its axes replaced by their entries in `renaming`, which costs a contraction no copy."""
    if not isinstance(table, Contract):
        return substitute_axes(table, {axis: make_iota(new_axis) for axis, new_axis in renaming.items()})
    summed = {axis: Axis(axis.name, axis.size) for axis in remove_axes(table.get_iteration_axes(), table.axes)}
    names = {**renaming, **summed}
    left, right = (tuple([names.get(axis, axis) for axis in view]) for view in table.views)
    return make_contraction(table.op, table.operands[0], table.operands[1], (left, right), tuple(summed.values()))


def _slice_factors(template: Template, arguments: Sequence[Operand]) -> list[Potential]:
    """Return the factors of `template` at `arguments`, which have the layout of `Step.arguments`."""
    states = iter(arguments[len(template.factors) :])
    fixed = {variable: next(states) if state is None else state for variable, state in template.fixed}
    return [
        Potential(slice_table(table, index, scope, fixed), tuple([v for v in dict.fromkeys(scope) if v not in fixed]))
        for (table, scope), index in zip(template.factors, arguments, strict=False)
    ]


def _make_columns(rows: Sequence[Sequence[int]], axes: Axes) -> list[Operand]:
    """Return each column of `rows` as a constant along `axes`, or as a number if all its entries are equal."""
    return [column[0] if len(set(column)) == 1 else make_constant(column, axes) for column in zip(*rows, strict=True)]
