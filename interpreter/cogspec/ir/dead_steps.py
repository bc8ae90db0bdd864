"""Removes from a scan's body the cases that only arise at steps where their result is not selected.

In `if t = 1 then 0 else x[t - 1] + data[t - 1]`, both reads are undefined at the first step, and testing for that
would double the cost of every step.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from cogspec.ir.axes import Axis, remove_axes
from cogspec.ir.builder import make_constant, replace_operands
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import CARRIED, INFERRED, NON_CONSTANT, MissingRuleError, Node, Operand
from cogspec.ir.nodes.elementwise import Select
from cogspec.ir.nodes.loops import Carry
from cogspec.ir.slicing import may_be_out_of_range
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array

type Sequences = Mapping[Carry, Node]


def simplify_dead_steps(
    axis: Axis, sequences: Sequences, updates: Sequence[Operand]
) -> tuple[Sequences, list[Operand]]:
    """Return `sequences` and `updates` for a scan along `axis` that has the same value.

    Where a constant sequence is not read, it repeats a step at which it is. If that leaves all its steps equal, it is
    folded into the updates.
    """
    tables: dict[Operand, Array] = {
        element: np.moveaxis(evaluate_constant(node), node.axes.index(axis), 0)
        for element, node in sequences.items()
        if not node.flags & (NON_CONSTANT | INFERRED) and not may_be_out_of_range(node)
    }
    body = sort_topologically(updates, lambda node: [read for read in node.get_inputs() if read.flags & CARRIED])
    live_steps = _find_live_steps(axis, body, updates, tables)
    filled, invariants = dict(sequences), {}
    for element, node in sequences.items():
        is_live = live_steps.get(element)
        if element not in tables or is_live is None or is_live.all() or not is_live.any():
            continue
        table, other_axes = tables[element].copy(), remove_axes(node.axes, (axis,))
        table[~is_live] = first = table[is_live.argmax()]
        if not np.isnan(table).any():  # a live NaN needs its derivation, for the error message
            assert isinstance(constant := make_constant(table, (axis, *other_axes)), Node)
            filled[element] = constant
            if (table == first).all():
                invariants[element] = make_constant(first, other_axes)
    with suppress(MissingRuleError):
        return filled, _substitute_elements(body, updates, invariants)
    return filled, list(updates)


def _find_live_steps(
    axis: Axis, body: Sequence[Node], updates: Sequence[Operand], tables: Mapping[Operand, Array]
) -> dict[Operand, Array]:
    """Flag, for each node of `body`, the steps at which it may affect `updates`. `tables` has the known selectors."""
    live_steps: dict[Operand, Array] = dict.fromkeys(updates, np.ones(axis.size, bool))
    for node in reversed(body):
        selectors = tables.get(node.operands[0]) if isinstance(node, Select) else None
        for position, operand in enumerate(node.operands):
            is_live = live_steps[node]
            if selectors is not None and position:
                is_live = is_live & (selectors == position - 1).reshape(axis.size, -1).any(1)
            live_steps[operand] = is_live | live_steps.get(operand, False)
    return live_steps


def _substitute_elements(
    body: Sequence[Node], updates: Sequence[Operand], replacements: Mapping[Carry, Operand]
) -> list[Operand]:
    results: dict[Operand, Operand] = dict(replacements.items())
    for node in body:
        if any(operand in results for operand in node.operands):
            results[node] = replace_operands(node, [results.get(operand, operand) for operand in node.operands])
    return [results.get(update, update) for update in updates]
