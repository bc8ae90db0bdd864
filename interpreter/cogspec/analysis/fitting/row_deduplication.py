"""Finds the rows whose predictions are equal for all parameter values, so that each is computed once."""

from collections.abc import Sequence

import numpy as np

from cogspec.compiler.likelihood import Likelihood
from cogspec.ir.axes import Axis
from cogspec.ir.axis_mapping import partition_by_value
from cogspec.ir.builder import broadcast_to, make_iota
from cogspec.ir.node import PARAMETRIC, Node, Operand, get_axes
from cogspec.ir.nodes.reductions import Contract
from cogspec.ir.slicing import may_be_out_of_range
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array


def find_unique_rows(likelihood: Likelihood) -> Array:
    """Return an integer code for each table row of `likelihood`. Rows with equal codes have equal predictions."""
    row_axis = likelihood.axes[0]
    if not likelihood.distribution.has_sufficient_statistics:
        return np.arange(row_axis.size)
    inputs = find_row_inputs(likelihood.arguments, row_axis)
    return partition_by_value([broadcast_to(0, (row_axis,)), *inputs], (row_axis,)).codes


def find_parametric_nodes(outputs: Sequence[Operand]) -> list[Node]:
    nodes = sort_topologically(outputs, lambda node: node.get_inputs() if node.flags & PARAMETRIC else [])
    return [node for node in nodes if node.flags & PARAMETRIC]


def find_row_inputs(arguments: Sequence[Operand], row_axis: Axis) -> list[Node]:
    """Return the parameter-free nodes through which `arguments` vary along `row_axis`."""

    def get_row_operands(node: Node) -> list[Node]:
        return [operand for operand in node.operands if isinstance(operand, Node) and row_axis in operand.axes]

    outputs = [argument for argument in arguments if row_axis in get_axes(argument)]
    nodes = sort_topologically(outputs, lambda node: get_row_operands(node) if node.flags & PARAMETRIC else [])
    inputs = [node for node in nodes if not node.flags & PARAMETRIC]
    # Values that underflow are equal in float64 alone, so their own inputs are compared too.
    derivation = sort_topologically([node for node in inputs if may_be_out_of_range(node)], get_row_operands)
    expanded = [node for node in nodes if node.flags & PARAMETRIC] + derivation
    if any(isinstance(node, Contract) and _renames_axis(node, row_axis) for node in expanded):
        return [make_iota(row_axis)]  # a row may read other rows, so all are distinct
    return inputs + [node for node in derivation if not get_row_operands(node)]


def _renames_axis(node: Contract, axis: Axis) -> bool:
    """Return whether a view in `node` renames an operand's axis from or to `axis`."""
    return any(
        (operand_axis is axis) != (view_axis is axis)
        for operand, view in zip(node.operands, node.views, strict=True)
        for operand_axis, view_axis in zip(get_axes(operand), view, strict=True)
    )
