"""`fit`, lesions, `with FIT` and `compare`, against analytic results."""

import math

import numpy as np
import pandas
import pytest
from pytest import approx
from scipy import stats

import cogspec
from cogspec.cli.commands.examples import list_shipped_specs


def format_table(header, *rows):
    return "table d {\n" + "\n".join([header, *(", ".join(map(str, row)) for row in rows)]) + "\n}\n"


def run_spec(text, name="f"):
    return cogspec.loads(text).run(name)


def test_normal_fit_equals_least_squares():
    x, y = np.array([1, 1, 2, 2, 3, 5.0]), np.array([2.1, 2.9, 4.2, 3.1, 6.5, 7.0])
    text = "param a = 0 in -9..9\nparam b = 0 in -9..9\nparam sd = 1 in 0..100\n"
    [row] = run_spec(
        text + format_table("x, y", *zip(x, y, strict=True)) + "fit f = d.y ~ normal(a + b * d.x, sd)"
    ).rows
    b, a = np.polyfit(x, y, 1)
    sd = np.std(y - a - b * x)
    loglik = stats.norm.logpdf(y, a + b * x, sd).sum()
    assert row["estimates"] == approx({"a": a, "b": b, "sd": sd}, abs=1e-4)
    assert (row["loglik"], row["aic"], row["bic"]) == approx((loglik, 6 - 2 * loglik, 3 * math.log(6) - 2 * loglik))
    assert row["at_bound"] == row["unidentified"] == []


@pytest.mark.parametrize(
    "distribution",
    [
        "proportional(left: a, right: b, stay: 1)",
        "softmax(stay: 0, left: log(a), right: log(b))",
        "categorical(left: a / (1 + a + b), right: b / (1 + a + b), stay: 1 / (1 + a + b))",
    ],
)
def test_categorical_fit_matches_frequencies(distribution):
    rows = [["left"]] * 2 + [["Right"]] * 3 + [["stay"]] * 5 + [["NA"]]
    result = run_spec(f"param a = 0.5\nparam b = 0.5\n{format_table('y', *rows)}fit f = d.y ~ {distribution}")
    assert result.rows[0]["estimates"] == approx({"a": 0.4, "b": 0.6}, abs=1e-4)
    assert result.values == approx(sum(k * math.log(k / 10) for k in (2, 3, 5)))
    assert result.notes == ("Skipped 1 row with a missing response.",)


TWO_CONDITIONS = "param p = 0.5\nparam q = 0.5\nfactor c in {x, y}\n" + format_table(
    "c, hit", *[("x", 1)] * 3, ("x", 0), ("y", 1), *[("y", 0)] * 4
)


@pytest.mark.parametrize(
    "fit",
    [
        "fit f = d.hit ~ bernoulli(if c = x then p else q)",
        "fit f = d.hit ~ if c = x then bernoulli(p) else bernoulli(q)",
        "fit f = (d.hit > 0) ~ binomial(1, cases(d.c) {\nx: p\ny: q\n})",
        "when c = x { let law = bernoulli(p) }\nwhen c = y { let law = binomial(1, q) }\nfit f = d.hit ~ law",
    ],
)
def test_rows_use_the_distribution_of_their_condition(fit):
    assert run_spec(TWO_CONDITIONS + fit).rows[0]["estimates"] == approx({"p": 0.75, "q": 0.2}, abs=1e-4)


GROUPS = "param p = 0.5\nparam q = 0.5\n" + format_table(
    "who, c, k", ("007", 0, 2), ("b", 0, 5), ("007", 1, 6), ("b", 1, 9), ("b", 1, 7), ("c", 0, "NA")
)
GROUPS += """fit each = d.k ~ binomial(10, if d.c then q else p) by d.who
fit pooled = d.k ~ binomial(10, if d.c then q else p)
fit tied = each with q = p
"""


def test_by_fits_groups_independently():
    result = run_spec(GROUPS, "each")
    assert [(row["at"], row["n"]) for row in result.rows] == [({"who": "007"}, 20), ({"who": "b"}, 30)]
    assert [row["estimates"] for row in result.rows] == [
        approx({"p": 0.2, "q": 0.6}, abs=1e-4),
        approx({"p": 0.5, "q": 0.8}, abs=1e-4),
    ]
    assert "There are no rows to score for who = c." in result.notes


