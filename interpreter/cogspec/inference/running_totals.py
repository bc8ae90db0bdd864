"""Eliminates a long sum of integer variables as a running total, which adds one term at a time.

A tree of partial sums needs tables that are cubic in the number of states of the sum. A running total has one such
axis in each message, and adding a term only shifts the message along it. Several sums share one sweep.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cogspec.inference.conditioning import ConditionedNetwork
from cogspec.inference.elimination_order import StateCounts, find_elimination_order
from cogspec.inference.network import VariableIds, visit_new_ancestors
from cogspec.inference.slots import SlotAxes
from cogspec.inference.variable_elimination import Potential, VariableElimination
from cogspec.ir.axes import Axes, Axis
from cogspec.ir.builder import make_constant, substitute_axes
from cogspec.ir.node import Operand, get_axes

_PARTIAL_SUM_ID_OFFSET = 1 << 32  # greater than any variable id
_FIRST_SHIFT_SLOT = 2000  # after every slot of a message
_SIZE_GRANULARITY = 32  # partial sums grow by this many states at once, so that many steps share their indices
_DENSE_STATE_THRESHOLD = 16  # a smaller total is cheaper to multiply by a table than to shift

type Parents = Mapping[int, Sequence[int]]


def eliminate_variables(
    conditioned: ConditionedNetwork, sizes: StateCounts, factors: Sequence[Potential], kept: Collection[int]
) -> VariableElimination:
    """Sum the variables of `sizes` that are not in `kept` out of `factors`, which `conditioned` has collected."""
    slots = conditioned.network.slots
    if not (totals := conditioned.find_running_totals(sizes)):
        return VariableElimination(slots, sizes, factors, kept)
    parents = {variable: conditioned.get_parents(variable) for variable in sizes}
    return _RunningTotalElimination(slots, sizes, factors, kept, totals, parents)


class _Sweep(NamedTuple):
    terms: list[int]
    expired: list[list[int]]  # for each term, the variables that share no factor with a variable of a later term
    width: float  # the base-2 logarithm of the most joint states of the variables that are live together


class _Shift(Potential):
    """The constraint `after = before + term` on the scope (before, term, after). It has no table."""

    __slots__ = ()


class _RunningTotalElimination(VariableElimination):
    """Variable elimination that begins with a sweep along the terms of `totals`.

    Each of `totals` is the sum of its `parents`, and saturates at its last state. `factors` omit that constraint.
    """

    def __init__(
        self,
        slots: SlotAxes,
        sizes: StateCounts,
        factors: Sequence[Potential],
        kept: Collection[int],
        totals: Collection[int],
        parents: Parents,
    ) -> None:
        self._slots, self._partial_sum_sizes = slots, dict(sizes)
        self._addition_tables: dict[tuple[int, ...], Operand] = {}
        self._shift_tables: dict[tuple[Axis, Axis, int, int], tuple[Operand, Operand]] = {}
        sweeps = [_plan_sweep(terms, factors, parents, sizes) for terms in _list_term_orders(totals, parents)]
        self._sweep = min(sweeps, key=lambda sweep: sweep.width)
        terms = self._sweep.terms
        self._previous_sums: dict[int, int] = {}  # by term
        links = [link for total in totals for link in self._build_links(total, terms, set(parents[total]))]
        super().__init__(slots, self._partial_sum_sizes, [*factors, *links], kept)

    def _build_links(self, total: int, terms: list[int], own_terms: set[int]) -> list[Potential]:
        """Return the factors that chain the partial sums of `total`, which adds `own_terms` in the order of `terms`."""
        sizes, terms = self._partial_sum_sizes, [term for term in terms if term in own_terms]
        is_dense = sizes[total] <= max(_DENSE_STATE_THRESHOLD, sum(sizes[term] - 1 for term in terms))
        before, maximum = _PARTIAL_SUM_ID_OFFSET + len(sizes), 0
        sizes[before] = 1
        links = [Potential(make_constant([1], (self._slots.get_axis(0, 1),)), (before,))]
        for term in terms:
            after, maximum = total if term == terms[-1] else before + 1, maximum + sizes[term] - 1
            sizes.setdefault(after, min(sizes[total], _SIZE_GRANULARITY * math.ceil((maximum + 1) / _SIZE_GRANULARITY)))
            scope, self._previous_sums[term], before = (before, term, after), before, after
            links.append(Potential(self._get_addition_table(scope), scope) if is_dense else _Shift(1, scope))
        return links

    def _get_addition_table(self, scope: VariableIds) -> Operand:
        shape = tuple(map(self._partial_sum_sizes.__getitem__, scope))
        if shape not in self._addition_tables:
            before, term, after = np.ogrid[: shape[0], : shape[1], : shape[2]]
            is_sum = np.minimum(before + term, shape[2] - 1) == after
            self._addition_tables[shape] = make_constant(is_sum, self._get_slots(shape))
        return self._addition_tables[shape]

    def _get_slots(self, shape: Iterable[int]) -> Axes:
        return tuple([self._slots.get_axis(slot, size) for slot, size in enumerate(shape)])

    def _eliminate_all(self) -> None:
        buckets = self._factors_by_variable
        for term, variables in zip(self._sweep.terms, self._sweep.expired, strict=True):
            self._eliminate_variable(self._previous_sums[term])
            expired = {variable for variable in variables if variable in buckets and variable not in self._kept}
            scopes = [factor.scope for variable in variables if variable in expired for factor in buckets[variable]]
            for variable in find_elimination_order(scopes, self._sizes, set().union(*scopes) - expired):
                if variable in buckets:
                    self._eliminate_variable(variable)
        super()._eliminate_all()

    def multiply_pair(self, left: Potential, right: Potential, summed: Collection[int] = ()) -> Potential:
        message, shift = (right, left) if isinstance(left, _Shift) else (left, right)
        if not isinstance(shift, _Shift):
            return super().multiply_pair(left, right, summed)
        before, term, after = shift.scope
        # The upward pass sums out the partial sum before the term, and the downward pass the one after it.
        source, target, sign = (before, after, -1) if before in summed else (after, before, 1)
        axes = dict(zip(message.scope, get_axes(message.table), strict=False))
        source_axis = axes.pop(source, None)
        for slot, variable in enumerate((term, target), _FIRST_SHIFT_SLOT):
            axes.setdefault(variable, self._slots.get_axis(slot, self._sizes[variable]))
        indices, is_in_range = self._get_shift_tables(axes[term], axes[target], self._sizes[source], sign)
        if source_axis:
            message = Potential(substitute_axes(message.table, {source_axis: indices}), tuple(axes))
        mask = Potential(is_in_range, (term, target))
        return super().multiply_pair(message, mask, [variable for variable in summed if variable != source])

    def _get_shift_tables(self, term: Axis, target: Axis, source_size: int, sign: int) -> tuple[Operand, Operand]:
        """Return the indices `target + sign * term`, clipped to `source_size`, and a mask of the unclipped ones."""
        key = term, target, source_size, sign
        if key not in self._shift_tables:
            indices = np.arange(target.size) + sign * np.arange(term.size)[:, None]
            clipped = indices.clip(0, source_size - 1)
            is_in_range = make_constant(clipped == indices, self._get_slots(indices.shape))
            self._shift_tables[key] = make_constant(clipped, (term, target)), is_in_range
        return self._shift_tables[key]


def _list_term_orders(totals: Collection[int], parents: Parents) -> list[list[int]]:
    """Return the terms of all `totals` in the order in which the longest sum reaches their variables, and by depth."""
    terms = [term for total in sorted(totals, key=lambda total: -len(parents[total])) for term in parents[total]]
    ranks: dict[int, int] = {}
    depths: dict[int, int] = {}
    longest_count = max(len(parents[total]) for total in totals)
    is_term = set(terms).__contains__
    for index, term in enumerate(terms):
        for variable in visit_new_ancestors([term], parents.__getitem__, ranks):
            inherits_rank = index >= longest_count or is_term(variable)
            ranks[variable] = _get_latest(parents[variable], ranks) if inherits_rank else len(ranks)
            depths[variable] = _get_latest(parents[variable], depths) + 1
    # A root has depth 0 wherever it is along a chain, so each variable moves down to its earliest child.
    deadlines: dict[int, int] = {}
    for variable in itertools.filterfalse(is_term, reversed(ranks)):
        depths[variable] = deadlines.get(variable, depths[variable])
        for parent in parents[variable]:
            deadlines[parent] = min(deadlines.get(parent, depths[variable]), depths[variable] - 1)
    by_rank = sorted(terms, key=ranks.__getitem__)
    by_depth = sorted(by_rank, key=lambda term: _get_latest(parents[term], depths))
    return [by_rank] if by_rank == by_depth else [by_rank, by_depth]


def _plan_sweep(terms: list[int], factors: Sequence[Potential], parents: Parents, sizes: StateCounts) -> _Sweep:
    """Return the sweep that adds `terms` in order, and sums out each variable after its last factor."""
    steps: dict[int, int] = {}
    for step, term in enumerate(terms):
        steps |= dict.fromkeys(visit_new_ancestors([term], parents.__getitem__, steps), step)
    # Any other variable belongs with its latest parent or, failing that, with its earliest child.
    others = visit_new_ancestors(parents, parents.__getitem__, steps)
    for variable in others:
        steps[variable] = _get_latest(parents[variable], steps)
    unassigned = {variable for variable in others if steps[variable] < 0}
    for variable in reversed(others):
        for parent in unassigned.intersection(parents[variable]) if steps[variable] >= 0 else ():
            steps[parent] = steps[variable] if steps[parent] < 0 else min(steps[parent], steps[variable])
    last_steps = dict(steps)
    for factor in factors:
        step = _get_latest(factor.scope, steps)
        for variable in factor.scope:
            last_steps[variable] = max(last_steps[variable], step)
    groups: list[list[int]] = [[] for _ in range(len(terms) + 1)]
    width_changes = [0.0] * len(groups)
    for variable, step in last_steps.items():
        groups[step].append(variable)
        width_changes[steps[variable]] += math.log2(sizes[variable])
        width_changes[step] -= math.log2(sizes[variable])
    # Step -1 has the variables that are independent of the terms.
    return _Sweep(terms, groups[:-1], max(itertools.accumulate(width_changes[:-1])))


def _get_latest(variables: Iterable[int], steps: Mapping[int, int]) -> int:
    return max([steps.get(variable, -1) for variable in variables], default=-1)
