"""The bias of the likelihood-ratio statistic in normal linear models, for the Bartlett correction.

In a group of n rows with k mean parameters and a free scale, twice the excess of the maximum log likelihood over
that at the true parameters has the mean n * (log(n / 2) - digamma((n - k) / 2)). With a known scale, its mean is k.
Linearity is measured from the predictions, so it does not depend on how the model is parameterized.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from cogspec.analysis.fitting.fit_result import FittedModel
from cogspec.ir.types import Array

_TANGENT_STEP, _CURVATURE_STEP = 1e-3, 2.0  # standard errors
_SCALE_TOLERANCE = 1e-3
_MIN_RESIDUAL_DF = 4


def compute_normal_bias(fit: FittedModel, points: Array, principal_axes: Sequence[Array]) -> tuple[float, float]:
    """Return the bias of 2 * loglik for the linear approximation of `fit` at `points`, and an estimate of its error.

    Each of `principal_axes` is a step of one standard error for each fitted group. The error is infinite unless, in
    each group, the standard deviations are known up to one factor that does not affect the means.
    """
    if not principal_axes:
        return 0.0, 0.0
    objective, groups = fit.objective, fit.problems.groups
    group_indices, row_counts = np.searchsorted(groups, objective.group_of_row), objective.row_counts[groups]
    means, sds = objective.compute_predictions(points)

    def compute_changes(steps: Array) -> Array:
        """Return the change in each row's standardized mean, and in its log standard deviation."""
        moved = points.copy()
        moved[groups] += steps
        new_means, new_sds = objective.compute_predictions(moved)
        return np.array([(new_means - means) / sds, np.log(new_sds / sds)])

    def sum_by_group(values: Array) -> Array:
        return np.bincount(group_indices, values)

    with np.errstate(all="ignore"):
        steps = [_TANGENT_STEP * axis for axis in principal_axes]
        tangents = np.array([compute_changes(step) - compute_changes(-step) for step in steps]) / (2 * _TANGENT_STEP)
        mean_tangents, scale_tangents = tangents[:, 0], tangents[:, 1]
        # The information is the identity along the axes, so these count the parameters that the scales use.
        scale_counts = 2 * sum_by_group((scale_tangents**2).sum(axis=0))
        common_scale_counts = 2 * sum(sum_by_group(tangent) ** 2 for tangent in scale_tangents) / row_counts
        has_scale = scale_counts > 0.5
        residual_dfs = row_counts - len(principal_axes) + has_scale
        is_separable = abs(scale_counts - has_scale) + abs(common_scale_counts - has_scale) < _SCALE_TOLERANCE
        if not (is_separable & (~has_scale | (residual_dfs >= _MIN_RESIDUAL_DF))).all():
            return 0.0, np.inf

        # Intrinsic curvature c puts a step of length h at c * h^2 / 2 from the tangent plane, and adds about c^2 / 4.
        error = 0.0
        diagonals = [(first + second) / np.sqrt(2) for first, second in combinations(principal_axes, 2)]
        for direction in (sign * axis for axis in (*principal_axes, *diagonals) for sign in (1, -1)):
            lengths = limit_step_lengths(fit, points, direction, _CURVATURE_STEP)
            changes = compute_changes(direction * lengths[:, None])[0]
            in_plane = sum(sum_by_group(tangent * changes) ** 2 for tangent in mean_tangents)
            error += float((abs(sum_by_group(changes**2) - in_plane) / np.maximum(lengths, 0.5) ** 4).sum()) / 2

    counts, shifted = row_counts[has_scale], (residual_dfs[has_scale] - 1) / 2
    digammas = np.log(shifted) + 1 / (24 * shifted**2) - 7 / (960 * shifted**4)  # an asymptotic series
    biases = counts * (np.log(counts / 2) - digammas) - len(principal_axes)
    return float(biases.sum()), error


def limit_step_lengths(fit: FittedModel, points: Array, direction: Array, max_length: float) -> Array:
    """Return each fitted group's longest feasible multiple of `direction` from `points`, up to `max_length`."""
    with np.errstate(all="ignore"):
        bounds = np.where(direction > 0, fit.objective.upper, fit.objective.lower)
        limits = (bounds - points[fit.problems.groups]) / direction
    return np.asarray(np.where(direction == 0, np.inf, limits).min(axis=1).clip(0, max_length))
