"""Identifiability and profile-likelihood intervals for a fit with shared parameters."""

import numpy as np

from cogspec.analysis.fitting.diagnostics.identifiability import RELATIVE_STEP, find_unidentified
from cogspec.analysis.fitting.diagnostics.profile_likelihood import EndpointBrackets
from cogspec.analysis.fitting.optimization.batches import BatchOptimizer, Problems
from cogspec.analysis.fitting.optimization.multistart import TIE_TOLERANCE, MultistartResult, run_multistart
from cogspec.analysis.fitting.optimization.optimizer import OptimizationResult
from cogspec.analysis.fitting.optimization.shared_parameters import (
    eliminate_group_parameters,
    escape_local_maxima,
    find_local_maxima,
    fix_shared_coordinates,
    list_rows,
)
from cogspec.errors import ResourceLimitError
from cogspec.ir.types import Array

_WEAK_EIGENVALUE = 1e-6  # of the Schur complement, relative to the information before elimination
_MAX_CHUNK_ROWS = 50_000  # of the joint runs that are optimized together
_MAX_GROUP_FITS = 200_000  # in one iteration over all endpoints


def find_jointly_unidentified(optimizer: BatchOptimizer, problems: Problems, maxima: MultistartResult) -> Array:
    """Return whether each parameter of each of `problems`, which are one joint run, is unidentified."""
    best, is_shared, group_count = maxima.best, optimizer.is_shared, optimizer.group_count
    is_unidentified = find_unidentified(optimizer, fix_shared_coordinates(optimizer, problems, best), maxima)
    is_unidentified &= ~is_shared

    information = optimizer.compute_information(problems, best) * np.outer(maxima.ranges, maxima.ranges)
    _, complements = eliminate_group_parameters(information, is_shared, np.tile(~is_shared, (group_count, 1)))
    scales = np.sqrt(np.nan_to_num(information.sum(axis=0).diagonal()[is_shared]).clip(1e4))
    if np.linalg.eigvalsh(complements.sum(axis=0) / scales / scales[:, None])[0] > _WEAK_EIGENVALUE:
        return is_unidentified
    for coordinate in np.flatnonzero(is_shared).tolist():
        for value in best[0, coordinate] + np.array([-RELATIVE_STEP, RELATIVE_STEP]) * maxima.ranges[coordinate]:
            if problems.lower[0, coordinate] <= value <= problems.upper[0, coordinate]:
                fixed = problems.fix_coordinates(np.full(group_count, coordinate), np.full(group_count, value))
                result = find_local_maxima(optimizer, fixed, best)
                if result.loglik.sum() >= maxima.loglik.sum() - TIE_TOLERANCE:
                    is_unidentified |= abs(result.points - best) > RELATIVE_STEP / 100 * maxima.ranges
    return is_unidentified


def compute_joint_intervals(
    optimizer: BatchOptimizer, problems: Problems, maxima: MultistartResult, seed: int
) -> Array:
    """Return the endpoints, with shape (groups, parameters, 2). Every point of a profile refits all groups."""
    is_shared, group_count = optimizer.is_shared, optimizer.group_count
    is_needed = ~is_shared | (np.arange(group_count) == 0)[:, None]
    if (fit_count := 2 * int(is_needed.sum()) * group_count) > _MAX_GROUP_FITS:
        statement = optimizer.objective.likelihood.statement
        raise ResourceLimitError(
            statement.span,
            f"the intervals of `{statement.name}` need {fit_count:,} fits of a group in each step, as every endpoint "
            f"refits all {group_count:,} groups, and the limit is {_MAX_GROUP_FITS:,}",
            "Omit `--intervals` for this fit, or fix the shared parameters with `with`.",
        )
    endpoints = _JointBrackets(optimizer, problems, maxima).find_endpoints(np.flatnonzero(is_needed.repeat(2)), seed)
    return np.where(is_shared[:, None], endpoints[0], endpoints)


class _JointBrackets(EndpointBrackets):
    """The log likelihood of a group's profile includes the change in that of all other groups."""

    def __init__(self, optimizer: BatchOptimizer, problems: Problems, maxima: MultistartResult) -> None:
        super().__init__(optimizer, problems, maxima)
        self._joint_problems, self._best, self._logliks = problems, maxima.best, maxima.loglik

    def optimize_locally(self, problems: Problems, starts: Array) -> OptimizationResult:
        return self._optimize_jointly(problems, starts, None)

    def optimize_globally(self, problems: Problems, starts: Array, seed: int) -> tuple[Array, Array]:
        """Search each problem's own group globally, and all groups if it fixes a shared parameter."""
        starts = np.clip(starts, problems.lower, problems.upper)
        starts = run_multistart(self.optimizer, fix_shared_coordinates(self.optimizer, problems, starts), seed).best
        points, loglik, _ = self._optimize_jointly(problems, starts, seed)
        return points, loglik

    def _optimize_jointly(self, problems: Problems, starts: Array, seed: int | None) -> OptimizationResult:
        chunks = np.array_split(np.arange(len(starts)), 1 + len(starts) * len(self._best) // _MAX_CHUNK_ROWS)
        results = [self._optimize_chunk(problems.select_rows(chunk), starts[chunk], seed) for chunk in chunks]
        return OptimizationResult(*map(np.concatenate, zip(*results, strict=True)))

    def _optimize_chunk(self, problems: Problems, starts: Array, seed: int | None) -> OptimizationResult:
        """Extend each of `problems` to a joint run, in which the other groups start at their estimates."""
        is_shared, group_count, runs = self.optimizer.is_shared, len(self._best), np.arange(len(starts))
        own_groups = np.searchsorted(self._joint_problems.groups, problems.groups)
        groups, own_rows = list_rows(np.zeros_like(runs), group_count), runs * group_count + own_groups
        joint, points = self._joint_problems.select_rows(groups), self._best[groups]
        for array, values in ((joint.lower, problems.lower), (joint.upper, problems.upper), (points, starts)):
            array[own_rows] = values
            array[:, is_shared] = values[:, is_shared].repeat(group_count, axis=0)
        result = find_local_maxima(self.optimizer, joint, points)
        if seed is not None:
            fixes_shared = (problems.lower == problems.upper)[:, is_shared].any(axis=1)
            escape_local_maxima(self.optimizer, joint, result, runs[fixes_shared], seed)
        changes = (result.loglik.reshape(-1, group_count) - self._logliks).sum(axis=1)
        return OptimizationResult(
            result.points[own_rows], self._logliks[own_groups] + changes, result.converged[own_rows]
        )
