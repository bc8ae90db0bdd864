"""The REPL with piped input. Expected probabilities are derived from the noisy-OR formula."""

import io
import re
import sys
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

import cogspec
from cogspec.cli.commands import examples
from cogspec.cli.commands.registry import COMMANDS
from cogspec.cli.main import main
from cogspec.cli.repl.completion import find_completions
from cogspec.compiler.builtins import BUILTINS
from cogspec.syntax.lexer import KEYWORDS, STATEMENT_WORDS

MANUAL = Path(__file__).resolve().parent.parent / "REPL.md"

MODEL = """\
# One link
param w = 0.8   # its strength
var C ~ bernoulli(0.5)
var E ~ noisy_or(0.1)
C -> E : w
"""


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


class EchoingInput(io.StringIO):
    """Echoes each line as it is read, after the prompt that a terminal would show."""

    def __next__(self):
        line = super().__next__()
        print(line, end="")
        return line[len("cog> ") :]


def run_script(script, *arguments, input_type=io.StringIO):
    output, stdin = io.StringIO(), sys.stdin
    sys.stdin = input_type(script)
    try:
        with redirect_stdout(output), redirect_stderr(output):
            status = main(arguments)
    finally:
        sys.stdin = stdin
    return status, [line.rstrip() for line in output.getvalue().splitlines()]


def get_output(script, *arguments):
    status, lines = run_script(script, *arguments)
    assert status == 0, "\n".join(lines)
    return lines


def test_manual_transcripts_match_output():
    expected = "".join(re.findall(r"^```repl\n(.*?)^```", MANUAL.read_text("utf-8"), re.M | re.S)).splitlines()
    script = "".join(f"{line}\n" for line in expected if line.startswith(("cog> ", "...> ")))
    assert run_script(script, input_type=EchoingInput)[1] == expected


def test_statements_may_come_in_any_order():
    lines = get_output("query q = P(E | C)\n" + "".join(MODEL.splitlines(keepends=True)[::-1]) + "q\n")
    assert lines[0] == "`q` waits for `E`."
    assert lines[-1] == "q = 0.8200"


def test_variable_may_have_different_states_in_different_conditions():
    script = """factor f in 1..2
when f = 1 { var V ~ proportional(1: 1, 2: 1, 0: 2) }
when f = 2 { var V ~ binomial(2, 0.5) }
mean(P(V = 0) over f)
"""
    assert get_output(script)[-1] == "0.3750"


def test_chain_in_reverse_order_resolves():
    script = "".join(f"let x{n} = x{n - 1} + 1\n" for n in range(40, 0, -1))
    assert get_output(script + "let x0 = 2\nx40\n")[-1] == "42"


def test_pending_statement_is_reported_and_fails_the_script():
    status, lines = run_script(MODEL + "C -> E : v\nP(E | C)\n")
    assert lines[:3] == ["`C -> E` waits for `v`.", "`C -> E` waits for `v`.", "0.8200"]
    assert status == 2


def test_pending_statement_can_be_corrected_or_removed():
    lines = get_output(MODEL + "query q = P(E | Cc)\nquery q = P(E | C)\nlet x = y\n:remove x\n")
    assert lines == [
        "`q` waits for `Cc`. Did you mean `C`?",
        "q = 0.8200",
        "`x` waits for `y`.",
        "Removed `x`.",
    ]


def test_invalid_pending_statement_does_not_block_entries():
    _, lines = run_script("query q = 1 / z\nlet z = 0\nz + 1\n")
    assert lines[1].startswith("`q` waits, as ")
    assert "1" in lines


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("param w = 0.5", "0.5500"),
        (":set w = 1/2", "0.5500"),
        ("C->E:0.5", "0.5500"),
        ("var E ~ noisy_or(0.5)", "0.9000"),
        (":remove C -> E", "0.1000"),
        (":remove C -> E : w", "0.1000"),
        (":remove w, C -> E", "0.1000"),
        ("C -| E : 0.5", "0.4100"),
        (":set w=0.5\n:undo", "0.8200"),
    ],
)
def test_change_updates_dependent_query(change, expected):
    assert get_output(f"{MODEL}query q = P(E | C)\n{change}\nq\n")[-1] == f"q = {expected}"


