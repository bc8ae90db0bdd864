"""Finds the rows of a factor that differ only in a random index, so that one small table gives all their densities.

With 100 binary items in 20 clusters, the logarithms are then taken for 40 entries, and each item only looks one up.
"""

from typing import NamedTuple

import numpy as np

from cogspec.inference.monte_carlo.conditionals import Expressions
from cogspec.inference.monte_carlo.reads import IndexedRef
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.node import NON_CONSTANT, Node, get_axes, is_random, merge_flags
from cogspec.ir.nodes.indexing import Gather
from cogspec.ir.nodes.probabilistic import RandomVariableRef
from cogspec.ir.traversal import list_random_nodes
from cogspec.ir.types import Array


class RowClasses(NamedTuple):
    """Rows of one class have equal densities wherever `reference`, which has `option_count` values, is equal."""

    reference: Node
    option_count: int
    representatives: Array  # the position of one row of each class
    codes: Array  # the class of each row


def classify_rows(source: Expressions, rows: Array, observed: Array) -> RowClasses | None:
    """Return the classes of the `rows` of `source`, which have `observed` values, if a table has fewer entries."""
    nodes = list_random_nodes(*source.operands)
    indices = {
        (index, count)
        for node in nodes
        if isinstance(node, IndexedRef)
        for index, count in zip(node.operands[1:], node.index_counts, strict=True)
    }
    if len(indices) != 1 or any(isinstance(node, Gather) for node in nodes):
        return None
    [(index, option_count)] = indices
    if type(index) is not RandomVariableRef or index.axes != (source.axis,):
        return None
    operands = [*source.operands, *(operand for node in nodes if node is not index for operand in node.operands)]
    constants = [x for x in dict.fromkeys(operands) if source.axis in get_axes(x) and not is_random(x)]
    if merge_flags(constants) & NON_CONSTANT:
        return None
    keys = np.column_stack([observed, *(evaluate_as_matrix(x, (source.axis,))[rows] for x in constants)])
    _, representatives, codes = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    is_smaller = len(representatives) * option_count < len(rows)
    return RowClasses(index, option_count, representatives, codes) if is_smaller else None
