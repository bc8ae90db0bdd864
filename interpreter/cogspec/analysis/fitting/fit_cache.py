"""The fits of one spec, each elaborated and estimated on first use."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
lazy import cloudpickle

from cogspec.analysis.fitting.diagnostics.dependencies import (
    Dependencies,
    EstimatesByFit,
    ResponseDependence,
    Source,
    get_fit_binding,
)
from cogspec.analysis.fitting.fit_result import FittedModel, count_observations
from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.batches import Batch
from cogspec.analysis.fitting.optimization.optimizer import OptimizationResult
from cogspec.analysis.fitting.options import Options
from cogspec.analysis.fitting.progress import Progress
from cogspec.analysis.fitting.simulated_tables import SimulatedFiles
from cogspec.compiler.elaboration.context import Estimates
from cogspec.compiler.fit_statements import FitStatement, bind_estimates, find_fit_binding, resolve_fit_statement
from cogspec.compiler.likelihood import Likelihood, elaborate_likelihood
from cogspec.compiler.model import Model
from cogspec.compiler.responses import (
    count_responses,
    elaborate_joint_likelihood,
    find_base_fit,
    narrow_fit,
    remove_shared_clauses,
    select_scored_responses,
)
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.errors import CycleError, DeclarationError, UnsupportedError, format_list
from cogspec.ir.types import Array
from cogspec.results import Result
from cogspec.syntax import ast
lazy from cogspec.analysis.fitting.comparison import model_comparison
lazy from cogspec.analysis.fitting.optimization.executors import WorkerPool


class FitCache:
    def __init__(
        self, statements: Sequence[ast.Statement], files: SourceLoader, values: Mapping[str, float], options: Options
    ) -> None:
        self.statements, self.files, self.values, self.options = statements, files, values, options
        self.estimates: dict[str, dict[str, Array]] = {}  # of the fits that a `with` has named
        self._likelihoods: dict[str, Likelihood] = {}
        self._response_indices: dict[str, list[int]] = {}  # of the responses that each fit scores
        self._source_names: dict[str, set[str]] = {}  # the fits that each one names in a `with`
        self._fitted_models: dict[str, FittedModel] = {}
        self._serialized_objectives: WeakKeyDictionary[Objective, bytes] = WeakKeyDictionary()
        self._in_progress: list[str] = []
        self._progress = Progress(options.progress)

    def create_model(self) -> Model:
        return self._create_model(self.files, {})

    def _create_model(
        self, files: SourceLoader, overrides: EstimatesByFit, source_names: set[str] | None = None
    ) -> Model:
        """Create a model on `files`. `with FIT` reads `overrides` first, and adds FIT to `source_names`."""

        def get_estimates(fit: Binding) -> Estimates:
            if source_names is not None:
                source_names.add(fit.name)
            if fit.name in overrides:
                return bind_estimates(model, fit, overrides[fit.name])
            return self.get_bindings(model, fit)

        model: Model = Model(self.statements, files, self.values, get_estimates)
        return model

    def get_likelihood(self, name: str) -> Likelihood:
        """Elaborate the fit `name` in a new model, so that its IR is the same in any run and on any worker."""
        if name not in self._likelihoods:
            if name in self._in_progress:
                raise CycleError(None, f"`{name}` is defined in terms of itself")
            self._in_progress.append(name)
            try:
                self._response_indices[name], self._likelihoods[name] = self.find_scored_responses(name, self.files)
            finally:
                self._in_progress.pop()
        return self._likelihoods[name]

    def resolve_statement(self, name: str) -> FitStatement:
        model = self.create_model()
        return resolve_fit_statement(model, get_fit_binding(model, name))

    def get_response_index(self, name: str) -> int:
        """Return the index of the first response that the fit `name` scores."""
        self.get_likelihood(name)
        return self._response_indices[name][0]

    def create_response_model(
        self, name: str, index: int | None, files: SourceLoader, overrides: EstimatesByFit = frozendict()
    ) -> Model:
        """Create a model on `files` in which the fit `name` has only its response at `index`, if given."""
        model = self._create_model(files, overrides, self._source_names.setdefault(name, set()))
        if index is not None:
            narrow_fit(model, get_fit_binding(model, name), index)
        if isinstance(files, SimulatedFiles):
            files.group_by_data_set(model, get_fit_binding(model, name))
        return model

    def elaborate_response(self, name: str, index: int, files: SourceLoader) -> Likelihood:
        """Elaborate the response at `index` of the fit `name` on `files`, without its `shared`."""
        model = self.create_response_model(name, index, files)
        remove_shared_clauses(model, get_fit_binding(model, name))
        return elaborate_likelihood(model, get_fit_binding(model, name))

    def elaborate_scored_responses(self, name: str, indices: Sequence[int], files: SourceLoader) -> Likelihood:
        """Return the likelihood of the responses at `indices` of the fit `name`, on `files`."""
        if len(indices) == 1:
            model = self.create_response_model(name, indices[0], files)
            return elaborate_likelihood(model, get_fit_binding(model, name))
        model = self.create_response_model(name, None, files)
        return elaborate_joint_likelihood(model, get_fit_binding(model, name), indices)

    def find_scored_responses(self, name: str, files: SourceLoader) -> tuple[list[int], Likelihood]:
        """Return the indices and the likelihood of the responses that the fit `name` scores in `files`.

        The others are the environment: they have no free parameter, even without the restrictions of `name`.
        """
        model, indices = self._create_model(files, {}), [0]
        base = find_base_fit(model, get_fit_binding(model, name))
        if (count := count_responses(model, base)) > 1:
            indices = select_scored_responses([self.elaborate_response(base.name, i, files) for i in range(count)])
        return indices, self.elaborate_scored_responses(name, indices, files)

    def is_closed_loop(self, name: str) -> bool:
        """Return whether the fit `name` has several responses, or predictions that depend on a response."""
        model = self.create_model()
        if count_responses(model, get_fit_binding(model, name)) > 1:
            return True
        likelihood = self.get_likelihood(name)
        all_rows = np.arange(len(likelihood.responses))
        dependencies = Dependencies(likelihood, self._create_model, [], all_rows, is_exhaustive=False)
        return dependencies.response_dependence != ResponseDependence.NONE

    def create_dependencies(self, name: str, is_exhaustive: bool = True) -> Dependencies:
        """Return what the predictions of the fit `name` depend on. This runs the fits that it reuses."""
        self._check_restriction(self.get_likelihood(name))
        sources = [
            Source(fit.objective, count_observations(fit.objective), fit.dependencies)
            for fit in map(self.get_fitted_model, sorted(self._source_names[name]))
        ]
        self._check_joint_reuse(self.get_likelihood(name), sources)
        create_model = partial(self.create_response_model, name, self.get_response_index(name))
        return Dependencies(self.get_likelihood(name), create_model, sources, is_exhaustive=is_exhaustive)

    def list_response_dependencies(self, name: str) -> list[Dependencies]:
        """Return the dependencies of each response that the fit `name` scores, tested at only a few trials."""
        first, components = self.create_dependencies(name, is_exhaustive=False), self.get_likelihood(name).components
        return [first] + [
            Dependencies(component, partial(self.create_response_model, name, index), [], is_exhaustive=False)
            for component, index in zip(components[1:], self._response_indices[name][1:], strict=True)
        ]

    def get_fitted_model(self, name: str) -> FittedModel:
        if name not in self._fitted_models:
            dependencies = self.create_dependencies(name)
            with self.track_progress(f"Fitting {name}"):
                self._fitted_models[name] = FittedModel(
                    self.get_likelihood(name), dependencies, self.options, self.map_batches
                )
        return self._fitted_models[name]

    def get_result(self, name: str) -> Result:
        with self.track_progress(f"Fitting {name}"):
            return self.get_fitted_model(name).result

    def get_bindings(self, model: Model, binding: Binding) -> Estimates:
        """Return the parameter values in `model` that `with FIT` sets, where `binding` is the fit."""
        if binding.name not in self.estimates:
            fitted = self.get_fitted_model(binding.name)
            self.estimates[binding.name] = dict(zip(fitted.objective.parameter_names, fitted.estimates.T, strict=True))
        return bind_estimates(model, binding, self.estimates[binding.name])

    def list_compared_names(self, model: Model, node: ast.Compare) -> list[str]:
        """Return the names in `node`, which must be distinct, and score the same data."""
        names = [find_fit_binding(model, fit).name for fit in node.fits]
        for index, fit in enumerate(node.fits):
            if fit.text in names[:index]:
                raise DeclarationError(fit.span, f"`{fit.text}` is listed twice")
        model_comparison.check_same_data(list(map(self.get_likelihood, names)))
        return names

    def compare_fits(self, name: str, model: Model, node: ast.Compare) -> Result:
        names = self.list_compared_names(model, node)
        with self.track_progress("Comparing"):
            return model_comparison.compare_models(name, list(map(self.get_fitted_model, names)))

    @contextmanager
    def track_progress(self, label: str) -> Iterator[None]:
        """Show a progress bar titled `label` during the block, and then close any cluster connection."""
        try:
            with self._progress.show_bar(label):
                yield
        finally:
            if self.options.scheduler is not None:
                self._worker_pool.close_client()

    def map_batches(self, objective: Objective, batches: Sequence[Batch]) -> list[OptimizationResult]:
        self._progress.add_runs(sum(len(batch.starts) for batch in batches))
        if self.options.scheduler is None and min(self.options.jobs, len(batches)) == 1:
            return [batch.optimize_runs(objective, self._progress.advance) for batch in batches]
        return self._worker_pool.map_batches(self._serialize_objective(objective), batches)

    def map_calls[T](self, function: Callable[..., T], calls: Iterable[tuple[object, ...]], count: int) -> list[T]:
        """Apply `function` to each of the `count` tuples of arguments in `calls`, on the workers."""
        self._progress.add_runs(count)
        return self._worker_pool.map_calls(function, calls, lambda _: 1)

    def create_factory(self, files: SourceLoader | None = None) -> Callable[[], FitCache]:
        """Return a picklable function that makes an equal cache on a worker, from the files read so far."""
        options = Options(seed=self.options.seed, draws=self.options.draws)
        return partial(_rebuild_fits, self.statements, files or self.files, dict(self.values), options, self.estimates)

    @cached_property
    def _worker_pool(self) -> WorkerPool:
        return WorkerPool(self.options, self._progress.advance)

    def _serialize_objective(self, objective: Objective) -> bytes:
        """Return a pickled function that rebuilds `objective` on a worker, without reading a file."""
        if objective not in self._serialized_objectives:
            create_fits = self.create_factory(objective.likelihood.model.files)
            factory = partial(_rebuild_objective, create_fits, objective.likelihood.statement.name, objective.rows)
            self._serialized_objectives[objective] = cloudpickle.dumps(factory)
        return self._serialized_objectives[objective]

    def _check_joint_reuse(self, likelihood: Likelihood, sources: Sequence[Source]) -> None:
        """Reject the reuse of estimates where it would be miscounted, since `Dependencies` follows one response."""
        statement = likelihood.statement
        if sources and likelihood.components:
            message = f"`{statement.name}` scores several responses, so it can't reuse the estimates of another fit"
            raise UnsupportedError(statement.span, message, "Estimate those parameters in this fit.")
        if self.options.folds and any(source.objective.likelihood.components for source in sources):
            message = f"`{statement.name}` can't be cross-validated: it reuses estimates from several responses"
            raise UnsupportedError(statement.span, message, "`--only` runs the other fits.")

    def _check_restriction(self, likelihood: Likelihood) -> None:
        for restriction in likelihood.statement.restrictions[:1]:
            free_parameters = self.get_likelihood(restriction.base.text).parameters
            for setting in restriction.settings:
                if (name := setting.name.span.text) in likelihood.fixed_parameters and name not in free_parameters:
                    raise DeclarationError(
                        setting.name.span,
                        f"`{name}` plays no part in `{restriction.base.text}`, so fixing it changes nothing",
                        f"Its parameters are: {format_list(free_parameters, 20) or 'none'}.",
                    )


def _rebuild_fits(
    statements: Sequence[ast.Statement],
    files: SourceLoader,
    values: Mapping[str, float],
    options: Options,
    estimates: dict[str, dict[str, Array]],
) -> FitCache:
    fits = FitCache(statements, files, values, options)
    fits.estimates = estimates
    return fits


def _rebuild_objective(create_fits: Callable[[], FitCache], name: str, rows: Array) -> Objective:
    return Objective(create_fits().get_likelihood(name), rows)
