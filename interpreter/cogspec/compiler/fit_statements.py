"""Resolves a `fit` to its table, grouping and restrictions, and binds its parameters in a frame."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cogspec.compiler.elaboration.context import (
    Estimates,
    Frame,
    get_value_axes,
    get_value_flags,
)
from cogspec.compiler.elaboration.declarations import apply_with_settings, resolve_binding, resolve_parameters
from cogspec.compiler.elaboration.grouped_reductions import elaborate_grouping
from cogspec.compiler.model import Model
from cogspec.compiler.semantics.design_axes import Factor, Grouping, Table
from cogspec.compiler.semantics.long_tables import LongTable, get_long_table
from cogspec.compiler.semantics.scopes import Binding
from cogspec.errors import (
    CycleError,
    DeclarationError,
    DomainError,
    Span,
    SpecError,
    SpecTypeError,
    UnsupportedError,
    format_list,
)
from cogspec.ir.builder import make_constant, make_guard
from cogspec.ir.node import NON_CONSTANT, Operand
from cogspec.ir.types import Array
from cogspec.syntax import ast


class FitStatement(NamedTuple):
    """The fit `name`, resolved through any `restrictions` to the statement `node` that names the data."""

    name: str
    node: ast.Fit
    restrictions: tuple[ast.RestrictedFit, ...]  # the outermost first
    table: Table
    grouping: Grouping | None

    @property
    def span(self) -> Span:
        return (self.restrictions[0] if self.restrictions else self.node).span

    @property
    def kind(self) -> str:
        return (self.restrictions[0] if self.restrictions else self.node).kind


def find_fit_binding(model: Model, name: ast.Name) -> Binding:
    binding = resolve_binding(model.make_frame(), name)
    if binding is None or not _is_fit(binding):
        fits = format_list(fit_name for fit_name, entry in model.main.names.items() if _is_fit(entry))
        raise SpecTypeError(name.span, f"`{name.text}` is not a fit", f"The fits are: {fits or 'none'}.")
    return binding


def resolve_restrictions(model: Model, binding: Binding) -> tuple[Binding, list[ast.RestrictedFit]]:
    """Return the unrestricted fit behind `binding`, and the restrictions that lead to it. Nothing is elaborated."""
    restrictions: list[ast.RestrictedFit] = []
    while isinstance(node := binding.node, ast.RestrictedFit):
        if any(node is restriction for restriction in restrictions):
            raise CycleError(node.span, f"`{node.name.text}` is defined in terms of itself")
        restrictions.append(node)
        binding = find_fit_binding(model, node.base)
    return binding, restrictions


def resolve_fit_statement(model: Model, binding: Binding, extra_by: tuple[ast.Expression, ...] = ()) -> FitStatement:
    base, restrictions = resolve_restrictions(model, binding)
    node = base.node
    assert isinstance(node, ast.Fit)
    frame = model.make_frame()
    table, by = _find_response_table(frame, node), (*node.by, *extra_by)
    grouping = elaborate_grouping(frame, table, by) if by else None
    return FitStatement(binding.name, node, tuple(restrictions), table, grouping)


def find_response_columns(model: Model, node: ast.Fit) -> list[int]:
    """Return the indices of the columns that the response of `node` reads. `model` must be unused so far."""
    table = _find_response_table(model.make_frame(), node)
    return sorted(table.response_columns if isinstance(table, LongTable) else table.columns_read)


def bind_estimates(model: Model, binding: Binding, estimates: Mapping[str, Array]) -> Estimates:
    """Return the overrides of `with FIT`: each group's `estimates` (NaN if it has none) and the fixed parameters."""
    statement = resolve_fit_statement(model, binding)

    def make_estimate(values: Array) -> Operand:
        if not statement.grouping:
            return make_constant(values[0], ())
        return guard_unscored_groups(statement, make_constant(values, (statement.grouping.axis,)), ~np.isnan(values))

    return bind_parameters(model, statement, {name: make_estimate(values) for name, values in estimates.items()})


def bind_parameters(model: Model, statement: FitStatement, values: Mapping[str, Operand]) -> Estimates:
    """Return overrides that give the free parameters of `statement` their `values`, and set its fixed ones."""
    return dict(make_restricted_frame(model, statement, values).context.overrides), statement.grouping


