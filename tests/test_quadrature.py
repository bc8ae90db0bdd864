"""Integrals over `beta` variables in each route from a spec to a number, against closed forms."""

import math

import numpy as np
import pytest
from scipy import special, stats

import cogspec

UNIFORM = "var w ~ beta(1, 1)\n"
COIN = f"""{UNIFORM}var biased ~ bernoulli(0.5)
var heads ~ binomial(10000, if biased then w else 0.5)
let posterior = P(biased | heads = 4840)
"""
COIN_POSTERIOR = 1 / (1 + 10001 * stats.binom.pmf(4840, 10000, 0.5))


def evaluate_query(source):
    return cogspec.loads(source).run("q").values


def make_approximation(expected):
    return pytest.approx(expected, rel=1e-7, abs=0)


def format_table(header, rows):
    return "\n".join(["table t {", header, *(", ".join(map(str, row)) for row in rows), "}\n"])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("posterior", COIN_POSTERIOR),
        ("P(not biased | heads = 4840)", 1 - COIN_POSTERIOR),
        ("P(report)", COIN_POSTERIOR),
        ("P(w < posterior)", COIN_POSTERIOR),
        ("expect(w * posterior)", COIN_POSTERIOR / 2),
        ("fixpoint(x = 0, 0.2 + expect(x * w | biased, heads = 4840))", 0.2 / (1 - 4841 / 10002)),
    ],
)
def test_narrow_likelihood_beside_a_point_hypothesis(expression, expected):
    source = f"{COIN}var report ~ bernoulli(posterior)\nquery q = {expression}"
    assert evaluate_query(source)[0] == make_approximation(expected)


def test_claim_on_narrow_likelihood():
    assert cogspec.loads(f"{COIN}claim c = abs(posterior - {COIN_POSTERIOR}) < 1e-7").run("c").ok


@pytest.mark.parametrize(
    ("peak", "area"),
    [
        ("exp(-(u^2))", math.sqrt(math.pi)),
        ("max(0, 1 - abs(u))", 1),
        ("logistic(u) * logistic(-u)", 1),
        ("1 / (1 + u^8)", math.pi / 4 / math.sin(math.pi / 8)),
        ("(1 + u * u)^-8", special.beta(0.5, 7.5)),
    ],
)
def test_narrow_peak_on_a_constant_background(peak, area):
    source = f"{UNIFORM}let u = (w - 0.3137) / 0.001\nquery q = expect(0.5 + {peak})"
    assert evaluate_query(source)[0] == make_approximation(0.5 + 0.001 * area)


def test_peak_width_that_depends_on_a_parameter_is_accurate_or_undefined():
    source = f"param s = 0.1\n{UNIFORM}query q = expect(0.5 + exp(-((w - 0.3137) / s)^2))"
    widths = np.array([0.01, 0.001, 1e-6])
    values = cogspec.loads(source).function("q")(s=widths).ravel()
    assert values[:2] == make_approximation(0.5 + widths[:2] * math.sqrt(math.pi))
    assert np.isnan(values[2])


def test_gradient_with_respect_to_a_shape():
    source = COIN.replace("beta(1, 1)", "beta(a, 2)") + "param a = 1 in 0.2..50\nquery q = posterior"
    a = 7.3
    posterior = special.expit(stats.betabinom.logpmf(4840, 10000, a, 2) - stats.binom.logpmf(4840, 10000, 0.5))
    score = special.digamma([a + 4840, a + 10002, a, a + 2]) @ [1, -1, -1, 1]
    gradient = cogspec.loads(source).function("q").gradient(a=a)["a"]
    assert gradient.item() == make_approximation(posterior * (1 - posterior) * score)


@pytest.mark.parametrize("grouping", ["", "by t.subject"])
def test_fit_matches_the_conjugate_formula(grouping):
    rng = np.random.default_rng(0)
    trial_counts = rng.choice([5, 50, 5000], 300)
    successes = rng.integers(0, trial_counts)
    ratings = (successes + 3) / (trial_counts + 5) + rng.normal(0, 0.01, 300)
    rows = zip(np.arange(300) % 2, trial_counts, successes, ratings.round(4), strict=True)
    spec = cogspec.loads(f"""{format_table("subject, n, k, rating", rows)}
        param a = 1 in 0.1..100
        var w ~ beta(a, 2)
        var K ~ binomial(t.n, w)
        fit numeric = t.rating ~ normal(expect(w | K = t.k), 0.01) {grouping}
        fit conjugate = t.rating ~ normal((a + t.k) / (a + 2 + t.n), 0.01) {grouping}
    """)
    for numeric, conjugate in zip(spec.run("numeric").rows, spec.run("conjugate").rows, strict=True):
        assert numeric["loglik"] == make_approximation(conjugate["loglik"])
        assert numeric["estimates"] == pytest.approx(conjugate["estimates"], rel=1e-5)


def test_one_large_row_does_not_set_the_rule_for_the_others():
    """With the rule of the last row, the table would have over 100,000,000 elements."""
    rows = [(10 + index % 30, index % 10) for index in range(200)] + [(20000, 7000)]
    source = f"""{format_table("n, k", rows)}{UNIFORM}var v ~ beta(2, 1)\nvar H ~ bernoulli(0.5)
        var K ~ binomial(t.n, if H then v else w)\nquery q = P(H | K = t.k)"""
    assert evaluate_query(source) == make_approximation([2 * (k + 1) / (2 * k + n + 4) for n, k in rows])


def test_rows_of_two_factors_are_refined_separately():
    source = f"""factor n in {{20, 300, 20000}}\nfactor k in 1..20\n{UNIFORM}var v ~ beta(2, 1)
        var H ~ bernoulli(0.5)\nvar K ~ binomial(n, if H then v else w)\nquery q = P(H | K = k)"""
    expected = [2 * (k + 1) / (2 * k + n + 4) for n in (20, 300, 20000) for k in range(1, 21)]
    assert evaluate_query(source) == make_approximation(expected)


def test_five_rates_in_one_expression():
    source = """var w[i in 1..5] ~ beta(2, 1)\nvar K ~ binomial(10, prod(w[i] for i in 1..5))
        query q = P(K = 10)"""
    assert evaluate_query(source)[0] == make_approximation((2 / 12) ** 5)


@pytest.mark.parametrize(("shapes", "value"), [("1, 1", "1 / w"), ("1, 1", "1 / (1 - w)"), ("0.001, 1", "log(w)")])
def test_integral_that_diverges_or_underflows_is_rejected(shapes, value):
    with pytest.raises(cogspec.SpecError, match="does not reach an accuracy"):
        evaluate_query(f"var w ~ beta({shapes})\nquery q = expect({value})")


def test_degree_above_the_limit_is_rejected():
    with pytest.raises(cogspec.SpecError, match="more nodes than the limits allow"):
        evaluate_query(f"{UNIFORM}query q = expect(0.5 + exp(-((w - 0.3137) / 1e-7)^2))")
