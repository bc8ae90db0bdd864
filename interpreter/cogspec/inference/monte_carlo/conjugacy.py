"""Recognizes a mixture whose clusters have `beta` or `dirichlet` parameters that observations only count.

Such parameters can be summed out and drawn exactly. Otherwise a new cluster would need a lucky draw from the prior
for every feature at once.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from cogspec.inference.monte_carlo.ancestral import ConditionalSampler
from cogspec.inference.monte_carlo.blocks import FactorGraph
from cogspec.inference.monte_carlo.conditionals import (
    Conditional,
    DensityConditional,
    DirichletConditional,
    FiniteConditional,
)
from cogspec.inference.monte_carlo.model import Factor, group_variables
from cogspec.inference.monte_carlo.particles import Particles
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.nodes.probabilistic import RandomVariableRef, VariableGroup
from cogspec.ir.types import Array


class _Plate(NamedTuple):
    """The parameters of all clusters that one conditional declares. A `beta` has the states false and true."""

    conditional: Conditional
    rows: Array  # by label and feature
    prior: ConditionalSampler  # of the first label's rows
    counts: Array  # by item, feature and state


class ConjugateClusters:
    """The likelihood of a cluster as a function of its counts, whose rows are all the features' states."""

    def __init__(self, graph: FactorGraph, plates: Sequence[_Plate]) -> None:
        self._graph, self._plates = graph, plates
        self.conditionals = [plate.conditional for plate in plates]
        self.item_counts: Array = np.hstack([plate.counts.reshape(len(plate.counts), -1) for plate in plates])
        state_counts = [plate.counts.shape[2] for plate in plates for _ in range(plate.counts.shape[1])]
        self._features: Array = np.arange(len(state_counts)).repeat(state_counts)
        self._starts: Array = np.cumsum([0, *state_counts[:-1]])
        self._prior_counts: Array = np.zeros(0)
        self._inverse_temperature = 1.0

    def read_hyperparameters(self, particles: Particles) -> None:
        priors = []
        for plate in self._plates:
            arguments = plate.prior.evaluate_arguments(particles, rejects_undefined=False)
            prior = np.stack(arguments[::-1], axis=1) if len(arguments) > 1 else arguments[0]
            priors.append(prior.reshape(-1, prior.shape[-1]))
        self._prior_counts = np.vstack(priors)
        self._inverse_temperature = float(particles[self._graph.inverse_temperature][0])

    def has_sparse_prior(self) -> bool:
        """Return whether a concentration is below 1. A step may depend on this, since it changes none."""
        return bool((self._prior_counts < 1).any())

    def compute_log_marginal(self, counts: Array) -> Array:
        """Return the tempered likelihood of `counts` in each particle, integrated over the prior."""
        prior = self._prior_counts
        return self._compute_log_beta(prior + self._inverse_temperature * counts) - self._compute_log_beta(prior)

    def compute_log_odds(self, counts: Array, other_counts: Array) -> Array:
        """Return how much better the posterior mean given `counts` fits each item than that given `other_counts`."""
        first, second = (self._compute_posterior_mean(x) for x in (counts, other_counts))
        log_ratios: Array = np.log(first / second)
        return np.asarray(self._inverse_temperature * (self.item_counts @ log_ratios))

    def compute_log_likelihood(self, particles: Particles, labels: Array) -> Array:
        """Return the log likelihood of each item under the parameters in `particles`, without tempering."""
        total: Array = np.zeros(labels.shape)
        for conditional, rows, prior, counts in self._plates:
            stored = particles[prior.input][conditional.elements[rows]]
            if isinstance(conditional, DensityConditional):
                stored = np.concatenate([stored, -stored], axis=2)
                stored = -np.logaddexp(0, stored)
            for label, logarithms in enumerate(stored):
                total += np.where(labels == label, np.tensordot(counts, logarithms), 0)
        return total

    def sample_parameters(self, particles: Particles, labels: Array, rng: Generator) -> None:
        """Draw the parameters of every label from their distribution given `labels`."""
        label_count, start = len(self._plates[0].rows), 0
        is_member = labels == np.arange(label_count, dtype=labels.dtype)[:, None, None]
        counts: Array = self.item_counts.T.astype(np.float32) @ is_member.astype(np.float32)  # exact, and faster
        posterior = self._prior_counts + self._inverse_temperature * counts.astype(float)
        for conditional, rows, prior, item_counts in self._plates:
            own = posterior[:, start : (start := start + item_counts[0].size)]
            own = own.reshape(rows.size, item_counts.shape[2], -1)
            arguments = [own[:, 1], own[:, 0]] if isinstance(conditional, DensityConditional) else [own]
            particles[prior.input][conditional.elements[rows.ravel()]] = conditional.sample_values(arguments, rng)

    def _compute_posterior_mean(self, counts: Array) -> Array:
        weights = self._prior_counts + counts
        totals: Array = np.add.reduceat(weights, self._starts)
        return np.asarray(weights / totals[self._features])

    def _compute_log_beta(self, weights: Array) -> Array:
        totals: Array = np.add.reduceat(weights, self._starts)
        return np.asarray(approximate_log_gamma(weights).sum(0) - approximate_log_gamma(totals).sum(0))


