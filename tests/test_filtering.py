"""Queries whose evidence grows by prefixes, against a numpy forward algorithm and against one query for each prefix."""

import numpy as np
import pytest

import cogspec
from cogspec.errors import SpecError

MODEL = """
set trials = 1..size(d)
param hazard = 0.1
let y[k in trials] = rows(d)[k].outcome
let c[k in trials] = rows(d)[k].choice
var good[t in trials] ~ bernoulli(if t = 1 then 0.5 else if good[t - 1] then 1 - hazard else hazard)
var win[t in trials] ~ bernoulli(if good[t] then 0.8 else 0.2)
"""
WINS = "all(win[k] = y[k] for k in 1..t)"
OUTCOMES = "all(f[k] = y[k] for k in 1..t - 1)"
CUES = """
var cue[t in trials] ~ uniform(1..3)
var f[t in trials] ~ bernoulli(if good[t] then cue[t] / 4 else 0.2)
"""
ARMS = """
var g[t in trials, a in 1..3] ~ bernoulli(if t = 1 then 0.5 else if g[t - 1, a] then 0.9 else hazard)
var f[t in trials] ~ bernoulli(if g[t, c[t]] then 0.8 else 0.2)
factor arm in 1..3
"""
BIAS = "var H ~ uniform({0.2, 0.5, 0.8})\nvar f[t in trials] ~ bernoulli(H)"
VARIANTS = {
    "prediction": ("", "P(win[t] | all(win[k] = y[k] for k in 1..t - 1))"),
    "condition": ("", "P(good[t] | win[k] = y[k] for k in trials if t > k)"),
    "suffix": ("", "P(good[t] | all(win[k] = y[k] for k in trials if k >= t))"),
    "rows": ("", "P(good[t] | all(win[r.trial] = r.outcome for r in d if r.trial <= t))"),
    "negated_any": ("", "P(good[t] | not any(win[k] != y[k] for k in 1..t))"),
    "missing_cells": ("", "P(good[t] | all(win[k] = rows(d)[k].gap for k in 1..t if rows(d)[k].gap != missing))"),
    "named_evidence": (f"let seen[t in trials] = {WINS}", "P(good[t] | seen[t])"),
    "first_state": ("", f"P(good[1] | {WINS})"),
    "fixed_lag": ("", f"P(good[max(t - 2, 1)] and good[t] | {WINS})"),
    "forecast": ("", f"P(good[min(t + 3, size(d))] | {WINS})"),
    "window": ("", "P(good[t] | all(win[k] = y[k] for k in 1..t if k > t - 4))"),
    "reversed_index": ("", "P(good[t] | all(win[t - k] = y[k] for k in 1..t - 1))"),
    "static_hypothesis": (BIAS, f"P(H | {OUTCOMES})"),
    "continuous_hypothesis": ("var H ~ beta(2, 1)\nvar f[t in trials] ~ bernoulli(H)", f"expect(H | {OUTCOMES})"),
    "many_states": (
        "var r[t in trials] ~ proportional(x: (if t = 1 then 1 else exp(-(x - r[t - 1])^2 / hazard))"
        " for x in grid(0.1, 0.9, 12))\nvar f[t in trials] ~ bernoulli(r[t])",
        f"expect(r[t] | {OUTCOMES})",
    ),
    "all_arms": (ARMS, f"P(g[t, arm] | {OUTCOMES})"),
    "one_arm": (ARMS, f"P(g[t, 1] | {OUTCOMES})"),
    "chain_for_each_level": (ARMS, "P(g[t, arm] | all(g[k, arm] or y[k] for k in 1..t))"),
    "current_cue": (CUES, "P(f[t] | cue[t] = c[t], all(f[k] = y[k] and cue[k] = c[k] for k in 1..t - 1))"),
    "two_prefixes": (CUES, f"P(f[t] | all(cue[k] = c[k] for k in 1..t), {OUTCOMES})"),
    "fixed_evidence": (CUES, f"P(f[t] | good[1], all(cue[k] = c[k] for k in trials), {OUTCOMES})"),
    "growing_interventions": (CUES, f"P(f[t] | all(do(cue[k] = c[k]) for k in 1..t), {OUTCOMES})"),
    "late_interventions": (CUES, f"P(f[t] | all(do(cue[k] = c[k]) for k in 1..t - 1), {OUTCOMES})"),
    "factor": (
        "factor noise in {0.1, 0.3}\nvar f[t in trials] ~ bernoulli(if good[t] then 1 - noise else noise)",
        f"P(good[t] | {OUTCOMES})",
    ),
}


