"""Closed-loop simulation and recovery, against plain Python loops and derived values."""

import itertools
import math
import random

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cogspec
from cogspec.cli.main import main

BANDIT = """
use reinforcement
param rate = 0.3
param beta = 5 in 1..10
param bias = 0.5
table d = "unused.csv"
set arms = {left, right}
let Q = delta_rule(d, arms, d.choice, d.reward, rate, initial: 0.5)
let payoff = if d.choice = right then 0.8 else 0.2
fit learner = d.choice ~ softmax(a: beta * Q[a] for a in arms), d.reward ~ bernoulli(payoff) %(clause)s
fit biased = d.choice ~ categorical(left: bias, right: 1 - bias), d.reward ~ bernoulli(payoff) %(clause)s
"""
LAGGED = """
param p = 0.8
param q = 0.3
table d = "unused.csv"
let previous = if position(d) = 1 then 0 else nth(d.y, d, max(position(d) - 1, 1))
"""


def load_bandit(trial_count, subject_count=1, clause="by d.subject", **columns):
    subjects = np.repeat(np.arange(subject_count), trial_count)
    table = pd.DataFrame({"subject": subjects, "choice": None, "reward": None} | columns)
    return cogspec.loads(BANDIT % {"clause": clause}, tables={"d": table})


def load_lagged(statement, y):
    return cogspec.loads(LAGGED + statement, tables={"d": pd.DataFrame({"trial": range(len(y)), "y": y})})


def simulate_bandit_in_python(trial_count, rng, rate=0.3, beta=5):
    values, choices = [0.5, 0.5], []
    for _ in range(trial_count):
        choice = int(rng.random() < 1 / (1 + math.exp(beta * (values[0] - values[1]))))
        values[choice] += rate * ((rng.random() < (0.2, 0.8)[choice]) - values[choice])
        choices.append(choice)
    return choices


@pytest.mark.parametrize(("trial_count", "subject_count"), [(6, 1), (30, 3)])  # unrolled, and a scan with groups
def test_simulated_learner_agrees_in_distribution_with_a_python_loop(trial_count, subject_count):
    table = load_bandit(trial_count, subject_count).simulate("learner", 1500).to_pandas()
    actual = (table.choice == "right").to_numpy(int).reshape(1500, trial_count)
    rng = random.Random(0)
    expected = np.array([simulate_bandit_in_python(trial_count, rng) for _ in range(6000)])
    for summarize in (lambda x: x.sum(1), lambda x: np.abs(np.diff(x)).sum(1), lambda x: x[:, -1]):
        assert stats.ks_2samp(summarize(actual), summarize(expected), method="asymp").pvalue > 0.01
    assert table.groupby("choice").reward.mean().tolist() == pytest.approx([0.2, 0.8], abs=0.025)


@pytest.mark.parametrize(
    "previous", ["previous", "(if position(d) = 1 then 0 else rows(d)[max(position(d) - 1, 1)].y)"]
)
def test_simulated_markov_chain_has_its_transition_probabilities(previous):
    spec = load_lagged(f"fit f = d.y ~ bernoulli(if {previous} = 1 then p else q)", [None] * 40)
    y = spec.simulate("f", 200).values.reshape(200, 40)
    assert [y[:, 1:][y[:, :-1] == state].mean() for state in (1, 0)] == pytest.approx([0.8, 0.3], abs=0.025)


def test_simulated_autoregression_has_its_stationary_moments():
    y = load_lagged("fit f = d.y ~ normal(p * previous, q)", [None] * 60).simulate("f", 300).values.reshape(300, 60)
    assert y[:, 20:].std() == pytest.approx(0.3 / math.sqrt(1 - 0.8**2), rel=0.04)
    assert np.corrcoef(y[:, 20:-1].ravel(), y[:, 21:].ravel())[0, 1] == pytest.approx(0.8, abs=0.02)


def test_simulated_counts_follow_the_previous_count():
    spec = load_lagged("fit f = d.y ~ binomial(4, q + p * previous / 8)", [None] * 30)
    y = spec.simulate("f", 400).values.reshape(400, 30)
    assert [y[:, 1:][y[:, :-1] == k].mean() for k in (1, 3)] == pytest.approx([1.6, 2.4], abs=0.06)


