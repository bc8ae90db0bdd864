"""Bayesian networks in formats other than BIF, and gzipped networks. The network is illustrative."""

import gzip

import numpy as np
import pytest
from test_bif import LAWN, WET

import cogspec
from cogspec.data import network_xml
from cogspec.data.network_files import read_network
from cogspec.errors import Source, Span, SpecError

HUGIN = r"""net { node_size = (80 40); HR_Desc = "50% {wet}; \"dry\""; }
discrete node Rain { label = "states = none"; states = (yes no); }
node Hose { states = ("None" "<5" "1_1"); position = (10 20); }
node Wet { states = ( "TRUE" "FALSE" ); }
potential (Rain |) { data = (0.2 0.8); }
potential ( Hose ) { data = ( 0.5 0.25 0.25 ); experience = (9); }
potential (Wet | Rain Hose) {
  data = (((0.7 0.3)(0.9 0.1)(0.9 0.1))  % Rain=yes; "
          ((0.0 1.0)(0.4 0.6)(0.9 0.1)));
}
"""
DSC = """belief network "unknown"
node Rain { name: "rain: today"; type : discrete [ 2 ] = { "yes", "no" }; }
node Hose { type : discrete [ 3 ] = { "None", "<5", "1_1" }; }
node Wet { type : discrete [ 2 ] = { "TRUE", "FALSE" }; }
probability ( Rain ) { 0.2, 0.8; }
probability ( Hose ) { 0.5, 0.25, 0.25; }
probability ( Wet | Rain, Hose ) {
  (0, 0) : 0.7, 0.3;
  (1, 0) : 0.0, 1.0;
  (1,1) : 0.4, 0.6;
  default : 0.9, 0.1;
}
"""
XMLBIF = """<?xml version="1.0"?>
<!DOCTYPE BIF [ <!ELEMENT BIF ( NETWORK )*> <!ATTLIST VARIABLE TYPE (nature|decision|utility) "nature"> ]>
<BIF VERSION="0.3"><NETWORK><NAME>lawn</NAME>
<VARIABLE TYPE="nature"><NAME>Rain</NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<VARIABLE><NAME>Hose</NAME><OUTCOME>None</OUTCOME><OUTCOME>&lt;5</OUTCOME><OUTCOME>1_1</OUTCOME></VARIABLE>
<VARIABLE><NAME> Wet </NAME><OUTCOME>TRUE</OUTCOME><OUTCOME>FALSE</OUTCOME></VARIABLE>
<DEFINITION><FOR>Rain</FOR><TABLE>0.2 0.8</TABLE></DEFINITION>
<DEFINITION><FOR>Hose</FOR><TABLE>0.5 0.25 0.25</TABLE></DEFINITION>
<DEFINITION><FOR>Wet</FOR><GIVEN>Rain</GIVEN><GIVEN>Hose</GIVEN>
<TABLE>0.7 0.3 0.9 0.1 0.9 0.1 <!-- no rain --> 0.0 1.0 0.4 0.6 0.9 0.1</TABLE></DEFINITION>
</NETWORK></BIF>
"""
XDSL = """<?xml version="1.0" encoding="ISO-8859-1"?>
<smile version="1.0" id="lawn"><nodes>
<cpt id="Rain"><state id="yes"/><state id="no"/><probabilities>0.2 0.8</probabilities></cpt>
<cpt id="Hose"><state id="None"/><state id="&lt;5"/><state id="1_1"/>
<probabilities>0.5 0.25 0.25</probabilities></cpt>
<cpt id="Wet"><state id="TRUE"/><state id="FALSE"/><parents>Rain Hose</parents>
<probabilities>0.7 0.3 0.9 0.1 0.9 0.1 0.0 1.0 0.4 0.6 0.9 0.1</probabilities></cpt>
</nodes><extensions><genie app="GeNIe 4.1"><node id="Rain"><name>Rain</name></node></genie></extensions>
</smile>
"""
FORMATS = {"net": HUGIN, "dsc": DSC, "xml": XMLBIF, "xdsl": XDSL}
DETERMINISTIC_NODE = """<deterministic id="Dry"><state id="a"/><state id="b"/><state id="c"/>
<parents>Rain</parents><resultingstates>c a</resultingstates></deterministic></nodes>"""


@pytest.fixture
def read_content(tmp_path):
    def read_content(suffix, content):
        path = tmp_path / f"n.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_network(path, Span(Source("spec.cog", "n"), 0, 1))

    return read_content


