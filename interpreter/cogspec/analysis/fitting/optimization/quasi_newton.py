"""Projected L-BFGS, which brings runs with many parameters near a maximum from the score alone.

The direction is from the two-loop recursion (Nocedal & Wright, Numerical Optimization, 2006, algorithm 7.4) on the
coordinates that no bound blocks. Its initial matrix is the diagonal update of Gilbert & Lemaréchal (1989, Mathematical
Programming 45), which learns the scale of each parameter. Each iteration tries one step for each run.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from cogspec.analysis.fitting.optimization.optimizer import OptimizationResult, compute_scales
from cogspec.ir.types import Array

type ScoreFunction = Callable[[Array, Array], tuple[Array, Array]]

_MAX_ITERATIONS = 600
_HISTORY_LENGTH = 12
_STOP_TOLERANCE, _LOGLIK_RTOL = 1e-10, 1e-14  # on the predicted improvement of a step
_MAX_STEP = 0.3  # of a coordinate, relative to `compute_scales`
_BOUND_MARGIN = 1e-9  # since models are often undefined on a bound
_ARMIJO_FRACTION = 1e-4


def approach_maxima(objective: ScoreFunction, starts: Array, lower: Array, upper: Array) -> OptimizationResult:
    """Ascend from each row of `starts` within `lower` and `upper`. A run that has stopped counts as converged.

    `objective(points, run_indices)` returns the log likelihoods (m,) and the scores (m, k) of `points` (m, k).
    """
    margins = _BOUND_MARGIN * np.minimum(upper - lower, 1)
    inner_lower, inner_upper = lower + margins, upper - margins
    points = np.clip(starts, inner_lower, inner_upper)
    with np.errstate(all="ignore"):
        loglik, score = objective(points, np.arange(len(points)))
        is_active = np.isfinite(loglik) & np.isfinite(score).all(axis=1)
        scales, lengths = compute_scales(points, lower, upper), np.ones((len(points), 1))
        diagonal = scales**2 / (1 + abs(score * scales).max(axis=1, keepdims=True))
        history: deque[tuple[Array, Array]] = deque(maxlen=_HISTORY_LENGTH)  # both are 0 for a run that has no pair
        for _ in range(_MAX_ITERATIONS):
            is_free = ((points > inner_lower) | (score > 0)) & ((points < inner_upper) | (score < 0))
            direction = _compute_direction(score, diagonal, history, is_free)
            is_active &= lengths[:, 0] * np.vecdot(direction, score) > _STOP_TOLERANCE + _LOGLIK_RTOL * abs(loglik)
            if not len(runs := np.flatnonzero(is_active)):
                break
            limits = _MAX_STEP * lengths * compute_scales(points, lower, upper)
            trial = np.clip(points + np.clip(lengths * direction, -limits, limits), inner_lower, inner_upper)
            trial_loglik, trial_score = np.full_like(loglik, np.nan), score.copy()
            trial_loglik[runs], trial_score[runs] = objective(trial[runs], runs)
            step, score_decrease = trial - points, score - trial_score
            is_valid = np.isfinite(trial_loglik) & np.isfinite(trial_score).all(axis=1)
            accepted = is_valid & (trial_loglik - loglik > _ARMIJO_FRACTION * abs(np.vecdot(step, score)))
            has_pair = (accepted & (np.vecdot(step, score_decrease) > 0))[:, None]
            history.append((np.where(has_pair, step, 0), np.where(has_pair, score_decrease, 0)))
            updated = _update_diagonal(diagonal, step, score_decrease * is_free)
            diagonal = np.where(has_pair & (updated > 0) & (updated < np.inf), updated, diagonal)
            diagonal[accepted & ~has_pair[:, 0]] *= 4  # the log likelihood is convex along this step
            lengths[accepted] *= 4
            lengths[~accepted] /= 4
            lengths = lengths.clip(max=1)
            points[accepted], loglik[accepted] = trial[accepted], trial_loglik[accepted]
            score[accepted] = trial_score[accepted]
    points = np.where(points <= inner_lower, lower, np.where(points >= inner_upper, upper, points))
    return OptimizationResult(points, np.where(np.isfinite(loglik), loglik, -np.inf), ~is_active)


def _compute_direction(score: Array, diagonal: Array, history: Sequence[tuple[Array, Array]], is_free: Array) -> Array:
    """Multiply `score` by the inverse curvature that `diagonal` and `history` give where `is_free` holds."""
    direction, terms, has_blocked_coordinate = score * is_free, [], not is_free.all()
    for step, score_decrease in reversed(history):
        if has_blocked_coordinate:
            step, score_decrease = step * is_free, score_decrease * is_free
        curvature = np.vecdot(step, score_decrease)[:, None]
        reciprocal = np.where(curvature > 0, 1 / curvature, 0)
        weight = reciprocal * np.vecdot(step, direction)[:, None]
        direction = direction - weight * score_decrease
        terms.append((step, score_decrease, reciprocal, weight))
    direction = direction * diagonal
    for step, score_decrease, reciprocal, weight in reversed(terms):
        direction = direction + step * (weight - reciprocal * np.vecdot(score_decrease, direction)[:, None])
    return np.asarray(direction)


def _update_diagonal(diagonal: Array, step: Array, score_decrease: Array) -> Array:
    """Return the reciprocal of the diagonal of the BFGS update of 1 / `diagonal`, after Oren-Spedicato scaling."""
    curvature = np.vecdot(step, score_decrease)[:, None]
    hessian = np.vecdot(diagonal * score_decrease, score_decrease)[:, None] / curvature / diagonal
    removed = (hessian * step) ** 2 / np.vecdot(hessian * step, step)[:, None]
    return np.asarray(1 / (hessian + score_decrease**2 / curvature - removed))
