"""Box-constrained maximum likelihood for a batch of independent runs.

The method is Fisher scoring with Levenberg-Marquardt damping in a box-shaped trust region (Nocedal & Wright,
Numerical Optimization, 2006, chapters 4 and 10). The expected information is a poor Hessian where residuals
are large or a probability nears 0 or 1, so near a maximum one damped BFGS update corrects it along the last
step. After `_BFGS_START_ITERATION` iterations, as on a saddle, the updates accumulate and rejected steps
contribute too. A run that has stopped then probes nearby bounds, which needs no derivatives.

Runs lie along the last axis, and sums over coordinates use the built-in `sum`. Every operation is therefore
elementwise across runs, and the result of a run is bitwise identical in any batch.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type ObjectiveFunction = Callable[[Array, Array], tuple[Array, Array, Array]]

_MAX_ITERATIONS = 400
_APPROXIMATE_ITERATION_COUNT = 30  # later iterations follow ridges, and gain little log likelihood
_MAX_RESTARTS = 4
_BFGS_START_ITERATION = 7  # most runs have converged by then
_STOP_TOLERANCE = 1e-9  # on the predicted improvement of the next step
_CONVERGENCE_TOLERANCE = 1e-4  # on the predicted improvement of an undamped step
_RESTART_THRESHOLD = 1e-6  # the improvement from a bound probe that restarts a run
_LOGLIK_RTOL = 1e-14  # the relative rounding error of a log likelihood
_RIDGE = 1e-12  # regularizes singular information
_MAX_ELIMINATION_SIZE = 16
_MAX_RELATIVE_RANGE = 100  # see `compute_scales`


class OptimizationResult(NamedTuple):
    """One row per run. `loglik` is -inf for a run that found no point where the model is defined."""

    points: Array
    loglik: Array
    converged: Array


def maximize_loglik(
    objective: ObjectiveFunction, starts: ArrayLike, lower: ArrayLike, upper: ArrayLike, is_approximate: bool = False
) -> OptimizationResult:
    """Find a local maximum from each row of `starts`, within the finite bounds `lower` and `upper`.

    Equal bounds fix a coordinate. `objective(points, run_indices)` receives the points (m, k) of the runs in
    `run_indices`, which is sorted. It returns their log likelihoods (m,), scores (m, k) and expected
    information (m, k, k). Any of these may be NaN or infinite at a bound. `is_approximate` stops slow runs
    early, for a caller that needs the maximum log likelihood but not its location.
    """
    starts, lower, upper = (np.array(rows.T, float, order="C") for rows in np.broadcast_arrays(starts, lower, upper))
    solver = _TrustRegionSolver(objective, np.clip(starts, lower, upper), lower, upper)
    indices = np.arange(starts.shape[1])
    with np.errstate(all="ignore"):
        for _ in range(_MAX_RESTARTS):
            if len(indices):
                solver.optimize_runs(indices, _APPROXIMATE_ITERATION_COUNT if is_approximate else _MAX_ITERATIONS)
                solver.apply_final_steps(indices)
                indices = solver.probe_bounds(indices)
    return OptimizationResult(solver.points.T.copy(), solver.loglik, solver.converged)


def compute_scales(points: Array, lower: Array, upper: Array) -> Array:
    """Return the length that step sizes and tolerances at `points` are relative to.

    It is `upper - lower`, capped by the magnitude of `points` so that very wide bounds cost no accuracy.
    """
    ranges: Array = upper - lower
    magnitudes: Array = np.maximum(abs(points), 1)
    caps: Array = _MAX_RELATIVE_RANGE * magnitudes
    scales: Array = np.minimum(ranges, caps)
    return scales


class _Evaluation(NamedTuple):
    points: Array
    loglik: Array
    score: Array
    information: Array

    def is_finite(self) -> Array:
        return np.asarray(np.isfinite(self.loglik) & _are_finite(self.score) & _are_finite(self.information))


@dataclass
class _ActiveRuns:
    """The state of the runs that have not stopped."""

    current: _Evaluation
    indices: Array
    lower: Array
    upper: Array
    curvature: Array  # approximates the negative Hessian
    radius: Array  # of the trust region, relative to `compute_scales`
    step_damping: Array  # divides steps near a region where the model is undefined
    bound_snap_distance: Array  # a coordinate this close to a bound may step onto it

    def select_runs(self, mask: Array) -> _ActiveRuns:
        current, *arrays = vars(self).values()
        compress = partial(np.compress, mask, axis=-1)
        return _ActiveRuns(_Evaluation(*map(compress, current)), *map(compress, arrays))

    def propose_step(self, radius: Array) -> tuple[Array, Array]:
        """Return the trial points within `radius`, and their predicted improvement."""
        points, score = self.current.points, self.current.score
        scales = compute_scales(points, self.lower, self.upper)
        region_lower: Array = points - radius * scales
        region_upper: Array = points + radius * scales
        lower = np.maximum(self._limit_step_to_bound(self.lower, scales), region_lower)
        upper = np.minimum(self._limit_step_to_bound(self.upper, scales), region_upper)
        # Both terms are in each parameter's own units. The second vanishes at a maximum.
        damping = _RIDGE * _view_diagonal(self.curvature) + abs(score) / (5 * radius * scales)
        damped = self.curvature * self.step_damping
        _view_diagonal(damped)[...] += np.where(damping > 0, damping, 1)
        trial = _maximize_quadratic(points, score, damped, lower, upper)
        step = trial - points
        return trial, sum(step * (score - _multiply_matrix(self.curvature, step) / 2), np.zeros_like(radius))

    def _limit_step_to_bound(self, bound: Array, scales: Array) -> Array:
        """Apply a fraction-to-the-boundary rule, since models are often undefined or flat at `bound`."""
        points = self.current.points
        distance = points - bound
        is_far: Array = abs(distance) > scales / 50
        fractions: Array = np.where(is_far, 0.1, 0.01)
        limit: Array = bound + distance * fractions
        limit = np.where(limit == bound, points, limit)  # no float lies between them
        return np.where(abs(distance) <= self.bound_snap_distance, bound, limit)

    def update_state(self, trial: _Evaluation, predicted_improvement: Array, accumulate_bfgs: bool) -> None:
        """Accept `trial` where it improves, and update the step limits and the curvature."""
        # Where a probability is 0 or 1 the information is infinite, although the score may be valid.
        information = np.where(_are_finite(trial.information), trial.information, self.curvature)
        trial = trial._replace(information=information)
        previous, is_finite = self.current, trial.is_finite()
        improvement = np.where(is_finite, trial.loglik - previous.loglik, -np.inf)
        accepted, step = improvement > 0, trial.points - previous.points

        hit_bound = (step != 0) & ((trial.points == self.lower) | (trial.points == self.upper))
        self.bound_snap_distance = np.where(hit_bound & ~accepted, abs(step) * 1e-4, self.bound_snap_distance)
        left_domain = np.isinf(trial.loglik) & ~hit_bound.any(axis=0)
        damping = self.step_damping
        self.step_damping = np.where(left_domain, damping * 3, np.maximum(damping * 0.8, 1))

        length = np.fmax.reduce(abs(step) / compute_scales(previous.points, self.lower, self.upper))
        is_unexplained = is_finite | ~left_domain & ~hit_bound.any(axis=0)
        should_shrink = (improvement < 0.2 * predicted_improvement) & is_unexplained
        should_expand = improvement > 0.6 * predicted_improvement
        expanded = np.where(should_expand, np.maximum(self.radius, 2 * length), self.radius)
        self.radius = np.where(should_shrink, length / 3, expanded)

        pairs = zip(trial, previous, strict=True)
        self.current = _Evaluation(*(np.where(accepted, new, old) for new, old in pairs))
        # The secant of a long step is a poor estimate of the curvature at its end.
        is_local = (accepted | accumulate_bfgs) & (abs(improvement) < 0.3) & (self.step_damping == 1)
        curvature = self.curvature if accumulate_bfgs else self.current.information
        updated = _apply_bfgs_update(curvature, step, previous.score - trial.score)
        self.curvature = np.where(is_local & _are_finite(updated), updated, self.current.information)


class _TrustRegionSolver:
    """Holds the best point of every run."""

    def __init__(self, objective: ObjectiveFunction, starts: Array, lower: Array, upper: Array) -> None:
        self.objective, self.points, self.lower, self.upper = objective, starts, lower, upper
        self.loglik = np.full(starts.shape[1], -np.inf)
        self.converged = np.zeros(starts.shape[1], bool)
        self.score, self.information_diagonal = np.zeros_like(starts), np.zeros_like(starts)
        self.is_free, self.final_trials = lower < upper, starts.copy()

    def optimize_runs(self, indices: Array, max_iterations: int) -> None:
        """Iterate the runs in `indices` until each stops, at most `max_iterations` times."""
        self.converged[indices] = False
        runs = self._initialize_runs(indices)
        for iteration in range(max_iterations):
            trial, predicted = runs.propose_step(runs.radius)
            is_active = predicted > _STOP_TOLERANCE + _LOGLIK_RTOL * abs(runs.current.loglik)
            if not is_active.all():
                self._finish_runs(runs.select_runs(~is_active))
                self.final_trials[:, runs.indices[~is_active]] = trial[:, ~is_active]
                runs, predicted = runs.select_runs(is_active), predicted[is_active]
                trial = trial.compress(is_active, axis=1)
            if not len(runs.indices):
                return
            evaluation = self._evaluate_points(trial, runs.indices)
            runs.update_state(evaluation, predicted, iteration >= _BFGS_START_ITERATION)
        self._store_points(runs.indices, runs.current, runs.current.loglik >= self.loglik[runs.indices])

    def apply_final_steps(self, indices: Array) -> None:
        """Take the last proposed step of the converged runs in `indices`, which refines the estimates."""
        if len(indices := indices[self.converged[indices]]):
            trial = self._evaluate_points(self.final_trials[:, indices], indices)
            self._store_points(indices, trial, trial.is_finite() & (trial.loglik >= self.loglik[indices]))

    def probe_bounds(self, indices: Array) -> Array:
        """Move each coordinate off or onto a bound where that improves, and return the `indices` to restart.

        The information can diverge towards a bound, so that scoring steps neither leave nor reach it.
        """
        indices = indices[np.isfinite(self.loglik[indices])]
        initial_loglik = self.loglik[indices]
        arrays = self.lower, self.upper, self.points, self.score, self.information_diagonal
        for coordinate in range(len(self.points)):
            lower, upper, point, score, information = (array[coordinate, indices] for array in arrays)
            nearest = np.where(point - lower < upper - point, lower, upper)
            is_near = abs(point - nearest) < 1e-4 * compute_scales(point, lower, upper)

            step = 10 * _RESTART_THRESHOLD / score
            is_feasible = (lower < point + step) & (point + step < upper)
            is_stalled = is_near & (abs(step) > abs(point - nearest)) & is_feasible
            moved = self._try_values(indices, coordinate, point + step, is_stalled, _RESTART_THRESHOLD)

            bound = np.where(is_near, nearest, np.where(score > 0, upper, lower))
            is_flat = (score != 0) & (information * (bound - point) ** 2 < 0.01)
            tolerance = np.where(is_near, _STOP_TOLERANCE + _LOGLIK_RTOL * abs(initial_loglik), 0)
            mask = (is_near | is_flat) & (point != bound) & ~moved
            self._try_values(indices, coordinate, bound, mask, -tolerance)
        return np.asarray(indices[self.loglik[indices] > initial_loglik + _RESTART_THRESHOLD])

    def _evaluate_points(self, points: Array, indices: Array) -> _Evaluation:
        loglik, score, information = self.objective(points.T.copy(), indices)
        is_free = self.is_free.take(indices, axis=1)
        return _Evaluation(
            points,
            np.where(np.isfinite(loglik), loglik, -np.inf),
            np.where(is_free, np.ascontiguousarray(score.T), 0.0),
            np.where(is_free & is_free[:, None], np.ascontiguousarray(information.T), 0.0),
        )

    def _store_points(self, indices: Array, evaluation: _Evaluation, mask: Array) -> None:
        indices = indices[mask]
        self.points[:, indices], self.loglik[indices] = evaluation.points[:, mask], evaluation.loglik[mask]
        self.score[:, indices] = evaluation.score[:, mask]
        self.information_diagonal[:, indices] = _view_diagonal(evaluation.information)[:, mask]

    def _initialize_runs(self, indices: Array) -> _ActiveRuns:
        """Evaluate the starts in `indices`, moving those with non-finite values towards the box's center."""
        lower, upper = self.lower[:, indices], self.upper[:, indices]
        current = self._evaluate_points(self.points[:, indices], indices)
        self._store_points(indices, current, current.loglik > self.loglik[indices])
        scales = compute_scales(current.points, lower, upper)
        for fraction in (1e-3, 0.3, 0.9):
            if (is_invalid := ~current.is_finite()).any():
                offsets = np.clip((lower + upper) / 2 - current.points, -scales, scales)
                points = (current.points + fraction * offsets)[:, is_invalid]
                for old, new in zip(current, self._evaluate_points(points, indices[is_invalid]), strict=True):
                    old[..., is_invalid] = new
        ones = np.ones(len(indices))
        runs = _ActiveRuns(current, indices, lower, upper, current.information, 0.3 * ones, ones, scales / 20)
        return runs.select_runs(current.is_finite())

    def _finish_runs(self, runs: _ActiveRuns) -> None:
        """Store `runs`. One stopped by its radius or damping has converged only if its score is small."""
        self._store_points(runs.indices, runs.current, runs.current.loglik >= self.loglik[runs.indices])
        self.converged[runs.indices] = True
        if (is_restricted := (runs.radius < 1e-3) | (runs.step_damping > 1)).any():
            runs = runs.select_runs(is_restricted)
            runs.step_damping[:] = 1
            _, predicted = runs.propose_step(np.full_like(runs.radius, 1e-3))
            self.converged[runs.indices] = predicted < _CONVERGENCE_TOLERANCE

    def _try_values(
        self, indices: Array, coordinate: int, values: Array, mask: Array, min_improvement: Array | float
    ) -> Array:
        """Set `coordinate` to `values` where `mask` holds and the gain exceeds `min_improvement`."""
        accepted = np.zeros_like(mask)
        if mask.any():
            points = self.points[:, indices[mask]]
            points[coordinate] = values[mask]
            trial = self._evaluate_points(points, indices[mask])
            accepted[mask] = trial.loglik > (self.loglik[indices] + min_improvement)[mask]
            self._store_points(indices[mask], trial, accepted[mask])
        return accepted


