"""Optimizer runs, split into batches. The split depends on the fit alone, never on the number of workers."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from cogspec.analysis.fitting.log_prior import LogPrior
from cogspec.analysis.fitting.objective import Objective, SufficientStatistics
from cogspec.analysis.fitting.optimization.breakpoints import BreakpointLocator
from cogspec.analysis.fitting.optimization.optimizer import OptimizationResult, maximize_loglik
from cogspec.ir.types import Array
lazy from cogspec.analysis.fitting.optimization.quasi_newton import approach_maxima

_MAX_BATCH_WORK = 20_000_000  # elements computed in one iteration of a batch
_MAX_CHUNK_ELEMENTS = 2_000_000  # stored for the data sets that are fitted together
_MAX_INFORMATION_ELEMENTS = 4_000_000  # of the runs with many parameters that are refined together
_REFINEMENT_TOLERANCE = 1e-5  # a run this close to a maximum in log likelihood has reached it


class Problems(NamedTuple):
    """One maximization problem per row: a group of a data set, within a box."""

    data_sets: Array
    groups: Array
    lower: Array
    upper: Array

    def select_rows(self, indices: Array) -> Problems:
        return Problems(*(column[indices] for column in self))

    def restrict_coordinates(self, coordinates: Array, lower: Array, upper: Array) -> Problems:
        """Give one coordinate of each problem, named in `coordinates`, the bounds `lower` and `upper`."""
        mask = np.arange(self.lower.shape[1]) == coordinates[:, None]
        return self._replace(
            lower=np.where(mask, lower[:, None], self.lower), upper=np.where(mask, upper[:, None], self.upper)
        )

    def fix_coordinates(self, coordinates: Array, values: Array) -> Problems:
        """Fix one coordinate of each problem, named in `coordinates`, at its element of `values`."""
        return self.restrict_coordinates(coordinates, values, values)


class Batch(NamedTuple):
    """The runs that one worker optimizes together."""

    sample: SufficientStatistics
    problems: Problems
    starts: Array
    is_approximate: bool

    def optimize_runs(
        self, objective: Objective, on_progress: Callable[[int], None] = lambda _: None
    ) -> OptimizationResult:
        """Maximize `objective`, passing `on_progress` the number of runs that stop in each iteration."""
        active_count, log_prior = len(self.starts), LogPrior(objective)

        def evaluate_runs(compute: Callable[..., tuple[Array, ...]], runs: Array, points: Array, indices: Array) -> Any:
            nonlocal active_count
            on_progress(max(active_count - len(indices), 0))
            active_count = min(active_count, len(indices))
            runs = runs[indices]
            derivatives = compute(self.sample, self.problems.data_sets[runs], self.problems.groups[runs], points)
            return log_prior.add_terms(points, *derivatives)

        def apply_scoring(runs: Array, starts: Array) -> OptimizationResult:
            evaluate = partial(evaluate_runs, objective.compute_derivatives, runs)
            return maximize_loglik(evaluate, starts, lower[runs], upper[runs], self.is_approximate)

        runs, lower, upper = np.arange(len(self.starts)), self.problems.lower, self.problems.upper
        if objective.has_many_parameters:
            result = approach_maxima(partial(evaluate_runs, objective.compute_score, runs), self.starts, lower, upper)
            self._refine_runs(result, apply_scoring)
        else:
            result = apply_scoring(runs, self.starts)
        on_progress(active_count)
        return result

    def _refine_runs(
        self, result: OptimizationResult, apply_scoring: Callable[[Array, Array], OptimizationResult]
    ) -> None:
        """Refine the best run of each problem in `result`, and then the others that have not reached its maximum."""

        def replace_with_maxima(runs: Array) -> None:
            size = max(1, _MAX_INFORMATION_ELEMENTS // result.points.shape[1] ** 2)
            for chunk in (runs[start : start + size] for start in range(0, len(runs), size)):
                for array, values in zip(result, apply_scoring(chunk, result.points[chunk]), strict=True):
                    array[chunk] = values

        _, problem_indices = np.unique(np.column_stack(self.problems), axis=0, return_inverse=True)
        order = np.lexsort((-result.loglik, problem_indices))
        best = order[np.searchsorted(problem_indices[order], problem_indices)]
        is_best = best == np.arange(len(best))
        replace_with_maxima(np.flatnonzero(is_best))
        has_agreed = result.loglik > result.loglik[best] - _REFINEMENT_TOLERANCE
        has_agreed &= result.converged[best]
        result.converged[has_agreed] = True
        replace_with_maxima(np.flatnonzero(~has_agreed & ~is_best))


type BatchMapper = Callable[[Objective, Sequence[Batch]], list[OptimizationResult]]


class BatchOptimizer:
    """Evaluates and maximizes one objective on one or more data sets. `is_approximate` limits the effort.

    If parameters have priors, the log likelihood and its derivatives include the log prior, except where stated.
    """

    def __init__(
        self, objective: Objective, responses: Sequence[Array], map_batches: BatchMapper, is_approximate: bool = False
    ) -> None:
        self.is_approximate = is_approximate
        self.objective, self.sample, self._map_batches = objective, objective.compute_statistics(responses), map_batches
        self.is_shared = np.array(
            [name in objective.likelihood.shared_names for name in objective.parameter_names], bool
        )
        self.group_count, self._log_prior = int(np.count_nonzero(objective.row_counts)), LogPrior(objective)

    @cached_property
    def breakpoint_locator(self) -> BreakpointLocator:
        return BreakpointLocator(self.objective)

    def create_problems(self) -> Problems:
        """Return a problem for each non-empty group of each data set."""
        objective, data_set_count = self.objective, len(self.sample.constants)
        groups = np.flatnonzero(objective.row_counts)
        shape = data_set_count * len(groups), 1
        return Problems(
            np.arange(data_set_count).repeat(len(groups)),
            np.tile(groups, data_set_count),
            np.tile(objective.lower, shape),
            np.tile(objective.upper, shape),
        )

    def compute_loglik(self, problems: Problems, points: Array) -> Array:
        """Return the log likelihood of each of `problems` at its row of `points`, or -inf if undefined."""
        [loglik] = self._log_prior.add_terms(points, self.compute_unpenalized_loglik(problems, points))
        return np.where(np.isfinite(loglik), loglik, -np.inf)

    def compute_unpenalized_loglik(self, problems: Problems, points: Array) -> Array:
        """Like `compute_loglik`, without the log prior."""
        loglik = self.objective.compute_loglik(self.sample, problems.data_sets, problems.groups, points)
        return np.where(np.isfinite(loglik), loglik, -np.inf)

    def compute_derivatives(self, problems: Problems, points: Array) -> tuple[Array, ...]:
        """Return the log likelihood, the score and the expected information of each of `problems` at `points`."""
        derivatives = self.objective.compute_derivatives(self.sample, problems.data_sets, problems.groups, points)
        return self._log_prior.add_terms(points, *derivatives)

    def compute_information(self, problems: Problems, points: Array) -> Array:
        """Return the expected information of each of `problems` at its row of `points`."""
        return self.compute_derivatives(problems, points)[2]

    def optimize_locally(self, problems: Problems, starts: Array) -> OptimizationResult:
        """Find a local maximum of each of `problems` from its row of `starts`."""
        if not starts.size:
            return OptimizationResult(starts, self.compute_loglik(problems, starts), np.ones(len(starts), bool))
        row_sets = self._split_rows(problems)
        batches = [self._create_batch(problems.select_rows(rows), starts[rows]) for rows in row_sets]
        columns = zip(*self._map_batches(self.objective, batches), strict=True)
        order = np.argsort(np.concatenate(row_sets))
        return OptimizationResult(*(np.concatenate(column)[order] for column in columns))

    def _create_batch(self, problems: Problems, starts: Array) -> Batch:
        """Include only the data sets of `problems`, since the batch may be serialized."""
        used = slice(problems.data_sets.min(), problems.data_sets.max() + 1)
        sample = SufficientStatistics([array[used] for array in self.sample.statistics], self.sample.constants[used])
        return Batch(sample, problems._replace(data_sets=problems.data_sets - used.start), starts, self.is_approximate)

    def _split_rows(self, problems: Problems) -> list[Array]:
        batch_indices = self.objective.estimate_cumulative_cost(problems.groups) // _MAX_BATCH_WORK
        sizes = np.bincount(batch_indices)
        return np.split(np.argsort(batch_indices, kind="stable"), sizes[sizes > 0].cumsum())[:-1]


def get_chunk_size(objective: Objective) -> int:
    """Return how many data sets for `objective` fit in memory together."""
    element_count = len(objective.rows) + objective.entry_count + 1000 * len(objective.row_counts)
    return max(1, _MAX_CHUNK_ELEMENTS // element_count)


def split_into_chunks(data_set_count: int, objective: Objective) -> list[range]:
    """Split `range(data_set_count)` into chunks whose data sets for `objective` fit in memory."""
    length = get_chunk_size(objective)
    return [range(start, min(start + length, data_set_count)) for start in range(0, data_set_count, length)]
