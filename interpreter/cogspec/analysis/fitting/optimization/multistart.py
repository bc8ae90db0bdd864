"""Multistart maximization: local optimization from screened starts, in rounds of increasing size.

The starts of a problem, their number and the stopping rule depend only on its own data and on the seed.
"""

from random import Random
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.optimization.batches import BatchOptimizer, Problems
from cogspec.analysis.fitting.optimization.initial_points import select_initial_points
from cogspec.analysis.fitting.optimization.optimizer import OptimizationResult
from cogspec.analysis.fitting.optimization.thresholds import find_discontinuities, optimize_thresholds, spread_starts
from cogspec.ir.types import Array

AGREEMENT_TOLERANCE = 1e-4  # runs this close in log likelihood have reached the same maximum
TIE_TOLERANCE = 1e-7  # log likelihoods this close are equal

_MIN_AGREEING_STARTS = 4
# Log likelihood per parameter, from the median screened point to the maximum. Below it, a ridge often leads to a
# second maximum on a bound, whose basin is so narrow that all starts of the first round can miss it.
_FLAT_RANGE_PER_PARAMETER, _MAX_FLAT_RANGE = 15, 90
_SMALL_GROUP_ROW_COUNT = 64  # a second round is cheap up to this size, so it always runs
_SMALL_BATCH_WORK = 1_000_000  # elements per iteration, below which more starts cost almost nothing
_MAX_POINTS, _MAX_SECOND_ROUND_STARTS = 2048, 20
# In 2,000 simulated searches for learners of 1,000 trials, this many points missed no maximum that twice as many found.
_LONG_GROUP_ROW_COUNT, _MAX_LONG_GROUP_POINTS = 512, 1024
_THRESHOLD_START_COUNT = 65


