"""The prediction and the log likelihood of each scored row in each draw of a posterior."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.objective import Objective, transpose_to_axes
from cogspec.analysis.fitting.predictions import tabulate_rows
from cogspec.analysis.sampling.posterior import Posterior
from cogspec.compiler.likelihood import Likelihood
from cogspec.ir.axes import count_elements
from cogspec.ir.axis_mapping import rank_within_groups
from cogspec.ir.types import Array
from cogspec.results import Result

_MAX_BLOCK_ELEMENTS = 4_000_000  # in one argument of a block of rows


class RowBlock(NamedTuple):
    """The table `rows` of one group. Each of `arguments` has the shape (pools, [states,] draws)."""

    rows: Array
    pool_of_row: Array
    arguments: list[Array]


def stack_draws(posterior: Posterior, likelihood: Likelihood, draw_indices: Array | slice = slice(None)) -> Array:
    """Return the parameters of `likelihood` at `draw_indices`, with the shape (draws, groups, parameters).

    A group that has no scored rows gets the population medians.
    """
    grouping, draw_count = likelihood.statement.grouping, len(np.arange(count_draws(posterior))[draw_indices])
    vectors = np.empty((draw_count, grouping.axis.size if grouping else 1, len(likelihood.parameters)))
    for index, name in enumerate(likelihood.parameters):
        vectors[..., index] = posterior.get_median_draws(name).reshape(-1, 1)[draw_indices]
        if (draws := posterior.draws[name]).ndim == 3:
            vectors[:, posterior.groups, index] = draws.reshape(-1, draws.shape[2])[draw_indices]
    return vectors


def count_draws(posterior: Posterior) -> int:
    """Return the number of draws of `posterior` over all chains, which is 1 if it has no parameters."""
    return math.prod(next(iter(posterior.draws.values())).shape[:2]) if posterior.draws else 1


def iterate_row_blocks(posterior: Posterior, likelihood: Likelihood, rows: Array) -> Iterator[RowBlock]:
    """Yield the arguments of the distribution of `likelihood` in `rows`, for every draw of `posterior`."""
    vectors, grouping = stack_draws(posterior, likelihood), likelihood.statement.grouping
    ranks = rank_within_groups(grouping.groups.codes[rows] if grouping else np.zeros(len(rows), np.intp))
    parts = ranks // max(1, _MAX_BLOCK_ELEMENTS // (len(vectors) * count_elements(likelihood.axes[1:])))
    for part in range(int(parts.max()) + 1):
        objective = Objective(likelihood, rows[parts == part])
        for group in np.flatnonzero(objective.row_counts).tolist():
            by_block = [
                [
                    transpose_to_axes(*pair, bucket.axes)
                    for pair in zip(bucket.executable(inputs, len(indices)), bucket.arguments, strict=True)
                ]
                for bucket, indices, inputs in objective.split_runs(np.full(len(vectors), group), vectors[:, group])
            ]
            is_member = objective.group_of_row == group
            pools = objective.pool_of_row[is_member]
            arguments = [np.concatenate(arrays, axis=-1) for arrays in zip(*by_block, strict=True)]
            yield RowBlock(objective.rows[is_member], pools - pools.min(), arguments)


def compute_row_logliks(likelihood: Likelihood, block: RowBlock, indices: Array | slice = slice(None)) -> Array:
    """Return the normalized log likelihood of the rows of `block` at `indices`, with the shape (rows, draws)."""
    rows, distribution = block.rows[indices], likelihood.distribution
    data, draw_count = (likelihood.responses[rows], likelihood.trial_counts[rows]), block.arguments[0].shape[-1]
    statistics = distribution.compute_statistics(np.arange(len(rows)), len(rows), *data)
    with np.errstate(all="ignore"):
        entries = distribution.compute_loglik(
            [argument[block.pool_of_row[indices]].ravel() for argument in block.arguments],
            [np.repeat(statistic, draw_count).astype(float) for statistic in statistics],
        )
    logliks: Array = entries.reshape(len(rows), -1, draw_count).sum(axis=1)
    return np.asarray(logliks + distribution.compute_loglik_constants(*data)[:, None])


def tabulate_mean_predictions(posterior: Posterior) -> Result:
    """Return each scored row of the first response of `posterior`, with the posterior mean of its prediction."""
    likelihood = posterior.likelihood.first_response
    rows, means = likelihood.scored_rows, dict[int, Array]()
    for block in iterate_row_blocks(posterior, likelihood, rows):
        draws = likelihood.distribution.compute_mean([argument.ravel() for argument in block.arguments])
        by_pool = draws.reshape(block.arguments[0].shape).mean(axis=-1)
        means.update(zip(block.rows.tolist(), by_pool[block.pool_of_row], strict=True))
    return tabulate_rows(likelihood, np.array([means[row] for row in rows.tolist()]))
