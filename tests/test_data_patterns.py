"""File patterns, `filename`, derived tables and `describe`. All data are simulated."""

import json
import pickle
import subprocess
import sys

import pytest

import cogspec
from cogspec import SpecError
from cogspec.cli.commands.watch import WatchedFiles
from cogspec.cli.main import main
from cogspec.data import patterns, table_loader
from cogspec.reporting.input_files import list_named_files

FILES = {
    "data/p1.csv": "task,key,rt\nintro,space,9\ntest,f,1\ntest,f,2\ntest,j,3\ntest,f,-99\n",
    "data/p2.CSV": "RT;task;key;browser\n4,5;test;j;firefox\n5,5;test;f;firefox\n8;outro;None;firefox\n",
    "data/empty.csv": "",
    "data/._p1.csv": "\0",
}
SPEC = """
table raw = "data/*.csv" with missing_values = {-99}
table trials = raw where raw.task = test
param p = 0.5
fit each = (trials.key = f) ~ bernoulli(p) by filename(trials)
"""


@pytest.fixture
def directory(tmp_path):
    root = tmp_path / "study [1]"  # not a pattern, as the spec does not write it
    (root / "data").mkdir(parents=True)
    for name, text in {**FILES, "spec.cog": SPEC}.items():
        (root / name).write_text(text, "utf-8")
    return root


def get_values(spec, expression):
    return spec.ask(expression).values.ravel().tolist()


def get_estimates(result):
    return {row["at"]["filename(trials)"]: row["estimates"]["p"] for row in result.rows}


def test_pattern_concatenates_files_and_matches_columns_by_name(directory):
    spec = cogspec.load(directory / "spec.cog")
    assert get_values(spec, "sum(raw.rt over raw where raw.rt != missing by filename(raw))") == [15, 18]
    assert get_values(spec, "count(raw.browser = missing over raw)") == [5]
    assert get_values(spec, "count(filename(row) = p2 for row in raw)") == [3]


@pytest.mark.parametrize("jobs", [1, 2])
def test_fit_by_filename_of_a_derived_table(directory, jobs):
    result = cogspec.load(directory / "spec.cog").using(jobs=jobs).run("each")
    assert get_estimates(result) == pytest.approx({"p1": 0.75, "p2": 0.5}, abs=1e-5)


def test_simulated_participants_get_their_own_file_names(directory):
    extra = "fit keys = trials.key ~ softmax(f: p, j: 0) by filename(trials)"
    simulated = cogspec.loads(SPEC + extra, folder=directory).simulate("keys", participants=3).to_pandas()
    refitted = cogspec.loads(SPEC + extra, folder=directory, tables={"trials": simulated}).run("keys")
    assert [row["n"] for row in refitted.rows] == [4, 2, 4]


def test_worker_needs_no_files(directory, monkeypatch):
    monkeypatch.setattr(table_loader, "ARROW_THRESHOLD_BYTES", 0)
    spec = cogspec.load(directory / "spec.cog")
    expected = get_estimates(spec.run("each"))
    files = pickle.loads(pytest.importorskip("cloudpickle").dumps(spec.files))
    (directory / "data").rename(directory / "moved")
    assert get_estimates(cogspec.Spec(spec.statements, files, {}).run("each")) == expected


def test_derived_table_renumbers_rows_and_joins_its_parent(directory):
    extra = """
        table late = trials where position(trials) > 4
        let centred = raw.rt - mean(raw.rt over raw where raw.rt != missing by filename(raw))
    """
    spec = cogspec.loads(SPEC + extra, folder=directory)
    assert get_values(spec, "position(late)") == [1, 2]
    assert get_values(spec, "centred * (late.rt > 0)") == [-1.5, -0.5]


def test_derived_table_can_exclude_participants(directory):
    extra = "table kept = trials where mean(trials.key = f over trials by filename(trials)) > 0.6"
    assert get_values(cogspec.loads(SPEC + extra, folder=directory), "size(kept)") == [4]


def test_derived_table_joins_other_tables_and_factors(directory):
    extra = """
        factor key in {f, j}
        let bonus = if key = f then 10 else 0
        table browser {
            name, lag
            firefox, 2
        }
    """
    spec = cogspec.loads(SPEC + extra, folder=directory)
    assert get_values(spec, "sum(bonus over trials)") == [40]
    assert get_values(spec, "sum(browser.lag over trials where trials.browser != missing)") == [4]


