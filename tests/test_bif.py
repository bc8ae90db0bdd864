"""The BIF parser. The networks are illustrative."""

import numpy as np
import pytest

from cogspec.data.network_files import read_network
from cogspec.errors import Source, Span, SpecError

VARIABLES = """network lawn { }
variable Rain { type discrete [ 2 ] { yes, no }; }
variable Hose { type discrete [ 3 ] { None, <5, 1_1 }; }
variable Wet { type discrete [ 2 ] { TRUE, FALSE }; }
probability ( Rain ) { table 0.2, 0.8; }
probability ( Hose ) { table 0.5, 0.25, 0.25; }
"""
LAWN = f"""{VARIABLES}probability ( Wet | Rain, Hose ) {{
  (yes, None) 0.7, 0.3;
  (no, None) 0.0, 1.0;
  (yes, <5) 0.9, 0.1;
  (no, <5) 0.4, 0.6;
  (no, 1_1) 0.9, 0.1;
  (yes, 1_1) 0.9, 0.1;
}}
"""
FLAT = VARIABLES + "probability ( Wet | Rain, Hose ) { table .7 .9 .9 0 .4 .9  .3 .1 .1 1 .6 .1; }"
WET = [[[0.7, 0.3], [0.9, 0.1], [0.9, 0.1]], [[0, 1], [0.4, 0.6], [0.9, 0.1]]]


@pytest.fixture
def read_bif(tmp_path):
    def read_bif(text):
        (tmp_path / "n.bif").write_bytes(text.encode())
        return read_network(tmp_path / "n.bif", Span(Source("spec.cog", "n"), 0, 1))

    return read_bif


DIALECTS = {
    "labelled rows": LAWN,
    "flat table": FLAT,
    "default": LAWN.replace("(yes, <5)", "default").replace("(no, 1_1) 0.9, 0.1;", ""),
    "no commas": LAWN.replace(",", ""),
    "no spaces after commas": LAWN.replace(", ", ","),
    "JavaBayes": FLAT.replace("Wet | Rain, Hose", '"Wet" "Rain" "Hose"').replace("yes, no", '"yes" "no"'),
    "comments": LAWN.replace(";\n", "; // a } b ; c\n/* (no, <5)\n 1, 0; */"),
    "properties": LAWN.replace("{ type", '{ property "position = (1, 2); }" ; type'),
    "Windows": "\ufeff" + LAWN.replace("\n", "\r\n"),
    "exponents": LAWN.replace("0.7", "7E-1"),
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_every_dialect_gives_the_same_network(read_bif, text):
    rain, hose, wet = read_bif(text)
    assert (rain.name, rain.states, rain.table.tolist()) == ("Rain", ("yes", "no"), [0.2, 0.8])
    assert (hose.states, wet.states) == (("None", "<5", "1_1"), ("TRUE", "FALSE"))
    assert wet.parents == ("Rain", "Hose")
    assert wet.table == pytest.approx(np.array(WET))


def test_row_that_sums_to_nearly_one_is_normalised(read_bif):
    hose = read_bif(LAWN.replace("0.5, 0.25, 0.25", "0.333, 0.333, 0.333"))[1]
    assert hose.table == pytest.approx([1 / 3] * 3, abs=1e-15)


@pytest.mark.parametrize(
    ("original", "replacement", "line", "cause"),
    [
        ("0.4, 0.6", "0.4, 0.5", 11, "sum to 0.9"),
        ("0.4, 0.6", "1.4, -0.4", 11, "negative"),
        ("0.4, 0.6", "0.4, 0.3, 0.3", 11, "2 probabilities are needed here, not 3"),
        ("0.4, 0.6", "nan, 1", 11, "other than probabilities"),
        (" 0.4, 0.6", "", 11, "needed here, not 0"),
        ("0.0, 1.0;\n  (yes, <5) 0.9, 0.1", "0;\n  (yes, <5) 1, 0.9, 0.1", 10, "needed here, not 3"),
        ("0.2, 0.8", "0.2, 0.7", 5, "sum to 0.9"),
        ("(no, <5)", "(no, <6)", 11, "`<6` is not a state of `Hose`"),
        ("(no, <5)", "(no)", 11, "one state of each parent"),
        ("(no, <5)", "(no, None)", 11, "given twice"),
        ("(no, <5) 0.4, 0.6;", "", 7, r"`\(no, <5\)` is missing"),
        ("0.4, 0.6;", "0.4, 0.6", 7, "missing `;`"),
        ("Rain, Hose", "Rain, Hoze", 7, "Did you mean `Hose`"),
        ("[ 3 ]", "[ 4 ]", 3, "4 states, but lists 3"),
        ("TRUE, FALSE", "TRUE, TRUE", 4, "`TRUE` twice"),
        ("variable Wet", "variable Rain", 4, "declared twice"),
        ("probability ( Rain ) { table 0.2, 0.8; }", "", 2, "no probabilities"),
        ("( Rain ) { table", "( Rain | Wet ) { default", 5, "cycle: Rain -> Wet -> Rain"),
        ("0.1;\n}", "0.1;", 7, "has its `}`"),
        ("network lawn", "net lawn", 1, "file is in BIF"),
        ("network", "/* network", 1, "never closed"),
    ],
)
def test_malformed_file_is_rejected_at_its_line(read_bif, original, replacement, line, cause):
    with pytest.raises(SpecError, match=cause) as caught:
        read_bif(LAWN.replace(original, replacement))
    assert caught.value.span.source.name.endswith("n.bif")
    assert caught.value.span.line == line


def test_flat_table_order_error_has_a_hint(read_bif):
    with pytest.raises(SpecError, match="(?s)in the row .*first state's probability in every row"):
        read_bif(VARIABLES + "probability ( Wet | Rain ) { table 0.9 0.1 0.2 0.8; }")


def test_default_row_is_subject_to_the_table_size_limit(read_bif):
    names = [f"v{number}" for number in range(40)]
    text = "".join(f"variable {name} {{ type discrete [ 2 ] {{ a, b }}; }}" for name in names)
    with pytest.raises(SpecError, match="past the limit"):
        read_bif(f"{text} probability ( {' '.join(names)} ) {{ default 0.5, 0.5; }}")