def test_with_fit_uses_group_estimates_per_row():
    spec = cogspec.loads(GROUPS)
    assert spec.ask("mean((q with each) over d where d.k != missing)").values == approx(0.72, abs=1e-4)
    assert spec.ask("mean((q with tied) over d where d.k != missing)").values == approx(0.58, abs=1e-4)
    assert spec.ask("p + q with pooled, q = 1").values == approx(1.35, abs=1e-4)
    with pytest.raises(cogspec.SpecError, match="scored no rows of this group.*who = c"):
        spec.ask("p with each")


def test_fit_reuses_estimates_of_another_fit():
    text = GROUPS + "fit f = d.k ~ binomial(10, (p with pooled) + q) where d.c = 1"
    assert run_spec(text).rows[0]["estimates"] == approx({"q": 22 / 30 - 0.35}, abs=1e-4)


def test_compare_sums_groups_and_tests_nested_fits():
    spec = cogspec.loads(GROUPS + "compare each, tied, pooled\ncompare tied, pooled")
    counts = [2, 5, 6, 9, 7]
    logliks = [
        stats.binom.logpmf(counts, 10, probabilities).sum()
        for probabilities in ([0.2, 0.5, 0.6, 0.8, 0.8], [0.4, 0.7, 0.4, 0.7, 0.7], [0.35] * 2 + [22 / 30] * 3)
    ]
    each, *nested = spec.run("compare").rows
    assert each["bic"] == approx(2 * math.log(20) + 2 * math.log(30) - 2 * logliks[0]) and "p" not in each
    for row, loglik in zip(nested, logliks[1:], strict=True):
        chi2 = 2 * (logliks[0] - loglik)
        assert (row["chi2"], row["df"], row["method"]) == (approx(chi2), 2, "bootstrap")
    assert not any("p" in row for row in spec.run("compare 2").rows)
    assert list(spec.outputs) == ["each", "pooled", "tied", "compare", "compare 2"]


@pytest.mark.parametrize("group_count", [1, 2, 3, 40, 41])
def test_chi_square_tail_for_any_degrees_of_freedom(group_count):
    rows = [(index, 480 + 12 * (index % 4)) for index in range(group_count)]
    text = "fit f = d.k ~ binomial(1000, p) by d.who\nfit g = f with p = 0.5\ncompare g, f"
    row = run_spec("param p = 0.5\n" + format_table("who, k", *rows) + text, "compare").rows[1]
    assert row["df"] == group_count and row["p"] == approx(stats.chi2.sf(row["chi2"], group_count))


LINK = "param b = 0.5\nparam w = 0.5\n" + format_table("c, k", (0, 2), (1, 7))
LINK += "fit f = d.k ~ binomial(10, b + (1 - b) * w * d.c)\n"


def test_row_dependent_restriction_is_not_nested():
    text = LINK.replace("1, 7", "1, 7\n0.5, 4") + "fit g = f with b = 0.2 + d.c^2 / 10\ncompare f, g"
    rows = run_spec(text, "compare").rows
    assert [row["free"] for row in rows] == [2, 1] and "p" not in rows[1]


def test_restriction_at_bound_has_conservative_note():
    spec = cogspec.loads(LINK + "fit g = f with w = 0\nfit h = f with w = 0.1\ncompare f, g, h")
    result = spec.run("compare")
    assert [row.get("method") for row in result.rows] == [None, "chi-square", "bootstrap"]
    assert result.notes[0] == "`g` fixes w at a bound, so its p is conservative."


@pytest.mark.parametrize(
    ("probability", "count", "unidentified"),
    [
        ("a * b", 3, ["a", "b"]),
        ("a * b", 10, ["a", "b"]),  # the bounds fix this estimate, but the information is singular
        ("a + 0 * b", 3, ["b"]),
        ("a * b / b", 3, ["b"]),
        ("a", 10, []),
        ("0.5 + (a - 0.5)^2", 3, []),  # the information is 0 at the maximum, but the maximum is unique
        ("if a > 0.5 then 0.3 else 0.9", 3, ["a"]),
    ],
)
def test_unidentified_parameters_are_flagged(probability, count, unidentified):
    text = f"param a = 0.4\nparam b = 0.6\n{format_table('k', [count])}fit f = d.k ~ binomial(10, {probability})"
    assert run_spec(text).rows[0]["unidentified"] == unidentified


