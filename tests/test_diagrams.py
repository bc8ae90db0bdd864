"""Tests of network diagrams, as text and as parsed and rendered by Graphviz."""

from xml.etree import ElementTree

import pygraphviz
import pytest

import cogspec
from cogspec.cli.main import main

ROLES = """
factor role in {sender, reader}
agency(rate: 0.2, agent: 0.9, patient: 0.1)
var C ~ bernoulli(0.5)
var E[i in 1..3] ~ noisy_or(0.3)
when role = sender { agent C -> patient E : 0.8 }
when role = reader { C -> E : 0.7 }
"""


def build_dot_graph(text, **levels):
    return pygraphviz.AGraph(string=cogspec.loads(text).diagram(**levels).dot)


def get_labelled_edges(graph):
    """Return the (source, target, edge) labels in `graph`. The junction of an edge with disablers has none."""
    return {
        (a.attr["label"], b.attr["label"], (graph.get_edge(a, b).attr["label"] or "").strip()) for a, b in graph.edges()
    }


def test_terminal_diagram_shows_roles_and_hidden_preventer():
    assert repr(cogspec.loads(ROLES).diagram()).splitlines() == [
        "●        C ~ bernoulli(0.5)",
        "│  ○     F_C (hidden preventer)",
        "╰──┴─▶●  E[i] ~ noisy_or(0.3) for i in 1..3",
        "           agent C -> patient E[i] : 0.8 when role = sender",
        "           C -> E[i] : 0.7 when role = reader",
        "           F_C -| (C -> E[i])",
    ]


def test_crossed_lane_has_no_junction():
    text = "var A ~ bernoulli(0.5)\nvar B ~ bernoulli(A)\nvar C ~ bernoulli(A)\nvar D ~ bernoulli(B * C)"
    lanes = [line[:8].rstrip() for line in repr(cogspec.loads(text).diagram()).splitlines()]
    assert lanes == ["●", "├─▶●", "╰──│─▶●", "●◀─┴──╯"]


def test_diagram_is_restricted_to_given_levels():
    assert get_labelled_edges(build_dot_graph(ROLES, role="reader")) == {("C", "E[i]", "0.7, when role = reader")}


def test_edge_kinds_have_distinct_arrowheads():
    graph = build_dot_graph("""
        var C ~ bernoulli(0.5)
        var Q ~ bernoulli(0.5)
        var R ~ bernoulli(0.5)
        var w ~ beta(1, 1)
        var E ~ noisy_or(0.1)
        C -> E : w
        Q -| E : 0.4
        R -| (C -> E) : 0.3
    """)
    heads = {(edge[0].attr["label"], edge[1].attr["label"]): edge.attr["arrowhead"] for edge in graph.edges()}
    assert heads == {("C", ""): "none", ("", "E"): "", ("R", ""): "tee", ("Q", "E"): "tee", ("w", "E"): "vee"}


def test_plates_nest_inside_instances():
    graph = build_dot_graph("""
        use testimony
        var good[b in {A, B}] ~ bernoulli(0.5)
        informant panel[i in 1..40](good, 0.5, 0.9, 0.1, 0.9, 0.1)
    """)
    clusters = {cluster.graph_attr["label"]: cluster for cluster in graph.subgraphs()}
    [inner] = clusters["panel: informant, i in 1..40"].subgraphs()
    assert inner.graph_attr["label"] == "c in {A, B}"
    assert {node.attr["label"] for node in inner} == {"knows[c]", "says[c]", "sure[c]"}
    assert {edge[:2] for edge in get_labelled_edges(graph)} == {
        ("expert", "knows[c]"),
        ("knows[c]", "says[c]"),
        ("good[b]", "says[c]"),
        ("knows[c]", "sure[c]"),
        ("self_aware", "sure[c]"),
    }


@pytest.mark.parametrize(
    ("size", "edges"),
    [
        (3, {("X[1]", "X[2]", "0.5"), ("X[2]", "X[3]", "0.5")}),
        (500, {("X[i]", "X[i]", "0.5, between elements")}),
    ],
)
def test_only_short_chain_is_unrolled(size, edges):
    text = f"var X[i in 1..{size}] ~ noisy_or(0.1)\nX[i] -> X[i + 1] : 0.5 for i in 1..{size - 1}"
    assert get_labelled_edges(build_dot_graph(text)) == edges


def test_edge_label_notes_partial_plate_coverage():
    text = """
        var A[i in 1..30] ~ bernoulli(0.5)
        var B[i in 1..30] ~ bernoulli(A[31 - i])
        var one ~ bernoulli(A[7])
        var many ~ bernoulli(count(A[i] for i in 1..30) / 30)
    """
    assert get_labelled_edges(build_dot_graph(text)) == {
        ("A[i]", "B[i]", "between elements"),
        ("A[i]", "one", "from A[7]"),
        ("A[i]", "many", ""),
    }


def test_local_variables_of_two_calls_are_distinct_nodes():
    text = "def coin() {\n var c ~ bernoulli(0.5)\n return c\n}\n"
    text += "var A ~ bernoulli(coin())\nvar B ~ bernoulli(coin())"
    assert get_labelled_edges(build_dot_graph(text)) == {("c", "A", ""), ("c (2)", "B", "")}


def test_diagram_labels_are_escaped():
    label = r"<b>&amp;\N\l"
    svg = cogspec.loads(f'var X[i in {{"{label}"}}] ~ bernoulli(0.5)').diagram()._repr_svg_()
    assert f"i in {{{label}}}" in ElementTree.fromstring(svg).itertext()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("query q = 1", [], "no network of variables"),
        (ROLES, ["--at", "rol=sender"], "Did you mean `role`?"),
        (ROLES, ["--at", "role=sendr"], "Did you mean `sender`?"),
        (ROLES + "when role = reader { C -> C : 1 }", [], "no way to combine causes"),
        ("".join(f"var X{n} ~ bernoulli(0.5)\n" for n in range(301)), [], "301 nodes"),
    ],
)
def test_invalid_graph_command_reports_error(tmp_path, capsys, text, arguments, message):
    (tmp_path / "m.cog").write_text(text)
    assert main(["graph", str(tmp_path / "m.cog"), *arguments]) == 2
    assert message in capsys.readouterr().err
