"""Converts recurrence equations, which are elaborated for all times at once, to a scan."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cogspec.ir import builder
from cogspec.ir.axes import Axis, expand_to_axes, remove_axes
from cogspec.ir.builder import apply_op, make_constant, make_iota, make_select, substitute_axes
from cogspec.ir.dead_steps import simplify_dead_steps
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import INEXACT, RECURRENT, Node, Operand, get_axes, get_flags
from cogspec.ir.nodes.loops import Carry, make_carry
from cogspec.ir.nodes.scan import make_scan
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.slicing import AxisSlicer, Indices
from cogspec.ir.traversal import Recursion, sort_topologically
from cogspec.ir.types import REAL_RANGE, Interval

_MAX_LAG = 64


class Equation(NamedTuple):
    """`unknown` = `value`. The unknown is a placeholder, whose index 0 along `time_axis` is at the time `start`."""

    unknown: Node
    value: Operand
    time_axis: Axis
    start: int


class NotScannableError(Exception):
    """The equations read an unknown other than at a fixed lag in one direction."""


def find_unknowns(values: Sequence[Operand]) -> list[Node]:
    """Return the placeholders for unknowns that `values` read."""
    return [node for node in _list_recurrent_nodes(values) if isinstance(node, Carry)]


def is_integer_valued(equations: Sequence[Equation]) -> bool:
    """Return whether the first unknown of `equations` is an integer if the earlier values of all of them are."""
    ranges: dict[Operand, Interval] = {equation.unknown: REAL_RANGE._replace(is_integer=True) for equation in equations}
    [value] = resolve_queries([equations[0].value])
    for node in _list_recurrent_nodes([value]):
        ranges.setdefault(node, node.infer_range(lambda operand: ranges.get(operand) or infer_range(operand)))
    return (ranges.get(value) or infer_range(value)).is_integer


def _list_recurrent_nodes(values: Sequence[Operand]) -> list[Node]:
    roots = [value for value in resolve_queries(values) if get_flags(value) & RECURRENT]
    return sort_topologically(roots, lambda node: [read for read in node.get_inputs() if read.flags & RECURRENT])


def solve_recurrence(equations: Sequence[Equation]) -> Node:
    """Return the unknown of the first of `equations`, as computed by one scan. Raises `NotScannableError`."""
    start = min(equation.start for equation in equations)
    axis = Axis("time", max(equation.start + equation.time_axis.size for equation in equations) - start)
    slicer = _StepSlicer(axis, {eq.unknown: eq._replace(start=eq.start - start) for eq in equations})
    first = equations[0]
    slicer.get_lagged_carry(first.unknown, 1)
    updates: list[Operand] = []
    while len(updates) < len(slicer.carries):  # slicing an update can add carries
        unknown, lag = list(slicer.carries)[len(updates)]
        updates.append(slicer.slice_equation(unknown) if lag == 1 else slicer.carries[unknown, lag - 1])
    if len(slicer.directions) > 1:
        raise NotScannableError
    sequences = {placeholder: node for node, placeholder in slicer.inputs.items() if isinstance(placeholder, Carry)}
    initial_values = dict.fromkeys(slicer.carries.values(), 0)
    scan = make_scan(
        builder, axis, initial_values, *simplify_dead_steps(axis, sequences, updates), -1 in slicer.directions
    )
    times = apply_op("add", make_iota(first.time_axis), first.start - start)
    solution = substitute_axes(scan, {axis: times, scan.state_axis: scan.get_state_indices(builder)[0]})
    assert isinstance(solution, Node)
    return solution


class _StepSlicer(AxisSlicer):
    """Slices equations to one time step, in which a read of an unknown at a lag becomes a carry."""

    def __init__(self, axis: Axis, equations: Mapping[Node, Equation]) -> None:
        super().__init__(axis, RECURRENT, make_carry)
        self.carries: dict[tuple[Node, int], Carry] = {}  # by unknown and lag
        self.directions: set[int] = set()
        self._equations = equations
        self._steps: dict[Node, Operand | None] = {}  # None while an equation is being sliced

    def get_lagged_carry(self, unknown: Node, lag: int) -> Carry:
        for shorter_lag in range(1, lag + 1):
            if (unknown, shorter_lag) not in self.carries:
                axes = remove_axes(unknown.axes, (self._equations[unknown].time_axis,))
                self.carries[unknown, shorter_lag] = make_carry(axes)
        return self.carries[unknown, lag]

    def slice_equation(self, unknown: Node) -> Operand:
        """Return the value of `unknown` at the current step, which is undefined outside its own range of times."""
        if unknown not in self._steps:
            self._steps[unknown] = None
            _, value, time_axis, start = self._equations[unknown]
            times = np.arange(self.axis.size) - start
            index = make_constant(np.where((times >= 0) & (times < time_axis.size), times, math.nan), (self.axis,))
            self._steps[unknown] = self.slice_operand(resolve_queries([value])[0], {time_axis: index})
        if (step := self._steps[unknown]) is None:
            raise NotScannableError  # an algebraic loop
        return step

    def _select_pushed_indices(self, node: Node, indices: Indices) -> dict[Axis, Operand]:
        if node.flags & INEXACT:
            raise NotScannableError  # quadrature is refined from the values of its inputs
        return {} if node in self._equations else super()._select_pushed_indices(node, indices)

    def _visit_opaque(self, node: Node, indices: Indices) -> Recursion[Operand]:
        yield from ()
        equation = self._equations.get(node)
        if equation is None or self.axis not in get_axes(time := indices.get(equation.time_axis, 0)):
            raise NotScannableError
        times = evaluate_constant(time)
        lags = expand_to_axes(np.arange(self.axis.size) - equation.start, (self.axis,), get_axes(time)) - times
        # The lag can vary along other axes, as in a moving average, but not with the time.
        dimension = get_axes(time).index(self.axis)
        lags, longest_lags = np.fmin.reduce(lags, dimension), np.fmax.reduce(lags, dimension)
        distinct_lags = np.unique(lags[~np.isnan(lags)]).astype(int).tolist()
        if not distinct_lags or (lags < longest_lags).any() or max(map(abs, distinct_lags)) > _MAX_LAG:
            raise NotScannableError
        self.directions |= {1 if lag > 0 else -1 for lag in distinct_lags if lag}
        other_indices = {axis: indices[axis] for axis in indices if axis is not equation.time_axis}
        options = [self.get_lagged_carry(node, abs(lag)) if lag else self.slice_equation(node) for lag in distinct_lags]
        selector = np.searchsorted(distinct_lags, np.nan_to_num(lags, nan=distinct_lags[0]))
        value = make_select(
            make_constant(selector, remove_axes(get_axes(time), (self.axis,))),
            [self._gather_elements(option, other_indices) for option in options],
        )
        return apply_op("guard", value, self._get_input(apply_op("le", 0, time))) if np.isnan(times).any() else value
