"""Selection of starting points from a quasi-random sample of the parameter box.

The selection is topographical (Törn & Viitanen, Topographical global optimization, 1992): a point that scores
higher than its nearest neighbors probably lies in a basin of attraction of its own.
"""

from random import Random

import numpy as np

from cogspec.analysis.fitting.optimization.batches import BatchOptimizer, Problems
from cogspec.ir.types import Array

_FACE_PROBABILITY = 0.08  # of each bound, for each coordinate
_FACE_OFFSET = 1e-2  # in quantiles, because models are often undefined or flat on the face itself
_LOG_SCALE_CUTOFF = 1e-3  # the log scale is linear below this magnitude
_COMPETITIVE_MARGIN = 3  # a point this close to the best log likelihood may lie in a higher basin
_NEIGHBORS_PER_COORDINATE, _MAX_NEIGHBORS = 2, 64
_NEIGHBOR_BLOCK_SIZE = 32  # rows of distances that fit in the CPU cache
_MAX_SCORE_ELEMENTS = 500_000  # problems times points in one array


class Candidates:
    """The `points` that all problems share. The first is the declared values."""

    def __init__(self, points: Array) -> None:
        self.points = points
        ranks = points.argsort(axis=0, kind="stable").argsort(axis=0).astype(float)
        norms, ones = (ranks**2).sum(axis=1), np.ones(len(points))
        self._factors = np.column_stack([norms, ones, -2 * ranks]), np.vstack([ones, norms, ranks.T])

    def compute_distances(self, indices: Array) -> Array:
        """Return the squared distance from each point at `indices` to all, in ranks, so that all scales count alike."""
        return np.asarray(self._factors[0][indices] @ self._factors[1])  # integers, and so exact

    def find_neighbors(self, indices: Array) -> Array:
        """Return the indices of the nearest points (rows) to each point at `indices`, with ties to the lowest index.

        Repeated `argmin` is faster than `argpartition` for few neighbors, and breaks ties alike on every CPU.
        """
        count = min(_NEIGHBORS_PER_COORDINATE * self.points.shape[1], _MAX_NEIGHBORS, len(self.points) - 1) + 1
        neighbors = np.empty((count, len(indices)), np.intp)
        for start in range(0, len(indices), _NEIGHBOR_BLOCK_SIZE):
            block = self.compute_distances(indices[start : start + _NEIGHBOR_BLOCK_SIZE])
            for rank in range(count):
                neighbors[rank, start : start + len(block)] = nearest = block.argmin(axis=1)
                block[np.arange(len(block)), nearest] = np.inf
        return neighbors


