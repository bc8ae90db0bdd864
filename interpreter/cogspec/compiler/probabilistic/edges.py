"""Indexes causal edges by their target, wherever they are declared."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from cogspec.compiler.elaboration.calls import resolve_callee
from cogspec.compiler.elaboration.comprehensions import IterationBatch, elaborate_comprehension
from cogspec.compiler.elaboration.context import Frame, SpecializationRequired, UnrollRequired
from cogspec.compiler.probabilistic.padded_plates import require_unpadded_plates
from cogspec.compiler.semantics.arguments import bind_arguments
from cogspec.compiler.semantics.random_variable import RandomVariable
from cogspec.compiler.semantics.scopes import Binding, GuardedStatement, Scope
from cogspec.compiler.semantics.symbolic_unions import substitute_value_axes
from cogspec.compiler.semantics.values import NUMBER_TYPES, Plate, SymbolicUnion, Value
from cogspec.errors import DeclarationError, Span, SpecTypeError
from cogspec.ir.axes import Axes, Axis, remove_axes
from cogspec.ir.axis_mapping import evaluate_as_matrix, flatten_axes, partition_by_value
from cogspec.ir.builder import apply_op, make_iota, substitute_axes
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.nan_tracing import trace_nan_source
from cogspec.ir.node import INFERRED, NON_CONSTANT, Node, Operand, get_flags
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.probabilistic import RandomVariableRef, VariableGroup
from cogspec.ir.traversal import list_random_nodes
from cogspec.ir.types import Array
from cogspec.syntax import ast

_AGENCY_FORMALS = ("rate", "agent", "patient")

type EdgeStatement = GuardedStatement[ast.Edge]


class EdgeBatch(NamedTuple):
    """The edges that one `statement` declares, vectorized along `axis`."""

    statement: EdgeStatement
    axis: Axis
    target: RandomVariableRef
    cause: Value
    strength: Value
    mask: Operand  # the part of the loop's filter that is not static
    agent_weight: Operand | None  # the degree to which the cause is the agent, if the edge has roles
    disabled_cause: Value = None  # for a disabler, the cause of the link that it disables

    def get_target_indices(self) -> Array:
        return evaluate_as_matrix(self.target.operands[0], (self.axis,)).ravel().astype(np.intp)


class _EdgeIndexes(dict[Scope | None, "EdgeIndex"]):
    """The indexes of one context, by the root scope of a call that has private variables, or None."""


def get_edge_index(frame: Frame) -> EdgeIndex:
    root, indexes = frame.scope.root, frame.context.get_extension(_EdgeIndexes)
    if root not in indexes:
        indexes[root] = EdgeIndex(frame, [root] if root else frame.state.module_scopes)
    return indexes[root]


def resolve_variable_ref(frame: Frame, value: Value, span: Span, plate_axes: Axes = ()) -> RandomVariableRef:
    """Return the variable that `value` denotes or, along `plate_axes`, the variables of one plate."""
    require_unpadded_plates(frame)
    node = value.selector if isinstance(value, SymbolicUnion) else value
    if isinstance(node, Select) and not get_flags(node.operands[0]) & NON_CONSTANT:
        option = node.operands[1 + frame.require_static_index(node.operands[0], span)]
        return resolve_variable_ref(frame, option, span, plate_axes)
    condition = node.operands[1] if isinstance(node, Elementwise) and node.op == "guard" else None
    if isinstance(condition, Node) and not condition.flags & NON_CONSTANT:
        for indices in np.argwhere(np.isnan(evaluate_constant(condition)))[:1].tolist():
            raise trace_nan_source(condition, dict(zip(condition.axes, indices, strict=True)), {}).with_default_span(
                span
            )
    if type(node) is not RandomVariableRef or node.group not in frame.context.variables:
        hint = "Declare it with `var`, as in `var E ~ noisy_or(0.1)`."
        raise SpecTypeError(span, f"`{span.text}` is not a variable", hint)
    if other_axes := remove_axes(node.axes, plate_axes):
        partition = partition_by_value(node.operands, other_axes)
        index = partition.first_indices[frame.require_static_index(partition.make_selector(other_axes), span)]
        _, substitution = flatten_axes(other_axes, np.array([index]))
        return resolve_variable_ref(frame, substitute_axes(node, substitution), span, plate_axes)
    return node


class EdgeIndex:
    """The edge statements of `scopes`, and of the model instances in them."""

    def __init__(self, frame: Frame, scopes: list[Scope]) -> None:
        self._frame = frame
        self._edges: list[EdgeStatement] = []
        for scope in scopes:
            self._collect_edges(scope)
        self._by_target: dict[Binding, list[EdgeStatement]] = {}
        # Edges whose target must be elaborated to be known, by its member name if it has one.
        self._unresolved: dict[str | None, list[EdgeStatement]] = {}
        for edge in self._edges:
            target = _strip_index(_get_target(edge.node))
            if binding := _lookup_variable(edge.scope, target):
                self._add_edge(binding, edge)
            else:
                member_name = target.name.text if isinstance(target, ast.Member) else None
                self._unresolved.setdefault(member_name, []).append(edge)
        if frame.scope.root:
            self._resolve_targets(*self._unresolved)

    def find_incoming_edges(self, variable: RandomVariable) -> list[EdgeBatch]:
        self._resolve_targets(None, variable.binding.name)
        batches = [batch for edge in self._by_target.get(variable.binding, []) for batch in self._elaborate_edge(edge)]
        incoming = [batch for batch in batches if batch.target.group is variable.group]
        variable.group.find_edge_span = partial(_find_edge_span, incoming)
        return incoming

    def reject_incoming_edges(self, variable: RandomVariable, distribution_name: str) -> None:
        if self._edges and (incoming := self.find_incoming_edges(variable)):
            raise DeclarationError(
                incoming[0].statement.node.span,
                f"an edge arrives at `{variable.name}`, but its `{distribution_name}` has no way to combine causes",
                "Give it a gate: `noisy_or(base)`, `noisy_copy(...)`, `additive(base)` or `logit(bias)`.",
            )

    def get_failure_rate(self, cause: Binding) -> Operand:
        """Return the `rate` of the `agency` statement that applies to the outgoing edges of `cause`."""
        rates = {
            elaborate_agency(self._frame.with_scope(edge.scope), edge.node.span)[0]
            for edge in self._edges
            if (edge.node.cause_role or edge.node.effect_role) and self._has_cause(edge, cause)
        }
        if len(rates) > 1:
            message = f"the edges from `{cause.name}` are under `agency` with different rates"
            raise DeclarationError(cause.node.span, message)
        if not rates:
            use_span = cause.scope.get_failure_binding(cause).cache
            raise DeclarationError(
                use_span if isinstance(use_span, Span) else cause.node.span,
                f"there is no `F_{cause.name}`, as no edge from `{cause.name}` has roles",
                f"Give one roles, as in `agent {cause.name} -> patient E : w`.",
            )
        return rates.pop()

    def _has_cause(self, edge: EdgeStatement, cause: Binding) -> bool:
        if binding := _lookup_variable(edge.scope, _strip_index(edge.node.cause)):
            return binding is cause
        return cause in self._resolve_endpoint(edge, edge.node.cause)

    def _collect_edges(self, scope: Scope) -> None:
        frame = self._frame.with_scope(scope)
        for statement in scope.statements:
            if isinstance(node := statement.node, ast.Edge):
                self._edges.append(GuardedStatement(node, statement.conditions, statement.scope))
            elif isinstance(node, ast.Instance):
                template = resolve_callee(frame, node.template)
                if template and _may_have_edges(template) and frame.is_active(statement):
                    binding = scope.names[node.name.text]
                    assert isinstance(binding, Binding)
                    for instance in _iterate_instances(frame.elaborate_binding(binding, node.span), node.span):
                        assert isinstance(instance, Scope)
                        self._collect_edges(instance)

    def _add_edge(self, target: Binding, edge: EdgeStatement) -> None:
        if target.scope.root is not edge.scope.root:
            message = "an edge in a `def` can only lead to its own variables"
            raise DeclarationError(edge.node.span, message, "Use a `model`.")
        self._by_target.setdefault(target, []).append(edge)

    def _resolve_targets(self, *member_names: str | None) -> None:
        for name in member_names:
            resolved = [
                (target, edge)
                for edge in self._unresolved.get(name, [])
                for target in self._resolve_endpoint(edge, _get_target(edge.node))
            ]
            if self._unresolved.pop(name, None):  # a reentrant call may have added them already
                for target, edge in resolved:
                    self._add_edge(target, edge)

    def _resolve_endpoint(self, edge: EdgeStatement, endpoint: ast.Expression) -> set[Binding]:
        """Return the declarations of the variables that `endpoint` denotes in any iteration of `edge`."""

        def resolve_binding(iteration: IterationBatch) -> Binding | None:
            [value], axes = _elaborate_endpoints(iteration, [endpoint])
            axis, substitution, _ = _flatten_iterations(iteration, axes)
            if not axis.size:
                return None
            reference = _resolve_batch_ref(iteration, substitute_value_axes(value, substitution), endpoint.span, axis)
            return frame.context.variables[reference.group].binding

        frame = self._frame.with_scope(edge.scope)
        if not frame.is_active(edge):
            return set()
        return set(filter(None, elaborate_comprehension(frame, edge.node.loops, resolve_binding)))

    def _elaborate_edge(self, edge: EdgeStatement) -> list[EdgeBatch]:
        frame = self._frame.with_scope(edge.scope)
        frame = frame.with_names({}, query_depth=frame.scope.dynamic_context.query_depth + 1)
        if not frame.is_active(edge):
            return []
        return list(filter(None, elaborate_comprehension(frame, edge.node.loops, partial(_elaborate_batch, edge))))


def elaborate_agency(frame: Frame, span: Span) -> list[Operand]:
    """Return the failure rate, and the failure strengths for an agent and a patient, for the edge at `span`."""
    scope: Scope | None = frame.scope
    while scope:
        active = [
            (statement.node, statement.scope)
            for statement in scope.statements
            if isinstance(statement.node, ast.Agency) and frame.is_active(statement)
        ]
        if active:
            (node, scope), *duplicates = active
            if duplicates:
                raise DeclarationError(
                    duplicates[0][0].span, f"`agency` is declared twice; the first is at {node.span}"
                )
            arguments = bind_arguments("agency", _AGENCY_FORMALS, 3, node.arguments, node.span)
            return [frame.with_scope(scope).elaborate_probability(arguments[name]) for name in _AGENCY_FORMALS]
        scope = scope.parent
    hint = "Add one, as in `agency(rate: 0.2, agent: 0.9, patient: 0.1)`."
    raise DeclarationError(span, "an edge with roles needs an `agency` statement", hint)


def get_state_operand(value: Value) -> Operand | None:
    """Return the operand that holds the state of the endpoint `value`, or None if it is not numeric."""
    if isinstance(value, SymbolicUnion):
        return value.selector
    return value if isinstance(value, (Node, *NUMBER_TYPES)) else None


def _elaborate_batch(edge: EdgeStatement, iteration: IterationBatch) -> EdgeBatch | None:
    node = edge.node
    disabled_nodes = [node.effect.cause] if isinstance(node.effect, ast.Link) else []
    endpoints, axes = _elaborate_endpoints(iteration, [_get_target(node), node.cause, *disabled_nodes])
    axis, substitution, mask = _flatten_iterations(iteration, axes)
    if not axis.size:
        return None
    strength = substitute_value_axes(iteration.frame.elaborate_expression(node.strength), substitution)
    agent_weight = _elaborate_agent_weight(iteration.frame, node)
    target, cause, *disabled_causes = [substitute_value_axes(endpoint, substitution) for endpoint in endpoints]
    target_ref = _resolve_batch_ref(iteration, target, _get_target(node).span, axis)
    if agent_weight is not None:
        agent_weight = substitute_axes(agent_weight, substitution)
        cause_ref = _resolve_batch_ref(iteration, cause, node.cause.span, axis)
        cause = cause._replace(selector=cause_ref) if isinstance(cause, SymbolicUnion) else cause_ref
    return EdgeBatch(edge, axis, target_ref, cause, strength, mask, agent_weight, *disabled_causes)


def _find_edge_span(incoming: list[EdgeBatch], element: int, parent: VariableGroup, parent_element: int) -> Span | None:
    """Return the statement among `incoming` that links `parent_element` of `parent` to `element`."""
    for batch in incoming:
        for index in np.flatnonzero(batch.get_target_indices() == element).tolist():
            cause = get_state_operand(substitute_value_axes(batch.cause, {batch.axis: index}))
            for node in list_random_nodes(cause or 0):
                if isinstance(node, RandomVariableRef) and node.group is parent and node.operands[0] == parent_element:
                    return batch.statement.node.span
    return None


def _elaborate_agent_weight(frame: Frame, node: ast.Edge) -> Operand | None:
    def elaborate_weight(role: ast.Role) -> Operand:
        return frame.elaborate_probability(role.weight) if role.weight else int(role.is_agent)

    cause, effect = node.cause_role, node.effect_role
    if (cause or effect) and node.is_preventive:
        raise DeclarationError(node.span, "only an edge written `->` can have roles")
    if cause and effect and cause.is_agent == effect.is_agent:
        hint = "To share agency, write `agent(0.5) C -> E`."
        raise DeclarationError(effect.span, "one end of an edge is the agent and the other the patient", hint)
    if effect and (effect.weight or not cause):
        return apply_op("sub", 1, elaborate_weight(effect))
    return elaborate_weight(cause) if cause else None


def _elaborate_endpoints(iteration: IterationBatch, endpoints: list[ast.Expression]) -> tuple[list[Value], Axes]:
    """Return the values of `endpoints` and the axes of the edges. An unindexed plate is expanded along new axes."""
    values = [iteration.frame.elaborate_expression(endpoint) for endpoint in endpoints]
    plates = [value for value in values if isinstance(value, Plate)]
    if not plates:
        return values, iteration.axes
    if len(plates) > 1:
        hint = "Say which pairs are linked, as in `A[i] -> B[i] : w for i in keys(A)`."
        raise SpecTypeError(endpoints[0].span, "an edge can have a whole plate at only one of its ends", hint)
    [plate] = plates
    plate_axes = tuple(Axis(name, len(keys)) for name, keys in zip(plate.indices, plate.keys, strict=True))
    if not all(axis.size for axis in plate_axes):
        return values, plate_axes
    elements = plate.get_element([make_iota(axis) for axis in plate_axes], endpoints[0].span)
    return [elements if value is plate else value for value in values], iteration.axes + plate_axes


def _flatten_iterations(iteration: IterationBatch, axes: Axes) -> tuple[Axis, dict[Axis, Operand], Operand]:
    """Return one axis over the edges that exist in any condition, the substitution onto it, and the residual mask."""
    mask = iteration.mask
    if not all(axis.size for axis in axes):
        return Axis("edge", 0), {}, 1
    if get_flags(mask) & (NON_CONSTANT | INFERRED) or mask == 1:
        axis, substitution = flatten_axes(axes)
        return axis, substitution, substitute_axes(mask, substitution)
    table = evaluate_as_matrix(mask, axes)
    if not len(indices := np.flatnonzero((table != 0).any(1))):
        return Axis("edge", 0), {}, 1
    axis, substitution = flatten_axes(axes, indices)
    return axis, substitution, 1 if (table[indices] == 1).all() else substitute_axes(mask, substitution)


def _resolve_batch_ref(iteration: IterationBatch, value: Value, span: Span, axis: Axis) -> RandomVariableRef:
    """Apply `resolve_variable_ref` along `axis`, and unroll the loop if `value` spans several plates."""
    try:
        return resolve_variable_ref(iteration.frame, value, span, (axis,))
    except SpecializationRequired as signal:
        if axis not in signal.axes:
            raise
        if not iteration.axes:
            message = "these are not the variables of one plate"
            raise SpecTypeError(span, message, "Write the edges with `for`.") from None
        raise UnrollRequired(iteration.axes) from None


def _lookup_variable(scope: Scope, node: ast.Expression) -> Binding | None:
    binding = scope.lookup(node.text) if isinstance(node, ast.Name) else None
    return binding if isinstance(binding, Binding) and isinstance(binding.node, ast.Var) else None


def _get_target(edge: ast.Edge) -> ast.Expression:
    return edge.effect.effect if isinstance(edge.effect, ast.Link) else edge.effect


def _strip_index(node: ast.Expression) -> ast.Expression:
    return node.owner if isinstance(node, ast.Index) else node


def _may_have_edges(template: GuardedStatement) -> bool:
    assert isinstance(template.node, ast.Def | ast.Model)
    return any(isinstance(node, ast.Edge | ast.Instance | ast.When) for node in template.node.statements)


def _iterate_instances(value: Value, span: Span) -> Iterator[Value]:
    if isinstance(value, Plate):
        for coordinates in itertools.product(*(range(len(keys)) for keys in value.keys)):
            yield value.get_element(coordinates, span)
    else:
        yield value
