"""The edges of a ground graph, with their kinds and their labels from the source text."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from cogspec.compiler.probabilistic.edges import EdgeBatch
from cogspec.compiler.probabilistic.gates import get_gate
from cogspec.compiler.semantics.random_variable import RandomVariable
from cogspec.compiler.semantics.scopes import GuardedStatement
from cogspec.compiler.semantics.values import SymbolicUnion, Value
from cogspec.errors import Span, replace_control_characters
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.node import Node
from cogspec.ir.nodes.probabilistic import RandomVariableRef
from cogspec.ir.traversal import list_random_nodes
from cogspec.reporting.diagrams.ground_graph import GroundGraph, GroundVariable
from cogspec.syntax import ast


class EdgeKind(Enum):
    DEPENDS = auto()  # through a distribution's argument or an edge's strength
    GENERATES = auto()
    PREVENTS = auto()
    DISABLES = auto()


class EdgeAttributes(NamedTuple):
    kind: EdgeKind
    strength: str = ""
    roles: tuple[str, str] = ("", "")
    when: str = ""
    cause: str = ""  # the source text of a cause that is an expression, not a variable


class GroundEdge(NamedTuple):
    source: GroundVariable
    target: GroundVariable
    attributes: EdgeAttributes
    disabled_cause: GroundVariable | None = None  # the cause of the link that is disabled


def list_ground_edges(graph: GroundGraph) -> list[GroundEdge]:
    variables = dict.fromkeys(element.variable for element in graph.parents)
    edges = [edge for variable in variables for edge in _list_gate_edges(graph, variable)]
    declared_pairs = {(edge.source, edge.target) for edge in edges}
    attributes_by_variable = {
        variable: EdgeAttributes(EdgeKind.DEPENDS, when=_format_guard(get_declaration(graph, variable)))
        for variable in variables
    }
    dependences = [
        GroundEdge(parent, child, attributes_by_variable[child.variable])
        for child, parents in graph.parents.items()
        for parent in parents
        if (parent, child) not in declared_pairs
    ]
    # With `dags`, a spec declares self-loops that no DAG contains.
    return [edge for edge in edges if edge.source != edge.target and edge.source in graph.parents] + dependences


def get_declaration(graph: GroundGraph, variable: RandomVariable) -> GuardedStatement:
    return graph.frame.get_active_declaration(variable.binding, variable.binding.node.span)


def format_source_excerpt(span: Span) -> str:
    """Return the first line of `span`, with normalized whitespace."""
    first, *remaining_lines = span.text.splitlines()
    return replace_control_characters(" ".join([*first.split(), *(["..."] if remaining_lines else [])]))


def _list_gate_edges(graph: GroundGraph, variable: RandomVariable) -> Iterator[GroundEdge]:
    if gate := get_gate(graph.frame, variable):
        for kind, statements in (
            (EdgeKind.GENERATES, gate.causes),
            (EdgeKind.PREVENTS, gate.preventers),
            (EdgeKind.DISABLES, gate.disablers),
        ):
            for batch in statements:
                yield from _expand_edge_batch(graph, variable, batch, kind)


def _expand_edge_batch(
    graph: GroundGraph, variable: RandomVariable, batch: EdgeBatch, kind: EdgeKind
) -> Iterator[GroundEdge]:
    node = batch.statement.node
    assert isinstance(node, ast.Edge)
    is_variable = isinstance(node.cause, ast.Name | ast.Index | ast.Member)
    attributes = EdgeAttributes(
        kind,
        format_source_excerpt(node.strength.span),
        (_format_role(node.cause_role), _format_role(node.effect_role)),
        _format_guard(batch.statement),
        "" if is_variable else format_source_excerpt(node.cause.span),
    )
    causes = _find_referenced_variables(graph, batch, batch.cause)
    disabled = _find_referenced_variables(graph, batch, batch.disabled_cause)
    for edge_index, flat_index in enumerate(batch.get_target_indices().tolist()):
        target = GroundVariable(variable, flat_index)
        for cause in causes[edge_index]:
            yield GroundEdge(cause, target, attributes, next(iter(disabled[edge_index]), None))
            if batch.agent_weight is not None and cause != target and (hidden := _get_failure_variable(graph, cause)):
                yield GroundEdge(hidden, target, EdgeAttributes(EdgeKind.DISABLES, when=attributes.when), cause)


def _find_referenced_variables(graph: GroundGraph, batch: EdgeBatch, value: Value) -> list[list[GroundVariable]]:
    """Return the variables that `value` references, for each edge of `batch`."""
    references: list[list[GroundVariable]] = [[] for _ in range(batch.axis.size)]
    variables = graph.frame.context.variables
    root = value.selector if isinstance(value, SymbolicUnion) else value
    for node in list_random_nodes(root) if isinstance(root, Node) else ():
        if isinstance(node, RandomVariableRef) and node.group in variables:
            for edge_references, row in zip(
                references, evaluate_as_matrix(node.operands[0], (batch.axis,)).astype(int).tolist(), strict=True
            ):
                edge_references += [
                    GroundVariable(variables[node.group], flat_index) for flat_index in dict.fromkeys(row)
                ]
    return references


def _get_failure_variable(graph: GroundGraph, cause: GroundVariable) -> GroundVariable | None:
    binding = cause.variable.binding
    hidden = graph.variables.get(binding.scope.get_failure_binding(binding))
    return GroundVariable(hidden, cause.flat_index) if hidden else None


def _format_role(role: ast.Role | None) -> str:
    return format_source_excerpt(role.span) if role else ""


def _format_guard(statement: GuardedStatement) -> str:
    return " and ".join(format_source_excerpt(condition.span) for condition in statement.conditions)