def test_response_that_selects_a_factor_level_is_simulated_by_elaborating_again():
    text = """
    param p = 0.9
    factor choice in {a, b}
    table d = "unused.csv"
    fit f = d.choice ~ categorical(a: p, b: 1 - p), d.reward ~ bernoulli(if choice = a then 1 else 0)
    """
    design = pd.DataFrame({"choice": ["b"] * 50, "reward": 0})
    table = cogspec.loads(text, tables={"d": design}).simulate("f").to_pandas()
    assert (table.reward == (table.choice == "a")).all()
    assert table.reward.sum() > 35


def test_derived_table_is_simulated_and_recovered():
    text = LAGGED.replace('table d = "unused.csv"', 'table raw = "unused.csv"\ntable d = raw where raw.trial >= 3')
    text += "fit f = d.y ~ normal(previous + p, 0.001)\nfit g = f with p = 0"
    spec = cogspec.loads(text, tables={"raw": pd.DataFrame({"trial": range(7), "y": 9.5})})
    assert spec.simulate("f").values == pytest.approx([0.8, 1.6, 2.4, 3.2], abs=0.01)
    assert spec.recover("f", "g", times=3)["recovery"].rows[0]["rmse"] < 0.002


def test_simulate_command_reports_recorded_columns_that_feed_a_learner(tmp_path, capsys):
    (tmp_path / "unused.csv").write_text("reward,y\n1,0\n0,1\n1,1\n")
    (tmp_path / "a.cog").write_text(LAGGED + "fit f = d.y ~ bernoulli(p * previous * d.reward)")
    assert main(["simulate", str(tmp_path / "a.cog"), "f"]) == 0
    assert "with the recorded `reward`" in capsys.readouterr().err
    (tmp_path / "a.cog").write_text(LAGGED + "fit f = d.y ~ bernoulli(0.1 + 0.8 * p * previous * d.reward)")
    assert "recorded `reward`" in repr(cogspec.load(tmp_path / "a.cog").plot("f", "reward", predictive=True))


def test_environment_is_not_scored():
    choices, rewards = ["left", "right", "right", "right"], [1, 0, 1, 1]
    [row] = load_bandit(4, choice=choices, reward=rewards).run("biased").rows
    assert (row["loglik"], row["n"]) == (pytest.approx(math.log(0.25 * 0.75**3)), 4)


def test_forced_choices_are_kept_and_teach_the_learner():
    spec = load_bandit(3, clause="where d.free = 1", free=[0, 0, 1], choice=["left", "left", None], reward=[1, 1, None])
    choices = spec.simulate("learner", 2000).values.reshape(2000, 3)
    assert (choices[:, :2] == "left").all()
    value = 1 - 0.5 * 0.7**2
    assert (choices[:, 2] == "left").mean() == pytest.approx(1 / (1 + math.exp(-5 * (value - 0.5))), abs=0.03)


def test_formula_response_is_written_back_as_cells():
    spec = load_lagged("fit f = (d.y = 2) ~ bernoulli(if previous = 2 then 0 * p else 1)", [1, 2, 2, 1])
    assert spec.simulate("f").values.tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize("mean", ["d.y", "mean(d.y over d)", "nth(d.y, d, min(position(d) + 1, 5))"])
def test_prediction_that_reads_its_own_or_a_later_response_is_an_error(mean):
    with pytest.raises(cogspec.SpecError, match="reads that response or a later one"):
        load_lagged(f"fit f = d.y ~ normal(p * {mean}, q)", [0.1, 0.4, 0.2, 0.9, 0.5]).simulate("f")


def test_undefined_prediction_is_an_error():
    with pytest.raises(cogspec.SpecError, match="probability must be from 0 to 1"):
        load_lagged("fit f = d.y ~ bernoulli(p + previous)", [0] * 30).simulate("f")


def test_recovery_separates_a_learner_from_a_biased_chooser():
    spec = load_bandit(300, 2)
    results = spec.recover("learner", "biased", times=10, estimates=True)
    assert all(row["correlation"] > 0.5 for row in results["recovery"].rows)
    assert results["confusion"].values[[0, 3]].min() >= 0.9
    table = results["estimates"].to_pandas()
    assert len(table) == 10 * 2 * 3
    bias = table[table.parameter == "bias"]
    assert (bias.recovered - bias.true).abs().max() < 4 * math.sqrt(0.25 / 300)
    assert "learner: rate" in repr(spec.plot_recovery(results["estimates"]))
    assert len(spec.plot_recovery(results["estimates"]).figure().axes) == 3
    [matrix] = spec.plot_recovery(results["confusion"]).figure().axes[0].images
    assert matrix.get_array().ravel().tolist() == results["confusion"].values.tolist()


