"""Simulated two-rate learners with weak effects, and their maximum likelihood by grid and local search.

`python -m reference.learners COUNT SEED`, run from tests/, compares cogspec's fits with that reference.
"""

import math
import sys

import numpy as np
import pandas
from scipy import ndimage, optimize, special

import cogspec

MAX_BETA = 10
SPEC = f"""table d = "unused.csv"
param gain_rate = 0.3
param loss_rate = 0.3
param beta = 1 in 0..{MAX_BETA}
let choice[t in 1..size(d)] = rows(d)[t].choice
let reward[t in 1..size(d)] = rows(d)[t].reward
let Q[t in 0..size(d), a in 0..1] = if t = 0 then 0 else Q[t - 1, a] +
  (choice[t] = a) * (if reward[t] > 0 then gain_rate else loss_rate) * (reward[t] - Q[t - 1, a])
fit f = d.choice ~ softmax(a: beta * Q[position(d) - 1, a] for a in 0..1) by d.subject
"""
RATE_GRID = np.concatenate([[0], np.geomspace(1e-4, 0.1, 24, endpoint=False), np.linspace(0.1, 1, 25)])


def simulate_learners(count, seed, trial_count=100):
    """Return choices and rewards, one row per learner, on a bandit that reverses every 25 trials."""
    rng, subjects = np.random.default_rng(seed), np.arange(count)
    gain_rate, loss_rate, beta = rng.uniform(0, [1, 1, 1.2], (count, 3)).T
    values = np.zeros((2, count))
    choices, rewards = np.zeros((2, count, trial_count), int)
    for trial in range(trial_count):
        choice = (rng.random(count) < special.expit(beta * (values[1] - values[0]))).astype(int)
        reward = np.where(rng.random(count) < np.where(choice == trial // 25 % 2, 0.7, 0.3), 1, -1)
        rate = np.where(reward > 0, gain_rate, loss_rate)
        values[choice, subjects] += rate * (reward - values[choice, subjects])
        choices[:, trial], rewards[:, trial] = choice, reward
    return choices, rewards


def fit_learners(choices, rewards, seed=0):
    """Return cogspec's result for the learners in `choices` and `rewards`."""
    subjects = np.arange(len(choices)).repeat(choices.shape[1])
    frame = pandas.DataFrame({"subject": subjects, "choice": choices.ravel(), "reward": rewards.ravel()})
    return cogspec.loads(SPEC, tables={"d": frame}).using(seed=seed).run("f")


def compute_margins(gain_rate, loss_rate, choices, rewards):
    """Return, for each trial, the value of the chosen arm minus that of the other arm."""
    values, margins = [0 * gain_rate, 0 * gain_rate], []
    for choice, reward in zip(choices, rewards, strict=True):
        margins.append(values[choice] - values[1 - choice])
        values[choice] = values[choice] + (gain_rate if reward > 0 else loss_rate) * (reward - values[choice])
    return np.array(margins)


def compute_reference_loglik(choices, rewards):
    """Maximize over a grid of rates, then run L-BFGS-B from the grid's six highest local maxima."""
    choices, rewards = choices.tolist(), rewards.tolist()
    rates = np.meshgrid(RATE_GRID, RATE_GRID)
    margins = compute_margins(*rates, choices, rewards).astype(np.float32)
    beta = np.zeros_like(margins[0])
    for _ in range(5):  # Newton's method: given the rates, the log likelihood is concave in beta
        residuals = 0.5 - 0.5 * np.tanh(beta * margins / 2)
        information = (margins**2 * residuals * (1 - residuals)).sum(0)
        beta = np.clip(beta + (margins * residuals).sum(0) / (information + 1e-30), 0, MAX_BETA)
    profile = -np.log1p(np.exp(-beta * margins)).sum(0, dtype=float)
    maxima = np.flatnonzero((profile == ndimage.maximum_filter(profile, 3)) & (beta > 0))

    def compute_loss(point):
        """Return the negative log likelihood and its gradient, by complex steps in the rates."""
        gain, loss, beta = point.tolist()
        first = compute_margins(gain + 1e-30j, loss, choices, rewards)
        second = compute_margins(complex(gain), loss + 1e-30j, choices, rewards)
        jacobian = np.array([beta * first.imag * 1e30, beta * second.imag * 1e30, first.real])
        return np.logaddexp(0, -beta * first.real).sum(), -jacobian @ special.expit(-beta * first.real)

    logliks = [len(choices) * math.log(0.5)]
    for index in maxima[np.argsort(-profile.flat[maxima])[:6]]:
        start = [rates[0].flat[index], rates[1].flat[index], beta.flat[index]]
        bounds = [(0, 1), (0, 1), (0, MAX_BETA)]
        result = optimize.minimize(compute_loss, start, jac=True, bounds=bounds, options={"ftol": 1e-12})
        logliks.append(-result.fun)
    return max(logliks)


if __name__ == "__main__":
    data = simulate_learners(*map(int, sys.argv[1:]))
    shortfalls = np.array(list(map(compute_reference_loglik, *data, strict=True))) - fit_learners(*data).values
    print(f"{(shortfalls > 0.01).sum()} of {len(shortfalls)} are more than 0.01 below the reference.")
    print(f"Reference minus fit: from {shortfalls.min():.2g} to {shortfalls.max():.2g}.")
