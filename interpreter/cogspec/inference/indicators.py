"""Families of events such as `X = k` or `X <= k` for every `k`, whose probabilities are read from one marginal.

The table of such a target has an element for each state and each `k`. It is never built: the marginal is summed into
a histogram of the compared values, which is accumulated for an inequality, and then indexed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cogspec.inference.slots import SlotAxes, is_slot_axis
from cogspec.inference.tabulation import tabulate_expression
from cogspec.ir import builder
from cogspec.ir.axes import Axes, Axis, count_elements, expand_to_axes, get_shape
from cogspec.ir.axis_mapping import make_index
from cogspec.ir.builder import apply_op, make_constant, make_select, substitute_axes
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import CARRIED, HAS_NOISE, INFERRED, PARAMETRIC, Node, Operand, get_axes, is_random
from cogspec.ir.nodes.elementwise import Elementwise
from cogspec.ir.nodes.probabilistic import RandomVariableRef
from cogspec.ir.primitives import PRIMITIVES, Op
from cogspec.ir.reverse_mode import build_scatter_add
from cogspec.ir.traversal import list_random_nodes

MIN_TABLE_ELEMENTS = 1024  # a smaller table is cheaper to build than to avoid
_DYNAMIC_FLAGS = PARAMETRIC | CARRIED | INFERRED


class Comparison(NamedTuple):
    """`statistic op probe`, or `probe op statistic` if `is_reversed`. Only `statistic` depends on the variables."""

    node: Node
    op: Op
    statistic: Node
    probe: Node
    is_reversed: bool


class Indicator(NamedTuple):
    """The product of `comparisons` and `weights`."""

    comparisons: list[Comparison]
    weights: list[Operand]

    def count_events(self, ignored_axes: Axes = ()) -> int:
        """Return the number of events in the family, at one index of `ignored_axes`."""
        axes = {axis for comparison in self.comparisons for axis in comparison.probe.axes}
        return count_elements(tuple(axes.difference(ignored_axes)))


def split_indicator(operand: Operand) -> Indicator:
    """Split `operand`, a random expression or its table, into comparisons with constant arrays and other factors."""
    indicator, stack = Indicator([], []), [operand]
    visited: set[Operand] = set()
    while stack:
        node = stack.pop()
        if isinstance(node, Elementwise) and node.op in ("and", "mul_no_nan") and node not in visited:
            visited.add(node)
            stack += node.operands[::-1]
        elif comparison := _match_comparison(node):
            indicator.comparisons.append(comparison)
        else:
            indicator.weights.append(node)
    return indicator


def is_observation(comparison: Comparison) -> bool:
    """Return whether the random `comparison` requires one state of one variable in each event."""
    references = [node for node in list_random_nodes(comparison.node) if isinstance(node, RandomVariableRef)]
    if len(references) > 1 or references[0].axes or comparison.node.flags & HAS_NOISE:
        return False
    slot = SlotAxes().get_axis(0, references[0].group.state_count)
    return find_observed_states(tabulate_expression(comparison.node, {references[0]: slot})) is not None


def find_observed_states(table: Operand) -> Operand | None:
    """Return the state that the one-variable `table` requires, if it is an equality that exactly one state meets."""
    comparison = _match_comparison(table) if count_elements(get_axes(table)) >= MIN_TABLE_ELEMENTS else None
    if comparison is None or comparison.op != "eq":
        return None
    histogram = _Histogram(comparison)
    if not (histogram.is_injective and histogram.is_matched.all()):
        return None
    return make_index(histogram.states[histogram.probe_bins], comparison.probe.axes)


def find_indicator(table: Operand) -> Indicator | None:
    """Return the factors of `table` if its histogram is smaller than it is."""
    size = count_elements(get_axes(table))
    if size < MIN_TABLE_ELEMENTS or not (indicator := split_indicator(table)).comparisons:
        return None
    max_bin_count = math.prod([count_elements(comparison.statistic.axes) for comparison in indicator.comparisons])
    return indicator if max_bin_count < size else None


def sum_over_events(comparisons: Sequence[Comparison], slots: Axes, table: Operand) -> Operand:
    """Return the sum of `table` over the states where `comparisons` hold. Its leading axes correspond to `slots`."""
    histograms = list(map(_Histogram, comparisons))
    table_slots = dict(zip(slots, get_axes(table), strict=False))
    indexed_slots = [slot for comparison in comparisons for slot in comparison.statistic.axes]
    is_lookup = len(comparisons) == len(indexed_slots) == len(set(indexed_slots)) and all(
        comparison.op == "eq" and histogram.is_injective
        for comparison, histogram in zip(comparisons, histograms, strict=True)
    )
    if is_lookup:
        table = builder.reduce_axes("add", table, [table_slots[slot] for slot in slots if slot not in indexed_slots])
        bin_axes = [table_slots[slot] for slot in indexed_slots]
        indices = [histogram.states[histogram.probe_bins] for histogram in histograms]
    else:
        bin_axes = [Axis("bin", histogram.bin_count) for histogram in histograms]
        targets = np.zeros(get_shape(slots), np.intp)
        for comparison, histogram in zip(comparisons, histograms, strict=True):
            bins = expand_to_axes(histogram.state_bins, comparison.statistic.axes, slots)
            targets = targets * histogram.bin_count + bins
        table = build_scatter_add(builder, table, tuple(table_slots.values()), targets.ravel(), tuple(bin_axes))
        for comparison, axis in zip(comparisons, bin_axes, strict=True):
            table = table if comparison.op == "eq" else _build_prefix_sums(table, axis)
        indices = [histogram.probe_bins for histogram in histograms]
    probe_axes = [comparison.probe.axes for comparison in comparisons]
    table = substitute_axes(table, dict(zip(bin_axes, map(make_index, indices, probe_axes, strict=True), strict=True)))
    for histogram, axes in zip(histograms, probe_axes, strict=True):
        if not histogram.is_matched.all():
            table = make_select(make_constant(histogram.is_matched, axes), [0, table])
    return table


class _Histogram:
    """One bin for each distinct value of a comparison's statistic, ordered so that an inequality holds in a prefix."""

    def __init__(self, comparison: Comparison) -> None:
        sign, is_equal = -1 if comparison.is_reversed else 1, PRIMITIVES["eq"].evaluate
        values, probes = (sign * evaluate_constant(node) for node in (comparison.statistic, comparison.probe))
        self.states = np.argsort(values, axis=None, kind="stable")  # flat indices, in the order of the bins
        ascending = values.ravel()[self.states]
        starts_bin = np.append(True, is_equal(ascending[1:], ascending[:-1]) == 0)
        bin_values = ascending[starts_bin]
        self.bin_count, self.is_injective = len(bin_values), bool(starts_bin.all())
        self.state_bins = np.searchsorted(bin_values, values, "right") - 1
        # Equality has a tolerance, so a probe can equal the bin on either side of it.
        bins = np.minimum(np.searchsorted(bin_values, probes), self.bin_count - 1)
        holds = PRIMITIVES[comparison.op].evaluate
        self.is_matched = holds(bin_values[bins], probes) == 1
        for _ in range(2):
            if self.is_matched.all():
                break
            bins = np.where(self.is_matched, bins, np.maximum(bins - 1, 0))
            self.is_matched = holds(bin_values[bins], probes) == 1
        self.probe_bins = bins  # the last bin in which the comparison holds, where `is_matched`


