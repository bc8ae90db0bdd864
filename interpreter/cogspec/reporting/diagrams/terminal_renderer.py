"""Renders a plate graph as text, with a row for each node and a vertical lane from it to its children."""

import heapq
import itertools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator

from cogspec.reporting.diagrams.edge_labels import EdgeKind
from cogspec.reporting.diagrams.plate_notation import DiagramEdge, DiagramNode, PlateGraph

_LANE_SPACING = 3  # terminal columns
_MIN_TEXT_WIDTH = 30  # terminal columns, regardless of the number of lanes
_JUNCTIONS = {  # by connected directions: up, down, left, right
    "ud": "│", "lr": "─", "ur": "╰", "ul": "╯", "dr": "╭", "dl": "╮",
    "udr": "├", "udl": "┤", "ulr": "┴", "dlr": "┬", "udlr": "┼",
}  # fmt: skip


def render_terminal_diagram(graph: PlateGraph, width: int) -> str:
    incoming: dict[str, list[DiagramEdge]] = defaultdict(list)
    for edge in graph.edges:
        incoming[edge.target].append(edge)
    order = _sort_topologically(graph)
    rows = {node.name: row for row, node in enumerate(order)}
    spans = {name: (row, row) for name, row in rows.items()}
    for source, target, *_ in graph.edges:
        spans[source] = min(spans[source][0], rows[target]), max(spans[source][1], rows[target])
    lanes = _allocate_lanes(spans)
    margin = _LANE_SPACING * max(lanes.values()) + 3
    lines = []
    for row, node in enumerate(order):
        parents = {edge.source for edge in incoming[node.name]} - {node.name}
        crossing = {name: span for name, span in spans.items() if span[0] <= row <= span[1]}
        first_line, continuation = [" "] * margin, [" "] * margin
        node_column = _LANE_SPACING * lanes[node.name]
        joined_columns = [node_column, *(_LANE_SPACING * lanes[name] for name in parents)]
        left, right = min(joined_columns), max(joined_columns)
        first_line[left:right] = "─" * (right - left)
        for name, (top, bottom) in crossing.items():
            column = _LANE_SPACING * lanes[name]
            directions = "u" * (top < row) + "d" * (row < bottom) + "l" * (left < column) + "r" * (column < right)
            first_line[column], continuation[column] = (
                _JUNCTIONS[directions] if name in parents else "│",
                "│" if row < bottom else " ",
            )
        first_line[node_column] = "○" if node.is_hidden else "●"
        if left < node_column:
            first_line[node_column - 1] = "▶"
        if node_column < right:
            first_line[node_column + 1] = "◀"
        description = _describe_node(node, incoming[node.name], max(width - margin, _MIN_TEXT_WIDTH))
        lines += [
            "".join(continuation if line_index else first_line) + text for line_index, text in enumerate(description)
        ]
    return "\n".join(lines)


def _sort_topologically(graph: PlateGraph) -> list[DiagramNode]:
    """Order the nodes depth-first, with each root just before its first child. Back edges are ignored."""
    nodes = {node.name: node for node in graph.nodes}
    parents: dict[str, list[str]] = defaultdict(list)
    for edge in graph.edges:
        parents[edge.target].append(edge.source)
    child_counts = Counter(edge.source for edge in graph.edges)
    order, visited = [], set()

    def visit_node(name: str) -> None:
        if name not in visited:
            visited.add(name)
            for parent in sorted(parents[name], key=lambda parent: not parents[parent]):
                visit_node(parent)
            order.append(nodes[name])

    for name in nodes:
        if parents[name] or not child_counts[name]:
            visit_node(name)
    return order


def _allocate_lanes(spans: dict[str, tuple[int, int]]) -> dict[str, int]:
    """Assign each row interval in `spans` the lowest free lane (greedy interval graph colouring)."""
    lanes: dict[str, int] = {}
    active: list[tuple[int, int]] = []
    for name, (top, bottom) in sorted(spans.items(), key=lambda item: item[1]):
        while active and active[0][0] < top:
            heapq.heappop(active)
        occupied_lanes = {lane for _, lane in active}
        lanes[name] = next(lane for lane in itertools.count() if lane not in occupied_lanes)
        heapq.heappush(active, (bottom, lanes[name]))
    return lanes


def _describe_node(node: DiagramNode, edges: list[DiagramEdge], width: int) -> Iterator[str]:
    plates = ", ".join(cluster.indices for cluster in node.clusters if cluster.indices)
    distribution = " (hidden preventer)" if node.is_hidden else f" ~ {node.distribution}" if node.distribution else ""
    loop = f"for {plates}" if plates else ""
    declaration = f"{node.name}{distribution} {loop}"
    parts = [declaration] if len(declaration) <= width else [node.name + distribution, loop and f"    {loop}"]
    edges = sorted(edges, key=lambda edge: edge.attributes.kind.value)
    for part in [*parts, *dict.fromkeys(f"  {_format_edge_statement(edge)}" for edge in edges)]:
        yield from textwrap.wrap(
            part, width, subsequent_indent="    ", break_on_hyphens=False, max_lines=3, placeholder=" ..."
        )


def _format_edge_statement(edge: DiagramEdge) -> str:
    """Format `edge` in spec syntax, or return "" for an unconditional dependence, which its lane shows."""
    kind, strength, (cause_role, effect_role), when, cause = edge.attributes
    source = f"({cause})" if cause else edge.source
    match kind:
        case EdgeKind.GENERATES:
            text = f"{cause_role} {source} -> {effect_role} {edge.target}"
        case EdgeKind.PREVENTS:
            text = f"{source} -| {edge.target}"
        case EdgeKind.DISABLES:
            text = f"{source} -| ({edge.disabled_cause} -> {edge.target})"
        case _ if when or edge.note:
            text = f"reads {source}"
        case _:
            return ""
    when = when if strength or kind is EdgeKind.DEPENDS else ""  # a hidden preventer shares its edge's guard
    extras = [strength and f": {strength}", when and f"when {when}", edge.note and f"({edge.note})"]
    return " ".join(" ".join([text, *extras]).split())
