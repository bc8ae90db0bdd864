"""The terms that a search adds to the log likelihood of each run: log priors, and the penalty of each simplex."""

import numpy as np

from cogspec.analysis.fitting.objective import Objective
from cogspec.compiler.distributions.base import Distribution
from cogspec.compiler.priors import evaluate_log_density
from cogspec.ir.types import Array

# Times (sum - 1)^2. The likelihood does not depend on the sum, so the penalty is 0 at a maximum.
_SIMPLEX_PENALTY = 1e8


class LogPrior:
    """The priors of the parameters of `objective`. Each group takes an equal part of a shared parameter's."""

    def __init__(self, objective: Objective) -> None:
        likelihood, names = objective.likelihood, objective.parameter_names
        shared_weight = 1 / np.count_nonzero(objective.row_counts)
        self._weights = np.array([shared_weight if name in likelihood.shared_names else 1 for name in names])
        self._simplexes = likelihood.simplex_coordinates
        self._coordinates: dict[Distribution, list[int]] = {}
        self._arguments: dict[Distribution, list[tuple[float, ...]]] = {}
        for coordinate, name in enumerate(names):
            if prior := likelihood.priors.get(name):
                self._coordinates.setdefault(prior.distribution, []).append(coordinate)
                self._arguments.setdefault(prior.distribution, []).append(prior.arguments)

    def add_terms(self, points: Array, *derivatives: Array) -> tuple[Array, ...]:
        """Add the prior at `points` to `derivatives`: the log likelihood, and optionally the score and information."""
        for coordinates in self._simplexes:
            is_member = np.isin(np.arange(points.shape[1]), coordinates)
            weight, excess = _SIMPLEX_PENALTY * self._weights[coordinates[0]], points[:, coordinates].sum(axis=1) - 1
            penalties = excess**2, 2 * np.outer(excess, is_member), -2.0 * np.outer(is_member, is_member)
            derivatives = tuple(array - weight * term for array, term in zip(derivatives, penalties, strict=False))
        if not self._coordinates or not len(points):
            return derivatives
        terms = np.zeros((3, *points.shape))
        for distribution, coordinates in self._coordinates.items():
            arguments = [np.tile(column, len(points)) for column in np.transpose(self._arguments[distribution])]
            outputs = evaluate_log_density(distribution, points[:, coordinates].ravel(), arguments)
            terms[..., coordinates] = np.reshape(outputs, (3, len(points), len(coordinates)))
        with np.errstate(all="ignore"):
            log_densities, slopes, curvatures = terms * self._weights
            sums = [derivatives[0] + log_densities.sum(axis=1), *(score + slopes for score in derivatives[1:2])]
            for information in derivatives[2:]:
                sums.append(information.copy())
                np.einsum("rii->ri", sums[-1])[...] += np.fmax(-curvatures, 0)  # scoring needs it positive semidefinite
        return tuple(sums)
