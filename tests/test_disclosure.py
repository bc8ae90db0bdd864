"""What `report`, `pack` and `simulate` disclose and overwrite. The data are synthetic.

Every value that must not be disclosed contains "secret".
"""

import base64
import gzip
import os
import re
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pandas
import pytest

import cogspec
from cogspec import SpecError
from cogspec.cli.main import main
from cogspec.cli.repl.meta_commands import run_meta_command
from cogspec.cli.repl.workspace import Workspace

ROWS = [
    ["worker", "email", "x", "y"],
    ["secret1", "secret1@example.org", 0.5, 1],
    ["secret1", "secret1@example.org", 1.5, 0],
    ["secret2", "secret2@example.org", 0.5, 1],
    ["secret2", "secret2@example.org", 1.5, 1],
]
CSV = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
OUTPUTS = "param p = 0.5\nquery residual = d.y - p\nfit f = d.y ~ bernoulli(p)\n"
SPEC = f'table d = "d.csv"\n{OUTPUTS}'

SPECS = {
    "file": SPEC,
    "inline": f"table d {{\n{CSV}}}\n{OUTPUTS}",
    "unused inline": f"table unused {{\n{CSV}}}\n{SPEC}",
    "inline in a module": f'use "module.cog"\n{OUTPUTS}',
    "gzip": f'table d = "d.csv.gz"\n{OUTPUTS}',
    "workbook": f'table d = "book.xlsx" with sheet = "Trials", header = 2\n{OUTPUTS}',
    "options": 'table d = "german.txt" with encoding = "utf-16", decimal = ",", missing_values = {-99}\n'
    f"{OUTPUTS}query total = sum(d.x over d where d.x != missing)",
    "pattern": f'table d = "hidden_names/*.csv"\n{OUTPUTS}',
    "file names": f'table d = "named/*.csv"\n{OUTPUTS}fit each = d.y ~ bernoulli(p) by filename(d)\n'
    'query first = sum(d.y over d where filename(d) = "ann")',
    "derived": f'table raw = "d.csv"\ntable d = raw where raw.x < 1\n{OUTPUTS}',
    "computed column": f"{SPEC}query sums = sum(sum(d[c] over d) for c in {{x, y}})",
    "listed header": f"{SPEC}query width = size(columns(d))",
    "join": f"{SPEC}factor x in {{0.5, 1.5}}\nquery scaled = x * d.y",
    "row loop": f"{SPEC}query total = sum(r.y for r in rows(d))\nquery count = size(d)",
    "learner": f"use learning\n{SPEC}let strength = rescorla_wagner(d, {{x}}, y, p)[position(d) - 1, x]\n"
    "query learned = strength\nfit g = d.y ~ normal(strength, 1)\nplot g",
    "network": f"{SPEC}var A ~ bernoulli(d.x / 2)\nvar B ~ noisy_or(p)\nwhen d.y = 1 {{ A -> B : p }}\n"
    "query effect = P(B)",
    "row count": f'table e = "other.csv"\n{SPEC}query positions = position(e)',
    "no header": f'table e = "bare.csv" with header = false\n{SPEC}query third = e[3]',
    "plots": f"{SPEC}plot residual\nplot f by x",
    "plot by row": f"{SPEC}fit g = d.y ~ bernoulli(p / position(d))\nquery index = position(d)\nplot g\nplot index",
    "formula": f"{SPEC}derive formula = p * d.x\nprove positive = p * d.x > 1\nclaim small = d.x < 9",
    "matrices": f'features m = "wide.csv"\nsimilarity s = "long.csv"\n{SPEC}query both = m[a, u] + s[a, b]',
}


