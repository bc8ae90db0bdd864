"""Tests of `plot` and `sweep`, with the terminal and matplotlib renderers."""

import io
import math
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import cogspec
from cogspec.cli.main import main

DESIGN = """
param w = 0.5
factor k in {2, 0, 1}
factor role in {sender, reader}
factor day in {first, second}
query y = k * w + (if role = sender then 10 else 0) + (if day = first then 0 else 100)
"""

RATINGS = """
param m = 1 in 0..20
param sd = 1 in 0.1..20
table d {
  who, k, rating, yes, trials, pick
  1, 1, 1, 1, 4, a
  2, 1, 3, 5, 6, b
  1, 2, 2, 2, 5, a
  2, 2, 6, 3, 5, a
}
fit line = d.rating ~ normal(m * d.k, sd)
fit counts = d.yes ~ binomial(d.trials, m / 20)
fit choices = d.pick ~ categorical(a: m / 20, b: 1 - m / 20)
fit each = d.rating ~ normal(m * d.k, 1) by d.who
"""


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run_command(text, command, *arguments):
        (tmp_path / "m.cog").write_text(text, encoding="utf-8")
        return main([command, "m.cog", *arguments]), *capsys.readouterr()

    return run_command


def get_error_bars(axes):
    [bars] = [container for container in axes.containers if hasattr(container, "has_yerr")]
    return np.array([segment[:, 1] for segment in bars.lines[2][0].get_segments()])


def test_plot_maps_factors_to_axis_lines_and_panels():
    figure = cogspec.loads(DESIGN).plot("y", "k", "role", "day").figure()
    first, second = figure.axes
    assert [first.get_title(), second.get_title()] == ["day = first", "day = second"]
    assert (first.get_xlabel(), first.get_ylabel()) == ("k", "y")
    assert [text.get_text() for text in figure.legends[0].texts] == ["sender", "reader"]
    assert second.lines[0].get_xydata().tolist() == [[0, 110], [1, 110.5], [2, 111]]
    assert first.lines[0].get_linestyle() != first.lines[1].get_linestyle()


def test_plot_adds_omitted_factors_without_averaging():
    figure = cogspec.loads(DESIGN).plot("y", "role").figure()
    heights = [bar.get_height() for axes in figure.axes for bar in axes.patches]
    assert sorted(heights) == sorted(k / 2 + r + d for k in range(3) for r in (0, 10) for d in (0, 100))


def test_plot_ignores_redundant_columns():
    plot = cogspec.loads(RATINGS + "query q = d.k * 2").plot("q")
    assert [line.get_xydata().tolist() for line in plot.figure().axes[0].lines] == [[[1, 2], [2, 4]]]


def test_fit_plot_shows_means_standard_errors_and_predictions():
    [axes] = cogspec.loads(RATINGS).plot("line", "d.k").figure().axes
    assert axes.lines[0].get_ydata() == pytest.approx([2, 4], abs=1e-4)  # least squares gives m = 20 / 10
    assert get_error_bars(axes) == pytest.approx(
        np.array([[1, 3], [2, 6]])
    )  # the standard error of two values is half their difference
    assert axes.get_ylabel() == "rating"


def test_fit_plot_pools_counts_into_proportions():
    [axes] = cogspec.loads(RATINGS).plot("counts", "k").figure().axes
    error = math.sqrt(0.6 * 0.4 / 10)
    assert axes.lines[0].get_ydata() == pytest.approx([11 / 20] * 2, abs=1e-4)
    assert get_error_bars(axes)[0] == pytest.approx([0.6 - error, 0.6 + error])


def test_categorical_fit_plot_has_bar_per_state():
    [axes] = cogspec.loads(RATINGS).plot("choices").figure().axes
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([0.75, 0.25], abs=1e-4)


def test_fit_plot_averages_separately_fitted_groups():
    [axes] = cogspec.loads(RATINGS).plot("each").figure().axes
    assert axes.lines[0].get_ydata() == pytest.approx([2, 4], abs=1e-4)  # the slopes are 1 and 3


def test_sweep_is_nan_where_query_is_undefined():
    spec = cogspec.loads("param w = 0.5\nvar X ~ bernoulli(w)\nquery q = w^2 * P(X | X)")
    xs, ys = spec.sweep("q", "w").figure().axes[0].lines[0].get_data()
    assert (xs[0], xs[-1]) == (0, 1)
    assert math.isnan(ys[0])
    assert ys[1:] == pytest.approx(np.square(xs[1:]))


def test_terminal_bar_length_is_proportional_to_value(run_cli):
    status, stdout, _ = run_cli("factor f in {a, b}\nquery q = if f = a then 1 else 0.5\nplot q by f", "run")
    assert status == 0
    assert stdout.endswith(f"q by f\n  a  1.000 {'█' * 48}\n  b  0.500 {'█' * 24}\n")


