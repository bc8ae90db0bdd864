"""Random specs with `beta` variables and up to 100,000 trials, against closed forms.

COGSPEC_QUADRATURE_SPECS=2000 sets how many are generated. `pytest -s` prints the counts.
"""

import math
import os
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import cogspec

SPEC_COUNT = int(os.environ.get("COGSPEC_QUADRATURE_SPECS", 28))
MAX_TRIAL_COUNT = 100_000


class Case(NamedTuple):
    """A spec whose query `q` has the `expected` values, at `parameters` if any are given."""

    source: str
    expected: object
    absolute_tolerance: float = 1e-290
    parameters: dict | None = None


def sample_log_uniform(rng, low, high):
    return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.4g}")


def sample_shapes(rng):
    low, high = rng.choice([(1, 1), (0.02, 1), (0.5, 30), (0.5, 30), (100, 1e6), (0.1, 1e4)])
    return sample_log_uniform(rng, low, high), sample_log_uniform(rng, low, high)


def sample_counts(rng, shapes, max_trial_count=MAX_TRIAL_COUNT):
    """Return a trial count and a success count, which may conflict with a prior of `shapes`."""
    trial_count = rng.choice([max_trial_count, *[round(sample_log_uniform(rng, 1, max_trial_count))] * 7])
    rate = rng.choice([0, 1, rng.random(), rng.random(), *[rng.betavariate(*shapes)] * 4])
    return trial_count, round(rate * trial_count)


def sample_posterior(rng, name="w"):
    """Return the declarations of a rate and its count, the evidence, and the posterior's shapes."""
    a, b = sample_shapes(rng)
    n, k = sample_counts(rng, (a, b))
    source = f"var {name} ~ beta({a}, {b})\nvar K{name} ~ binomial({n}, {name})\n"
    return source, f"K{name} = {k}", a + k, b + n - k


def make_expectation_case(rng):
    source, evidence, a, b = sample_posterior(rng)
    value, expected = rng.choice(
        [
            ("w", a / (a + b)),
            ("w * (1 - w)", a * b / (a + b) / (a + b + 1)),
            ("sqrt(w)", special.poch(a, 0.5) / special.poch(a + b, 0.5)),
            ("log(w)", special.digamma(a) - special.digamma(a + b)),
            ("max(w, 0.4)", 0.4 * special.betainc(a, b, 0.4) + a / (a + b) * special.betaincc(a + 1, b, 0.4)),
        ]
    )
    return Case(f"{source}query q = expect({value} | {evidence})", expected, 1e-13)


def make_marginal_likelihood_case(rng):
    a, b = sample_shapes(rng)
    n, k = sample_counts(rng, (a, b))
    source = f"var w ~ beta({a}, {b})\nvar K ~ binomial({n}, w)\nquery q = log(P(K = {k})) - "
    # An absolute error in the logarithm is a relative error in the probability.
    return Case(f"{source}({stats.betabinom.logpmf(k, n, a, b):.12f})", 0, 1e-7)


def make_threshold_case(rng):
    source, evidence, a, b = sample_posterior(rng)
    quantile = stats.beta.ppf(rng.choice([rng.random(), 1e-9, 1 - 1e-9]), a, b)
    threshold = min(max(float(f"{rng.choice([quantile, quantile, rng.random()]):.6g}"), 1e-9), 0.999999)
    operator, cdf = rng.choice([("<", special.betainc), (">", special.betaincc)])
    return Case(f"{source}query q = P(w {operator} {threshold} | {evidence})", cdf(a, b, threshold), 1e-250)


def make_point_hypothesis_case(rng):
    """The point hypothesis fits about as well as the continuous one, so it can hide the other's peak."""
    a, b = sample_shapes(rng)
    n, k = sample_counts(rng, (a, b))
    rate = min(max(round(k / n + rng.uniform(-2, 2) / math.sqrt(n), 6), 1e-6), 0.999999)
    source = f"""var w ~ beta({a}, {b})\nvar H ~ bernoulli(0.3)
        var K ~ binomial({n}, if H then w else {rate})
        query q = P(H | K = {k})"""
    log_odds = math.log(3 / 7) + stats.betabinom.logpmf(k, n, a, b) - stats.binom.logpmf(k, n, rate)
    return Case(source, special.expit(log_odds))


