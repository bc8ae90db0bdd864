"""Elaborates the labelled matrices `features`, `similarity` and `dependencies`."""

from collections.abc import Callable, Sequence

import numpy as np

from cogspec.compiler.elaboration.comparisons import elaborate_where
from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.elaboration.sets import get_alternatives
from cogspec.compiler.semantics.coercion import to_numeric
from cogspec.compiler.semantics.design_axes import Table
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import (
    NUMBER_TYPES,
    MissingCell,
    Plate,
    Set,
    SymbolicUnion,
    Value,
    describe_value,
    format_value,
)
from cogspec.errors import DataError, DeclarationError, Span, SpecError, SpecTypeError, UnsupportedError
from cogspec.ir.axes import Axis, get_shape
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.builder import join_operands, make_constant, make_guard, make_iota, substitute_axes
from cogspec.ir.nan_tracing import trace_nan_source
from cogspec.ir.node import NON_CONSTANT, Node, Operand, get_axes, get_flags, merge_flags
from cogspec.ir.types import Array, to_float
from cogspec.syntax import ast
lazy from cogspec.data.matrix_loader import LabelledMatrix, build_matrix, load_matrix

_MAX_DEPENDENCY_RATING = 3


def elaborate_matrix(frame: Frame, node: ast.Matrix, binding: Binding) -> Value:
    if not isinstance(binding.cache, Plate) or len(binding.statements) > 1:
        matrix = _load_entries(frame, node)
        rows, columns = Set(matrix.rows), Set(matrix.columns)
        values = matrix.values if node.kind == "similarity" else np.where(matrix.is_listed, matrix.values, 0)
        if node.kind != "features":
            rows, values = _pad_to_square(rows, columns, values, np.nan if node.kind == "similarity" else 0)
            columns = rows
        if node.kind == "similarity":
            values = _symmetrize_matrix(values, rows, node.span)
        if node.kind == "dependencies":
            _check_dependency_ratings(values, rows, node.span)
        binding.cache = _make_matrix_plate(binding.name, rows, columns, values)
    return binding.cache


def evaluate_static_matrix(plate: Plate, span: Span) -> Array:
    """Return all the elements of `plate`, which must be constant."""
    axes = tuple([Axis("key", len(keys)) for keys in plate.keys])
    operand = to_numeric(plate.get_element([make_iota(axis) for axis in axes], span), span)
    if get_flags(operand) & NON_CONSTANT or not set(get_axes(operand)) <= set(axes):
        raise UnsupportedError(span, "this matrix must be fixed, but it depends on a parameter, a factor or a variable")
    values = evaluate_as_matrix(operand, axes).reshape(get_shape(axes))
    if isinstance(operand, Node) and len(nan_indices := np.argwhere(np.isnan(values))):
        raise trace_nan_source(operand, dict(zip(axes, nan_indices[0].tolist(), strict=True)), {})
    return values


def read_column_rows(frame: Frame, origin: ast.Columns) -> tuple[list[tuple[Value, ...]], Callable[[int], Span]]:
    """Return the rows of cells that `origin` selects, and a function from an index in that list to a span."""
    frame = frame.state.make_frame(frame.scope)
    columns = [frame.elaborate_alternatives(column) for column in origin.columns]
    selectors = [column.selector if isinstance(column, SymbolicUnion) else 0 for column in columns]
    operands, axes = join_operands((*selectors, elaborate_where(frame, origin.where)))
    table = frame.state.design.get(axes[0]) if len(axes) == 1 else None
    if not isinstance(table, Table) or merge_flags(operands) & NON_CONSTANT:
        raise SpecTypeError(origin.span, "these must be columns of one table, as in `t.a, t.b`")
    *column_codes, mask = arrays = [evaluate_as_matrix(operand, axes)[:, 0] for operand in operands]
    for operand, array in zip(operands, arrays, strict=True):
        if isinstance(operand, Node) and len(undefined_rows := np.flatnonzero(np.isnan(array) & (mask != 0))):
            raise trace_nan_source(operand, {axes[0]: int(undefined_rows[0])}, {})
    row_indices = np.flatnonzero(mask == 1).tolist()
    column_cells = []
    for column, codes in zip(columns, column_codes, strict=True):
        options = get_alternatives(column)
        column_cells.append([options[code] for code in codes[row_indices].astype(int).tolist()])
    for labels in column_cells[:2]:
        for row_index, cell in zip(row_indices, labels, strict=True):
            if isinstance(cell, MissingCell):
                raise cell.make_error(row_index)
    return list(zip(*column_cells, strict=True)), lambda index: table.data.get_span(row_indices[index], 0)


