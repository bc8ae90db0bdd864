"""The optimiser for memo and JAX: Fisher scoring with Levenberg-Marquardt damping, projected on the unit cube.

All subjects and starting points form one batch.
"""

import math
from collections.abc import Callable

import numpy as np

BOUND_MARGIN = 1e-7
MAX_ITERATIONS = 100

# Maps points and their subjects' indices to success probabilities and the Jacobians of those.
type Linearization = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def compute_log_likelihood(probabilities: np.ndarray, successes: np.ndarray, trial_count: int) -> np.ndarray:
    """Return the binomial log likelihood of each row of `successes`, without the binomial coefficients."""
    p = np.clip(probabilities, 1e-15, 1 - 1e-15)
    return (successes * np.log(p) + (trial_count - successes) * np.log1p(-p)).sum(-1)


def maximize_log_likelihood(
    linearize: Linearization, starts: np.ndarray, counts: np.ndarray, trial_count: int
) -> float:
    """Return the sum over subjects of the maximum log likelihood of `counts` successes in `trial_count` trials.

    `starts` has shape (subjects, starting points, parameters), and `counts` has shape (subjects, observations).
    """
    subject_count, start_count, parameter_count = starts.shape
    subjects = np.arange(subject_count).repeat(start_count)
    points, successes = starts.reshape(-1, parameter_count).copy(), counts[subjects].astype(float)
    probabilities, jacobians = linearize(points, subjects)
    log_likelihoods = compute_log_likelihood(probabilities, successes, trial_count)
    damping, active = np.ones(len(points)), np.arange(len(points))
    for _ in range(MAX_ITERATIONS):
        x, p, jacobian = points[active], probabilities[active], jacobians[active]
        variance = np.maximum(p * (1 - p), 1e-15)
        score = np.einsum("nc,nci->ni", (successes[active] - trial_count * p) / variance, jacobian)
        is_free = ~((x <= BOUND_MARGIN) & (score < 0) | (x >= 1 - BOUND_MARGIN) & (score > 0))
        jacobian = jacobian * is_free[:, None]
        information = jacobian.mT @ (jacobian * (trial_count / variance)[..., None])
        information += damping[active, None, None] * np.eye(parameter_count)
        step = np.linalg.solve(information, (score * is_free)[..., None])[..., 0]
        predicted_gain = (step * score).sum(1)
        is_active = predicted_gain > 1e-6
        active, candidates = active[is_active], np.clip(x + step, BOUND_MARGIN, 1 - BOUND_MARGIN)[is_active]
        if not len(active):
            break
        p, jacobian = linearize(candidates, subjects[active])
        candidate_values = compute_log_likelihood(p, successes[active], trial_count)
        gain_ratio = (candidate_values - log_likelihoods[active]) / predicted_gain[is_active]
        damping[active] *= np.select([gain_ratio > 0.25, gain_ratio > 0], [0.3, 3], 10)
        is_accepted = gain_ratio > 0
        accepted = active[is_accepted]
        points[accepted], log_likelihoods[accepted] = candidates[is_accepted], candidate_values[is_accepted]
        probabilities[accepted], jacobians[accepted] = p[is_accepted], jacobian[is_accepted]
    log_coefficients = np.log([math.comb(trial_count, k) for k in range(trial_count + 1)])
    return log_likelihoods.reshape(subject_count, start_count).max(1).sum() + log_coefficients[counts].sum()
