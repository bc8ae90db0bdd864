"""Rewrites a likelihood's arguments for all rows into IR for the pools of one group, which an input selects."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cogspec.analysis.fitting.row_deduplication import find_parametric_nodes
from cogspec.backend.cost_model import measure_cost
from cogspec.backend.executable import Executable
from cogspec.compiler.likelihood import Likelihood
from cogspec.ir.axes import Axis
from cogspec.ir.builder import broadcast_to, make_constant, make_dynamic_gather, make_parameter, substitute_axes
from cogspec.ir.node import CARRIED, PARAMETRIC, Node, Operand
from cogspec.ir.slicing import AxisSlicer
from cogspec.ir.types import Array

_EXPECTED_CALL_COUNT = 10
_MAX_PADDING_FACTOR = 4  # between the longest group of a bucket and the shortest
_MIN_BUCKET_WIDTH = 32  # pools; shorter groups are too cheap to repay another compilation


class GroupBucket:
    """IR for any one of `groups`, which have about equally many pools, and are padded to the same number.

    `pool_rows` holds a table row for each pool (columns) of each group (rows). The pools of all the groups are
    numbered consecutively from `first_pool`.
    """

    def __init__(self, likelihood: Likelihood, groups: Array, pool_rows: Array, first_pool: int) -> None:
        self.groups, self.pools = groups, slice(first_pool, first_pool + pool_rows.size)
        self.group_index = make_parameter("group", 0, len(groups) - 1)  # into `groups`
        group_axis, pool_axis = Axis("group", len(groups)), Axis("pool", pool_rows.shape[1])
        row_axis, *state_axes = likelihood.axes
        self.axes = (pool_axis, *state_axes)
        if likelihood.statement.grouping:
            slicer = _GroupSlicer(group_axis, self.group_index)
            indices = {row_axis: make_constant(pool_rows, (group_axis, pool_axis))}
            arguments = [slicer.slice_operand(argument, indices) for argument in likelihood.arguments]
        else:
            indices = {row_axis: make_constant(pool_rows[0], (pool_axis,))}
            arguments = [substitute_axes(argument, indices) for argument in likelihood.arguments]
        self.arguments: Sequence[Operand] = [broadcast_to(argument, self.axes) for argument in arguments]
        self.cost = measure_cost(node for node in find_parametric_nodes(self.arguments) if node.operands)

    @cached_property
    def executable(self) -> Executable:
        """Evaluates `arguments`."""
        return Executable(
            self.arguments, is_adaptive=False, expected_call_count=_EXPECTED_CALL_COUNT, optimizes_code=False
        )


class _GroupSlicer(AxisSlicer):
    """Reads the data of every group along `axis` at `group_index`, so that the caller need not copy it for each run."""

    def __init__(self, axis: Axis, group_index: Node) -> None:
        super().__init__(axis, PARAMETRIC | CARRIED)
        self._group_index = group_index

    def _build_element(self, operand: Node) -> Operand:
        return make_dynamic_gather(operand, self.axis, self._group_index)


def partition_groups(pool_counts: Array) -> list[Array]:
    """Return the groups of each bucket, given the `pool_counts` of all groups. An empty group is in none."""
    buckets, remaining = [], np.flatnonzero(pool_counts)
    while len(remaining):
        counts = pool_counts[remaining].clip(_MIN_BUCKET_WIDTH)
        is_long = counts * _MAX_PADDING_FACTOR >= counts.max()
        buckets.append(remaining[is_long])
        remaining = remaining[~is_long]
    return buckets
