"""Folds, predictions, `simulate`, `recover` and `design`."""

import csv
import io
import json
import math

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, spatial, stats

import cogspec
from cogspec.cli.main import main

LINK = """param b = 0.3
param w = 0.5
factor c in 0..2
table d {
  c, n, k
  0, 100, 20
  1, 100, 60
}
fit full = d.k ~ binomial(d.n, 1 - (1 - b) * (1 - w)^c)
fit flat = full with w = 0
"""
LINK_WITHOUT_RESPONSES = LINK.replace("20\n", "\n").replace("60\n", "\n")


def run_command(capsys, tmp_path, text, name, *arguments):
    (tmp_path / "s.cog").write_text(text)
    assert main([name, str(tmp_path / "s.cog"), *arguments]) == 0
    out, err = capsys.readouterr()
    assert not err  # no progress bar, since stderr is not a terminal
    return out


def test_one_fold_per_row_equals_leave_one_out(capsys, tmp_path):
    groups = {"a": np.array([1, 2, 4, 7.0]), "b": np.array([3, 5, 6.0])}
    rows = "".join(f"{participant}, {y}\n" for participant, values in groups.items() for y in values)
    text = f"param m = 0 in -9..9\ntable d {{\nwho, y\n{rows}}}\nfit f = d.y ~ normal(m, 2) by d.who\n"
    text += "fit g = f with m = 0\ncompare f, g"
    results = json.loads(run_command(capsys, tmp_path, text, "run", "--folds", "4", "--format", "json"))["results"]
    expected = [stats.norm.logpdf(y, (y.sum() - y) / (len(y) - 1), 2).sum() for y in groups.values()]
    assert [row["held_out"] for row in results["f"]] == approx(expected, abs=1e-4)
    assert [row["held_out"] for row in results["compare"]] == approx(
        [sum(expected), results["compare"][1]["loglik"]], abs=1e-4
    )


def test_predictions_are_on_the_scale_of_the_data():
    rows = cogspec.loads(LINK).predictions("flat").rows
    assert [(row["at"]["c"], row["observed"], row["n"]) for row in rows] == [(0, 0.2, 100), (1, 0.6, 100)]
    assert [row["predicted"] for row in rows] == approx([0.4, 0.4], abs=1e-5)


def test_simulate_output_round_trips_through_fit(capsys, tmp_path):
    arguments = "simulate", "full", "--participants", "200", "--set", "w=0.8"
    out = run_command(capsys, tmp_path, LINK_WITHOUT_RESPONSES, *arguments)
    assert next(csv.reader(io.StringIO(out))) == ["participant", "c", "n", "k"]
    assert (
        out
        == run_command(capsys, tmp_path, LINK_WITHOUT_RESPONSES, *arguments)
        != run_command(capsys, tmp_path, LINK_WITHOUT_RESPONSES, *arguments, "--seed", "1")
    )
    (tmp_path / "d.csv").write_text(out)
    text = LINK[: LINK.index("table")] + 'table d = "d.csv"' + LINK[LINK.index("}\nfit") + 1 :]
    [row] = cogspec.loads(text, folder=tmp_path).run("full").rows
    assert row["n"] == 40_000 and row["estimates"] == approx({"b": 0.3, "w": 0.8}, abs=0.015)


TRIALS = "param p = 0.2\ntable d {\nwho, x, y\na, 1, NA\na, 2, NA\nb, 3, NA\n}\n"


def test_simulated_responses_follow_their_distribution():
    spec = cogspec.loads(
        TRIALS + "fit f = d.y ~ normal(d.x, p) where d.x < 3 by d.who\n"
        "fit g = d.y ~ categorical(up: p, never: 0, down: 1 - p)"
    )
    rows = [row["at"] for row in spec.simulate("f", participants=1000).rows]
    assert [(row["who"], row["x"]) for row in rows[:4]] == [(1, 1), (1, 2), (2, 3), (3, 1)]
    assert {row["y"] for row in rows if row["x"] == 3} == {None}
    assert stats.kstest([(row["y"] - row["x"]) / 0.2 for row in rows if row["x"] < 3], "norm").pvalue > 0.01
    labels = spec.simulate("g", participants=1000).values.tolist()
    assert set(labels) == {"up", "down"} and labels.count("up") / 3000 == approx(0.2, abs=0.025)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        ("fit f = d.x ~ normal(p * rows(d)[1].x, 1)", "reads that response or a later one"),
        ("fit f = d.x / 2 ~ normal(p, 1)", "need a column"),
        ("fit f = d.y ~ bernoulli(p + 1)", "probability must be"),
        ("query f = p", "no fit called `f`"),
    ],
)
def test_simulate_rejects_invalid_fit(fit, message):
    with pytest.raises(cogspec.SpecError, match=message):
        cogspec.loads(TRIALS + fit).simulate("f")