def test_run_omits_plots_for_csv_and_unselected_results(run_cli):
    text = DESIGN + "query z = 1\nplot y by k"
    assert "y by k" in run_cli(text, "run")[1]
    assert "y by k" not in run_cli(text, "run", "--only", "z")[1] + run_cli(text, "run", "--format", "csv")[1]


def test_terminal_line_spans_both_axes(run_cli):
    _, stdout, _ = run_cli("factor k in 0..2\nquery q = k\nplot q", "plot")
    top, *_, bottom = [line for line in stdout.splitlines() if "┤" in line]
    assert top.startswith("  2┤ ") and top.endswith("●")
    assert bottom.startswith("  0┤●")


@pytest.mark.parametrize("value", ["0", "-3", "1e-300 * k", "1e299 * k", "-k", "log(k)", "1e6 + k / 1e5"])
@pytest.mark.parametrize("by", ["k", "f"])
def test_terminal_plot_of_extreme_values_fits_width(run_cli, value, by):
    text = f'factor k in 0..2\nfactor f in {{a, "{"long " * 30}"}}\nquery q = {value} + 0 * k + 0 * (f = a)'
    status, stdout, _ = run_cli(text, "plot", "q", "--by", by, "f" if by == "k" else "k")
    assert status == 0
    assert max(map(len, stdout.splitlines())) <= 80


