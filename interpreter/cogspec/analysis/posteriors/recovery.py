"""`recover` of posteriors: true parameters come from a population, and each data set is sampled anew."""

from collections import defaultdict
from collections.abc import Sequence
from typing import override

import numpy as np
from numpy.random import Generator

from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.recovery.method import Estimator, RecoveryMethod, Refit, Summary, measure_recovery
from cogspec.analysis.fitting.true_parameters import ParameterSampler
from cogspec.analysis.posteriors.loo import check_same_kind, compute_loo
from cogspec.analysis.posteriors.pointwise import count_draws, stack_draws
from cogspec.analysis.posteriors.population import Population
from cogspec.analysis.posteriors.predictive import get_complete_posterior
from cogspec.analysis.sampling.posterior import Posterior
from cogspec.analysis.sampling.posterior_cache import PosteriorCache
from cogspec.analysis.sampling.sampler import sample_posterior
from cogspec.compiler.likelihood import Likelihood
from cogspec.errors import ConvergenceError
from cogspec.ir.types import Array
from cogspec.results import Row


class PosteriorEstimator(Estimator):
    """Estimates by posterior means. The criterion is the deviance by PSIS-LOO."""

    max_task_size = 1

    @override
    def fit_groups(self, objective: Objective, responses: Sequence[Array], first_data_set: int) -> Refit:
        shape, options = (len(responses), len(objective.row_counts)), self.fits.options
        refit = Refit(np.full((*shape, len(objective.parameter_names)), np.nan), np.zeros(shape), [])
        for index, simulated in enumerate(responses):
            column = np.full(len(objective.likelihood.responses), np.nan)
            column[objective.rows] = simulated
            likelihood = objective.likelihood._replace(responses=column)
            try:
                posterior = sample_posterior(likelihood, None, options.seed + first_data_set + index, options.draws)
            except ConvergenceError:
                refit.summaries.append({})
                refit.criteria[index] = np.nan
                continue
            refit.summaries.append(_summarize_posterior(posterior))
            refit.estimates[index, posterior.groups] = stack_draws(posterior, likelihood).mean(axis=0)[posterior.groups]
            if self.has_rivals:
                elpd = compute_loo(posterior, likelihood).elpd
                refit.criteria[index] = -2 * np.bincount(objective.group_of_row, elpd, shape[1])
        return refit


class PosteriorRecovery(RecoveryMethod):
    """Recovers the posteriors `names`."""

    criterion, failure = "highest elpd", "A posterior did not converge"
    estimator_type = PosteriorEstimator
    descriptions = {
        "bounds": "or population medians drawn uniformly within their bounds",
        "priors": "drawn from their priors",
        "estimates": "drawn from its posterior",
    }

    def __init__(self, posteriors: PosteriorCache, names: Sequence[str]) -> None:
        super().__init__(posteriors.fits)
        check_same_kind(self.fits, names)
        self._posteriors = posteriors
        self._populations: dict[tuple[str, bytes], Population] = {}  # by posterior and by the parameters drawn

    @override
    def create_sampler(self, likelihood: Likelihood, source: str) -> ParameterSampler:
        posterior = get_complete_posterior(self._posteriors, likelihood) if source == "estimates" else None
        sample_medians = super().create_sampler(likelihood, "bounds" if posterior else source)

        def sample_parameters(points: Array, _: Array, rng: Generator) -> None:
            """Replace every group's parameters, even if only some gave undefined predictions."""
            if posterior:
                draw_index = int(rng.integers(count_draws(posterior)))
                population = Population.from_draw(posterior, likelihood, draw_index)
                points[:] = stack_draws(posterior, likelihood, np.array([draw_index]))[0]
            else:
                population = Population.from_prior(likelihood, sample_medians, rng)
                points[:] = population.draw_vectors((len(points),), rng)
            self._populations[likelihood.statement.name, points.tobytes()] = population

        return sample_parameters

    @override
    def summarize_recovery(self, likelihood: Likelihood, groups: Array, true_points: Array, refit: Refit) -> list[Row]:
        """Add the population's medians and sigmas, and the fraction of 95% intervals that cover the true value."""
        name, records = likelihood.statement.name, defaultdict[str, list[Array]](list)
        if sum(map(bool, refit.summaries)) < 2:
            raise ConvergenceError(None, f"`{name}` does not converge on the data that it simulates")
        for points, summary in zip(true_points, refit.summaries, strict=True):
            _, medians, sigmas = self._populations[name, points.tobytes()]
            for index, parameter in enumerate(likelihood.parameters):
                truths = {"": points[groups, index], ".median": medians[index], ".sigma": sigmas[index]}
                for suffix, truth in truths.items():
                    if (array := summary.get(parameter + suffix)) is not None:
                        records[parameter + suffix].append(np.vstack([np.resize(truth, array.shape[1]), array]))
        rows = []
        for quantity, arrays in records.items():
            truth, means, lows, highs = np.hstack(arrays)
            coverage = float(((lows <= truth) & (truth <= highs)).mean())
            rows.append(measure_recovery(name, quantity, truth, means) | {"coverage": coverage})
        return rows


def _summarize_posterior(posterior: Posterior) -> Summary:
    by_name = {name: draws.reshape(count_draws(posterior), -1) for name, draws in posterior.draws.items()}
    return {name: np.vstack([x.mean(axis=0), *np.quantile(x, [0.025, 0.975], axis=0)]) for name, x in by_name.items()}
