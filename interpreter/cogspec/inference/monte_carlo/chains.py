"""Averages the targets along the Markov chains that follow tempering, and tests whether those have mixed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cogspec.ir.types import Array

MIN_EFFECTIVE_REPLICATES = 12
_MAX_WASTEFUL_REPLICATES = 24  # with more effective ones, discarding a burn-in would cost more than the weights do
_MAX_VARIANCE_RATIO, _MAX_MIXING_RATIO = 2.5, 6  # of chains that have mixed, and of those that longer ones improve
_MAX_DOUBLINGS = 3
_MAX_TRANSIENT_SCORE = 3  # standard errors
_NEGLIGIBLE_DRIFT = 0.01  # posterior standard deviations


class Moments(NamedTuple):
    """Means over the particles and measurements of each replicate, which lie along the last dimension."""

    mean: Array
    square: Array  # the mean of the squares
    drift: Array  # the mean of the later measurements, minus that of the earlier ones


class Run(NamedTuple):
    log_evidence: Array  # by replicate
    sample_count: int  # in each replicate
    moments: list[Moments]  # for each target
    chains: Chains | None = None  # which produced all the samples, if longer ones would serve as well as further runs


class _Segment(NamedTuple):
    length: int
    moments: list[Array]  # for each target and then the log likelihood: its means and mean squares, by replicate


class Chains:
    """`measure_targets` advances the `replicate_size` particles of each replicate, and returns a segment's moments."""

    def __init__(self, measure_targets: Callable[[int], list[Array]], log_evidence: Array, replicate_size: int) -> None:
        self._measure_targets, self._log_evidence, self._replicate_size = measure_targets, log_evidence, replicate_size
        self._segments: list[_Segment] = []

    def run_first_segments(self, tempering_length: int) -> Run:
        """Measure for about as many sweeps as tempering took. If the weights are degenerate, try to do without them."""
        is_degenerate = count_effective_replicates(self._get_weights()) < MIN_EFFECTIVE_REPLICATES
        self._add_segments(max(1, tempering_length // (4 if is_degenerate else 2)), 4)
        if is_degenerate and self._can_mix():
            self._lengthen_until_mixed()
            self._drop_weights_if_mixed()
        self._discard_transient()
        return self._summarize_segments()

    def extend_run(self, growth: float) -> Run:
        """Return the run after its length has been multiplied by `growth`."""
        self._add_segments(self._segments[0].length, math.ceil(len(self._segments) * (growth - 1)))
        if count_effective_replicates(self._get_weights()) < _MAX_WASTEFUL_REPLICATES and self._can_mix():
            self._drop_weights_if_mixed()
        self._discard_transient()
        return self._summarize_segments()

    def _can_mix(self) -> bool:
        is_frozen = np.array_equal(self._segments[-2].moments[-1], self._segments[-1].moments[-1])
        return bool(self._get_weights().all()) and not is_frozen

    def _drop_weights_if_mixed(self) -> None:
        """If the replicates have forgotten where tempering left them, their later samples need no weights."""
        if self._compute_variance_ratio() <= _MAX_VARIANCE_RATIO:
            count, log_total = len(self._log_evidence), float(np.logaddexp.reduce(self._log_evidence))
            self._log_evidence = np.full(count, log_total - math.log(count))
            del self._segments[: max(2, len(self._segments) // 4)]

    def _get_weights(self) -> Array:
        weights: Array = np.exp(self._log_evidence - self._log_evidence.max())
        return np.asarray(weights / weights.sum())

    def _discard_transient(self) -> None:
        """While the chains drift, as they do towards a mode that tempering missed, drop their first half and go on."""
        weights = self._get_weights()
        row_count = sum(moments.size for moments in self._segments[0].moments) // (2 * len(weights))
        threshold = _MAX_TRANSIENT_SCORE + math.log10(row_count)  # so that many rows seldom exceed it by chance
        for _ in range(_MAX_DOUBLINGS):
            moments = self._summarize_moments()
            if not any(has_drift(weights, x, threshold) for x in moments):
                break
            segment_count = len(self._segments)
            del self._segments[: segment_count // 2]
            self._add_segments(self._segments[0].length, 2 * segment_count - len(self._segments))

    def _add_segments(self, length: int, count: int) -> None:
        self._segments += [_Segment(length, self._measure_targets(length)) for _ in range(count)]

    def _lengthen_until_mixed(self) -> None:
        """Double the chains until they agree, as long as that brings them closer to it."""
        ratio = self._compute_variance_ratio()
        for _ in range(_MAX_DOUBLINGS):
            if ratio <= _MAX_VARIANCE_RATIO:
                break
            self._add_segments(self._segments[0].length, len(self._segments))
            previous_ratio, ratio = ratio, self._compute_variance_ratio()
            if not ratio < max(previous_ratio, _MAX_MIXING_RATIO):
                break

    def _compute_variance_ratio(self, includes_likelihood: bool = True) -> float:
        """Return how much more the means of replicates differ than the two halves of one do, as in split R-hat."""
        ratios: list[float] = []
        for earlier, later in self._pair_halves()[: None if includes_likelihood else -1]:
            between, within = (earlier[0] + later[0]).var(-1), (earlier[0] - later[0]).var(-1)
            ratios.append(np.where(between == 0, 0, between / within).max())
        return float(np.max(ratios))

    def _pair_halves(self) -> list[tuple[Array, Array]]:
        middle = len(self._segments) // 2
        return list(zip(*map(_average_segments, (self._segments[:middle], self._segments[middle:])), strict=True))

    def _summarize_moments(self) -> list[Moments]:
        pairs = zip(_average_segments(self._segments), self._pair_halves(), strict=True)
        return [Moments(mean, square, later[0] - earlier[0]) for (mean, square), (earlier, later) in pairs]

    def _summarize_segments(self) -> Run:
        sample_count = self._replicate_size * sum(segment.length for segment in self._segments)
        is_mixing = self._compute_variance_ratio(includes_likelihood=False) <= _MAX_MIXING_RATIO
        return Run(self._log_evidence, sample_count, self._summarize_moments()[:-1], self if is_mixing else None)


def has_drift(weights: Array, moments: Moments, threshold: float) -> bool:
    """Return whether the pooled drift of any row exceeds `threshold` standard errors, and is not negligible."""
    mean, square, drift = ((weights * values).sum(-1, keepdims=True) for values in moments)
    error = np.linalg.norm(weights * (moments.drift - drift), axis=-1, keepdims=True)
    deviation: Array = abs(square - mean**2) ** 0.5
    return bool((abs(drift) > threshold * error + _NEGLIGIBLE_DRIFT * deviation).any())


def count_effective_replicates(weights: Array) -> float:
    """Return the least effective sample size of `weights`, which sum to 1 along their last dimension."""
    return float(1 / np.square(weights).sum(-1).max())


def _average_segments(segments: Sequence[_Segment]) -> list[Array]:
    return [np.mean(arrays, 0) for arrays in zip(*(x.moments for x in segments), strict=True)]
