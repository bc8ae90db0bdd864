"""The coordinates in which the sampler moves, which are tuned so that the posterior is near a standard normal.

The *population* vector holds `mu` of each partially pooled coordinate, then each shared coordinate, and then each
`log(sigma)`. It is an affine function of the sampler's position.

A group's coordinate is `u = mu + sigma * z`. If its log likelihood were `shift * u - precision * u^2 / 2`,
`u` would be normal given `mu` and `sigma`, and the sampler's coordinate is `u` standardized by that normal. A
`precision` of 0 gives the non-centred form, and a large one approaches the centred form (Papaspiliopoulos, Roberts and
Sköld 2007). The posterior is the same for all values.
"""

from typing import NamedTuple

import numpy as np

from cogspec.ir.types import Array

DENSE_SIZE_THRESHOLD = 64  # of a population vector whose correlations are removed
_CORRELATION_PRIOR_COUNT = 2  # uncorrelated draws, for each coordinate, that regularize the correlations
_NEWTON_ITERATION_COUNT = 8
_MAX_TUNING_DRAWS = 400


class Draws(NamedTuple):
    """Points that do not depend on a parameterization. Both arrays have the same leading dimensions."""

    population: Array  # (..., population size)
    groups: Array  # (..., pooled coordinates, groups)

    def select(self, index: object) -> Draws:
        return Draws(self.population[index], self.groups[index])  # type: ignore[call-overload]


class Parameterization(NamedTuple):
    offset: Array
    factor: Array  # lower triangular or, above `DENSE_SIZE_THRESHOLD`, its diagonal
    precision: Array  # (pooled coordinates, groups)
    shift: Array

    @staticmethod
    def create_identity(population_size: int, group_shape: tuple[int, int]) -> Parameterization:
        is_dense = population_size <= DENSE_SIZE_THRESHOLD
        factor = np.eye(population_size, order="F") if is_dense else np.ones(population_size)  # IR reads its transpose
        return Parameterization(np.zeros(population_size), factor, np.zeros(group_shape), np.zeros(group_shape))

    def to_draws(self, positions: Array) -> Draws:
        size = len(self.offset)
        standardized = positions[..., :size]
        population = self.offset + (
            standardized @ self.factor.T if self.factor.ndim == 2 else standardized * self.factor
        )
        mean, variance = self._compute_conditionals(population)
        return Draws(population, mean + np.sqrt(variance) * positions[..., size:].reshape(mean.shape))

    def to_positions(self, draws: Draws) -> Array:
        centred = draws.population - self.offset
        population = centred @ np.linalg.inv(self.factor).T if self.factor.ndim == 2 else centred / self.factor
        mean, variance = self._compute_conditionals(draws.population)
        groups = (draws.groups - mean) / np.sqrt(variance)
        return np.concatenate([population, groups.reshape(*population.shape[:-1], self.precision.size)], axis=-1)

    def tune_coordinates(self, draws: Draws) -> Parameterization:
        """Return the parameterization that suits `draws`, whose leading dimensions are the chains and their draws."""
        population = draws.population
        # Chains in different modes would inflate the total covariance.
        deviations = (population - population.mean(axis=1, keepdims=True)).reshape(-1, population.shape[-1])
        count, size = deviations.shape
        previous_scales = np.abs(self.factor.diagonal() if self.factor.ndim == 2 else self.factor)
        factor = scales = np.maximum(deviations.std(axis=0), 1e-3 * previous_scales)
        if self.factor.ndim == 2:
            correlations = (deviations / scales).T @ (deviations / scales) / count
            np.fill_diagonal(correlations, 1 + (_CORRELATION_PRIOR_COUNT * size / count) ** 2)
            factor = scales[:, None] * np.linalg.cholesky(correlations)
        tuned = self._replace(offset=population.mean(axis=(0, 1)), factor=factor)
        stride = max(1, count // _MAX_TUNING_DRAWS)
        return tuned._fit_group_likelihoods(draws.select(np.s_[:, ::stride])) if self.precision.size else tuned

    def _get_hyperparameters(self, population: Array) -> tuple[Array, Array]:
        """Return `mu` and `1 / sigma^2`, with a last dimension that broadcasts over the groups."""
        count = len(self.precision)
        return population[..., :count, None], np.exp(-2 * population[..., len(self.offset) - count :, None])

    def _compute_conditionals(self, population: Array) -> tuple[Array, Array]:
        """Return the approximate mean and variance of each group's coordinates, given `population`."""
        mu, prior_precision = self._get_hyperparameters(population)
        variance = 1 / (self.precision + prior_precision)
        return mu + variance * (self.shift - self.precision * mu), variance

    def _fit_group_likelihoods(self, draws: Draws) -> Parameterization:
        """Return the `precision` and `shift` under which `draws` are most probable, by damped Newton iterations.

        The conditional distributions are an exponential family in the two, so the objective is concave.
        """

        def compute_mean(array: Array) -> Array:
            return np.asarray(array.mean(axis=(0, 1)))

        mu, prior_precision = self._get_hyperparameters(draws.population)
        centre = compute_mean(draws.groups)
        mu, values = mu - centre, draws.groups - centre
        sample_variance = compute_mean(values**2)
        max_precision = 1 / np.maximum(sample_variance, 1e-24)
        precision, pull = np.maximum(max_precision - compute_mean(prior_precision), 0), prior_precision * mu
        for iteration in range(_NEWTON_ITERATION_COUNT + 1):
            variance = 1 / (precision + prior_precision)
            shift = -compute_mean(variance * pull) / compute_mean(variance)  # its optimum, given `precision`
            if iteration < _NEWTON_ITERATION_COUNT:
                mean = variance * (pull + shift)
                slope = (compute_mean(variance + mean**2) - sample_variance) / 2
                coupling = compute_mean(mean * variance) ** 2 / compute_mean(variance)
                curvature = compute_mean(variance * (variance / 2 + mean**2)) - coupling
                precision = np.clip(precision + slope / curvature, precision / 4, 10 * max_precision)
        return self._replace(precision=precision, shift=shift + precision * centre)
