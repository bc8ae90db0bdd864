"""Tests of `nth` and of stdlib/reinforcement.cog, against plain loops on simulated data."""

import numpy as np
import pandas as pd
import pytest

import cogspec
from cogspec.cli.main import main

OPTIONS = ["left", "middle", "right"]
HEADER = """
use reinforcement
table d = "d.csv"
set arms = {left, middle, right}
param rate = 0.3
param other = 0.6
"""
LAYOUT = "cue: d.cue, cues: 1..2, reset: d.trial = 21"


def make_trials():
    """Return three interleaved participants with unequal numbers of trials, some of which are missed."""
    random = np.random.default_rng(5)
    rows = [(subject, trial) for trial in range(1, 41) for subject in (1, 2, 3) if trial <= 46 - 6 * subject]
    trials = pd.DataFrame(rows, columns=["subject", "trial"])
    trials["cue"] = random.integers(1, 3, len(trials))
    trials["choice"] = random.choice(OPTIONS, len(trials))
    trials["reward"] = random.normal(size=len(trials)).round(2)
    trials.loc[(random.random(len(trials)) < 0.15) | (trials.index == 0), ["choice", "reward"]] = None
    return trials


def run_loop(trials, initial, update):
    """Return the state before each of `trials`, in which `update(state, chosen, reward)` gives the next one."""
    states, history = {}, []
    for row in trials.itertuples():
        key = row.subject, row.cue, row.trial >= 21
        history.append(states.setdefault(key, np.array(initial, float)))
        if not pd.isna(row.choice):
            states[key] = update(states[key], np.array(OPTIONS) == row.choice, row.reward)
    return np.array(history)


def update_delta_rule(values, chosen, reward):
    return values + 0.3 * chosen * (reward - values)


def update_two_rates_with_forgetting(values, chosen, reward):
    learned = values + np.where(2 * reward >= values, 0.3, 0.6) * (2 * reward - values)
    return np.where(chosen, learned, 0.9 * values + 0.1 * 0.5)


def update_rates_by_outcome(values, chosen, reward):
    return values + (0.3 if reward > 0 else 0.6) * chosen * (reward - values)


def update_win_stay_lose_shift(_, chosen, reward):
    return np.where(chosen, 0.8, 0.1) if reward > 0 else np.where(chosen, 0.1, 0.45)


def update_pearce_hall(state, chosen, reward):
    values, associability = state
    delta = reward - values
    return np.where(chosen, [values + 0.3 * associability * delta, 0.6 * abs(delta) + 0.4 * associability], state)


