"""`estimate` against exact inference, closed forms and brute force, and its standard errors against simulation."""

import collections
import itertools
import json
import math
import zipfile
from unittest import mock

import numpy as np
import pytest
from reference.mixtures import compute_shared_cluster_probability, generate_mixture
from reference.monte_carlo import compare_engines, force_sampling
from scipy.special import betaln, poch, roots_sh_jacobi

import cogspec
from cogspec.analysis.queries import estimates
from cogspec.cli.main import main
from cogspec.inference.monte_carlo import estimator

SKEWED = "var x ~ gamma(2, 1)\n"  # P(x > t) = (1 + t) exp(-t)
CURVE = SKEWED + "factor t in 1..3\nestimate tail = P(x > t)\n"


def sample_rows(text, seed=0):
    with force_sampling():
        return cogspec.loads(text).using(seed=seed).run("q").rows


def assert_within_error(rows, expected):
    for row, value in zip(rows, np.atleast_1d(expected), strict=True):
        assert abs(row["value"] - value) <= 4 * row["se"] + 1e-12, (row, value)


def list_partitions(item_count):
    strings = [[0]]
    for _ in range(item_count - 1):
        strings = [[*string, label] for string in strings for label in range(max(string) + 2)]
    return strings


def compute_seating_probability(labels, concentration):
    terms = [
        (labels[:index].count(label) or concentration) / (index + concentration) for index, label in enumerate(labels)
    ]
    return math.prod(terms)


def compute_beta_bernoulli_evidence(labels, outcomes, get_prior=lambda _: (1, 1)):
    probability, counts = 1, {}
    for label, outcome in zip(labels, outcomes, strict=False):
        pseudo_counts = counts.setdefault(label, list(get_prior(label))[::-1])
        probability *= pseudo_counts[outcome] / sum(pseudo_counts)
        pseudo_counts[outcome] += 1
    return probability


def test_standard_errors_are_calibrated_on_random_specs():
    counts = collections.Counter()
    scores = [score for seed in range(4, 19) for score in compare_engines(seed, counts)]
    assert counts["sampled"] >= 6 and counts["sampled within 2 se"] >= counts["sampled"] - 2
    assert max(map(abs, scores)) < 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "var x ~ normal(0, 1)\nestimate q = expect(x | x > 6)",
            math.sqrt(2 / math.pi) * math.exp(-18) / math.erfc(6 / 2**0.5),
        ),
        (
            "var r ~ gamma(2, 1)\nvar k[i in 1..3] ~ poisson(r)\n"
            "estimate q = expect(r | all(k[i] = 10 * i for i in 1..3))",
            62 / 4,
        ),
        ("var r ~ exponential(2)\nvar y ~ exponential(r)\nestimate q = expect(r | y = 3)", 2 / 5),
        ("var m ~ lognormal(0, 1)\nvar y ~ normal(log(m), 1)\nestimate q = expect(log(m) | y = 3)", 1.5),
        ("var t ~ student_t(1, 0, 2)\nestimate q = P(t > 2 | t > 0)", 0.5),
        ("var r ~ poisson(3)\nestimate q = P(r = 1 | r < 2)", 0.75),
        ("var w ~ beta(1, 1)\nestimate q = expect(w | weight(3 * w^0.75))", 1.75 / 2.75),
        ("var w ~ beta(0.01, 0.03)\nvar h[i in 1..2] ~ bernoulli(w)\nestimate q = P(h[2] | h[1])", 1.01 / 1.04),
        (
            "set C = 1..3\nvar s ~ dirichlet(c: c for c in C)\nvar d ~ categorical(c: s[c] for c in C)\n"
            "estimate q = expect(s[1] | d = 1)",
            2 / 7,
        ),
        (
            "var o ~ bernoulli(0.2)\nvar x ~ if o then exponential(1) else normal(0, 1)\nestimate q = P(o | x = 1.5)",
            1 / (1 + 4 * math.exp(1.5 - 1.125) / math.sqrt(math.tau)),
        ),
        (
            "var c ~ bernoulli(0.5)\nvar x ~ lognormal(c, 1)\nvar y ~ normal(x, 1)\n"
            "estimate q = expect(y | c, x = 2, y = 3, had(not c))",
            1 + 2 / math.e,
        ),
        (SKEWED + "var y ~ gamma(3, x)\nestimate q = expect(x + y | do(x = 4))", 4.75),
        ("var X[i in 1..10] ~ bernoulli(0.02)\nestimate q = P(X[1] | count(X) = 8)", 0.8),
        (
            "var C ~ bernoulli(1e-9)\nvar D ~ bernoulli(if C then 1 else 0)\n"
            "var E ~ bernoulli(if D then 1 else 1e-9)\nestimate q = P(C | E)",
            0.5,
        ),
    ],
)
def test_estimates_agree_with_closed_forms(text, expected):
    assert_within_error(sample_rows(text), expected)


