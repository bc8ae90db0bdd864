"""The Chinese restaurant process as a conditional distribution, whose variable is a whole partition."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from cogspec.inference.monte_carlo.conditionals import Batch, Conditional, LogDensity
from cogspec.inference.monte_carlo.particles import ParticleLayout
from cogspec.inference.monte_carlo.reads import rewrite_nodes
from cogspec.ir.axes import Axis
from cogspec.ir.builder import apply_op as op
from cogspec.ir.builder import make_constant, make_select
from cogspec.ir.node import Node, Operand
from cogspec.ir.nodes.elementwise import Select
from cogspec.ir.nodes.probabilistic import RandomVariableRef, VariableGroup
from cogspec.ir.types import Array


class LabelsExhausted(Exception):
    """Signals that a particle has as many clusters as there are labels, so the model must be built with more."""


class PartitionConditional(Conditional):
    """Its operand is the concentration, and each row of `elements` has the cluster of each item.

    Few items begin a cluster, so the particles use at most `max_label_count` labels, and hold only their parameters.
    """

    def __init__(
        self, group: VariableGroup, elements: Array, axis: Axis, operands: Sequence[Operand], max_label_count: int
    ) -> None:
        super().__init__(group, elements, axis, operands)
        self.item_count = self.elements.shape[1]
        self.label_count = min(self.item_count, max_label_count)
        self.cluster_counts = VariableGroup(str, None, axis.size, 0, lambda _: ())  # which `PartitionMove` maintains

    def sample_values(self, arguments: Sequence[Array], rng: Generator) -> Array:
        [concentration] = arguments
        labels, cluster_count = np.zeros((len(concentration), self.item_count, concentration.shape[1])), np.ones(1)
        for item in range(1, self.item_count):
            source = rng.random(concentration.shape) * (item + concentration)  # an earlier item, or a new cluster
            copied = np.take_along_axis(labels, np.fmin(source, item).astype(np.intp)[:, None], 1)[:, 0]
            labels[:, item] = np.where(source < item, copied, cluster_count)
            cluster_count = cluster_count + (source >= item)
        self.check_cluster_count(cluster_count)
        return labels

    def check_cluster_count(self, cluster_counts: Array) -> None:
        if self.label_count < self.item_count and cluster_counts.max() >= self.label_count:
            raise LabelsExhausted

    def build_latent_density(self, layout: ParticleLayout, batch: Batch) -> LogDensity:
        """Return the terms of the Ewens formula that depend on the concentration."""
        [concentration] = self.lower_operands(layout, batch)
        cluster_count = layout.build_stored_value(self.cluster_counts, make_constant(batch.rows, (batch.axis,)))
        normalizer = op("sub", op("lgamma", op("add", concentration, self.item_count)), op("lgamma", concentration))
        return LogDensity(op("sub", op("mul", cluster_count, op("log", concentration)), normalizer))


def truncate_selections(expression: Operand, max_label_count: int) -> Operand:
    """Return `expression` with only the first `max_label_count` options of each selection by a cluster."""

    def truncate_node(node: Node) -> Operand:
        if isinstance(node, Select) and isinstance(index := node.operands[0], RandomVariableRef):
            return make_select(index, node.operands[1:][:max_label_count]) if index.group.is_partition else node
        return node

    return rewrite_nodes(expression, truncate_node)


def order_clusters(labels: Array, label_count: int) -> Array:
    """Return, for each particle, every label in order of first appearance in `labels`, with the unused ones last."""
    item_count, particle_count = labels.shape
    first_items = np.full((particle_count, label_count), item_count)
    bins = labels + np.arange(particle_count) * label_count
    np.minimum.at(first_items.ravel(), bins.ravel(), np.arange(item_count).repeat(particle_count))
    return np.asarray(first_items.argsort(1, kind="stable").T)


def relabel_items(labels: Array, order: Array) -> Array:
    """Return `labels` after the label `order[k]` of each particle is renamed to `k`."""
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, np.arange(len(order))[:, None], 0)
    return np.take_along_axis(ranks, labels, 0)