def _match_comparison(node: Operand) -> Comparison | None:
    if not isinstance(node, Elementwise) or node.op not in ("eq", "lt", "le") or node.flags & _DYNAMIC_FLAGS:
        return None
    is_reversed = _reads_states(node.operands[1])
    statistic, probe = node.operands[:: -1 if is_reversed else 1]
    if not (isinstance(statistic, Node) and isinstance(probe, Node) and probe.axes):
        return None
    if _reads_states(probe) or not _reads_states(statistic) or not all(map(is_slot_axis, statistic.axes)):
        return None
    constants = [probe] if is_random(statistic) else [probe, statistic]
    if not all(np.isfinite(evaluate_constant(constant)).all() for constant in constants):
        return None
    return Comparison(node, node.op, statistic, probe, is_reversed)


def _reads_states(operand: Operand) -> bool:
    return is_random(operand) or any(map(is_slot_axis, get_axes(operand)))


def _build_prefix_sums(table: Operand, axis: Axis) -> Operand:
    """Return the inclusive prefix sums of `table` along `axis`, in a logarithmic number of steps."""
    indices = np.arange(axis.size)
    for offset in (1 << bit for bit in range((axis.size - 1).bit_length())):
        shifted = substitute_axes(table, {axis: make_constant((indices - offset).clip(0), (axis,))})
        table = apply_op("add", table, make_select(make_constant(indices >= offset, (axis,)), [0, shifted]))
    return table
