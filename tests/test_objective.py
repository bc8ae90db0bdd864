"""Fits by group on both back ends, against likelihoods that are written out in numpy. All data are simulated."""

import numpy as np
import pandas
import pytest
from pytest import approx
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp

import cogspec
from cogspec.backend.executable import Executable
from cogspec.compiler.distributions.log_odds import LogOddsBinomial
from cogspec.ir.builder import make_parameter
from cogspec.ir.derivatives import build_gradients

TABLE = 'table d = "d.csv"\n'
LEARNER = """
param alpha = 0.3
param beta = 3 in 0..20
let Q[t in 0..size(d), s in 1..12] = if t = 0 then 0.5 else
  Q[t - 1, s] + (rows(d)[t].stimulus = s) * alpha * (rows(d)[t].reward - Q[t - 1, rows(d)[t].stimulus])
fit each = d.choice ~ bernoulli(logistic(beta * (Q[position(d) - 1, d.stimulus] - 0.5))) by d.subject
"""


@pytest.fixture(params=["numpy", "llvm"])
def backend(request, monkeypatch):
    if request.param == "llvm":
        pytest.importorskip("llvmlite")
    monkeypatch.setenv("COGSPEC_BACKEND", request.param)


def load_spec(text, frame):
    return cogspec.loads(TABLE + text, tables={"d": frame})


def predict_learner(frame, alpha, beta):
    values, probabilities = np.full(13, 0.5), []
    for stimulus, reward in zip(frame.stimulus, frame.reward, strict=True):
        probabilities.append(expit(beta * (values[stimulus] - 0.5)))
        values[stimulus] += alpha * (reward - values[stimulus])
    return np.array(probabilities)


def compute_bernoulli_loglik(responses, probabilities):
    return np.log(np.where(responses, probabilities, 1 - probabilities)).sum()


def simulate_learners(trial_counts):
    """Return the trials of all subjects, interleaved."""
    rng, frames = np.random.default_rng(0), []
    for subject, count in enumerate(trial_counts):
        stimuli = rng.integers(1, 13, count)
        rewards = (rng.random(count) < np.where(stimuli % 2, 0.85, 0.15)).astype(int)
        frame = pandas.DataFrame({"subject": subject, "stimulus": stimuli, "reward": rewards})
        frames.append(frame.assign(choice=(rng.random(count) < predict_learner(frame, 0.4, 6)).astype(int)))
    return pandas.concat(frames).sort_index(kind="stable").reset_index(drop=True)


def test_groups_of_unequal_length_reach_their_own_maxima():
    frame = simulate_learners([600, 580, 110, 100, 30, 1])
    spec = load_spec(LEARNER, frame)
    predictions = np.array([row["predicted"] for row in spec.predictions("each").rows])
    for row, (_, own) in zip(spec.run("each").rows, frame.groupby("subject"), strict=True):

        def compute_loss(point, own=own):
            return -compute_bernoulli_loglik(own.choice, predict_learner(own, *point))

        assert predictions[own.index] == approx(predict_learner(own, **row["estimates"]))
        assert row["loglik"] == approx(-compute_loss(row["estimates"].values()))
        assert row["loglik"] >= -minimize(compute_loss, [0.4, 6], bounds=[(0, 1), (0, 20)]).fun - 1e-6


def test_learner_is_independent_of_other_subjects(backend):
    frame = simulate_learners([70, 66, 68])
    together = load_spec(LEARNER, frame).run("each").rows[1]
    [alone] = load_spec(LEARNER, frame[frame.subject == 1]).run("each").rows
    assert together["estimates"] == approx(alone["estimates"], abs=1e-6)


def test_fixed_point_is_solved_for_each_group(backend):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame({"subject": np.arange(4).repeat(20), "x": rng.random(80)})
    frame["y"] = frame.x / (1 - (frame.subject + 1) / 10) + rng.normal(0, 0.1, 80)
    text = """
    param gain = 0.2 in 0..0.8
    let level = fixpoint(v = 0, d.x + gain * v)
    fit each = d.y ~ normal(level, 0.1) by d.subject
    """
    for row, (_, own) in zip(load_spec(text, frame).run("each").rows, frame.groupby("subject"), strict=True):
        slope = own.x @ own.y / (own.x @ own.x)  # of the solution, x / (1 - gain)
        assert row["estimates"]["gain"] == approx(1 - 1 / slope, abs=1e-5)


