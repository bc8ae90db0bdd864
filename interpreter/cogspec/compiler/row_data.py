"""The data of a fit in each row of its table, such as the responses, and the errors that name a row."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cogspec.compiler.distributions.base import Distribution
from cogspec.compiler.distributions.discrete import Categorical
from cogspec.compiler.elaboration.context import (
    ElaborationState,
    Frame,
)
from cogspec.compiler.fit_statements import FitStatement
from cogspec.compiler.model import Model
from cogspec.compiler.outputs import diagnose_nan
from cogspec.compiler.semantics import coercion
from cogspec.compiler.semantics.design_axes import Table
from cogspec.compiler.semantics.long_tables import LongTable
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.symbolic_unions import enumerate_values
from cogspec.compiler.semantics.values import BOOLEANS, Set
from cogspec.errors import (
    DeclarationError,
    DomainError,
    Span,
    SpecTypeError,
)
from cogspec.ir.axes import Axes
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.builder import broadcast_to, join_operands, make_iota
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.node import NON_CONSTANT, Node, Operand, get_flags
from cogspec.ir.types import Array
from cogspec.syntax import ast


def elaborate_responses(frame: Frame, statement: FitStatement, distribution: Distribution, states: Set) -> RowData:
    node = statement.node.response

    def encode_response(frame: Frame) -> Operand:
        value = frame.elaborate_expression(node)
        if states is BOOLEANS:
            return coercion.to_boolean(value, node.span)
        if isinstance(distribution, Categorical):
            description = "among the distribution's states"
            return coercion.to_member_index(enumerate_values(value), states, node.span, description)
        return coercion.to_numeric(value, node.span)

    def elaborate_column(frame: Frame, table: Table) -> RowData:
        operand = coercion.to_numeric(frame.specialize_by_condition(encode_response), node.span)
        return RowData(frame.state, table, operand, node, "the response")

    if not isinstance(table := statement.table, LongTable):
        return elaborate_column(frame, table)
    columns, column_sets = [], set[frozenset[int]]()
    for level_frame in _iterate_level_frames(frame, table):
        table.columns_read.clear()
        columns.append(elaborate_column(level_frame, table.wide))
        if table.columns_read and table.columns_read in column_sets:  # its cells would be scored twice
            name = table.factors[-1].name
            message = f"this depends on `{name}`, and the rows of `{table.name}` don't give its level"
            hint = (
                f"Give `{table.name}` a column named `{name}`, or one for each level and write `{table.name}[{name}]`."
            )
            raise DeclarationError(node.span, message, hint)
        column_sets.add(frozenset(table.columns_read))
    return _LongRowData(columns)


def _iterate_level_frames(frame: Frame, table: LongTable) -> Iterator[Frame]:
    """Yield `frame` with each combination of the levels of the factors of `table`, in the order of its rows."""
    assert isinstance(frame.state, Model)
    bindings: dict[object, Binding[Any]] = {
        binding.cache: binding for binding in frame.state.iterate_declarations(ast.Factor)
    }
    for indices in np.ndindex(*(factor.axis.size for factor in table.factors)):
        levels: dict[Binding, Operand] = {
            bindings[factor]: index for factor, index in zip(table.factors, indices, strict=True)
        }
        yield frame.with_settings(overrides=frozenset({**frame.context.overrides, **levels}.items()))


class RowData:
    """The value of the constant `operand` in each row of `table`. `description` names it in error messages."""

    def __init__(
        self, state: ElaborationState, table: Table, operand: Operand, node: ast.Expression | None, description: str
    ) -> None:
        self._state, self._axis, self._span = state, table.axis, node.span if node else None
        if get_flags(operand) & NON_CONSTANT:
            raise SpecTypeError(self._span, f"{description} can depend on the data, but not on parameters or variables")
        self._node = join_with_rows(table, operand, self._span, ())
        self.values = evaluate_as_matrix(self._node, (table.axis,))[:, 0]
        is_missing = coercion.find_missing_mask(self._node)
        self.is_missing = np.zeros(table.axis.size, bool) if is_missing is None else is_missing

    def check_defined(self, row_mask: Array, default_hint: str | None = None) -> None:
        """Raise the error that caused the first NaN among the rows in `row_mask`, if there is one."""
        if (is_undefined := row_mask & np.isnan(self.values)).any():
            error = diagnose_nan(self._state, self._node, {self._axis: int(is_undefined.argmax())}, {})
            raise error.replace(error.span or self._span, hint=error.mend or default_hint)


class _LongRowData(RowData):
    """The interleaved `columns` of a wide table, one for each level."""

    def __init__(self, columns: Sequence[RowData]) -> None:
        self._columns = columns
        self.values = np.column_stack([column.values for column in columns]).ravel()
        self.is_missing = np.column_stack([column.is_missing for column in columns]).ravel()

    def check_defined(self, row_mask: Array, default_hint: str | None = None) -> None:
        for index, column in enumerate(self._columns):
            column.check_defined(row_mask[index :: len(self._columns)], default_hint)


def join_with_rows(table: Table, operand: Operand, span: Span | None, state_axes: Axes) -> Node:
    """Return `operand` along the rows of `table` and `state_axes`, with each factor at the row's level."""
    (operand, _), axes = join_operands((operand, make_iota(table.axis)))
    for axis in axes:
        if axis is not table.axis and axis not in state_axes:
            raise DeclarationError(
                span,
                f"this depends on `{axis.name}`, and the rows of `{table.name}` don't give its level",
                f"Give `{table.name}` a column named `{axis.name}`, or write `(... with {axis.name} = ...)`.",
            )
    [node] = resolve_queries([broadcast_to(operand, (table.axis, *state_axes))])
    assert isinstance(node, Node)
    return node


def check_support(
    statement: FitStatement, distribution: Distribution, responses: Array, trial_counts: Array, row_mask: Array
) -> None:
    if (is_invalid := row_mask & ~distribution.is_in_support(responses, trial_counts)).any():
        row = int(is_invalid.argmax())
        support, location = distribution.describe_support(trial_counts[row]), statement.table.describe_level(row)
        message = f"the response must be {support}, but it is {responses[row]:g} in {location}"
        raise DomainError(statement.node.response.span, message, distribution.support_hint)
