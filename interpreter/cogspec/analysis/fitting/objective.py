"""The log likelihood of a fit, with its score and expected information, for a batch of runs.

A *run* is a parameter vector for one group of one data set, and is one element of the IR's batch. A *condition* is a
distinct prediction. A *pool* is the rows of one group that share a condition, and is scored from its sufficient
statistics. It has one *entry* or, for a categorical response, one for each state.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.group_slicing import GroupBucket, partition_groups
from cogspec.analysis.fitting.loglik_functions import FUSION_PARAMETER_THRESHOLD, LoglikFunctions
from cogspec.analysis.fitting.row_deduplication import find_unique_rows
from cogspec.backend.cost_model import Cost
from cogspec.backend.executable import Executable
from cogspec.compiler.distributions.base import restore_infinite_logliks
from cogspec.compiler.likelihood import Likelihood
from cogspec.ir.axes import Axes, count_elements, get_shape, sort_axes
from cogspec.ir.node import Node, Operand, get_axes
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.types import Array

_ENTRY_COST = Cost(call_count=10, operation_count=10, unrolled_count=10)  # of scoring one entry
_MATRIX_COST = 5  # of each element of the information, in the optimizer
_MAX_SCORING_PARAMETER_COUNT = 24  # with more, most iterations use the score alone
_MAX_REDUNDANCY = 3  # predictions that screening computes for each one that a group reads
_MAX_BLOCK_ENTRIES = 500_000  # of the runs in one call, whose statistics are copied
_BLOCK_ALIGNMENT = 8  # runs in a cache line; an odd number of lines keeps the rows of a block in different cache sets
_CALL_COUNT_FACTOR, _MAX_CALL_COUNT = 10, 1000  # a search makes about quadratically more calls with more parameters
_OPTIMIZATION_GAIN = 0.01  # the time that optimizing native code saves, as a fraction of numpy's estimated time
_NATIVE_SPEEDUP = 40  # over numpy, for each array element
_RESAMPLING_CALL_FACTOR = 10  # a search on several data sets is one of many, as in a bootstrap
_EXPECTED_START_COUNT, _MAX_START_COUNT = 4, 48  # for each group


class SufficientStatistics(NamedTuple):
    """A summary of one or more data sets that determines their log likelihood."""

    statistics: list[Array]  # each with shape (data sets, entries)
    constants: Array  # the parameter-free terms of the log likelihood, with shape (data sets, groups)


class Block(NamedTuple):
    """The runs at `indices` of a batch, which belong to `bucket`, with their IR `inputs`."""

    bucket: GroupBucket
    indices: Array
    inputs: dict[Node, Array]


class Objective:
    """The log likelihood of the table rows at the indices `rows`, as a function of the free parameters.

    Run `i` of a batch is given by `data_sets[i]`, `groups[i]` and the parameter vector `points[i]`.
    """

    def __init__(self, likelihood: Likelihood, rows: Array) -> None:
        self.likelihood, self.rows = likelihood, rows
        self.distribution = likelihood.distribution
        self.parameter_names, self._parameters = list(likelihood.parameters), list(likelihood.parameters.values())
        self.lower, self.upper = np.array([infer_range(node)[:2] for node in self._parameters], float).reshape(-1, 2).T
        self.initial_point = np.array([likelihood.model.get_parameter_value(name) for name in self.parameter_names])

        table, grouping = likelihood.statement.table, likelihood.statement.grouping
        self.group_of_row = grouping.groups.codes[rows] if grouping else np.zeros(len(rows), np.intp)
        self.row_counts = np.bincount(self.group_of_row, minlength=grouping.axis.size if grouping else 1)
        self._row_codes = find_unique_rows(likelihood)[rows]
        pool_keys = self.group_of_row * table.axis.size + self._row_codes
        _, first_rows, unpadded_pools = np.unique(pool_keys, return_index=True, return_inverse=True)
        counts = np.bincount(self.group_of_row[first_rows], minlength=len(self.row_counts))
        offsets = counts.cumsum() - counts
        self._redundancy = len(np.unique(self._row_codes, return_counts=True)[0]) * len(counts) / len(first_rows)

        self.has_many_parameters = len(self._parameters) > _MAX_SCORING_PARAMETER_COUNT
        matrix_cost = _MATRIX_COST * len(self._parameters) * min(len(self._parameters), _MAX_SCORING_PARAMETER_COUNT)
        self.buckets: list[GroupBucket] = []
        self.pool_count = 0  # including padding, which repeats a group's last prediction and has no responses
        self._bucket_of_group, self._index_in_bucket, first_pools, self._run_costs = np.zeros((4, len(counts)), np.intp)
        for bucket_index, groups in enumerate(partition_groups(counts)):
            width = int(counts[groups].max())
            pools = offsets[groups, None] + np.minimum(np.arange(width), counts[groups, None] - 1)
            self.buckets.append(bucket := GroupBucket(likelihood, groups, rows[first_rows[pools]], self.pool_count))
            self._bucket_of_group[groups], self._index_in_bucket[groups] = bucket_index, np.arange(len(groups))
            first_pools[groups] = self.pool_count + width * np.arange(len(groups))
            self._run_costs[groups] = self._estimate_derivative_cost(bucket).operation_count + matrix_cost
            self.pool_count += pools.size
        self.pool_of_row = unpadded_pools + (first_pools - offsets)[self.group_of_row]
        self.entry_count = self.pool_count * count_elements(likelihood.axes[1:])
        self._has_single_trials = bool((np.bincount(self.pool_of_row, likelihood.trial_counts[rows]) <= 1).all())
        self._tables: dict[GroupBucket, tuple[SufficientStatistics, list[Array]]] = {}  # of the last sample
        self._functions: dict[tuple[GroupBucket, bool], LoglikFunctions] = {}

    @property
    def shares_predictions(self) -> bool:
        """Whether the groups have mostly the same conditions, which `screen_points` needs to be efficient."""
        limit = min(_MAX_REDUNDANCY, (1 + len(self.row_counts)) / 2)  # two groups that share nothing have 2
        return self.distribution.has_sufficient_statistics and self._redundancy <= limit

    def estimate_cumulative_cost(self, groups: Array) -> Array:
        """Return, for each run in `groups`, the time per iteration for it and earlier runs, in numpy array elements."""
        costs = self._run_costs[groups]
        is_native = np.array([self._prefers_native_code(bucket, 0, 1) for bucket in self.buckets])
        return np.asarray(np.where(is_native[self._bucket_of_group[groups]], costs // _NATIVE_SPEEDUP, costs).cumsum())

    def estimate_cost(self, groups: Array) -> int:
        return int(self._run_costs[groups].sum())

    def compute_statistics(self, data_sets: Sequence[Array]) -> SufficientStatistics:
        """Summarize `data_sets`, each of which has a response for each of `rows`. A NaN response is skipped."""
        statistics, constants = [], []
        for responses in data_sets:
            mask = self.distribution.is_in_support(responses, self.likelihood.trial_counts[self.rows])
            data = responses[mask], self.likelihood.trial_counts[self.rows[mask]]
            statistics.append(self.distribution.compute_statistics(self.pool_of_row[mask], self.pool_count, *data))
            row_constants = self.distribution.compute_loglik_constants(*data)
            constants.append(np.bincount(self.group_of_row[mask], row_constants, len(self.row_counts)).astype(float))
            constants[-1][self.group_of_row[~mask & ~np.isnan(responses)]] = -np.inf  # as another family can simulate
        return SufficientStatistics([np.array(arrays) for arrays in zip(*statistics, strict=True)], np.array(constants))

    def compute_predictions(self, points: Array) -> list[Array]:
        """Return each argument of the distribution for each of `rows`. `points` has a row for each group."""
        groups, state_shape = np.flatnonzero(self.row_counts), get_shape(self.likelihood.axes[1:])
        by_pool: list[list[Array]] = [[] for _ in self.likelihood.arguments]
        for block in self.split_runs(groups, points[groups]):
            for arrays, array in zip(by_pool, self._evaluate_arguments(block), strict=True):
                arrays.append(np.moveaxis(array, -1, 0).reshape(-1, *state_shape))
        return [np.concatenate(arrays)[self.pool_of_row] for arrays in by_pool]

    def compute_loglik(self, sample: SufficientStatistics, data_sets: Array, groups: Array, points: Array) -> Array:
        """Return the log likelihood of each run, or NaN where the model is undefined."""
        loglik = np.empty(len(points))
        for block in self.split_runs(groups, points, data_sets=data_sets):
            arguments = self._gather_inputs(block, sample, data_sets, groups)
            loglik[block.indices] = self._get_functions(block, sample).compute_loglik(*arguments)
        return np.asarray(restore_infinite_logliks(loglik) + sample.constants[data_sets, groups])

    def compute_score(
        self, sample: SufficientStatistics, data_sets: Array, groups: Array, points: Array
    ) -> tuple[Array, Array]:
        """Return the log likelihood and the score of each run, at a few times the cost of the log likelihood."""
        results = np.empty((len(points), 1 + points.shape[1]))
        for block in self.split_runs(groups, points):
            arguments = self._gather_inputs(block, sample, data_sets, groups)
            results[block.indices] = self._get_functions(block, sample).compute_score(*arguments).T
        return restore_infinite_logliks(results[:, 0]) + sample.constants[data_sets, groups], results[:, 1:]

    def compute_derivatives(
        self, sample: SufficientStatistics, data_sets: Array, groups: Array, points: Array
    ) -> tuple[Array, Array, Array]:
        """Return the log likelihood, the score and the expected information of each run."""
        run_count, size = points.shape
        loglik, score, information = np.empty(run_count), np.empty((size, run_count)), np.empty((size, size, run_count))
        for block in self.split_runs(groups, points, size if size > FUSION_PARAMETER_THRESHOLD else 1):
            arguments = self._gather_inputs(block, sample, data_sets, groups)
            results = self._get_functions(block, sample).compute_derivatives(*arguments)
            loglik[block.indices], score[:, block.indices], information[..., block.indices] = results
        return restore_infinite_logliks(loglik) + sample.constants[data_sets, groups], score.T, information.T

    def screen_points(self, sample: SufficientStatistics, data_sets: Array, groups: Array, points: Array) -> Array:
        """Return the log likelihood of each of `groups` (rows) at each of `points` (columns), up to a constant.

        It is one matrix product, which is less accurate than `compute_loglik`.
        """
        bucket, pool_table = self._conditions
        by_pool = [array.reshape(len(array), self.pool_count, -1) for array in sample.statistics]
        own_pools = pool_table[groups]
        statistics = [
            np.where(own_pools[..., None] < 0, 0, array[data_sets[:, None], own_pools]).reshape(len(groups), -1)
            for array in by_pool
        ]
        logliks = []
        for indices in _split_indices(np.arange(len(points)), bucket):
            block = Block(bucket, indices, self._bind_inputs(bucket, np.zeros(1), points[indices]))
            arguments = [array.reshape(-1, len(indices)) for array in self._evaluate_arguments(block)]
            with np.errstate(all="ignore"):
                factors = self.distribution.factorize_loglik(arguments, statistics)
                logliks.append(sum(data_factor @ model_factor for data_factor, model_factor in factors))
        return np.hstack(logliks)

    def split_runs(
        self, groups: Array, points: Array, entry_size: int = 1, data_sets: Array | None = None
    ) -> Iterator[Block]:
        """Yield the runs with `groups` and `points` in blocks, by bucket and otherwise in order.

        `entry_size` is the number of elements that the caller stores for each entry of a run. One that stores only
        statistics passes `data_sets`, and may get larger blocks, in which all runs have the same statistics.
        """
        bucket_indices = self._bucket_of_group[groups]
        for bucket_index, bucket in enumerate(self.buckets):
            runs = np.flatnonzero(bucket_indices == bucket_index)
            blocks = _split_indices(runs, bucket, entry_size)
            if data_sets is not None and len(blocks) > 1:
                keys: Array = data_sets[runs] * len(self.row_counts) + groups[runs]
                [boundaries] = np.diff(keys).nonzero()
                blocks = np.split(runs, boundaries + 1) if len(boundaries) < len(blocks) else blocks
            for indices in blocks:
                inputs = self._bind_inputs(bucket, self._index_in_bucket[groups[indices]], points[indices])
                yield Block(bucket, indices, inputs)

    def bind_parameters(self, points: Array) -> dict[Node, Array]:
        """Return the IR inputs for the parameter vectors that are the rows of `points`."""
        return dict(zip(self._parameters, np.ascontiguousarray(points.T), strict=True))

    def _bind_inputs(self, bucket: GroupBucket, group_indices: Array, points: Array) -> dict[Node, Array]:
        return {bucket.group_index: group_indices.astype(float), **self.bind_parameters(points)}

    def _get_functions(self, block: Block, sample: SufficientStatistics) -> LoglikFunctions:
        """Return native functions for `block` if a search on `sample` is expected to repay compiling them.

        The back ends differ in rounding, so the choice must not depend on earlier calls, which differ by worker.
        """
        bucket = block.bucket
        is_native = self._prefers_native_code(bucket, len(block.indices), len(sample.constants))
        if (key := (bucket, is_native)) not in self._functions:
            compile_seconds = self._estimate_derivative_cost(bucket).estimate_compile_seconds()
            create_executable = partial(
                Executable,
                is_adaptive=False,
                has_derivatives=True,
                expected_call_count=sys.maxsize * is_native,
                optimizes_code=_OPTIMIZATION_GAIN * self._estimate_search_seconds(bucket, 0) > compile_seconds,
            )
            self._functions[key] = LoglikFunctions(
                bucket, self.distribution, self._parameters, create_executable, self._has_single_trials
            )
        return self._functions[key]

    def _prefers_native_code(self, bucket: GroupBucket, run_count: int, data_set_count: int) -> bool:
        cost, factor = self._estimate_derivative_cost(bucket), _RESAMPLING_CALL_FACTOR if data_set_count > 1 else 1
        unoptimized_cost = cost._replace(unrolled_count=cost.unrolled_count // 3)
        return factor * self._estimate_search_seconds(bucket, run_count) > unoptimized_cost.estimate_compile_seconds()

    def _estimate_search_seconds(self, bucket: GroupBucket, run_count: int) -> float:
        """Return numpy's time for a search on `bucket`, in which one call evaluates `run_count` runs."""
        call_count = min(_CALL_COUNT_FACTOR * (len(self._parameters) + 1) ** 2, _MAX_CALL_COUNT)
        batch_size = _EXPECTED_START_COUNT * max(len(bucket.groups), run_count // _MAX_START_COUNT)
        return call_count * self._estimate_derivative_cost(bucket).estimate_numpy_seconds(batch_size)

    def _estimate_derivative_cost(self, bucket: GroupBucket) -> Cost:
        """Return the cost of one iteration of a run: of `compute_score` if `has_many_parameters`."""
        size, (calls, operations, unrolled) = 2 if self.has_many_parameters else len(self._parameters), bucket.cost
        return Cost(
            3 * (calls + _ENTRY_COST.call_count),
            (size + 1) * (operations + _ENTRY_COST.operation_count * count_elements(bucket.axes)),
            2 * (size + 1) * (unrolled + _ENTRY_COST.unrolled_count),
        )

    def _gather_inputs(
        self, block: Block, sample: SufficientStatistics, data_sets: Array, groups: Array
    ) -> tuple[dict[Node, Array], list[Array], int]:
        """Return the arguments with which `LoglikFunctions` evaluates `block`."""
        bucket, indices, inputs = block
        columns = data_sets[indices] * len(bucket.groups) + self._index_in_bucket[groups[indices]]
        if not np.ptp(columns):
            columns = columns[:1]  # broadcast over the batch
        return inputs, [table.take(columns, -1) for table in self._get_tables(bucket, sample)], len(indices)

    def _get_tables(self, bucket: GroupBucket, sample: SufficientStatistics) -> list[Array]:
        """Return each statistic along the sorted axes of `bucket`, with a column for each data set and group."""
        if (cached := self._tables.get(bucket)) is None or cached[0] is not sample:
            order, tables = [*(1 + bucket.axes.index(axis) for axis in sort_axes(bucket.axes)), 0], []
            for array in sample.statistics:
                by_pool = array.reshape(len(array), self.pool_count, -1)[:, bucket.pools]
                tables.append(np.ascontiguousarray(by_pool.reshape(-1, *get_shape(bucket.axes)).transpose(order)))
            cached = self._tables[bucket] = sample, tables
        return cached[1]

    def _evaluate_arguments(self, block: Block) -> list[Array]:
        """Return each argument of the distribution for `block`, with shape (pools, [states,] runs)."""
        bucket, indices, inputs = block
        arrays = bucket.executable(inputs, len(indices))
        return [transpose_to_axes(*pair, bucket.axes) for pair in zip(arrays, bucket.arguments, strict=True)]

    @cached_property
    def _conditions(self) -> tuple[GroupBucket, Array]:
        """A bucket with one pool for each condition, and each group's pool for each condition, or -1."""
        _, first_rows, conditions = np.unique(self._row_codes, return_index=True, return_inverse=True)
        bucket = self.buckets[0]
        if len(self.row_counts) > 1:
            bucket = GroupBucket(self.likelihood, np.zeros(1, np.intp), self.rows[first_rows][None], 0)
        pool_table = np.full((len(self.row_counts), len(first_rows)), -1)
        pool_table[self.group_of_row, conditions] = self.pool_of_row
        return bucket, pool_table


def _split_indices(indices: Array, bucket: GroupBucket, entry_size: int = 1) -> list[Array]:
    """Split the `indices` of runs in `bucket` into blocks. Each entry of a run takes `entry_size` elements."""
    size = math.ceil(_MAX_BLOCK_ENTRIES / count_elements(bucket.axes) / entry_size)
    size += (_BLOCK_ALIGNMENT - size) % (2 * _BLOCK_ALIGNMENT) if size > 1 else 0
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def transpose_to_axes(array: Array, operand: Operand, axes: Axes) -> Array:
    """Reorder `array`, which is the value of `operand`, to the dimensions `axes` followed by the batch."""
    return array.transpose([*map(get_axes(operand).index, axes), len(axes)])
