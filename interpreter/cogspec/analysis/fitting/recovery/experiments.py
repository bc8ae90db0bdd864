"""Simulates data sets from each of some fits, in a form to which any of them can be refitted."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np
from numpy.random import Generator

from cogspec.analysis.fitting.comparison.model_comparison import check_same_data
from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.batches import get_chunk_size
from cogspec.analysis.fitting.optimization.convergence_errors import diagnose_undefined_row
from cogspec.analysis.fitting.recovery.method import Estimator, Refit, Summary
from cogspec.analysis.fitting.simulation import draw_responses, find_simulable_rows
from cogspec.analysis.fitting.true_parameters import ParameterSampler
from cogspec.compiler.likelihood import Likelihood, recode_responses
from cogspec.errors import DomainError
from cogspec.ir.types import Array
lazy from cogspec.analysis.fitting.closed_loop.refitting import StackedObjectives
lazy from cogspec.analysis.fitting.closed_loop.simulator import ClosedLoopSimulator

_MAX_SAMPLING_ATTEMPTS = 200  # to sample parameter values at which the model is defined

type Chunk = tuple[Array, list[Array]]  # the true parameters and the columns of some data sets


class RefitTask(NamedTuple):
    """Data sets from the fit at the index `source`, numbered from `first_data_set`, for the one at `rival`."""

    source: int
    rival: int
    first_data_set: int
    columns: list[Array]  # each response, by data set and row


class Experiment(ABC):
    likelihoods: list[Likelihood]
    is_scored: Array  # by row
    chunk_size: int  # data sets that fit in memory together

    def __init__(self, estimator: Estimator, names: Sequence[str]) -> None:
        self.estimator, self.names = estimator, names

    def validate_simulations(self) -> list[str]:
        """Raise an error if a fit can't be simulated, and otherwise return notes on how they are."""
        return []

    @abstractmethod
    def simulate_data_sets(self, source: int, count: int, sampler: ParameterSampler, rng: Generator) -> Chunk:
        """Return `count` data sets from the fit at `source`."""

    @abstractmethod
    def refit_data_sets(self, task: RefitTask) -> Refit: ...


class OpenLoopExperiment(Experiment):
    """For fits whose predictions read no response, so that one objective serves all data sets."""

    def __init__(self, estimator: Estimator, names: Sequence[str]) -> None:
        super().__init__(estimator, names)
        self.likelihoods = likelihoods = list(map(estimator.fits.get_likelihood, names))
        check_same_data(likelihoods)
        # Rows with a missing response are not simulated, unless every response is missing.
        is_selected = np.logical_and.reduce([likelihood.is_selected for likelihood in likelihoods])
        is_scored = is_selected & ~np.isnan(likelihoods[0].responses)
        rows = find_simulable_rows(likelihoods[0], is_scored if is_scored.any() else is_selected)
        self.is_scored = np.isin(np.arange(len(is_selected)), rows)
        self._objectives = [Objective(likelihood, rows) for likelihood in likelihoods]
        self.chunk_size = get_chunk_size(max(self._objectives, key=lambda rival: len(rival.row_counts)))

    @override
    def simulate_data_sets(self, source: int, count: int, sampler: ParameterSampler, rng: Generator) -> Chunk:
        data_sets = (_simulate_data_set(self._objectives[source], sampler, rng) for _ in range(count))
        points, responses = zip(*data_sets, strict=True)
        return np.array(points), [np.array(responses)]

    @override
    def refit_data_sets(self, task: RefitTask) -> Refit:
        source, rival = self.likelihoods[task.source], self.likelihoods[task.rival]
        recoded = [recode_responses(responses, source, rival) for responses in task.columns[0]]
        return self.estimator.fit_groups(self._objectives[task.rival], recoded, task.first_data_set)