@pytest.mark.parametrize(
    "question",
    [
        "P(E | C, E, had(not C))",
        "P(E | C, E, had(not C, stability: 0.5))",
        "P(K | E, do(not Q))",
        "entropy(C, Q | E)",
        "P(G[a, b] | X[a])",
    ],
)
def test_estimates_agree_with_queries(question):
    model = """
        var C ~ bernoulli(0.4)
        var Q ~ bernoulli(0.3)
        var E ~ noisy_or(0.2)
        C -> E : 0.7
        Q -| (C -> E) : 0.5
        var K ~ binomial(12, if C then 0.6 else 0.3)
        var G ~ uniform(dags({a, b}))
        var X[n in {a, b}] ~ noisy_or(0.1)
        X[i] -> X[j] : 0.8 * G[i, j] for i in {a, b}, j in {a, b} if i != j
    """
    assert_within_error(sample_rows(f"{model}\nestimate q = {question}"), cogspec.loads(model).ask(question).values)


def test_hierarchical_beta_agrees_with_integration_over_its_hyperparameters():
    """Pure bags favour a small concentration, at which a bag's proportion is often within rounding error of 1."""
    text = """
        var a ~ exponential(1)
        var share[bag in 1..4] ~ beta(a / 2, a / 2)
        var black[bag in 1..4] ~ binomial(6, share[bag])
        estimate q = expect(a | all(black[bag] = 6 * (bag % 2) for bag in 1..4))
    """
    grid = np.linspace(1e-6, 20, 200_001)
    weights = np.exp(-grid) * np.prod([(grid / 2 + k) / (grid + k) for k in range(6)], axis=0) ** 4
    assert_within_error(sample_rows(text), grid @ weights / weights.sum())


def test_nested_query_with_soft_evidence_is_sampled_once():
    text = "var w ~ beta(1, 1)\nvar guess ~ P(w > 0.5 | weight(w))\nestimate q = P(guess)"
    assert_within_error(sample_rows(text), 0.75)


def test_target_may_be_undefined_where_the_evidence_fails():
    text = """
        var A[i in 1..7] ~ bernoulli(0.5)
        var B[i in 1..7] ~ bernoulli(if A[i] then 1 else 0)
        estimate q = expect(1 / prod(B) | prod(A) * prod(B) > 0)
    """
    assert_within_error(sample_rows(text), 1)


def test_coefficient_of_zero_makes_no_cycle():
    text = "var x[i in 1..3] ~ student_t(9, 1 + sum((j < i) * x[j] for j in 1..3), 0.1)\nestimate q = expect(x[3])"
    assert_within_error(sample_rows(text), 4)


def test_crp_is_exact_for_a_few_items():
    spec = cogspec.loads(
        "param a = 0.7 in 0..5\nvar z[i in 1..5] ~ crp(a)\nquery q = P(max(z))\nderive two = P(z[2] = z[4])"
    )
    expected = np.zeros(5)
    for labels in list_partitions(5):
        expected[max(labels)] += compute_seating_probability(labels, 0.7)
    assert spec.run("q").values == pytest.approx(expected)
    assert float(spec.run("two").expressions[0].subs("a", 0.7)) == pytest.approx(1 / 1.7)


@pytest.mark.parametrize("shape", ["1", "c"])  # with the second, the clusters are not exchangeable
def test_crp_mixture_agrees_with_enumeration(shape):
    text = f"""
        var a ~ categorical(0.5: 0.5, 3: 0.5)
        var z[i in 1..6] ~ crp(a)
        var bias[c in 1..6] ~ beta({shape}, 1)
        var feature[i in 1..6] ~ bernoulli(bias[z[i]])
        let events[k in 1..4] = cases(k) {{
          1: z[1] = z[3]
          2: z[6] = 2
          3: a = 3
          4: z[1] = z[2] and feature[6]
        }}
        estimate q[k in 1..4] = P(events[k] | all(feature[i] = i % 2 for i in 1..5))
    """

    def get_prior(label):
        return label + 1 if shape == "c" else 1, 1

    totals = np.zeros(5)
    for a in (0.5, 3):
        for z in list_partitions(6):
            evidence, joint = (compute_beta_bernoulli_evidence(z, [1, 0, 1, 0, 1, 1][:n], get_prior) for n in (5, 6))
            events = [1, z[0] == z[2], z[5] == 1, a == 3, (z[0] == z[1]) * joint / evidence]
            totals += compute_seating_probability(z, a) * evidence * np.array(events)
    assert_within_error(sample_rows(text), totals[1:] / totals[0])


