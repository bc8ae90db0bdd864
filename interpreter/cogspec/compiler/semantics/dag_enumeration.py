"""Implements `dags`, which enumerates the directed acyclic graphs on a set of nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cogspec.compiler.semantics.values import Plate, Set, format_value
from cogspec.errors import ResourceLimitError, Span
from cogspec.ir.axes import Axis
from cogspec.ir.builder import make_constant, substitute_axes
from cogspec.ir.node import Operand
from cogspec.ir.types import Array

MAX_NODES = 5  # gives 29,281 graphs; six nodes give 3,781,503


class DagSet(Set):
    """The set of all directed acyclic graphs on `nodes`."""

    def __init__(self, nodes: Set) -> None:
        if len(nodes) > MAX_NODES:
            hint = "Give each possible edge a variable of its own, and fix an order for the nodes."
            raise ResourceLimitError(None, f"`dags` of {len(nodes)} nodes exceeds the limit of {MAX_NODES}", hint)
        self.nodes, self.adjacency = nodes, _enumerate_dags(len(nodes))
        super().__init__([_Graph(self, index) for index in range(len(self.adjacency))])
        self._edge_axes = Axis("cause", len(nodes)), Axis("effect", len(nodes))
        self._adjacency_constant = make_constant(self.adjacency, (self.axis, *self._edge_axes))

    def make_edge_plate(self, graph_index: Operand) -> Plate:
        """Return the adjacency matrix of the graph at `graph_index`, which may be an IR node."""

        def get_element(subscript: Sequence[Operand], _: Span) -> Operand:
            substitution = {self.axis: graph_index, **dict(zip(self._edge_axes, subscript, strict=True))}
            return substitute_axes(self._adjacency_constant, substitution)

        return Plate("graph", ["cause", "effect"], [self.nodes] * 2, get_element)


class _Graph(Plate):
    kind = "a graph"

    def __init__(self, graphs: DagSet, index: int) -> None:
        self._graphs, self._index = graphs, index

    def __getattr__(self, name: str) -> Any:
        # The plate is created on demand, because most graphs are never indexed individually.
        return getattr(self._graphs.make_edge_plate(self._index), name)

    def get_label(self) -> str:
        names = [format_value(node) for node in self._graphs.nodes]
        edges = np.argwhere(self._graphs.adjacency[self._index]).tolist()
        return ", ".join(f"{names[cause]} -> {names[effect]}" for cause, effect in edges) or "no edges"


def _enumerate_dags(node_count: int) -> Array:
    """Return the adjacency matrices of all acyclic graphs on `node_count` nodes, sorted by edge count."""
    causes, effects = np.triu_indices(node_count, 1)
    # Each pair of nodes has no edge (0), a forward edge (1) or a backward edge (2).
    orientations = np.indices([3] * len(causes)).reshape(len(causes), 3 ** len(causes)).T
    graphs = np.zeros((len(orientations), node_count, node_count), np.int8)
    graphs[:, causes, effects], graphs[:, effects, causes] = orientations == 1, orientations == 2
    walks = graphs
    for _ in range(node_count - 1):
        walks = np.minimum(walks @ graphs, 1)
    graphs = graphs[~walks.any((1, 2))]  # a walk with `node_count` edges contains a cycle
    return np.asarray(graphs[np.argsort(graphs.sum((1, 2)), kind="stable")])
