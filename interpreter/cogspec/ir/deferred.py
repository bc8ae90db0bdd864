"""Placeholders for the answers to queries, and the pass that replaces them.

Deferring inference until a value is needed lets all the queries with the same evidence share one elimination.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from cogspec.ir.axes import Axes
from cogspec.ir.node import DEFERRED, Node, Operand, define_node
from cogspec.ir.traversal import sort_topologically


class QueryFuture(Protocol):
    def build_answer(self) -> Node:
        """Run inference if it has not run, and return the answer, which has no deferred query."""


@define_node
class DeferredQuery(Node):
    """The expectation of `target` given `evidence`. They are not operands, since the answer is not random."""

    target: Operand
    evidence: Operand
    future: QueryFuture

    def get_inputs(self) -> list[Node]:
        self._raise_missing_rule("scheduling")

    def infer_axes(self) -> Axes:
        return self.axes


def resolve_queries(outputs: Sequence[Operand]) -> list[Operand]:
    """Return `outputs` with each deferred query replaced by its answer. Other nodes are copied only if they change."""
    for node in sort_topologically(_filter_unresolved(outputs), lambda node: _filter_unresolved(node.operands)):
        if isinstance(node, DeferredQuery):
            resolved = node.future.build_answer()
        else:
            operands = tuple(map(_get_resolved, node.operands))
            resolved = dataclasses.replace(node, operands=operands, flags=node.flags & ~DEFERRED)
        resolved.metadata.value_range, resolved.metadata.origin = node.metadata.value_range, node
        node.metadata.resolved = node.metadata.resolved or resolved
    return list(map(_get_resolved, outputs))


def _filter_unresolved(operands: Sequence[Operand]) -> list[Node]:
    return [
        node for node in operands if isinstance(node, Node) and node.flags & DEFERRED and not node.metadata.resolved
    ]


def _get_resolved(operand: Operand) -> Operand:
    return operand.metadata.resolved or operand if isinstance(operand, Node) else operand
