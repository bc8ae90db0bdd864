"""Draws the responses of a fit in the order of its rows, each from predictions that read the earlier draws.

The model is vectorized over rows, so the draws are found by fixed-point iteration: the random numbers are fixed in
advance, and all rows are predicted and drawn again until none changes. A prediction reads only earlier draws, so each
pass makes at least one more row final, and the fixed point is what a sequential loop would draw from those numbers.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.random import Generator, default_rng

from cogspec.analysis.fitting.closed_loop.predictors import (
    ColumnInputs,
    CompiledPredictor,
    Predictor,
    ReferencePredictor,
    find_changed_rows,
)
from cogspec.analysis.fitting.closed_loop.response_columns import ResponseColumn
from cogspec.analysis.fitting.diagnostics.dependencies import get_fit_binding
from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.optimization.convergence_errors import diagnose_undefined_row
from cogspec.analysis.fitting.simulated_tables import BLANK_COLUMN, SimulatedFiles, make_column_reference
from cogspec.compiler.distributions.continuous import Normal
from cogspec.compiler.distributions.discrete import Binomial, Categorical
from cogspec.compiler.fit_statements import find_response_columns, resolve_fit_statement
from cogspec.compiler.likelihood import Likelihood, elaborate_likelihood
from cogspec.compiler.responses import count_responses, find_base_fit, remove_shared_clauses
from cogspec.errors import DataError, DomainError, SpecError, UnsupportedError, format_list
from cogspec.ir.types import Array

_MAX_BATCH_ROWS = 250_000  # in the data sets that are simulated or refitted together
_MIN_SLOW_PASS_COUNT = 16
_CUT_COUNT = 8  # rows at which the order of dependence is tested


class ClosedLoopSimulator:
    """Simulates every response of the fit `name`. If `keeps_missing`, missed trials stay missing."""

    def __init__(self, fits: FitCache, name: str, keeps_missing: bool) -> None:
        self._fits, self.name = fits, name
        model = fits.create_model()
        indices = range(count_responses(model, get_fit_binding(model, name)))
        self.columns: list[ResponseColumn] = []
        files = fits.files
        for index in indices:  # a later response may read the earlier ones, which can be blank in the recorded data
            likelihood = fits.elaborate_response(name, index, files)
            self.columns.append(ResponseColumn(likelihood, self._find_column(likelihood, index), keeps_missing))
            if not index:
                self.statement = likelihood.statement
            files = self.create_files([column.make_placeholders(1) for column in self.columns])
        if not any(column.is_drawn.any() for column in self.columns):
            raise DataError(self.statement.span, f"`{name}` has no rows to simulate")
        grouping, row_count = self.statement.grouping, self.statement.table.axis.size
        self.group_of_row = grouping.groups.codes if grouping else np.zeros(row_count, np.intp)
        self.group_count = grouping.axis.size if grouping else 1
        self.batch_size = max(1, _MAX_BATCH_ROWS // len(self.statement.table.root.data))

        self.scored_indices, self.likelihood = fits.find_scored_responses(name, files)
        self.check_row_count(self.likelihood, 1)
        self._references = [ReferencePredictor(partial(self._elaborate_on_values, index)) for index in indices]
        self._predictors: list[Predictor] = []

    def prepare_predictors(self) -> list[Predictor]:
        """Return the predictor of each response, or raise an error if they can't be drawn in order."""
        if not self._predictors:
            predictors = list(map(self._create_predictor, range(len(self.columns))))
            for index, predictor in enumerate(predictors):
                self._check_causality(index, predictor)
            self._predictors = predictors
        return self._predictors

    def create_files(self, values: Sequence[Array]) -> SimulatedFiles:
        """Return the spec's files with the data sets `values`, which has an array for each of `columns`."""
        columns = {column.index: column.build_column(array) for column, array in zip(self.columns, values, strict=True)}
        return SimulatedFiles(self._fits.files, self.statement.table.root.data, columns, len(values[0]))

    def check_row_count(self, likelihood: Likelihood, data_set_count: int) -> None:
        """Raise an error unless `likelihood`, on `data_set_count` simulated data sets, has the rows of the design."""
        table = self.statement.table
        expected = table.root_rows + len(table.root.data) * np.arange(data_set_count)[:, None]
        if not np.array_equal(likelihood.statement.table.root_rows, expected.ravel()):
            message = f"`{self.name}` can't be simulated: its responses decide which rows `{table.name}` has"
            raise UnsupportedError(self.statement.span, message, "Move that condition to the fit's `where`.")

    def describe_fixed_columns(self) -> list[str]:
        """Return a note if a learner is fed columns that may be consequences of the responses, and none is drawn."""
        header, likelihood = self.statement.table.header, self.likelihood
        names = [f"`{header.members[i]}`" for i in sorted(likelihood.predictor_columns - {self.columns[0].index})]
        if len(self.columns) > 1 or not names or self.columns[0].index not in likelihood.predictor_columns:
            return []
        return [
            f"`{self.name}` is simulated with the recorded {format_list(names)}. A column that depends on the "
            "response, as a reward does on a choice, needs its own distribution in the fit."
        ]

    def draw_data_sets(self, vectors: Array, rng: Generator) -> list[Array]:
        """Return the values of each column by data set and row, with NaN where its distribution is undefined.

        `vectors` has shape (data sets, groups, free parameters).
        """
        values = [column.make_placeholders(len(vectors)) for column in self.columns]
        samplers = [_Sampler(column, len(vectors), rng) for column in self.columns]
        active = np.arange(len(vectors))
        for uses_extended_range in (False, True):  # which is slow, and is no use against a missing cell
            for predictor in self.prepare_predictors():
                if isinstance(predictor, CompiledPredictor):
                    predictor.set_extended_range(uses_extended_range)
            self._iterate_to_fixed_point(self._name_parameters(vectors), values, samplers, active)
            is_nan = [np.isnan(array) & column.is_drawn for array, column in zip(values, self.columns, strict=True)]
            if not len(active := np.flatnonzero(np.any(is_nan, axis=(0, 2)))):
                break
            has_undefined_group = self.find_undefined_groups(values).any()
            if has_undefined_group and isinstance(error := self.diagnose_undefined(vectors, values), DataError):
                raise error
        return values

    def _iterate_to_fixed_point(
        self, points: dict[str, Array], values: list[Array], samplers: Sequence[_Sampler], active: Array
    ) -> None:
        """Draw the data sets at the indices `active` into `values`, until no response changes."""
        for pass_index in range(len(self.group_of_row) + 1):
            is_changed = np.zeros(len(active), bool)
            active_points = {name: array[active] for name, array in points.items()}
            active_values = [array[active] for array in values]
            for index, (predict, sampler) in enumerate(zip(self.prepare_predictors(), samplers, strict=True)):
                previous = active_values[index]
                drawn = sampler.draw_responses(active, predict(active_points, active_values), previous)
                changed_rows = (drawn != previous) & ~(np.isnan(drawn) & np.isnan(previous))
                is_changed |= changed_rows.any(axis=1)
                is_slow = pass_index >= _MIN_SLOW_PASS_COUNT and pass_index.bit_count() == 1
                if is_slow and sampler.has_fixed_noise and index in self.scored_indices:
                    drawn = self._repeat_first_changes(self.columns[index], drawn, changed_rows)
                values[index][active] = active_values[index] = drawn
            if not len(active := active[is_changed]):
                return
        raise self._make_causality_error(self.columns[0])

    def draw_defined_data_sets(self, vectors: Array, rng: Generator) -> list[Array]:
        """Apply `draw_data_sets` in batches, and raise the error of any response that is undefined."""
        batches = []
        for start in range(0, len(vectors), self.batch_size):
            batch = vectors[start : start + self.batch_size]
            batches.append(values := self.draw_data_sets(batch, rng))
            if self.find_undefined_groups(values).any():
                raise self.diagnose_undefined(batch, values)
        return list(map(np.concatenate, zip(*batches, strict=True)))

    def find_undefined_groups(self, values: Sequence[Array]) -> Array:
        """Flag, by data set, the groups that lack a response which was recorded, or that have none at all."""
        is_undefined = np.zeros((len(values[0]), self.group_count), bool)
        for column, array in zip(self.columns, values, strict=True):
            data_sets, rows = np.nonzero(np.isnan(array) & self._find_required_rows(column, array))
            is_undefined[data_sets, self.group_of_row[rows]] = True
        return is_undefined

    def diagnose_undefined(self, vectors: Array, values: Sequence[Array]) -> SpecError:
        """Return the error for the first undefined response in the data sets that `find_undefined_groups` flags."""
        data_set = int(self.find_undefined_groups(values).any(axis=1).argmax())
        masks = np.column_stack(
            [
                (np.isnan(array) & self._find_required_rows(column, array))[data_set]
                for column, array in zip(self.columns, values, strict=True)
            ]
        )
        index = int(masks.argmax()) % len(self.columns)
        objective, points = self._references[index].create_objective(self._name_parameters(vectors), values, data_set)
        error = diagnose_undefined_row(objective, points, masks[:, index])
        return error or DomainError(self.columns[index].span, "a prediction is infinite")

    def _repeat_first_changes(self, column: ResponseColumn, values: Array, changed_rows: Array) -> Array:
        """Return `values`, with the guess that each group repeats its first changed response to the end.

        A learner that repeats its choices would otherwise advance by one row in each pass. Guesses are made at
        doubling intervals, so wrong ones at most about double the number of passes.
        """
        rows = np.arange(len(self.group_of_row))
        first_rows = np.full((len(values), self.group_count), rows[-1])
        data_sets, changes = np.nonzero(changed_rows)
        np.minimum.at(first_rows, (data_sets, self.group_of_row[changes]), changes)
        sources = np.where(column.is_drawn, np.minimum(rows, first_rows[:, self.group_of_row]), rows)
        return np.take_along_axis(values, sources, axis=1)

    def _find_required_rows(self, column: ResponseColumn, values: Array) -> Array:
        """Flag the rows that need a prediction, by data set. In a blank column, a row of instructions needs none."""
        is_blank = np.ones((len(values), self.group_count), bool)
        data_sets, rows = np.nonzero(~np.isnan(values) & column.is_drawn)
        is_blank[data_sets, self.group_of_row[rows]] = False
        return np.asarray(column.is_required | (is_blank[:, self.group_of_row] & column.is_drawn))

    def _name_parameters(self, vectors: Array) -> dict[str, Array]:
        return dict(zip(self.likelihood.parameters, np.moveaxis(vectors, -1, 0), strict=True))

    def _find_column(self, likelihood: Likelihood, index: int) -> int:
        node = likelihood.statement.node
        columns = find_response_columns(self._fits.create_model(), node)
        if len(columns) != 1 or columns[0] in (column.index for column in self.columns[:index]):
            message = "each simulated response needs one column of its own to go in"
            raise UnsupportedError(
                node.response.span, message, "Fit a column, and move any formula to the distribution."
            )
        return columns[0]

    def _elaborate_on_values(self, index: int, values: Sequence[Array]) -> Likelihood:
        likelihood = self._fits.elaborate_response(self.name, index, self.create_files(values))
        self.check_row_count(likelihood, 1)
        return likelihood

    def _elaborate_on_inputs(self, index: int, inputs: ColumnInputs) -> Likelihood:
        """Elaborate the distribution at `index` on `inputs`. A fit's response is constant, so a blank one stands in."""
        data = self.statement.table.root.data
        columns = {column.index: column.build_column(column.make_placeholders(1)) for column in self.columns}
        columns[len(data.names)] = (None,), np.zeros(len(data), np.intp)
        model = self._fits.create_response_model(self.name, index, SimulatedFiles(self._fits.files, data, columns))
        binding = get_fit_binding(model, self.name)
        remove_shared_clauses(model, binding)
        base = find_base_fit(model, binding)
        response = make_column_reference(base.node.span, self.statement.table.name, BLANK_COLUMN)
        base.replace_node(base.node._replace(response=response, where=None))
        table = resolve_fit_statement(model, binding).table
        table.input_columns = inputs(table)
        return elaborate_likelihood(model, binding, vectorize_groups=True)

    def _make_probe_points(self, data_set_count: int) -> dict[str, Array]:
        """Return parameters near the declared values, and off any bound that would cancel a dependence."""
        model = self.likelihood.model
        points: dict[str, Array] = {}
        for name, node in self.likelihood.parameters.items():
            interior = default_rng(len(points)).uniform(node.bounds.low, node.bounds.high)
            value = 0.97 * model.get_parameter_value(name) + 0.03 * interior
            points[name] = np.full((data_set_count, self.group_count), value)
        return points

    def _create_predictor(self, index: int) -> Predictor:
        """Return a compiled predictor for the response at `index`, if it agrees with the reference on other data.

        It can't, if the model needs a response at compile time or reads it through a join or another table.
        """
        column, reference = self.columns[index], self._references[index]
        arguments = self._make_probe_points(1), [other.make_placeholders(1, offset=1) for other in self.columns]
        with suppress(SpecError):
            predictor = CompiledPredictor(partial(self._elaborate_on_inputs, index), self.columns, column.is_drawn)
            if not find_changed_rows(reference(*arguments), predictor(*arguments))[:, column.is_drawn].any():
                return predictor
        return reference

    def _check_causality(self, index: int, predict: Predictor) -> None:
        """Raise an error if the response at `index` depends on itself, a later response of its row, or a later row."""
        column, rows = self.columns[index], np.arange(len(self.group_of_row))
        if not len(drawn_rows := rows[column.is_drawn]):
            return
        cuts = np.unique([*drawn_rows[:2], *default_rng(0).choice(drawn_rows, _CUT_COUNT - 2)])[:, None]
        cuts = np.vstack([[len(rows)], cuts])  # the first data set is unchanged
        values = [
            np.where(rows >= cuts + (position < index), other.make_placeholders(1, 1), other.make_placeholders(1))
            for position, other in enumerate(self.columns)
        ]
        arguments = predict(self._make_probe_points(len(cuts)), values)
        baseline = [np.broadcast_to(array[:1], array.shape) for array in arguments]
        if (find_changed_rows(baseline, arguments) & (rows <= cuts) & column.is_drawn).any():
            raise self._make_causality_error(column)

    def _make_causality_error(self, column: ResponseColumn) -> SpecError:
        return UnsupportedError(
            column.span,
            f"`{self.name}` can't be simulated: the prediction for `{column.name}` reads that response or a later one",
            "Responses are drawn row by row, in the order in which the fit lists them.",
        )


