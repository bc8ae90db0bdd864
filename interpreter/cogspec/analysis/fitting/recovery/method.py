"""How `recover` estimates parameters and scores models by maximum likelihood."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.fit_result import compute_bic_penalty, count_observations
from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.batches import BatchOptimizer
from cogspec.analysis.fitting.optimization.convergence_errors import reject_missing_data
from cogspec.analysis.fitting.optimization.shared_parameters import find_global_maxima
from cogspec.analysis.fitting.true_parameters import DESCRIPTIONS, ParameterSampler, create_parameter_sampler
from cogspec.compiler.likelihood import Likelihood
from cogspec.errors import ConvergenceError
from cogspec.ir.types import Array
from cogspec.results import Row

type Summary = dict[str, Array]  # the mean, low and high of each quantity of a posterior, along the first dimension


class Refit(NamedTuple):
    """One model's fits to some data sets. A failure gives NaN."""

    estimates: Array  # by data set, group and parameter
    criteria: Array  # by data set and group; lower is better
    summaries: list[Summary]  # by data set, if the model is a posterior; empty where that failed


class Estimator:
    """Fits simulated data. It has no state of its own, so that a worker process can make an equal one."""

    max_task_size: int | None = None  # data sets, if each takes long enough to be sent to a worker alone

    def __init__(self, fits: FitCache, has_rivals: bool) -> None:
        self.fits, self.has_rivals = fits, has_rivals

    def fit_groups(self, objective: Objective, responses: Sequence[Array], first_data_set: int) -> Refit:
        """Fit each of the data sets `responses`, which are numbered from `first_data_set`. The criterion is BIC."""
        optimizer = BatchOptimizer(objective, responses, self.fits.map_batches)
        problems = optimizer.create_problems()
        reject_missing_data(optimizer)
        maxima = find_global_maxima(optimizer, problems, self.fits.options.seed)
        has_priors = bool(objective.likelihood.priors)
        loglik = optimizer.compute_unpenalized_loglik(problems, maxima.best) if has_priors else maxima.loglik
        # A likelihood of 0 is evidence against the model, and is not an optimizer failure.
        loglik = np.where(maxima.is_found | np.isinf(maxima.loglik), loglik, np.nan)
        size, shape = len(objective.parameter_names), (len(responses), len(objective.row_counts))
        estimates, bic = np.full((*shape, size), np.nan), np.zeros(shape)
        estimates[problems.data_sets, problems.groups] = np.where(maxima.is_found[:, None], maxima.best, np.nan)
        counts, (own_count, shared_count) = count_observations(objective), objective.likelihood.count_free_parameters()
        penalties = own_count * compute_bic_penalty(counts[problems.groups])
        penalties += shared_count * compute_bic_penalty(counts.sum()) / np.count_nonzero(objective.row_counts)
        bic[problems.data_sets, problems.groups] = penalties - 2 * loglik
        return Refit(estimates, bic, [])


class RecoveryMethod:
    """The steps of `recover` that are particular to maximum likelihood. A subclass replaces them for posteriors."""

    descriptions, criterion, failure = DESCRIPTIONS, "lowest BIC", "A search failed"
    estimator_type = Estimator

    def __init__(self, fits: FitCache) -> None:
        self.fits = fits

    def create_sampler(self, likelihood: Likelihood, source: str) -> ParameterSampler:
        """Return the sampler of true parameters. It is called once, before `likelihood` is simulated."""
        return create_parameter_sampler(self.fits, likelihood, source)

    def summarize_recovery(self, likelihood: Likelihood, groups: Array, true_points: Array, refit: Refit) -> list[Row]:
        """Return the rows of `recovery` over `groups`. `true_points` is by data set, group and parameter."""
        name, true_points, estimates = likelihood.statement.name, true_points[:, groups], refit.estimates[:, groups]
        is_found = ~np.isnan(estimates).any(axis=2)
        if is_found.sum() < 2:
            raise ConvergenceError(None, f"the search for `{name}` fails on the data that it simulates")
        columns = zip(likelihood.parameters, true_points[is_found].T, estimates[is_found].T, strict=True)
        return [measure_recovery(name, *column) for column in columns]


def concatenate_refits(refits: Sequence[Refit]) -> Refit:
    estimates, criteria, summaries = zip(*refits, strict=True)
    return Refit(np.concatenate(estimates), np.concatenate(criteria), [x for part in summaries for x in part])


def measure_recovery(fit_name: str, name: str, true_values: Array, estimates: Array) -> Row:
    """Return the row of `recovery` for the parameter `name`."""
    with np.errstate(all="ignore"):  # estimates that never vary have no correlation
        return {
            "at": {"fit": fit_name, "parameter": name},
            "correlation": float(np.corrcoef(true_values, estimates)[0, 1] if np.ptp(true_values) else np.nan),
            "bias": float((estimates - true_values).mean()),
            "rmse": float(np.sqrt(((estimates - true_values) ** 2).mean())),
        }
