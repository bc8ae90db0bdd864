"""The file dialects of experiment software, and the options that resolve an ambiguity. All data are simulated."""

import csv
import gzip
import io
import itertools
import random

import openpyxl
import pandas as pd
import pytest
import xlwt

import cogspec
from cogspec import SpecError
from cogspec.data import arrow_reader, table_loader, workbook_reader


@pytest.fixture(params=["csv module", "pyarrow"])
def csv_parser(request, monkeypatch):
    if request.param == "pyarrow":
        monkeypatch.setattr(table_loader, "ARROW_THRESHOLD_BYTES", 0)


@pytest.fixture
def load_table_spec(tmp_path):
    def load_table_spec(content, options="", name="d.csv"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return cogspec.loads(f'table d = "{name}" {options and "with"} {options}', folder=tmp_path)

    return load_table_spec


def read_column(spec, name):
    """Read a column strictly, then return its cells from the labels of a result's rows."""
    return [row["at"][name] for row in spec.ask(f'd."{name}" = missing').rows]


PSYCHOPY = "x,trials.thisN,psychopyVersion\n"
RESULTS = {
    "repeated header": ("id,x\ns1,a\nid,x\ns2,b\n", "", ["a", "b"]),
    "repeated header after a byte-order mark": ("\ufeffid,x\ns1,a\n\ufeffid,x\ns2,b\n", "", ["a", "b"]),
    "repeated header in another order": ("id,x\ns1,1\nx,id\n2,s2\n", "", [1, 2]),
    "repeated header with a new column": ("id,x\ns1,1\nid,new,x\ns2,0,2\n", "", [1, 2]),
    "a label that is its column's name": ("x\nw\nx\ny\n", "", ["w", "x", "y"]),
    "labels that are column names": ("left,right,x\nleft,right,left\nright,left,tie\n", "", ["left", "tie"]),
    "Gorilla trailer": ("id,x\ns1,a\nEND OF FILE\n", "", ["a"]),
    "padded Gorilla trailers": ("id,x\ns1,a\nEND OF FILE,\nid,x\ns2,b\nEND OF FILE,\n", "", ["a", "b"]),
    "note under numbers": ("id,x\n1,a\n2,b\nExported on Monday,\n", "", ["a", "b"]),
    "note after a blank row": ("id,x\ns1,a\ns2,b\n\nExported on Monday\n", "", ["a", "b"]),
    "last row with missing cells": ("id,x\ns1,a\ns2,\n", "", ["a", None]),
    "Qualtrics in French": ("EndDate,x\nDate de fin,Quel côté ?\n2026-01-05,a\n", "", ["a"]),
    "Qualtrics legacy": ("V1,x\nResponseID,Which side?\nR_1,a\n", "", ["a"]),
    "Qualtrics without metadata": ("Q1,x\nHow sure are you?,Which side?\n5,a\n6,b\n", "", ["a", "b"]),
    "Qualtrics already cleaned": (
        "StartDate,ResponseId,x\n2026-01-05,R_1,a\n2026-01-06,R_2,b\n", "", ["a", "b"]
    ),
    "E-Prime header rows": ("STRING\tINTEGER\nEXPNAME\tVARIABLE\n1\t2\nname\tx\nt\t4\nt\t.\n", "", [4, None]),
    "header on a given line": ('"unclosed\n\n1,2,3,4\nid;x\n1;0,5\n', "header = 4", [0.5]),
    "PsychoPy None": (PSYCHOPY + "a,0,2025.1\nNone,1,2025.1\n", "", ["a", None]),
    "PsychoPy None as a label": (
        PSYCHOPY + "a,0,2025.1\nNone,1,2025.1\n", "missing_values = {}", ["a", "None"]
    ),
    "PsychoPy lists": ("x,y\n[0.5],1\n['f'],1\n[],1\n\"[1, 2]\",1\n", "", [0.5, "f", None, "[1, 2]"]),
    "unescaped quotes": ('id,x,y\n1,"say "hi", then go",2\n3,"no" he said,4\n5,a "b",6\n', "",
                         ['say "hi", then go', '"no" he said', 'a "b"']),
    "unescaped quotes over two lines": (
        PSYCHOPY + '"press "f"\nor, "j"",0,2025.1\n', "", ['press "f"\nor, "j"']
    ),
    "None among numbers": ("x,y\n1,1\nNone,1\n", "", [1, None]),
    "n/a among labels": ("x,y\na,1\nn/a,1\n", "", ["a", None]),
    "declared missing values": (
        "x,y\n-99.0,1\nlate,1\nNA,1\n2,1\n", "missing_values = {-99, late}", [None] * 3 + [2]
    ),
    "only the listed missing values": (
        "x,y\n-99,1\nNA,1\n,1\n", 'missing_values = {"", -99}', [None, "NA", None]
    ),
    "R write.table": ('"id" "x"\n"1" "a b" 400\n"2" "c \\"d\\"" NA\n', "", [400, None]),
    "aligned with spaces": ("id   x\n 1  10\n22   5\n", 'separator = " "', [10, 5]),
    "vertical bars": ("id|x\n1|a,b\n", 'separator = "|"', ["a,b"]),
    "multiple selection": ("id\tx\n1\t1,3\n2\t1,10\n3\t2\n", "", ["1,3", "1,10", 2]),
    "multiple selection beside decimal commas": ("y;x\n0,5;1,3\n0,7;1,2,4\n", "", ["1,3", "1,2,4"]),
    "decimal commas in a TSV": ("id\tx\n1\t1,3\n2\t0,5\n", "", [1.3, 0.5]),
    "declared decimal comma": ('id,x\n1,"1,3"\n2,1.234\n', 'decimal = ","', [1.3, 1234]),
    "declared decimal point": ('id\tx\n1\t1,234\n2\t1,3\n', 'decimal = "."', [1234, "1,3"]),
    "duplicate name of an unread column": ("t,x,t\n1,a,2\n", "", ["a"]),
    "identical duplicate columns": ("x,t,x\na,1,a\n", "", ["a"]),
    "ambiguous cell in an unread column": ("t,x\nNone,a\nlow,b\n", "", ["a", "b"]),
    "UTF-16": ("id\tx\r\n1\té\r\n".encode("utf-16"), 'encoding = "utf-16"', ["é"]),
}  # fmt: skip


@pytest.mark.parametrize(("content", "options", "expected"), RESULTS.values(), ids=RESULTS)
def test_dialect_gives_the_clean_column(load_table_spec, csv_parser, content, options, expected):
    assert repr(read_column(load_table_spec(content, options), "x")) == repr(expected)


@pytest.mark.parametrize(
    ("content", "line", "cause", "option"),
    [
        ("x,y\nlow,1\nNone,2\n", 3, "missing value or a label", "missing_values = {}"),
        ("y\tx\na\t2\nb\t1,3\n", 3, "decimal or a list", 'decimal = ","'),
        ('y,x\na,"1,234"\n', 2, "decimals or thousands", 'decimal = "."'),
        ("1,2,0.5\n1,3,0.7\n", 1, "not a header", "header = false"),
        ("s1,left,0.5\ns1,left,0.7\n", 1, "not a header", "header = false"),
        ("x,y\nms,points\n400,1\n500,2\n", 2, "second header", "header = 2"),
        ("id,x\n,ms\ns1,400\ns2,500\n", 2, "second header", "header = 1"),
        ("y;x\n0.5;300\n0.7;1.250\n", 3, "decimals or thousands", 'decimal = ","'),
        ("x,y,x\n1,2,3\n", 1, "both named `x`", "Rename"),
        ("id,x\na,1\nb,4\nMean,2.5\n", 4, "averages", "footer = 1"),
        ('id,x\na,"b\nc,"d"\n', 2, "does not end with a quote", "Close"),
    ],
)
def test_ambiguous_file_error_names_the_line_and_the_option(load_table_spec, csv_parser, content, line, cause, option):
    with pytest.raises(SpecError, match=cause) as caught:
        read_column(load_table_spec(content), "x")
    assert caught.value.span.line == line
    assert option in caught.value.mend


def test_error_in_a_file_of_many_blocks_names_its_line(load_table_spec, monkeypatch):
    monkeypatch.setattr(table_loader, "ARROW_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(arrow_reader, "_BLOCK_BYTES", 64)
    rows = '"two\nlines",1\n' * 100
    spec = load_table_spec(f"Title\ny,x\n{rows}y,x\n{rows}last,slow\nEND OF FILE\n")
    assert spec.ask("size(d)").values == [201]
    with pytest.raises(SpecError, match=r"d\.csv:404:6"):
        spec.ask("sum(d.x over d)")


def test_header_false_numbers_the_columns(load_table_spec):
    assert load_table_spec("1,2,0.5\n1,3,0.25\n", "header = false").ask("sum(d[3] over d)").values == [0.75]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("headers = 2", "Did you mean `header`"),
        ("header = 0", "a line number"),
        ("header = 9", "ends before line 9"),
        ("header = 1, header = 1", "set twice"),
        ('separator = ";;"', "one ASCII character"),
        ('decimal = ";"', "must be"),
        ('encoding = "zlib"', "text encoding"),
        ('sheet = "Trials"', "applies to workbooks"),
    ],
)
def test_invalid_option(load_table_spec, options, cause):
    with pytest.raises(SpecError, match=cause):
        load_table_spec("x\n1\n", options).ask("size(d)")


