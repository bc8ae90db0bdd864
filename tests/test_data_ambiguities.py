"""Files whose rows, cells or names have two readings. All data are simulated."""

import pytest

import cogspec
from cogspec import SpecError
from cogspec.data import table_loader


@pytest.fixture(params=["csv module", "pyarrow"])
def load(request, tmp_path, monkeypatch):
    if request.param == "pyarrow":
        monkeypatch.setattr(table_loader, "ARROW_THRESHOLD_BYTES", 0)

    def load_spec(files, options="", declaration="table d"):
        for name, content in ({"d.csv": files} if isinstance(files, str) else files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return cogspec.loads(f'{declaration} = "**/*" {options and "with"} {options}', folder=tmp_path)

    return load_spec


def read_column(spec):
    return [row["at"]["y"] for row in spec.ask("d.y = missing").rows]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["old/p1.csv", "young/p2.csv"], ["p1", "p2"]),
        (["old/p1.csv", "old/p2.csv", "young/p1.csv"], ["old/p1", "old/p2", "young/p1"]),
        (["s1/trials.csv", "s2/Trials.csv"], ["s1/trials", "s2/Trials"]),
        (["p1.csv", "p1.tsv"], ["p1.csv", "p1.tsv"]),
    ],
)
def test_distinct_files_have_distinct_names(load, paths, expected):
    rows = load(dict.fromkeys(paths, "y\n1\n")).ask("sum(d.y over d by filename(d))").rows
    assert [row["at"]["filename(d)"] for row in rows] == expected


def test_true_equals_one_in_a_mixed_column(load):
    spec = load("s,y\n1,TRUE\n2,1\n3,0\n4,FALSE\n5,1\n")
    conditions = ["= 1", "= true", "= false", "!= 1", "in {1}"]
    assert [spec.ask(f"count(d.y {each} over d)").values[0] for each in conditions] == [3, 3, 2, 2, 3]


AMBIGUOUS_ROWS = {
    "pilot response ID": ("ResponseId,y\npilot,a\nR_1,b\nR_2,b\n", 2, "header = 1", ["a", "b", "b"]),
    "unknown start date": ("StartDate,y\nunknown,a\n2020-01-02,b\n", 2, "header = 1", ["a", "b"]),
    "catch trials": ("t,y\n1,4\n2,5\ncatch,\ncatch,\n", 4, "footer = 0", [4, 5, None, None]),
    "after an empty row": ("t,y\ncat,4\ndog,5\n\nbird,\n", 5, "footer = 0", [4, 5, None]),
    "mean and SD": ("s,y\na,2\nb,4\nc,6\nMean,4\nSD,2\n", 5, "footer = 2", [2, 4, 6]),
    "N and mean": ("s,y\na,2\nb,4\nc,9\nN,3\nMean,5\n", 5, "footer = 2", [2, 4, 9]),
    "a trait called mean": ("trait,y\nkind,2\nrude,4\nmean,3\n", 4, "footer = 0", [2, 4, 3]),
}


@pytest.mark.parametrize(("content", "line", "option", "expected"), AMBIGUOUS_ROWS.values(), ids=AMBIGUOUS_ROWS)
def test_ambiguous_row_error_shows_an_option_that_resolves_it(load, content, line, option, expected):
    with pytest.raises(SpecError, match=f"with {option}") as caught:
        read_column(load(content))
    assert caught.value.span.line == line
    assert read_column(load(content, option)) == expected


UNAMBIGUOUS = {
    "repeated header in other case": ("cond,y\neasy,left\nCond,y\nhard,right\n", "", ["left", "right"]),
    "items named like the columns": ("x,y\nX,Y\nX,Z\n", "", ["Y", "Z"]),
    "missing value's case": ("x,y\n1,timeout\n2,Timeout\n3,a\n", "missing_values = {timeout}", [None, None, "a"]),
    "PsychoPy footer": ("x,y,n\n1,2,1\n2,4,1\n\nextraInfo\nparticipant,12\nsession,1\n", "", [2, 4]),
    "thousands beside a grouped decimal": ('x,y\n1,"1,733"\n2,"1,250.5"\n', "", [1733, 1250.5]),
    "footer of each file": ({"a.csv": "x,y\n1,2\nend,0,0\n", "b.csv": "x,y\n1,3\nend\n"}, "footer = 1", [2, 3]),
}  # fmt: skip


@pytest.mark.parametrize(("files", "options", "expected"), UNAMBIGUOUS.values(), ids=UNAMBIGUOUS)
def test_unambiguous_file_gives_the_clean_column(load, files, options, expected):
    assert read_column(load(files, options)) == expected


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"a.csv": "x;y\n1;0,512\n", "b.csv": "x,y\n1,1.512\n2,0.734\n"}, 'decimal = ","', "`1.512`.*ambiguous"),
        ({"a.csv": "x;y\n1;0,512\n", "b.csv": "x,y\n1,1.512\n"}, 'decimal = ","', "`1.512`.*ambiguous"),
        ({"a.csv": "x,y\neasy,left\n", "b.csv": "easy,left\nhard,right\n"}, "", "no column name in common"),
        ({"README.txt": "Study one\nin May\n", "a.csv": "x,y\n1,2\n"}, "", "README.txt.*no column name in common"),
        ({"d.xls": "x\ty\n1\t2\n"}, "", "extension to `.txt`"),
    ],
)
def test_inconsistent_files_are_rejected(load, files, options, cause):
    with pytest.raises(SpecError, match=cause):
        read_column(load(files, options))


def test_triangle_without_trailing_separators_is_a_matrix_but_not_a_table(load):
    content = ",a,b,c\na,1\nb,0.2,1\nc,.3,.4,1\n"
    assert load(content, declaration="similarity s").ask('s["b", "c"]').values == [0.4]
    with pytest.raises(SpecError, match="2 cells, but the header has 4"):
        load(content).ask("size(d)")
