"""Metropolis-Hastings moves for a `crp` partition, with the mixing weights summed out.

Cluster numbers follow the order of first appearance, so moving one item can renumber the others. If the joint density
is invariant when the numbers are permuted together with the plates that they index, the particles hold arbitrary
labels instead. A move then reads only the factors of one item, and the numbers are restored for each measurement.
"""

from functools import partial

import numpy as np
from numpy.random import Generator

from cogspec.inference.monte_carlo.ancestral import ConditionalSampler
from cogspec.inference.monte_carlo.blocks import FactorGraph, MarkovBlanket
from cogspec.inference.monte_carlo.clustering import Clustering
from cogspec.inference.monte_carlo.conditionals import Conditional
from cogspec.inference.monte_carlo.conjugacy import ConjugateClusters, find_conjugate_clusters
from cogspec.inference.monte_carlo.particles import ParticleFunction, Particles
from cogspec.inference.monte_carlo.partitions import PartitionConditional, order_clusters, relabel_items
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.node import Node
from cogspec.ir.nodes.probabilistic import RandomVariableRef, VariableGroup
from cogspec.ir.types import Array

_OPERATIONS_PER_ITEM = 40  # outside the factors
_MIN_COMPARED_LOG_LIKELIHOOD = -250  # a smaller probability is clipped when it is decoded
_MIN_COLLAPSED_STATE_COUNT = 6  # of all features, with which every sweep has a collapsed step
_SPLIT_MERGE_COUNT = 3  # in one sweep


