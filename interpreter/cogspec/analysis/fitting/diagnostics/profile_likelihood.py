"""95% profile-likelihood intervals.

All endpoints of all parameters and groups are found together. The likelihood root, sqrt(2 * drop in log
likelihood), is nearly linear in a parameter, so each endpoint is bracketed by extrapolation and then located
by regula falsi, alternating with bisection if that is slow.
"""

import math

import numpy as np

from cogspec.analysis.fitting.optimization.batches import BatchOptimizer, Problems
from cogspec.analysis.fitting.optimization.convergence_errors import make_local_maximum_error
from cogspec.analysis.fitting.optimization.multistart import MultistartResult, run_multistart
from cogspec.analysis.fitting.optimization.optimizer import OptimizationResult, compute_scales
from cogspec.analysis.fitting.optimization.shared_parameters import fix_shared_coordinates
from cogspec.analysis.fitting.optimization.thresholds import find_discontinuities, profile_segments
from cogspec.ir.types import Array

_CRITICAL_ROOT = 1.959963984540054  # the 97.5% normal quantile
# For a threshold, the drop is asymptotically the larger of two unit exponentials, not half a chi-square
# (Siegmund, Confidence sets in change-point problems, 1988; Hansen, Econometrica 68, 2000).
_THRESHOLD_CRITICAL_ROOT = math.sqrt(-2 * math.log(1 - math.sqrt(0.95)))
_ROOT_TOLERANCE = 1e-4
_BRACKET_RTOL = 1e-7  # relative to the distance from the estimate
_SECANT_ITERATIONS = 6  # after these, extrapolation accelerates and bisection begins
_MAX_ITERATIONS = 200
_MAX_RESTARTS = 10


def compute_intervals(optimizer: BatchOptimizer, problems: Problems, maxima: MultistartResult, seed: int) -> Array:
    """Return the endpoints, with shape (problems, parameters, 2). An unlimited one equals its bound."""
    return EndpointBrackets(optimizer, problems, maxima).find_endpoints(np.arange(2 * problems.lower.size), seed)