def guard_unscored_groups(statement: FitStatement, value: Operand, is_scored: Array) -> Operand:
    """Return `value`, made undefined in each group of `statement` in which `is_scored` is false."""

    def make_error(*_: float) -> SpecError:
        return DomainError(None, f"`{statement.name}` scored no rows of this group, so it has no estimates there")

    assert statement.grouping
    return make_guard(value, make_constant(is_scored, (statement.grouping.axis,)), make_error)


def _is_fit(entry: object) -> bool:
    return isinstance(entry, Binding) and isinstance(entry.node, ast.Fit | ast.RestrictedFit)


def find_shared_names(model: Model, statement: FitStatement, free_names: Collection[str]) -> frozenset[str]:
    """Return those of `free_names` that are listed after `shared` in `statement` or in a fit that it restricts."""
    names: set[str] = set()
    nodes: list[ast.Fit | ast.RestrictedFit] = [*statement.restrictions, statement.node]
    frame = model.make_frame()
    for node in nodes:
        for reference in node.shared:
            text = reference.span.text
            if not statement.grouping:
                message = f"`{statement.name}` has no `by`, so it has no groups to share `{text}`"
                raise DeclarationError(
                    reference.span, message, f"Add `by {statement.table.name}.subject`, or omit `shared`."
                )
            hint = f"The free parameters are: {format_list(free_names, 20) or 'none'}."
            if not (bindings := resolve_parameters(frame, reference)):
                raise SpecTypeError(reference.span, f"`shared` lists parameters, and `{text}` is not one", hint)
            listed = {binding.scope.prefix + binding.name for binding in bindings}.intersection(free_names)
            if not listed and node is nodes[0]:  # a later restriction may fix a shared parameter
                message = f"`{text}` is not a free parameter of `{statement.name}`, so it can't be shared"
                raise DeclarationError(reference.span, message, hint)
            names |= listed
    for simplex in model.simplexes:
        if len({name in names for name in simplex.element_names if name in free_names}) > 1:
            message = f"the elements of the simplex `{simplex.name}` must all be shared, or none"
            raise UnsupportedError(statement.span, message, f"Write `shared {simplex.name}`.")
    return frozenset(names)


def _find_response_table(frame: Frame, node: ast.Fit) -> Table:
    response = frame.specialize_by_condition(lambda frame: frame.elaborate_expression(node.response))
    tables = [table for axis in get_value_axes(response) if isinstance(table := frame.state.design.get(axis), Table)]
    if len(tables) != 1 or get_value_flags(response) & NON_CONSTANT:
        raise SpecTypeError(
            node.response.span,
            "the response must come from the rows of one table, and not from parameters or variables",
            f"Name a column, as in `fit {node.name.text} = d.rating ~ ...`.",
        )
    [table], design = tables, frame.state.design
    if factors := [design[axis] for axis in get_value_axes(response) if type(design.get(axis)) is Factor]:
        return get_long_table(design, frame.state.files, table, factors, set(table.columns_read))
    return table


def make_restricted_frame(model: Model, statement: FitStatement, values: Mapping[str, Operand]) -> Frame:
    """Return a frame in which parameters have `values`, except those that the restrictions of `statement` set."""
    overrides = frozenset((model.parameters[name][0], value) for name, value in values.items())
    frame = model.make_frame().with_settings(overrides=overrides, grouping=statement.grouping)
    settings: dict[Binding | None, ast.Setting] = {}
    for restriction in statement.restrictions:
        frame = apply_with_settings(frame, restriction.settings).with_settings(grouping=statement.grouping)
        for setting in restriction.settings:
            targets: Sequence[Binding | None] = resolve_parameters(frame, setting.name)
            for target in targets or [resolve_binding(frame, setting.name)]:
                if (outer := settings.setdefault(target, setting)) is not setting:
                    message = f"`{outer.name.span.text}` is already set by `{restriction.name.text}`"
                    raise DeclarationError(outer.span, message, f"Start from `{restriction.base.text}`.")
    return frame