class PartitionMove:
    """Reassigns each item of the partition at `row` of `conditional`."""

    def __init__(self, graph: FactorGraph, conditional: PartitionConditional, row: int) -> None:
        self._graph, self._group, self._row, self._items = graph, conditional.group, row, conditional.elements[row]
        self._sampler = ConditionalSampler(graph.layout, conditional, np.array([row]), is_tempered=False)
        self._input, self._count_input = self._sampler.input, graph.layout.get_input(conditional.cluster_counts)
        self._conditional, self._label_count = conditional, conditional.label_count
        self._plates = self._find_indexed_plates()
        self._split_blanket = MarkovBlanket(graph, self._group, self._items[None], None)  # the items' total
        self._is_exchangeable: bool | None = None
        self._blocks: list[tuple[Array, MarkovBlanket]] = []
        self._conjugate_clusters: ConjugateClusters | None = None

    def updates_conditional(self, conditional: Conditional) -> bool:
        """Return whether this move draws the variables of `conditional` exactly, so that they need no other."""
        return self._conjugate_clusters is not None and conditional in self._conjugate_clusters.conditionals

    def initialize_labels(self, particles: Particles, log_densities: ParticleFunction, rng: Generator) -> None:
        """Give the clusters of newly drawn `particles` random labels, if that changes none of `log_densities`."""
        labels = particles[self._input][self._items]
        particles[self._count_input][self._row] = labels.max(0) + 1
        permuted = self._permute_labels(particles, rng.random((self._label_count, labels.shape[1])).argsort(0))
        if self._is_exchangeable is None:
            pairs = zip(*(log_densities(x, labels.shape[1]) for x in (particles, permuted)), strict=True)
            is_invariant = all(np.allclose(x, y, rtol=1e-9, atol=1e-9, equal_nan=True) for x, y in pairs)
            self._is_exchangeable = is_invariant and not self._has_fixed_cluster()
            self._blocks = self._make_blocks()
            self._conjugate_clusters = self._find_conjugate_clusters(permuted) if self._is_exchangeable else None
        if self._is_exchangeable:
            particles.update(permuted)

    def restore_numbers(self, particles: Particles) -> Particles:
        """Return `particles` with the clusters numbered in order of first appearance."""
        if not self._is_exchangeable:
            return particles
        labels = particles[self._input][self._items].astype(np.intp)
        return self._permute_labels(particles, order_clusters(labels, self._label_count))

    def update_particles(self, particles: Particles, rng: Generator) -> None:
        array, cluster_count = particles[self._input], particles[self._count_input][self._row]
        self._graph.layout.budget.consume_operations(_OPERATIONS_PER_ITEM * len(self._items) * array.shape[1])
        [[concentration]] = self._sampler.evaluate_arguments(particles, rejects_undefined=False)
        clustering = Clustering(array[self._items], cluster_count, concentration, self._label_count, rng)

        def compute_log_likelihood(blanket: MarkovBlanket, items: Array | slice, labels: Array) -> Array:
            self._write_labels(array, labels, items)
            return blanket.evaluate_terms(particles)[1]

        for block, blanket in self._blocks:
            clustering.reassign_items(block, partial(compute_log_likelihood, blanket, block))
            self._write_labels(array, clustering.labels, block)
        if len(self._items) > 1:
            score_labels = partial(compute_log_likelihood, self._split_blanket, slice(None))
            if clusters := self._conjugate_clusters:
                # Collapsed steps separate clear clusters, and the others are cheaper where the data say little.
                clusters.read_hyperparameters(particles)
                is_sparse = clusters.has_sparse_prior()  # pure clusters are then a second mode, which needs every step
                is_collapsed = is_sparse or rng.random() < clusters.item_counts.shape[1] / _MIN_COLLAPSED_STATE_COUNT
                step_count = _SPLIT_MERGE_COUNT if is_sparse else 1 if is_collapsed else 2
                clustering.split_or_merge_clusters(score_labels, step_count, replaces_label=is_sparse)
                if is_collapsed:
                    clustering.split_or_merge_collapsed(clusters)
                clusters.sample_parameters(particles, clustering.labels, rng)
            else:
                clustering.split_or_merge_clusters(score_labels, _SPLIT_MERGE_COUNT, replaces_label=True)
            self._write_labels(array, clustering.labels, slice(None))
        self._conditional.check_cluster_count(cluster_count)

    def _write_labels(self, array: Array, labels: Array, changed_items: Array | slice) -> None:
        if self._is_exchangeable:
            array[self._items[changed_items]] = labels[changed_items]
        else:
            array[self._items] = relabel_items(labels, order_clusters(labels, self._label_count))

    def _make_blocks(self) -> list[tuple[Array, MarkovBlanket]]:
        """Return the items whose proposals are scored together. Those outside a block supply its proposals."""
        graph, items = self._graph, self._items[:, None]
        if not self._is_exchangeable:
            return [(np.array([item]), self._split_blanket) for item in range(len(items))]
        colors = graph.color_variables(self._conditional, items)
        if len(colors) == 1:
            self._split_blanket = MarkovBlanket(graph, self._group, items, None)
        blocks = [half for color in colors for half in np.array_split(color, 1 + (2 * len(color) > len(items)))]
        return [(block, MarkovBlanket(graph, self._group, items[block], None)) for block in blocks if len(block)]

    def _find_conjugate_clusters(self, particles: Particles) -> ConjugateClusters | None:
        """Return the clusters' conjugate form, if it gives each item the likelihood that it has in `particles`."""
        clusters = find_conjugate_clusters(self._graph, self._conditional, self._plates)
        if clusters is None or len(self._items) == 1:
            return None
        _, actual = self._split_blanket.evaluate_terms(particles | {self._graph.inverse_temperature: np.ones(1)})
        expected = clusters.compute_log_likelihood(particles, particles[self._input][self._items])
        if actual.shape != expected.shape:
            return None
        is_representable = expected > _MIN_COMPARED_LOG_LIKELIHOOD
        is_equal = is_representable.any() and np.allclose(actual[is_representable], expected[is_representable], 1e-9)
        return clusters if is_equal else None

    def _permute_labels(self, particles: Particles, order: Array) -> Particles:
        """Return `particles` after the label `order[k]` is renamed to `k`."""
        permuted = particles | {node: particles[node].copy() for node in (self._input, *self._list_plate_inputs())}
        permuted[self._input][self._items] = relabel_items(particles[self._input][self._items].astype(np.intp), order)
        for node, elements in zip(self._list_plate_inputs(), self._plates.values(), strict=True):
            permuted[node][elements] = np.take_along_axis(permuted[node][elements], order[:, None], 0)
        return permuted

    def _list_plate_inputs(self) -> list[Node]:
        return [self._graph.layout.get_input(group) for group, _ in self._plates]

    def _has_fixed_cluster(self) -> bool:
        fixed = self._graph.layout.fixed_values
        return any(group in fixed and np.isfinite(fixed[group][x]).any() for (group, _), x in self._plates.items())

    def _find_indexed_plates(self) -> dict[tuple[VariableGroup, int], Array]:
        """Return the elements that belong to each cluster, by group and by the stride of the cluster's index."""
        first_elements: dict[tuple[VariableGroup, int], list[Array]] = {}
        for factor, _ in self._graph.list_readers(self._group, self._items):
            for read in factor.source.reads:
                for index, stride in read.indices:
                    if type(index) is RandomVariableRef and index.group is self._group:
                        items = evaluate_as_matrix(index.operands[0], (factor.source.axis,))[factor.rows, 0]
                        if len(rows := factor.rows[np.isin(items, self._items)]):
                            candidates = np.unique(read.list_candidates(rows))
                            is_first = (candidates >= 0) & (candidates // stride % len(self._items) == 0)
                            first_elements.setdefault((read.group, stride), []).append(candidates[is_first])
        labels: Array = np.arange(self._label_count)[:, None]
        plates = {
            (group, stride): stride * labels + np.unique(np.concatenate(parts))
            for (group, stride), parts in first_elements.items()
        }
        return {
            key: elements
            for key, elements in plates.items()
            if 0 <= elements.min(initial=0) <= elements.max(initial=0) < key[0].size
        }