def _load_entries(frame: Frame, node: ast.Matrix) -> LabelledMatrix[Value]:
    if node.origin is None:
        entries = [(_get_label(entry.row), _get_label(entry.column), to_float(entry.value)) for entry in node.entries]
        matrix = build_matrix(entries, lambda index: node.entries[index].span)
        indices = [index for index, column in enumerate(matrix.columns) if column is not None]  # None: an empty row
        columns = tuple([matrix.columns[index] for index in indices])
        return LabelledMatrix(matrix.rows, columns, matrix.values[:, indices], matrix.is_listed[:, indices])
    match node.origin.columns:
        case [ast.Literal(value=str()) as path] if node.origin.where is None:
            return LabelledMatrix(*load_matrix(frame.state.files.load_table(node, path, node.name.text), node.kind))
        case [_, _, _] if node.options:
            message = "a matrix made from a table's columns takes no options"
            raise DeclarationError(node.options[0].span, message, "Move the `with` to the table's declaration.")
        case [_, _, value_column]:
            rows, get_span = read_column_rows(frame, node.origin)
            entries = []
            for index, (row, column, value) in enumerate(rows):
                if not isinstance(value, (*NUMBER_TYPES, MissingCell)):
                    message = f"{describe_value(value)} in `{value_column.span.text}` is not a number"
                    raise DataError(get_span(index), message)
                entries.append((row, column, np.nan if isinstance(value, MissingCell) else to_float(value)))
            return build_matrix(entries, get_span)
    message = "a matrix comes from a quoted file, or from three columns: `t.row, t.column, t.value`"
    raise DeclarationError(node.origin.span, message)


def _get_label(node: ast.Name | ast.Literal | None) -> Value:
    return node.text if isinstance(node, ast.Name) else node and node.value


def _pad_to_square(rows: Set, columns: Set, values: Array, fill_value: float) -> tuple[Set, Array]:
    labels = Set([*rows, *(column for column in columns if rows.find_index(column) is None)])
    square = np.full((len(labels), len(labels)), float(fill_value))
    square[: len(rows), np.array([labels.find_index(column) for column in columns], int)] = values
    return labels, square


def _symmetrize_matrix(values: Array, labels: Set, span: Span) -> Array:
    """Fill each NaN in `values` from the transpose or, on the diagonal, with 1."""
    if len(conflicts := np.argwhere(np.abs(values - values.T) > 1e-9 * np.abs(values))):
        row, column = conflicts[0].tolist()
        pair = f"`{format_value(labels.members[row])}` and `{format_value(labels.members[column])}`"
        message = f"similarity is symmetric, but {pair} have both {values[row, column]:g} and {values[column, row]:g}"
        raise DataError(span, message, "Keep one of the two, or declare the matrix with `features`.")
    values = np.fmax(values, values.T)
    np.fill_diagonal(values, np.nan_to_num(values.diagonal(), nan=1))
    return values


def _check_dependency_ratings(values: Array, labels: Set, span: Span) -> None:
    if len(invalid_indices := np.argwhere((values < 0) | (values > _MAX_DEPENDENCY_RATING))):
        row, column = invalid_indices[0].tolist()
        pair = f"`{format_value(labels.members[row])}` depends on `{format_value(labels.members[column])}`"
        raise DataError(span, f"{pair} by {values[row, column]:g}, but the scale is 0 to {_MAX_DEPENDENCY_RATING}")


def _make_matrix_plate(name: str, rows: Set, columns: Set, values: Array) -> Plate:
    axes = Axis("row", len(rows)), Axis("column", len(columns))
    matrix = make_constant(values, axes)
    is_defined = make_constant(~np.isnan(values), axes) if np.isnan(values).any() else 1

    def get_element(indices: Sequence[Operand], span: Span) -> Operand:
        def make_error(row: float, column: float) -> SpecError:
            pair = f"`{format_value(rows.members[int(row)])}` and `{format_value(columns.members[int(column)])}`"
            return DataError(span, f"`{name}` has no value for {pair}", "Add that pair to it.")

        substitution = dict(zip(axes, indices, strict=True))
        element = substitute_axes(matrix, substitution)
        return make_guard(element, substitute_axes(is_defined, substitution), make_error, *indices)

    return Plate(name, ["row", "column"], [rows, columns], get_element)