class _Sampler:
    """Draws the responses of `column` in `data_set_count` data sets. Equal arguments give a row the same response."""

    def __init__(self, column: ResponseColumn, data_set_count: int, rng: Generator) -> None:
        self._column, self._rng = column, rng
        shape = data_set_count, len(column.is_drawn)
        self._noise = rng.standard_normal(shape) if type(column.distribution) is Normal else rng.random(shape)
        self._is_binary = isinstance(column.distribution, Binomial) and not (column.trial_counts != 1).any()
        self.has_fixed_noise = self._is_binary or isinstance(column.distribution, Categorical)
        self._previous_arguments: list[Array] = []

    def draw_responses(self, data_sets: Array, arguments: list[Array], previous: Array) -> Array:
        """Return the responses of `data_sets` for `arguments`, given those of the `previous` pass."""
        distribution, noise, first = self._column.distribution, self._noise[data_sets], arguments[0]
        is_defined = np.isfinite(sum(array if array.ndim == 2 else array.sum(axis=2) for array in arguments))
        if isinstance(distribution, Categorical):
            drawn, cumulative = np.zeros(noise.shape), np.zeros(noise.shape)
            for state in range(first.shape[2] - 1):
                cumulative += first[..., state]
                drawn += cumulative <= noise
        elif self._is_binary:
            drawn = (noise < first).astype(float)
        elif type(distribution) is Normal:
            drawn = first + arguments[1] * noise
        else:
            drawn = self._redraw_changed_rows(data_sets, arguments, previous, is_defined & self._column.is_drawn)
        return np.where(self._column.is_drawn, np.where(is_defined, drawn, np.nan), previous)

    def _redraw_changed_rows(self, data_sets: Array, arguments: list[Array], previous: Array, mask: Array) -> Array:
        """Draw anew where `arguments` changed. That is exact, because no row's draw affects its own arguments."""
        if not self._previous_arguments:
            self._previous_arguments = [np.full(array.shape, np.inf) for array in arguments]
        is_changed = find_changed_rows([array[data_sets] for array in self._previous_arguments], arguments, 1e-12)
        for stored, array in zip(self._previous_arguments, arguments, strict=False):
            stored[data_sets] = array
        drawn, mask = previous.copy(), mask & is_changed
        trial_counts = np.broadcast_to(self._column.trial_counts, mask.shape)[mask]
        drawn[mask] = self._column.distribution.sample_responses([x[mask] for x in arguments], trial_counts, self._rng)
        return drawn
