"""Runs a recovery study, and tabulates how well it recovers parameters and models."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import default_rng

from cogspec.analysis.fitting.options import check_integer_range
from cogspec.analysis.fitting.recovery.experiments import (
    ClosedLoopExperiment,
    Experiment,
    OpenLoopExperiment,
    RefitTask,
)
from cogspec.analysis.fitting.recovery.method import RecoveryMethod, Refit, concatenate_refits
from cogspec.analysis.fitting.recovery.scheduler import run_refits
from cogspec.analysis.fitting.true_parameters import DESCRIPTIONS
from cogspec.compiler.likelihood import Likelihood
from cogspec.errors import UsageError, format_list
from cogspec.ir.types import Array
from cogspec.results import Result, Row


def run_recovery(
    method: RecoveryMethod, names: Sequence[str], times: int | None, source: str, has_estimates: bool
) -> dict[str, Result]:
    """Simulate `times` data sets from each of the fits `names`, and fit them all to each data set by `method`.

    `source` names where the true parameters come from. `has_estimates` adds a row for each recovered value.
    """
    fits = method.fits
    if source not in DESCRIPTIONS:
        raise UsageError(None, f"true parameters can't come from `{source}`", f"Use {format_list(DESCRIPTIONS)}.")
    if times is None:
        times = 20 if any(fits.resolve_statement(name).grouping for name in names) else 100
    check_integer_range("times", times, 2, 100_000)
    experiment_type = ClosedLoopExperiment if any(map(fits.is_closed_loop, names)) else OpenLoopExperiment
    experiment = experiment_type(method.estimator_type(fits, len(names) > 1), names)
    notes = experiment.validate_simulations()
    with fits.track_progress("Recovering"):
        outcomes = _simulate_and_refit(method, experiment, times, source)

    recovery: list[Row] = []
    confusion: list[Row] = []
    estimate_rows: list[Row] = []
    for index, (name, likelihood) in enumerate(zip(names, experiment.likelihoods, strict=True)):
        (true_points, own_refit, criteria), grouping = outcomes[index], likelihood.statement.grouping
        groups = np.unique(grouping.groups.codes[experiment.is_scored]) if grouping else np.zeros(1, np.intp)
        recovery += method.summarize_recovery(likelihood, groups, true_points, own_refit)
        if has_estimates:
            estimates = own_refit.estimates[:, groups]
            estimate_rows += _tabulate_estimates(likelihood, groups, true_points[:, groups], estimates)
        valid = criteria[~np.isnan(criteria).any(axis=1)]
        is_best = valid <= valid.min(axis=1, keepdims=True) + 1e-6
        proportions = (is_best / is_best.sum(axis=1, keepdims=True)).sum(axis=0) / (len(valid) or np.nan)
        confusion += [
            {"at": {"truth": name, "chosen": rival}, "share": proportion}
            for rival, proportion in zip(names, proportions.tolist(), strict=True)
        ]
        if failure_count := times - len(valid):
            notes.append(
                f"{method.failure}, and is left out, in {failure_count:,} of {times:,} simulations of `{name}`."
            )
    origin = f"From {times:,} simulations of each fit, with parameters {method.descriptions[source]}."
    results = [Result("recovery", "recovery", recovery, notes=(origin, *notes))]
    if len(names) > 1:
        rule = f"Each row gives the shares of one model's simulations in which each fit has the {method.criterion}."
        results.append(Result("confusion", "confusion", confusion, notes=(rule, *notes)))
    if has_estimates:
        results.append(Result("estimates", "estimates", estimate_rows))
    return {result.name: result for result in results}


def _simulate_and_refit(
    method: RecoveryMethod, experiment: Experiment, times: int, source: str
) -> list[tuple[Array, Refit, Array]]:
    """Return for each fit its true parameters, its own refit, and the criterion of each data set and rival."""
    indices = range(len(experiment.names))
    true_points: list[list[Array]] = [[] for _ in indices]

    samplers = [method.create_sampler(likelihood, source) for likelihood in experiment.likelihoods]
    task_size = min(experiment.estimator.max_task_size or experiment.chunk_size, experiment.chunk_size)
    chunks = [range(times)[start : start + experiment.chunk_size] for start in range(0, times, experiment.chunk_size)]

    def generate_tasks() -> Iterator[RefitTask]:
        for index, sampler in enumerate(samplers):
            rng = default_rng(method.fits.options.seed)
            for chunk in chunks:
                points, columns = experiment.simulate_data_sets(index, len(chunk), sampler, rng)
                true_points[index].append(points)
                for start in range(0, len(chunk), task_size):
                    part = [column[start : start + task_size] for column in columns]
                    yield from (RefitTask(index, rival, chunk[start], part) for rival in indices)

    task_count = len(indices) ** 2 * sum(len(chunk[::task_size]) for chunk in chunks)
    response_count = len(indices) ** 2 * times * len(experiment.is_scored)
    own_refits: list[list[Refit]] = [[] for _ in indices]
    criteria: dict[tuple[int, int], list[float]] = defaultdict(list)
    for task, refit in run_refits(experiment, generate_tasks(), task_count, response_count):
        criteria[task.source, task.rival] += refit.criteria.sum(axis=1).tolist()
        if task.source == task.rival:
            own_refits[task.source].append(refit)
    return [
        (
            np.concatenate(true_points[index]),
            concatenate_refits(own_refits[index]),
            np.column_stack([criteria[index, rival] for rival in indices]),
        )
        for index in indices
    ]


def _tabulate_estimates(likelihood: Likelihood, groups: Array, true_points: Array, estimates: Array) -> list[Row]:
    """Return a row for each parameter of each of `groups` in each data set, unless its search failed."""
    statement, names = likelihood.statement, list(likelihood.parameters)
    labels = [statement.grouping.describe_level(group) if statement.grouping else None for group in groups.tolist()]
    return [
        {
            "at": {
                "fit": statement.name,
                "simulation": data_set + 1,
                "group": labels[group],
                "parameter": names[index],
            },
            "true": float(true_points[data_set, group, index]),
            "recovered": float(estimates[data_set, group, index]),
        }
        for data_set, group, index in np.argwhere(~np.isnan(estimates)).tolist()
    ]
