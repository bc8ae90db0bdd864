"""The direct form of a factor: one table over the joint states of the variables that it reads.

Decomposition assumes that subexpressions read different variables. Where they read the same few, the auxiliary
variables form cycles, and eliminating them can need tables far larger than the direct form.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cogspec.ir.axes import Axes, Axis, count_elements, remove_axes, unravel_index
from cogspec.ir.axis_mapping import evaluate_as_matrix, partition_by_value
from cogspec.ir.builder import fold_op, make_select, replace_operands, substitute_axes
from cogspec.ir.evaluator import MAX_ELEMENTS
from cogspec.ir.node import HAS_NOISE, Node, Operand, is_random
from cogspec.ir.nodes.probabilistic import RandomVariableRef, VariableGroup
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.traversal import get_random_operands, list_random_nodes

_MAX_UNROLLED_TERMS = 32


class DirectFormSize(NamedTuple):
    state_count: int  # of the joint table
    operation_count: int  # of its largest intermediate, which also has the axes that the expression reduces


def measure_direct_form(expression: Operand, plate_axis: Axis) -> DirectFormSize | None:
    """Return the size of the direct form of `expression`, or None if it has noise or exceeds the limit on arrays."""
    if not isinstance(expression, Node) or expression.flags & HAS_NOISE:
        return None
    # Breadth first, so that a long chain reaches the limit after a few steps.
    queue, visited, state_count = deque([expression]), {expression}, 1
    variables: set[tuple[VariableGroup, bytes]] = set()
    while queue:
        node = queue.popleft()
        if isinstance(node, RandomVariableRef):
            elements = evaluate_as_matrix(node.operands[0], remove_axes(node.axes, (plate_axis,)))
            for row in elements:
                if (variable := (node.group, row.tobytes())) not in variables:
                    variables.add(variable)
                    if (state_count := state_count * node.group.state_count) > MAX_ELEMENTS:
                        return None
        unvisited = [operand for operand in get_random_operands(node) if operand not in visited]
        visited.update(unvisited)
        queue += unvisited
    repetitions = max(count_elements(remove_axes(node.axes, expression.axes)) for node in visited)
    return DirectFormSize(state_count, state_count * repetitions)


def build_direct_form(expression: Operand, plate_axis: Axis) -> Operand:
    """Return `expression` with each reference to a variable varying only along `plate_axis`."""

    def expand_reference(node: Node) -> Operand:
        other_axes = remove_axes(node.axes, (plate_axis,))
        return expand_variable_choice(node, other_axes) if isinstance(node, RandomVariableRef) and other_axes else node

    return _rewrite_random_nodes(_rewrite_random_nodes(expression, _unroll_reduction), expand_reference)


def expand_variable_choice(variable: RandomVariableRef, network_axes: Axes) -> Operand:
    """Rewrite `variable`, whose identity depends on `network_axes`, as a selection among fixed variables."""
    partition = partition_by_value(variable.operands, network_axes)
    options = [substitute_axes(variable, unravel_index(index, network_axes)) for index in partition.first_indices]
    return make_select(partition.make_selector(network_axes), options)


def _unroll_reduction(node: Node) -> Operand:
    """Unroll `node` if it is a short reduction, so that each term has only the axes of its own variables."""
    if not isinstance(node, Reduce) or node.axis.size > _MAX_UNROLLED_TERMS:
        return node
    return fold_op(node.op, [substitute_axes(node.operands[0], {node.axis: index}) for index in range(node.axis.size)])


def _rewrite_random_nodes(expression: Operand, rewrite: Callable[[Node], Operand]) -> Operand:
    """Apply `rewrite` to each random node of `expression`, after its operands."""
    results: dict[Operand, Operand] = {}
    for node in list_random_nodes(expression):
        operands = tuple([results.get(operand, operand) for operand in node.operands])
        result = node if operands == node.operands else replace_operands(node, operands)
        results[node] = rewrite(result) if isinstance(result, Node) and is_random(result) else result
    return results.get(expression, expression)
