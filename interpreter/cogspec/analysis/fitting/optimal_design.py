"""`design`: ranks conditions by the Jensen-Shannon divergence between two fits' predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.comparison.model_comparison import check_same_data
from cogspec.analysis.fitting.diagnostics.dependencies import get_fit_binding
from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.objective import transpose_to_axes
from cogspec.analysis.fitting.row_deduplication import find_row_inputs
from cogspec.analysis.fitting.simulation import get_response_column
from cogspec.backend.executable import Executable
from cogspec.compiler.distributions.discrete import Categorical
from cogspec.compiler.likelihood import Likelihood, elaborate_likelihood
from cogspec.compiler.responses import narrow_fit
from cogspec.compiler.semantics.design_axes import Grouping
from cogspec.errors import UnsupportedError
from cogspec.ir.axes import Axes, count_elements, get_shape, remove_axes, unravel_index
from cogspec.ir.axis_mapping import partition_by_value
from cogspec.ir.builder import broadcast_to, join_operands, make_constant, substitute_axes
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import Node, Operand
from cogspec.ir.types import Array
from cogspec.results import Result, Row


class _Conditions(NamedTuple):
    codes: Array  # for each prediction, the index of its condition
    labels: list[Row]  # for each condition


def rank_conditions(fits: FitCache, *names: str) -> Result:
    """Compare the two fits `names`. Predictions that read only factors are compared at all their levels."""
    model = fits.create_model()
    for name in names:
        if (likelihood := fits.get_likelihood(name)).components:
            message = f"`design` compares predictions for one response, and `{name}` scores several"
            raise UnsupportedError(likelihood.statement.span, message)
        narrow_fit(model, get_fit_binding(model, name), fits.get_response_index(name))
    first, second = pair = [
        elaborate_likelihood(model, get_fit_binding(model, name), vectorize_groups=True) for name in names
    ]
    check_same_data(pair)
    state_axes, argument_count = first.axes[1:], len(first.arguments_by_condition)
    operands, axes = join_operands((*first.arguments_by_condition, *_align_states(second, first)))
    axes = tuple(sorted(remove_axes(axes, state_axes), key=lambda axis: model.design[axis].order))
    outputs = [broadcast_to(operand, axes + state_axes) for operand in operands]
    inputs = _get_parameter_inputs(fits, first) | _get_parameter_inputs(fits, second)
    arrays = [
        transpose_to_axes(array, output, axes + state_axes).reshape(count_elements(axes), *get_shape(state_axes))
        for array, output in zip(Executable(outputs)(inputs), outputs, strict=True)
    ]
    arguments = arrays[:argument_count], arrays[argument_count:]
    with np.errstate(all="ignore"):
        divergences = first.distribution.compute_js_divergence(*arguments)
    if first.statement.table.axis in axes:
        codes, labels = _find_row_conditions(pair, outputs)
        divergences = np.where(first.is_selected, divergences, np.nan)
    else:
        codes, labels = _find_factor_conditions(first, axes)

    is_defined = ~np.isnan(divergences)
    counts = np.bincount(codes[is_defined], minlength=len(labels))

    def average_by_condition(values: Array) -> list[float]:
        totals = np.bincount(codes[is_defined], values[is_defined], len(counts))
        return list((totals / np.maximum(counts, 1)).tolist())

    bits = average_by_condition(divergences)
    means = [] if state_axes else [average_by_condition(first.distribution.compute_mean(side)) for side in arguments]
    rows: list[Row] = [
        {"at": labels[index], "bits": bits[index]}
        | ({"predicted": {name: mean[index] for name, mean in zip(names, means, strict=True)}} if means else {})
        for index in sorted(np.flatnonzero(counts).tolist(), key=lambda index: -round(bits[index], 12))
    ]
    notes = ["`bits` is what one response says about which model is right, from 0 to 1."]
    if not len(first.scored_rows):
        notes.append("There are no responses yet, so the parameters have their current values.")
    return Result("design", "design", rows, values=np.array([row["bits"] for row in rows]), notes=tuple(notes))


def _get_parameter_inputs(fits: FitCache, likelihood: Likelihood) -> dict[Node, Array]:
    """Return the estimates for `likelihood` as IR inputs, or the current values if it has no responses."""
    if len(likelihood.scored_rows):
        values = fits.get_fitted_model(likelihood.statement.name).estimates.T
    else:
        values = np.array([[likelihood.model.get_parameter_value(name)] for name in likelihood.parameters])
    pairs = zip(likelihood.parameters.values(), values, strict=True)
    return {node: np.resize(group_values, (*get_shape(node.axes), 1)) for node, group_values in pairs}


def _align_states(likelihood: Likelihood, target: Likelihood) -> list[Operand]:
    """Return the arguments of `likelihood`, with any states in the order that `target` uses."""
    if likelihood.distribution == target.distribution and not isinstance(target.distribution, Categorical):
        return likelihood.arguments_by_condition
    indices = [likelihood.states.find_index(state) for state in target.states]
    if likelihood.distribution != target.distribution or None in indices or len(indices) != len(likelihood.states):
        names = f"`{target.statement.name}` and `{likelihood.statement.name}`"
        raise UnsupportedError(None, f"{names} must have the same kind of distribution, with the same states")
    substitution = {target.axes[1]: make_constant(np.array(indices), target.axes[1:])}
    return [substitute_axes(likelihood.arguments_by_condition[0], substitution)]


def _find_factor_conditions(likelihood: Likelihood, axes: Axes) -> _Conditions:
    """Return a condition for each combination of the levels of `axes`, ignoring any group axis."""
    factors = likelihood.model.design
    factor_axes = tuple([axis for axis in axes if not isinstance(factors[axis], Grouping)])
    count = count_elements(factor_axes)
    codes = np.arange(count).reshape([axis.size if axis in factor_axes else 1 for axis in axes])
    labels = [
        dict(item for axis in factor_axes for item in factors[axis].get_level_labels(coordinates[axis]).items())
        for coordinates in (unravel_index(index, factor_axes) for index in range(count))
    ]
    return _Conditions(np.broadcast_to(codes, get_shape(axes)).ravel(), labels)


def _find_row_conditions(pair: Sequence[Likelihood], outputs: Sequence[Operand]) -> _Conditions:
    """Partition the table's rows by the data that `outputs` read. Columns that are constant in each part label it."""
    table = pair[0].statement.table
    row_axes = (table.axis,)
    groupings = [likelihood.statement.grouping for likelihood in pair if likelihood.statement.grouping]
    inputs = [
        node
        for node in find_row_inputs(outputs, table.axis)
        if not any(np.array_equal(evaluate_constant(node), grouping.groups.codes) for grouping in groupings)
    ]
    codes, first_indices = partition_by_value([broadcast_to(0, row_axes), *inputs], row_axes)
    label_columns = {
        str(name): make_constant(cell_codes, row_axes)
        for index, name in enumerate(table.header)
        if name and name != get_response_column(pair[0])
        if ((cell_codes := table.data.parse_column(index).column[1]) == cell_codes[first_indices][codes]).all()
    }
    partition = partition_by_value([broadcast_to(0, row_axes), *label_columns.values()], row_axes)
    if len(partition.first_indices) == 1 < len(first_indices):
        return _Conditions(codes, [{"row": index + 1} for index in first_indices])
    rows = map(table.get_level_labels, partition.first_indices)
    return _Conditions(partition.codes, [{name: row[name] for name in label_columns} for row in rows])