def select_initial_points(
    optimizer: BatchOptimizer, problems: Problems, point_count: int, start_count: int, rng: Random
) -> tuple[Array, Array]:
    """Score `point_count` points, and select `start_count` of them for each of `problems`.

    Return the starts, with shape (problems, starts, parameters), and each problem's median log likelihood.
    """
    candidates = _create_candidates(optimizer, point_count, rng)
    chunk_size = _MAX_SCORE_ELEMENTS // point_count
    starts, medians = [], []
    for first in range(0, len(problems.groups), chunk_size):
        chunk = problems.select_rows(np.arange(first, min(first + chunk_size, len(problems.groups))))
        logliks = _score_points(optimizer, chunk, candidates.points)
        starts.append(candidates.points[_select_indices(logliks, candidates, start_count)])
        medians.append(np.sort(logliks, axis=1)[:, point_count // 2])
    return np.concatenate(starts), np.concatenate(medians)


def select_common_points(
    optimizer: BatchOptimizer, problems: Problems, point_count: int, start_count: int, rng: Random
) -> Array:
    """Like `select_initial_points`, for whole data sets, in which all groups take the same point."""
    candidates, chunk_size = _create_candidates(optimizer, point_count, rng), _MAX_SCORE_ELEMENTS // point_count
    totals = np.zeros((len(problems.groups) // optimizer.group_count, point_count))
    for first in range(0, len(problems.groups), chunk_size):
        rows = np.arange(first, min(first + chunk_size, len(problems.groups)))
        logliks = _score_points(optimizer, problems.select_rows(rows), candidates.points)
        np.add.at(totals, rows // optimizer.group_count, logliks)
    return np.asarray(candidates.points[_select_indices(totals, candidates, start_count)])


def sample_box(lower: Array, upper: Array, count: int, rng: Random) -> Array:
    """Return `count` quasi-random points strictly between `lower` and `upper`."""
    return map_quantiles(_sample_unit_cube(count, len(lower), rng), lower, upper)


def map_quantiles(quantiles: Array, lower: Array, upper: Array) -> Array:
    """Map `quantiles` into the box, under an equal mixture of two distributions for each coordinate.

    The arcsine distribution is dense near both bounds. The other is log-uniform in the magnitude,
    which covers rates near 0 and bounds that are far wider than the estimate.
    """
    points, levels = np.empty_like(quantiles), np.linspace(0, 1, 129)
    for low, high in set(zip(lower.tolist(), upper.tolist(), strict=True)):
        coordinates = (lower == low) & (upper == high)
        # A parameter that can change sign seldom acts on a log scale near 0.
        cutoff = min(high - low, 1) * (_LOG_SCALE_CUTOFF if low * high >= 0 else 0.3)
        log_low, log_high = np.arcsinh([low / cutoff, high / cutoff])
        arcsine = low + (high - low) * np.sin(levels * np.pi / 2) ** 2
        logarithmic = cutoff * np.sinh(log_low + (log_high - log_low) * levels)
        merged = np.sort(np.concatenate([arcsine[1:], logarithmic[:-1]])).clip(low, high)
        points[:, coordinates] = np.interp(quantiles[:, coordinates], np.linspace(0, 1, len(merged)), merged)
    return points


def _sample_unit_cube(count: int, dimension: int, rng: Random) -> Array:
    """Return a randomly shifted Kronecker sequence, generated by the generalized golden ratio."""
    ratio = 2.0
    for _ in range(50):
        ratio = (1 + ratio) ** (1 / (dimension + 1))
    shifts = np.array([rng.random() for _ in range(dimension)])
    return np.asarray((shifts + np.arange(count)[:, None] * ratio ** -np.arange(1.0, dimension + 1)) % 1)


def _create_candidates(optimizer: BatchOptimizer, count: int, rng: Random) -> Candidates:
    objective = optimizer.objective
    uniform = _sample_unit_cube(count, len(objective.parameter_names), rng)
    knots = [0, _FACE_PROBABILITY, 1 - _FACE_PROBABILITY, 1], [0, _FACE_OFFSET, 1 - _FACE_OFFSET, 1]
    points = map_quantiles(np.interp(uniform, *knots), objective.lower, objective.upper)
    points[0] = objective.initial_point
    for coordinates in objective.likelihood.simplex_coordinates:
        points[:, coordinates] /= points[:, coordinates].sum(axis=1, keepdims=True).clip(1e-300)
    return Candidates(points)


def _score_points(optimizer: BatchOptimizer, problems: Problems, points: Array) -> Array:
    """Return the log likelihood of each of `problems` (rows) at each of `points` (columns)."""
    objective, problem_count = optimizer.objective, len(problems.groups)
    if objective.shares_predictions and not objective.likelihood.priors and (problems.lower < problems.upper).all():
        logliks = objective.screen_points(optimizer.sample, problems.data_sets, problems.groups, points)
    else:
        pairs = problems.select_rows(np.arange(problem_count).repeat(len(points)))
        clipped = np.clip(np.tile(points, (problem_count, 1)), pairs.lower, pairs.upper)
        logliks = optimizer.compute_loglik(pairs, clipped).reshape(problem_count, -1)
    # Rounding error differs between batches, and must not break ties.
    return np.asarray(np.where(logliks > -1e29, logliks, -np.inf).round(6))


def _select_indices(logliks: Array, candidates: Candidates, count: int) -> Array:
    """Return `count` indices for each row of `logliks`.

    The first half, and at least 4, are the highest topographical maxima. Each of the rest is the high-scoring
    point that is farthest from those already selected.
    """
    rows, ordered = np.arange(len(logliks)), np.sort(logliks, axis=1)
    cutoff = np.minimum(logliks.max(axis=1) - _COMPETITIVE_MARGIN, ordered[:, -4 * count])
    is_competitive = (logliks >= cutoff[:, None]) & np.isfinite(logliks)
    maxima, columns = np.where(is_competitive, logliks, -np.inf), np.flatnonzero(is_competitive.any(axis=0))
    values = maxima[:, columns]
    for neighbors in candidates.find_neighbors(columns):
        values[values < logliks[:, neighbors]] = -np.inf
    maxima[:, columns] = values
    is_eligible = is_competitive | (logliks > ordered[:, [-min(8 * count, logliks.shape[1] // 2)]])
    distances = np.where(is_eligible, np.inf, -np.inf)
    selected = []
    for rank in range(count):
        use_maximum = (rank < max(4, count // 2)) & (maxima.max(axis=1) > -np.inf)
        indices = np.where(use_maximum, maxima.argmax(axis=1), distances.argmax(axis=1))
        maxima[rows, indices] = -np.inf
        np.minimum(distances, candidates.compute_distances(indices), out=distances)
        selected.append(indices)
    return np.stack(selected, axis=1)
