"""Packs and reports omit the rows that every derived table excludes. All data are simulated."""

import zipfile

import pytest

import cogspec

FILES = {
    "ann.csv": "id,consent,y\nann,yes,1\nann,yes,0\n",
    "bob.csv": "id,consent,y\nbob,yes,1\nbob,yes,1\nbob,yes,0\n",
    "withdrawn.csv": "id,consent,y\nwithdrawn,no,1\n",
}
FIT = "param p = 0.5\nfit f = t.y ~ bernoulli(p) by t.id, filename(t)\n"


def write_pack(directory, source, **options):
    """Pack `source`, check that it reproduces, and return the packed table."""
    for name, content in FILES.items():
        (directory / name).write_text(content)
    cogspec.loads(f'table d = "*.csv"\n{source}', folder=directory).pack(directory / "p.zip", **options)
    assert cogspec.reproduce(directory / "p.zip").ok
    with zipfile.ZipFile(directory / "p.zip") as archive:
        return archive.read("spec/d.csv").decode()


def test_pack_drops_excluded_rows(tmp_path):
    table = write_pack(tmp_path, f"table t = d where d.consent = yes\n{FIT}")
    assert len(table.splitlines()) == 6
    assert "withdrawn" not in table


def test_pack_keeps_only_the_cells_that_a_condition_needs(tmp_path):
    table = write_pack(tmp_path, f"table t = d where d.consent != no\n{FIT}")
    assert table.splitlines()[-1] == "NA,no,NA,(excluded)"


def test_pack_keeps_rows_that_a_result_reads(tmp_path):
    source = f"table t = d where d.consent = yes\n{FIT}query total = sum(d.y over d)"
    assert "withdrawn,no,1" in write_pack(tmp_path, source)


def test_all_columns_keeps_excluded_rows(tmp_path):
    assert "withdrawn,no,1" in write_pack(tmp_path, f"table t = d where d.consent = yes\n{FIT}", all_columns=True)


@pytest.mark.parametrize("condition", ["= yes", "!= no"])
def test_report_omits_excluded_rows_of_an_inline_table(condition):
    rows = "id, consent, y\n ann, yes, 1\n withdrawn, no, 0"
    source = f"table d {{\n {rows}\n}}\ntable t = d where d.consent {condition}\nquery q = mean(t.y over t by t.id)"
    html = cogspec.loads(source).report().html
    assert "ann" in html
    assert "withdrawn" not in html