@pytest.mark.parametrize("variant", ["plain", "windows", "gzip"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [*FORMATS.items(), ("bif", LAWN), ("BIF", XMLBIF)],
    ids=[*FORMATS, "bif", "xml as bif"],
)
def test_each_format_gives_the_same_network(read_content, suffix, text, variant):
    if variant == "gzip":
        rain, hose, wet = read_content(f"{suffix}.gz", gzip.compress(text.encode()))
    else:
        rain, hose, wet = read_content(suffix, text if variant == "plain" else "\ufeff" + text.replace("\n", "\r\n"))
    assert (rain.name, rain.states, rain.table.tolist()) == ("Rain", ("yes", "no"), [0.2, 0.8])
    assert (hose.states, wet.states) == (("None", "<5", "1_1"), ("TRUE", "FALSE"))
    assert (wet.name, wet.parents) == ("Wet", ("Rain", "Hose"))
    assert wet.table == pytest.approx(np.array(WET))


def test_xml_is_decoded_in_its_declared_encoding(read_content):
    assert read_content("xdsl", XDSL.replace('"yes"', '"sí"').encode("latin-1"))[0].states == ("sí", "no")


def test_a_deterministic_node_has_one_hot_rows(read_content):
    node = read_content("xdsl", XDSL.replace("</nodes>", DETERMINISTIC_NODE))[-1]
    assert node.table.tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("suffix", "original", "replacement", "line", "message"),
    [
        ("net", "0.4 0.6", "0.4 0.5", 7, r"in the row `\(no, <5\)`, the probabilities sum to 0.9"),
        ("net", "(0.4 0.6)", "", 7, "12 probabilities are needed here, not 10"),
        ("net", "data = (0.2 0.8)", "model_data = (x)", 5, "needs one `data` attribute"),
        ("net", "discrete node", "continuous node", 2, "`continuous` declarations are not supported"),
        ("net", "node Wet", "decision Wet", 4, "`decision` declarations are not supported"),
        ("net", "net {", "*Vertices 3 {", 1, "Hugin's NET language"),
        ("net", "(Rain |)", "(Rain Hose |)", 5, "`Rain Hose` is not a declared variable"),
        ("dsc", "(1,1)", "(1,3)", 10, "`3` is not a state of `Hose`"),
        ("dsc", "0.4, 0.6", "0.4, 0.5", 10, "sum to 0.9"),
        ("dsc", "default :", "function : max;", 11, "a row such as"),
        ("xml", 'TYPE="nature"', 'TYPE="decision"', 4, "unsupported node type `decision`"),
        ("xml", "<GIVEN>Hose", "<GIVEN>Hoze", 9, "Did you mean `Hose`"),
        ("xml", "0.2 0.8</TABLE>", "0.2 0.8", 7, "invalid XML: mismatched tag"),
        ("xml", "[ <!ELEMENT", '[ <!ENTITY a "b"> <!ELEMENT', 2, "entity `a` is not supported"),
        ("xml", "BIF", "graphml", 3, "root element is `graphml`"),
        ("xdsl", "cpt", "noisymax", 3, "unsupported node type `noisymax`"),
        ("xdsl", "</nodes>", "</nodes><dynamic/>", 8, "dynamic networks"),
        ("xdsl", "GeNIe 4.1", "aGrUM 3.3.1", 6, "row order of `Wet` is ambiguous"),
        ("xdsl", "ISO-8859-1", "unknown", 1, "encoding"),
        ("xdsl", "</nodes>", DETERMINISTIC_NODE.replace("c a", "c d"), 8, "`d` is not a state of `Dry`"),
        ("xdsl", "</nodes>", DETERMINISTIC_NODE.replace("c a", "c"), 8, "2 resulting states are needed"),
    ],
)
def test_an_invalid_file_is_rejected_at_its_line(read_content, suffix, original, replacement, line, message):
    with pytest.raises(SpecError, match=message) as caught:
        read_content(suffix, FORMATS[suffix].replace(original, replacement))
    assert (caught.value.span.source.name.endswith(suffix), caught.value.span.line) == (True, line)


def test_the_xml_element_limit_is_enforced(read_content, monkeypatch):
    monkeypatch.setattr(network_xml, "MAX_XML_ELEMENTS", 10)
    with pytest.raises(SpecError, match="more than 10 XML elements"):
        read_content("xdsl", XDSL)


@pytest.mark.parametrize("suffix", FORMATS)
def test_use_loads_a_gzipped_network(tmp_path, suffix):
    (tmp_path / f"n.{suffix}.gz").write_bytes(gzip.compress(FORMATS[suffix].encode()))
    spec = cogspec.loads(f'use "n.{suffix}.gz"\nquery q = P(Wet = TRUE | Rain = no)', folder=tmp_path)
    assert spec.run("q").values == pytest.approx([0.25 * 0.4 + 0.25 * 0.9])


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("n.rda", "(?s)R data file.*write.bif"), ("n.RDS", "R data file"), ("n.uai.gz", "(?s)UAI.*saveBN")],
)
def test_an_unsupported_format_is_named_with_its_conversion(tmp_path, file_name, message):
    (tmp_path / file_name).write_bytes(b"\xfd7zXZ\0")
    with pytest.raises(cogspec.SpecError, match=message):
        cogspec.loads(f'use "{file_name}"', folder=tmp_path)
