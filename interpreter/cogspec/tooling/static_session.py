"""A session that elaborates every statement, but can neither fit nor sample."""

from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from cogspec.analysis.fitting.diagnostics.dependencies import EstimatesByFit
from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.fit_result import require_scored_rows
from cogspec.analysis.sampling.posterior_cache import PosteriorCache
from cogspec.compiler.elaboration.context import Estimates
from cogspec.compiler.fit_statements import bind_estimates
from cogspec.compiler.model import Model
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.errors import UnsupportedError
from cogspec.session import Session
from cogspec.tooling.completion import FIT_CRITERIA


class ExecutionRequiredError(UnsupportedError):
    """A value needs a fit, a sampler or quadrature. It is not an error in the spec."""


def disable_quadrature(model: Model) -> Model:
    """Make `model` skip the search for each `beta` variable's rule, which runs inference many times."""
    model.make_unrefined_error = partial(ExecutionRequiredError, None, "a `beta` variable has not been integrated")
    return model


class _PlaceholderFits(FitCache):
    """Substitutes each parameter's declared value for its estimates, which gives them their types and axes."""

    has_used_placeholders = False

    def _create_model(
        self, files: SourceLoader, overrides: EstimatesByFit, source_names: set[str] | None = None
    ) -> Model:
        return disable_quadrature(super()._create_model(files, overrides, source_names))

    def get_fitted_model(self, name: str) -> NoReturn:
        self._check_restriction(self.get_likelihood(name))
        require_scored_rows(self.get_likelihood(name))
        raise ExecutionRequiredError(None, f"`{name}` has not been run")

    def get_bindings(self, model: Model, binding: Binding) -> Estimates:
        self.has_used_placeholders = True
        likelihood = self.get_likelihood(binding.name)
        group_count = grouping.axis.size if (grouping := likelihood.statement.grouping) else 1
        estimates = {name: np.full(group_count, model.get_parameter_value(name)) for name in likelihood.parameters}
        return bind_estimates(model, binding, estimates)


class _UnsampledPosteriors(PosteriorCache):
    def _get_draws(self, name: str) -> NoReturn:
        require_scored_rows(self.fits.get_likelihood(name))
        raise ExecutionRequiredError(None, f"`{name}` has not been sampled")


class StaticSession(Session):
    """A `Session` in which the results of fits are placeholders, and posteriors have no draws."""

    @cached_property
    def fits(self) -> _PlaceholderFits:
        return _PlaceholderFits(self.statements, self.model.files, self.model.values, self.options)

    @cached_property
    def posteriors(self) -> PosteriorCache:
        return _UnsampledPosteriors(self.fits)

    def _get_fit_columns(self, name: str) -> dict[str, list[Any]]:
        likelihood = self.fits.get_likelihood(name)
        grouping = likelihood.statement.grouping
        groups = [grouping.get_level_labels(index) for index in range(grouping.axis.size)] if grouping else [{}]
        # `--intervals` and `--folds` add columns, and a name that collides with a criterion is qualified.
        headings = [*FIT_CRITERIA, "held_out"]
        for parameter in likelihood.parameters:
            headings += [f"estimates.{parameter}" if parameter in headings else parameter]
            headings += [f"{parameter}.low", f"{parameter}.high"]
        keys = {f"at.{key}" if key in FIT_CRITERIA else key: [group[key] for group in groups] for key in groups[0]}
        return keys | {heading: list(range(1, len(groups) + 1)) for heading in headings if heading not in keys}