@pytest.mark.parametrize(("extension", "signature"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_saved_plot_is_deterministic(run_cli, tmp_path, extension, signature):
    for name in "ab":
        assert run_cli(DESIGN, "sweep", "w * k", "w", "-o", f"{name}.{extension}")[0] == 0
    assert (tmp_path / f"a.{extension}").read_bytes().startswith(signature)
    assert (tmp_path / f"a.{extension}").read_bytes() == (tmp_path / f"b.{extension}").read_bytes()


def test_multiple_plot_files_are_numbered(run_cli):
    _, stdout, _ = run_cli(RATINGS + "plot line\nplot counts by k", "plot", "-o", "fit.svg")
    assert stdout == "Wrote fit-1.svg\nWrote fit-2.svg\n"


def test_plot_labels_are_escaped(tmp_path):
    (tmp_path / "d.csv").write_text("a,b\n$x^$,_hidden\n<b>[red],\x1b[2J\n")
    plot = cogspec.loads('table d = "d.csv"\nquery q = position(d)', folder=tmp_path).plot("q", "a", "b")
    assert {"$x^$", "<b>[red]", "_hidden"} <= set(ElementTree.fromstring(plot._repr_svg_()).itertext())
    assert "<b>[red]" in repr(plot) and "\x1b" not in repr(plot)


def test_terminal_plot_falls_back_to_ascii(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    cogspec.loads(RATINGS).plot("line").show()
    assert b"+---" in stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("plot y by rol", ["plot"], "m.cog:7:1: `y` has no factor or column `rol`"),
        ("plot y by k, k", ["plot"], "`k` is named twice"),
        ("claim c = y > 0\nplot c", ["plot"], "only a query or a fit"),
        ("query c = role\nplot c", ["plot"], "only numbers can be plotted"),
        ("factor n in 1..17\nquery c = n + k\nplot c by k, n", ["plot"], "17 lines, one for each `n`"),
        ("", ["plot"], "there is no query or fit to plot"),
        ("", ["plot", "y", "-o", "m.cog"], "must end in .svg, .png or .pdf"),
        ("", ["plot", "y", "-o", "nowhere/a.svg"], "There is no directory `nowhere`"),
        ("", ["sweep", "y", "v"], "no parameter `v`"),
        ("", ["sweep", "y", "w", "--between", "0", "2"], "within its bounds of 0..1"),
    ],
)
def test_invalid_plot_reports_error(run_cli, text, arguments, message):
    status, _, stderr = run_cli(DESIGN + text, *arguments)
    assert status == 2
    assert message in stderr


def make_repeated_ratings(column, by):
    """Return a spec with fifty ratings from each of two participants, which are two independent observations."""
    rows = "".join(f"{participant}, {rating}\n" for participant, rating in [(1, 1), (2, 3)] * 50)
    return f"param m = 1 in 0..5\ntable d {{\n{column}, y\n{rows}}}\nfit f = d.y ~ normal(m, 1) {by}\n"


@pytest.mark.parametrize(("column", "by"), [("Participant", ""), ("subject_id", ""), ("vp", ""), ("who", "by d.who")])
def test_error_bars_count_each_participant_once(column, by):
    chart = cogspec.loads(make_repeated_ratings(column, by)).plot("f").chart
    [point] = chart.points
    assert chart.data_legend == f"data ± 1 s.e. across {column}"
    assert (point.observed, point.error) == pytest.approx((2, 1))  # the s.e. of two means is half their difference


@pytest.mark.parametrize("column", ["subject", "Versuchsperson"])
@pytest.mark.parametrize("by", [(), ("dose",)])
def test_participant_column_is_distinguished_from_trials_items_and_sites(column, by):
    rows = [
        f"{participant // 2}, {trial}, {participant}, item{trial % 6}, {trial % 2}, {2 * participant + trial % 2}"
        for participant in range(4)
        for trial in range(12)
    ]
    table = "\n".join([f"table d {{\nsite, trial, {column}, item, dose, y", *rows, "}"])
    spec = cogspec.loads(f"param m = 1 in 0..9\n{table}\nfit f = d.y ~ normal(m + d.dose, 1)")
    chart = spec.plot("f", *by).chart
    assert chart.error_unit == column
    assert [point.error for point in chart.points] == pytest.approx([np.std([0, 2, 4, 6], ddof=1) / 2] * 2)


def test_legend_names_rows_if_no_column_identifies_participants():
    spec = cogspec.loads(
        "param m = 1 in 0..9\ntable d {\ntrial, y\n1, 1\n2, 1\n3, 3\n4, 3\n}\nfit f = d.y ~ normal(m, 1)"
    )
    assert spec.plot("f").chart.data_legend == "data ± 1 s.e. across rows"


def test_single_participant_error_bar_is_across_rows():
    spec = cogspec.loads(RATINGS)
    errors = [point.error for point in spec.plot("each", "who").chart.points]
    assert errors == pytest.approx([0.5, 1.5])  # ratings of 1 and 2, and of 3 and 6


def test_multiple_plots_are_written_atomically(run_cli, tmp_path):
    (tmp_path / "fig-1.svg").write_text("earlier")
    (tmp_path / "fig-2.svg").mkdir()
    status, _, stderr = run_cli(DESIGN + "plot y by k\nplot y by role\n", "plot", "-o", "fig.svg")
    assert status == 2
    assert "`fig-2.svg` is a directory" in stderr
    assert (tmp_path / "fig-1.svg").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fig-1.svg", "fig-2.svg", "m.cog"]


def test_save_preserves_read_only_file(tmp_path):
    (path := tmp_path / "fig.svg").write_text("published")
    path.chmod(0o444)
    with pytest.raises(cogspec.SpecError, match="is read-only"):
        cogspec.loads(DESIGN).plot("y").save(path)
    assert path.read_text() == "published"


def load_regression(extra=""):
    """Return a spec in which six participants have 30 simulated rows each, and its data."""
    random = np.random.default_rng(3)
    data = pd.DataFrame({"subject": np.repeat(np.arange(6), 30), "item": np.tile(np.arange(30), 6)})
    data["arm"] = np.where(data.subject < 3, "drug", "placebo")
    data["signal_strength"] = random.permutation(180) / 180
    data["y"] = (1 + data.subject) * data.signal_strength + random.normal(0, 0.1, 180)
    text = f"""
        table d = "d.csv"
        param slope = 1 in 0..20
        fit pooled = d.y ~ normal(slope * d.signal_strength, 1)
        fit each = d.y ~ normal(slope * d.signal_strength, 1) by d.subject
        {extra}
    """
    return cogspec.loads(text, tables={"d": data}), data


def test_continuous_predictor_is_binned_on_x_axis():
    spec, data = load_regression()
    chart = spec.plot("pooled").chart
    means = data.groupby(pd.qcut(data.signal_strength, 9))[["signal_strength", "y"]].mean()
    slope = (data.y @ data.signal_strength) / (data.signal_strength @ data.signal_strength)
    assert (chart.x_name, chart.data_legend) == ("signal strength", "data ± 1 s.e. across subject, in 9 bins")
    assert [(point.x, point.observed) for point in chart.points] == pytest.approx(means.to_numpy())
    assert [point.y for point in chart.points] == pytest.approx(slope * means.signal_strength.to_numpy(), abs=1e-4)


def test_fit_plot_groups_by_let_within_each_participant():
    spec, data = load_regression("let half = if position(d) <= 15 then early else late\nset halves = {early, late}")
    chart = spec.plot("each", "half").chart
    assert chart.labels == ["early", "late"]
    assert [point.observed for point in chart.points] == pytest.approx(
        data.groupby(data["item"] >= 15).y.mean().tolist()
    )


def test_let_in_fit_plot_is_evaluated_at_estimates():
    spec, _ = load_regression("let predicted = slope * d.signal_strength")
    points = spec.plot("each", "predicted").chart.points
    assert [point.x for point in points] == pytest.approx([point.y for point in points])


def test_error_bars_of_different_lines_do_not_overlap():
    spec, _ = load_regression()
    [axes] = spec.plot("pooled", "signal_strength", "arm").figure().axes
    first, second = (container.lines[0].get_xdata() for container in axes.containers)
    assert (second - first).min() > 0.01


def test_learner_is_plotted_against_trial_with_readable_labels():
    rows = "".join(f"{subject}, {choice}\n" for subject in (1, 2) for choice in (1, 1, subject))
    spec = cogspec.loads(f"""
        table d {{\nsubject, key_pressed\n{rows}}}
        param stay = 0.5
        let p = if position(d) > 1 and rows(d)[position(d) - 1].key_pressed = 1 then stay else 0.5
        fit f = (d.key_pressed = 1) ~ bernoulli(p) by d.subject
    """)
    chart = spec.plot("f").chart
    assert (chart.x_name, chart.y_name) == ("trial", "key pressed = 1 (proportion)")
    assert [(point.x, point.observed) for point in chart.points] == [(1, 1), (2, 1), (3, 0.5)]


def test_estimate_plot_shows_each_participant_by_condition():
    spec, data = load_regression()
    slopes = [(rows.y @ rows.signal_strength) / (rows.signal_strength**2).sum() for _, rows in data.groupby("subject")]
    plot = spec.plot("each", "parameter", "arm")
    [axes] = plot.figure().axes
    assert (axes.get_xlabel(), axes.get_ylabel(), plot.chart.labels) == ("arm", "slope", ["drug", "placebo"])
    for point, expected in zip(plot.chart.points, (slopes[:3], slopes[3:]), strict=True):
        assert point.samples == pytest.approx(expected, abs=1e-4)
        assert (point.y, point.error) == pytest.approx((np.mean(expected), np.std(expected, ddof=1) / 3**0.5), abs=1e-4)
    assert "mean ± 1 s.e. across subject" in repr(plot)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pooled", "parameter"], "no estimates that vary across groups"),
        (["each", "parameter", "item"], "`item` varies within subject = 0"),
        (["each", "plate"], "must have one value in each row of `d`"),
        (["each", "crossed"], "must have one value in each row of `d`"),
        (["each", "undefined"], "row 1 of `d`"),
    ],
)
def test_invalid_fit_plot_reports_error(arguments, message):
    spec, _ = load_regression("let plate[i in 1..2] = i\nfactor k in 1..2\nlet crossed = k\nlet undefined = 0 / d.item")
    with pytest.raises(cogspec.SpecError, match=message):
        spec.plot(*arguments)


