"""Identifiability: a parameter is unidentified if its profile likelihood is flat at the estimate."""

from contextlib import suppress
from random import Random

import numpy as np

from cogspec.analysis.fitting.optimization.batches import BatchOptimizer, Problems
from cogspec.analysis.fitting.optimization.initial_points import sample_box
from cogspec.analysis.fitting.optimization.multistart import TIE_TOLERANCE, MultistartResult
from cogspec.analysis.fitting.optimization.optimizer import compute_scales
from cogspec.analysis.fitting.optimization.thresholds import (
    evaluate_along,
    find_discontinuities,
    find_edges,
    optimize_thresholds,
)
from cogspec.ir.types import Array

RELATIVE_STEP = 0.005  # as a fraction of a parameter's range
_NEIGHBOR_COUNT = 3
_MAX_SEGMENT_OFFSET = 32  # segments examined on either side of a threshold
_WEAK_EIGENVALUE, _SINGULAR_EIGENVALUE = 1e-8, 1e-13  # of the scaled information


def find_unidentified(optimizer: BatchOptimizer, problems: Problems, maxima: MultistartResult) -> Array:
    """Return whether each parameter of each of `problems` is unidentified at its maximum in `maxima`."""
    best, objective = maxima.best, optimizer.objective
    is_unidentified = np.zeros(best.shape, bool)
    if not best.size:
        return is_unidentified
    is_suspect = _find_null_space_members(optimizer, problems, best, _WEAK_EIGENVALUE, if_undefined=True)
    is_threshold = is_suspect & find_discontinuities(optimizer, problems, best)

    # Information that is singular all around the maximum is structural, even if a bound fixes this estimate.
    rows = np.flatnonzero((is_suspect & ~is_threshold).any(axis=1))
    repeated = rows.repeat(_NEIGHBOR_COUNT)
    targets = np.tile(sample_box(objective.lower, objective.upper, _NEIGHBOR_COUNT, Random(0)), (len(rows), 1))
    neighbors = best[repeated] + 0.1 * (targets - best[repeated])
    is_singular = _find_null_space_members(
        optimizer, problems.select_rows(repeated), neighbors, _SINGULAR_EIGENVALUE, if_undefined=False
    )
    is_unidentified[rows] = is_singular.reshape(-1, _NEIGHBOR_COUNT, best.shape[1]).all(axis=1)
    is_unidentified &= is_suspect & ~is_threshold

    # Singularity at the maximum alone may be a stationary point or a threshold, so test the profile itself.
    probes = best[..., None] + np.array([-RELATIVE_STEP, RELATIVE_STEP]) * maxima.ranges[:, None]
    for coordinate in np.flatnonzero(is_threshold.any(axis=0)).tolist():
        rows = np.flatnonzero(is_threshold[:, coordinate])
        probes[rows, coordinate] = _step_off_plateau(optimizer, problems.select_rows(rows), best[rows], coordinate)
    is_feasible = (problems.lower[..., None] <= probes) & (probes <= problems.upper[..., None])
    rows, coordinates, sides = np.nonzero((is_suspect & ~is_unidentified)[..., None] & is_feasible)
    fixed = problems.select_rows(rows).fix_coordinates(coordinates, probes[rows, coordinates, sides])
    fits = optimizer.optimize_locally(fixed, best[rows])
    optimize_thresholds(optimizer, fixed, fits, is_threshold[rows] & (fixed.lower < fixed.upper))
    is_flat = fits.loglik >= maxima.loglik[rows] - TIE_TOLERANCE
    is_unidentified[rows[is_flat], coordinates[is_flat]] = True
    return is_unidentified


def find_ambiguous(problems: Problems, maxima: MultistartResult) -> Array:
    """Return whether each parameter of each of `problems` has a different value at a tied maximum."""
    tolerances = RELATIVE_STEP * compute_scales(maxima.best, problems.lower, problems.upper)
    differs = abs(maxima.points - maxima.best[:, None]) > tolerances[:, None]
    return np.asarray((differs & maxima.is_near_best(TIE_TOLERANCE)[..., None]).any(axis=1))


def _step_off_plateau(optimizer: BatchOptimizer, problems: Problems, points: Array, coordinate: int) -> Array:
    """Return the nearest segment midpoints below and above `points` at which the log likelihood is lower.

    If the plateau has no end on one side, return a point on it: the data don't limit `coordinate` there.
    """
    offsets = np.arange(_MAX_SEGMENT_OFFSET + 1) * np.array([[-1], [1]])
    midpoints = []
    for edges, point in zip(find_edges(optimizer, problems, points, coordinate), points, strict=True):
        segments = np.clip(np.searchsorted(edges[1:-1], point[coordinate]) + offsets, 0, len(edges) - 2)
        midpoints.append((edges[segments] + edges[segments + 1]) / 2)
    logliks = evaluate_along(optimizer, problems, points, coordinate, np.array(midpoints))
    first_lower = (logliks < logliks[..., :1] - TIE_TOLERANCE).argmax(axis=2, keepdims=True)
    return np.asarray(np.take_along_axis(np.array(midpoints), first_lower, axis=2)[..., 0])


def _find_null_space_members(
    optimizer: BatchOptimizer, problems: Problems, points: Array, max_eigenvalue: float, if_undefined: bool
) -> Array:
    """Return whether each parameter loads on an eigenvector of the information below `max_eigenvalue`."""
    ranges = problems.upper - problems.lower
    information = optimizer.compute_information(problems, points) * ranges[:, None] * ranges[..., None]
    is_finite = np.asarray(np.isfinite(information).all(axis=(1, 2)))
    information = np.where(is_finite[:, None, None], information, 0)
    scales: Array = np.sqrt(information.diagonal(0, 1, 2).clip(1e6))
    scaled: Array = information / scales[:, None] / scales[..., None]
    with suppress(np.linalg.LinAlgError):  # ten times faster than the eigenvalues, if none is that small
        np.linalg.cholesky(scaled - max_eigenvalue * np.eye(scaled.shape[1]))
        return np.zeros(points.shape, bool)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    loadings: Array = (eigenvectors**2 * (eigenvalues < max_eigenvalue)[:, None]).sum(axis=2)
    is_loaded: Array = loadings > 1e-8
    is_defined: Array = is_finite[:, None]
    return np.where(is_defined, is_loaded, if_undefined)
