"""Table loading from CSV dialects, workbooks, data frames and inline rows. All data are illustrative."""

import os

import openpyxl
import pandas as pd
import polars as pl
import pytest

from cogspec.data import table_loader
from cogspec.data.table_loader import load_files, load_frame, load_inline
from cogspec.errors import Source, Span, SpecError
from cogspec.syntax.parser import make_source, parse

PATH_SPAN = Span(Source("spec.cog", "d"), 0, 1)
CLEAN = "id,animal,seen,rt\n007,polar bear,TRUE,0.5\n008,café,False,-1250.25\n009,cow,true,NA\n"
COLUMNS = {
    "id": ["007", "008", "009"],
    "animal": ["polar bear", "café", "cow"],
    "seen": [True, False, True],
    "rt": [0.5, -1250.25, None],
}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read_columns(table):
    return {
        name: [cells[code] for code in codes]
        for column_index, name in enumerate(table.header)
        for cells, codes in [table.read_column(column_index)]
    }


@pytest.fixture
def read_table(tmp_path):
    def read_table(content, name="d.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_columns(load_files([tmp_path / name], PATH_SPAN))

    return read_table


CSV_DIALECTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR and no last line end": CLEAN.strip().replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": SEMICOLONS,
    "semicolons and decimal points": CLEAN.replace(",", ";"),
    "thousands": SEMICOLONS.replace("1250", "1.250"),
    "title": "Experiment 1\n" + CLEAN,
    "padded title": "Experiment 1,,,\n,,,\n" + CLEAN,
    "titles with commas over semicolons": "Study 1, spring\nRun 2, lab 3, room 4\nBy hand, mostly\n" + SEMICOLONS,
    "Excel's separator line": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": CLEAN.replace("007,polar bear", '"007" , "polar bear"'),
    "typeset": CLEAN.replace(" ", "\xa0").replace("-", "−").replace("é", "e\u0301"),
    "full-width digits": CLEAN.replace("0.5", "０．５"),
    **{word: CLEAN.replace("NA", word) for word in ["", "NaN", "nan", "n/a", "#N/A", "null"]},
}


@pytest.mark.parametrize("text", CSV_DIALECTS.values(), ids=CSV_DIALECTS)
def test_each_csv_dialect_gives_the_same_table(read_table, text):
    assert repr(read_table(text)) == repr(COLUMNS)  # as text, so that True is not 1


def test_long_identifiers_are_distinct_labels(read_table):
    identifiers = ["12345678901234567890", "12345678901234567891"]
    assert read_table("id\n" + "\n".join(identifiers)) == {"id": identifiers}


def test_one_column_keeps_its_empty_cells_and_lists(read_table):
    assert read_table('premises\ncow|horse\n""\nseal\n') == {"premises": ["cow|horse", None, "seal"]}


def test_single_column_has_no_title_rows(read_table):
    assert read_table("answer\nyes\nno\nyes; no\n") == {"answer": ["yes", "no", "yes; no"]}
    with pytest.raises(SpecError, match="2 cells, but the header has 1"):
        read_table("answer\nyes\nno\nyes, no\n")


def test_sparse_opening_rows_are_not_titles(read_table):
    assert read_table("a,b,c\nx,,\ny,,\np,q,r\n")["a"] == ["x", "y", "p"]


def test_qualtrics_header_rows_are_skipped(read_table):
    text = (
        'StartDate,ResponseId,Q1\nStart Date,Response ID,"How likely,\nfrom 0 to 100?"\n'
        '"{""ImportId"":""startDate""}","{""ImportId"":""_recordId""}","{""ImportId"":""QID1""}"\n'
        "2024-03-01 10:00:00,R_1,80\n2024-03-01 10:05:00,R_2,\n"
    )
    assert read_table(text)["Q1"] == [80, None]


def test_psychopy_export_is_parsed(read_table):
    header = "\ufeffcue,key.keys,key.rt,mouse.x,participant,\n"
    text = header + ',,,,01,\nA,left,0.61,"[0.1, 0.2]",01,\nB,None,,[],01,\n'
    assert read_table(text) == {
        "cue": [None, "A", "B"],
        "key.keys": [None, "left", None],
        "key.rt": [None, 0.61, None],
        "mouse.x": [None, "[0.1, 0.2]", None],
        "participant": ["01"] * 3,
    }


def test_jspsych_export_is_parsed(read_table):
    text = (
        '"rt","stimulus","response","trial_type","trial_index"\r\n'
        '"null","<p class=""big"">Hello;\r\n\r\nagain</p>","null","instructions","0"\r\n'
        '"512","cow.png","f","image-keyboard-response","1"\r\n'
    )
    columns = read_table(text)
    assert columns["stimulus"] == ['<p class="big">Hello;\n\nagain</p>', "cow.png"]
    assert (columns["rt"], columns["response"]) == ([None, 512], [None, "f"])


