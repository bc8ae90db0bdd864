"""Metropolis-Hastings steps on the cluster labels of every particle, under a Chinese restaurant process.

The prior gives the clusters distinct, uniformly random labels, so an unused label has an equal share of the
concentration. A *bin* is one label of one particle, and indexes a flat array with an entry for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from cogspec.inference.monte_carlo.conjugacy import ConjugateClusters, approximate_log_gamma
from cogspec.ir.axis_mapping import rank_within_groups
from cogspec.ir.types import Array

_MAX_LOGIT = 30
_MAX_PROPOSAL_LOGIT = 6  # so that a merge can undo an allocation that the fit disagrees with
_LAUNCH_STEP_COUNT = 2

type LogLikelihood = Callable[[Array], Array]  # of labels by item and particle


class _Pair(NamedTuple):
    """For each particle, a label that a split or a merge keeps, and another one that it fills or empties."""

    direction: Array  # 1 to split, -1 to merge, and 0 if a split has drawn a label that is in use
    kept_anchors: Array  # the item that has the kept label
    anchors: Array  # the item that must have the other label in the split state
    signs: Array  # by item: 1 if it has the kept label, -1 if the other, and otherwise 0
    shifts: Array  # by item, which exchange the two labels
    is_free: Array  # by item: it has one of the labels, and is not one of the two items that chose them
    log_odds: Array  # of the other label's share of the items

    def draw_moved_items(self, particles: Array, logits: Array, rng: Generator) -> Array:
        """Flag the items of `particles` that change label. In a split, a free one does so with its `logits`."""
        is_free = self.is_free[:, particles]
        uniforms: Array = rng.random(is_free.shape, np.float32)
        odds: Array = uniforms / (1 - uniforms)
        noise: Array = np.log(odds)
        is_allocated: Array = is_free & (noise.clip(min=-_MAX_LOGIT) < logits)
        is_allocated[self.anchors[particles], np.arange(len(particles))] = True
        return np.where(self.direction[particles] > 0, is_allocated, self.signs[:, particles] < 0)


class Clustering:
    """`labels` is by item and particle. The steps update `cluster_count`, which is by particle, in place."""

    def __init__(
        self, labels: Array, cluster_count: Array, concentration: Array, label_count: int, rng: Generator
    ) -> None:
        self.labels: Array = labels.astype(np.min_scalar_type(-label_count))
        self._cluster_count, self._concentration = cluster_count, concentration
        self._label_count, self._rng = label_count, rng
        self._particles = np.arange(labels.shape[1])

    def reassign_items(self, block: Array, compute_log_likelihood: LogLikelihood) -> None:
        """Propose a label for each item of `block`, for each of which `compute_log_likelihood` gives a row."""
        offsets, other_labels = self._particles * self._label_count, np.delete(self.labels, block, axis=0)
        old_labels, new_labels = self.labels[block], self._propose_labels(other_labels, len(block))
        old_density = compute_log_likelihood(self.labels)
        self.labels[block] = new_labels
        margins: Array = compute_log_likelihood(self.labels) - old_density
        margins += self._rng.standard_exponential(margins.shape, np.float32)

        old_bins, new_bins = old_labels + offsets, new_labels + offsets
        other_sizes, sizes = (self._count_bins(bins) for bins in (other_labels + offsets, old_bins))
        sizes += other_sizes
        proposal_weights: Array = other_sizes + np.repeat(self._concentration / self._label_count, self._label_count)
        is_anchored = other_sizes > 0  # no move of this block can create or empty such a cluster
        is_parallel = is_anchored.take(old_bins) & is_anchored.take(new_bins)
        sequential = np.nonzero(~is_parallel & (old_labels != new_labels))
        sources, targets = old_bins[sequential], new_bins[sequential]
        odds: Array = np.exp(margins[sequential]) * proposal_weights[sources] / proposal_weights[targets]
        accepted_in_order = self._accept_sequentially(sizes, sources, targets, odds)

        # Given a gamma weight for each cluster, the other items are independent.
        scores: Array = np.zeros(len(sizes))
        weights: Array = self._rng.standard_gamma(sizes[is_anchored])
        scores[is_anchored] = np.log(weights / proposal_weights[is_anchored])
        is_accepted = margins + scores.take(new_bins) > scores.take(old_bins)
        is_accepted[sequential] = accepted_in_order
        self.labels[block] = old_labels + is_accepted * (new_labels - old_labels)

    def split_or_merge_clusters(
        self, compute_log_likelihood: LogLikelihood, step_count: int, replaces_label: bool
    ) -> None:
        """Merge the clusters of two random items or, if they share one, split it (Jain & Neal 2004).

        Single items change the large clusters only by drift. A split draws the new cluster's share uniformly, which
        cancels the factorials of the prior. `compute_log_likelihood` gives a row for each item or, if they are not
        conditionally independent, one row for all.
        """
        density = compute_log_likelihood(self.labels).copy()
        for step in range(step_count):
            if len(density) > 1:
                self._step_by_likelihood(
                    self._select_pair(), density, compute_log_likelihood, replaces_label and not step
                )
            else:
                self._step_at_random(self._select_pair(), density, compute_log_likelihood)

    def split_or_merge_collapsed(self, clusters: ConjugateClusters) -> None:
        """Take such a step with the parameters summed out. They must be drawn again before any other step.

        The proposal comes from fitting two clusters to the items, starting from the two that chose them.
        """
        pair, item_counts = self._select_pair(), clusters.item_counts
        kept_anchor, anchor = item_counts[pair.kept_anchors].T, item_counts[pair.anchors].T
        total, size = item_counts.T @ pair.is_free + kept_anchor + anchor, pair.is_free.sum(0) + 2
        logits = clusters.compute_log_odds(anchor, kept_anchor).astype(np.float32)
        for _ in range(_LAUNCH_STEP_COUNT):
            shares: Array = (1 + np.tanh(logits / 2)) * pair.is_free / 2
            counts, other_size = item_counts.T @ shares + anchor, shares.sum(0) + 1
            logits = clusters.compute_log_odds(counts, (total - counts).clip(min=0)).astype(np.float32)
            logits += np.log(other_size / (size - other_size))
        logits = logits.clip(-_MAX_PROPOSAL_LOGIT, _MAX_PROPOSAL_LOGIT)
        is_moved = pair.draw_moved_items(self._particles, logits, self._rng)
        log_proposals: Array = (logits * is_moved - _compute_softplus(logits)) * pair.is_free
        counts, other_size = item_counts.T @ is_moved, is_moved.sum(0)
        log_weights = [
            clusters.compute_log_marginal(own_counts) + approximate_log_gamma(own_size)
            for own_counts, own_size in ((counts, other_size), (total - counts, size - other_size), (total, size))
        ]
        log_ratio = log_weights[0] + log_weights[1] - log_weights[2] - log_proposals.sum(0)
        accepted = self._accept_pairs(pair, pair.direction * log_ratio)
        self.labels[:, accepted] += is_moved[:, accepted] * pair.shifts[:, accepted]

    def _step_at_random(self, pair: _Pair, density: Array, compute_log_likelihood: LogLikelihood) -> None:
        shifts = pair.shifts * pair.draw_moved_items(self._particles, pair.log_odds, self._rng)
        new_density = compute_log_likelihood(self.labels + shifts)
        accepted = self._accept_pairs(pair, new_density[0] - density[0])
        self.labels[:, accepted] += shifts[:, accepted]
        density[:, accepted] = new_density[:, accepted]

    def _step_by_likelihood(
        self, pair: _Pair, density: Array, compute_log_likelihood: LogLikelihood, replaces_label: bool
    ) -> None:
        """Allocate the items in proportion to their likelihoods, which sums the allocation out of the ratio.

        With `replaces_label`, the kept cluster also takes an unused label, and so new parameters. Two dissimilar
        clusters can then merge into one that resembles neither.
        """
        labels, is_split = self.labels, pair.direction > 0
        kept_labels, kept_density, log_ratio = labels, density, np.zeros(len(is_split))
        swapped_density = compute_log_likelihood(labels + pair.shifts)
        if replaces_label:
            label = self._rng.integers(self._label_count, size=len(is_split), dtype=labels.dtype)
            is_used = ((labels == label) | (labels + pair.shifts == label)).any(0)
            kept_labels = labels + abs(pair.signs) * (label - labels)
            kept_density = compute_log_likelihood(kept_labels)
            merged_density = np.where(pair.signs < 0, swapped_density, density)
            log_ratio = np.where(is_used, -np.inf, (kept_density - merged_density).sum(0))
        logits = np.empty(density.shape, np.float32)  # which is much faster than float64
        np.subtract(swapped_density, np.where(is_split, kept_density, density) if replaces_label else density, logits)
        logits *= pair.signs
        anchor_gain = logits[pair.anchors, self._particles]
        logits += pair.log_odds
        log_mixtures: Array = _compute_softplus(logits) - _compute_softplus(pair.log_odds)
        log_mixtures *= pair.is_free
        accepted = self._accept_pairs(pair, log_ratio + pair.direction * (anchor_gain + log_mixtures.sum(0)))
        is_swapped = pair.draw_moved_items(accepted, logits[:, accepted], self._rng)
        if replaces_label:
            is_swapped &= is_split[accepted]
        labels[:, accepted] = np.where(
            is_swapped, labels[:, accepted] + pair.shifts[:, accepted], kept_labels[:, accepted]
        )
        density[:, accepted] = np.where(is_swapped, swapped_density[:, accepted], kept_density[:, accepted])

    def _select_pair(self) -> _Pair:
        labels, particles, rng = self.labels, self._particles, self._rng
        first = rng.integers(len(labels), size=len(particles))
        second = (first + rng.integers(1, len(labels), size=len(particles))) % len(labels)
        kept_label, other_label = labels[first, particles], labels[second, particles]
        is_split = kept_label == other_label
        other_label[is_split] = rng.integers(self._label_count, size=np.count_nonzero(is_split))
        is_kept, is_other = labels == kept_label, labels == other_label
        sizes = np.array(
            [mask.view(np.int8).sum(0, np.min_scalar_type(-1 - len(labels))) for mask in (is_other, is_kept)]
        )
        weights: Array = rng.standard_gamma(np.where(is_split, 1, sizes))
        signs, is_free = is_kept.view(np.int8) - is_other.view(np.int8), is_kept | is_other
        is_free[first, particles] = is_free[second, particles] = False
        direction = np.where(is_split, sizes[0] == 0, -1)
        log_odds: Array = np.log(weights[0] / weights[1])
        return _Pair(
            direction, first, second, signs, signs * (other_label - kept_label), is_free, log_odds.astype(np.float32)
        )

    def _accept_pairs(self, pair: _Pair, log_likelihood_ratio: Array) -> Array:
        """Return the particles that accept their step, and count their clusters."""
        unused_count = self._label_count - self._cluster_count + (pair.direction < 0)
        log_prior_ratio: Array = pair.direction * np.log(self._concentration * self._label_count / unused_count)
        margins = log_likelihood_ratio + log_prior_ratio + self._rng.standard_exponential(len(self._particles))
        accepted = np.flatnonzero((margins > 0) & (pair.direction != 0))
        self._cluster_count[accepted] += pair.direction[accepted]
        return accepted

    def _propose_labels(self, other_labels: Array, item_count: int) -> Array:
        """Return for `item_count` items one of `other_labels` or, with the weight of the concentration, any label."""
        other_count, count = other_labels.shape
        sources = self._rng.random((item_count, count)) * (other_count + self._concentration)
        indices: Array = sources.astype(np.intp) * count + self._particles
        labels = other_labels.take(indices, mode="clip") if other_count else np.empty_like(indices, self.labels.dtype)
        is_uniform = sources >= other_count
        labels[is_uniform] = self._rng.integers(self._label_count, size=np.count_nonzero(is_uniform))
        return np.asarray(labels)

    def _accept_sequentially(self, sizes: Array, sources: Array, targets: Array, odds: Array) -> Array:
        """Flag the accepted moves from the bins `sources` to `targets`, and apply them to `sizes`.

        `odds` has every factor of the acceptance ratio but the prior, over a uniform draw. Each round takes one move of
        each particle.
        """
        particles, is_accepted = sources // self._label_count, np.zeros(len(sources), bool)
        ranks = rank_within_groups(particles)
        round_ends: Array = np.bincount(ranks).cumsum()
        for moves in np.split(ranks.argsort(), round_ends[:-1]):
            source, target, particle = sources[moves], targets[moves], particles[moves]
            old_size, new_size = sizes[source] - 1, sizes[target]
            cluster_count = self._cluster_count[particle] - (old_size == 0)
            unused_weight = self._concentration[particle] / (self._label_count - cluster_count)
            old_weight = np.where(old_size, old_size, unused_weight)
            new_weight = np.where(new_size, new_size, unused_weight)
            is_accepted[moves] = is_moved = old_weight < new_weight * odds[moves]
            sizes[source], sizes[target] = old_size + ~is_moved, new_size + is_moved
            self._cluster_count[particle] = cluster_count + (np.where(is_moved, new_size, old_size) == 0)
        return is_accepted

    def _count_bins(self, bins: Array) -> Array:
        return np.bincount(bins.ravel(), minlength=len(self._particles) * self._label_count)


def _compute_softplus(logits: Array) -> Array:
    """Return log(1 + exp(`logits`)). Unlike `np.logaddexp` it is vectorized, and it avoids slow subnormal numbers."""
    result: Array = np.abs(logits)
    np.minimum(result, _MAX_LOGIT, out=result)
    result *= -1
    np.exp(result, out=result)
    result += 1
    np.log(result, out=result)
    result += np.maximum(logits, 0)
    return result
