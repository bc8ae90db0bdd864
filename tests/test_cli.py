"""The command line's exit statuses, messages and output encodings."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import cogspec
from cogspec.cli.commands import examples
from cogspec.cli.commands.registry import COMMANDS
from cogspec.cli.main import main

SPEC = "param ρ = 0.5\nfactor k in 1..2\nquery scaled = k * ρ\nderive twice = 2 * ρ\nclaim low = ρ < 0.6\n"
COGSPEC = [sys.executable, "-m", "cogspec"]


@pytest.fixture(autouse=True)
def spec_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.cog").write_text(SPEC, "utf-8")


def test_set_and_only_options_select_values_and_results(capsys):
    assert main(["run", "m", "--set", "ρ=1/4", "--only", "scaled", "--format", "json"]) == 0
    rows = [{"at": {"k": 1}, "value": 0.25}, {"at": {"k": 2}, "value": 0.5}]
    assert json.loads(capsys.readouterr().out) == {"results": {"scaled": rows}}


def test_a_failed_claim_still_prints_the_results(capsys):
    assert main(["run", "m.cog", "--set", "ρ=0.7"]) == 1
    assert {"1.4000", "FAILS"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("rnu m.cog", "Did you mean `run`?"),
        ("run n.cog", "Did you mean `m.cog`?"),
        ("run testimony.cog", "Did you mean `testimony`?"),
        ("run .", "is a directory"),
        ("run", "required: FILE"),
        ("run m.cog --set ρ", "NAME=VALUE"),
        ("run m.cog --set ρ=2", "outside its bounds"),
        ("run m.cog --only scale", "Did you mean `scaled`?"),
        ("run m.cog --dump-ir --only scale", "Did you mean `scaled`?"),
        ("run m.cog --dump-ir --format json", "cannot be combined"),
        ("run m.cog --format xml", "invalid choice"),
        ("examples testimoney", "Did you mean `testimony`?"),
        ("absent.cog", "no file"),
    ],
)
def test_error_goes_to_stderr_with_status_2(command, message, capsys):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err


def test_help_and_version(capsys):
    assert main(["--help"]) == main(["--version"]) == 0
    assert {*COMMANDS, version("cogspec")} <= set(capsys.readouterr().out.split())


def test_every_example_is_listed_and_can_be_copied_with_its_data(capsys):
    assert main(["examples"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert names == list(examples.list_shipped_specs())
    for name in names:
        assert main(["examples", name]) == 0
        assert cogspec.load(f"{name}.cog").outputs


def test_each_example_is_listed_on_one_unpadded_line(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["examples"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [tuple(line.split(maxsplit=1)) for line in lines] == list(examples.read_summaries().items())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_errors_wrap_only_on_a_terminal(is_terminal, capsys, monkeypatch):
    statement = "query a_long_name_for_a_sum = 1 + 2 + nothing_that_is_declared"
    Path("bad.cog").write_text(statement)
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert main(["run", "bad.cog"]) == 2
    with pytest.raises(cogspec.SpecError) as caught:
        cogspec.load("bad.cog").run_all()
    output = capsys.readouterr().err
    assert output.split() == str(caught.value).split() and f"    {statement}\n" in output
    assert all(len(line) <= 40 for line in output.splitlines() if line[0] != " ") == is_terminal


def test_copying_an_example_overwrites_nothing():
    Path("testimony.cog").write_text("# mine\n")
    assert main(["examples", "testimony"]) == 2
    assert Path("testimony.cog").read_text() == "# mine\n"


@pytest.mark.parametrize("format_name", ["table", "csv"])
def test_closed_pipe_prints_no_error(format_name):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COGSPEC, "run", "m.cog", "--only", "scaled", "--format", format_name]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


def test_tables_escape_unencodable_characters_and_csv_is_utf_8():
    script = ":load m\nscaled\ntwice\n:list\n:set\n:run --only twice --format csv\n"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(COGSPEC, input=script.encode(), capture_output=True, env=environment)
    assert (process.returncode, process.stderr) == (0, b"")
    assert b"    2*\\u03c1\n" in process.stdout
    assert "twice,2*ρ,".encode() in process.stdout


def test_json_output_imports_no_optional_library():
    script = "import sys; from cogspec.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "run", "testimony", "--format", "json"]
    imported = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    slow_imports = {"rich", "prompt_toolkit", "pygments", "sympy", "scipy", "matplotlib", "pandas"}
    assert imported & {*slow_imports, "importlib.resources", "importlib.metadata"} == set()


def test_dump_ir_prints_each_pass_of_the_selected_statements(capsys):
    model = "var C ~ bernoulli(ρ)\nquery q = P(C)\ntable d { y\n1\n0 }\nfit f = d.y ~ bernoulli(q)\n"
    Path("m.cog").write_text(SPEC + model, "utf-8")
    assert main(["run", "m.cog", "--dump-ir", "--only", "q", "--only", "f"]) == 0
    stages = dict(stage.split("\n", 1) for stage in capsys.readouterr().out.split("\n\n"))
    assert {title: "DeferredQuery" in text for title, text in stages.items()} == {
        "# query q: after elaboration": True,
        "# query q: after inference": False,
        "# fit f: after elaboration": True,
        "# fit f: after inference": False,
        "# fit f: arguments of the binomial likelihood, by row": False,
    }
    assert "[d:2]" in stages["# fit f: arguments of the binomial likelihood, by row"]


@pytest.mark.parametrize("name", ["agents_fit", "markov_theorem", "speaker_listener", "counterfactual_tables"])
def test_dump_ir_of_shipped_spec_is_verified_and_covers_every_statement(name, capsys):
    assert main(["run", name, "--dump-ir"]) == 0
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("#")]
    assert all(any(f" {output}:" in title for title in titles) for output in examples.open_spec(name).outputs)
