"""Folds the union of the ground graphs of all conditions into plate notation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.semantics.random_variable import RandomVariable
from cogspec.compiler.semantics.scopes import FailureDeclaration
from cogspec.compiler.semantics.values import Set, format_value
from cogspec.errors import ResourceLimitError, SpecError, replace_control_characters
from cogspec.reporting.diagrams.edge_labels import (
    EdgeAttributes,
    EdgeKind,
    format_source_excerpt,
    get_declaration,
    list_ground_edges,
)
from cogspec.reporting.diagrams.ground_graph import GroundGraph, GroundVariable
from cogspec.syntax import ast

MAX_NODES = 300
MAX_EDGES = 1000
_MAX_UNROLLED_SIZE = 12  # elements of a plate whose edges apply to only some of them
_MAX_LIST_LENGTH = 24  # characters


class Cluster(NamedTuple):
    """A plate or a model instance, drawn as a Graphviz cluster."""

    instance: str  # as `name: template`, or "" for a plate of variables
    indices: str  # as `i in 1..3`, or "" for a single instance


class DiagramNode(NamedTuple):
    name: str
    distribution: str
    clusters: tuple[Cluster, ...]  # outermost first
    is_hidden: bool  # the failure variable of a cause with roles


class DiagramEdge(NamedTuple):
    source: str
    target: str
    attributes: EdgeAttributes
    disabled_cause: str  # the cause of the link that it disables
    note: str = ""  # the elements or conditions that it applies to, if not all


class PlateGraph(NamedTuple):
    nodes: list[DiagramNode]
    edges: list[DiagramEdge]


class _PlateElement(NamedTuple):
    """A ground variable's plate `node`, and its `coordinates` in the clusters of that node."""

    node: DiagramNode
    coordinates: tuple[object, ...]


class _NamedEdge(NamedTuple):
    """A ground edge whose endpoints are identified by name."""

    source: str
    target: str
    attributes: EdgeAttributes
    disabled_cause: str


def build_plate_graph(frame: Frame) -> PlateGraph:
    ground_graphs: list[GroundGraph] = []
    errors: list[SpecError] = []

    def add_condition(specialized: Frame) -> int:
        try:
            ground_graphs.append(GroundGraph(specialized))
        except SpecError as error:  # specialization would defer it as a value
            errors.append(error)
        return 0

    frame.specialize_by_condition(add_condition)
    if errors:
        raise errors[0]
    graph = _GraphUnion(ground_graphs[::-1]).fold_plates()
    if len(graph.nodes) > MAX_NODES or len(graph.edges) > MAX_EDGES:
        raise ResourceLimitError(
            None,
            f"the diagram has {len(graph.nodes):,} nodes and {len(graph.edges):,} arrows, "
            f"and the limits are {MAX_NODES} and {MAX_EDGES:,}",
            "A plate is drawn as one node, whatever its size.",
        )
    return graph