def make_two_priors_case(rng):
    first, second = sample_shapes(rng), sample_shapes(rng)
    n, k = sample_counts(rng, first)
    source = f"""var v ~ beta{first}\nvar w ~ beta{second}\nvar H ~ bernoulli(0.5)
        var K ~ binomial({n}, if H then v else w)\nquery q = P(H | K = {k})"""
    log_odds = stats.betabinom.logpmf(k, n, *first) - stats.betabinom.logpmf(k, n, *second)
    return Case(source, special.expit(log_odds))


def make_two_rates_case(rng):
    """P(w > v) is a finite sum of beta functions when w's first shape is an integer."""
    first_source, first_evidence, a, b = sample_posterior(rng, "v")
    prior = rng.randint(1, 5), sample_log_uniform(rng, 0.3, 5)
    n, k = sample_counts(rng, (a, b))
    c, d = prior[0] + k, prior[1] + n - k
    i = np.arange(c)
    terms = special.betaln(a + i, b + d) - np.log(d + i) - special.betaln(1 + i, d) - special.betaln(a, b)
    source = f"""{first_source}var w ~ beta{prior}\nvar K ~ binomial({n}, w)
        query q = P(w > v | {first_evidence}, K = {k})"""
    return Case(source, np.exp(special.logsumexp(terms)), 1e-13)


def compute_causal_support(a, b, c, d):
    """Return the log Bayes factor for a noisy-OR link, with the strength integrated out as a binomial CDF.

    For background rate x, the integral over the strength is P(Binomial(a + b + 1, x) <= a) / (1 - x),
    divided by a + b + 1. That needs d > 0.
    """
    i, n = np.arange(a + 1), a + b + 1
    log_choose = -math.log(n + 1) - special.betaln(i + 1, n - i + 1)
    linked = special.logsumexp(log_choose + special.betaln(c + i + 1, d + n - i)) + special.betaln(a + 1, b + 1)
    return linked - special.betaln(a + c + 1, b + d + 1)


