"""Rank-normalized split R-hat, effective sample sizes and Monte Carlo standard errors.

They follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), and take draws with the shape (..., chains, draws).
"""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cogspec.ir.types import Array

_MAX_BLOCK_ELEMENTS = 100_000  # so that the intermediate arrays stay in the cache


class Summary(NamedTuple):
    """The statistics of some quantities. `low` and `high` bound the central 95%, and `ess` is for the bulk."""

    mean: Array
    sd: Array
    low: Array
    high: Array
    mcse: Array
    ess: Array
    tail_ess: Array
    rhat: Array


def summarize_draws(draws: Array) -> Summary:
    """Return the statistics of each quantity along the leading dimensions of `draws`."""
    quantities = draws.reshape(-1, *draws.shape[-2:])
    block_size = max(1, _MAX_BLOCK_ELEMENTS // quantities[0].size)
    with np.errstate(all="ignore"):
        blocks = [_summarize_block(quantities[i : i + block_size]) for i in range(0, len(quantities), block_size)]
    return Summary(*(np.concatenate(arrays).reshape(draws.shape[:-2]) for arrays in zip(*blocks, strict=True)))


def compute_split_rhat(draws: Array) -> Array:
    """Return split R-hat without rank normalization. It is infinite if no chain moves."""
    with np.errstate(all="ignore"):
        return _compute_rhat(_split_chains(draws))


def _summarize_block(draws: Array) -> Summary:
    flat, halves = np.ascontiguousarray(draws).reshape(len(draws), -1), _split_chains(draws)
    low, lower_tail, upper_tail, high = _compute_quantiles(flat, [0.025, 0.05, 0.95, 0.975])
    [median] = _compute_quantiles(halves.reshape(len(draws), -1), [0.5])
    scores, sd = _normalize_ranks(halves), flat.std(axis=1, ddof=1)
    folded_scores = _normalize_ranks(np.abs(halves - median[:, None, None]))
    tail_sizes = [_compute_ess((halves <= bound[:, None, None]).astype(float)) for bound in (lower_tail, upper_tail)]
    mcse = sd / np.sqrt(_compute_ess(halves))
    rhat = np.maximum(_compute_rhat(scores), _compute_rhat(folded_scores))
    return Summary(flat.mean(axis=1), sd, low, high, mcse, _compute_ess(scores), np.minimum(*tail_sizes), rhat)


def _compute_quantiles(rows: Array, probabilities: list[float]) -> list[Array]:
    """Interpolate linearly, as `np.quantile` does, but after one sort, which is faster."""
    ordered, last = np.sort(rows, axis=1), rows.shape[1] - 1
    positions = [(int(index), weight) for index, weight in (divmod(p * last, 1) for p in probabilities)]
    return [ordered[:, i] + weight * (ordered[:, min(i + 1, last)] - ordered[:, i]) for i, weight in positions]


def _split_chains(draws: Array) -> Array:
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=-2)


def _normalize_ranks(draws: Array) -> Array:
    """Return the normal score of the rank of each draw among those of its quantity. Ties have their mean rank."""
    rows = draws.reshape(len(draws), -1)
    count = rows.shape[1]
    order = (rows.argsort(axis=1) + count * np.arange(len(rows))[:, None]).ravel()
    ordered, is_first = rows.ravel()[order], np.ones(rows.size, bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    is_first[::count] = True
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=rows.size)
    scores = np.empty(rows.size)
    scores[order] = _get_normal_scores(count)[2 * (starts % count) + lengths - 1].repeat(lengths)
    return scores.reshape(draws.shape)


@lru_cache(maxsize=1)
def _get_normal_scores(count: int) -> Array:
    """Return Blom's score for each rank 1, 1.5, ..., `count`."""
    probabilities = (np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4)
    return np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())))


def _compute_rhat(draws: Array) -> Array:
    within, between = draws.var(axis=-1, ddof=1).mean(axis=-1), draws.mean(axis=-1).var(axis=-1, ddof=1)
    ratios: Array = 1 - 1 / draws.shape[-1] + between / within
    rhats: Array = np.sqrt(ratios)
    return np.where(within > 0, rhats, np.inf)


def _compute_ess(draws: Array) -> Array:
    """Return the effective sample size of the mean, by Geyer's (1992) initial monotone sequence."""
    _, chain_count, length = draws.shape
    means = draws.mean(axis=-1, keepdims=True)
    padded_length = 1 << (2 * length - 1).bit_length()
    spectra = np.fft.rfft(draws - means, padded_length)
    power = (spectra.real**2 + spectra.imag**2).mean(axis=1)
    autocovariances = np.fft.irfft(power, padded_length)[:, :length] / length
    variance = autocovariances[:, :1] + means.var(axis=1, ddof=1)
    correlations = 1 - (autocovariances[:, :1] * length / (length - 1) - autocovariances) / variance
    correlations[:, 0] = 1
    pair_count = (length - 1) // 2
    even = correlations[:, : 2 * pair_count : 2]
    pairs = even + correlations[:, 1 : 2 * pair_count : 2]
    is_kept = np.logical_and.accumulate(pairs > 0, axis=1)
    is_kept[:, -1] = False
    next_even = np.maximum(even[np.arange(len(even)), is_kept.sum(axis=1)], 0)
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * is_kept).sum(axis=1) - 1 + next_even
    count = chain_count * length
    return np.asarray(np.where(variance[:, 0] > 0, count / np.maximum(time, 1 / np.log10(count)), count))
