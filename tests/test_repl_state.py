"""The REPL's model after an invalid redefinition, a file change and staged entries."""

import random
from pathlib import Path

import pytest

from cogspec import Spec, SpecError
from cogspec.cli.repl.meta_commands import run_meta_command
from cogspec.cli.repl.staging import StagingIndex
from cogspec.cli.repl.workspace import Workspace

MODEL = """\
param w = 0.5
let base = 0.25
def half(x) = x / 2
factor k in 1..2
table d = "d.csv"
var A ~ bernoulli(w)
var B ~ noisy_or(base)
var S[i in 1..3] ~ bernoulli(half(1))
A -> B : 1
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d.csv").write_text("x\n1\n")
    workspace = Workspace()
    workspace.evaluate_entry(MODEL)
    return workspace


def evaluate_expression(workspace, expression):
    return workspace.evaluate_entry(expression).results[0].values.tolist()


@pytest.mark.parametrize(
    "entry",
    [
        "var A ~ bernoulli(7)",
        "var A ~ bernoulli(7 * k)",
        "var A ~ 0.5",
        "var B ~ bernoulli(0.5)",
        "var S[i in 1..3] ~ bernoulli(i)",
        "var New ~ bernoulli(7)",
        "A -> B : 7",
        "let base = 7",
        "def half(x) = 7",
        "param w = 7 in 0..10",
        "factor k in 2..1",
        'table d = "absent.csv"',
    ],
)
def test_invalid_entry_leaves_the_model_unchanged(workspace, entry):
    with pytest.raises(SpecError):
        workspace.evaluate_entry(entry)
    assert workspace.current.document.text == MODEL
    assert evaluate_expression(workspace, "P(B)") == [0.5 + 0.5 * 0.25]


def test_redefinition_may_be_undefined_in_some_conditions(workspace):
    workspace.evaluate_entry("var A ~ bernoulli(0.75 * k)")
    assert evaluate_expression(workspace, "P(A) with k = 1") == [0.75]


def test_earlier_error_does_not_block_a_redefinition(workspace):
    workspace.evaluate_entry("var C ~ noisy_or(base)\nagent A -> patient C : 1")  # lacks its `agency`
    workspace.evaluate_entry("let base = 0.5")
    workspace.evaluate_entry("agency(rate: 0, agent: 0, patient: 0)")
    assert evaluate_expression(workspace, "P(C)") == [0.75]


def test_changed_data_file_is_reread(workspace):
    workspace.evaluate_entry("query total = sum(d.x over d)")
    Path("d.csv").write_text("x\n2\n3\n")
    assert evaluate_expression(workspace, "total") == [5]
    workspace.evaluate_entry("let unrelated = 1")
    Path("d.csv").write_text("x\n7\n")
    workspace.undo_change()
    assert evaluate_expression(workspace, "d.x") == [7]


def test_changed_module_is_reread(workspace):
    Path("part.cog").write_text("let c = 1")
    workspace.evaluate_entry('use "part.cog"')
    Path("part.cog").write_text("let c = 22")
    assert evaluate_expression(workspace, "c") == [22]


def test_deleted_data_file_gives_an_error_and_the_model_can_be_saved(workspace):
    assert evaluate_expression(workspace, "d.x") == [1]
    Path("d.csv").unlink()
    with pytest.raises(SpecError, match="there is no file"):
        evaluate_expression(workspace, "d.x")
    run_meta_command("save kept.cog", workspace)
    assert Path("kept.cog").read_text() == MODEL


STAGING_ENTRIES = [
    *MODEL.splitlines(),
    *["param v = 2", "param u = w", "param t = 0.5 in 0..base", "var N ~ bernoulli(7)", "let half = 1"],
    *["let z = half(1, 2)", "let z = base + d.x", "let base = red", "set colours = {red}", "let y = z  # beside"],
    *["A -> B : w", "S[i] -> B : w for i in 1..3", "B -> B : 1", "use testimony", "# above", "def bernoulli(p) = p"],
    *["P(B)", "query q = z", ":undo", ":undo", ":reset", ":set w=0.25"],
]


def record_outcomes(entries):
    workspace, outcomes = Workspace(), []
    for entry in entries:
        try:
            if entry.startswith(":"):
                run_meta_command(entry[1:], workspace)
            else:
                results, notes, _ = workspace.evaluate_entry(entry)
                outcomes.append(([result.rows for result in results], list(notes)))
        except SpecError as error:
            outcomes.append(str(error))
    return outcomes, workspace.current.document.text, workspace.current.comment, workspace.current.change


@pytest.mark.parametrize("seed", range(20))
def test_staged_entries_match_a_rebuild_after_each_entry(workspace, monkeypatch, seed):
    entries = MODEL.splitlines()[: seed % 10] + random.Random(seed).choices(STAGING_ENTRIES, k=12)
    actual = record_outcomes(entries)
    monkeypatch.setattr(StagingIndex, "try_add", lambda *_: False)
    assert actual == record_outcomes(entries)


def test_run_of_new_declarations_rebuilds_the_model_once(workspace, monkeypatch):
    statement_counts, initialize = [], Spec.__init__

    def record_size(spec, statements, *arguments):
        statement_counts.append(len(statements))
        initialize(spec, statements, *arguments)

    monkeypatch.setattr(Spec, "__init__", record_size)
    workspace.evaluate_entry("let x0 = 0")
    for index in range(30):
        workspace.evaluate_entry(f"let x{index + 1} = x{index} + 1")
    assert evaluate_expression(workspace, "x30") == [30]
    assert sum(count > 2 for count in statement_counts) == 1


def test_staged_entry_can_be_saved_after_a_module_is_deleted(workspace):
    Path("part.cog").write_text("let c = 1")
    workspace.evaluate_entry('use "part.cog"')
    workspace.evaluate_entry("let staged = 2")
    Path("part.cog").unlink()
    with pytest.raises(SpecError, match="there is no file"):
        evaluate_expression(workspace, "staged")
    run_meta_command("save kept.cog", workspace)
    assert Path("kept.cog").read_text().endswith("let staged = 2\n")
