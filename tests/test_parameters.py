"""Shared parameters, plates of parameters and priors, against closed forms and SciPy. All data are simulated."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

import cogspec
from cogspec.errors import SpecError

CRITICAL_DROP = stats.chi2.ppf(0.95, 1) / 2
NORMAL_MODEL = """
param mu = 0 in -30..30
param sigma = 1 in 0.1..20
fit each = d.y ~ normal(mu, sigma) by d.subject
fit common = each shared sigma
fit pooled = common shared mu
fit single = d.y ~ normal(mu, sigma)
"""
HITS = "table d { condition, hits \n gain, 3 \n loss, 12 }\n"


def format_table(**columns):
    rows = (", ".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    return "table d {\n" + ", ".join(columns) + "\n" + "\n".join(rows) + "\n}\n"


def simulate_groups(counts=(6, 9, 14), seed=0):
    subjects = np.arange(len(counts)).repeat(counts)
    return subjects, np.random.default_rng(seed).normal(subjects, 2).round(3)


def load_groups(text="", **arguments):
    subjects, y = simulate_groups(**arguments)
    return cogspec.loads(format_table(subject=subjects, y=y) + NORMAL_MODEL + text)


def compute_residual_sum(subjects, y):
    return sum(((y[subjects == subject] - y[subjects == subject].mean()) ** 2).sum() for subject in set(subjects))


def test_shared_sd_is_the_pooled_residual_sd_and_bic_charges_it_once():
    subjects, y = simulate_groups()
    sigma = math.sqrt(compute_residual_sum(subjects, y) / len(y))
    spec = load_groups("compare common, each")
    rows, total = spec.run("common").rows, spec.run("compare").rows[0]
    for subject, row in enumerate(rows):
        assert row["estimates"] == pytest.approx({"mu": y[subjects == subject].mean(), "sigma": sigma}, abs=1e-5)
    loglik = -len(y) / 2 * (math.log(2 * math.pi * sigma**2) + 1)
    assert total["free"] == 4
    assert total["bic"] == pytest.approx(math.log(6 * 9 * 14 * 29) - 2 * loglik)
    assert sum(row["bic"] for row in rows) == pytest.approx(total["bic"])


def test_sharing_all_parameters_equals_the_fit_without_by_when_subjects_are_left_out():
    spec = load_groups().using(folds="subject")
    subjects, y = simulate_groups()
    expected = [
        stats.norm.logpdf(y[subjects == subject], y[subjects != subject].mean(), y[subjects != subject].std()).sum()
        for subject in range(3)
    ]
    assert [row["held_out"] for row in spec.run("pooled").rows] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(SpecError, match="needs mu to be `shared`"):
        spec.run("common")


def test_intervals_with_a_shared_parameter_profile_the_joint_likelihood():
    subjects, y = simulate_groups()
    residual_sum, n = compute_residual_sum(subjects, y), len(y)
    for subject, row in enumerate(load_groups().using(intervals=True).run("common").rows):
        own = y[subjects == subject]
        half_width = math.sqrt(residual_sum * math.expm1(2 * CRITICAL_DROP / n) / len(own))
        assert row["intervals"]["mu"] == pytest.approx([own.mean() - half_width, own.mean() + half_width], abs=1e-3)
        for sigma in row["intervals"]["sigma"]:
            ratio = residual_sum / n / sigma**2
            assert n / 2 * (ratio - 1 - math.log(ratio)) == pytest.approx(CRITICAL_DROP, abs=1e-3)


@pytest.mark.parametrize("counts", [(6, 9, 14), (400, 400, 400)])
def test_comparison_of_shared_means_agrees_with_the_f_test(counts):
    subjects, y = simulate_groups(counts, seed=1)
    y = (y - subjects * (1 - 3 / math.sqrt(len(y)))).round(3)
    row = (
        cogspec.loads(format_table(subject=subjects, y=y) + NORMAL_MODEL + "compare pooled, common")
        .run("compare")
        .rows[1]
    )
    expected = stats.f_oneway(*(y[subjects == subject] for subject in range(3))).pvalue
    assert row["df"] == 2
    assert row["method"] == ("bootstrap" if len(y) < 100 else "chi-square")
    assert row["p"] == pytest.approx(expected, rel=0.5 if len(y) < 100 else 0.02)


def test_fit_with_a_shared_parameter_does_not_nest_one_that_varies_it():
    spec = load_groups("fit centered = each with mu = 0 \n compare centered, common")
    assert any("not nested" in note for note in spec.run("compare").notes)


def test_shared_slope_of_a_logistic_model_matches_joint_optimization():
    rng = np.random.default_rng(2)
    subjects, x = np.arange(5).repeat(4), np.tile([-1, 0, 1, 2], 5)
    hits = rng.binomial(20, 1 / (1 + np.exp(-rng.normal(size=5)[subjects] - 0.8 * x)))
    expected = optimize.minimize(
        lambda p: -stats.binom.logpmf(hits, 20, 1 / (1 + np.exp(-p[subjects] - p[5] * x))).sum(), np.zeros(6)
    ).x
    text = "param a = 0 in -9..9 \n param b = 0 in -9..9 \n"
    text += "fit f = d.hits ~ binomial(20, logistic(a + b * d.x)) by d.subject shared b"
    rows = cogspec.loads(format_table(subject=subjects, x=x, hits=hits) + text).run("f").rows
    assert [row["estimates"]["a"] for row in rows] == pytest.approx(expected[:5], abs=1e-4)
    assert [row["estimates"]["b"] for row in rows] == pytest.approx([expected[5]] * 5, abs=1e-4)


def test_shared_offset_that_group_means_absorb_is_unidentified():
    spec = load_groups("param c = 0 in -1..1 \n fit f = d.y ~ normal(mu + c, sigma) by d.subject shared c, sigma")
    assert [row["unidentified"] for row in spec.run("f").rows] == [["c", "mu"]] * 3


def test_reused_shared_estimate_counts_once():
    spec = load_groups("fit f = d.y ~ normal(mu, (sigma with common)) by d.subject \n compare f, common")
    assert [row["free"] for row in spec.run("compare").rows] == [4, 4]


def test_shared_fit_is_the_same_with_worker_processes():
    assert load_groups().using(jobs=2).run("common").rows == load_groups().run("common").rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fit f = single shared mu", "no groups to share"),
        ("fit f = each shared d", "is not one"),
        ("fit f = each with mu = 0 shared mu", "not a free parameter"),
        (
            "param t = 0 in -5..5 \n fit f = (d.y > 1) ~ bernoulli(if d.y > t then 0.9 else 0.1) by d.subject shared t",
            "jumps",
        ),
    ],
)
def test_invalid_shared_clause_is_an_error(text, message):
    with pytest.raises(SpecError, match=message):
        load_groups(text).run("f")


def test_plate_elements_are_estimated_set_and_tied_by_name():
    spec = cogspec.loads(
        HITS
        + """param p[c in {gain, loss}] = if c = gain then 0.4 else 0.1
        query gap = p[gain] - p[loss]
        query fitted_gap = p[gain] - p[loss] with f
        fit f = d.hits ~ binomial(20, p[d.condition])
        fit tied = f with p[gain] = p[loss]
        fit chance = f with p = 0.5"""
    )
    assert spec.run("f").rows[0]["estimates"] == pytest.approx({"p[gain]": 0.15, "p[loss]": 0.6}, abs=1e-6)
    assert spec.run("tied").rows[0]["estimates"] == pytest.approx({"p[loss]": 15 / 40}, abs=1e-6)
    assert spec.run("chance").rows[0]["loglik"] == pytest.approx(stats.binom.logpmf([3, 12], 20, 0.5).sum())
    assert spec.run("fitted_gap").rows[0]["value"] == pytest.approx(-0.45, abs=1e-6)
    assert spec.at(**{"p[loss]": 0.3}).run("gap").rows[0]["value"] == pytest.approx(0.1)


def test_plate_with_two_indices_is_in_row_major_order():
    spec = cogspec.loads("param w[i in 1..2, j in 1..3] = 10 * i + j in 0..30 \n factor k in 1..3 \n query q = w[2, k]")
    assert list(spec.parameters)[:4] == ["w[1,1]", "w[1,2]", "w[1,3]", "w[2,1]"]
    assert spec.run("q").values.tolist() == [21, 22, 23]


def test_beta_prior_gives_the_posterior_mode_and_the_unpenalized_loglik():
    text = "param p[c in {gain, loss}] = 0.5 ~ beta(3, 5) \n fit f = d.hits ~ binomial(20, p[d.condition])"
    result = cogspec.loads(HITS + text).run("f")
    assert list(result.rows[0]["estimates"].values()) == pytest.approx([5 / 26, 14 / 26], abs=1e-6)
    assert result.rows[0]["loglik"] == pytest.approx(stats.binom.logpmf([3, 12], 20, [5 / 26, 14 / 26]).sum(), abs=1e-5)
    assert "MAP" in result.notes[0]


@pytest.mark.parametrize(("clause", "expected"), [("", [4 / 22, 13 / 22]), ("shared p", [16 / 42] * 2)])
def test_prior_applies_to_each_group_and_once_to_a_shared_parameter(clause, expected):
    text = f"param p = 0.5 ~ beta(2, 2) \n fit f = d.hits ~ binomial(20, p) by d.condition {clause}"
    assert [row["estimates"]["p"] for row in cogspec.loads(HITS + text).run("f").rows] == pytest.approx(
        expected, abs=1e-6
    )


def test_normal_prior_gives_the_conjugate_interval_and_no_likelihood_ratio_test():
    spec = load_groups("param m = 0 in -9..9 ~ normal(0, 0.5) \n fit f = d.y ~ normal(m, 2) \n compare f, single")
    y = simulate_groups()[1]
    precision = len(y) / 4 + 4
    expected = stats.norm.interval(0.95, y.sum() / 4 / precision, precision**-0.5)
    assert spec.using(intervals=True).run("f").rows[0]["intervals"]["m"] == pytest.approx(expected, abs=1e-3)
    assert "chi2" not in spec.run("compare").rows[1]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("param p = 0.5 ~ bernoulli(0.5)", "must be continuous"),
        ("param p = 0.5 ~ beta(0.5, 2)", "infinite at 0"),
        ("param p = 0.5 ~ beta(2, 0.9)", "infinite at 1"),
        ("param p = 0.5 in -1..1 ~ gamma(2, 2)", "bounds extend to -1"),
        ("param m = 0.5 \n param p = 0.5 ~ normal(m, 1)", "finite constants"),
        ("param p[i in 1..3000] = 0.5", "limit is 2,000"),
        ("param p[i in {}] = 0.5", "no elements"),
    ],
)
def test_invalid_declaration_is_an_error(declaration, message):
    with pytest.raises(SpecError, match=message):
        cogspec.loads(f"{HITS}{declaration}\nfit f = d.hits ~ binomial(20, p)").run("f")


def load_simplex(concentration=1, text=""):
    counts = {"x": [30, 5], "y": [12, 20], "z": [8, 0]}
    rows = [(subject, key) for key, pair in counts.items() for subject, n in enumerate(pair) for _ in range(n)]
    return cogspec.loads(
        format_table(subject=[row[0] for row in rows], choice=[row[1] for row in rows])
        + f"""set dims = {{x, y, z}}
        param a[k in dims] = 1 / size(dims) ~ dirichlet(k: {concentration} for k in dims)
        query first = a[x]
        fit f = d.choice ~ categorical(k: a[k] for k in dims)
        fit each = d.choice ~ categorical(k: a[k] for k in dims) by d.subject
        fit pooled = each shared a
        fit equal = f with a = 1 / 3
        {text}"""
    )


@pytest.mark.parametrize("concentration", [1, 3])
@pytest.mark.parametrize("name", ["f", "pooled"])
def test_simplex_estimate_is_the_mode_of_the_dirichlet_posterior(name, concentration):
    modes = np.array([35, 32, 8]) + concentration - 1
    row = load_simplex(concentration).run(name).rows[0]
    assert list(row["estimates"].values()) == pytest.approx(modes / modes.sum(), abs=1e-5)
    assert not row["unidentified"]


def test_simplex_element_reaches_zero():
    row = load_simplex().run("each").rows[1]
    assert list(row["estimates"].values()) == pytest.approx([0.2, 0.8, 0], abs=1e-6)
    assert (row["free"], row["at_bound"]) == (2, ["a[z]"])


def test_simplex_intervals_and_test_are_those_of_the_multinomial():
    spec, counts = load_simplex(text="compare equal, f"), np.array([35, 32, 8])
    intervals = spec.using(intervals=True).run("f").rows[0]["intervals"]
    for count, endpoints in zip(counts, intervals.values(), strict=True):
        drops = stats.binom.logpmf(count, 75, count / 75) - stats.binom.logpmf(count, 75, endpoints)
        assert drops == pytest.approx([CRITICAL_DROP] * 2, abs=2e-3)
    row, expected = spec.run("compare").rows[1], stats.power_divergence(counts, lambda_=0)
    assert (row["df"], row["method"]) == (2, "chi-square")
    assert row["chi2"] == pytest.approx(expected.statistic)


def test_simplex_is_recovered_from_its_prior():
    for row in load_simplex(2).recover("f", times=30, source="priors")["recovery"].rows:
        assert row["correlation"] > 0.9 and abs(row["bias"]) < 0.03


def test_simplex_values_must_sum_to_one():
    spec = load_simplex(text="query q = a[x] with a[x] = 0.5 \n query r = a[x] with a[z] = 0")
    assert spec.at(**{"a[x]": 0.5, "a[y]": 1 / 6}).run("first").values[0] == pytest.approx(0.5)
    assert spec.run("r").values[0] == pytest.approx(0.5)
    for compute in (lambda: spec.at(**{"a[x]": 0.5}), lambda: spec.function("first")(**{"a[x]": [0.1, 0.2]})):
        with pytest.raises(SpecError, match="must sum to 1"):
            compute()
    with pytest.raises(SpecError, match="or some of them to 0"):
        spec.run("q")
