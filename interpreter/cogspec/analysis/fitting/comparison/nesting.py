"""Checks numerically that one fit is nested in another.

A fit is nested in a larger one if the larger can reproduce each of its predictions. The check maximises the
larger fit's expected log likelihood under the smaller fit, which minimises their Kullback-Leibler divergence,
and requires a divergence of 0. It does so at the smaller fit's estimates and at random parameter values.
"""

import numpy as np
from numpy.random import default_rng

from cogspec.analysis.fitting.comparison.argument_matching import match_arguments
from cogspec.analysis.fitting.fit_result import FittedModel
from cogspec.analysis.fitting.objective import SufficientStatistics
from cogspec.analysis.fitting.optimization.batches import BatchOptimizer
from cogspec.analysis.fitting.optimization.shared_parameters import find_global_maxima, find_local_maxima
from cogspec.compiler.distributions.discrete import Categorical
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.types import Array

_PROBE_COUNT = 6
_MAX_PROBE_ATTEMPTS = 30
_DEVIANCE_TOLERANCE = 1e-4  # in each group


def embed_null_estimates(smaller: FittedModel, larger: FittedModel) -> Array | None:
    """Return the parameters of `larger`, by group, that reproduce the estimates of `smaller`.

    Return None if `smaller` is not nested in `larger`.
    """
    null, alternative = smaller.likelihood, larger.likelihood
    if null.distribution != alternative.distribution or len(null.states) != len(alternative.states):
        return None
    if isinstance(null.distribution, Categorical) and any(
        null.states.find_index(state) is None for state in alternative.states
    ):
        return None
    objective, rng = smaller.objective, default_rng(0)
    estimates = np.where(np.isnan(smaller.estimates), objective.initial_point, smaller.estimates)
    embedded = _project_predictions(smaller, larger, estimates, predict_null(smaller, larger, estimates))
    if embedded is None or not objective.parameter_names:
        return embedded
    probe_count = 0
    for attempt in range(_MAX_PROBE_ATTEMPTS):
        # Where the model is undefined or saturates in most of its box, later probes move to the estimates.
        targets = rng.uniform(objective.lower, objective.upper, estimates.shape)
        targets = np.where(smaller.optimizer.is_shared, targets[0], targets)
        points = estimates + 0.8**attempt * (targets - estimates)
        predictions = predict_null(smaller, larger, points)
        if not all(np.isfinite(argument).all() for argument in predictions):
            continue
        if _project_predictions(smaller, larger, points, predictions) is None:
            return None
        if (probe_count := probe_count + 1) == _PROBE_COUNT:
            break
    return embedded


def predict_null(smaller: FittedModel, larger: FittedModel, points: Array) -> list[Array]:
    """Return the predictions of `smaller` at `points`, with any states in the order that `larger` uses."""
    predictions = smaller.objective.compute_predictions(points)
    if not isinstance(smaller.likelihood.distribution, Categorical):
        return predictions
    indices = np.array([smaller.likelihood.states.find_index(state) for state in larger.likelihood.states])
    return [predictions[0][:, indices]]


def _project_predictions(
    smaller: FittedModel, larger: FittedModel, null_points: Array, predictions: list[Array]
) -> Array | None:
    """Return parameters of `larger` that give `predictions`, which `smaller` makes at `null_points`."""
    objective, problems = larger.objective, larger.problems
    trial_counts = objective.likelihood.trial_counts[objective.rows]
    points = _match_parameters_by_name(smaller, larger, null_points)
    points = _copy_shared_parameters(larger, points, int(problems.groups[0]))
    is_joint = bool(larger.optimizer.is_shared.any())  # if so, the groups can only be fitted together

    def find_mismatched_groups() -> Array:
        deviances = objective.distribution.compute_deviances(
            predictions, objective.compute_predictions(points), trial_counts
        )
        totals = np.bincount(objective.group_of_row, deviances)[problems.groups]
        is_mismatched = ~(totals <= _DEVIANCE_TOLERANCE)
        return np.flatnonzero(is_mismatched | (is_joint and is_mismatched.any()))

    if not len(mismatched := find_mismatched_groups()):
        return points
    if not objective.distribution.has_sufficient_statistics:
        points = match_arguments(objective, predictions, points)
        points = _copy_shared_parameters(larger, points, int(problems.groups[0]))
        return None if len(find_mismatched_groups()) else points
    statistics = objective.distribution.compute_expected_statistics(
        objective.pool_of_row, objective.pool_count, predictions, trial_counts
    )
    optimizer = BatchOptimizer(objective, [objective.likelihood.responses[objective.rows]], larger.map_batches)
    optimizer.sample = SufficientStatistics(
        [array[None] for array in statistics], np.zeros((1, len(objective.row_counts)))
    )
    groups = problems.groups[mismatched]
    points[groups] = find_local_maxima(optimizer, problems.select_rows(mismatched), points[groups]).points
    # One group is enough to refute nesting, so a global search is tried on one before the rest.
    for group_limit in (None,) if is_joint else (1, None):
        if not len(mismatched := find_mismatched_groups()[:group_limit]):
            return points
        points[problems.groups[mismatched]] = find_global_maxima(optimizer, problems.select_rows(mismatched), 0).best
        if np.isin(mismatched, find_mismatched_groups()).any():
            return None
    return points


def _match_parameters_by_name(smaller: FittedModel, larger: FittedModel, null_points: Array) -> Array:
    """Return initial parameters for `larger`: the values in `null_points`, and those that lesions fix."""
    null, alternative = smaller.objective, larger.objective
    points = np.tile(alternative.initial_point, (len(alternative.row_counts), 1))
    for index, name in enumerate(alternative.parameter_names):
        if name in null.parameter_names:
            points[alternative.group_of_row, index] = null_points[null.group_of_row, null.parameter_names.index(name)]
        elif name in smaller.likelihood.fixed_parameters:
            low, high, _ = infer_range(smaller.likelihood.fixed_parameters[name])
            points[:, index] = np.clip(points[:, index], low, high)
    return np.asarray(np.clip(points, alternative.lower, alternative.upper))


def _copy_shared_parameters(fit: FittedModel, points: Array, group: int) -> Array:
    """Return `points`, which has a row for each group, with the shared parameters of `group` in all of them."""
    result, is_shared = points.copy(), fit.optimizer.is_shared
    result[:, is_shared] = points[group][is_shared]
    return result