def _maximize_quadratic(points: Array, score: Array, curvature: Array, lower: Array, upper: Array) -> Array:
    """Take active-set Newton steps from `points`, fixing each coordinate that meets `lower` or `upper`."""
    is_fixed = (points <= lower) & (score <= 0) | (points >= upper) & (score >= 0)
    is_moving = np.ones(points.shape[1], bool)
    identity = np.eye(len(points))[..., None]
    while is_moving.any():
        matrix = np.where(is_fixed | is_fixed[:, None], identity, curvature)
        step = _solve_linear_system(matrix, np.where(is_fixed, 0, score))
        bound = np.where(step > 0, upper, lower)
        max_lengths = np.where(step != 0, (bound - points) / step, np.inf)
        length = np.minimum(max_lengths.min(axis=0, initial=np.inf), 1)
        is_blocked = (max_lengths <= length) & is_moving
        points = np.where(is_blocked, bound, np.where(is_moving, points + length * step, points))
        score = score - _multiply_matrix(curvature, length * step)
        is_fixed, is_moving = is_fixed | is_blocked, is_blocked.any(axis=0)
    return np.minimum(np.maximum(points, lower), upper)


def _solve_linear_system(matrix: Array, vector: Array) -> Array:
    """Run Gauss-Jordan elimination in place. `matrix` is positive definite, so it needs no pivoting."""
    if len(vector) > _MAX_ELIMINATION_SIZE:
        with suppress(np.linalg.LinAlgError):  # LAPACK solves each run separately, and is faster at this size
            return np.asarray(np.linalg.solve(matrix.transpose(2, 0, 1), vector.T[..., None])[..., 0].T)
    for i in range(len(vector)):
        ratios = matrix[:, i] / matrix[i, i]
        ratios[i] = 0
        vector -= ratios * vector[i]
        matrix[:, i + 1 :] -= ratios[:, None] * matrix[i, i + 1 :]
    return np.asarray(vector / _view_diagonal(matrix))


def _apply_bfgs_update(curvature: Array, step: Array, score_decrease: Array) -> Array:
    """Update `curvature` for `step` by BFGS with Powell's damping (Nocedal & Wright, procedure 18.2)."""
    predicted_decrease = _multiply_matrix(curvature, step)
    predicted, observed = sum(step * predicted_decrease), sum(step * score_decrease)
    weight = np.where(observed < 0.1 * predicted, 0.9 * predicted / (predicted - observed), 1)
    secant = weight * score_decrease + (1 - weight) * predicted_decrease
    removed = predicted_decrease * predicted_decrease[:, None] / predicted
    added = secant * secant[:, None] / sum(step * secant)
    return np.where(predicted > 0, curvature - removed + added, curvature)


def _are_finite(array: Array) -> Array:
    """Return, for each run, whether all its elements of `array` are finite."""
    return np.asarray(np.isfinite(array).all(axis=tuple(range(array.ndim - 1))))


def _multiply_matrix(matrix: Array, vector: Array) -> Array:
    return sum(matrix * vector[:, None], np.zeros_like(vector))


def _view_diagonal(matrix: Array) -> Array:
    """Return a writable view of the diagonal of `matrix`."""
    diagonal: Array = np.einsum("iim->im", matrix)
    return diagonal
