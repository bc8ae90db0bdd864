"""`describe`: summarizes how each table and matrix file was parsed."""

from collections import defaultdict

import numpy as np

from cogspec.compiler.elaboration.declarations import get_design_factor
from cogspec.compiler.lookup import find_declarations
from cogspec.compiler.model import Model
from cogspec.compiler.semantics.design_axes import Table
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import format_value
from cogspec.data.segment import Segment
from cogspec.data.table import DataTable
from cogspec.errors import SpecError, UsageError, format_list
from cogspec.results import Result, Row
from cogspec.syntax import ast

_LISTED_COUNT = 3  # of files, and of skipped rows, in a note
_LEVELS_WIDTH = 36
_TYPE_NAMES = {bool: "boolean", int: "number", float: "number"}


def describe_tables(model: Model) -> dict[str, Result]:
    """Return a result for each table and each matrix file of `model`, with a row for each column."""
    results = {}
    declared: dict[str, Binding] = find_declarations(model, ast.Table, ast.Matrix)
    for name, binding in declared.items():
        match binding.node:
            case ast.Table():
                table = get_design_factor(model.make_frame(), binding)
                assert isinstance(table, Table)
                data, parent = table.data, table.selection.parent if table.selection else None
            case ast.Matrix(origin=ast.Columns(columns=(ast.Literal(value=str()) as path,))):
                data, parent = model.files.load_table(binding.node, path, binding.name), None
            case _:
                continue
        if parent:
            notes = [f"{len(data):,} of the {_format_count(len(parent.data), 'row')} of `{parent.name}`."]
        else:
            notes = [_describe_origin(data), *_describe_skipped_rows(data)]
        parsed_columns = [data.parse_column(index) for index in range(len(data.names))]
        notes += [_describe_error(column.error) for column in parsed_columns if column.error]
        rows = [_describe_column(data, index) for index in range(len(data.names))]
        results[name] = Result(name, "description", rows, values=np.array(data.names), notes=tuple(notes))
    if not results:
        raise UsageError(None, "this spec has no tables", 'Declare one, as in `table d = "trials.csv"`.')
    return results


def _describe_column(data: DataTable, column_index: int) -> Row:
    cells, codes = data.parse_column(column_index).column
    values = [cell for cell in cells if cell is not None]
    numbers = [cell for cell in values if isinstance(cell, int | float) and not isinstance(cell, bool)]
    type_names = sorted({_TYPE_NAMES.get(kind, "label") for kind in set(map(type, values))})
    levels = [format_value(cell) for cell in values if type(cell) not in (int, float)][:_LEVELS_WIDTH]
    if numbers:
        levels[:0] = [f"{min(numbers):g} to {max(numbers):g}"] if len(numbers) > 2 else map(format_value, numbers)
    text = ", ".join(levels)
    return {
        "at": {"column": str(data.names[column_index])},
        "type": "mixed" if len(type_names) > 1 else type_names[0] if type_names else "empty",
        "missing": int(np.count_nonzero(codes == cells.index(None))) if None in cells else 0,
        "distinct": len(values),
        "levels": text if len(text) <= _LEVELS_WIDTH else f"{text[: _LEVELS_WIDTH - 3]}...",
    }


def _describe_origin(data: DataTable) -> str:
    row_count = _format_count(len(data), "row")
    files = dict.fromkeys(
        f"{segment.path}" + (f" (sheet {segment.sheet})" if segment.sheet else "")
        for segment in data.segments
        if segment.path
    )
    if not files:
        return f"{row_count} from {'the spec' if data.segments[0].dialect.is_inline else 'a data frame'}."
    return f"{row_count} from {_format_count(len(files), 'file')}: {format_list(files, _LISTED_COUNT)}."


def _describe_skipped_rows(data: DataTable) -> list[str]:
    skipped: dict[str, list[tuple[Segment, int]]] = defaultdict(list)
    for segment in data.segments:
        for reason, indices in segment.skipped:
            skipped[reason] += [(segment, index) for index in indices]
    notes = []
    for reason, rows in skipped.items():
        spans = [segment.records.get_span(index, 0) for segment, index in rows[:_LISTED_COUNT]]
        locations = ", ".join(f"{span.source.name}:{span.line}" for span in spans)
        ellipsis = ", ..." if len(rows) > len(spans) else "."
        notes.append(f"Skipped {_format_count(len(rows), 'row')} ({reason}): {locations}{ellipsis}")
    return notes


def _describe_error(error: SpecError) -> str:
    return f"An error if the column is read: {error.span}: {error.message}. {error.mend}"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