@pytest.mark.parametrize("responses", [("1", "0", "1"), ("", "", "")])
@pytest.mark.parametrize(
    "model",
    [
        "let first = rows(d)[1].y\nlet y = d.y\nfit f = y ~ bernoulli(if first = missing then p else p * y)",
        "let y = d.y\nfit f = d.y ~ bernoulli(if y = missing then p else p * y) where y = missing or y >= 0",
        'table e = "d.csv"\nfit f = d.y ~ bernoulli(p / (1 + count(e.y != missing and e.y = 0 over e)))',
    ],
)
def test_simulation_rejects_a_response_that_is_read_indirectly(tmp_path, model, responses):
    (tmp_path / "d.csv").write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in enumerate(responses)))
    spec = cogspec.loads(f'param p = 0.5\ntable d = "d.csv"\n{model}', folder=tmp_path)
    for operation in (spec.simulate, spec.recover):
        with pytest.raises(cogspec.SpecError, match="reads that response or a later one|need a column"):
            operation("f")


@pytest.mark.parametrize("response", ["up", ""])
def test_simulation_accepts_a_response_column_with_one_value(response):
    text = f"param p = 1\ntable d {{\nx, y\n1, {response}\n2, {response}\n}}\n"
    spec = cogspec.loads(text + "fit f = d.y ~ categorical(up: p, down: 1 - p)")
    assert spec.simulate("f").values.tolist() == ["up", "up"]


@pytest.mark.parametrize("all_columns", [False, True])
def test_simulation_uses_the_estimates_of_a_reused_fit(all_columns):
    text = "param m = 0 in -9..9\ntable d {\nx, y\n4, 0\n6, 0\n}\nfit first = d.x ~ normal(m, 1)\n"
    spec = cogspec.loads(text + "fit second = d.y ~ normal((m with first), 0.001)")
    assert spec.simulate("second", all_columns=all_columns).values == approx([5, 5], abs=0.01)


def test_parameter_recovery_matches_analytic_error():
    """With p uniform, a proportion of n trials has a mean squared error of 1 / 6n."""
    spec = cogspec.loads("param p = 0.5\ntable d {\nk\nNA\n}\nfit f = d.k ~ binomial(10, p)")
    [row] = spec.recover("f", times=1000)["recovery"].rows
    assert row["at"] == {"fit": "f", "parameter": "p"}
    assert (row["bias"], row["rmse"]) == approx((0, math.sqrt(1 / 60)), abs=0.012)
    assert row["correlation"] == approx(math.sqrt(5 / 6), abs=0.02)


def test_model_recovery_confusion_matrix(capsys, tmp_path):
    arguments = "recover", "full", "flat", "--times", "200", "--format", "json"
    results = json.loads(run_command(capsys, tmp_path, LINK_WITHOUT_RESPONSES, *arguments))["results"]
    shares = {tuple(row["at"].values()): row["share"] for row in results["confusion"]}
    # Under `flat`, the statistic is 0 half the time and else chi-square, and BIC requires it to exceed log 200.
    assert shares["flat", "full"] == approx(stats.chi2.sf(math.log(200), 1) / 2, abs=0.025)
    assert shares["full", "full"] > 0.5 and shares["full", "full"] + shares["full", "flat"] == approx(1)


def test_recover_and_design_ignore_state_order():
    text = TRIALS + "fit f = d.y ~ categorical(a: 1, b: 0)\nfit g = d.y ~ categorical(b: 1, a: 0)"
    spec = cogspec.loads(text)
    assert spec.recover("f", "g", times=5)["confusion"].values.tolist() == [1, 0, 0, 1]
    assert spec.design("f", "g").values == approx([1])


def test_design_ranks_levels_without_data():
    rows = cogspec.loads(LINK).design("full", "flat").rows
    assert [row["at"] for row in rows] == [{"c": 2}, {"c": 0}, {"c": 1}]
    expected = [spatial.distance.jensenshannon([p, 1 - p], [0.4, 0.6], 2) ** 2 for p in (0.8, 0.2, 0.6)]
    assert [row["bits"] for row in rows] == approx(expected, abs=1e-4)


def test_design_with_normal_responses():
    spec = cogspec.loads(TRIALS + "fit f = d.y ~ normal(p * d.x, 1)\nfit g = d.y ~ normal(0, 0.3)")
    top = spec.design("f", "g").rows[0]
    first, other = stats.norm(0.6, 1), stats.norm(0, 0.3)
    mixture_entropy = integrate.quad(
        lambda y: -(m := (first.pdf(y) + other.pdf(y)) / 2) * math.log(m), -8, 9, points=[0]
    )[0]
    assert top["at"]["x"] == 3
    assert top["bits"] == approx((mixture_entropy - (first.entropy() + other.entropy()) / 2) / math.log(2), abs=1e-5)