def test_an_edge_is_replaced_under_its_own_condition_only():
    blocks = "factor k in 1..2\nwhen k = 1 {\n C -> E : 0.2\n let x = 7 }\nwhen k = 2 { C -> E : 0.4 }\n"
    script = f"{MODEL}{blocks}when k == 1 {{ C -> E : 1 }}\n:save m\n"
    get_output(script)
    assert cogspec.load("m.cog").ask("P(E | C)").values == pytest.approx([1, 0.46])
    assert cogspec.load("m.cog").ask("x with k = 1").values == [7]


def test_redefined_factor_keeps_its_order():
    lines = get_output("factor a in 1..2\nfactor b in 1..2\nfactor a in 3..4\na * 10 + b\n")
    assert [line.split()[-1] for line in lines[-4:]] == ["31", "32", "41", "42"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("param w = 2", "outside its bounds"),
        (":set w=0.1 nope=1", "no parameter `nope`"),
        (":set w", "NAME=VALUE"),
        ("var E ~ ~", "<repl>:1:"),
        ("query bad = P(E | C, not C)", "impossible"),
        (":remove w", "`w` is still used"),
        (":remove E -> C", "no statement"),
        (":load nowhere", "no file"),
        (':load "a', "never closed"),
        (":reload", "not loaded"),
        (":save", "Name one"),
        (":sav x", "Did you mean `:save`?"),
        (":undo 2", "takes nothing"),
        (":run --nope", "unrecognized"),
        (":beliefs C, not C", "impossible"),
        (":why nope", "not declared"),
    ],
)
def test_error_leaves_the_model_unchanged(entry, cause):
    status, lines = run_script(f"{MODEL}{entry}\n:save m.cog\n")
    assert status == 2
    assert cause in "\n".join(lines)
    assert Path("m.cog").read_text() == MODEL


def test_a_failed_claim_gives_status_1():
    assert run_script(MODEL + "claim c = w < 0.5\n") == (1, ["FAILS c"])


def test_saving_keeps_comments_bounds_and_set_values():
    script = f"{MODEL}param t = 2 in -5..5  # spread\n# stronger\nC -> E : w^2\n"
    get_output(script + ":set w=1/3 t=-1.5\n# the end\n:save m\n")
    assert Path("m.cog").read_text() == (
        "# One link\nparam w = 1/3   # its strength\nvar C ~ bernoulli(0.5)\nvar E ~ noisy_or(0.1)\n"
        "# stronger\nC -> E : w^2\nparam t = -1.5 in -5..5  # spread\n# the end\n"
    )


@pytest.mark.parametrize("value", ["(1)/3", "1/(3)", "(1/3)", "-(-0.5)"])
def test_set_replaces_a_whole_value(value):
    assert get_output(f"param w = {value}\n:set w=0.25\nw\n")[-1] == "0.2500"


def test_saved_paths_lead_to_the_same_files():
    for directory in ("study", "out/deep"):
        Path(directory).mkdir(parents=True)
    Path("study/d.csv").write_text("x\n1\n2\n")
    Path("e.csv").write_text("y\n10\n")
    Path("study/base.cog").write_text("let k = 100\n")
    Path("study/m.cog").write_text('use "base.cog"\ntable d = "d.csv"\n')
    get_output('table e = "e.csv"\nquery q = d.x + e.y + k\n:save\n:save out/deep/n.cog\n', "study/m.cog")
    for path in ("study/m.cog", "out/deep/n.cog"):
        assert cogspec.load(path).run("q").values.tolist() == [111, 112]
    assert Path("study/m.cog").read_text().startswith('use "base.cog"\ntable d = "d.csv"\n')


def test_saving_overwrites_only_the_models_own_file():
    Path("other.cog").write_text("# precious\n")
    status, lines = run_script(MODEL + ":save other.cog\n:save other\n")
    assert (status, lines[0], Path("other.cog").read_text()) == (
        2,
        "`other.cog` already exists",
        "# precious\n",
    )
    get_output(MODEL + ":save other.cog --force\n:set w=0.1\n:save\n")
    assert cogspec.load("other.cog").parameters["w"].value == 0.1


def test_save_rejects_an_externally_modified_file():
    class FileEditingInput(io.StringIO):
        def __next__(self):
            Path("m.cog").write_text("# edited\n")
            return super().__next__()

    Path("m.cog").write_text(MODEL)
    _, lines = run_script(":save\n:reload\n:list\n", "m.cog", input_type=FileEditingInput)
    assert (lines[0], lines[-1]) == ("`m.cog` has changed since it was loaded", "  1 # edited")