@pytest.mark.parametrize(
    ("text", "line", "marked", "cause"),
    [
        ("a,b,c\n1,2,3\n4,5\n", 3, "5", "2 cells, but the header has 3"),
        ('a,b\n"x\ny",2\n3,4,5\n', 4, "5", "3 cells, but the header has 2"),
        ("a,b\n1,2,3\n4,5,6\n", 2, "3", "3 cells, but the header has 2"),
        ("a,b\nx,2\nExported on Monday\n", 3, "Exported on Monday", "1 cell"),
        ('a,b\n1,"x\n2,y\n', 2, '"', "does not end with a quote"),
        ("a,b,a\n1,2,3\n", 1, "a", "both named `a`"),
        ('a,b\nx,"1,234"\n', 2, '"1,234"', "ambiguous"),
        ("a;b\nx;1.234\n", 2, "1.234", "ambiguous"),
        ("a,b\nx,1\ny,2\nTotal,3\n", 4, "Total", "adds up"),
        ("\n\n", 1, "", "empty"),
    ],
)
def test_invalid_file_error_has_the_cell_span(read_table, text, line, marked, cause):
    with pytest.raises(SpecError, match=cause) as caught:
        read_table(text)
    assert (caught.value.span.line, caught.value.span.text) == (line, marked)


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (CLEAN.encode("cp1252"), "d.csv", "not UTF-8 text .see its line 3"),
        (CLEAN.encode("utf-16"), "d.tsv", "not UTF-8"),
        ("{\\rtf1\\ansi " + CLEAN, "d.csv", "rich text"),
        ("About,,Answers,\n" + CLEAN, "d.csv", "with header = 2"),
        (CLEAN, "d.xlsx", "can't be read as a workbook"),
        (CLEAN, "d.sav", "not a CSV, TSV, xlsx, xls or ods file"),
    ],
)
def test_unsupported_format_errors(read_table, content, name, cause):
    with pytest.raises(SpecError, match=cause):
        read_table(content, name)


def test_unreadable_path_errors(tmp_path):
    with (tmp_path / "trials.csv").open("wb") as file:
        file.truncate(table_loader.MAX_TABLE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "cafe\u0301.csv").touch()
    causes = {
        "~/trials.csv": "home directory",
        "caf\xe9.csv": "accents|empty",  # macOS normalizes file names
        "trails.csv": "Did you mean `trials.csv`",
        "trials.csv": "1,000 MB",
        ".": "a directory",
        "pipe": "a pipe",
    }
    for name, cause in causes.items():
        with pytest.raises(SpecError, match=cause):
            load_files([tmp_path / name], PATH_SPAN)


def load_workbook(path, rows):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("after an empty sheet")
    for row in rows:
        sheet.append(row)
    book.save(path)
    return load_files([path], PATH_SPAN)


def test_workbook_cells_are_typed(tmp_path):
    rows = [[], ["Experiment 1"], [], list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]
    table = load_workbook(tmp_path / "d.xlsx", rows)
    assert repr(read_columns(table)) == repr(COLUMNS)
    assert (table.get_span(1, 3).line, table.get_span(1, 3).text) == (6, "-1250.25")


def test_spreadsheet_error_is_not_a_missing_value(tmp_path):
    table = load_workbook(tmp_path / "d.xlsx", [["a", "b"], [1, "#DIV/0!"]])
    assert read_columns(table) == {"a": [1], "b": ["#DIV/0!"]}


def test_qualtrics_workbook_header_rows_are_skipped(tmp_path):
    rows = [["StartDate", "Q1"], ["Start Date", "How likely?"], ["2024-03-01", 80]]
    assert read_columns(load_workbook(tmp_path / "d.xlsx", rows))["Q1"] == [80]


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pd.DataFrame(columns).set_index("id"),
        lambda columns: pd.DataFrame(columns).astype({"animal": "category"}),
    ],
)
def test_a_frame_gives_the_same_table_as_its_file(make):
    assert repr(read_columns(load_frame(make(COLUMNS), "d"))) == repr(COLUMNS)


@pytest.mark.parametrize(
    ("frame", "cause"), [([1, 2], "no columns"), ({"a": [1], "b": [1, 2]}, "numbers of rows"), ({"a": 1}, "not a list")]
)
def test_invalid_frame_errors(frame, cause):
    with pytest.raises(SpecError, match=cause):
        load_frame(frame, "d")


def test_inline_table_is_parsed():
    (declaration,) = parse(make_source("spec.cog", 'table d {\n a, b  # names\n\n "x, #1", 0.5\n y,\t2\n}'))
    table = load_inline(declaration.rows)
    assert read_columns(table) == {"a": ["x, #1", "y"], "b": [0.5, 2]}
    assert str(table.get_span(1, 1)) == "spec.cog:5:5"


@pytest.mark.parametrize(("separator", "kind"), [("\t", "tabs"), (";", "semicolons")])
def test_inline_table_rejects_other_separators(separator, kind):
    (declaration,) = parse(make_source("spec.cog", "table d {\n\ta|b\n\t1|2\n}".replace("|", separator)))
    with pytest.raises(SpecError, match=f"spec.cog:2:3: .* by {kind}"):
        load_inline(declaration.rows)


def test_inline_table_allows_tab_alignment():
    for rows in ["\ta\t# one column\n\t1", "\ta\t, b\n\t1\t, 2"]:
        (declaration,) = parse(make_source("spec.cog", f"table d {{\n{rows}\n}}"))
        assert read_columns(load_inline(declaration.rows))["a"] == [1]
