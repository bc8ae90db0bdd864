"""Partitions a schedule into fused loop nests. Long axes become loops, and short ones are unrolled."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cogspec.ir.axes import Axes, count_elements, remove_axes
from cogspec.ir.evaluator import Schedule
from cogspec.ir.node import Node, get_axes, merge_axes
from cogspec.ir.nodes.elementwise import Select
from cogspec.ir.nodes.indexing import DynamicGather, Gather
from cogspec.ir.nodes.reductions import Contract
from cogspec.ir.nodes.scan import Scan

LANE_COUNT = 4  # parameter points in one vector
_MAX_UNROLLED_AXIS_SIZE = 16
LONG_PRIMITIVES = frozenset({"exp", "log", "logistic", "pow", "mod", "binomial"})  # each takes dozens of instructions


class LoopNest(NamedTuple):
    """Loops over `axes`, which run after every nest of a lower `level`."""

    level: int
    axes: Axes


def get_loop_axes(axes: Axes) -> Axes:
    return tuple([axis for axis in axes if axis.size > _MAX_UNROLLED_AXIS_SIZE])


def count_unrolled_elements(axes: Axes) -> int:
    return count_elements(remove_axes(axes, get_loop_axes(axes)))


def is_accumulated(node: Node) -> bool:
    """Return whether `node` reduces a loop axis, so that its value is complete only after its nest."""
    return get_loop_axes(node.get_iteration_axes()) != get_loop_axes(node.axes)


def is_table_lookup(node: Node) -> bool:
    """Return whether `node` selects among many loop-invariant options, which are then copied into one array."""
    return (
        isinstance(node, Select)
        and len(node.operands) > _MAX_UNROLLED_AXIS_SIZE
        and bool(get_loop_axes(node.axes))
        and not get_loop_axes(merge_axes(node.operands[1:]))
    )


def reads_memory(node: Node) -> bool:
    """Return whether `node` reads its inputs at loop indices other than its own."""
    if isinstance(node, Gather):
        return bool(get_loop_axes(node.indexed_axes) or get_loop_axes(merge_axes(node.operands[1:])))
    if isinstance(node, Contract):
        return [get_loop_axes(get_axes(x)) for x in node.operands] != list(map(get_loop_axes, node.views))
    return isinstance(node, Scan | DynamicGather) or is_table_lookup(node)


def assign_loop_nests(schedule: Schedule) -> tuple[dict[Node, LoopNest], set[Node]]:
    """Return the earliest nest of each step of `schedule`, and the steps whose values must be stored.

    Any other step is inlined into each nest that reads it.
    """
    nests: dict[Node, LoopNest] = {}
    stored = {node for node in schedule.steps if isinstance(node, Scan) or is_accumulated(node)}
    for node in schedule.steps:
        axes = get_loop_axes(node.get_iteration_axes())
        reads = [read for read in node.get_inputs() if read in nests]
        unfused = [read for read in reads if _is_unfusable(node, axes, read, nests[read])]
        level = max([nests[read].level + (read in unfused) for read in reads], default=0)
        nests[node] = LoopNest(level, axes)
        # Straight-line code can be long, so it is not repeated at a later level.
        stored.update(unfused, [read for read in reads if not axes and nests[read].level < level])
    return nests, stored


def _is_unfusable(node: Node, axes: Axes, read: Node, read_nest: LoopNest) -> bool:
    return read_nest.axes != axes or reads_memory(node) or isinstance(read, Scan) or is_accumulated(read)


def group_by_nest[T](items: Iterable[tuple[LoopNest, T]]) -> Sequence[tuple[LoopNest, list[T]]]:
    """Return the second members of `items` by their nest, in order of execution."""
    groups: dict[LoopNest, list[T]] = {}
    for nest, item in items:
        groups.setdefault(nest, []).append(item)
    return sorted(groups.items(), key=lambda group: group[0].level)