def write_trials(path, outcomes):
    choices = np.random.default_rng(1).integers(1, 4, len(outcomes))
    rows = [f"{t},{y},{c},{y if c > 1 else ''}" for t, (y, c) in enumerate(zip(outcomes, choices, strict=True), 1)]
    path.write_text("\n".join(["trial,outcome,choice,gap", *rows]))
    return f'table d = "{path.as_posix()}"\n'


def run_forward_algorithm(outcomes, hazard=0.1):
    """Return the belief in the good state before and after each of `outcomes`."""
    priors, posteriors, belief = [], [], 0.5
    for outcome in outcomes:
        priors.append(belief)
        likelihood = 0.8 if outcome else 0.2
        posteriors.append(belief * likelihood / (belief * likelihood + (1 - belief) * (1 - likelihood)))
        belief = hazard + (1 - 2 * hazard) * posteriors[-1]
    return np.array(priors), np.array(posteriors)


@pytest.mark.parametrize("setting", ["", "with hazard = 0.1"])
def test_long_sequence_agrees_with_the_forward_algorithm(tmp_path, setting):
    outcomes = np.random.default_rng(0).integers(0, 2, 6000)
    text = f"{MODEL}let belief[t in trials] = P(good[t] | {WINS}) {setting}\nquery q = belief"
    values = cogspec.loads(write_trials(tmp_path / "d.csv", outcomes) + text).run("q").values
    assert values == pytest.approx(run_forward_algorithm(outcomes)[1], rel=1e-11)


@pytest.mark.parametrize("name", VARIANTS)
def test_family_agrees_with_one_query_for_each_prefix(tmp_path, name):
    declarations, query = VARIANTS[name]
    table = write_trials(tmp_path / "d.csv", np.random.default_rng(0).integers(0, 2, 30))
    spec = cogspec.loads(f"{table}{MODEL}{declarations}\nlet family[t in trials] = {query}\ndef single(t) = {query}")
    for trial in (1, 2, 17, 30):
        np.testing.assert_allclose(
            *np.broadcast_arrays(*(spec.ask(x).values for x in (f"family[{trial}]", f"single({trial})")))
        )


@pytest.mark.parametrize("bias", ["0.999", "p"])
def test_hypothesis_recovers_after_its_probability_underflows(bias):
    spec = cogspec.loads(f"""
        param p = 0.999
        var H ~ bernoulli(0.5)
        var flip[t in 1..400] ~ bernoulli(if H then {bias} else 1 - {bias})
        let belief[t in 1..400] = P(H | all(flip[k] = (k > 150) for k in 1..t))
        query q = belief
        query log_belief = log(belief[150])
    """)
    log_odds = np.log(999) * np.cumsum(np.where(np.arange(400) < 150, -1, 1))
    assert spec.run("q").values == pytest.approx(np.exp(-np.logaddexp(0, -log_odds)), rel=1e-9, abs=1e-300)
    assert spec.run("log_belief").values == pytest.approx([log_odds[149]])


def test_impossible_evidence_affects_only_the_prefixes_that_include_it():
    spec = cogspec.loads("""
        var X[t in 1..140] ~ bernoulli(if t = 1 then 0.5 else if X[t - 1] then 1 else 0.1)
        let belief[t in 1..139] = P(X[t + 1] | all(X[k] = (k = 20) for k in 1..t))
    """)
    assert spec.ask("belief[19] + belief[20]").values == pytest.approx([1.1])
    with pytest.raises(SpecError, match="is impossible"):
        spec.ask("belief[21]")