def test_recurrence_on_counts_agrees_with_enumeration():
    outcomes, partitions = [0, 0, 0, 1, 1], list_partitions(5)
    weights = [compute_seating_probability(z, 2) * compute_beta_bernoulli_evidence(z, outcomes) for z in partitions]
    actual = compute_shared_cluster_probability([3, 2], 2, lambda members: betaln(*members + 1))
    assert actual == pytest.approx(np.average([z[0] == z[-1] for z in partitions], weights=weights))


@pytest.mark.parametrize("seed", [0, 1])
def test_large_crp_mixture_agrees_with_a_recurrence_on_counts(seed):
    text, expected = generate_mixture(seed, max_count=12)
    assert_within_error(sample_rows(text), expected)


@pytest.mark.parametrize("scale", [1, 0.9])  # the second is not conjugate
def test_crp_with_several_features_and_a_hyperprior_agrees_with_enumeration(scale):
    text = f"""
        var z[i in 1..5] ~ crp(1)
        var shape ~ categorical(0.5: 0.5, 2: 0.5)
        var rate[c in 1..5, f in 1..3] ~ beta(shape, f)
        var share[c in 1..5] ~ dirichlet(v: v / 2 for v in 1..3)
        var has[i in 1..5, f in 1..3] ~ bernoulli({scale} * rate[z[i], f])
        var color[i in 1..5] ~ categorical(v: share[z[i], v] for v in 1..3)
        let data = all(has[i, f] = (i + f > 4) for i in 1..5, f in 1..3) and all(color[i] = min(i, 3) for i in 1..5)
        estimate q[k in 1..3] = P(if k = 1 then z[1] = z[2] else if k = 2 then z[1] = z[5] else shape = 2 | data)
    """
    totals = np.zeros(4)
    for shape, z in itertools.product((0.5, 2), list_partitions(5)):
        weight = compute_seating_probability(z, 1)
        for items in (np.flatnonzero(np.equal(z, label)) + 1 for label in set(z)):
            colors, prior = np.bincount(items.clip(max=3), minlength=4)[1:], np.arange(1, 4) / 2
            weight *= poch(prior, colors).prod() / poch(prior.sum(), len(items))
            for feature in (1, 2, 3):
                rates, masses = roots_sh_jacobi(6, shape + feature - 1, shape)
                hits = (items + feature > 4).sum()
                weight *= np.average((scale * rates) ** hits * (1 - scale * rates) ** (len(items) - hits), 0, masses)
        totals += weight * np.array([1, z[0] == z[1], z[0] == z[4], shape == 2])
    assert_within_error(sample_rows(text), totals[1:] / totals[0])


def test_crp_finds_clusters_that_differ_in_many_features():
    """Three prototypes, without noise. Each item is 0.1 / 5 * (7 / 12)^15 times as likely to be alone."""
    text = """
        var z[i in 1..18] ~ crp(0.1)
        var rate[c in 1..18, f in 1..15] ~ beta(1, 1)
        var has[i in 1..18, f in 1..15] ~ bernoulli(rate[z[i], f])
        estimate q = P(max(z) = 3 | all(has[i, f] = (i % 3 = f % 3) for i in 1..18, f in 1..15))
    """
    assert sample_rows(text)[0]["value"] > 0.99


def test_relational_crp_model_agrees_with_enumeration():
    text = """
        var z[i in 1..4] ~ crp(1)
        var rate[a in 1..4, b in 1..4] ~ beta(1, 1)
        var link[i in 1..4, j in 1..4] ~ bernoulli(rate[z[i], z[j]])
        estimate q[k in 2..3] = P(z[1] = z[k] | all(link[i, j] = ((i <= 2) = (j <= 2)) for i in 1..4, j in 1..4))
    """
    pairs, partitions = list(itertools.product(range(4), repeat=2)), list_partitions(4)
    links = [int((i < 2) == (j < 2)) for i, j in pairs]
    weights = [
        compute_seating_probability(z, 1) * compute_beta_bernoulli_evidence([(z[i], z[j]) for i, j in pairs], links)
        for z in partitions
    ]
    assert_within_error(sample_rows(text), np.average([[z[0] == z[1], z[0] == z[2]] for z in partitions], 0, weights))


