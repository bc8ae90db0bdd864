"""Runs a sampler for each distinct posterior of some queries, and pools the runs of each replicate."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from cogspec.errors import DomainError, SizeLimitError, SpecError
from cogspec.inference.monte_carlo.chains import Moments, Run
from cogspec.inference.monte_carlo.engine import SampledQuery
from cogspec.inference.monte_carlo.model import GroundModel
from cogspec.inference.monte_carlo.particles import Particles, WorkBudget
from cogspec.inference.monte_carlo.partitions import LabelsExhausted
from cogspec.inference.monte_carlo.smc import REPLICATE_COUNT, ImpossibleEvidenceError, SmcSampler
from cogspec.inference.slots import SlotAxes
from cogspec.ir.axes import Axis, get_shape, remove_axes, unravel_index
from cogspec.ir.axis_mapping import Partition, partition_by_value
from cogspec.ir.builder import attach_error, make_iota, substitute_axes
from cogspec.ir.node import NON_CONSTANT, Operand, get_axes, merge_flags
from cogspec.ir.types import Array

MAX_SAMPLED_POSTERIORS = 2000  # for one evidence expression
_MAX_KEPT_POPULATIONS = 4  # each can take 64 MB
_INITIAL_LABEL_COUNT = 20  # for the clusters of a `crp`


class Replicates(NamedTuple):
    """Arrays with the axes of one query, and then a dimension of replicates."""

    weights: Array  # which sum to 1
    mean: Array
    square: Array
    drift: Array
    sample_count: int  # over all replicates

    def pool_values(self, values: Array) -> Array:
        return np.asarray((self.weights * values).sum(-1, keepdims=True))


class Estimator:
    """Estimates `queries`, which have the same evidence and the same `case_axes`, from the same samples."""

    def __init__(self, queries: Sequence[SampledQuery], slots: SlotAxes, budget: WorkBudget) -> None:
        self.queries, self._slots, self._budget = queries, slots, budget
        self._case_axes = queries[0].case_axes
        self._partition = self._partition_cases()
        if len(self._partition.first_indices) > MAX_SAMPLED_POSTERIORS:
            message = f"this needs samples from more than the limit of {MAX_SAMPLED_POSTERIORS:,} distinct posteriors"
            raise SizeLimitError(queries[0].options.span, message, "Fix a factor with `with`.")
        self._samplers: dict[int, SmcSampler | None] = {}  # by case; None where the answer is undefined
        self._max_label_count = _INITIAL_LABEL_COUNT
        self.has_undefined_case = False

    def run_cases(
        self, size: int, inputs: Particles, rng: Generator, runs: Sequence[Run] = (), growth: float | None = None
    ) -> list[Run]:
        """Return, for each case, its entry in `runs` pooled with `size` further particles in each replicate.

        Given `growth`, a run that has kept its chains lengthens them instead.
        """
        pooled = []
        for case in range(len(self._partition.first_indices)):
            try:
                if growth and (chains := runs[case].chains):
                    with suppress(LabelsExhausted):
                        pooled.append(chains.extend_run(growth))
                        continue
                run = self._run_case(case, size, inputs, rng)
            except (DomainError, ImpossibleEvidenceError) as error:  # the result may not read this case
                self._samplers[case], run = None, self._run_sampler(None, size, inputs, rng)
                self._record_error(error)
            except SpecError as error:
                raise error.with_default_span(self.queries[0].options.span) from None
            run = run if case < _MAX_KEPT_POPULATIONS else run._replace(chains=None)
            pooled.append(_pool_runs(runs[case], run) if runs else run)
        return pooled

    def collect_replicates(self, runs: Sequence[Run]) -> dict[SampledQuery, Replicates]:
        """Arrange `runs`, one for each case, along the axes of each query."""
        log_weights = np.array([run.log_evidence for run in runs])
        weights = np.exp(log_weights - log_weights.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        sample_count = REPLICATE_COUNT * min(run.sample_count for run in runs)
        results = {}
        for index, query in enumerate(self.queries):
            target_axes = remove_axes(query.axes, self._case_axes)
            layout = (*self._case_axes, *target_axes)
            arrays = [
                array[self._partition.codes].reshape(*get_shape(self._case_axes), *array.shape[1:])
                for array in [
                    weights.reshape(len(runs), *[1] * len(target_axes), -1),
                    *map(np.array, zip(*[run.moments[index] for run in runs], strict=True)),
                ]
            ]
            order = [*map(layout.index, query.axes), len(layout)]
            weight, mean, square, drift = (array.transpose(order) for array in arrays)
            results[query] = Replicates(weight, mean, square, drift, sample_count)
        return results

    def _partition_cases(self) -> Partition:
        axes = self._case_axes
        inputs = [substitute_axes(x, query.joins) for query in self.queries for x in query.model_inputs]
        keys = [x for x in dict.fromkeys(inputs) if not set(axes).isdisjoint(get_axes(x))]
        if merge_flags(keys) & NON_CONSTANT:
            keys = list(map(make_iota, axes))
        return partition_by_value(keys or [0], axes)

    def _run_case(self, case: int, size: int, inputs: Particles, rng: Generator) -> Run:
        while True:
            if case not in self._samplers:
                self._samplers[case] = self._make_sampler(self._partition.first_indices[case])
            try:
                return self._run_sampler(self._samplers[case], size, inputs, rng)
            except LabelsExhausted:
                self._max_label_count *= 2
                del self._samplers[case]

    def _make_sampler(self, index: int) -> SmcSampler:
        first = self.queries[0]
        case: dict[Axis, Operand] = dict(unravel_index(index, self._case_axes))
        case |= {axis: substitute_axes(level, case) for axis, level in first.joins.items()}
        model = GroundModel(
            [query.target for query in self.queries],
            first.evidence,
            case,
            self._slots,
            self._budget,
            self._max_label_count,
        )
        return SmcSampler(model, [remove_axes(query.axes, self._case_axes) for query in self.queries])

    def _run_sampler(self, sampler: SmcSampler | None, size: int, inputs: Particles, rng: Generator) -> Run:
        if sampler is None:
            shapes = [(*get_shape(remove_axes(x.axes, self._case_axes)), REPLICATE_COUNT) for x in self.queries]
            return Run(np.zeros(REPLICATE_COUNT), 2**40, [Moments(*np.full((3, *shape), np.nan)) for shape in shapes])
        size = sampler.scale_replicate_size(size)
        run_count = math.ceil(size / sampler.get_max_replicate_size(inputs))
        # An odd size keeps the rows of the particles from competing for the same cache sets.
        runs = (sampler.run_replicates(math.ceil(size / run_count) | 1, inputs, rng) for _ in range(run_count))
        return functools.reduce(_pool_runs, runs)

    def _record_error(self, error: SpecError) -> None:
        """Make `error` the explanation of a NaN in any of the queries."""
        self.has_undefined_case, options = True, self.queries[0].options
        if isinstance(error, ImpossibleEvidenceError) and not error.span and options.make_evidence_error:
            impossible = options.make_evidence_error()
            hint = "No sample satisfies it. Check it against the model, or allow for noise or other causes."
            error = ImpossibleEvidenceError(impossible.span, f"{impossible.message}, or too rare to sample", hint)
        for query in self.queries:
            attach_error(query, lambda *_: error.with_default_span(options.span))


def _pool_runs(first: Run, second: Run) -> Run:
    """Each estimate of the evidence is unbiased, so their mean is too, and weights the runs' moments."""
    sample_count = first.sample_count + second.sample_count
    log_first, log_second = (x.log_evidence + math.log(x.sample_count / sample_count) for x in (first, second))
    log_evidence = np.logaddexp(log_first, log_second)
    share = np.exp(log_second - log_evidence)
    pairs = zip(first.moments, second.moments, strict=True)
    moments = [Moments(*(x + share * (y - x) for x, y in zip(*pair, strict=True))) for pair in pairs]
    return Run(log_evidence, sample_count, moments)
