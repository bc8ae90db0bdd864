"""Finds parameters that reproduce given predictions, for a distribution without sufficient statistics."""

from random import Random

import numpy as np

from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.initial_points import sample_box
from cogspec.analysis.fitting.optimization.optimizer import compute_scales, maximize_loglik
from cogspec.ir.types import Array

_RESTART_COUNT = 4
_RELATIVE_STEP = 1e-8  # of a finite difference
_RESIDUAL_SCALE = 1e-3  # as a fraction of an argument's mean magnitude
_RESIDUAL_TOLERANCE = 1e-4  # on the sum of squares of a group


def match_arguments(objective: Objective, targets: list[Array], initial_points: Array) -> Array:
    """Return a point for each group at which the predictions of `objective` are nearest to `targets`.

    The method is Gauss-Newton least squares, from `initial_points` and then from random ones.
    """
    groups, group_count = np.flatnonzero(objective.row_counts), len(objective.row_counts)
    target_matrix = np.array(targets)
    scales = _RESIDUAL_SCALE * (abs(target_matrix).mean(axis=1, keepdims=True) + _RESIDUAL_SCALE)
    best = initial_points.copy()

    def compute_residuals(points: Array) -> Array:
        return np.asarray((np.array(objective.compute_predictions(points)) - target_matrix) / scales)

    def sum_by_group(products: Array) -> Array:
        return np.bincount(objective.group_of_row, products.sum(axis=0), group_count)

    def evaluate_runs(run_points: Array, run_indices: Array) -> tuple[Array, Array, Array]:
        points, active = initial_points.copy(), groups[run_indices]
        points[active] = run_points
        residuals = compute_residuals(points)
        steps = _RELATIVE_STEP * compute_scales(points, objective.lower, objective.upper)
        steps = np.where(points + steps > objective.upper, -steps, steps)
        jacobian = [
            (compute_residuals(points + steps * unit) - residuals) / (steps @ unit)[objective.group_of_row]
            for unit in np.eye(points.shape[1])
        ]
        score = np.array([-sum_by_group(column * residuals) for column in jacobian])
        information = np.array([[sum_by_group(left * right) for left in jacobian] for right in jacobian])
        return -sum_by_group(residuals**2)[active] / 2, score.T[active], information.T[active]

    for starts in [initial_points, *sample_box(objective.lower, objective.upper, _RESTART_COUNT, Random(0))]:
        starts = np.broadcast_to(starts, best.shape)[groups]
        result = maximize_loglik(evaluate_runs, starts, objective.lower, objective.upper, is_approximate=True)
        best[groups] = result.points
        if not len(groups := groups[result.loglik < -_RESIDUAL_TOLERANCE]):
            break
    return best
