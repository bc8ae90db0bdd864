"""`with POSTERIOR`: each quantity of a posterior becomes an IR input, whose batch dimension holds its draws."""

from functools import partial

import numpy as np

from cogspec.analysis.posteriors.population import list_varying_names
from cogspec.analysis.sampling.posterior_cache import PosteriorCache
from cogspec.compiler.elaboration.context import PosteriorBindings, PosteriorInput
from cogspec.compiler.fit_statements import bind_parameters, guard_unscored_groups, resolve_fit_statement
from cogspec.compiler.model import Model
from cogspec.compiler.semantics.scopes import Binding
from cogspec.ir.axes import Axes
from cogspec.ir.builder import make_parameter
from cogspec.ir.node import Operand
from cogspec.ir.types import Array

_MAX_PROBIT = 1000  # bounds `mu` and `sigma` for range analysis, far beyond any draw


def bind_posterior(posteriors: PosteriorCache, model: Model, binding: Binding) -> PosteriorBindings:
    """Create the inputs of the posterior `binding` in `model`. It is sampled when one of them is first evaluated."""
    statement, likelihood = resolve_fit_statement(model, binding), posteriors.fits.get_likelihood(binding.name)
    grouping, quantities = statement.grouping, dict[str, Operand]()
    groups = np.unique(grouping.groups.codes[likelihood.scored_rows]) if grouping else np.zeros(1, np.intp)

    def get_draws(key: str) -> Array:
        draws = posteriors.get_posterior(binding.name).draws[key]
        if not grouping or draws.ndim == 2:
            return draws.ravel()
        # A group without rows repeats another's draws, which `guard_unscored_groups` then hides.
        columns = np.searchsorted(groups, np.arange(grouping.axis.size)).clip(max=len(groups) - 1)
        return np.asarray(draws.reshape(-1, len(groups)).T[columns])

    def add_input(name: str, suffix: str, low: float, high: float, axes: Axes = ()) -> None:
        quantities[name + suffix] = node = make_parameter(f"{binding.name}.{name}{suffix}", low, high, axes)
        model.posterior_inputs[node] = PosteriorInput(binding.name, name, partial(get_draws, name + suffix))

    if not len(likelihood.scored_rows):
        posteriors.get_posterior(binding.name)  # raises the error that explains why
    varying_names = set(list_varying_names(likelihood))
    for name, parameter in likelihood.parameters.items():
        low, high, _ = parameter.bounds
        if not grouping or name in likelihood.shared_names:
            add_input(name, "", low, high)
            continue
        add_input(name, "", low, high, (grouping.axis,))
        quantities[name] = guard_unscored_groups(
            statement, quantities[name], np.isin(range(grouping.axis.size), groups)
        )
        add_input(name, ".median", low, high)
        if name in varying_names:
            add_input(name, ".mu", -_MAX_PROBIT, _MAX_PROBIT)
            add_input(name, ".sigma", 0, _MAX_PROBIT)
    values = {name: quantities[name] for name in likelihood.parameters}
    medians = {name: quantities.get(f"{name}.median", value) for name, value in values.items()}
    return PosteriorBindings(
        bind_parameters(model, statement, values), bind_parameters(model, statement, medians), groups, quantities
    )
