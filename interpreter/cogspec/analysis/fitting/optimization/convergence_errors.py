"""Errors that explain why a fit has no maximum likelihood estimate."""

from random import Random

import numpy as np

from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.batches import BatchOptimizer, Problems
from cogspec.analysis.fitting.optimization.initial_points import sample_box
from cogspec.analysis.fitting.optimization.multistart import MultistartResult
from cogspec.analysis.fitting.row_deduplication import find_parametric_nodes
from cogspec.compiler.distributions.discrete import Binomial
from cogspec.compiler.outputs import diagnose_nan
from cogspec.errors import ConvergenceError, DataError, SpecError
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import NON_CONSTANT
from cogspec.ir.types import Array

_SCALE_NAMES = ("sd", "sigma", "scale")  # the likelihood is unbounded as one of these arguments tends to 0


def make_convergence_error(objective: Objective, problems: Problems, maxima: MultistartResult) -> SpecError:
    """Diagnose the first of `problems` for which `maxima` holds no maximum."""
    index = int(maxima.is_found.argmin())
    span, group = objective.likelihood.statement.span, int(problems.groups[index])
    if maxima.loglik[index] == -np.inf:
        return make_zero_likelihood_error(objective, group)
    name, best = _format_fit_name(objective, group), maxima.best[index]
    for argument_index, parameter in enumerate(objective.distribution.parameters):
        if parameter.name not in _SCALE_NAMES:
            continue
        in_group = objective.group_of_row == group
        sd = objective.compute_predictions(np.tile(best, (len(objective.row_counts), 1)))[argument_index][in_group]
        if sd.min() < 1e-6 * max(abs(objective.likelihood.responses[objective.rows[in_group]]).max(), 1e-6):
            return ConvergenceError(
                span,
                f"{name} has no best fit: it matches responses exactly, so the `{parameter.name}` shrinks to 0",
                "Give the standard deviation a lower bound above 0, as in `param noise = 0.2 in 0.01..1`.",
            )
    return ConvergenceError(
        span,
        f"the search for {name} did not converge; its best start stopped at {_format_point(objective, best)}",
        "Narrow the bounds to where the model is defined and smooth, or fix a parameter.",
    )


def check_precision(objective: Objective, points: Array) -> None:
    """Raise an error if 1 - p rounds to 0 at `points` for an observed failure, which stops the optimizer."""
    likelihood, rows = objective.likelihood, objective.rows
    if not isinstance(likelihood.distribution, Binomial) or len(likelihood.arguments) != 1:
        return
    has_failures = (likelihood.responses < likelihood.trial_counts)[rows]
    if (is_rounded := (objective.compute_predictions(points)[0] > 1 - 1e-13) & has_failures).any():
        row = likelihood.statement.table.describe_level(int(rows[is_rounded.argmax()]))
        raise ConvergenceError(
            likelihood.statement.span,
            f"the search for `{likelihood.statement.name}` stopped where the probability of the response "
            f"in {row} is lost to rounding",
            "Write the distribution as `softmax(...)` or `bernoulli(logistic(...))`, or add a lapse rate.",
        )


def make_local_maximum_error(objective: Objective, group: int, better_point: Array) -> SpecError:
    """Report that `better_point` has a higher likelihood than the estimates for `group`."""
    return ConvergenceError(
        objective.likelihood.statement.span,
        f"{_format_fit_name(objective, group)} converged to a local maximum: "
        f"the log likelihood is higher at {_format_point(objective, better_point)}",
        "Use these as the initial `param` values, or change `--seed`.",
    )


def diagnose_undefined_row(objective: Objective, points: Array, row_mask: Array) -> SpecError | None:
    """Return the error of the first row in `row_mask` whose prediction is NaN at `points`, one per group."""
    likelihood = objective.likelihood
    for node, values in zip(likelihood.arguments, objective.compute_predictions(points), strict=True):
        if (is_undefined := row_mask & np.isnan(values).reshape(len(values), -1).any(axis=1)).any():
            index = int(is_undefined.argmax())
            point = objective.bind_parameters(points[objective.group_of_row[[index]]])
            error = diagnose_nan(likelihood.model, node, {likelihood.axes[0]: int(objective.rows[index])}, point)
            return error.with_default_span(likelihood.statement.node.distribution.span)
    return None


def reject_missing_data(optimizer: BatchOptimizer) -> None:
    """Raise the error of a missing cell that a prediction reads, before a search tries thousands of points in vain."""
    objective = optimizer.objective
    nodes = find_parametric_nodes([argument for bucket in objective.buckets for argument in bucket.arguments])
    data = {read for node in nodes for read in node.get_inputs() if not read.flags & NON_CONSTANT}
    if not any(np.isnan(evaluate_constant(node)).any() for node in data):
        return
    groups = np.flatnonzero(objective.row_counts)
    points = sample_box(objective.lower, objective.upper, 1, Random(0)).repeat(len(objective.row_counts), axis=0)
    loglik = objective.compute_loglik(optimizer.sample, np.zeros_like(groups), groups, points[groups])
    if np.isnan(loglik).any():
        in_group = objective.group_of_row == groups[np.isnan(loglik).argmax()]
        if isinstance(error := diagnose_undefined_row(objective, points, in_group), DataError):
            raise error


def make_zero_likelihood_error(objective: Objective, group: int | None = None) -> SpecError:
    """Diagnose `group`, or all, at a random point, since the declared values may be undefined for another reason."""
    likelihood = objective.likelihood
    in_group = np.full(len(objective.rows), True) if group is None else objective.group_of_row == group
    points = sample_box(objective.lower, objective.upper, 1, Random(0)).repeat(len(objective.row_counts), axis=0)
    if error := diagnose_undefined_row(objective, points, in_group):
        return error
    row_count = len(objective.rows)
    responses, trial_counts = likelihood.responses[objective.rows], likelihood.trial_counts[objective.rows]
    statistics = objective.distribution.compute_statistics(np.arange(row_count), row_count, responses, trial_counts)
    with np.errstate(all="ignore"):
        logliks = objective.distribution.compute_loglik(
            [array.ravel() for array in objective.compute_predictions(points)], statistics
        )
    row = objective.rows[(in_group & ~np.isfinite(logliks.reshape(row_count, -1).sum(axis=1))).argmax()]
    return ConvergenceError(
        likelihood.statement.span,
        f"{_format_fit_name(objective, group)} can't be fitted: the response in "
        f"{likelihood.statement.table.describe_level(int(row))} has probability 0 at every point tried",
        "Add a lapse rate, as in `lapse / 2 + (1 - lapse) * p`, or exclude such rows with `where`.",
    )


def _format_fit_name(objective: Objective, group: int | None) -> str:
    statement = objective.likelihood.statement
    suffix = f" for {statement.grouping.describe_level(group)}" if statement.grouping and group is not None else ""
    return f"`{statement.name}`{suffix}"


def _format_point(objective: Objective, point: Array) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in zip(objective.parameter_names, point, strict=True))
