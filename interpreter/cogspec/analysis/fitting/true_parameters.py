"""The distributions from which `recover` draws true parameter values."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.compiler.likelihood import Likelihood
from cogspec.compiler.priors import Prior, evaluate_log_density
from cogspec.ir.types import Array

type ParameterSampler = Callable[[Array, Array, Generator], None]  # overwrites the rows of `points` for some groups

DESCRIPTIONS = {
    "bounds": "drawn uniformly within their bounds",
    "priors": "drawn from their priors, or else uniformly",
    "estimates": "at its estimates",
}
_GRID_SIZE = 2**16
_NEGLIGIBLE_LOG_DENSITY = -30  # relative to the mode


def create_parameter_sampler(fits: FitCache, likelihood: Likelihood, source: str) -> ParameterSampler:
    """Return the sampler for the free parameters of `likelihood` that `source`, a key of `DESCRIPTIONS`, names."""
    lower, upper = np.array([node.bounds[:2] for node in likelihood.parameters.values()], float).reshape(-1, 2).T
    is_shared = np.array([name in likelihood.shared_names for name in likelihood.parameters], bool)
    estimates = get_estimates(fits, likelihood) if source == "estimates" else None
    cdfs = {
        index: _tabulate_cdf(likelihood.priors[name], lower[index], upper[index])
        for index, name in enumerate(likelihood.parameters)
        if source == "priors" and name in likelihood.priors
    }
    # The prior of an element of a simplex is its factor of the Dirichlet density, Beta(concentration, 1).
    concentration_by_index = {
        index: likelihood.priors[list(likelihood.parameters)[index]].arguments[0] for index in cdfs
    }

    def sample_parameters(points: Array, groups: Array, rng: Generator) -> None:
        if estimates is not None:
            points[groups] = estimates[groups]
            return
        values = rng.uniform(lower, upper, (len(groups), len(lower)))
        for index, cdf in cdfs.items():
            values[:, index] = np.interp(rng.random(len(groups)), *cdf)
        for coordinates in likelihood.simplex_coordinates:
            concentrations = [concentration_by_index.get(index, 1) for index in coordinates]
            values[:, coordinates] = rng.dirichlet(concentrations, len(groups))
        points[groups] = values
        points[:, is_shared] = values[0, is_shared]

    return sample_parameters


def _tabulate_cdf(prior: Prior, low: float, high: float) -> tuple[Array, Array]:
    """Return the CDF of `prior`, truncated to `low`..`high`, by the midpoint rule, and the points that it is at."""
    arguments = [np.full(_GRID_SIZE, argument) for argument in prior.arguments]
    for _ in range(2):  # the second grid covers only the cells of the first that have mass
        edges = np.linspace(low, high, _GRID_SIZE + 1)
        log_density = evaluate_log_density(prior.distribution, (edges[:-1] + edges[1:]) / 2, arguments)[0]
        log_density = log_density - log_density.max()
        cells = np.flatnonzero(log_density > _NEGLIGIBLE_LOG_DENSITY)
        low, high = edges[max(int(cells[0]) - 1, 0)], edges[min(int(cells[-1]) + 2, _GRID_SIZE)]
    masses: Array = np.exp(log_density)
    return np.append(0, masses.cumsum() / masses.sum()), edges


def get_estimates(fits: FitCache, likelihood: Likelihood) -> Array:
    """Return the estimates of the parameters of `likelihood` by group, or the declared value where there is none."""
    fit = fits.get_fitted_model(likelihood.statement.name)
    by_name = dict(zip(fit.objective.parameter_names, fit.estimates.T, strict=True))
    estimates = np.empty((len(fit.estimates), len(likelihood.parameters)))
    for index, name in enumerate(likelihood.parameters):
        estimates[:, index] = np.nan_to_num(by_name.get(name, np.nan), nan=likelihood.model.get_parameter_value(name))
    return estimates