def test_underflowing_data_terms_are_recomputed_for_each_group(backend):
    distances = np.array([1000, 1001, 1002, 1003.0])
    frame = pandas.DataFrame({"subject": [1, 1, 2, 2], "near": distances, "far": distances + [1, 2, 3, 1]})
    text = """
    param bias = 0.5 in 0.1..0.9
    let weight = bias * exp(0 - d.near)
    fit each = 1 + 0 * d.near ~ bernoulli(weight / (weight + exp(0 - d.far))) by d.subject
    """
    for row, (_, own) in zip(load_spec(text, frame).run("each").rows, frame.groupby("subject"), strict=True):
        logs = np.array([np.log(0.9) - own.near, -own.far])
        assert row["loglik"] == approx((logs[0] - logsumexp(logs, axis=0)).sum())


def test_probability_near_underflow_has_a_finite_loglik(backend):
    text = "param slope = 1 in 1..2\nfit all = d.y ~ bernoulli(logistic(slope * d.x))"
    assert load_spec(text, pandas.DataFrame({"x": [-700], "y": [1]})).run("all").rows[0]["loglik"] == approx(-700)


def test_threshold_inside_a_recurrence_is_profiled():
    rng = np.random.default_rng(0)
    inputs = rng.random(80).round(3)

    def sum_inputs(threshold):
        return np.cumsum(inputs * (inputs > threshold))

    responses = sum_inputs(0.6) + rng.normal(0, 0.05, 80)
    text = """
    param threshold = 0.1
    let total[t in 0..size(d)] = if t = 0 then 0 else
      if total[t - 1] + rows(d)[t].x > total[t - 1] + threshold then total[t - 1] + rows(d)[t].x else total[t - 1]
    fit all = d.y ~ normal(total[position(d)], 0.05)
    """
    [row] = load_spec(text, pandas.DataFrame({"x": inputs, "y": responses})).run("all").rows
    assert sum_inputs(row["estimates"]["threshold"]) == approx(sum_inputs(0.6))
    assert not row["unidentified"]


@pytest.mark.parametrize("count", [15, 40])
def test_many_parameters_match_least_squares(backend, count):
    rng = np.random.default_rng(0)
    scales = 10 ** rng.uniform(-2, 2, count)
    design = (rng.normal(size=(200, count)) + rng.normal(size=(200, 1))) * scales
    responses = design @ (rng.normal(size=count) / scales) + rng.normal(size=200)
    frame = pandas.DataFrame(design).add_prefix("x").assign(y=responses)
    text = "".join(f"param b{index} = 0 in -1000..1000\n" for index in range(count))
    mean = " + ".join(f"b{index} * d.x{index}" for index in range(count))
    [row] = load_spec(f"{text}fit all = d.y ~ normal({mean}, 1)", frame).run("all").rows
    estimates = np.array([row["estimates"][f"b{index}"] for index in range(count)])
    assert estimates * scales == approx(np.linalg.lstsq(design, responses)[0] * scales, abs=1e-4)


def test_parameter_for_each_item_is_its_proportion(backend):
    successes = np.arange(40) % 11
    frame = pandas.DataFrame({"item": np.arange(40).repeat(10), "y": (np.arange(10) < successes[:, None]).ravel() * 1})
    text = "".join(f"param p{index} = 0.5\n" for index in range(40))
    arms = "".join(f"  {index}: p{index}\n" for index in range(40))
    [row] = load_spec(f"{text}fit all = d.y ~ bernoulli(cases(d.item) {{\n{arms}}})", frame).run("all").rows
    assert [row["estimates"][f"p{index}"] for index in range(40)] == approx(successes / 10, abs=1e-5)
    assert len(row["at_bound"]) == np.isin(successes, [0, 10]).sum()


@pytest.mark.parametrize("cell", ["rows(d)[position(d) + 1].x", 'rows(d)[position(d) + 1]["x"]'])
def test_row_index_past_a_group_is_an_error(cell):
    frame = pandas.DataFrame({"subject": [1, 1, 2, 2, 2], "x": [1, 2, 3, 4, 5], "y": [2, 0, 4, 5, 0]})
    text = f"param w = 0.5 in 0..2\nfit each = d.y ~ normal(w * {cell}, 1) {{}} by d.subject"
    with pytest.raises(cogspec.SpecError, match="there is no member 3 in a set of 2"):
        load_spec(text.format(""), frame).run("each")
    rows = load_spec(text.format("where d.y > 0"), frame).run("each").rows
    assert [row["estimates"]["w"] for row in rows] == approx([1, 1])


