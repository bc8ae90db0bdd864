"""Comparisons of cells, and the notes and errors that explain how a column was read."""

import pytest

import cogspec
from cogspec import SpecError


@pytest.fixture
def run(tmp_path):
    def run_query(contents, source, declaration='table d = "*.csv"'):
        for index, content in enumerate(contents, 1):
            (tmp_path / f"p{index}.csv").write_text(content)
        return cogspec.loads(f"{declaration}\n{source}", folder=tmp_path).run("q")

    return run_query


def test_zero_padded_cells_are_ordered_as_numbers(run):
    assert run(["subject\n08\n09\n10\n"], "query q = count(d.subject > 8 over d)").values == [2]


def test_cluster_matches_file_labels_in_any_case(run):
    features = "animal,a,b,c\nHorse,1,1,0\nCow,1,1,0.1\nSeal,0,0.2,1\n"
    source = "use induction\nlet tree = cluster(cosine(traits))\n"
    source += "query q = count(x in parent(horse, tree) for x in {cow, seal})"
    assert run([features], source, 'features traits = "p1.csv"').values == [1]


def test_note_names_a_file_that_lacks_a_read_column(run):
    result = run(["phase,y\ntest,1\n", "block,y\ntest,1\n"], "table t = d where d.phase = test\nquery q = size(t)")
    assert "`d.phase` is missing in every row of" in result.notes[0]
    assert "p2.csv" in result.notes[0]


def test_note_shows_how_to_distinguish_merged_spellings(run):
    content, query = "cue,y\nAB,1\nAb,0\n", "query q = mean(d.y over d by d.cue)"
    assert 'set distinct = {"AB", "Ab"}' in run([content], query).notes[0]
    result = run([content], f'set distinct = {{"AB", "Ab"}}\n{query}')
    assert (result.values.tolist(), result.notes) == ([1, 0], ())


@pytest.mark.parametrize(
    ("content", "source", "expected"),
    [
        ("k;y\n1;3,45\n2;2,5\n3;4,10\n", "query q = mean(d.y over d)", 'with decimal = ","'),
        ("cue,y\nA,1\na,2\n", "query q = d.y with d = a", "letter case.*set distinct"),
        ("x,y\n1,2\n", "query q = count(d.condition = easy over d)", "`condition` is not among the columns"),
        ("s,y\n8,1\n9,2\n", "with missing_values = {9}\nquery q = mean(d.y over d by d.s)", "missing in every column"),
    ],
)
def test_error_names_the_cause(run, content, source, expected):
    with pytest.raises(SpecError, match=expected):
        run([content], "", 'table d = "*.csv"' + (" " if source.startswith("with") else "\n") + source)