def sample_contingency(rng, max_trial_count=MAX_TRIAL_COUNT):
    (n, a), (m, c) = (sample_counts(rng, (1, 1), max_trial_count // 2) for _ in range(2))
    if rng.random() < 0.5:
        a = min(n, round(n * c / m + rng.uniform(0, 2) * math.sqrt(n)))
    return a, n - a, c, m - c + 1


def make_noisy_or_case(rng):
    counts = sample_contingency(rng)
    expected = compute_causal_support(*counts)
    return Case(f"use learning\nquery q = causal_support{counts} - ({expected:.12f})", 0, 2e-7)


def make_noisy_or_table_case(rng):
    rows = [sample_contingency(rng, rng.choice([100, 100, 3000])) for _ in range(rng.randint(2, 12))]
    lines = "\n".join(", ".join(map(str, [*row, f"{compute_causal_support(*row):.12f}"])) for row in rows)
    source = f"""use learning\ntable t {{\na, b, c, d, support\n{lines}\n}}
        query q = causal_support(t.a, t.b, t.c, t.d) - t.support"""
    return Case(source, np.zeros(len(rows)), 2e-7)


def make_table_case(rng):
    priors = [sample_shapes(rng) for _ in range(rng.randint(2, 12))]
    rows = [(*shapes, *sample_counts(rng, shapes)) for shapes in priors]
    lines = "\n".join(", ".join(map(str, row)) for row in rows)
    source = f"""table t {{\na, b, n, k\n{lines}\n}}\nvar w ~ beta(t.a, t.b)\nvar K ~ binomial(t.n, w)
        query q = expect(w | K = t.k)"""
    return Case(source, [(a + k) / (a + b + n) for a, b, n, k in rows])


def make_sequence_case(rng):
    a, b = sample_shapes(rng)
    n, k = sample_counts(rng, (a, b), 2000)
    rate = round((k + 1) / (n + 2), 4)
    source = f"""var w ~ beta({a}, {b})\nvar H ~ bernoulli(0.5)
        var X[i in 1..{n}] ~ bernoulli(if H then w else {rate})
        query q = P(H | all(X[i] = (i <= {k}) for i in 1..{n}))"""
    return Case(source, special.expit(stats.betabinom.logpmf(k, n, a, b) - stats.binom.logpmf(k, n, rate)))


def make_nested_case(rng):
    source, evidence, a, b = sample_posterior(rng)
    c, d = sample_shapes(rng)
    source += f"""var v ~ beta({c}, {d})\nvar Says ~ bernoulli(v * expect(w | {evidence}))
        query q = P(Says)"""
    return Case(source, a / (a + b) * c / (c + d))


def make_parametric_prior_case(rng):
    n, k = sample_counts(rng, (1, 1))
    rate = min(max(round(k / n + 1 / math.sqrt(n), 6), 1e-6), 0.999999)
    a, b = np.array([[sample_log_uniform(rng, 0.1, 1e4) for _ in range(8)] for _ in range(2)])
    source = f"""param a = 1 in 0.1..10000\nparam b = 1 in 0.1..10000\nvar w ~ beta(a, b)
        var H ~ bernoulli(0.5)\nvar K ~ binomial({n}, if H then w else {rate})\nquery q = P(H | K = {k})"""
    log_odds = stats.betabinom.logpmf(k, n, a, b) - stats.binom.logpmf(k, n, rate)
    return Case(source, special.expit(log_odds), 1e-250, {"a": a, "b": b})


def make_parametric_likelihood_case(rng):
    """With a uniform w, the rate s * w is uniform on (0, s), so the marginal likelihood is a beta CDF."""
    n, k = sample_counts(rng, (1, 1))
    scales = np.array([rng.uniform(max(0.01, k / n - 2 / math.sqrt(n)), 1) for _ in range(8)])
    source = f"""param s = 1\nvar w ~ beta(1, 1)\nvar K ~ binomial({n}, s * w)
        query q = 0.5 / {n} + P(K = {k})"""
    expected = 0.5 / n + special.betainc(k + 1, n - k + 1, scales) / scales / (n + 1)
    return Case(source, expected, parameters={"s": scales})


def make_gaussian_bump_case(rng):
    center, width = round(rng.uniform(0.1, 0.9), 4), sample_log_uniform(rng, 2e-4, 0.01)
    source = f"var w ~ beta(1, 1)\nquery q = expect(0.01 + exp(-((w - {center}) / {width})^2))"
    return Case(source, 0.01 + width * math.sqrt(math.pi))


GENERATORS = [function for name, function in list(globals().items()) if name.startswith("make_")]


def evaluate_case(case):
    """Return the values of the query of `case`, or None if it is rejected."""
    spec = cogspec.loads(case.source)
    try:
        values = spec.function("q")(**case.parameters) if case.parameters else spec.run("q").values
    except cogspec.SpecError as error:
        assert "accuracy" in error.message or "limit" in error.message, case.source
        return None
    return None if np.isnan(values).any() else np.ravel(values)


def test_random_specs_match_closed_forms_or_are_rejected():
    mismatches, refusals = [], Counter()
    for seed in range(SPEC_COUNT):
        generate = GENERATORS[seed % len(GENERATORS)]
        case = generate(random.Random(seed))
        values = evaluate_case(case)
        if values is None:
            refusals[generate.__name__] += 1
        elif not np.allclose(values, case.expected, rtol=1e-7, atol=case.absolute_tolerance):
            mismatches.append((seed, case.source, values, case.expected))
    print(f"{SPEC_COUNT} specs, {len(mismatches)} mismatches, {refusals.total()} refusals: {dict(refusals)}")
    assert not mismatches
    assert refusals.total() <= 0.02 * SPEC_COUNT