class _GraphUnion:
    """The union of ground graphs. Variables are matched by name, since each condition has distinct objects."""

    def __init__(self, ground_graphs: Sequence[GroundGraph]) -> None:
        self._elements: dict[str, _PlateElement] = {}
        self._condition_count = len(ground_graphs)
        self._conditions_by_edge: dict[_NamedEdge, set[int]] = defaultdict(set)
        self._node_variants: dict[str, dict[DiagramNode, None]] = defaultdict(dict)  # across conditions
        for condition_index, ground_graph in enumerate(ground_graphs):
            self._add_graph(ground_graph, condition_index)

    def fold_plates(self) -> PlateGraph:
        """Fold each plate into one node, except small plates whose edges apply to only some elements."""
        display_names = {name: element.node.name for name, element in self._elements.items()}
        sizes = Counter(display_names.values())
        unrolled = {
            endpoint
            for edge, ground_edges in self._group_edges(display_names).items()
            if edge.attributes.kind is not EdgeKind.DEPENDS and self._describe_irregularity(edge, ground_edges, sizes)
            for endpoint in (edge.source, edge.target)
            if sizes[endpoint] <= _MAX_UNROLLED_SIZE
        }
        display_names = {name: name if plate in unrolled else plate for name, plate in display_names.items()}
        sizes, edges = Counter(display_names.values()), []
        for edge, ground_edges in self._group_edges(display_names).items():
            is_explained = (
                edge.attributes.when
                or len(set().union(*map(self._conditions_by_edge.__getitem__, ground_edges))) == self._condition_count
            )
            note = self._describe_irregularity(edge, ground_edges, sizes) or (
                "" if is_explained else "in some conditions"
            )
            edges.append(edge._replace(note=note))
        representatives = {display_name: name for name, display_name in display_names.items()}
        return PlateGraph(
            [self._make_node(name, display_name) for display_name, name in representatives.items()], edges
        )

    def _group_edges(self, display_names: dict[str, str]) -> dict[DiagramEdge, list[_NamedEdge]]:
        groups = defaultdict(list)
        for ground_edge in self._conditions_by_edge:
            edge = DiagramEdge(
                display_names[ground_edge.source],
                display_names[ground_edge.target],
                ground_edge.attributes,
                display_names.get(ground_edge.disabled_cause, ""),
            )
            groups[edge].append(ground_edge)
        return groups

    def _add_graph(self, ground_graph: GroundGraph, condition_index: int) -> None:
        plates: dict[RandomVariable, tuple[DiagramNode, str]] = {}
        names: dict[GroundVariable | None, str] = {None: ""}
        name_counts: Counter[str] = Counter()  # each function call has its own local variables
        for element in ground_graph.parents:
            if (variable := element.variable) not in plates:
                count = name_counts[variable.name] = name_counts[variable.name] + 1
                node, suffix = _make_plate_node(ground_graph, variable), f" ({count})" if count > 1 else ""
                plates[variable] = node._replace(name=node.name + suffix), suffix
                self._node_variants[node.name + suffix][node] = None
            node, suffix = plates[variable]
            names[element] = replace_control_characters(element.name) + suffix
            self._elements[names[element]] = _PlateElement(node, _get_coordinates(ground_graph, element))
        for edge in list_ground_edges(ground_graph):
            ground_edge = _NamedEdge(
                names[edge.source], names[edge.target], edge.attributes, names.get(edge.disabled_cause, "")
            )
            self._conditions_by_edge[ground_edge].add(condition_index)

    def _describe_irregularity(self, edge: DiagramEdge, ground_edges: list[_NamedEdge], sizes: Counter[str]) -> str:
        """Return a note for `edge`, or "" if it covers every element and preserves the indices of shared plates."""
        if edge.source == edge.target:
            return "between elements"
        sources, targets = (
            list(dict.fromkeys(endpoints))
            for endpoints in zip(*(ground_edge[:2] for ground_edge in ground_edges), strict=True)
        )
        notes = [
            f"{preposition} {_format_short_list(endpoints) or f'{len(endpoints):,} of the {sizes[plate]:,}'}"
            for preposition, endpoints, plate in (("from", sources, edge.source), ("to", targets, edge.target))
            if len(endpoints) < sizes[plate]
        ]
        if notes or min(sizes[edge.source], sizes[edge.target]) == 1:
            return " ".join(notes)
        source_clusters, target_clusters = (
            self._elements[sources[0]].node.clusters,
            self._elements[targets[0]].node.clusters,
        )
        shared_depth = next(
            (
                depth
                for depth, cluster in enumerate(source_clusters)
                if target_clusters[depth : depth + 1] != (cluster,)
            ),
            len(source_clusters),
        )
        coordinates = (
            [self._elements[endpoint].coordinates[:shared_depth] for endpoint in ground_edge[:2]]
            for ground_edge in ground_edges
        )
        return "" if all(source == target for source, target in coordinates) else "between elements"

    def _make_node(self, name: str, display_name: str) -> DiagramNode:
        node = self._elements[name].node
        variants = self._node_variants[node.name]
        distribution = " or ".join(dict.fromkeys(variant.distribution for variant in variants))
        return node._replace(
            name=display_name, distribution=distribution, clusters=node.clusters if display_name == node.name else ()
        )


def _make_plate_node(ground_graph: GroundGraph, variable: RandomVariable) -> DiagramNode:
    statement = get_declaration(ground_graph, variable)
    is_hidden = isinstance(statement.node, FailureDeclaration)
    clusters, prefix = [], statement.scope.prefix
    for enclosure in (enclosures := ground_graph.enclosures.get(statement.scope, ())):
        node = enclosure.node
        label = f"{node.name.text}: {format_source_excerpt(node.template.span)}"
        clusters.append(Cluster(label, _format_binders(node.binders, enclosure.keys)))
    if any(enclosure.keys for enclosure in enclosures):
        prefix = "".join(
            f"{_format_indexed_name(enclosure.node.name.text, enclosure.node.binders)}." for enclosure in enclosures
        )
    declaration = statement.node.cause.node if isinstance(statement.node, FailureDeclaration) else statement.node
    binders = declaration.binders if isinstance(declaration, ast.Var) else ()
    if binders:
        clusters.append(Cluster("", _format_binders(binders, variable.keys)))
    distribution = (
        format_source_excerpt(statement.node.distribution.span) if isinstance(statement.node, ast.Var) else ""
    )
    name = replace_control_characters(prefix + _format_indexed_name(variable.binding.name, binders))
    return DiagramNode(name, distribution, tuple(clusters), is_hidden)


def _get_coordinates(ground_graph: GroundGraph, element: GroundVariable) -> tuple[object, ...]:
    enclosures = ground_graph.enclosures.get(element.variable.binding.scope, ())
    return (*(enclosure.indices for enclosure in enclosures), element.flat_index)


def _format_indexed_name(name: str, binders: Sequence[ast.Binder]) -> str:
    return f"{name}[{', '.join(binder.name.text for binder in binders)}]" if binders else name


def _format_binders(binders: Sequence[ast.Binder], keys: Sequence[Set]) -> str:
    """Format `binders`. A named set or a range keeps its source text, and any other domain lists its `keys`."""

    def format_domain(node: ast.Expression, key_set: Set) -> str:
        if isinstance(node, ast.Name | ast.Binary):
            return format_source_excerpt(node.span)
        return (
            f"{{{members}}}"
            if (members := _format_short_list(map(format_value, key_set)))
            else f"a set of {len(key_set):,}"
        )

    return ", ".join(
        f"{binder.name.text} in {format_domain(binder.domain, key_set)}"
        for binder, key_set in zip(binders, keys, strict=True)
    )


def _format_short_list(names: Iterable[str]) -> str:
    """Join `names` with commas, or return "" if that exceeds `_MAX_LIST_LENGTH`."""
    text = ", ".join(names)
    return replace_control_characters(text) if len(text) <= _MAX_LIST_LENGTH else ""