@pytest.mark.parametrize("lengths", [(40, 40), (40, 33)])
@pytest.mark.parametrize("belief", ["prior[position(d)]", "predict(position(d))"])
def test_fit_by_group_maximizes_the_likelihood_of_the_forward_algorithm(tmp_path, lengths, belief):
    rng, rows, groups = np.random.default_rng(2), ["subject,outcome,guess"], []
    for subject, length in enumerate(lengths):
        outcomes = (rng.random(length) < np.where(np.arange(length) // 10 % 2, 0.8, 0.2)).astype(int)
        guesses = (rng.random(length) < run_forward_algorithm(outcomes, 0.2)[0]).astype(int)
        rows += [f"{subject},{outcome},{guess}" for outcome, guess in zip(outcomes, guesses, strict=True)]
        groups.append((outcomes, guesses))
    (tmp_path / "d.csv").write_text("\n".join(rows))
    spec = cogspec.loads(f"""table d = "{(tmp_path / "d.csv").as_posix()}"{MODEL}
        def predict(t) = P(good[t] | all(win[k] = rows(d)[k].outcome for k in 1..t - 1))
        let prior[t in trials] = predict(t)
        fit each = d.guess ~ bernoulli({belief}) by d.subject
    """)

    def compute_loglik(outcomes, guesses, hazard):
        priors, _ = run_forward_algorithm(outcomes, hazard)
        return np.log(np.where(guesses, priors, 1 - priors)).sum()

    for row, group in zip(spec.run("each").rows, groups, strict=True):
        assert row["loglik"] == pytest.approx(compute_loglik(*group, row["estimates"]["hazard"]))
        assert row["loglik"] >= max(compute_loglik(*group, hazard) for hazard in np.linspace(0.01, 0.99, 99)) - 1e-9


@pytest.fixture
def unequal_groups(tmp_path):
    """The start of a spec in which `with each` splits a table into groups of 9 and 12 rows."""
    rows = [f"{subject},{t % 2},{1 + t % 3}" for subject, length in enumerate([9, 12]) for t in range(length)]
    (tmp_path / "d.csv").write_text("\n".join(["subject,outcome,choice", *rows]))
    fit = "param p = 0.5\nfit each = d.outcome ~ bernoulli(p) by d.subject\n"
    return f'table d = "{(tmp_path / "d.csv").as_posix()}"{MODEL}{fit}'


@pytest.mark.parametrize(
    ("declarations", "query", "expected"),
    [
        ("", "expect(count(win))", [4.5, 6]),
        ("var X[t in trials] ~ bernoulli(c[t] / 4)", "P(all(X))", [(6 / 64) ** 3, (6 / 64) ** 4]),
        ("var X[t in trials] ~ bernoulli(c[t] / 4)", "P(X[1] | all(X[k] for k in trials if k > 1))", [0.25, 0.25]),
        ("", "P(all(win) | do(all(good)))", [0.8**9, 0.8**12]),
        ("var E ~ noisy_or(0)\nvar X[t in trials] ~ bernoulli(0.5)\nX -> E : 1", "P(not E)", [0.5**9, 0.5**12]),
        (
            "var X[t in trials] ~ bernoulli(if t = size(d) then 1 else 0.5 * X[t + 1])",
            "P(X[1])",
            [0.5**8, 0.5**11],
        ),
    ],
)
def test_plate_has_the_length_of_each_group(unequal_groups, declarations, query, expected):
    spec = cogspec.loads(f"{unequal_groups}{declarations}\nquery q = {query} with each")
    assert spec.run("q").values == pytest.approx(expected)


def test_variable_past_the_end_of_a_group_is_an_error(unequal_groups):
    with pytest.raises(SpecError, match="not among the keys of `good`"):
        cogspec.loads(f"{unequal_groups}query q = P(good[11]) with each").run("q")


def test_undefined_distribution_affects_only_the_prefixes_that_read_it():
    spec = cogspec.loads("""
        var H ~ bernoulli(0.5)
        var X[t in 1..12] ~ bernoulli(if H then 1 / (12 - t) else 0.5)
        let belief[t in {2, 12}] = P(H | all(X[k] for k in 1..t))
    """)
    assert spec.ask("belief[2]").values == pytest.approx([1 / 110 / (1 / 110 + 1 / 4)])


def test_conjugate_beta_posterior_after_each_trial():
    spec = cogspec.loads("""
        var rate ~ beta(2, 1)
        var hits[t in 1..300] ~ binomial(20, rate)
        let estimate[t in 1..300] = expect(rate | all(hits[k] = 7 + k % 3 for k in 1..t))
        query q = estimate
    """)
    trials = np.arange(1, 301)
    assert spec.run("q").values == pytest.approx((2 + np.cumsum(7 + trials % 3)) / (3 + 20 * trials), rel=1e-7)