def test_ambiguous_cell_matters_only_in_rows_of_the_table(directory):
    with pytest.raises(SpecError, match=r"p2\.CSV:4:.*`None` in column `key`"):
        cogspec.load(directory / "spec.cog").ask("count(raw.key = f over raw)")


def test_frame_replaces_a_pattern_and_keeps_its_missing_values(directory):
    frame = {"task": ["test", "test", "intro"], "key": ["f", "j", "f"], "rt": [1, -99, 5]}
    spec = cogspec.load(directory / "spec.cog", tables={"raw": frame})
    assert get_values(spec, "trials.rt = missing") == [0, 1]
    with pytest.raises(SpecError, match=r"column named `filename\(trials\)`"):
        spec.run("each")
    spec = cogspec.load(directory / "spec.cog", tables={"trials": frame | {"filename(trials)": ["a"] * 3}})
    assert get_estimates(spec.run("each")) == pytest.approx({"a": 2 / 3}, abs=1e-5)


def test_filename_keeps_directories_if_all_names_are_equal(tmp_path):
    for name in ("s1", "s2/retest"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "trials.csv").write_text("x\n1\n")
    spec = cogspec.loads('table d = "**/trials.csv"', folder=tmp_path)
    rows = spec.ask("sum(d.x over d by filename(d))").rows
    assert [row["at"]["filename(d)"] for row in rows] == ["s1/trials", "s2/retest/trials"]


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ('table t = "data/*.tsv"', "no file matches"),
        ("table t = raw where raw.task = test and raw.task = intro", "No row of `raw`"),
        ("table t = raw where position(raw) > p", "only on the rows of `raw`"),
        ("table t = raw where raw.rt > 1", r"p1\.csv:6:.*is missing"),
        ('table t = "data/p1.csv" where t.rt > 1', "not of a file"),
        ("table t = raw", "another table with `where`"),
        ("table t = t where true", "in terms of itself"),
        ("table t = p where true", "`p` is not a table"),
        ('table t {\nx\n1\n} with sheet = "a"', "only to a table in a file"),
    ],
)
def test_invalid_table_declaration(directory, declaration, cause):
    with pytest.raises(SpecError, match=cause):
        cogspec.loads(SPEC + declaration, folder=directory).ask("size(t)")


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(table_loader, "MAX_TABLE_BYTES", 100), (patterns, "MAX_DIRECTORY_ENTRIES", 2)]
)
def test_limits_apply_to_the_whole_pattern(directory, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(SpecError, match="the limit of"):
        cogspec.load(directory / "spec.cog").ask("size(raw)")


def test_new_matching_file_is_detected(directory):
    files = WatchedFiles(directory)
    cogspec.Spec(cogspec.load(directory / "spec.cog").statements, files, {}).run("each")
    (directory / "data/notes.txt").touch()
    assert not files.has_changed()
    (directory / "data/p3.csv").touch()
    assert files.has_changed()


def test_matched_files_are_inputs_that_no_output_may_replace(directory):
    paths = list_named_files(cogspec.load(directory / "spec.cog").session)
    assert [path.name for path in paths] == ["empty.csv", "p1.csv", "p2.CSV"]


def test_describe_reports_files_skipped_rows_and_columns(directory, capsys):
    (directory / "data/p3.csv").write_text("task,rt\ntest,7\ntask,rt\ntest,7\nEND OF FILE\n")
    raw = cogspec.load(directory / "spec.cog").describe()["raw"]
    assert raw.records()[2] == {"column": "rt", "type": "number", "missing": 1, "distinct": 8, "levels": "1 to 9"}
    notes = "\n".join(raw.notes)
    for expected in ("10 rows from 3 files", "(repeated header)", "p3.csv:3", "p3.csv:5", "`None` in column"):
        assert expected in notes
    assert main(["describe", str(directory / "data/p1.csv"), "--format", "json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["results"]["data"]) == 3


def test_small_table_does_not_import_pyarrow(directory):
    program = "import sys, cogspec; cogspec.load('spec.cog').run_all(); print('pyarrow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=directory, text=True) == "False\n"
