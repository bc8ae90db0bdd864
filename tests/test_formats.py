"""Every kind of result in every format, and users' text in each."""

import csv
import io
import json
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from cogspec import Result, loads
from cogspec.cli.main import main
from cogspec.output.formats import FORMATS
from cogspec.output.formula_layout import RULE, layout_formula

LABELS = ["=1+1", "[bold]x[/bold] :smile:", r"\input{x} 5% $a_b$ & #1 ~^", "<script>a</script>", "-- `ρ`"]
SPECIAL_LABELS_SPEC = (
    "factor label in {" + ", ".join(f'"{label}"' for label in LABELS) + '}\nquery q = label != "=1+1"\n'
)

EVERY_KIND = """
param strength_of_the_link = 0.5
param base_rate_of_the_effect = 0.2
param n = 0.4
var C ~ bernoulli(n)
var X[i in 1..4] ~ noisy_or(base_rate_of_the_effect)
C -> X[1] : strength_of_the_link
X[i] -> X[i + 1] : strength_of_the_link for i in 1..3
table d {
  subject, sentence, cause, block, age, handedness, experimenter, y
  s1, The quick brown fox jumps over the lazy dog and then does so once more, 1, 1, 20, left, first, 1
  s1, b, 0, 1, 20, left, first, 0
  s2, c, 1, 2, 31, right, second, 0
  s2, d, 0, 2, 31, right, second, 1
}
query wide = P(X[1] | do(C = d.cause))
derive long = P(C | X[4])
claim fails = wide > 0.5
prove wrong = P(X[1]) > 0.5
fit full = d.y ~ bernoulli(wide * n)
fit lesion = full with n = 1
fit each = d.y ~ bernoulli(wide * n) by d.subject
compare full, lesion, each
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run_command(text, *arguments, command="run"):
        Path("m.cog").write_text(text, "utf-8")
        status = main([command, "m.cog", *arguments])
        out, err = capsys.readouterr()
        assert status < 2, err
        return out

    return run_command


def test_every_kind_fits_in_80_columns(run_command):
    lines = run_command(EVERY_KIND, "--intervals").splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[1].split()[-1] == "value"
    assert lines[3].split()[-1] == "0.6000"  # the answer stays beside the conditions that fit
    assert any(line.startswith("Not shown: ") for line in lines)
    assert {"FAILS fails", "refuted wrong"} <= set(lines)
    assert any(line.startswith("It fails at strength_of_the_link = ") for line in lines)
    assert any(line.split()[:4] == ["parameter", "estimate", "95%", "interval"] for line in lines)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("command", ["recover full lesion --times 3", "design full lesion"])
def test_recover_and_design_print_in_every_format(run_command, command, format_name):
    name, *arguments = command.split()
    out = run_command(EVERY_KIND, *arguments, "--format", format_name, command=name)
    assert ("correlation" if name == "recover" else "bits") in out
    assert format_name != "table" or max(map(len, out.splitlines())) <= 80


def test_csv_and_json_hold_the_same_numbers_and_notes(run_command):
    document = json.loads(run_command(EVERY_KIND, "--intervals", "--format", "json"))
    records = list(csv.DictReader(io.StringIO(run_command(EVERY_KIND, "--intervals", "--format", "csv"))))
    assert [record["result"] for record in records] == [
        name for name, rows in document["results"].items() for _ in rows
    ]
    [full], [flat] = document["results"]["full"], [record for record in records if record["result"] == "full"]
    assert [float(flat[heading]) for heading in ("n", "estimates.n", "n.low", "n.high")] == [
        4,
        full["estimates"]["n"],
        *full["intervals"]["n"],
    ]
    notes = {record["result"]: record["notes"] for record in records if record["notes"]}
    assert notes == {name: " ".join(sentences) for name, sentences in document["notes"].items()}


def test_long_table_is_truncated_except_in_csv(run_command):
    text = "factor k in 1..5000\nquery q = k / 2"
    output = " ".join(run_command(text).split())
    assert "10 5.0000 ... ... 4991 2495.5000" in output
    assert "5,000 rows, from 0.5000 to 2500.0000, with mean 1250.2500" in output
    assert len(run_command(text, "--format", "csv").splitlines()) == 5001


def test_wide_table_keeps_distinguishing_conditions(run_command):
    names = [f"a_long_factor_name_{n}" for n in range(3)]
    text = "".join(f"factor {name} in 1..2\n" for name in names)
    lines = run_command(
        f"factor same in {{all_through_the_table}}\n{text}query q = {' + '.join(names)} + (same = same)"
    )
    assert lines.splitlines()[1].split() == [*names, "value"]


def test_small_numbers_keep_their_digits(run_command):
    assert run_command("query q = 1.5e-9") == "q = 1.500e-09\n"


def test_labels_stay_text_on_a_terminal(run_command):
    output = run_command(SPECIAL_LABELS_SPEC + 'factor e in {"\x1b[2J", b}\nquery r = e = b')
    assert all(label in output for label in LABELS)
    assert "\x1b" not in output


def test_labels_stay_text_in_a_spreadsheet(run_command):
    records = csv.DictReader(io.StringIO(run_command(SPECIAL_LABELS_SPEC, "--format", "csv")))
    assert [record["label"] for record in records] == ["'=1+1", *LABELS[1:4], "'-- `ρ`"]


def test_labels_stay_text_in_html():
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(loads(SPECIAL_LABELS_SPEC).run("q")._repr_mimebundle_()["text/html"])
    assert set(LABELS) <= set(texts)
    assert tags == {"p", "b", "table", "thead", "tbody", "tr", "th", "td"}


def test_labels_stay_text_in_latex(run_command):
    escaped = r"\textbackslash{}input\{x\} 5\% \$a\_b\$ \& \#1 \textasciitilde{}\textasciicircum{} & 1 \\"
    assert escaped in run_command(SPECIAL_LABELS_SPEC, "--format", "latex").splitlines()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_fits_the_page(run_command):
    body = run_command(EVERY_KIND + SPECIAL_LABELS_SPEC + "factor k in 1..120\nquery tall = k", "--format", "latex")
    Path("m.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{amsmath}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "m.tex"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout


def test_json_is_strict(capsys):
    from cogspec.output.formats import write_results

    write_results([Result("q", "query", [{"at": {}, "value": float("-inf")}])], "json")
    assert json.loads(capsys.readouterr().out)["results"]["q"] == [{"at": {}, "value": None}]


def generate_formula(rng, depth):
    if not depth:
        return rng.choice(["alpha_one", "b", "2", "long_name"])
    left, right = (generate_formula(rng, depth - 1) for _ in "lr")
    return rng.choice(["{} + {}", "({}) - ({})", "{}*({})", "{}/({})", "({})**2*{}", "max({}, {})"]).format(left, right)


@pytest.mark.parametrize("seed", range(40))
def test_formula_layout_preserves_value_within_width(seed):
    formula = generate_formula(random.Random(seed), 5)
    lines = layout_formula(formula, 60)
    assert max(map(len, lines)) <= 60
    assert re.findall(r"\w+", "\n".join(lines)) == re.findall(r"\w+", formula)
    reparsed = "(" + re.sub(f"{RULE}+", ")/(", " ".join(lines)).replace("^", "**") + ")"
    values = {"alpha_one": 0.31, "b": 1.7, "long_name": 0.83}
    try:
        expected = eval(formula, values)
    except ZeroDivisionError:
        return
    assert eval(reparsed, values) == pytest.approx(expected)