def test_saving_refuses_to_lose_a_value_set_in_another_file():
    Path("base.cog").write_text(MODEL)
    _, lines = run_script('use "base.cog"\n:set w=0.5\nlet x = 1\nP(E | C)\n:save a\n:set w=0.8\n:save b\n')
    assert lines[1] == "0.5500"
    assert (Path("a.cog").exists(), Path("b.cog").exists()) == (False, True)


@pytest.mark.parametrize("name", examples.list_shipped_specs())
def test_a_shipped_spec_saves_as_it_was_written(name):
    get_output(":save mine.cog\n", name)
    assert Path("mine.cog").read_text("utf-8") == examples.list_shipped_specs()[name].read_text("utf-8")
    assert get_output(":set\n", "mine.cog") == get_output(":set\n", name)


def test_shipped_data_is_copied_without_overwriting():
    get_output(":save a\n", "testimony_fit")
    [data] = Path().glob("*.csv")
    expected = cogspec.load("a.cog").ask("size(people)").values
    data.write_text("mine\n")
    get_output(":save b\n", "testimony_fit")
    assert data.read_text() == "mine\n"
    assert cogspec.load("b.cog").ask("size(people)").values == expected


def test_showing_a_variable_of_a_network():
    Path("n.bif").write_text(
        "network n {}\nvariable A { type discrete [2] {on, off}; }\nprobability (A) { table 0.3, 0.7; }\n"
    )
    assert get_output('use "n.bif"\n:show A\n') == ["# From n.bif", "# States: on, off", "# Parents: none"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_in_the_repl(name):
    assert get_output(f":{name} --help\n")[0].startswith(f"usage: :{name}")


def test_a_command_prints_what_the_command_line_does():
    Path("m.cog").write_text(MODEL + "query q = P(C | E)\n")
    words = ["--set", "w=0.3", "--format", "csv"]
    assert get_output(f":run {' '.join(words)}\n", "m.cog") == get_output("", "run", "m.cog", *words)


def test_commands_take_expressions_without_quotes():
    assert any("P(E | C)" in line for line in get_output(MODEL + ":sweep P(E | C) w\n"))


def test_fits_comparisons_and_plots_run_when_entered():
    script = "param p = 0.5\ntable d {\nx, y\n1, 1\n1, 0\n2, 0\n2, 0\n}\nfit a = d.y ~ bernoulli(p)\n"
    lines = get_output(script + "fit b = a with p = 0.5\ncompare a, b\nplot a by d.x\n")
    assert ["p", "0.2500"] in [line.split() for line in lines]
    assert len(lines) > lines.index("compare") + 10


def test_help_covers_every_keyword_and_builtin():
    words = sorted({*BUILTINS, *KEYWORDS, *STATEMENT_WORDS})
    assert sum(line.startswith("# ") for line in get_output("".join(f":help {word}\n" for word in words))) == len(words)


def test_help_on_a_library_function_is_its_comment():
    lines = get_output(":help delta_p\n")
    assert (lines[0], lines[-1]) == ("use learning", "def delta_p(a, b, c, d)")
    assert lines[2].startswith("# Contingency")


def test_escape_sequences_in_comments_are_not_printed():
    assert "\x1b" not in "".join(get_output("let x = 1 # \x1b[2J\n:list\n:show x\n"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("P(An", ["Ann"]),
        ("P(Ann.s", ["self_aware", "says", "sure"]),
        ("P(panel[1].ex", ["expert"]),
        ("P(Ann.says[", ["A", '"polar bear"']),
        ("P(Hue = ", ["red", "green"]),
        ("x with role = s", ["sender"]),
        ("d.m", ['"mean rating"']),
        ("P(nobody.", []),
        ("noisy_o", ["noisy_or"]),
        ("deri", ["derive"]),
        ("use test", ["testimony"]),
        (":bel", [":beliefs"]),
        (":set k", ["k"]),
        (":load agents_1", ["agents_1a", "agents_1b"]),
    ],
)
def test_completion_lists_candidates(line, words):
    spec = cogspec.loads("""
        use testimony
        param k = 0.5
        factor role in {sender, reader}
        table d { id, mean rating \n 1, 2 }
        var Hue ~ uniform({red, green})
        var good[b in {A, "polar bear"}] ~ bernoulli(k)
        informant Ann(good, k, k, k, k, k)
        informant panel[i in 1..2](good, k, k, k, k, k)
    """)
    assert find_completions(spec, line)[1] == words


def test_undo_keeps_the_file_that_was_last_saved():
    Path("original.cog").write_text("param w = 0.5\n")
    get_output("param w = 0.6\nlet x = 1\n:save mine\n:undo\n:save\n", "original.cog")
    assert Path("original.cog").read_text() == "param w = 0.5\n"
    assert Path("mine.cog").read_text() == "param w = 0.6\n"


def test_undoing_a_load_goes_back_to_the_earlier_file():
    Path("one.cog").write_text("let x = 1\n")
    Path("two.cog").write_text("let y = 2\n")
    assert get_output(":load two\n:undo\n:save\n", "one.cog")[-1] == "Saved one.cog."


@pytest.mark.parametrize(
    ("entry", "hint"),
    [
        ("w = 0.5", "`:set w=0.5` changes `w`."),
        ("exit", "Did you mean `:quit`?"),
        ("help()", "Did you mean `:help`?"),
        (":load mine.zip", "`cogspec run mine.zip` runs it."),
        (":load notes.cog", "Did you mean `notes.cog.txt`?"),
    ],
)
def test_syntax_from_other_tools_gets_a_hint(entry, hint):
    Path("notes.cog.txt").write_text(MODEL)
    assert any(hint in line for line in run_script(f"{MODEL}{entry}\n")[1])


@pytest.mark.parametrize(
    ("entry", "undone"),
    [
        (":set w = 1/2", ":set w=1/2"),
        ("# weaker\nC -> E : 0.5  # a guess", "C -> E : 0.5"),
        ("table t {\n a\n 1\n}", "table t { ..."),
        (":load agents_2", ":load agents_2.cog"),
        (":reset", ":reset"),
    ],
)
def test_undo_reports_the_reverted_entry(entry, undone):
    assert get_output(f"{MODEL}{entry}\n:undo\n:undo\n")[-2:] == [f"Undid `{undone}`.", "Undid `C -> E : w`."]


@pytest.mark.parametrize("entry", [":pack p.zip", ":report p.html --seed 1", ":export p.bif"])
def test_output_flag_is_optional(entry):
    get_output(f"{MODEL}{entry}\n")
    assert Path(entry.split()[1]).stat().st_size


@pytest.mark.parametrize("entry", [":pack", ":pack a.zip -o b.zip", ":pack a.zip b.zip"])
def test_a_misused_command_gets_a_short_message(entry):
    status, lines = run_script(f"{MODEL}{entry}\n")
    assert (status, lines[1:]) == (2, ["`:help :pack` lists its options."])
    assert not list(Path().iterdir())


def test_pack_uses_the_saved_file_name():
    Path("first.cog").write_text(f'{MODEL}table d = "d.csv"\nquery q = d.x * w\n')
    Path("d.csv").write_text("x\n1\n")
    Path("later").mkdir()
    get_output(":save later/second\n:set w=0.5\n:pack p.zip\n", "first.cog")
    with zipfile.ZipFile("p.zip") as archive:
        assert b"param w = 0.5" in archive.read("spec/folder/second.cog")
    assert get_output("", "run", "p.zip")[-1].startswith("Reproduced")


@pytest.mark.parametrize(("save_command", "name"), [("", "learner_fit"), (":save mine\n", "mine")])
def test_pack_of_shipped_spec_omits_the_installation_path(save_command, name):
    get_output(f"{save_command}:pack p.zip\n", "learner_fit")
    with zipfile.ZipFile("p.zip") as archive:
        assert archive.read(f"spec/{name}.cog") == examples.list_shipped_specs()["learner_fit"].read_bytes()
        assert all(entry.count("/") <= 1 for entry in archive.namelist())


def test_a_pack_holds_the_whole_model_as_it_was_typed():
    get_output(f"{MODEL}query q = P(E)\n:pack -o p.zip\n")
    with zipfile.ZipFile("p.zip") as archive:
        assert archive.read("spec/model.cog").decode() == f"{MODEL}query q = P(E)\n"
