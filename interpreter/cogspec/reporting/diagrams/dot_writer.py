"""Writes a plate graph in DOT, the language of Graphviz."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from cogspec.reporting.diagrams.edge_labels import EdgeKind
from cogspec.reporting.diagrams.plate_notation import DiagramEdge, DiagramNode, PlateGraph

_PREVENTER_COLOUR = "#b34700"
_MUTED_COLOUR = "#6b7280"
_MAX_LABEL_LENGTH = 60  # characters in a label


def format_dot(graph: PlateGraph) -> str:
    """Return `graph` as DOT. Node ids are numbers, so user text occurs only in quoted labels."""
    ids = {node.name: f"n{index}" for index, node in enumerate(graph.nodes)}
    lines = [
        'graph [fontname="Helvetica", fontsize=11, nodesep=0.4, ranksep=0.45, pad=0.1]',
        'node [fontname="Helvetica", fontsize=13, style=filled, fillcolor=white, margin=0.04, width=0.55]',
        'edge [fontname="Helvetica", fontsize=10, arrowsize=0.8]',
        *_format_clusters(graph.nodes, 0, "cluster", ids, graph.edges),
        *_format_edges(graph, ids),
    ]
    return "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _format_clusters(
    nodes: Sequence[DiagramNode], depth: int, cluster_id: str, ids: dict[str, str], edges: Sequence[DiagramEdge]
) -> Iterator[str]:
    members_by_cluster = defaultdict(list)
    for node in nodes:
        if len(node.clusters) > depth:
            members_by_cluster[node.clusters[depth]].append(node)
            continue
        name = node.name.rpartition(".")[2] if any(cluster.instance for cluster in node.clusters) else node.name
        style = (
            {"style": "dashed", "color": _PREVENTER_COLOUR, "fontcolor": _PREVENTER_COLOUR} if node.is_hidden else {}
        )
        yield f"{ids[node.name]} {_format_attributes(label=name, **style)}"
    for index, (cluster, members) in enumerate(members_by_cluster.items()):
        fill_colour = "#f3f5f8" if cluster.instance else "white"
        style = {
            "color": _MUTED_COLOUR if cluster.indices else fill_colour,
            "fillcolor": fill_colour,
            "style": "rounded,filled",
        }
        style |= {"label": ", ".join(filter(None, cluster)), "labelloc": _choose_label_location(members, edges)}
        yield f"subgraph {cluster_id}_{index} {{"
        yield f"  graph {_format_attributes(labeljust='r', fontcolor=_MUTED_COLOUR, **style)}"
        yield from (f"  {line}" for line in _format_clusters(members, depth + 1, f"{cluster_id}_{index}", ids, edges))
        yield "}"


def _choose_label_location(members: Sequence[DiagramNode], edges: Sequence[DiagramEdge]) -> str:
    """Return the `labelloc` for the cluster of `members`: the top if edges only leave it, or else the bottom."""
    member_names = {node.name for node in members}
    crossings = {(edge.source in member_names, edge.target in member_names) for edge in edges}
    return "t" if (True, False) in crossings and (False, True) not in crossings else "b"


def _format_edges(graph: PlateGraph, ids: dict[str, str]) -> Iterator[str]:
    """Yield the edges of `graph`. One that can be disabled is split at a point node, which its disablers target."""
    disablers = [edge for edge in graph.edges if edge.attributes.kind is EdgeKind.DISABLES]
    parallel_edges: dict[tuple[Any, ...], list[DiagramEdge]] = defaultdict(list)  # these differ only in their guards
    for edge in graph.edges:
        if edge.attributes.kind is not EdgeKind.DISABLES:
            disabler_styles = tuple(
                dict.fromkeys(
                    (ids[disabler.source], _format_edge_style([disabler]))
                    for disabler in disablers
                    if _is_disabler_of(disabler, edge)
                )
            )
            parallel_edges[
                disabler_styles, edge.source, edge.target, edge.attributes.kind, not edge.attributes.when and edge
            ].append(edge)
    for index, (key, edges) in enumerate(parallel_edges.items()):
        source, target = ids[edges[0].source], ids[edges[0].target]
        if disabler_styles := key[0]:
            junction = f"link{index}"
            yield f'{junction} [shape=point, width=0.06, fillcolor=black, label=""]'
            yield f"{source} -> {junction} {_format_attributes(arrowhead='none', penwidth='1.4', weight='8')}"
            yield from (f"{disabler} -> {junction} {style}" for disabler, style in disabler_styles)
            source = junction
        yield f"{source} -> {target} {_format_edge_style(edges)}"


def _is_disabler_of(disabler: DiagramEdge, edge: DiagramEdge) -> bool:
    if edge.attributes.kind is not EdgeKind.GENERATES or (disabler.disabled_cause, disabler.target) != edge[:2]:
        return False
    is_hidden = not disabler.attributes.strength
    return not is_hidden or (any(edge.attributes.roles) and disabler.attributes.when == edge.attributes.when)


def _format_edge_style(edges: Sequence[DiagramEdge]) -> str:
    label, attributes = (
        "\n".join(f" {_format_edge_label(edge)} " for edge in edges if _format_edge_label(edge)),
        edges[0].attributes,
    )
    tee_style = {"arrowhead": "tee", "arrowsize": "1.2", "color": _PREVENTER_COLOUR, "fontcolor": _PREVENTER_COLOUR}
    match attributes.kind:
        case EdgeKind.DEPENDS:
            return _format_attributes(label=label, color=_MUTED_COLOUR, fontcolor=_MUTED_COLOUR, arrowhead="vee")
        case EdgeKind.GENERATES:
            return _format_attributes(label=label, penwidth="1.4", weight="2")
        case EdgeKind.DISABLES if not attributes.strength:
            return _format_attributes(style="dashed", **tee_style)
    return _format_attributes(label=label, penwidth="1.4", **tee_style)


def _format_edge_label(edge: DiagramEdge) -> str:
    _, strength, (cause_role, effect_role), when, cause = edge.attributes
    roles = f"{cause_role or 'cause'} → {effect_role or 'effect'}" if cause_role or effect_role else ""
    return ", ".join(filter(None, [strength, cause and f"if {cause}", roles, when and f"when {when}", edge.note]))


def _format_attributes(**values: str) -> str:
    return "[" + ", ".join(f'{name}="{_escape_label(value)}"' for name, value in values.items() if value) + "]"


def _escape_label(text: str) -> str:
    """Truncate each line of `text`, and escape the quotes, backslashes and HTML entities that Graphviz interprets."""
    lines = [
        line if len(line) <= _MAX_LABEL_LENGTH else f"{line[: _MAX_LABEL_LENGTH - 1]}…" for line in text.split("\n")
    ]
    return r"\n".join(line.replace("\\", "\\\\").replace('"', r"\"").replace("&", "&amp;") for line in lines)