@pytest.mark.parametrize("by", ["signal_strength", "arm"])
def test_band_is_drawn_and_named(by):
    plot = load_regression()[0].plot("pooled", by)
    for points in plot.chart.panels[0].lines.values():
        points[:] = [point._replace(band=(point.y - 5, point.y + 5)) for point in points]
    figure = plot.figure()
    assert figure.axes[0].get_ylim()[1] >= max(point.y for point in plot.chart.points) + 5
    assert "95% predictive\ninterval" in [text.get_text() for text in figure.legends[0].texts]
    assert repr(plot).count("░") > 20


def test_pack_keeps_columns_that_a_plotted_let_reads(run_cli):
    text = RATINGS.partition("fit counts")[0] + "let is_long = d.trials > 4\nplot line by is_long\n"
    assert run_cli(text, "pack", "-o", "m.zip")[0] == 0
    assert main(["run", "m.zip"]) == 0


def test_report_splits_table_that_exceeds_page_width():
    names = [f"coefficient_{index}" for index in range(8)]
    parameters = "".join(f"param {name} = 0.5\n" for name in names)
    table = "table d {\nwho, y\n1, 2\n2, 3\n}\n"
    spec = cogspec.loads(f"{parameters}{table}fit f = d.y ~ normal({' + '.join(names)}, 1) by d.who")
    headers = [
        re.findall("<th[ >][^<]*|<th>", head) for head in re.findall("<thead>.*?</thead>", spec.report().html, re.S)
    ]
    pages = [[cell.partition(">")[2] for cell in header] for header in headers[1:]]
    assert len(pages) > 1 and all(page[0] == "who" for page in pages)
    assert {*names, "bic"} <= {heading for page in pages for heading in page}


def test_binary_choice_plot_omits_complementary_state():
    spec = cogspec.loads(RATINGS)
    chart = spec.plot("choices", "k").chart
    assert (chart.y_name, [point.observed for point in chart.points]) == ("pick = a (proportion)", [0.5, 1])
    chart = spec.plot("choices", "k", "state").chart
    assert (chart.line_name, chart.lines) == ("pick", ["a", "b"])
