"""Elaborates `nth`, which evaluates an expression in another row of a table."""

import numpy as np

from cogspec.compiler.elaboration.context import Frame, get_value_axes, get_value_flags
from cogspec.compiler.semantics.arguments import bind_builtin_arguments
from cogspec.compiler.semantics.coercion import to_member_index
from cogspec.compiler.semantics.design_axes import Table, TableView
from cogspec.compiler.semantics.scopes import Scope
from cogspec.compiler.semantics.symbolic_unions import substitute_value_axes
from cogspec.compiler.semantics.values import Plate, Set, SymbolicUnion, Value, describe_value
from cogspec.errors import DomainError, Span, SpecError, SpecTypeError
from cogspec.ir.axes import Axis
from cogspec.ir.builder import apply_op, make_constant, make_guard, substitute_axes
from cogspec.ir.node import RANDOM, ErrorSite, Operand
from cogspec.syntax import ast


def elaborate_nth(frame: Frame, node: ast.Call) -> Value:
    """Elaborate `nth(value, table, position)`. After `by`, `position` counts the rows of the current group."""
    value_node, table_node, position_node = bind_builtin_arguments(node, "value", "table", "position")
    view = frame.elaborate_expression(table_node)
    if not isinstance(view, TableView):
        raise SpecTypeError(table_node.span, f"a table is needed here, but this is {describe_value(view)}")
    table = view.table
    # A learner reads several columns at each position, and they share one index.
    position = frame.elaborate_alternatives(position_node)
    cache = position.selector.metadata.intern_table if isinstance(position, SymbolicUnion) else {}
    if (key := (table, view.grouping, position_node.span, position)) not in cache:
        cache[key] = _build_row_index(view, position, position_node.span)
    row_index = cache[key]

    def select_row(frame: Frame) -> Value:
        value = frame.elaborate_expression(value_node)
        if get_value_flags(value) & RANDOM or isinstance(value, Plate | Scope | TableView):
            description = "random" if get_value_flags(value) & RANDOM else describe_value(value)
            raise SpecTypeError(value_node.span, f"`nth` takes a number, a label or a set, but this is {description}")
        substitution = {table.axis: row_index}
        for axis in get_value_axes(value):
            is_own_group = view.grouping is not None and axis is view.grouping.axis
            if not is_own_group and (join_index := table.get_join_index(axis)) is not None:
                substitution[axis] = substitute_axes(join_index, {table.axis: row_index})
            elif isinstance(other := frame.state.design.get(axis), Table) and other is not table:
                _reject_shared_rows(table, other, node.span)
        return substitute_value_axes(value, substitution)

    # An enclosing `with table = key` selects the current row, which `position` replaces.
    overrides = frozenset(item for item in frame.context.settings.overrides if item[0].cache is not table)
    return frame.with_settings(overrides=overrides).specialize_by_condition(select_row)


def _reject_shared_rows(table: Table, other: Table, span: Span) -> None:
    """Raise an error if `other` selects from the same data as `table`, since it would stay at its current row."""
    if other.root is table.root:
        message = (
            f"this steps through the rows of `{table.name}`, but reads `{other.name}`, which may lack some of them"
        )
        raise SpecTypeError(span, message, f"Use `{table.name}` for both, or `{other.name}` for both.")


def _build_row_index(view: TableView, position: Value, span: Span) -> Operand:
    """Return the index in the table of the row at the one-based `position` within the current group of `view`."""
    table, grouping = view.table, view.grouping
    groups = grouping.split_table(table).row_indices_by_group if grouping else [np.arange(table.axis.size)]
    axis = Axis("position", max(1, *map(len, groups)))
    index = to_member_index(position, Set(range(1, axis.size + 1)), span, f"the position of a row of `{table.name}`")
    if not grouping:
        return index

    def make_error(*_: float) -> SpecError:
        return DomainError(span, f"this position is beyond the group's last row of `{table.name}`")

    padded_rows = [group if len(group) == axis.size else np.resize(group, axis.size) for group in groups]
    padded_indices = make_constant(np.array(padded_rows), (grouping.axis, axis))
    row_index = substitute_axes(padded_indices, {axis: index})
    is_in_group = apply_op("lt", index, make_constant(list(map(len, groups)), (grouping.axis,)))
    return make_guard(row_index, is_in_group, ErrorSite(span, make_error))
