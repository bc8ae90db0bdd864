"""The parametric bootstrap of a likelihood-ratio statistic, with sequential stopping.

See Besag & Clifford (1991), "Sequential Monte Carlo p-values", Biometrika 78, 301-304.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import default_rng

from cogspec.analysis.fitting.fit_result import FittedModel
from cogspec.analysis.fitting.optimization.batches import BatchOptimizer, split_into_chunks
from cogspec.analysis.fitting.optimization.shared_parameters import find_global_maxima, find_local_maxima
from cogspec.analysis.fitting.simulation import draw_responses
from cogspec.compiler.likelihood import recode_responses
from cogspec.ir.types import Array

_STOPPING_COUNT = 20  # replicates that reach the observed statistic
_PILOT_COUNT = 10  # replicates that always get the global search
_SECOND_LEVEL_COUNT = 100  # replicates that are themselves bootstrapped
_MIN_REPLICATES, _MAX_REPLICATES = 199, 999
_WORK_THRESHOLD = 1_000_000  # numbers computed in one optimiser step of one replicate
_MAX_CHEAP_PARAMETER_COUNT = 4  # searches in more dimensions take many more steps
_NEGLIGIBLE_SHORTFALL = 0.01  # of the local search's statistic; more indicates ridges or several maxima
_TIE_TOLERANCE = 1e-4  # the optimiser's precision; discrete responses give exact ties


class BootstrapResult(NamedTuple):
    p_value: float
    replicate_count: int
    is_upper_bound: bool  # no replicate reached the observed statistic


def compute_bootstrap_p_value(
    smaller: FittedModel, larger: FittedModel, embedded: Array, statistic: float
) -> BootstrapResult:
    """Return the probability of `statistic` or more, in data simulated from the estimates of `smaller`.

    `embedded` holds the parameters of `larger` that reproduce those estimates. Each replicate gets a local
    search first, and the global search only if it could then reach `statistic`. A pilot batch gets both, to
    measure how much the global search can add.
    """
    if statistic <= _TIE_TOLERANCE:
        return BootstrapResult(1.0, 0, False)
    sampler = _ReplicateSampler(smaller, larger, embedded)
    if len(smaller.loglik) > 1 and smaller.objective.parameter_names:
        statistic *= sampler.estimate_shrinkage()
    local, statistics = sampler.sample_statistics(_PILOT_COUNT, -np.inf, statistic)
    shortfall = float(np.nan_to_num(statistics - local, nan=np.inf).max(initial=0))
    threshold = statistic - 1 - 2 * shortfall
    is_cheap = (
        shortfall < _NEGLIGIBLE_SHORTFALL
        and len(larger.objective.parameter_names) <= _MAX_CHEAP_PARAMETER_COUNT
        and larger.objective.estimate_cost(larger.problems.groups) <= _WORK_THRESHOLD
    )
    max_count = _MAX_REPLICATES if is_cheap else _MIN_REPLICATES
    while True:
        # A failed search counts as an exceedance, which can only raise the p-value.
        exceedances = np.flatnonzero(~(statistics < statistic - _TIE_TOLERANCE))
        count, remaining = len(statistics), _STOPPING_COUNT - len(exceedances)
        if remaining <= 0:
            count = int(exceedances[_STOPPING_COUNT - 1]) + 1
            return BootstrapResult(_STOPPING_COUNT / count, count, False)
        if count == max_count:
            return BootstrapResult((len(exceedances) + 1) / (count + 1), count, not len(exceedances))
        # A batch is a little larger than the rate so far says is needed to stop.
        batch_size = min(5 + remaining * (count + 2) // (len(exceedances) + 1), max_count - count)
        statistics = np.append(statistics, sampler.sample_statistics(batch_size, threshold, statistic)[1])


class _ReplicateSampler:
    def __init__(self, smaller: FittedModel, larger: FittedModel, embedded: Array) -> None:
        self._smaller, self._larger = smaller, larger
        self._null_starts, self._alternative_starts = [smaller.estimates], [embedded, larger.estimates]
        self._predictions = smaller.objective.compute_predictions(smaller.estimates)
        self._rng = default_rng(smaller.options.seed)

    def sample_statistics(self, count: int, threshold: float, observed: float) -> Array:
        """Return two rows of statistics for `count` new replicates, with NaN where a search failed.

        The first is from local search, and the second from global search where the first reaches `threshold`.
        Searching the smaller fit can only lower a statistic, so those below `observed` skip that search.
        """
        with np.errstate(invalid="ignore"):
            return np.hstack([self._sample_chunk(size, threshold, observed) for size in self._get_chunk_sizes(count)])

    def estimate_shrinkage(self) -> float:
        """Return the factor, at most 1, by which simulating from estimates shrinks the mean statistic.

        Estimates from small groups vary more than their true values, and the resulting bias grows with the
        number of groups (the incidental-parameter problem). As in the fast double bootstrap, it is measured
        by drawing one second-level replicate from the estimates of each replicate.
        """
        pairs = []
        for size in self._get_chunk_sizes(_SECOND_LEVEL_COUNT):
            predictions, levels = [self._predictions] * size, []
            for _ in range(2):
                responses, recoded = self._draw_responses(predictions)
                null_logliks, null_points = _search_locally(self._smaller, responses, self._null_starts)
                logliks, _ = _search_locally(self._larger, recoded, self._alternative_starts)
                with np.errstate(invalid="ignore"):
                    levels.append(_compute_statistics(null_logliks, logliks))
                predictions = [self._smaller.objective.compute_predictions(points) for points in null_points]
            pairs.append(np.column_stack(levels))
        statistics = np.concatenate(pairs)
        first, second = statistics[np.isfinite(statistics).all(axis=1)].sum(axis=0).tolist()
        return float(second / first) if second < first else 1.0

    def _get_chunk_sizes(self, count: int) -> list[int]:
        partitions = (split_into_chunks(count, fit.objective) for fit in (self._smaller, self._larger))
        return [len(chunk) for chunk in max(partitions, key=len)]

    def _draw_responses(self, predictions: Sequence[list[Array]]) -> tuple[list[Array], list[Array]]:
        """Return a data set for each of `predictions`, coded for the smaller fit and for the larger."""
        null = self._smaller.objective
        trial_counts = null.likelihood.trial_counts[null.rows]
        responses = [draw_responses(null, arguments, trial_counts, self._rng) for arguments in predictions]
        return responses, [recode_responses(data, null.likelihood, self._larger.likelihood) for data in responses]

    def _sample_chunk(self, count: int, threshold: float, observed: float) -> Array:
        smaller, larger = self._smaller, self._larger
        responses, recoded = self._draw_responses([self._predictions] * count)
        null_logliks, _ = _search_locally(smaller, responses, self._null_starts)
        logliks, _ = _search_locally(larger, recoded, self._alternative_starts)
        local = _compute_statistics(null_logliks, logliks)
        for fit, data_sets, maxima, minimum in (
            (larger, recoded, logliks, threshold),
            (smaller, responses, null_logliks, observed - _TIE_TOLERANCE),
        ):
            if len(indices := np.flatnonzero(~(_compute_statistics(null_logliks, logliks) < minimum))):
                optimizer = BatchOptimizer(
                    fit.objective, [data_sets[index] for index in indices], fit.map_batches, is_approximate=True
                )
                global_logliks = find_global_maxima(optimizer, optimizer.create_problems(), fit.options.seed).loglik
                candidates = np.stack([maxima[indices], global_logliks.reshape(len(indices), -1)])
                maxima[indices] = _select_best(optimizer, candidates)
        return np.stack([local, _compute_statistics(null_logliks, logliks)])


def _search_locally(
    fit: FittedModel, data_sets: Sequence[Array], initial_points: Sequence[Array]
) -> tuple[Array, Array]:
    """Return the best log likelihood of `fit` from `initial_points`, by data set and fitted group.

    Also return the estimates that the first initial point leads to, by data set and group.
    """
    optimizer = BatchOptimizer(fit.objective, data_sets, fit.map_batches, is_approximate=True)
    problems = optimizer.create_problems()
    starts = np.concatenate([points[problems.groups] for points in initial_points])
    repeated = problems.select_rows(np.tile(np.arange(len(problems.groups)), len(initial_points)))
    result = find_local_maxima(optimizer, repeated, starts)
    estimates = np.repeat(initial_points[0][None], len(data_sets), axis=0)
    estimates[problems.data_sets, problems.groups] = result.points[: len(problems.groups)]
    return _select_best(optimizer, result.loglik.reshape(len(initial_points), len(data_sets), -1)), estimates


def _select_best(optimizer: BatchOptimizer, logliks: Array) -> Array:
    """Reduce `logliks`, with shape (searches, data sets, groups), to the best search for each group.

    With shared parameters, all groups of a data set take the same search.
    """
    if not optimizer.is_shared.any():
        return np.asarray(np.fmax.reduce(logliks))
    totals = np.nan_to_num(logliks.sum(axis=2), nan=-np.inf)
    return np.asarray(logliks[totals.argmax(axis=0), np.arange(logliks.shape[1])])


def _compute_statistics(null_logliks: Array, logliks: Array) -> Array:
    """Return each data set's likelihood-ratio statistic, or NaN, from the log likelihoods of its groups."""
    statistics = 2 * (logliks.sum(axis=1) - null_logliks.sum(axis=1))
    return np.asarray(np.where(np.isfinite(statistics), np.maximum(statistics, 0), np.nan))
