"""Information criteria, nesting, the calibration of likelihood-ratio tests, and leakage under `folds`."""

import itertools
import math

import numpy as np
import pandas
import pytest
from pytest import approx
from reference.null_data import SCENARIOS, run_null_tests
from scipy import special, stats

import cogspec

PARAMETERS = "param p = 0.5\nparam q = 0.5\n"
PREVIOUS = "let previous = rows(d)[max(position(d) - 1, 1)].y\n"


def load_spec(text, **columns):
    frame = pandas.DataFrame(columns)
    text = f'{PARAMETERS}table d = "d.csv"\ntable copy = "d.csv"\n{text}'
    return cogspec.loads(text, tables={"d": frame, "copy": frame})


def load_coin_flips(text, row_count=60):
    indices = np.arange(row_count)
    responses = np.random.default_rng(0).integers(2, size=row_count)
    return load_spec(text, item=indices // 6, trial=indices, x=indices % 2, y=responses)


def test_bic_differences_are_equal_for_counts_and_single_trials():
    text = "fit pooled = d.y ~ binomial(d.n, p)\nfit each = d.y ~ binomial(d.n, p) by d.who\n"
    text += "compare pooled, each"
    counts = load_spec(text, who=[1, 2], n=[30, 50], y=[10, 30]).run("compare").rows
    responses = [1] * 10 + [0] * 20 + [1] * 30 + [0] * 20
    trials = load_spec(text, who=[1] * 30 + [2] * 50, n=1, y=responses).run("compare").rows
    assert [row["n"] for row in counts + trials] == [80] * 4
    assert counts[1]["bic"] - counts[0]["bic"] == approx(trials[1]["bic"] - trials[0]["bic"])
    assert counts[1]["bic"] == approx(math.log(30 * 50) - 2 * counts[1]["loglik"])


def test_comparison_requires_equal_trial_counts():
    spec = load_spec("fit f = d.y ~ binomial(5, p)\nfit g = d.y ~ binomial(9, p)\ncompare f, g", y=[1, 2])
    with pytest.raises(cogspec.SpecError, match="different numbers of binomial trials"):
        spec.run("compare")


SOURCES = """fit each = d.y ~ bernoulli(if d.x then p else q) by d.item
fit pooled = d.y ~ bernoulli(if d.x then p else q)
fit second = d.y ~ bernoulli((p with pooled) * q)
def shrink(x) = 0.1 + 0.8 * x
"""


@pytest.mark.parametrize(
    ("fit", "expected_by_group", "expected_total"),
    [
        ("d.y ~ bernoulli(shrink((p with each)))", [10], 10),
        ("d.y ~ bernoulli(shrink((p * q with each))) by d.item", [2] * 10, 20),
        ("d.y ~ bernoulli(p * (q with pooled)) by d.item", [2] * 10, 11),
        ("d.y ~ bernoulli((q with second))", [2], 2),
        ("d.y ~ bernoulli(if (p with pooled) > 0.9 then 0.3 else 0.6)", [1], 1),
        ("pooled with q = (q with pooled)", [2], 2),
    ],
)
def test_reused_estimates_count_as_free(fit, expected_by_group, expected_total):
    spec = load_coin_flips(f"{SOURCES}fit f = {fit}\ncompare f, each")
    assert [row["free"] for row in spec.run("f").rows] == expected_by_group
    reusing, other = spec.run("compare").rows
    assert reusing["aic"] == approx(2 * expected_total - 2 * reusing["loglik"]) and "p" not in other


def test_only_the_groups_that_are_read_count_as_free():
    spec = load_coin_flips(f"{SOURCES}fit f = d.y ~ bernoulli(shrink((p with each))) where d.item < 3")
    [row] = spec.run("f").rows
    assert row["free"] == 3 and row["bic"] == approx(3 * math.log(6) - 2 * row["loglik"])


@pytest.mark.parametrize(
    ("null", "is_nested"),
    [
        ("d.y ~ bernoulli(q)", True),
        ("d.y ~ bernoulli(if d.x then q else 1 - q)", True),
        ("full with q = p / 2", True),
        ("d.y ~ bernoulli(p * (d.trial + 1) / 61)", False),
        ("full with q = 0.2 + d.item / 20", False),
    ],
)
def test_nesting_depends_on_predictions_and_not_on_text(null, is_nested):
    text = f"fit full = d.y ~ bernoulli(if d.x then p else q)\nfit null = {null}\ncompare full, null"
    assert ("p" in load_coin_flips(text).run("compare").rows[1]) == is_nested


def test_nesting_respects_the_bounds_of_the_larger_fit():
    text = "fit full = d.y ~ bernoulli(0.4 + 0.3 * (if d.x then p else q))\nfit null = d.y ~ bernoulli(p)\n"
    result = load_coin_flips(text + "compare full, null").run("compare")
    assert result.notes == ("No test of `null` against `full`: they are not nested.",)


def test_categorical_nesting_with_states_in_another_order():
    text = "fit full = d.y ~ proportional(a: p, b: q, c: 0.2)\n"
    text += "fit null = d.y ~ categorical(c: 0.2, b: 0.3, a: 0.5)\ncompare full, null"
    row = load_spec(text, y=list("a" * 280 + "b" * 200 + "c" * 120)).run("compare").rows[1]
    expected = stats.power_divergence([280, 200, 120], [300, 180, 120], lambda_="log-likelihood")
    assert (row["chi2"], row["p"]) == approx((expected.statistic, expected.pvalue), rel=1e-4)


@pytest.mark.parametrize("column", ["participant", "Worker_Nr", "ID", "who"])
def test_a_pooled_learner_is_not_nested_in_the_grouped_fit(column):
    distribution = "d.y ~ normal(rescorla_wagner(d, {A}, food, p)[position(d) - 1, A], 0.1)"
    text = f"use learning\nfit pooled = {distribution}\nfit each = {distribution} by d.{column}\n"
    text += "fit static = d.y ~ normal(p, 0.1)\ncompare pooled, each"
    spec = load_spec(text, **{column: [1, 1, 1, 2, 2, 2]}, A=1, food=1, y=[0, 0.5, 0.75] * 2)
    assert not any("p" in row for row in spec.run("compare").rows)
    has_note = {name: any("carries its state" in note for note in spec.run(name).notes) for name in spec.outputs}
    assert has_note == {"pooled": True, "each": False, "static": False, "compare": True}


LINE = "param m = 0 in -9..9\nparam w = 0 in -9..9\nparam s = 1 in 0.001..9\n"


def compare_slope_with_zero(distribution, x, y):
    text = f"{LINE}fit full = d.y ~ {distribution}\nfit null = full with w = 0\ncompare full, null"
    return load_spec(text, x=x, y=y).run("compare")


@pytest.mark.parametrize(("row_count", "slope"), [(10, 1), (30, 0.5), (90, 2.5)])
def test_bartlett_correction_matches_the_exact_t_test(row_count, slope):
    x = np.linspace(0, 1, row_count)
    y = np.random.default_rng(0).normal(slope * x)
    row = compare_slope_with_zero("normal(m + w * d.x, s)", x, y).rows[1]
    assert (row["method"], row["p"]) == ("bartlett", approx(stats.linregress(x, y).pvalue, rel=0.02))


def test_known_standard_deviation_needs_no_correction():
    x, y = np.array([-1, 0, 1]), np.array([0.1, 0.9, 2.2])
    row = compare_slope_with_zero("normal(m + w * d.x, 1)", x, y).rows[1]
    assert (row["method"], row["p"]) == ("chi-square", approx(stats.chi2.sf((x @ y) ** 2 / (x @ x), 1)))


@pytest.mark.parametrize(
    "distribution", ["normal(m + w * d.x, s * exp(w * d.x))", "normal(m + w * d.x + 3 * w^2 * (d.x - 0.5)^2, s)"]
)
def test_bartlett_correction_rejects_varying_scale_and_curvature(distribution):
    x, y = np.linspace(0, 1, 16), np.random.default_rng(0).normal(size=16)
    assert compare_slope_with_zero(distribution, x, y).rows[1]["method"] == "bootstrap"


def test_decisive_logistic_regression_uses_chi_square():
    x = np.linspace(-1, 1, 90)
    y = np.random.default_rng(0).binomial(1, special.expit(3 * x))
    row = compare_slope_with_zero("bernoulli(logistic(m + w * d.x))", x, y).rows[1]
    assert row["method"] == "chi-square" and row["p"] < 1e-5


def test_bootstrap_p_value_at_its_minimum_prints_as_a_bound():
    result = compare_slope_with_zero("normal(m + w * d.x, s)", [0, 1, 2, 3, 4], [0.01, 1, 1.98, 3.01, 4])
    assert (result.rows[1]["p"], result.rows[1]["p_is_upper_bound"]) == (0.001, True)
    assert "< 0.001" in str(result) and "p_is_upper_bound" not in str(result)


def test_bootstrap_matches_the_exact_t_test_and_follows_the_seed():
    x, y = [0, 1, 2, 3, 4], [0.1, 0.9, 0.3, 1.6, 1.5]
    text = LINE + "fit full = d.y ~ normal(m + w * d.x, s)\nfit null = full with w = 0\ncompare full, null"
    spec = load_spec(text, x=x, y=y)
    p_values = [spec.using(seed=seed).run("compare").rows[1]["p"] for seed in (0, 0, 1, 2)]
    assert p_values[0] == p_values[1] != p_values[2]
    assert np.mean(p_values) == approx(stats.linregress(x, y).pvalue, rel=0.35)  # chi-square gives 0.024


def test_bootstrap_corrects_for_estimates_from_small_groups():
    """Half the pairs disagree, as a fair coin predicts. The plug-in bootstrap would give p < 0.001."""
    text = "fit full = d.y ~ bernoulli(if d.x then p else q) by d.who\nfit null = full with q = p\n"
    responses = [0, 0, 0, 1, 1, 0, 1, 1] * 8
    spec = load_spec(text + "compare full, null", who=np.arange(64) // 2, x=[0, 1] * 32, y=responses)
    assert spec.run("compare").rows[1]["p"] > 0.2


def test_bootstrap_counts_ties_as_exceedances():
    def compute_statistic(counts):
        return 2 * sum(
            special.xlogy(count, count / 1.5) + special.xlogy(3 - count, (3 - count) / 1.5) for count in counts
        )

    outcomes = list(itertools.product(range(4), repeat=2))
    extreme = [counts for counts in outcomes if compute_statistic(counts) >= compute_statistic((3, 1)) - 1e-9]
    expected = stats.binom.pmf(extreme, 3, 0.5).prod(axis=1).sum()
    text = "fit full = d.y ~ binomial(3, p) by d.who\nfit null = full with p = 0.5\ncompare full, null"
    spec = load_spec(text, who=[1, 2], y=[3, 1])
    p_values = [spec.using(seed=seed).run("compare").rows[1]["p"] for seed in range(3)]
    assert np.mean(p_values) == approx(expected, rel=0.35)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_method_is_chi_square_only_where_it_is_regular(scenario):
    regular = ("regular", "boundary", "tied", "large_groups", "reads_earlier_responses")
    nearly_linear = ("normal_regression", "nonlinear_regression", "small_groups", "lesion_in_small_groups")
    [row] = run_null_tests(scenario, 1)
    assert row["method"] == (
        "chi-square" if scenario in regular else "bartlett" if scenario in nearly_linear else "bootstrap"
    )


@pytest.mark.parametrize(
    ("scenario", "data_set_count"), [("vanishing_parameter", 10), ("small_binary_groups", 10), ("tied", 40)]
)
def test_null_p_values_are_not_too_small(scenario, data_set_count):
    p_values = [row["p"] for row in run_null_tests(scenario, data_set_count)]
    assert stats.kstest(p_values, "uniform", alternative="greater").pvalue > 0.01
    assert sum(p <= 0.05 for p in p_values) <= stats.binom.ppf(0.99, data_set_count, 0.05)


@pytest.mark.parametrize(
    ("scenario", "group_count", "row_count"),
    [("normal_regression", 1, 12), ("lesion_in_small_groups", 20, 8), ("small_groups", 40, 8)],
)
def test_bartlett_corrected_test_has_nominal_size(scenario, group_count, row_count):
    """The Bartlett factor depends only on the design, so one fit gives it for 10,000 least-squares statistics."""
    [row] = run_null_tests(scenario, 1)
    critical_value = stats.chi2.isf(0.05, row["df"]) * row["chi2"] / stats.chi2.isf(row["p"], row["df"])
    design = np.vander(np.linspace(0, 1, row_count), 2)
    projection = design @ np.linalg.pinv(design)
    y = np.random.default_rng(0).normal(size=(10_000, group_count, row_count))
    if scenario == "small_groups":
        null_variances = ((y - y.mean(axis=1, keepdims=True) @ projection) ** 2).mean(axis=(1, 2))[:, None]
    else:
        null_variances = y.var(axis=2)
    statistics = row_count * np.log(null_variances / (y - y @ projection).var(axis=2)).sum(axis=1)
    assert (statistics > critical_value).mean() == approx(0.05, abs=0.007)


@pytest.mark.parametrize(
    ("probability", "reason"),
    [
        ("if previous = 1 then p else q", "are not bootstrapped"),
        ("if d.y = 1 then 0.1 + p / 2 else 0.1 + q / 2", "its own row's response"),
    ],
)
def test_no_p_where_the_null_cannot_be_simulated(probability, reason):
    text = f"{PREVIOUS}fit full = d.y ~ bernoulli({probability}) where position(d) > 1\n"
    result = load_coin_flips(text + "fit null = full with q = p\ncompare full, null", 12).run("compare")
    assert "p" not in result.rows[1] and reason in result.notes[0]


@pytest.mark.parametrize(
    "fit",
    [
        "d.y ~ bernoulli(shrink(p * mean(d.y over d by d.item)))",
        "response ~ bernoulli(shrink(p * mean(response over d)))",
        "d.y ~ bernoulli(shrink(p * (sum(d.y over d) - d.y) / 59))",
        "d.y ~ bernoulli(shrink(p * rows(copy)[position(d)].y))",
        "d.y ~ bernoulli(shrink(if d.trial = 41 then d.y else p))",
        "d.y ~ bernoulli(shrink(if d.trial = 41 then d.y else p * previous)) where d.trial > 0",
        "d.y ~ bernoulli(shrink(p * y))",
        "d.y ~ bernoulli(p) by d.y",
        "(d.y = d.x) ~ bernoulli(shrink(p * (d.y = d.x)))",
        "d.y ~ bernoulli(shrink((p with each)))",
        "(d.y = 0) ~ bernoulli((q with second))",
        "pooled with q = (q with pooled)",
    ],
)
def test_folds_reject_a_response_that_reaches_its_own_prediction(fit):
    spec = load_coin_flips(f"{SOURCES}{PREVIOUS}let response = d.y\nfactor y in 0..1\nfit f = {fit}")
    with pytest.raises(cogspec.SpecError, match="`f` can't be cross-validated"):
        spec.using(folds=3).run("f")


@pytest.mark.parametrize(
    "fit",
    [
        "d.y ~ bernoulli(shrink(if previous = 1 then p else q)) where d.trial > 0",
        "d.y ~ bernoulli(shrink(if previous = 1 then p else q)) where position(d) > 1 by d.x",
        "d.y ~ bernoulli(shrink(p * mean(d.y over d where d.x = 0))) where d.x = 1",
        "d.y ~ bernoulli((p with training)) where d.x = 1",
        "(d.y = d.x) ~ bernoulli(if d.x then p else q)",
        "d.y ~ binomial(d.y + d.x, shrink(p))",
    ],
)
def test_folds_accept_earlier_and_unscored_responses(fit):
    text = f"{SOURCES}{PREVIOUS}fit training = d.y ~ bernoulli(p) where d.x = 0\nfit f = {fit}"
    for row in load_coin_flips(text).using(folds=3).run("f").rows:
        assert -math.inf < row["held_out"] <= row["loglik"] + 1e-6


DERIVED_TABLES = """table odd = d where d.x = 1
table even = d where d.x = 0
table hits = d where d.y = 1
table trimmed = d where d.y + d.x / 2 > mean(d.y over d) - 0.1
fit on_even = even.y ~ bernoulli(p)
"""


@pytest.mark.parametrize(
    ("fit", "has_leak"),
    [
        ("odd.y ~ bernoulli(shrink(p * mean(d.y over d)))", True),
        ("odd.y ~ bernoulli((p with pooled))", True),
        ("d.y ~ bernoulli((p with on_even))", True),
        ("d.y ~ bernoulli(shrink(p * size(hits) / 60))", True),
        ("odd.y ~ bernoulli((p with on_even))", False),
        ("odd.y ~ bernoulli(shrink(p * mean(even.y over even)))", False),
        ("trimmed.y ~ bernoulli(p)", False),
    ],
)
def test_leakage_through_derived_tables(fit, has_leak):
    spec = load_coin_flips(f"{SOURCES}{DERIVED_TABLES}fit f = {fit}").using(folds=3)
    if has_leak:
        with pytest.raises(cogspec.SpecError, match="`f` can't be cross-validated"):
            spec.run("f")
    else:
        [row] = spec.run("f").rows
        assert -math.inf < row["held_out"] <= row["loglik"] + 1e-6
