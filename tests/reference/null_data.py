"""Simulated data sets under null hypotheses, to measure the size of each kind of likelihood-ratio test.

`python tests/reference/null_data.py COUNT [SCENARIO ...]` prints each scenario's rejection rate at 5%.
"""

import sys
from collections import Counter

import numpy as np
import pandas

import cogspec

LINE = "param m = 0 in -10..10\nparam w = 0 in -10..10\nparam s = 1 in 0.01..10\n"
REGRESSION = "d.y ~ normal(m + w * d.x, s)"
BUMP = "param a = 0.5 in 0..5\nparam c = 0.5\nparam m = 0 in -5..5\n"
BUMP += "fit full = d.y ~ normal(m + a * exp(-((d.x - c) / 0.1)^2), 1)\n"
RATES = "param a = 0.5\nparam b = 0.5\n"
TWO_RATES = RATES + "fit full = d.y ~ binomial(d.n, if d.x = 0 then a else b)\nfit null = full with a = b"
POOLED_LINE = LINE + f"fit null = {REGRESSION}\nfit full = {REGRESSION} by d.subject"
POOLED_RATE = RATES + "fit null = d.y ~ binomial(d.n, a)\nfit full = d.y ~ binomial(d.n, a) by d.subject"
SLOPE = LINE + f"fit full = {REGRESSION}\nfit null = full with w = 0"


def make_normal_sampler(group_count, row_count):
    """Return a sampler of standard normal responses, with `row_count` rows in each group."""
    subject, x = np.arange(group_count).repeat(row_count), np.tile(np.linspace(0, 1, row_count), group_count)
    return lambda rng: {"subject": subject, "x": x, "y": rng.normal(size=len(x))}


def make_binomial_sampler(row_count, trial_count, probability):
    """Return a sampler of `row_count` counts, each from its own subject."""
    columns = {"subject": np.arange(row_count), "x": np.linspace(0, 1, row_count), "n": trial_count}
    return lambda rng: columns | {"y": rng.binomial(trial_count, probability, row_count)}


SCENARIOS = {
    "regular": (SLOPE, make_normal_sampler(1, 400)),
    "normal_few_rows": (SLOPE, make_normal_sampler(1, 6)),
    "normal_regression": (SLOPE, make_normal_sampler(1, 12)),
    "nonlinear_regression": (
        LINE + "param r = 1 in -10..10\nfit full = d.y ~ normal(m + w * exp(-r * d.x), s)\nfit null = full with r = 3",
        lambda rng: {"x": (x := np.linspace(0, 1, 30)), "y": rng.normal(8 * np.exp(-3 * x), 0.3)},
    ),
    "boundary": (
        RATES + "fit full = d.y ~ binomial(d.n, a + (1 - a) * b * d.x)\nfit null = full with b = 0",
        make_binomial_sampler(2, 10, 0.45),
    ),
    "vanishing_parameter": (BUMP + "fit null = full with a = 0", make_normal_sampler(1, 40)),
    "weak_identification": (BUMP + "fit null = full with c = 0.5", make_normal_sampler(1, 40)),
    "threshold": (
        RATES + "param t = 0.5\nfit full = d.y ~ binomial(d.n, if d.x > t then a else b)\nfit null = full with a = b",
        make_binomial_sampler(12, 20, 0.4),
    ),
    "tied": (TWO_RATES, make_binomial_sampler(2, 200, 0.4)),
    "tied_few_trials": (TWO_RATES, make_binomial_sampler(2, 6, 0.4)),
    "small_groups": (POOLED_LINE, make_normal_sampler(40, 8)),
    "small_binary_groups": (POOLED_RATE, make_binomial_sampler(40, 4, 0.4)),
    "large_groups": (POOLED_RATE, make_binomial_sampler(10, 500, 0.4)),
    "lesion_in_small_groups": (
        LINE + f"fit full = {REGRESSION} by d.subject\nfit null = full with w = 0",
        make_normal_sampler(20, 8),
    ),
    "lesion_in_small_binary_groups": (
        RATES + "fit full = d.y ~ binomial(2, if d.x = 0 then a else b) by d.subject\nfit null = full with a = b",
        lambda rng: {
            "subject": np.arange(20).repeat(2),
            "x": np.tile([0, 1], 20),
            "y": rng.binomial(2, rng.uniform(0.2, 0.8, 20).repeat(2)),
        },
    ),
    "reads_earlier_responses": (
        RATES + "let previous = rows(d)[max(position(d) - 1, 1)].y\n"
        "fit full = d.y ~ bernoulli(if previous = 1 then a else b) where position(d) > 1\n"
        "fit null = full with a = b",
        lambda rng: {"y": rng.binomial(1, 0.4, 150)},
    ),
}


def run_null_tests(scenario, data_set_count, seed=0):
    """Return the `compare` row of the test on each of `data_set_count` null data sets of `scenario`."""
    text, sample_columns = SCENARIOS[scenario]
    text, rng = f'table d = "unused.csv"\n{text}\ncompare full, null', np.random.default_rng(seed)
    specs = (
        cogspec.loads(text, tables={"d": pandas.DataFrame(sample_columns(rng))}).using(seed=index)
        for index in range(data_set_count)
    )
    return [spec.run("compare").rows[1] for spec in specs]


if __name__ == "__main__":
    for scenario in sys.argv[2:] or SCENARIOS:
        rows = run_null_tests(scenario, int(sys.argv[1]))
        rate = np.mean([row.get("p", 1) <= 0.05 for row in rows])
        print(f"{scenario:30} {rate:.3f}", dict(Counter(row.get("method") for row in rows)), flush=True)