class ClosedLoopExperiment(Experiment):
    def __init__(self, estimator: Estimator, names: Sequence[str]) -> None:
        super().__init__(estimator, names)
        fits = estimator.fits
        self._simulators = simulators = [ClosedLoopSimulator(fits, name, keeps_missing=True) for name in names]
        self.likelihoods = [simulator.likelihood for simulator in simulators]
        self.chunk_size = simulators[0].batch_size
        common_files = self.likelihoods[0].model.files
        check_same_data([fits.elaborate_scored_responses(x.name, x.scored_indices, common_files) for x in simulators])
        is_drawn = [np.any([x.columns[index].is_drawn for index in x.scored_indices], axis=0) for x in simulators]
        self.is_scored = np.logical_and.reduce([*is_drawn, *(x.is_selected for x in self.likelihoods)])
        self._rivals = [StackedObjectives(fits, simulator, self.is_scored) for simulator in simulators]

    @override
    def validate_simulations(self) -> list[str]:
        for simulator in self._simulators:
            simulator.prepare_predictors()
        return [note for simulator in self._simulators for note in simulator.describe_fixed_columns()]

    @override
    def simulate_data_sets(self, source: int, count: int, sampler: ParameterSampler, rng: Generator) -> Chunk:
        return _simulate_closed_loop(self._simulators[source], count, sampler, rng)

    @override
    def refit_data_sets(self, task: RefitTask) -> Refit:
        refit = self._fit_stacked_objectives(task)
        gc.collect(1)  # a model has reference cycles, and holds large arrays in too few objects to trigger a collection
        return refit

    def _fit_stacked_objectives(self, task: RefitTask) -> Refit:
        rival, row_count, start = self._simulators[task.rival], len(self.is_scored), 0
        shape, names = (len(task.columns[0]), rival.group_count), list(rival.likelihood.parameters)
        estimates, criteria = np.full((*shape, len(names)), np.nan), np.zeros(shape)
        summaries: list[Summary] = []
        for objective in self._rivals[task.rival].iterate_objectives(self._simulators[task.source], task.columns):
            responses = objective.likelihood.responses
            refit = self.estimator.fit_groups(objective, [responses[objective.rows]], task.first_data_set + start)
            groups, first_rows = np.unique(objective.group_of_row, return_index=True)
            data_sets, rows = np.divmod(objective.rows[first_rows], row_count)
            data_sets, own_groups = start + data_sets, rival.group_of_row[rows]
            criteria[data_sets, own_groups] = refit.criteria[0, groups]
            # A parameter can drop out of a data set, as a rate for losses does if there are none.
            columns = list(map(names.index, objective.parameter_names))
            estimates[data_sets[:, None], own_groups[:, None], columns] = refit.estimates[0, groups]
            summaries += refit.summaries
            start += len(responses) // row_count
        return Refit(estimates, criteria, summaries)


def _simulate_data_set(
    objective: Objective, sample_parameters: ParameterSampler, rng: Generator
) -> tuple[Array, Array]:
    """Return true parameters for each group of `objective`, and a response for each of its rows."""
    points = np.empty((len(objective.row_counts), len(objective.parameter_names)))
    pending_groups, trial_counts = np.arange(len(points)), objective.likelihood.trial_counts[objective.rows]
    for _ in range(_MAX_SAMPLING_ATTEMPTS):
        sample_parameters(points, pending_groups, rng)
        responses = draw_responses(objective, objective.compute_predictions(points), trial_counts, rng)
        if not len(pending_groups := np.unique(objective.group_of_row[np.isnan(responses)])):
            return points, responses
    raise diagnose_undefined_row(objective, points, np.isnan(responses)) or DomainError(
        None, "a prediction is infinite"
    )


def _simulate_closed_loop(
    simulator: ClosedLoopSimulator, count: int, sample_parameters: ParameterSampler, rng: Generator
) -> tuple[Array, list[Array]]:
    """Return the true parameters of `count` data sets, and the values of each of the columns of `simulator`."""
    points = np.empty((count, simulator.group_count, len(simulator.likelihood.parameters)))
    values = [column.make_placeholders(count) for column in simulator.columns]
    is_pending = np.ones(points.shape[:2], bool)
    for _ in range(_MAX_SAMPLING_ATTEMPTS):
        data_sets = np.flatnonzero(is_pending.any(axis=1))
        for data_set in data_sets:
            sample_parameters(points[data_set], np.flatnonzero(is_pending[data_set]), rng)
        for array, drawn in zip(values, simulator.draw_data_sets(points[data_sets], rng), strict=True):
            array[data_sets] = drawn
        if not (is_pending := simulator.find_undefined_groups(values)).any():
            return points, values
    raise simulator.diagnose_undefined(points, values)
