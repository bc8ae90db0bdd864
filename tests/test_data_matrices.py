"""Matrix loading from wide and long tables. All data are illustrative."""

import numpy as np
import pandas as pd
import pytest

import cogspec
from cogspec.data.matrix_loader import load_matrix
from cogspec.data.table_loader import load_files, load_frame
from cogspec.errors import Source, Span, SpecError

WIDE = "animal,wings,flies\nrobin,1,0.9\npenguin,1,0\n"
LONG = "a,b,value\nrobin,wings,1\nrobin,flies,0.9\npenguin,wings,1\npenguin,flies,0\n"
EXPECTED = (("robin", "penguin"), ("wings", "flies"), [[1, 0.9], [1, 0]])


@pytest.fixture
def read_matrix(tmp_path):
    def read_matrix(text):
        (tmp_path / "m.csv").write_text(text, "utf-8")
        return load_matrix(load_files([tmp_path / "m.csv"], Span(Source("spec.cog", "m"), 0, 1)))

    return read_matrix


SHAPES = {
    "wide": WIDE,
    "blank corner": WIDE.removeprefix("animal"),
    "no corner, as R writes": WIDE.removeprefix("animal,"),
    "semicolons under a title": "Norms\n" + WIDE.replace(",", ";").replace(".", ","),
    "long": LONG,
    "long with a domain": "".join(f"birds,{line}\n" for line in LONG.split()),
    "long with an entry repeated": LONG + "robin,wings,1.0\n",
}


@pytest.mark.parametrize("text", SHAPES.values(), ids=SHAPES)
def test_every_shape_gives_the_same_matrix(read_matrix, text):
    matrix = read_matrix(text)
    assert (matrix.rows, matrix.columns, matrix.values.tolist()) == EXPECTED


def test_a_frame_with_row_names():
    rows, columns, values = EXPECTED
    matrix = load_matrix(load_frame(pd.DataFrame(values, list(rows), list(columns)), "m"))
    assert (matrix.rows, matrix.columns, matrix.values.tolist()) == EXPECTED


def test_a_blank_differs_from_an_unlisted_pair(read_matrix):
    matrix = read_matrix("a,b,value\nx,p,\ny,q,2\n")
    assert np.isnan(matrix.values).tolist() == [[True, True], [True, False]]
    assert matrix.is_listed.tolist() == [[True, False], [False, True]]


def test_numbered_rows_and_columns_agree(read_matrix):
    matrix = read_matrix(",1,2\n1,1,0.5\n2,0.5,1\n")
    assert matrix.rows == matrix.columns == (1, 2)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (WIDE + "bat,1\n", 4, "2 cells, but the header has 3"),
        (WIDE + "bat,1,1,1\n", 4, "4 cells, but the header has 3"),
        (WIDE + "robin,1,1\n", 4, "two rows are named `robin`"),
        (WIDE.replace("flies", "wings"), 1, "both named `wings`"),
        (WIDE.replace("0.9", "high"), 2, "`high` in column `flies` is not a number"),
        (WIDE.replace("penguin", ""), 3, "a name is missing"),
        (LONG + "robin,wings,0\n", 6, "given twice, as 1 and as 0"),
        (LONG + "Robin,beak,1\n", 6, "has `Robin`, and an earlier one `robin`"),
        (LONG + "bat,wings.,1\n", 6, "has `wings.`, and an earlier one `wings`"),
        (LONG.partition("\n")[2], 1, "header = false"),
        ("animal,wings\n", 1, "no matrix"),
    ],
)
def test_invalid_matrix_error_has_the_line(read_matrix, text, line, cause):
    with pytest.raises(SpecError, match=cause) as caught:
        read_matrix(text)
    assert caught.value.span.line == line


@pytest.fixture
def load_similarity(tmp_path):
    def load_spec(text, options=""):
        (tmp_path / "m.csv").write_text(text, "utf-8")
        return cogspec.loads(f'similarity s = "m.csv" {options}', folder=tmp_path)

    return load_spec


SIMILARITIES = {
    "no row labels": ("polar bear,otter,cow\n1,.6,.2\n.6,1,.3\n.2,.3,1\n", ""),
    "R's syntactic names": (",polar.bear,Otter,cow\npolar bear,1,.6,.2\notter,.6,1,.3\ncow,.2,.3,1\n", ""),
    "lower triangle": (",polar bear,otter\notter,.6,\ncow,.2,.3\n", ""),
    "no column labels": ("polar bear,1,.6,.2\notter,.6,1,.3\ncow,.2,.3,1\n", "with header = false"),
    "entries without a header": ("polar bear,otter,.6\npolar bear,cow,.2\notter,cow,.3\n", "with header = false"),
    "options": ("|polar bear|otter\notter|0,6|-\ncow|0,2|0,3\n", 'with separator = "|", missing_values = {"-"}'),
}


@pytest.mark.parametrize(("text", "options"), SIMILARITIES.values(), ids=SIMILARITIES)
def test_similarity_layouts_give_the_same_matrix(load_similarity, text, options):
    spec = load_similarity(text, options)
    assert spec.ask("size(rows(s))").values == [3]
    assert (spec.ask('s["polar bear", otter]').values, spec.ask("s[cow, otter]").values) == ([0.6], [0.3])


def test_similarity_without_labels_needs_header_false(load_similarity):
    with pytest.raises(SpecError, match="header = false"):
        load_similarity("1,.6\n.6,1\n").ask("s[1, 2]")
    assert load_similarity("1,.6\n.6,1\n", "with header = false").ask("s[1, 2]").values == [0.6]


def test_similarity_rejects_different_row_and_column_labels(load_similarity):
    with pytest.raises(SpecError, match="the column `otters` has no row"):
        load_similarity(",cow,otters\ncow,1,.6\notter,.6,1\n").ask("size(rows(s))")


def test_features_reject_values_as_row_labels(read_matrix):
    with pytest.raises(SpecError, match="not a row label"):
        read_matrix("wings,flies\n0.5,1\n0.25,0\n")
