"""Fits of simulated data: maxima against SciPy's, and intervals against their definition and nominal coverage."""

import numpy as np
import pandas
import pytest
from pytest import approx
from scipy import optimize, special, stats

import cogspec

X = np.linspace(0, 1, 6)

# For each model: the probability as cogspec source, the same in numpy, and the bounds of a, b and c.
MODELS = {
    "noisy-or": (
        "1 - (1 - a) * (1 - b * d.x) * (1 - c * d.x^2)",
        lambda a, b, c: 1 - (1 - a) * (1 - b * X) * (1 - c * X**2),
        [(0, 1)] * 3,
    ),
    "psychometric": (
        "c / 2 + (1 - c) * logistic(b * (d.x - a))",
        lambda a, b, c: c / 2 + (1 - c) * special.expit(b * (X - a)),
        [(0, 1), (0, 30), (0, 1)],
    ),
    "forgetting": (
        "a + (b - a) * exp(-c * d.x)",
        lambda a, b, c: a + (b - a) * np.exp(-c * X),
        [(0, 1), (0, 1), (0, 10)],
    ),
    "bump": (
        "0.1 + 0.8 * c * exp(-((d.x - a) / b)^2)",
        lambda a, b, c: 0.1 + 0.8 * c * np.exp(-(((X - a) / b) ** 2)),
        [(0, 1), (0.1, 1), (0, 1)],
    ),
}


def simulate_spec(name, true_points, trial_count, rng):
    probability, predict, bounds = MODELS[name]
    successes = np.array([rng.binomial(trial_count, predict(*point)) for point in true_points])
    frame = pandas.DataFrame(
        {"who": np.arange(len(successes)).repeat(len(X)), "x": np.tile(X, len(successes)), "k": successes.ravel()}
    )
    text = "".join(f"param {key} = {low} in {low}..{high}\n" for key, (low, high) in zip("abc", bounds, strict=True))
    text += f'table d = "unused.csv"\nfit f = d.k ~ binomial({trial_count}, {probability}) by d.who'
    return cogspec.loads(text, tables={"d": frame}), successes


def maximize_with_scipy(predict, successes, trial_count, bounds, starts):
    constant = np.log(special.comb(trial_count, successes)).sum()

    def compute_loss(point):
        """Return the negative log likelihood at `point`, and its gradient by central differences."""
        points = point + 1e-7 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
        p = np.clip(predict(*points.T[..., None]), 1e-12, 1 - 1e-12)
        losses = -(np.log(p) @ successes + np.log1p(-p) @ (trial_count - successes)) - constant
        return losses[0], (losses[1:4] - losses[4:]) / 2e-7

    return -min(
        optimize.minimize(compute_loss, start, method="L-BFGS-B", jac=True, bounds=bounds).fun for start in starts
    )


@pytest.mark.parametrize("name", MODELS)
def test_maximum_loglik_matches_scipy(name):
    """Fifteen problems for each model, a third of whose true values are at a bound."""
    rng, (_, predict, bounds) = np.random.default_rng(0), MODELS[name]
    low, high = np.transpose(bounds)
    spec, successes = simulate_spec(
        name, low + np.clip(rng.uniform(-0.25, 1.25, (15, 3)), 0, 1) * (high - low), 30, rng
    )
    rows = spec.run("f").rows
    for row, counts in zip(rows, successes, strict=True):
        assert row["loglik"] == approx(stats.binom.logpmf(counts, 30, predict(**row["estimates"])).sum(), abs=1e-6)
        assert row["loglik"] >= maximize_with_scipy(predict, counts, 30, bounds, rng.uniform(low, high, (10, 3))) - 1e-6
    assert any(row["at_bound"] for row in rows)


def test_interval_endpoints_are_at_the_critical_drop():
    rng, (_, predict, bounds) = np.random.default_rng(1), MODELS["noisy-or"]
    spec, [successes] = simulate_spec("noisy-or", [(0.3, 0.5, 0.1)], 40, rng)
    [row] = spec.using(intervals=True).run("f").rows
    endpoints = [(index, endpoint) for index, name in enumerate("abc") for endpoint in row["intervals"][name]]
    for index, endpoint in endpoints:
        fixed_bounds = [(endpoint, endpoint) if other == index else interval for other, interval in enumerate(bounds)]
        drop = row["loglik"] - maximize_with_scipy(predict, successes, 40, fixed_bounds, rng.random((5, 3)))
        assert drop < 1.921 if endpoint in (0, 1) else drop == approx(stats.chi2.ppf(0.95, 1) / 2, abs=1e-3)
    assert {endpoint in (0, 1) for _, endpoint in endpoints} == {True, False}


def test_intervals_have_nominal_coverage():
    rng = np.random.default_rng(2)
    true_points = rng.uniform([0.1, 0.7, 2], [0.3, 0.9, 4], (300, 3))
    rows = simulate_spec("forgetting", true_points, 400, rng)[0].using(intervals=True).run("f").rows
    endpoints = np.array([list(row["intervals"].values()) for row in rows])
    coverage = ((endpoints[..., 0] <= true_points) & (true_points <= endpoints[..., 1])).mean(axis=0)
    assert coverage == approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / 300))
