"""Global maxima, threshold parameters and profile intervals on simulated data, against brute force."""

import itertools

import numpy as np
import pandas
import pytest
from pytest import approx
from reference.learners import compute_reference_loglik, fit_learners, simulate_learners
from scipy import optimize, special, stats

import cogspec

STEP_SPEC = """table d = "unused.csv"
param t = 0.5 in 0..{upper}
param a = 0.5
param b = 0.5
fit f = d.y ~ bernoulli(if {condition} then a else b) by d.subject
"""
THRESHOLD_CRITICAL_DROP = 7.35 / 2  # Hansen (2000), table 1


def test_weak_learners_reach_the_global_maximum_independently():
    choices, rewards = simulate_learners(24, seed=0, trial_count=25)
    result = fit_learners(choices, rewards)
    assert (result.values >= np.array(list(map(compute_reference_loglik, choices, rewards, strict=True))) - 0.01).all()
    for row, expected in zip(fit_learners(choices[:-4:-1], rewards[:-4:-1]).rows, result.rows[::-1], strict=False):
        assert row["estimates"] == approx(expected["estimates"], abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_a_narrow_maximum_on_a_bound(seed):
    # Each learner has a broad interior maximum, and a higher one with small rates and beta at its upper bound.
    choices, rewards = (array[[88, 142]] for array in simulate_learners(400, seed=2028))
    expected = list(map(compute_reference_loglik, choices, rewards, strict=True))
    assert fit_learners(choices, rewards, seed).values == approx(expected, abs=0.01)


def simulate_steps(subject_count, row_count, effect, seed):
    rng = np.random.default_rng(seed)
    x = rng.random((subject_count, row_count))
    return x, (rng.random(x.shape) < np.where(x > 0.4, 0.5 + effect, 0.5 - effect)).astype(int)


def fit_table(text, x, y, **options):
    subjects = np.arange(len(x)).repeat(x.shape[1])
    frame = pandas.DataFrame({"subject": subjects, "x": x.ravel(), "y": y.ravel()})
    return cogspec.loads(text, tables={"d": frame}).using(**options).run("f").rows


def compute_pooled_loglik(y):
    successes = y.sum()
    return sum(special.xlogy(count, count / max(len(y), 1)) for count in (successes, len(y) - successes))


def compute_step_profile(x, y):
    """Return the edges of the threshold's segments, and the maximum log likelihood in each."""
    edges = np.concatenate([[0], np.unique(x), [1]])
    return edges, np.array([compute_pooled_loglik(y[x > t]) + compute_pooled_loglik(y[x <= t]) for t in edges[:-1]])


@pytest.mark.parametrize(
    ("condition", "upper"), [("d.x > t", 1), ("d.x >= t", 1e6), ("log(d.x) > log(t)", 1), ("d.x > t^3", 1)]
)
@pytest.mark.parametrize("effect", [0.03, 0.3])
def test_threshold_reaches_the_best_split(condition, upper, effect):
    x, y = simulate_steps(3, 150, effect, seed=1)
    rows = fit_table(STEP_SPEC.format(condition=condition, upper=upper), x, y)
    for row, *data in zip(rows, x, y, strict=True):
        assert row["loglik"] == approx(compute_step_profile(*data)[1].max(), abs=1e-6)
        assert row["unidentified"] == []


def test_two_thresholds_reach_the_best_pair_of_splits():
    rng = np.random.default_rng(2)
    x = rng.random((3, 60))
    y = (rng.random(x.shape) < np.where((x > 0.3) & (x < 0.6), 0.85, 0.2)).astype(int)
    text = STEP_SPEC.format(condition="d.x > t and d.x < u", upper=1)
    for row, xs, ys in zip(fit_table("param u = 0.9\n" + text, x, y), x, y, strict=True):
        masks = ((xs >= low) & (xs <= high) for low, high in itertools.product(xs, xs))
        expected = max(compute_pooled_loglik(ys[mask]) + compute_pooled_loglik(ys[~mask]) for mask in masks)
        assert (row["loglik"], row["unidentified"]) == (approx(expected, abs=1e-6), [])


def test_threshold_and_its_scale_are_unidentified_together():
    text = STEP_SPEC.format(condition="k * d.x > t", upper=1)
    [row] = fit_table("param k = 1 in 0.5..2\n" + text, *simulate_steps(1, 60, 0.3, seed=3))
    assert row["unidentified"] == ["k", "t"]


@pytest.mark.parametrize("upper", [1, 1e6])
def test_threshold_interval_spans_the_splits_within_the_critical_drop(upper):
    x, y = simulate_steps(1, 80, 0.3, seed=4)
    text = STEP_SPEC.format(condition="d.x > t", upper=upper)
    for row, *data in zip(fit_table(text, x, y, intervals=True), x, y, strict=True):
        edges, profile = compute_step_profile(*data)
        inside = np.flatnonzero(profile > profile.max() - THRESHOLD_CRITICAL_DROP)
        assert row["intervals"]["t"] == approx([edges[inside[0]], edges[inside[-1] + 1]], abs=1e-5)


@pytest.mark.parametrize("upper", [0.1, 1e3, 1e6, 1e12])
def test_intervals_do_not_depend_on_the_width_of_the_bounds(upper):
    delays, counts = np.array([0, 30, 365, 1825]), np.array([88, 80, 51, 19])

    def compute_loglik(k, ceiling):
        return stats.binom.logpmf(counts, 100, ceiling / (1 + k * delays)).sum()

    def maximize_scalar(function, bounds):
        options = {"xatol": 1e-10}
        return -optimize.minimize_scalar(lambda value: -function(value), bounds=bounds, options=options).fun

    text = f'table d = "unused.csv"\nparam k = 0.05 in 0..{upper}\nparam c = 0.5\n'
    text += "fit f = d.y ~ binomial(100, c / (1 + k * d.x))"
    [row] = fit_table(text, delays[None], counts[None], intervals=True)
    profiles = [maximize_scalar(lambda c, k=k: compute_loglik(k, c), (0, 1)) for k in row["intervals"]["k"]]
    profiles += [maximize_scalar(lambda k, c=c: compute_loglik(k, c), (0, 0.1)) for c in row["intervals"]["c"]]
    assert row["loglik"] - np.array(profiles) == approx(stats.chi2.ppf(0.95, 1) / 2, abs=1e-3)
    assert all(low < row["estimates"][name] < high for name, (low, high) in row["intervals"].items())