def find_conjugate_clusters(
    graph: FactorGraph, partition: Conditional, plates: Mapping[tuple[VariableGroup, int], Array]
) -> ConjugateClusters | None:
    """Return the clusters of `partition`, whose `plates` have elements by label, if their structure allows conjugacy.

    The caller must still check that `compute_log_likelihood` is the model's, as it is not for `bernoulli(0.9 * p)`.
    """
    readers = [factor for factor, _ in graph.list_readers(partition.group, partition.elements)]
    is_counted = all(x.observed is not None and isinstance(x.source, FiniteConditional) for x in readers)
    if len(partition.elements) > 1 or not plates or not is_counted:
        return None
    latent_rows, results = group_variables(graph.model.latent), []
    for (group, _), elements in plates.items():
        conditionals = [conditional for conditional in latent_rows if conditional.group is group]
        sources = {factor.source for factor, _ in graph.list_readers(group, elements)}
        if len(conditionals) != 1 or not sources <= {factor.source for factor in readers}:
            return None
        [conditional] = conditionals
        is_beta = isinstance(conditional, DensityConditional) and conditional.is_beta
        row_of_element = np.full(group.size, -1)
        row_of_element[conditional.elements] = np.arange(len(conditional.elements))[:, None]
        rows = np.array([np.unique(row_of_element[own]) for own in elements])
        is_whole = np.array_equal(np.sort(rows, None), latent_rows[conditional])
        if not is_whole or not (is_beta or isinstance(conditional, DirichletConditional)):
            return None
        counts = np.zeros((partition.elements.size, rows.shape[1], 2 if is_beta else conditional.elements.shape[1]))
        features = np.searchsorted(rows[0], row_of_element)
        if not all(_count_observations(x, partition, group, features, counts) for x in readers if x.source in sources):
            return None
        prior = ConditionalSampler(graph.layout, conditional, rows[0], is_tempered=False)
        results.append(_Plate(conditional, rows, prior, counts))
    return ConjugateClusters(graph, results)


def approximate_log_gamma(x: Array) -> Array:
    """Return log Γ(`x`) to within 1e-7, by Stirling's series at `x` + 4. Unlike `math.lgamma`, it is vectorized."""
    shifted: Array = x + 4
    inverse_square: Array = 1 / (shifted * shifted)
    series: Array = (inverse_square * (inverse_square / 1260 - 1 / 360) + 1 / 12) / shifted
    product: Array = x * (x + 1) * (x + 2) * (x + 3)
    leading: Array = (shifted - 0.5) * np.log(shifted)
    return np.asarray(leading - shifted + series + math.log(math.tau) / 2 - np.log(product))


def _count_observations(
    factor: Factor, partition: Conditional, group: VariableGroup, features: Array, counts: Array
) -> bool:
    """Add `factor` to `counts`, given the `features` of the first label's elements of `group`, or return False."""
    read = next(read for read in factor.source.reads if read.group is group)
    index = read.indices[0][0] if len(read.indices) == 1 else None
    if type(index) is not RandomVariableRef or index.group is not partition.group or factor.observed is None:
        return False
    elements = evaluate_as_matrix(index.operands[0], (factor.source.axis,))[factor.rows, 0]
    items = np.searchsorted(partition.elements[0], elements)
    subscripts = items, features[read.elements[factor.rows].max(1)], factor.observed.astype(np.intp)
    if any(subscript.max() >= size for subscript, size in zip(subscripts, counts.shape, strict=True)):
        return False
    np.add.at(counts, subscripts, 1)
    return True