def test_estimates_at_bound_are_flagged():
    result = run_spec(LINK.replace("1, 7", "1, 1"))
    assert result.rows[0]["estimates"] == approx({"b": 0.15, "w": 0})
    assert result.rows[0]["at_bound"] == ["w"] and result.notes == ("At a bound: w.",)
    assert str(result).lower().count("at a bound") == 1


@pytest.mark.parametrize(("declared", "expected"), [(0.1, 0.2), (0.9, 0.8)])
def test_tied_maxima_resolve_to_nearest_initial_value(declared, expected):
    result = run_spec(f"param a = {declared}\n{format_table('k', [16])}fit f = d.k ~ binomial(100, a * (1 - a))")
    assert result.rows[0]["estimates"] == approx({"a": expected}, abs=1e-4)
    assert "Another maximum is equally high" in result.notes[0]


def test_multistart_reports_lower_local_maxima():
    mean = "exp(-((a - 0.1) / 0.2)^2) + 1.5 * exp(-((a - 0.9) / 0.02)^2)"
    result = run_spec(f"param a = 0.1\n{format_table('y', [2])}fit f = d.y ~ normal({mean}, 1)")
    assert result.rows[0]["estimates"] == approx({"a": 0.9}, abs=1e-3)
    assert result.notes[0].endswith(" starts reached the fit shown; the others ended lower.")


def test_multistart_warns_when_few_starts_agree():
    multimodal_mean = "a * (a * 400 % 1) * (1 - a * 400 % 1)"  # 400 local maxima, each higher than the last
    [note] = run_spec(f"param a = 0.1\n{format_table('y', [2])}fit f = d.y ~ normal({multimodal_mean}, 1)").notes
    assert note.startswith("A better fit may exist: only ") and "`--seed`" in note


def test_fit_avoids_undefined_points():
    text = "param a = 0.9\nparam b = 0.9\n" + format_table("c, k", (0, 3), (1, 9))
    text += "fit f = d.k ~ binomial(10, a + b * d.c)"
    assert run_spec(text).rows[0]["estimates"] == approx({"a": 0.3, "b": 0.6}, abs=1e-4)


OUTLIER = "param b = 1 in 0..9\n" + format_table("x, n, k", (1, 600, 600), (30, 1, 0))


@pytest.mark.parametrize(
    "probability",
    [
        "logistic(b * d.x)",
        "1 / (1 + exp(-b * d.x))",
        "exp(b * d.x) / (exp(b * d.x) + 1)",
        "if d.x > 0 then logistic(b * d.x) else 0.5",
    ],
)
def test_outlier_probability_uses_stable_complement(probability):
    """At the maximum, 600 (1 - logistic(b)) = 30, and the outlier's probability is about 1e-38."""
    [row] = run_spec(f"{OUTLIER}fit f = d.k ~ binomial(d.n, {probability})").rows
    assert row["estimates"] == approx({"b": math.log(19)})


def test_probability_rounded_to_zero_raises():
    with pytest.raises(cogspec.SpecError, match="row 2 .* is lost to rounding"):
        run_spec(f"{OUTLIER}fit f = d.k ~ binomial(d.n, sqrt(logistic(b * d.x)))")


def test_fit_without_free_parameters():
    [row] = run_spec(format_table("k", [3]) + "fit f = d.k ~ binomial(10, 0.5)").rows
    assert (row["loglik"], row["free"], row["estimates"]) == (approx(math.log(120 / 1024)), 0, {})


def test_grouped_learner_reads_only_its_group():
    directory = list_shipped_specs()["learner_fit"].parent
    frame = pandas.read_csv(directory / "learner_simulated_ratings.csv")
    frame = frame.drop(frame.index[45:60]).sort_values("trial", kind="stable")  # uneven, and interleaved
    rows = cogspec.load(directory / "learner_fit.cog", tables={"trials": frame}).run("each").rows
    for row in rows[:2]:
        subset = frame[frame.participant == row["at"]["participant"]]
        strength, residuals = np.zeros(2), []
        for cues, food, rating in zip(subset[["A", "B"]].values, subset.food, subset.rating, strict=True):
            residuals.append(rating - cues @ strength)
            strength += row["estimates"]["rate"] * (food - cues @ strength) * cues
        assert row["loglik"] == approx(stats.norm.logpdf(residuals, 0, math.sqrt(np.mean(np.square(residuals)))).sum())
    rates = [row["estimates"]["rate"] for row in rows]
    assert rates == approx([0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6], abs=0.03)  # the generating values