@pytest.fixture(autouse=True)
def create_study_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "study").mkdir()
    monkeypatch.chdir(directory)
    files = {
        "s.cog": SPEC,
        "d.csv": CSV,
        "other.csv": CSV,
        "bare.csv": CSV.partition("\n")[2],
        "module.cog": f"table d {{\n{CSV}}}",
        "hidden_names/secret3.csv": CSV,
        "hidden_names/secret4.csv": CSV,
        "named/ann.csv": CSV,
        "named/bob.csv": CSV,
        "wide.csv": ",u,v\na,1,0\nb,0,1\n",
        "long.csv": "rater,one,two,value\nsecret,a,b,0.5\nsecret,a,c,0.25\nsecret,b,c,0.1\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("d.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    Path("german.txt").write_text("email;x;y\nsecret;1.234,5;1\nsecret;-99;0\nsecret;0,25;1\n", "utf-16")
    workbook = openpyxl.Workbook()
    workbook.active.append(["secret sheet"])
    sheet = workbook.create_sheet("Trials")
    for row in [["secret title"], *ROWS]:
        sheet.append(row)
    workbook.save("book.xlsx")


def read_pack(path):
    with zipfile.ZipFile(path) as archive:
        return "\n".join(f"{name}\n{archive.read(name).decode()}" for name in archive.namelist())


def decode_images(html):
    return re.sub(r"base64,([\w+/=]+)", lambda match: base64.b64decode(match[1]).decode(), html)


@pytest.mark.parametrize("case", SPECS)
def test_outputs_hold_only_read_columns_and_the_pack_reproduces(case, tmp_path, monkeypatch, capsys):
    Path("s.cog").write_text(SPECS[case])
    spec = cogspec.load("s.cog")
    expected = {name: result.values.tolist() for name, result in spec.run_all().items()}
    spec.ask("d.email")
    assert "secret" not in decode_images(spec.report().html)
    assert "secret" not in str(spec.simulate("f").rows)
    spec.pack(tmp_path / "p.zip")

    monkeypatch.chdir(tmp_path)
    shutil.rmtree("study")
    assert "secret" not in read_pack("p.zip")
    assert main(["run", "p.zip"]) in (0, 1) and "Reproduced: every result" in capsys.readouterr().out
    shutil.unpack_archive("p.zip", "unzipped")
    results = cogspec.load("unzipped/spec/s.cog").run_all()
    assert {name: result.values.tolist() for name, result in results.items()} == expected


@pytest.mark.parametrize("case", ["file", "inline", "pattern", "file names"])
def test_all_columns_includes_unread_columns(case, capsys):
    Path("s.cog").write_text(SPECS[case])
    for command in ("report s.cog -o r.html", "pack s.cog -o p.zip", "simulate s.cog f"):
        assert main([*command.split(), "--all-columns"]) == 0
    outputs = [Path("r.html").read_text(), read_pack("p.zip"), capsys.readouterr().out]
    assert all("secret2@example.org" in output for output in outputs)
    assert cogspec.reproduce("p.zip").ok


def test_simulate_keeps_the_columns_that_other_statements_read(capsys):
    Path("s.cog").write_text(f"{SPEC}query slope = (p with f) * d.x")
    assert main(["simulate", "s.cog", "f"]) == 0
    assert capsys.readouterr().out.partition("\n")[0] == "x,y"


def test_packed_error_bars_are_clustered_by_pseudonyms():
    Path("s.cog").write_text(SPECS["plots"])
    cogspec.load("s.cog").pack("p.zip")
    shutil.unpack_archive("p.zip", "unzipped")
    assert cogspec.load("unzipped/spec/s.cog").plot("f").chart == cogspec.load("s.cog").plot("f").chart


def test_report_of_a_frame_omits_its_unread_columns_and_the_rows_it_replaces():
    spec = cogspec.loads(SPECS["inline"], tables={"d": pandas.read_csv("d.csv")})
    assert "secret" not in spec.report().html


def test_repl_expressions_do_not_count_as_reads(capsys):
    workspace = Workspace()
    workspace.evaluate_entry(SPEC)
    workspace.evaluate_entry("d.email")
    for command in ("report r.html", "pack p.zip", "simulate f"):
        run_meta_command(command, workspace)
    assert "secret" not in Path("r.html").read_text() + read_pack("p.zip") + capsys.readouterr().out


@pytest.mark.parametrize("command", ["report s.cog -o out.html", "pack s.cog -o out.zip"])
@pytest.mark.parametrize(
    ("written", "actual", "cause"),
    [
        ("../outside.csv", "../outside.csv", "outside both"),
        ("../out*.csv", "../outside.csv", "outside both"),
        (".private/d.csv", ".private/d.csv", "hidden"),
        (".env", ".env", "hidden"),
        ("link.csv", "../outside.csv", "a link to"),
    ],
)
def test_outside_or_hidden_file_needs_include(command, written, actual, cause, capsys):
    Path(actual).parent.mkdir(exist_ok=True)
    Path(actual).write_text(CSV)
    Path("link.csv").symlink_to(actual)
    Path("module.cog").write_text(f'table d = "{written}"')
    Path("s.cog").write_text(SPECS["inline in a module"])
    assert main(command.split()) == 2
    assert cause in capsys.readouterr().err and not list(Path().glob("out.*"))
    assert main([*command.split(), "--include", actual]) == 0


def test_spec_directory_may_be_hidden_or_outside_the_current_one():
    shutil.copytree(".", "../.copy")
    assert "spec/d.csv" in cogspec.load("../.copy/s.cog").pack("p.zip")
    workspace = Workspace()
    workspace.load_file(Path("../.copy/s.cog"))
    assert run_meta_command("report r.html", workspace) == 0


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("target", ["d.csv", "s.cog", "named/bob.csv"])
def test_no_output_replaces_an_input(link, target, capsys):
    Path("s.cog").write_text(f'{SPEC}table unused = "named/*.csv"\nvar A ~ bernoulli(p)\nplot residual')
    original, spec = Path(target).read_bytes(), cogspec.load("s.cog")
    for extension in ("html", "zip", "svg", "bif"):
        link(target, f"out.{extension}")
    for command in (
        "report s.cog -o out.html",
        "pack s.cog -o out.zip",
        "plot s.cog -o out.svg",
        "sweep s.cog p p -o out.svg",
        "export s.cog -o out.svg",
        "export s.cog -o out.bif",
    ):
        assert main(command.split()) == 2
        assert "is a file that the spec reads" in capsys.readouterr().err
    with pytest.raises(SpecError, match="is a file that the spec reads"):
        spec.plot("residual").save("out.svg")
    assert Path(target).read_bytes() == original


@pytest.mark.parametrize("target", ["d.csv", "module.cog"])
def test_forced_save_does_not_replace_an_input(target):
    workspace, original = Workspace(), Path(target).read_bytes()
    workspace.evaluate_entry(f'use "module.cog" as m\n{SPEC}')
    with pytest.raises(SpecError, match="is a file that the spec reads"):
        run_meta_command(f"save {target} --force", workspace)
    assert Path(target).read_bytes() == original
