"""Simulation-based calibration of posteriors (Talts et al. 2018), on data that are simulated without cogspec.

If the sampler is right, the rank of a true value among independent posterior draws is uniform. The log likelihood is
ranked too, because the parameters alone would pass a sampler that ignored the data (Modrák et al. 2023).

`python tests/reference/calibration.py COUNT [SCENARIO ...]` prints the p-value of uniformity for each quantity.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas
from scipy.special import expit, ndtr
from scipy.stats import binom, chisquare

import cogspec
from cogspec.errors import ConvergenceError

DRAW_COUNT = 99  # after thinning, so a rank is one of 100
LEARNER_SHAPE, SPARSE_SHAPE = (6, 20), (12, 5)  # participants and trials


class Scenario(NamedTuple):
    text: str
    simulate: Callable  # from a generator to the true values by name, and the table's columns
    compute_loglik: Callable  # from values by name, with any leading dimension of draws, and the columns


def draw_population(rng, name, high, count):
    """Return the true values of a partially pooled parameter in 0..`high`, under the default priors."""
    mu, sigma = rng.normal(), abs(rng.normal())
    return {f"{name}.mu": mu, f"{name}.sigma": sigma, name: high * ndtr(mu + sigma * rng.normal(size=count))}


def predict_effect(values, causes):
    return 1 - (1 - np.expand_dims(values["b"], -1)) * (1 - np.expand_dims(values["w"], -1)) ** causes


def simulate_pooled(rng):
    values, causes = {"w": rng.uniform(), "b": rng.beta(2, 5)}, np.arange(3)
    return values, {"causes": causes, "hits": rng.binomial(15, predict_effect(values, causes))}


def compute_pooled_loglik(values, columns):
    return binom.logpmf(columns["hits"], 15, predict_effect(values, columns["causes"])).sum(axis=-1)


def run_learner(values, draw_trial):
    """Return the log likelihood of a delta-rule learner. `draw_trial(trial, p)` gives the choices and the rewards."""
    first, second, loglik = 0.5, 0.5, 0
    for trial in range(LEARNER_SHAPE[1]):
        probability = expit(values["beta"] * (second - first))
        choices, rewards = draw_trial(trial, probability)
        loglik = loglik + np.log(np.where(choices, probability, 1 - probability))
        first = first + (1 - choices) * values["rate"] * (rewards - first)
        second = second + choices * values["rate"] * (rewards - second)
    return loglik.sum(axis=-1)


def simulate_learner(rng):
    count = LEARNER_SHAPE[0]
    values = draw_population(rng, "rate", 1, count) | draw_population(rng, "beta", 10, count)
    choices, rewards = np.zeros((2, *LEARNER_SHAPE), int)

    def draw_trial(trial, probability):
        choices[:, trial] = rng.binomial(1, probability)
        rewards[:, trial] = rng.binomial(1, 0.25 + 0.5 * choices[:, trial])
        return choices[:, trial], rewards[:, trial]

    run_learner(values, draw_trial)
    subjects = np.arange(count).repeat(LEARNER_SHAPE[1])
    return values, {"subject": subjects, "choice": choices.ravel(), "reward": rewards.ravel()}


def compute_learner_loglik(values, columns):
    choices, rewards = (columns[name].reshape(LEARNER_SHAPE) for name in ("choice", "reward"))
    return run_learner(values, lambda trial, _: (choices[:, trial], rewards[:, trial]))


def simulate_sparse(rng):
    values, subjects = draw_population(rng, "p", 1, SPARSE_SHAPE[0]), np.arange(SPARSE_SHAPE[0]).repeat(SPARSE_SHAPE[1])
    return values, {"subject": subjects, "y": rng.binomial(1, values["p"][subjects])}


def compute_sparse_loglik(values, columns):
    return binom.logpmf(columns["y"], 1, values["p"][..., columns["subject"]]).sum(axis=-1)


SCENARIOS = {
    "pooled": Scenario(
        """
        param w = 0.5
        param b = 0.3 ~ beta(2, 5)
        factor causes in 0..2
        var C[i in 1..2] ~ bernoulli(0.5)
        var E ~ noisy_or(b)
        C -> E : w
        posterior model = d.hits ~ binomial(15, P(E | count(C[i] for i in 1..2) = causes))
        """,
        simulate_pooled,
        compute_pooled_loglik,
    ),
    "learner": Scenario(
        """
        param rate = 0.3
        param beta = 3 in 0..10
        let Q[t in 0..size(d), arm in 0..1] = if t = 0 then 0.5 else
          Q[t - 1, arm] + (rows(d)[t].choice = arm) * rate * (rows(d)[t].reward - Q[t - 1, arm])
        posterior model = d.choice ~ softmax(arm: beta * Q[position(d) - 1, arm] for arm in 0..1) by d.subject
        """,
        simulate_learner,
        compute_learner_loglik,
    ),
    "five_trials": Scenario(
        "param p = 0.5\nposterior model = d.y ~ bernoulli(p) by d.subject", simulate_sparse, compute_sparse_loglik
    ),
}


def compute_ranks(scenario, data_set_count, seed=0):
    """Return the ranks of each quantity, of which a pooled parameter's is the first participant's, and the errors."""
    text, simulate, compute_loglik = SCENARIOS[scenario]
    ranks, errors = defaultdict(list), []
    for index in range(data_set_count):
        values, columns = simulate(np.random.default_rng([seed, index]))
        spec = cogspec.loads(f'table d = "unused.csv"\n{text}', tables={"d": pandas.DataFrame(columns)})
        try:
            chains = spec.using(seed=index).draws("model")
        except ConvergenceError as error:
            errors.append(f"data set {index}: {error.message}")
            continue
        draws = {}
        for name, value in values.items():
            merged = chains[name].reshape(-1, *np.shape(value))
            draws[name] = merged[np.arange(DRAW_COUNT) * len(merged) // DRAW_COUNT]
            ranks[name].append(int((draws[name] < value).reshape(DRAW_COUNT, -1)[:, 0].sum()))
        ranks["loglik"].append(int((compute_loglik(draws, columns) < compute_loglik(values, columns)).sum()))
    return ranks, errors


def compute_uniformity_p_value(ranks, bin_count=10):
    """Return the p-value of Pearson's chi-square test that `ranks` are uniform."""
    return chisquare(np.bincount(np.array(ranks) * bin_count // (DRAW_COUNT + 1), minlength=bin_count)).pvalue


if __name__ == "__main__":
    for scenario in sys.argv[2:] or SCENARIOS:
        ranks, errors = compute_ranks(scenario, int(sys.argv[1]))
        p_values = ", ".join(f"{name} {compute_uniformity_p_value(x):.3f}" for name, x in ranks.items())
        print(f"{scenario}: {p_values}; {len(errors)} refused", *errors, sep="\n  ", flush=True)