def test_testimony_first_experiment_is_underidentified():
    spec = cogspec.load(list_shipped_specs()["testimony_fit"])
    [row] = spec.run("first_experiment").rows
    [trial_count] = spec.ask("sum(people.n over people where people.experiment = 1)").values
    assert (row["n"], row["free"]) == (trial_count, 7) and len(row["unidentified"]) > 1


DATA = "param p = 0.5\nparam q = 0.5\nfactor k in 1..2\nvar X ~ bernoulli(p)\n"
DATA += format_table("x, y, n, word", (1, 1, 3, "a"), ("NA", 0, 3, "b"), (2, 1, 3, "z"))
BASE_FIT = "fit g = d.y ~ bernoulli(p)\n"


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("fit f = p ~ bernoulli(q)", "must come from the rows of one table"),
        ("fit f = d.x ~ bernoulli(p)", "true or false, but this is 2"),
        ("fit f = d.word ~ normal(p, 1)", "`word`.*`a` is not a number"),
        ("fit f = d.word ~ softmax(a: p, b: q)", "`z` is not among the distribution's states"),
        ("fit f = d.n ~ binomial(2, p)", "count from 0 to 2, but it is 3 in row 1"),
        ("fit f = d.y / 2 ~ binomial(d.n, p)", "but it is 0.5"),
        ("fit f = d.y ~ binomial(d.x, p)", "column `x` of `d` is missing"),
        ("fit f = d.y ~ bernoulli(p / d.x)", "column `x` of `d` is missing"),
        ("fit f = d.y ~ bernoulli(p / k)", "depends on `k`"),
        ("fit f = d.y ~ bernoulli(X)", "`X` is a random variable"),
        ("fit f = d.y ~ bernoulli(p + 2)", "probability must be from 0 to 1"),
        ("fit f = d.y ~ bernoulli(p * (d.word != z))", "row 3 .* has probability 0"),
        ("fit f = d.y ~ noisy_or(p)", "combines edges"),
        ("fit f = d.y ~ beta(1, p)", "must be above 0 and below 1"),
        ("fit f = d.y ~ p", "a distribution is needed"),
        ("fit f = d.n ~ normal(6 * p, q)", "no best fit"),
        ("fit f = d.y ~ bernoulli(p) where p > 0", "not on parameters"),
        ("fit f = d.y ~ bernoulli(p) where d.n > 3", "no rows to score"),
        ("fit f = d.y ~ bernoulli(p) by k", "`by` takes columns"),
        ("fit f = d.y ~ bernoulli((p with f))", "in terms of itself"),
        ("fit f = f with p = 1", "in terms of itself"),
        ("fit f = X with p = 1", "`X` is not a fit"),
        (BASE_FIT + "fit f = g with q = 1", "`q` plays no part"),
        (BASE_FIT + "fit f = g with p = 2", "outside its bounds"),
        (BASE_FIT + "fit h = g with p = 0.2\nfit f = h with p = 0.3", "already set by `h`"),
        (BASE_FIT + "fit f = d.y ~ bernoulli(p) where d.word != a\ncompare f, g", "different rows"),
        (BASE_FIT + "fit f = d.y ~ normal(p, 1)\ncompare f, g", "a density"),
        (BASE_FIT + "fit f = d.n ~ binomial(4, p)\ncompare f, g", "different responses"),
        (BASE_FIT + "compare g, g", "listed twice"),
        (BASE_FIT + "compare g, X", "`X` is not a fit"),
    ],
)
def test_invalid_fit_raises_located_error(statements, message):
    with pytest.raises(cogspec.SpecError, match=message) as exc_info:
        cogspec.loads(DATA + statements).run_all()
    assert exc_info.value.span


def test_invalid_options_raise():
    with pytest.raises(cogspec.SpecError, match="no table called `e`"):
        cogspec.loads(LINK, tables={"e": pandas.DataFrame({"k": [1]})})
    for options in ({"folds": 1}, {"jobs": 0}, {"seed": -1}, {"seed": 0.5}, {"job": 2}):
        with pytest.raises(cogspec.SpecError, match=f"`{next(iter(options))}`"):
            cogspec.loads(LINK).using(**options)