def test_two_learners_that_read_different_parameters_reach_the_maximum():
    rng, rows = np.random.default_rng(1), []

    def update_states(values, traces, choice, reward, rate, kernel_rate):
        values[choice] += rate * (reward - values[choice])
        traces += kernel_rate * (np.eye(2)[choice] - traces)

    for subject in range(10):
        values, traces = np.zeros(2), np.zeros(2)
        for trial in range(150):
            choice = int(rng.random() < expit(np.diff(3 * values + traces)[0]))
            rows.append((subject, choice, int(rng.random() < (0.8 if choice == trial // 25 % 2 else 0.2))))
            update_states(values, traces, choice, rows[-1][2], 0.4, 0.3)
    text = """use reinforcement
param rate = 0.3
param beta = 2 in 0..10
param kernel_rate = 0.3
param kernel_beta = 1 in 0..10
let Q = delta_rule(d, {0, 1}, d.choice, d.reward, rate)
let K = choice_kernel(d, {0, 1}, d.choice, kernel_rate)
fit each = d.choice ~ softmax(a: beta * Q[a] + kernel_beta * K[a] for a in {0, 1}) by d.subject
"""
    results = load_spec(text, pandas.DataFrame(rows, columns=["subject", "choice", "reward"])).run("each").rows
    for subject in (0, 9):

        def compute_loss(point, subject=subject):
            (rate, beta, kernel_rate, kernel_beta), values, traces, loss = point, np.zeros(2), np.zeros(2), 0
            for _, choice, reward in rows[150 * subject : 150 * (subject + 1)]:
                logits = beta * values + kernel_beta * traces
                loss += np.logaddexp(*logits) - logits[choice]
                update_states(values, traces, choice, reward, rate, kernel_rate)
            return loss

        estimates = list(results[subject]["estimates"].values())
        assert results[subject]["loglik"] == approx(-compute_loss(estimates), abs=1e-9)
        assert results[subject]["loglik"] > -minimize(compute_loss, estimates, bounds=[(0, 1), (0, 10)] * 2).fun - 1e-6


def test_log_odds_give_the_logistic_log_likelihood_and_score(backend):
    logits, node = np.array([-800, -3, 0, 1e-300, 2, 800]), make_parameter("logit", -np.inf, np.inf)
    loglik = LogOddsBinomial().build_loglik([node], [3, 5])
    [(score, information)] = LogOddsBinomial().build_score_and_information([node], [3, 5], ())
    outputs = Executable([loglik, score, *build_gradients(loglik, [node]), information])({node: logits}, len(logits))
    expected_score = 3 - 8 * expit(logits)
    expected = 3 * log_expit(logits) + 5 * log_expit(-logits), expected_score, expected_score
    assert np.array(outputs) == approx(np.array([*expected, 8 * expit(logits) * expit(-logits)]))


@pytest.mark.parametrize("seed", [0, 1])  # the second reuses the machine code of the first
def test_long_learner_has_the_log_likelihood_of_a_loop(seed):
    rng, trial_count = np.random.default_rng(seed), 2101  # the product of this many normalizers would overflow
    data = pandas.DataFrame({"choice": rng.integers(2, size=trial_count), "reward": rng.integers(2, size=trial_count)})
    text = """
        param beta = 0.01 in 0..0.02
        let v[t in 1..size(d)] = if t = 1 then 0 else v[t - 1] + 0.3 * (beta * nth(d.reward, d, t - 1) - v[t - 1])
        fit f = d.choice ~ bernoulli(logistic(v[position(d)]))
    """
    [row] = cogspec.loads(TABLE + text, tables={"d": data}).run("f").rows
    value, expected = 0, 0
    for choice, reward in data.to_numpy().tolist():
        expected += log_expit(value if choice else -value)
        value += 0.3 * (row["estimates"]["beta"] * reward - value)
    assert row["loglik"] == approx(expected, abs=1e-9)


def test_missing_cell_that_a_long_learner_reads_is_reported_without_a_search(monkeypatch):
    monkeypatch.delattr("cogspec.analysis.fitting.fit_result.find_global_maxima")
    data = pandas.DataFrame({"subject": 1, "stimulus": 1, "choice": [0, 1] * 40, "reward": [1, 0, None, 1] * 20})
    with pytest.raises(cogspec.SpecError, match="a value in column `reward` of `d` is missing"):
        cogspec.loads(TABLE + LEARNER, tables={"d": data}).run("each")