def test_rare_evidence_inside_a_conditional_is_reached():
    text = """
        var C ~ bernoulli(0.5)
        var X[i in 1..12] ~ bernoulli(0.05)
        estimate q = P(X[1] | if C then count(X) = 11 else false)
    """
    assert_within_error(sample_rows(text), 11 / 12)


def test_edges_of_strength_zero_in_a_random_graph_form_no_cycle():
    text = """
        var G ~ uniform(dags({a, b}))
        var X[n in {a, b}] ~ noisy_or(0.3)
        X[m] -> X[n] : 0 * G[m, n] for m in {a, b}, n in {a, b} if m != n
        estimate q = P(X[a] | X[b])
    """
    assert_within_error(sample_rows(text), 0.3)


def test_undefined_nested_query_is_ignored_under_an_intervention():
    text = """
        var C ~ bernoulli(0.3)
        var E ~ bernoulli(if C then 0.9 else 0.2)
        var guess ~ P(C | weight(0.1 + C * P(E | C, do(not C))))
        estimate q = P(C and guess | E, do(guess))
    """
    assert_within_error(sample_rows(text), 0.27 / 0.41)


def test_crp_takes_more_labels_when_it_has_many_clusters():
    text = """
        var z[i in 1..12] ~ crp(4)
        var m[c in 1..12] ~ normal(0, 1)
        var y ~ normal(m[z[12]], 1)
        estimate q = expect(max(z) | y = 1)
    """
    with mock.patch.object(estimator, "_INITIAL_LABEL_COUNT", 3):
        assert_within_error(sample_rows(text), sum(4 / (4 + index) for index in range(12)))


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("estimate q = P(x > 1) - 0.9 * P(x > 1.2)", 2 / math.e - 0.9 * 2.2 * math.exp(-1.2)),
        (
            "estimate inner = P(x > 2)\nvar y ~ exponential(inner^3)\nestimate q = P(y > 10)",
            math.exp(-10 * (3 * math.exp(-2)) ** 3),
        ),
    ],
)
def test_standard_error_covers_correlated_and_nested_queries(statements, expected):
    spec = cogspec.loads(SKEWED + statements)
    rows = [spec.using(seed=seed).run("q").rows[0] for seed in range(30)]
    scores = np.array([(row["value"] - expected) / row["se"] for row in rows])
    assert abs(scores.mean()) < 0.6 and 0.65 < scores.std() < 1.4


def test_rows_reach_the_tolerance_and_depend_only_on_the_seed():
    first, again, other = (cogspec.loads(CURVE).using(seed=seed).run("tail").rows for seed in (1, 1, 2))
    assert_within_error(first, [(1 + t) * math.exp(-t) for t in (1, 2, 3)])
    assert all(0 < row["se"] < 0.005 for row in first) and first == again != other


def test_table_rows_and_parameters_set_the_model():
    text = """
        param rate = 1 in 0..5
        factor shape in 1..2
        table d { shape, y \n 1, 1 \n 2, 3 \n 1, 1 }
        var x ~ gamma(shape, rate)
        var y ~ poisson(x)
        estimate q = expect(x | y = d.y)
    """
    assert_within_error(cogspec.loads(text).run("q", rate=3).rows, [2 / 4, 5 / 4, 2 / 4])


def test_cheap_query_is_exact_and_unseen_event_is_not():
    spec = cogspec.loads(SKEWED + "var C ~ bernoulli(0.3)\nestimate cheap = P(C)\nestimate unseen = P(x > 30)")
    assert spec.run("cheap").rows == [{"at": {}, "value": pytest.approx(0.3), "se": 0}]
    assert spec.run("unseen").rows[0]["value"] == 0 < spec.run("unseen").rows[0]["se"]


