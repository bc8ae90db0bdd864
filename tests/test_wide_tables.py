"""Fits of wide tables, as in `d[item] ~ ...`, against the same illustrative data in long form."""

import pytest

import cogspec

DECLARATIONS = """
param slope = 10 in 0..50
param noise = 10 in 1..50
factor item in {low, high}
let x = if item = low then 1 else 2
"""
ROWS = [(1, "a", 15, 45), (2, "a", 25, 35), (3, "b", "", 50), (4, "b", 22, 41), (5, "b", 18, 47)]
WIDE = "subject, group, low, high\n" + "".join("{}, {}, {}, {}\n".format(*row) for row in ROWS)
LONG = "subject, group, item, y\n" + "".join(
    f"{subject}, {group}, low, {low}\n{subject}, {group}, high, {high}\n" for subject, group, low, high in ROWS
)
FIT = "fit f = RESPONSE ~ normal(slope * x, noise)"


def load_wide(statements):
    return cogspec.loads(f"{DECLARATIONS}table d {{\n{WIDE}}}\n{statements.replace('RESPONSE', 'd[item]')}")


def load_long(statements):
    return cogspec.loads(f"{DECLARATIONS}table d {{\n{LONG}}}\n{statements.replace('RESPONSE', 'd.y')}")


@pytest.mark.parametrize(
    "statements",
    [
        FIT,
        f"{FIT} by d.group",
        f"{FIT} where item = high and d.subject > 1",
        "fit f = RESPONSE ~ gamma(slope * x, noise / 10)",
        "fit f = (RESPONSE > 20) ~ bernoulli(logistic(slope / 50 * x))",
    ],
)
def test_wide_fit_equals_long_fit(statements):
    wide, long = (load(statements).using(folds="subject").run("f").rows for load in (load_wide, load_long))
    for key in ("loglik", "n", "held_out"):
        assert [row[key] for row in wide] == pytest.approx([row[key] for row in long], abs=1e-5)


def test_wide_fit_supports_compare_with_and_recover():
    statements = f"{FIT} by d.group\nfit g = f with slope = 20\ncompare f, g\nquery q = slope with f"
    wide, long = load_wide(statements), load_long(statements)
    assert wide.run("compare").rows[1]["p"] == pytest.approx(long.run("compare").rows[1]["p"])
    assert wide.run("q").values == pytest.approx(long.run("q").values)
    wide_row, long_row = (spec.recover("f", times=4)["recovery"].rows[0] for spec in (wide, long))
    assert wide_row["rmse"] == pytest.approx(long_row["rmse"])


def test_wide_fit_groups_by_the_factor():
    spec = load_wide("fit f = RESPONSE ~ normal(slope, noise) by item\nquery q = slope with f")
    assert spec.run("q").values == pytest.approx([20, 43.6])


def test_wide_predictions_are_labelled_by_level():
    rows = load_wide(FIT).predictions("f").rows
    assert [(row["at"]["item"], row["observed"]) for row in rows[3:5]] == [("high", 35), ("high", 50)]


def test_wide_response_outside_support_names_row_and_level():
    with pytest.raises(cogspec.SpecError, match=r"it is 0 in row 4 of `d` .* at item = low"):
        load_wide("fit f = abs(RESPONSE - 22) ~ gamma(slope, 1)").run("f")


def test_prediction_from_another_response_column_is_not_cross_validated():
    spec = load_wide("fit f = RESPONSE ~ normal(slope + d.high, noise)")
    with pytest.raises(cogspec.SpecError, match="depends on that row's response"):
        spec.using(folds=2).run("f")


def test_wide_simulation_fills_each_response_column():
    wide, long = (load(f"{FIT} by d.subject").simulate("f", participants=7) for load in (load_wide, load_long))
    assert wide.to_pandas()[["low", "high"]].to_numpy().ravel() == pytest.approx(long.values)
    with pytest.raises(cogspec.SpecError, match="split the rows"):
        load_wide(f"{FIT} by item").simulate("f", participants=2)


def test_response_that_repeats_a_column_at_each_level_is_an_error():
    with pytest.raises(cogspec.SpecError, match="don't give its level"):
        load_wide("fit f = d.high * x ~ normal(slope, noise)").run("f")