PEARCE_HALL = f"pearce_hall learner(d, arms, d.choice, d.reward, rate, other, {LAYOUT})\nlet state = learner."
LEARNERS = {
    "delta_rule": (f"delta_rule(d, arms, d.choice, d.reward, rate, {LAYOUT})", [0] * 3, update_delta_rule),
    "two_rates_with_forgetting": (
        f"delta_rule(d, arms, d.choice, 2 * d.reward, rate, other, forgetting: 0.1, initial: 0.5, {LAYOUT})",
        [0.5] * 3,
        update_two_rates_with_forgetting,
    ),
    "rates_by_outcome": (
        f"delta_rule(d, arms, d.choice, d.reward, if d.reward > 0 then rate else other, {LAYOUT})",
        [0] * 3,
        update_rates_by_outcome,
    ),
    "choice_kernel": (
        f"choice_kernel(d, arms, d.choice, rate, {LAYOUT})",
        [0] * 3,
        lambda trace, chosen, _: 0.7 * trace + 0.3 * chosen,
    ),
    "win_stay_lose_shift": (
        f"win_stay_lose_shift(d, arms, d.choice, d.reward > 0, rate, {LAYOUT})",
        [1 / 3] * 3,
        update_win_stay_lose_shift,
    ),
    "value": (None, [[0] * 3, [1] * 3], update_pearce_hall),
    "associability": (None, [[0] * 3, [1] * 3], update_pearce_hall),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_is_a_scan_that_agrees_with_plain_loop(name, tmp_path, capsys):
    call, initial, update = LEARNERS[name]
    trials = make_trials()
    trials.to_csv(tmp_path / "d.csv", index=False)
    learner = f"let state = {call}" if call else PEARCE_HALL + name
    (path := tmp_path / "m.cog").write_text(
        f"{HEADER}{learner}\n"
        "fit free = d.choice ~ softmax_with_lapses(state, 2, 0.1) by d.subject\n"
        f"fit fixed = free with rate = 0.3{', other = 0.6' * ('other' in learner)}\n"
    )
    states = run_loop(trials, initial, update)
    weights = np.exp(2 * (states if call else states[:, int(name == "associability")]))
    expected = (0.9 * weights / weights.sum(axis=1, keepdims=True) + 0.1 / 3)[trials.choice.notna()]
    predictions = cogspec.load(path).predictions("fixed").rows
    predictions.sort(key=lambda row: (row["at"]["trial"], row["at"]["subject"]))
    assert [row["predicted"] for row in predictions] == pytest.approx(expected.ravel().tolist())
    assert main(["run", str(path), "--only", "free", "--dump-ir"]) == 0
    assert "Scan(" in capsys.readouterr().out


def load_learner(rows, arguments=""):
    table = "\n".join(["table d {", "choice, reward", *rows, "}"])
    learner = f"let Q = delta_rule(d, 1..2, d.choice, d.reward, 0.5{arguments})"
    return cogspec.loads(f"use reinforcement\n{table}\n{learner}\nquery q = Q[1]")


def test_missing_reward_is_an_error_unless_feedback_is_false():
    rows = ["1, 1", "1, NA", "1, 1", "2, 0"]
    assert load_learner(rows, ", feedback: d.reward != missing").run("q").values.tolist() == [0, 0.5, 0.5, 0.75]
    with pytest.raises(cogspec.SpecError, match="missing"):
        load_learner(rows).run("q")


def test_choice_outside_options_is_an_error():
    with pytest.raises(cogspec.SpecError, match="the choice -1 is not an option"):
        load_learner(["1, 1", "-1, 0", "2, 1"]).run("q")


def test_softmax_with_lapses_does_not_overflow():
    text = "use reinforcement\nlet v[a in 1..2] = a\nvar X ~ softmax_with_lapses(v, 5000, 0.2)\nquery q = P(X)"
    assert cogspec.loads(text).run("q").values == pytest.approx([0.1, 0.9])


ROWS = """
factor dose in {low, high}
param m = 1 in 0..9
table d {
  id, subject, dose, y
  a, 1, low, 1
  b, 2, high, 2
  c, 1, high, 4
}
table late = d where d.y > 1
fit each = d.y ~ normal(m, 1) by d.subject
"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("nth(2 * d.y, d, 3)", [8]),
        ("if position(d) = 1 then 0 else nth(d.y, d, position(d) - 1)", [0, 1, 2]),
        ("(if position(d) = 1 then 0 else nth(d.y, d, position(d) - 1)) with each", [0, 0, 1]),
        ("nth(m * d.y, d, 1) with each", [2.5, 4]),
        ("nth(dose = high, d, 2)", [1]),
        ("nth(d.y, late, 1)", [2]),
        ("nth(d.y, d, 1) with d = c", [1]),
    ],
)
def test_nth_evaluates_expression_in_another_row(expression, expected):
    assert cogspec.loads(f"{ROWS}query q = {expression}").run("q").values == pytest.approx(expected, abs=1e-5)


def test_nth_rejects_a_column_of_a_derived_table_in_the_rows_of_its_parent():
    with pytest.raises(cogspec.SpecError, match="rows of `d`, but reads `late`"):
        cogspec.loads(f"{ROWS}query q = nth(late.y, d, 1)").run("q")


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("nth(d.y, d, 4)", "the position of a row of `d`"),
        ("nth(d.y, d, 2) with each", "beyond the group's last row"),
        ("nth(d.y, 3, 1)", "a table is needed"),
        ("nth(d, d, 1)", "takes a number, a label or a set"),
    ],
)
def test_invalid_nth_reports_error(expression, message):
    with pytest.raises(cogspec.SpecError, match=message):
        cogspec.loads(f"{ROWS}query q = {expression}").run("q")