class MultistartResult(NamedTuple):
    """Local maxima, with a row for each problem and a column for each start."""

    points: Array
    logliks: Array  # -inf for a start that found no defined point, and NaN for an unused column
    converged: Array
    initial_point: Array  # the declared values
    ranges: Array  # of the parameters
    best_columns: Array | None = None  # if shared parameters require the problems to select the same start

    @property
    def loglik(self) -> Array:
        return np.asarray(np.nanmax(self.logliks, axis=1))

    @property
    def best(self) -> Array:
        """Of tied maxima, the nearest to `initial_point`, so that groups agree under a symmetry."""
        if self.best_columns is not None:
            return np.asarray(self.points[np.arange(len(self.points)), self.best_columns])
        distances = (((self.points - self.initial_point) / self.ranges) ** 2).sum(axis=2)
        nearest = np.where(self.is_near_best(TIE_TOLERANCE), distances, np.inf).argmin(axis=1)
        return np.asarray(self.points[np.arange(len(self.points)), nearest])

    def is_near_best(self, tolerance: float | Array) -> Array:
        """Return whether each start ended at most `tolerance` below the best of its problem."""
        return np.asarray(np.isfinite(self.logliks) & (self.logliks >= self.loglik[:, None] - tolerance))

    @property
    def agreeing_count(self) -> Array:
        return np.asarray(self.is_near_best(AGREEMENT_TOLERANCE).sum(axis=1))

    @property
    def has_converged(self) -> Array:
        return np.asarray((self.is_near_best(AGREEMENT_TOLERANCE) & self.converged).any(axis=1))

    @property
    def is_found(self) -> Array:
        """No run converges at a non-differentiable maximum, so three runs that agree also suffice."""
        return np.asarray(self.has_converged | (self.agreeing_count >= 3))

    def append_runs(self, indices: Array, runs: OptimizationResult) -> MultistartResult:
        """Add columns for `runs`, which holds equally many consecutive runs for each problem in `indices`."""
        arrays = []
        for old, new, fill_value in zip(self[:3], runs, (np.nan, np.nan, False), strict=True):
            added = np.full((len(old), len(new) // len(indices), *new.shape[1:]), fill_value)
            added[indices] = new.reshape(len(indices), *added.shape[1:])
            arrays.append(np.concatenate([old, added], axis=1))
        return self._replace(points=arrays[0], logliks=arrays[1], converged=arrays[2])


def run_multistart(optimizer: BatchOptimizer, problems: Problems, seed: int) -> MultistartResult:
    """Search for the global maximum of each of `problems`, from starts that `seed` determines."""
    objective, rng = optimizer.objective, Random(int(seed))
    assert (problems.lower == problems.upper)[:, optimizer.is_shared].all(), "use `find_global_maxima`"
    problem_count, parameter_count = problems.lower.shape
    shape, indices = (problem_count, 0), np.arange(problem_count)
    empty = np.empty((*shape, parameter_count)), np.empty(shape), np.empty(shape, bool)
    result = MultistartResult(*empty, objective.initial_point, objective.upper - objective.lower)
    if not parameter_count:
        return result.append_runs(indices, optimizer.optimize_locally(problems, problems.lower))

    rounds = _plan_rounds(optimizer, problems)[: 2 if optimizer.is_approximate else None]
    is_large = objective.row_counts[problems.groups] > _SMALL_GROUP_ROW_COUNT
    # If every problem needs two rounds, one batch runs both in half as many iterations.
    first_stage_size = 1 if is_large.any() or objective.has_many_parameters else 2
    for stage in [rounds[:first_stage_size], *([later] for later in rounds[first_stage_size:])]:
        selections = [_select_starts(optimizer, problems.select_rows(indices), *sizes, rng) for sizes in stage]
        starts, start_count = np.concatenate([starts for starts, _ in selections], axis=1), stage[-1][1]
        repeated = problems.select_rows(indices.repeat(starts.shape[1]))
        runs = optimizer.optimize_locally(repeated, starts.reshape(-1, parameter_count))
        result = result.append_runs(indices, runs)
        if (earlier_logliks := result.logliks[:, :-start_count]).size:
            is_stable = result.loglik <= np.nanmax(earlier_logliks, axis=1) + AGREEMENT_TOLERANCE
        else:
            flat_range = min(_FLAT_RANGE_PER_PARAMETER * (~optimizer.is_shared).sum(), _MAX_FLAT_RANGE)
            is_peaked = result.loglik > selections[0][1] + flat_range
            is_stable = is_large & is_peaked & (result.agreeing_count == start_count)
        is_done = is_stable & (result.agreeing_count >= _MIN_AGREEING_STARTS)
        if not len(indices := indices[~is_done[indices]]):
            break
    return _refine_thresholds(optimizer, problems, result)


def _select_starts(
    optimizer: BatchOptimizer, problems: Problems, point_count: int, start_count: int, rng: Random
) -> tuple[Array, Array]:
    """Apply `select_initial_points`. Until the starts disagree, a long group is screened at fewer points."""
    is_long = optimizer.objective.row_counts[problems.groups] > _LONG_GROUP_ROW_COUNT
    if point_count <= _MAX_LONG_GROUP_POINTS or start_count > _MAX_SECOND_ROUND_STARTS or not is_long.any():
        return select_initial_points(optimizer, problems, point_count, start_count, rng)
    starts, medians, state = (
        np.empty((len(is_long), start_count, problems.lower.shape[1])),
        np.empty(len(is_long)),
        rng.getstate(),
    )
    for mask, count in ((is_long, _MAX_LONG_GROUP_POINTS), (~is_long, point_count)):
        if mask.any():
            rng.setstate(state)  # so that a group's starts do not depend on the others
            starts[mask], medians[mask] = select_initial_points(
                optimizer, problems.select_rows(mask), count, start_count, rng
            )
    return starts, medians


def _plan_rounds(optimizer: BatchOptimizer, problems: Problems) -> list[tuple[int, int]]:
    """Return the number of screened points and the number of starts for each round."""
    objective, parameter_count = optimizer.objective, int((~optimizer.is_shared).sum())
    point_count = min(max(2 * 4**parameter_count, 32), _MAX_POINTS // 4)
    start_count = min(max(2 * parameter_count, _MIN_AGREEING_STARTS), 12)
    large_rounds = [(_MAX_POINTS, 32), (_MAX_POINTS, 48)]
    is_single = objective.likelihood.statement.grouping is None and len(problems.groups) == 1
    if (
        is_single
        and not optimizer.is_approximate
        and 32 * objective.estimate_cost(problems.groups) <= _SMALL_BATCH_WORK
    ):
        return [large_rounds[0], (_MAX_POINTS // 4, 16), large_rounds[1]]
    return [
        (point_count, start_count),
        (4 * point_count, min(max(4 * parameter_count, 8), _MAX_SECOND_ROUND_STARTS)),
        *large_rounds,
    ]


def _refine_thresholds(optimizer: BatchOptimizer, problems: Problems, result: MultistartResult) -> MultistartResult:
    """Replace the runs of each discontinuous problem in `result` by runs that cross its breakpoints."""
    best, loglik, is_found = result.best, result.loglik, result.is_found
    is_discontinuous = find_discontinuities(optimizer, problems, best)
    counts = is_discontinuous.sum(axis=1)
    result.logliks[counts > 0] = np.nan
    # One profile is a global search. Coordinate ascent over several is local, so it gets more starts.
    for mask, start_count in ((counts == 1, 1), (counts > 1, _THRESHOLD_START_COUNT)):
        if len(indices := np.flatnonzero(mask)):
            rows, selected = indices.repeat(start_count), problems.select_rows(indices)
            starts = spread_starts(optimizer, selected, best[indices], is_discontinuous[indices], start_count)
            runs = OptimizationResult(starts, np.full(len(rows), -np.inf), np.zeros(len(rows), bool))
            runs.loglik[::start_count], runs.converged[::start_count] = loglik[indices], is_found[indices]
            optimize_thresholds(optimizer, problems.select_rows(rows), runs, is_discontinuous[rows])
            result = result.append_runs(indices, runs)
    return result