def test_gzip_limit_applies_after_decompression(load_table_spec, monkeypatch):
    content = gzip.compress(b"x\n" + b"1\n" * 1000)
    assert load_table_spec(content, name="d.csv.gz").ask("size(d)").values == [1000]
    with pytest.raises(SpecError, match="not a valid gzip file"):
        load_table_spec(content[:-9], name="d.csv.gz").ask("size(d)")
    monkeypatch.setattr(table_loader, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(SpecError, match="decompresses to more than"):
        load_table_spec(content, name="d.csv.gz").ask("size(d)")


def save_workbook(path, sheets):
    if path.suffix == ".xls":
        workbook = xlwt.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.add_sheet(name)
            for row_index, row in enumerate(rows):
                for column_index, cell in enumerate(row):
                    sheet.write(row_index, column_index, cell)
        workbook.save(path)
        return
    with pd.ExcelWriter(path) as writer:
        for name, rows in sheets.items():
            columns = itertools.zip_longest(*rows)
            pd.DataFrame(list(columns), dtype=object).T.to_excel(writer, sheet_name=name, header=False, index=False)


@pytest.mark.parametrize("name", ["d.xlsx", "d.xls", "d.ods"])
def test_sheet_is_chosen_only_if_unambiguous(load_table_spec, tmp_path, name):
    notes, trials = [["pilot"]], [["id", "x"], [1, 0.5], [2, 1.5]]
    save_workbook(tmp_path / name, {"Trials": trials, "Notes": notes})
    assert read_column(load_table_spec(None, name=name), "x") == [0.5, 1.5]
    save_workbook(tmp_path / name, {"Notes": notes, "Trials": trials})
    for options in ('sheet = "Trials"', "sheet = 2", 'sheet = Trials, decimal = ","'):
        assert read_column(load_table_spec(None, options, name), "x") == [0.5, 1.5]
    with pytest.raises(SpecError, match='with sheet = "Trials"'):
        load_table_spec(None, name=name).ask("size(d)")
    save_workbook(tmp_path / name, {"Pilot": trials, "Main": trials[:2]})
    with pytest.raises(SpecError, match="Pilot, Main"):
        load_table_spec(None, name=name).ask("size(d)")


def test_formula_without_a_saved_value_is_an_error_if_read(load_table_spec, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["id", "x"], [1, 2], [2, "=A3*2"]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "d.xlsx")
    spec = load_table_spec(None, name="d.xlsx")
    assert read_column(spec, "id") == [1, 2]
    with pytest.raises(SpecError, match=r"d\.xlsx:3:.*never calculated"):
        read_column(spec, "x")


def test_stray_cell_is_rejected_before_the_sheet_is_loaded(load_table_spec, tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["AZ1048576"] = "x", "stray"
    workbook.save(tmp_path / "d.xlsx")
    check_cell_count, counts = workbook_reader._check_cell_count, []
    monkeypatch.setattr(
        workbook_reader, "_check_cell_count", lambda *args: (counts.append(args[0]), check_cell_count(*args))
    )
    with pytest.raises(SpecError, match="spans 54,525,952 cells"):
        load_table_spec(None, name="d.xlsx").ask("size(d)")
    assert counts == [52 * 2**20]  # the check after loading is never reached


LABELS = ["left", "polar bear", "café", 'say "hi"', "a, b", "a; b", "two\nlines", "x\ty", "007", "50%", "日本"]
GENERATORS = [
    lambda rng: rng.randrange(-5, 2000),
    lambda rng: rng.randrange(-(10**5), 10**5) / 16 + 1 / 32,
    lambda rng: rng.choice(LABELS),
    lambda rng: rng.random() < 0.5,
]


def make_random_rows(rng):
    generators = rng.choices(GENERATORS, k=rng.randint(1, 4))
    rows = [
        [f"s{index}", *(None if rng.random() < 0.15 else generate(rng) for generate in generators)]
        for index in range(rng.choice([1, 3, 40]))
    ]
    return ["id", *(f"column {index}" for index in range(len(generators)))], rows


def write_delimited(rng, names, rows):
    """Return the bytes of a randomly chosen dialect, the options that it needs, and the file's name."""
    separator = rng.choice(",;\t|")
    decimal = rng.choice(".,") if separator != "," else "."
    marker = rng.choice(["", "NA", "n/a", "#N/A", "#NULL!", "-999"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    options = ["missing_values = {-999}"] * (marker == "-999")
    options += ['separator = "|"'] * (separator == "|") + ['encoding = "utf-16"'] * (encoding == "utf-16")

    def format_cell(cell):
        return marker if cell is None else repr(cell).replace(".", decimal) if type(cell) is float else cell

    records = [list(map(format_cell, row)) for row in rows]
    for extra in rng.sample([names, [], [""] * len(names)], rng.randrange(3)):
        records.insert(rng.randint(1, len(records)), extra)
    title = rng.choice([[], [["Experiment 1"]], [["Experiment 1"], []]])
    trailer = rng.choice([[], [["END OF FILE"]]])
    padding = rng.choice([[], [""]])
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=separator,
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows([*title, *(record and [*record, *padding] for record in [names, *records]), *trailer])
    content = text.getvalue().encode(encoding)
    is_compressed = rng.random() < 0.2
    return (gzip.compress(content) if is_compressed else content, ", ".join(options), "d.csv" + ".gz" * is_compressed)


def assert_round_trip(spec, names, rows):
    assert repr([read_column(spec, name) for name in names]) == repr(list(map(list, zip(*rows, strict=True))))


def test_random_tables_round_trip_through_text_dialects(load_table_spec, csv_parser):
    for seed in range(120):
        rng = random.Random(seed)
        names, rows = make_random_rows(rng)
        arguments = write_delimited(rng, names, rows)
        try:
            assert_round_trip(load_table_spec(*arguments), names, rows)
        except BaseException as error:
            error.add_note(f"seed {seed}: {arguments}")
            raise


@pytest.mark.parametrize("name", ["d.xlsx", "d.xls", "d.ods"])
def test_random_tables_round_trip_through_workbooks(load_table_spec, tmp_path, name):
    for seed in range(8):
        names, rows = make_random_rows(random.Random(seed))
        # The ods writer does not encode tabs and line breaks.
        rows = [[" ".join(cell.split()) if type(cell) is str else cell for cell in row] for row in rows]
        save_workbook(tmp_path / name, {"Trials": [["Experiment 1"], [], names, *rows]})
        assert_round_trip(load_table_spec(None, name=name), names, rows)
