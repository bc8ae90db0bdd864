"""Draws responses from predictions that read none, and tabulates simulated rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.convergence_errors import diagnose_undefined_row
from cogspec.analysis.fitting.options import check_integer_range
from cogspec.compiler.distributions.discrete import Categorical
from cogspec.compiler.likelihood import Likelihood
from cogspec.compiler.semantics.long_tables import LongTable
from cogspec.compiler.semantics.values import to_python_scalar
from cogspec.data.table import FILE_NAME_COLUMN
from cogspec.errors import DataError, UnsupportedError
from cogspec.ir.axis_mapping import rank_within_groups
from cogspec.ir.types import Array
from cogspec.results import Result, Row
from cogspec.syntax import ast

MAX_ROWS = 2_000_000


class Simulation(NamedTuple):
    """Simulated rows. Each copies the table row at its index in `sources`, with its `labels` and `responses`."""

    likelihood: Likelihood
    sources: Array
    labels: list[Row]
    responses: dict[str, list[object]]  # by column, starting with the scored one
    notes: tuple[str, ...] = ()


# Returns the parameters of a likelihood for a number of data sets, by data set and group, or for one that all share.
type VectorSource = Callable[[Likelihood, int, Generator], Array]


def simulate_open_loop(
    likelihood: Likelihood, participants: int | None, get_vectors: VectorSource, rng: Generator
) -> Simulation:
    """Rows that `where` excludes get a missing response, so that no observed response appears as simulated."""
    table, columns = likelihood.statement.table, _list_response_columns(likelihood)
    if not columns:
        response = likelihood.statement.node.response
        hint = f"Fit a column such as `{table.name}.rating`, and move the formula to the distribution."
        raise UnsupportedError(response.span, "simulated responses need a column to go in, and this is a formula", hint)
    objective = Objective(likelihood, find_simulable_rows(likelihood, likelihood.is_selected))
    sources, labels = replicate_design(likelihood, participants)
    data_sets = rank_within_groups(sources)  # each repetition of a row is in a new data set
    by_data_set = [_predict_rows(objective, x) for x in get_vectors(likelihood, int(data_sets.max()) + 1, rng)]
    arguments = [np.array(arrays)[data_sets % len(arrays), sources] for arrays in zip(*by_data_set, strict=True)]
    responses = draw_responses(objective, arguments, likelihood.trial_counts[sources], rng)
    decoded = [_decode_response(likelihood, response) for response in responses.tolist()]
    by_column = {column: decoded[index :: len(columns)] for index, column in enumerate(columns)}
    if isinstance(table, LongTable):
        if (
            len(sources) % len(columns)
            or (sources.reshape(-1, len(columns)) % len(columns) != range(len(columns))).any()
        ):
            message = f"`participants` can't copy groups that split the rows of `{table.name}` by column"
            raise UnsupportedError(likelihood.statement.span, message)
        likelihood = likelihood._replace(statement=likelihood.statement._replace(table=table.wide))
        sources, labels = sources[:: len(columns)] // len(columns), labels[:: len(columns)]
    return Simulation(likelihood, sources, labels, by_column)


def _predict_rows(objective: Objective, points: Array) -> list[Array]:
    """Return each argument of the distribution at `points` in every table row, with NaN outside `objective.rows`."""
    responses, predicted = objective.likelihood.responses, objective.compute_predictions(points)
    # A row with no response, such as one of instructions, needs no prediction.
    is_needed = ~np.isnan(responses[objective.rows]) | np.isnan(predicted[0]).all()
    if error := diagnose_undefined_row(objective, points, is_needed):
        raise error
    arguments = [np.full((len(responses), *array.shape[1:]), np.nan) for array in predicted]
    for argument, array in zip(arguments, predicted, strict=True):
        argument[objective.rows] = array
    return arguments


def tabulate_simulation(simulation: Simulation, all_columns: bool) -> Result:
    """Return the rows of `simulation`. Only `all_columns` keeps the columns that the spec does not read."""
    likelihood, sources, labels, responses, notes = simulation
    table = likelihood.statement.table
    cells = [table.get_labels(index, all_columns) for index in range(table.axis.size)]
    if file_names := table.data.usage.file_name_columns and table.data.get_file_names():
        for row_cells, code in zip(cells, file_names[1].tolist(), strict=True):
            file_name = to_python_scalar(file_names[0][code])
            row_cells.update(dict.fromkeys(sorted(table.data.usage.file_name_columns), file_name))
    for row_cells in cells:
        row_cells.pop(f"position({table.name})", None)
    rows: list[Row] = [
        {"at": label | cells[source] | label | dict(zip(responses, row_responses, strict=True))}
        for source, label, *row_responses in zip(sources.tolist(), labels, *responses.values(), strict=True)
    ]
    return Result(
        likelihood.statement.name, "simulation", rows, values=np.array(next(iter(responses.values()))), notes=notes
    )


def draw_responses(objective: Objective, arguments: list[Array], trial_counts: Array, rng: Generator) -> Array:
    """Sample a response for each row of `arguments`, or NaN where an argument is not finite."""
    is_defined = np.isfinite(np.column_stack(arguments)).all(axis=1)
    responses = np.full(len(trial_counts), np.nan)
    arguments = [argument[is_defined] for argument in arguments]
    responses[is_defined] = objective.distribution.sample_responses(arguments, trial_counts[is_defined], rng)
    return responses


def find_simulable_rows(likelihood: Likelihood, mask: Array) -> Array:
    """Return the indices of the rows in `mask` whose trial count is not missing."""
    rows = np.flatnonzero(mask & ~np.isnan(likelihood.trial_counts))
    if not len(rows):
        raise DataError(likelihood.statement.span, f"`{likelihood.statement.name}` has no rows to simulate")
    return rows


def get_response_column(likelihood: Likelihood) -> str | None:
    """Return the header of the response column of `likelihood`, or None if the response is a formula."""
    node, table = likelihood.statement.node.response, likelihood.statement.table
    if not isinstance(node, ast.Member) or node.owner.span.text != table.name:
        return None
    return str(table.header.members[table.find_column(node.name.text, node.span)])


def _list_response_columns(likelihood: Likelihood) -> list[str]:
    """Return the header of the response column, or that of each level in a wide table. A formula has none."""
    node, table = likelihood.statement.node.response, likelihood.statement.table
    if not isinstance(table, LongTable):
        return [] if (column := get_response_column(likelihood)) is None else [column]
    [factor, *others] = table.factors
    texts = [part.span.text for part in (node.owner, *node.indices)] if isinstance(node, ast.Index) else None
    if others or texts != [table.name, factor.name]:
        return []
    return [str(table.header.members[table.find_column(level, node.span)]) for level in factor.levels]


def replicate_design(likelihood: Likelihood, count: int | None) -> tuple[Array, list[Row]]:
    """Return the source row and the label of each row for `count` participants, who copy the groups cyclically."""
    table, grouping = likelihood.statement.table, likelihood.statement.grouping
    if count is None:
        return np.arange(table.axis.size), [{}] * table.axis.size
    designs = grouping.row_indices_by_group if grouping else [np.arange(table.axis.size)]
    check_integer_range("participants", count, 1, max(1, MAX_ROWS * len(designs) // table.axis.size))
    copies = [designs[index % len(designs)] for index in range(count)]
    if grouping and len(grouping.names) == 1 and FILE_NAME_COLUMN.fullmatch(grouping.names[0]):
        names = sorted({*table.data.usage.file_name_columns, *filter(FILE_NAME_COLUMN.fullmatch, table.data.names)})
        labels: list[Row] = [dict.fromkeys(names, index + 1) for index, rows in enumerate(copies) for _ in rows]
        return np.concatenate(copies), labels
    column_index = table.header.find_index(grouping.names[0]) if grouping and len(grouping.names) == 1 else None
    name = "participant" if column_index is None else str(table.header.members[column_index])
    factor_names = {factor.name.casefold() for factor in likelihood.model.design.values() if factor is not grouping}
    if column_index in likelihood.predictor_columns or name.casefold() in factor_names:
        column_index = None  # the model reads this column, so the labels need a new one
    while name.casefold() in factor_names or table.header.find_index(name) not in (None, column_index):
        name = f"simulated_{name}"
    return np.concatenate(copies), [{name: index + 1} for index, rows in enumerate(copies) for _ in rows]


def _decode_response(likelihood: Likelihood, response: float) -> object:
    if math.isnan(response):
        return None
    if isinstance(likelihood.distribution, Categorical):
        return to_python_scalar(likelihood.states.members[int(response)])
    return int(response) if likelihood.distribution.is_discrete else response