class EndpointBrackets:
    """Each endpoint lies between `inner`, which is in the interval, and `outer`, which is NaN until found."""

    def __init__(self, optimizer: BatchOptimizer, problems: Problems, maxima: MultistartResult) -> None:
        independent = fix_shared_coordinates(optimizer, problems, maxima.best)
        self._shape = (*problems.lower.shape, 2)
        rows, coordinates, sides = np.indices(self._shape).reshape(3, -1)
        self.optimizer, self.problems, self.coordinates = optimizer, problems.select_rows(rows), coordinates
        best, self.max_loglik, self.signs = maxima.best, maxima.loglik[rows], 2 * sides - 1
        self.estimates = best[rows, coordinates]
        self.bounds = np.where(sides, problems.upper[rows, coordinates], problems.lower[rows, coordinates])
        is_threshold = find_discontinuities(optimizer, independent, best)
        self.critical_roots = np.where(is_threshold, _THRESHOLD_CRITICAL_ROOT, _CRITICAL_ROOT)[rows, coordinates]

        scales = compute_scales(best, problems.lower, problems.upper)[rows, coordinates]
        information = np.nan_to_num(optimizer.compute_information(problems, best)[rows, coordinates, coordinates])
        self.min_steps = np.clip(_CRITICAL_ROOT / np.sqrt(information + 1e-300), 1e-6 * scales, scales / 10)

        self.points, self.inner, self.inner_roots = best[rows], self.estimates.copy(), np.zeros(len(rows))
        self.outer, self.outer_roots = np.full((2, len(rows)), np.nan)
        # The confidence set may be disconnected, so start from its outermost known points.
        owners, starts = np.nonzero(np.isfinite(maxima.logliks))
        for coordinate in range(best.shape[1]):
            self._include_points(owners, coordinate, maxima.points[owners, starts], maxima.logliks[owners, starts])
            if len(jumping := np.flatnonzero(is_threshold[:, coordinate])):
                indices, fits = profile_segments(optimizer, independent.select_rows(jumping), best[jumping], coordinate)
                self._include_points(jumping[indices], coordinate, fits.points, fits.loglik)

    def find_endpoints(self, indices: Array, seed: int) -> Array:
        """Locate the endpoints at the flat `indices`, and return all with shape (problems, parameters, 2)."""
        for _ in range(_MAX_RESTARTS):
            self.locate_endpoints(indices)
            indices = indices[(self.inner != self.bounds)[indices] & (self.points.shape[1] > 1)]
            if not len(indices):
                break
            indices = self.reopen_brackets(indices, seed)
        return np.reshape(self.inner, self._shape)

    def optimize_locally(self, problems: Problems, starts: Array) -> OptimizationResult:
        return self.optimizer.optimize_locally(problems, starts)

    def optimize_globally(self, problems: Problems, starts: Array, seed: int) -> tuple[Array, Array]:
        """Return the best point of each of `problems` and its log likelihood. `starts` are local maxima."""
        maxima = run_multistart(self.optimizer, problems, seed)
        return maxima.best, maxima.loglik

    def locate_endpoints(self, indices: Array) -> None:
        """Narrow the brackets in `indices` until each has converged or reached its bound."""
        for iteration in range(_MAX_ITERATIONS):
            tolerance = _BRACKET_RTOL * abs(self.outer - self.estimates) + 1e-15 * abs(self.outer)
            is_done = (self.inner == self.bounds) | (abs(self.outer - self.inner) <= tolerance)
            if not len(indices := indices[~(is_done | self._is_critical())[indices]]):
                return
            values = self._propose_values(iteration - _SECANT_ITERATIONS)[indices]
            fits = self.optimize_locally(self._fix_values(indices, values), self.points[indices])
            self._update_brackets(indices, fits.points, self._compute_roots(indices, fits.points, fits.loglik))

    def reopen_brackets(self, indices: Array, seed: int) -> Array:
        """Return those of `indices` at whose endpoint a global search finds a point inside the interval.

        Local optimization follows one ridge of the likelihood, and another may be higher at the endpoint.
        """
        values = np.where(self._is_critical() | np.isnan(self.outer), self.inner, self.outer)[indices]
        points, loglik = self.optimize_globally(self._fix_values(indices, values), self.points[indices], seed)
        roots = self._compute_roots(indices, points, loglik)
        is_inside = roots < self.critical_roots[indices] - 10 * _ROOT_TOLERANCE
        self.outer[indices[is_inside]] = np.nan
        self._update_brackets(indices[is_inside], points[is_inside], roots[is_inside])
        return np.asarray(indices[is_inside])

    def _is_critical(self) -> Array:
        return np.asarray(self.inner_roots > self.critical_roots - _ROOT_TOLERANCE)

    def _fix_values(self, indices: Array, values: Array) -> Problems:
        return self.problems.select_rows(indices).fix_coordinates(self.coordinates[indices], values)

    def _include_points(self, rows: Array, coordinate: int, points: Array, loglik: Array) -> None:
        """Extend the intervals of `coordinate` for the problems in `rows` to cover admissible `points`."""
        for side in (0, 1):
            indices = 2 * (rows * points.shape[1] + coordinate) + side
            roots = self._compute_roots(indices, points, loglik)
            extensions = self.signs[indices] * (points[:, coordinate] - self.inner[indices])
            order = np.flatnonzero((roots < self.critical_roots[indices]) & (extensions > 0))
            order = order[np.argsort(-extensions[order], kind="stable")]
            outermost = order[np.unique(indices[order], return_index=True)[1]]
            self._update_brackets(indices[outermost], points[outermost], roots[outermost])

    def _compute_roots(self, indices: Array, points: Array, loglik: Array) -> Array:
        """Return the likelihood roots of `loglik`. A value above the maximum is an error."""
        drops = self.max_loglik[indices] - loglik
        if (drops < -1e-3).any():
            group = int(self.problems.groups[indices[drops.argmin()]])
            raise make_local_maximum_error(self.optimizer.objective, group, points[drops.argmin()])
        return np.asarray(np.sqrt(2 * np.maximum(drops, 0)))

    def _update_brackets(self, indices: Array, points: Array, roots: Array) -> None:
        values = points[np.arange(len(points)), self.coordinates[indices]]
        is_inside = roots < self.critical_roots[indices] + _ROOT_TOLERANCE
        inside, outside = indices[is_inside], indices[~is_inside]
        self.inner[inside], self.inner_roots[inside] = values[is_inside], roots[is_inside]
        self.points[inside] = points[is_inside]
        self.outer[outside], self.outer_roots[outside] = values[~is_inside], roots[~is_inside]

    def _propose_values(self, excess_iterations: int) -> Array:
        growth = np.minimum(1.05 * self.critical_roots / np.maximum(self.inner_roots, 1e-9) - 1, 2)
        steps = abs(self.inner - self.estimates) * growth * 1.5 ** max(excess_iterations, 0)
        extrapolated = self.inner + self.signs * np.maximum(steps, self.min_steps)
        extrapolated = np.where(self.signs * (extrapolated - self.bounds) > 0, self.bounds, extrapolated)
        fractions = (self.critical_roots - self.inner_roots) / (self.outer_roots - self.inner_roots)
        should_bisect = np.isinf(self.outer_roots) | (excess_iterations >= 0 and excess_iterations % 2 == 0)
        interpolated = self.inner + np.where(should_bisect, 0.5, fractions) * (self.outer - self.inner)
        return np.where(np.isnan(self.outer), extrapolated, interpolated)