def test_recovery_keeps_data_sets_apart_under_a_summary_with_its_own_groups():
    # Each row reads the first response of its data set. In one table of all data sets, it would read their sum.
    statement = """
    let first = sum(d.y over d where d.trial = 0 by d.all)
    fit f = d.y ~ normal(if d.trial = 0 then 0 else first + p, if d.trial = 0 then 1 else 0.01)
    """
    design = pd.DataFrame({"trial": range(10), "all": 1, "y": np.linspace(0, 1, 10)})
    [row] = cogspec.loads(LAGGED + statement, tables={"d": design}).recover("f", times=4)["recovery"].rows
    assert row["rmse"] < 0.01


def test_recovery_from_estimates_uses_each_group_estimate():
    spec = load_bandit(4, 2, choice=["left"] + ["right"] * 3 + ["left", "right"] * 2, reward=[0, 1] * 4)
    table = spec.recover("biased", times=3, source="estimates", estimates=True)["estimates"].to_pandas()
    assert table.true.tolist() == pytest.approx([0.25, 0.5] * 3, abs=1e-5)


def test_recovery_draws_from_truncated_priors():
    text = "param m = 1 in 0..900 ~ normal(0.5, 1)\ntable d { y \n 1 \n 2 }\nfit f = d.y ~ normal(m, 1)"
    table = cogspec.loads(text).recover("f", times=500, source="priors", estimates=True)["estimates"].to_pandas()
    assert stats.kstest(table.true, stats.truncnorm(-0.5, np.inf, 0.5).cdf).pvalue > 0.01


def test_recovery_draws_and_fits_a_shared_parameter_once_for_each_data_set():
    spec = load_bandit(5, 2, "by d.subject shared bias")
    table = spec.recover("biased", times=3, estimates=True)["estimates"].to_pandas()
    assert table.true.nunique() == 3
    assert (table.groupby("simulation")[["true", "recovered"]].nunique() == 1).all(axis=None)


def test_predictive_band_has_the_binomial_quantiles():
    [point] = load_lagged("fit f = d.y ~ bernoulli(p)", [0, 1] * 200).plot("f", predictive=True).chart.points
    assert point.band == pytest.approx(stats.binom(400, 0.5).ppf([0.025, 0.975]) / 400, abs=0.012)


def test_predictive_check_feeds_a_learner_its_simulated_responses():
    # The estimates are p = 2/3 and q = 1/2, so P(y = 1) follows the recursion, whatever was observed.
    spec = load_lagged("fit f = d.y ~ bernoulli(if previous = 1 then p else q)", [0, 1, 1, 1, 0, 0, 1])
    expected = itertools.accumulate(range(6), lambda mean, _: mean * 2 / 3 + (1 - mean) / 2, initial=0.5)
    assert [x.y for x in spec.plot("f", "trial", predictive=True).chart.points] == pytest.approx([*expected], abs=0.1)
    with pytest.raises(cogspec.SpecError, match="differs between simulations"):
        spec.plot("f", "previous", predictive=True)


def test_recovery_does_not_depend_on_the_number_of_jobs(monkeypatch):
    monkeypatch.setattr("cogspec.analysis.fitting.optimization.batches._MAX_BATCH_WORK", 5000)
    serial, parallel = (load_bandit(10).using(jobs=jobs).recover("biased", times=30) for jobs in (1, 2))
    assert serial["recovery"].rows == parallel["recovery"].rows


def test_simulated_chain_that_seldom_switches_has_its_switching_rate():
    table = pd.DataFrame({"subject": np.arange(900) % 3, "y": None})
    text = LAGGED + "fit f = d.y ~ bernoulli(if previous = 1 then 1 - q / 30 else q / 30) by d.subject"
    rows = cogspec.loads(text, tables={"d": table}).simulate("f", 300).to_pandas()
    switch_counts = rows.groupby("subject").y.agg(lambda y: np.abs(np.diff(y.to_numpy(int), prepend=0)).sum())
    assert [switch_counts.mean(), switch_counts.var()] == pytest.approx(stats.binom(300, 0.01).stats(), rel=0.2)


def test_missing_cell_that_a_simulated_response_reads_is_an_error():
    table = pd.DataFrame({"x": [1, 1, None, 1] * 10, "y": 0})
    text = LAGGED + "fit f = d.y ~ bernoulli(if previous = 1 then p * d.x else q)"
    with pytest.raises(cogspec.SpecError, match="a value in column `x` of `d` is missing"):
        cogspec.loads(text, tables={"d": table}).recover("f", times=5)