@pytest.mark.parametrize(
    ("statements", "code", "fragment"),
    [
        ("estimate e = P(x > 1)\nquery q = e + 1", "unsupported", "only another `estimate`"),
        ("estimate e = P(x > 1)\nclaim q = e > 0", "unsupported", "only another `estimate`"),
        ("estimate e = P(x > 1)\nderive q = e", "unsupported", "only another `estimate`"),
        (
            "param w = 0.5\nestimate e = P(x > w)\ntable d { y \n 1 \n 0 }\nfit q = d.y ~ bernoulli(e)",
            "unsupported",
            "biases",
        ),
        ("query q = P(x > 1)", "unsupported", "write `estimate`"),
        ("var z[i in 1..30] ~ crp(1)\nquery q = P(z[1] = z[2])", "limit", "write `estimate`"),
        ("estimate q = expect(x | x < -1)", "convergence", "is impossible"),
        ("estimate q = expect(x | x = -1)", "convergence", "is impossible"),
        ("var y ~ normal(0, 1)\nestimate q = P(x > 1 | x + y = 1)", "unsupported", "equals a fixed number"),
        ("var y ~ poisson(x - 1)\nestimate q = P(y > 1)", "domain", "can't be negative"),
        ("var t ~ student_t(1, 0, 1)\nestimate q = expect(t)", "convergence", "may not exist"),
        ('estimate q = if P(x > 1) > 0.5 then "yes" else "no"', "type", "must be a number"),
        ("var y ~ normal(x + u, 1)\nvar u ~ normal(y, 1)\nestimate q = P(y > 1)", "cycle", "cycle"),
        ("var y ~ normal(x + u, 1)\nvar u ~ normal(y, 1)\nestimate q = P(x > 1 | y = 1, u = 2)", "cycle", "cycle"),
        ("var z ~ crp(1)\nestimate q = P(z = 1)", "unsupported", "plate"),
        ("var z[i in 1..3] ~ crp(i)\nestimate q = P(z[2] = 1)", "declaration", "one concentration"),
    ],
)
def test_errors_name_the_cause(statements, code, fragment):
    with pytest.raises(cogspec.SpecError) as caught:
        cogspec.loads(SKEWED + statements).run("q")
    assert caught.value.code == code and fragment in str(caught.value) and caught.value.span


def test_degenerate_weights_are_an_error():
    """No move can change one of these variables without the other, so only resampling approaches the evidence."""
    text = """
        var A[i in 1..40] ~ bernoulli(0.5)
        var B[i in 1..40] ~ bernoulli(if A[i] then 1 else 0)
        var E[i in 1..40] ~ bernoulli(if A[i] and B[i] then 0.99 else 0.01)
        estimate q = P(A[1] | all(E))
    """
    with mock.patch.object(estimates, "MAX_SAMPLING_OPERATIONS", 10**8), pytest.raises(cogspec.SpecError) as caught:
        sample_rows(text)
    assert caught.value.code == "convergence" and "degenerate" in caught.value.message


def test_every_format_shows_the_standard_error(tmp_path, capsys):
    (path := tmp_path / "curve.cog").write_text(CURVE + "estimate one = P(x > 1)\nplot tail by t\n")
    for format_name, fragment in {
        "table": "(se 0.00",
        "csv": "value,se",
        "latex": "value & se",
        "json": '"se"',
    }.items():
        assert main(["run", str(path), "--format", format_name]) == 0
        assert fragment in capsys.readouterr().out
    spec = cogspec.load(path)
    point, row = spec.plot("tail").chart.points[0], spec.run("tail").rows[0]
    assert point.band == pytest.approx((row["value"] - 2 * row["se"], row["value"] + 2 * row["se"]))
    spec.report().save(tmp_path / "report.html")
    assert ">se<" in (tmp_path / "report.html").read_text()
    assert main(["run", str(path), "--dump-ir"]) == 0 and "SampledQuery" in capsys.readouterr().out


@pytest.mark.parametrize(("shift", "status"), [(0.005, 0), (0.1, 1)])
def test_pack_reproduces_within_monte_carlo_error(tmp_path, shift, status):
    (tmp_path / "curve.cog").write_text(CURVE)
    cogspec.load(tmp_path / "curve.cog").pack(tmp_path / "original.zip")
    with (
        zipfile.ZipFile(tmp_path / "original.zip") as source,
        zipfile.ZipFile(tmp_path / "shifted.zip", "w") as copy,
    ):
        for name in source.namelist():
            content = source.read(name)
            if name == "results.json":
                recorded = json.loads(content)
                recorded["results"]["tail"][0]["value"] += shift
                content = json.dumps(recorded)
            copy.writestr(name, content)
    assert main(["run", str(tmp_path / "shifted.zip")]) == status


def test_poisson_rate_beyond_the_range_of_integers():
    assert_within_error(sample_rows("var x ~ poisson(1e20)\nestimate q = P(x > 1e20 + 1e10)"), math.erfc(0.5**0.5) / 2)
