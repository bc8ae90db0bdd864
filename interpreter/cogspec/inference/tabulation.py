"""Converts an expression in a few random variables to a table over their states."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cogspec.ir.axes import Axis
from cogspec.ir.axis_mapping import flatten_axes, partition_by_value
from cogspec.ir.builder import apply_op, make_iota, replace_operands, substitute_axes
from cogspec.ir.complement import build_complement
from cogspec.ir.node import HAS_NOISE, INFERRED, NON_CONSTANT, RANDOM, Node, Operand, get_flags
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.probabilistic import ExogenousNoise, RandomVariableRef
from cogspec.ir.traversal import Recursion, get_random_operands, list_random_nodes, run_trampoline, sort_topologically
from cogspec.ir.types import Array


class VariableCollector:
    """Finds, and memoizes, the random variables other than exogenous noise that expressions read."""

    def __init__(self) -> None:
        self._variables: dict[Operand, tuple[RandomVariableRef, ...]] = {}

    def collect_variables(self, *operands: Operand) -> tuple[RandomVariableRef, ...]:
        if unvisited := self._filter_unvisited(operands):
            for node in sort_topologically(unvisited, lambda node: self._filter_unvisited(node.operands)):
                is_variable = type(node) is RandomVariableRef
                self._variables[node] = (node,) if is_variable else self._merge_variables(node.operands)  # type: ignore[assignment]
        return self._merge_variables(operands)

    def _filter_unvisited(self, operands: Sequence[Operand]) -> list[Node]:
        return [n for n in operands if isinstance(n, Node) and n.flags & RANDOM and n not in self._variables]

    def _merge_variables(self, operands: Sequence[Operand]) -> tuple[RandomVariableRef, ...]:
        return tuple(dict.fromkeys([ref for operand in operands for ref in self._variables.get(operand, ())]))


def tabulate_expression(expression: Operand, slots: Mapping[RandomVariableRef, Axis]) -> Operand:
    """Return `expression` with each random variable replaced by the index along its axis in `slots`."""
    return _Tabulator(slots).tabulate_operand(expression)


def marginalize_noise(condition: Operand, slots: Mapping[RandomVariableRef, Axis]) -> tuple[Operand, Operand]:
    """Return tables of the probabilities that `condition` is false and true, with exogenous noise summed out."""
    return run_trampoline(_Tabulator(slots).marginalize_noise(condition))


def find_static_selectors(*expressions: Operand) -> list[Node]:
    """Return the constants that decide which random variables `expressions` read."""
    selectors: list[Operand] = []
    for node in list_random_nodes(*expressions):
        if isinstance(node, Select):
            selectors.append(node.operands[0])
        elif isinstance(node, Elementwise) and node.op in ("and", "or"):
            selectors += node.operands
    return [node for node in selectors if isinstance(node, Node) and not node.flags & (NON_CONSTANT | INFERRED)]


def split_by_branch(expression: Operand, axis: Axis) -> Iterator[tuple[Array, Axis, Operand]]:
    """Yield the indices of `axis` that take the same branches, with their own axis and `expression` along it."""
    selectors = [node for node in find_static_selectors(expression) if axis in node.axes] if axis.size > 1 else []
    if not selectors:
        yield np.arange(axis.size), axis, substitute_axes(expression, {axis: 0}) if axis.size == 1 else expression
        return
    for indices in partition_by_value(selectors, (axis,)).list_members():
        branch_axis, substitution = flatten_axes((axis,), indices)
        yield indices, branch_axis, substitute_axes(expression, substitution)


class _Tabulator:
    def __init__(self, slots: Mapping[RandomVariableRef, Axis]) -> None:
        self._tables: dict[Operand, Operand] = {variable: make_iota(axis) for variable, axis in slots.items()}

    def tabulate_operand(self, operand: Operand) -> Operand:
        tables = self._tables
        if not get_flags(operand) & RANDOM:
            return operand
        for node in sort_topologically([operand], lambda node: [] if node in tables else get_random_operands(node)):
            if node not in tables:
                operands = [tables[child] if get_flags(child) & RANDOM else child for child in node.operands]
                tables[node] = replace_operands(node, operands)
        return tables[operand]

    def marginalize_noise(self, node: Operand) -> Recursion[tuple[Operand, Operand]]:
        """Both results are sums of products, so that a small probability is not a difference of two large ones."""
        if isinstance(node, ExogenousNoise) or not get_flags(node) & HAS_NOISE:
            probability = self.tabulate_operand(node.operands[1] if isinstance(node, ExogenousNoise) else node)
            return build_complement(probability), probability
        assert isinstance(node, Elementwise)
        if node.op == "not":
            p_false, p_true = yield self.marginalize_noise(node.operands[0])
            return p_true, p_false
        # `and` short-circuits on the first false operand, and `or` on the first true one.
        direction = 1 if node.op == "and" else -1
        left_decides, left_continues = (yield self.marginalize_noise(node.operands[0]))[::direction]
        right_decides, right_continues = (yield self.marginalize_noise(node.operands[1]))[::direction]
        decides = apply_op("add", left_decides, apply_op("prob_mul", left_continues, right_decides))
        continues = apply_op("prob_mul", left_continues, right_continues)
        return (decides, continues) if node.op == "and" else (continues, decides)
