"""Evaluation of `estimate`: samples until every row is precise enough, and bootstraps its standard error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cogspec.analysis.queries.evaluate import run_query
from cogspec.backend.executable import Executable
from cogspec.compiler.outputs import Output
from cogspec.errors import ConvergenceError, SizeLimitError, SpecError, SpecTypeError
from cogspec.inference.monte_carlo.chains import (
    MIN_EFFECTIVE_REPLICATES,
    Moments,
    Run,
    count_effective_replicates,
    has_drift,
)
from cogspec.inference.monte_carlo.engine import SampledQuery, find_inputs, list_sampled_queries
from cogspec.inference.monte_carlo.estimator import Estimator, Replicates
from cogspec.inference.monte_carlo.particles import MAX_SAMPLING_OPERATIONS, Particles, WorkBudget
from cogspec.inference.monte_carlo.smc import REPLICATE_COUNT
from cogspec.ir.axes import count_elements
from cogspec.ir.node import Node
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.types import Array
from cogspec.results import Result

TOLERANCE = 0.005  # for the standard error of a probability
MAX_ESTIMATE_ROWS = 50_000

_INITIAL_REPLICATE_SIZE = 32
_BOOTSTRAP_SIZE, _PERTURBATION_COUNT = 256, 8
_MIN_GROWTH, _MAX_GROWTH = 1.5, 16  # of the sample size in one round
_GROWTH_MARGIN = 1.25  # so that the next round seldom stops only because its standard error is too small by chance
_EXTENSION_EXPONENT = 0.6  # chains grow in smaller steps, since a further step needs no further tempering
_DIAGNOSTIC_GROWTH = 4
_MAX_DRIFT = 5  # standard errors
_MAX_VARIANCE_SHARE = 0.15  # of one replicate
_MAX_FAILED_ROUNDS = 4
_SAMPLING_HINT = "Make the model smaller, or replace variables that copy others with a `let`."


class _Precision(NamedTuple):
    """The growth in the sample size that a round asks for, and the error to report if that is not possible."""

    growth: float
    error: SpecError
    is_diagnostic: bool = True  # if false, the standard error is valid, and falls with the sample size


def run_estimate(name: str, output: Output, seed: int) -> Result:
    """Return the value and the standard error of each row of `output`, using random numbers from `seed`."""
    if output.labels is not None:
        raise SpecTypeError(None, "an `estimate` must be a number, so that it has a standard error")
    queries = list_sampled_queries(output.node)
    output.model.reject_posterior_inputs(find_inputs([output.node, *(x for q in queries for x in q.model_inputs)]))
    if queries:
        values, errors = _Estimation(output, queries, seed).sample_until_precise()
    else:
        values = run_query(name, output).values
        errors = np.zeros(len(values))
    entries = [{"value": value, "se": error} for value, error in zip(values.tolist(), errors.tolist(), strict=True)]
    return Result(name, "estimate", lambda: output.make_rows(entries), values=values, notes=output.collect_notes())


class _Estimation:
    """The state of one statement. `queries` are in topological order."""

    def __init__(self, output: Output, queries: Sequence[SampledQuery], seed: int) -> None:
        if (row_count := max(map(count_elements, [output.axes, *(x.axes for x in queries)]))) > MAX_ESTIMATE_ROWS:
            message = f"this estimates {row_count:,} numbers at once, and the limit is {MAX_ESTIMATE_ROWS:,}"
            raise SizeLimitError(None, message, "Fix a factor with `with`.")
        self._output, self._rng, self._budget = output, np.random.default_rng(seed), WorkBudget()
        self._executable = Executable([output.node])
        depths: dict[SampledQuery, int] = {}
        batches: dict[tuple[object, ...], list[SampledQuery]] = {}
        for query in queries:
            depths[query] = 1 + max([depths[nested] for nested in query.nested_queries], default=0)
            batches.setdefault((depths[query], query.evidence, query.case_axes, *query.joins), []).append(query)
        ordered = sorted(batches.values(), key=lambda batch: depths[batch[0]])
        self._estimators = [Estimator(batch, output.model.slots, self._budget) for batch in ordered]
        self._runs: dict[Estimator, list[Run]] = {}
        self._size = 0  # of each replicate so far
        self._replicates: dict[SampledQuery, Replicates] = {}
        self._propagated: dict[SampledQuery, Replicates] = {}  # in which each replicate reads its own nested answers
        self._point: Particles = {}

    def sample_until_precise(self) -> tuple[Array, Array]:
        size, failure_count, may_extend_chains = _INITIAL_REPLICATE_SIZE, 0, False
        while True:
            with np.errstate(all="ignore"):
                self._extend_samples(size, may_extend_chains)
                values, errors = self._evaluate_rows()
                precision = self._check_samples() or self._check_rows(values, errors)
            if precision is None:
                return values, errors
            failure_count += precision.is_diagnostic
            growth = min(max(precision.growth * _GROWTH_MARGIN, _MIN_GROWTH), _MAX_GROWTH)
            if failure_count > _MAX_FAILED_ROUNDS or (
                self._budget.operation_count * max(growth, precision.growth / 2) > MAX_SAMPLING_OPERATIONS
            ):
                raise precision.error
            may_extend_chains, runs = not precision.is_diagnostic, [x for runs in self._runs.values() for x in runs]
            if may_extend_chains and len(self._runs) == len(self._estimators) and all(run.chains for run in runs):
                growth **= _EXTENSION_EXPONENT
            size = math.ceil(size * growth)

    def _extend_samples(self, size: int, may_extend_chains: bool) -> None:
        """Sample until each replicate has `size` particles, or chains that are as much longer."""
        growth = size / self._size if may_extend_chains else None
        for estimator in self._estimators:
            if nested := [x for query in estimator.queries for x in query.nested_queries]:
                # The value must come from the pooled nested answers, since a nonlinear function of noisier ones is
                # biased. A second run, on each replicate's own answers, measures the variance of both levels.
                pooled: Particles = {x: self._point[x] for x in nested}
                separate: Particles = {x: self._propagated[x].mean for x in nested}
                replicates = estimator.collect_replicates(estimator.run_cases(size, pooled, self._rng))
                for query, own in estimator.collect_replicates(estimator.run_cases(size, separate, self._rng)).items():
                    self._propagated[query] = own._replace(weights=np.full(REPLICATE_COUNT, 1 / REPLICATE_COUNT))
            else:
                runs = estimator.run_cases(size - self._size, {}, self._rng, self._runs.get(estimator, ()), growth)
                self._runs[estimator], replicates = runs, estimator.collect_replicates(runs)
                self._propagated |= replicates
            self._replicates |= replicates
            self._point |= {query: x.pool_values(x.mean).clip(*query.bounds[:2]) for query, x in replicates.items()}
        self._size = size

    def _evaluate_rows(self) -> tuple[Array, Array]:
        """Return each row's value and standard error. The same bootstrap of the replicates serves every query."""
        probabilities = np.full(REPLICATE_COUNT, 1 / REPLICATE_COUNT)
        counts = self._rng.multinomial(REPLICATE_COUNT, probabilities, _BOOTSTRAP_SIZE).T
        batch: Particles = {}
        for query, replicates in self._propagated.items():
            value, (low, high, _) = self._point[query], query.bounds
            resampled = (replicates.weights * replicates.mean) @ counts / (replicates.weights @ counts)
            resampled += value - replicates.pool_values(replicates.mean)
            # An event that no sample has may still have a probability of about one sample's share.
            if math.isfinite(high - low):
                inwards = (low + high) / 2 - value
            else:  # only a target that no sample varies needs a floor, which keeps it from looking exact
                is_constant = self._get_deviation(query) == 0
                inwards = is_constant * abs(value).clip(min=1) * (-0.5 if math.isfinite(high) else 0.5)
            shares = 4 * self._rng.random((*value.shape[:-1], _PERTURBATION_COUNT)) / replicates.sample_count
            batch[query] = np.concatenate([value, resampled.clip(low, high), value + inwards * shares], axis=-1)
        rows = self._output.flatten_to_rows(self._executable(batch, 1 + _BOOTSTRAP_SIZE + _PERTURBATION_COUNT)[0])
        deviations = np.where(rows == rows[:, :1], 0, rows - rows[:, :1])
        # The error has a t distribution, whose variance allows for the few replicates that this one is estimated from.
        least_count = min(count_effective_replicates(x.weights) for x in self._propagated.values())
        count = max(least_count, MIN_EFFECTIVE_REPLICATES)
        variances = np.square(deviations[:, 1:-_PERTURBATION_COUNT]).mean(1) * count / (count - 3)
        perturbations: Array = np.nan_to_num(deviations[:, -_PERTURBATION_COUNT:])
        floors = np.square(perturbations).mean(1)
        return rows[:, 0], np.sqrt(variances + floors)

    def _check_samples(self) -> _Precision | None:
        """Return a failure of the diagnostics, without which the standard errors can't be trusted."""
        for query, replicates in self._replicates.items():
            effective_count = count_effective_replicates(replicates.weights)
            variances = replicates.square - np.square(replicates.mean)
            hint = _SAMPLING_HINT
            if effective_count < MIN_EFFECTIVE_REPLICATES:
                reason = (
                    f"the weights are degenerate: {REPLICATE_COUNT} independent runs count as {effective_count:.1f}"
                )
            elif has_drift(
                replicates.weights, Moments(replicates.mean, replicates.square, replicates.drift), _MAX_DRIFT
            ):
                reason = "the chains disagree: their later samples differ from their earlier ones"
            elif math.isinf(query.bounds.high - query.bounds.low) and _is_heavy_tailed(variances, replicates.square):
                reason = "a few samples dominate the variance, so this mean may not exist"
                hint = "Ask for a probability, or for the mean of a function with lighter tails."
            else:
                continue
            return _Precision(_DIAGNOSTIC_GROWTH, ConvergenceError(query.options.span, reason, hint))
        return None

    def _check_rows(self, values: Array, errors: Array) -> _Precision | None:
        if np.isnan(values).any():
            error = self._output.diagnose_row(int(np.isnan(values).argmax()), self._point)
            if any(estimator.has_undefined_case for estimator in self._estimators):
                raise error
            return _Precision(_DIAGNOSTIC_GROWTH, error)  # a rare event may be a divisor
        tolerances = self._get_tolerances(values)
        ratios = np.nan_to_num(errors / tolerances, nan=math.inf, posinf=math.inf)
        if not len(ratios) or ratios[row := int(ratios.argmax())] < 1:
            return None
        condition = self._output.describe_condition(self._output.get_coordinates(row))
        suffix = f", at {condition}" if condition else ""
        if math.isinf(ratios[row]):
            message = f"this has no standard error, since it is undefined or infinite for some of the samples{suffix}"
            return _Precision(_DIAGNOSTIC_GROWTH, ConvergenceError(None, message, "Look for `log` of a rare event."))
        message = (
            f"the independent runs disagree: the standard error is {errors[row]:.2g}, and reducing it to "
            f"{tolerances[row]:.2g} would exceed the limit of {MAX_SAMPLING_OPERATIONS:.0e} operations{suffix}"
        )
        return _Precision(ratios[row] ** 2, ConvergenceError(None, message, _SAMPLING_HINT), is_diagnostic=False)

    def _get_tolerances(self, values: Array) -> Array:
        """A value outside [0, 1] has a scale: the largest of 1, its magnitude and twice a target's deviation."""
        low, high, _ = infer_range(self._output.node)
        if low >= 0 and high <= 1:
            return np.full(len(values), TOLERANCE)
        deviations = [np.nanmax(self._get_deviation(query), initial=0) for query in self._executable.parameters]
        return np.asarray(TOLERANCE * abs(values).clip(min=max(1, 2 * max(deviations))))

    def _get_deviation(self, query: Node) -> Array:
        """Return the posterior standard deviation of the target of `query`."""
        assert isinstance(query, SampledQuery)
        replicates = self._replicates[query]
        variances: Array = replicates.pool_values(replicates.square) - self._point[query] ** 2
        return np.sqrt(abs(variances))


def _is_heavy_tailed(variances: Array, squares: Array) -> bool:
    """Return whether one replicate has much of the sum of `variances`, which exceeds the rounding of `squares`."""
    return bool((variances.max(-1) > _MAX_VARIANCE_SHARE * variances.sum(-1) + 1e-9 * squares.max(-1)).any())
