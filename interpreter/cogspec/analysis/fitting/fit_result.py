"""The maximum likelihood or maximum a posteriori estimates of one fit, with their diagnostics and notes."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from cogspec.analysis.fitting.diagnostics.dependencies import Dependencies, ReusedEstimate
from cogspec.analysis.fitting.diagnostics.identifiability import find_ambiguous, find_unidentified
from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.batches import BatchMapper, BatchOptimizer
from cogspec.analysis.fitting.optimization.convergence_errors import (
    check_precision,
    make_convergence_error,
    reject_missing_data,
)
from cogspec.analysis.fitting.optimization.multistart import AGREEMENT_TOLERANCE
from cogspec.analysis.fitting.optimization.shared_parameters import find_global_maxima
from cogspec.analysis.fitting.options import Options
from cogspec.analysis.fitting.row_notes import describe_carry_over, describe_unscored_rows, format_groups
from cogspec.compiler.likelihood import Likelihood
from cogspec.errors import DataError, format_list
from cogspec.ir.types import Array
from cogspec.results import Result, Row
lazy from cogspec.analysis.fitting.diagnostics.cross_validation import check_no_leakage, compute_held_out_loglik
lazy from cogspec.analysis.fitting.diagnostics.profile_likelihood import compute_intervals
lazy from cogspec.analysis.fitting.diagnostics.shared_profiles import compute_joint_intervals, find_jointly_unidentified

_MIN_AGREEING_FRACTION = 0.1  # if fewer starts reach the best maximum, all of them may have missed a higher one


def require_scored_rows(likelihood: Likelihood) -> Array:
    """Return the indices of the rows that `likelihood` scores, or raise an error if there is none."""
    if not len(rows := likelihood.scored_rows):
        cause = "every response is missing" if likelihood.is_selected.any() else "`where` holds in none"
        raise DataError(likelihood.statement.span, f"`{likelihood.statement.name}` has no rows to score: {cause}")
    return rows


class FittedModel:
    """Maximizes `likelihood` on construction. Array attributes have a row for each non-empty group."""

    def __init__(
        self, likelihood: Likelihood, dependencies: Dependencies, options: Options, map_batches: BatchMapper
    ) -> None:
        self.dependencies, self._free_counts = dependencies, likelihood.count_free_parameters()
        self.likelihood, self.options, self.map_batches = likelihood, options, map_batches
        self.name, rows = likelihood.statement.name, require_scored_rows(likelihood)
        self.objective = Objective(likelihood, rows)
        self.optimizer = BatchOptimizer(self.objective, [likelihood.responses[rows]], map_batches)
        self.problems = self.optimizer.create_problems()
        reject_missing_data(self.optimizer)
        self.maxima = find_global_maxima(self.optimizer, self.problems, options.seed)
        if not self.maxima.has_converged.all() and np.isfinite(self.maxima.loglik).all():
            check_precision(self.objective, self.estimates)
        if not self.maxima.is_found.all():
            raise make_convergence_error(self.objective, self.problems, self.maxima)
        self.loglik = self.maxima.loglik
        if likelihood.priors:
            self.loglik = self.optimizer.compute_unpenalized_loglik(self.problems, self.maxima.best)
        self.observation_counts = count_observations(self.objective)[self.problems.groups]

    @property
    def estimates(self) -> Array:
        """The parameter values of every group, with NaN for a group that has no scored rows."""
        points = np.full((len(self.objective.row_counts), len(self.objective.parameter_names)), np.nan)
        points[self.problems.groups] = self.maxima.best
        return points

    @cached_property
    def at_bound(self) -> Array:
        lower, upper, best = self.objective.lower, self.objective.upper, self.maxima.best
        distances: Array = np.minimum(best - lower, upper - best)
        return np.asarray(distances <= 1e-7 * np.minimum(upper - lower, 1))

    @cached_property
    def unidentified(self) -> Array:
        find = find_jointly_unidentified if self.likelihood.shared_names else find_unidentified
        return find(self.optimizer, self.problems, self.maxima)

    @cached_property
    def held_out(self) -> Array:
        assert self.options.folds
        check_no_leakage(self.likelihood, self.dependencies, self.options.folds)
        return compute_held_out_loglik(self.objective, self.options.folds, self.options.seed, self.map_batches)

    @cached_property
    def reused_estimates(self) -> set[ReusedEstimate]:
        return set[ReusedEstimate]().union(*self.dependencies.reused_estimates.values())

    def compute_criteria(self, indices: slice, reused: Collection[ReusedEstimate]) -> Row:
        """Return the total log likelihood, AIC and BIC of the groups at `indices`, which read `reused`.

        BIC charges each estimate the log of the number of observations that it was estimated from. Each group takes
        an equal part of the shared parameters, so that the groups' criteria sum to those of the fit.
        """
        loglik, counts = float(self.loglik[indices].sum()), self.observation_counts[indices]
        (own_count, shared_count), group_count = self._free_counts, len(self.loglik)
        sample_sizes = counts.tolist() * own_count
        sample_sizes += sorted(estimate.observation_count for estimate in reused)
        shared_part = shared_count * len(counts) / group_count
        free = len(sample_sizes) + (int(shared_part) if shared_part.is_integer() else shared_part)
        penalty = compute_bic_penalty(np.array(sample_sizes)).sum()
        penalty += shared_part * compute_bic_penalty(self.observation_counts.sum()) if shared_count else 0
        return {
            "loglik": loglik,
            "n": int(counts.sum()),
            "free": free,
            "aic": 2 * free - 2 * loglik,
            "bic": float(penalty) - 2 * loglik,
        }

    @cached_property
    def result(self) -> Result:
        names, grouping = self.objective.parameter_names, self.likelihood.statement.grouping

        def list_flagged_names(flags: Array) -> list[str]:
            return sorted(name for name, flag in zip(names, flags.tolist(), strict=True) if flag)

        best = self.maxima.best.tolist()
        rows: list[Row] = [
            {
                "at": grouping.get_level_labels(group) if grouping else {},
                **self.compute_criteria(slice(index, index + 1), self.dependencies.reused_estimates.get(group, ())),
                "estimates": dict(zip(names, best[index], strict=True)),
                "at_bound": list_flagged_names(self.at_bound[index]),
                "unidentified": list_flagged_names(self.unidentified[index]),
            }
            for index, group in enumerate(self.problems.groups.tolist())
        ]
        if self.options.intervals:
            compute = compute_joint_intervals if self.likelihood.shared_names else compute_intervals
            intervals = compute(self.optimizer, self.problems, self.maxima, self.options.seed)
            for row, endpoints in zip(rows, intervals.tolist(), strict=True):
                row["intervals"] = dict(zip(names, endpoints, strict=True))
        if self.options.folds:
            for row, loglik in zip(rows, self.held_out.tolist(), strict=True):
                row["held_out"] = loglik
        return Result(self.name, "fit", rows, notes=tuple(self._collect_notes()))

    def _collect_notes(self) -> list[str]:
        notes, objective = describe_carry_over(self.name, self.dependencies), self.objective
        if shared := [name for name in objective.parameter_names if name in self.likelihood.shared_names]:
            notes.append(f"Shared by all groups: {format_list(shared, 20)}. Each group's `free` has an equal part.")
        if self.likelihood.priors:
            notes.append(
                f"These are MAP estimates, with a prior on {format_list(self.likelihood.priors, 20)}. "
                "The log likelihood, AIC and BIC exclude the prior."
                + " Intervals are from the profile of the posterior density."
                * self.options.intervals
            )
        if reused := self.reused_estimates:
            sources = format_list(sorted({f"`{estimate.fit_name}`" for estimate in reused}))
            notes.append(f"`free` includes {len(reused):,} estimate{'s' * (len(reused) != 1)} from {sources}.")
        notes += describe_unscored_rows(self.likelihood)
        for flags, label in ((self.at_bound, "At a bound"), (self.unidentified, "The data can't identify")):
            if flags.any():
                notes.append(f"{label}: {self._format_flagged_parameters(flags)}.")
        if (is_ambiguous := find_ambiguous(self.problems, self.maxima) & ~self.unidentified).any():
            names = self._format_flagged_parameters(is_ambiguous)
            notes.append(
                f"Another maximum is equally high, with other values for {names}. "
                "The one nearest the declared values is shown; narrower bounds would rule out the rest."
            )
        notes += self._describe_start_agreement()
        if (is_unconverged := ~self.maxima.has_converged).any():
            location = format_groups(self.likelihood, self.problems.groups[is_unconverged])
            notes.append(f"No start converged{location}, though several agree: the maximum may be non-differentiable.")
        return notes

    def _describe_start_agreement(self) -> list[str]:
        """Return a note with the number of starts that reached the best maximum, unless all did."""
        start_counts = (~np.isnan(self.maxima.logliks)).sum(axis=1)
        agreeing_counts = self.maxima.is_near_best(AGREEMENT_TOLERANCE).sum(axis=1)
        if not (has_disagreement := agreeing_counts < np.isfinite(self.maxima.logliks).sum(axis=1)).any():
            return []
        fractions = np.where(has_disagreement, agreeing_counts / start_counts, 1)
        worst = int(fractions.argmin())
        count = f"{agreeing_counts[worst]} of {start_counts[worst]} starts reached the fit shown"
        if (is_doubtful := fractions < _MIN_AGREEING_FRACTION).any():
            location = format_groups(self.likelihood, self.problems.groups[is_doubtful])
            qualifier = "as few as" if is_doubtful.sum() > 1 else "only"
            return [f"A better fit may exist{location}: {qualifier} {count}. Try another `--seed`."]
        is_per_group = self.likelihood.statement.grouping and not self.likelihood.shared_names
        location = ", in the group where fewest did" if is_per_group else ""
        return [f"{count}{location}; the others ended lower."]

    def _format_flagged_parameters(self, flags: Array) -> str:
        counts = zip(self.objective.parameter_names, flags.sum(axis=0).tolist(), strict=True)
        if not self.likelihood.statement.grouping:
            return format_list((name for name, count in counts if count), 20)
        return format_list((f"{name} in {count:,} of {len(flags):,} groups" for name, count in counts if count), 20)


def count_observations(objective: Objective) -> Array:
    """Return the number of observations in each group. A binomial row counts as its trials."""
    trial_counts = objective.likelihood.trial_counts[objective.rows]
    return np.bincount(objective.group_of_row, trial_counts, len(objective.row_counts))


def compute_bic_penalty(observation_counts: Array) -> Array:
    """Return the BIC penalty of one parameter for each of `observation_counts`, which may be 0."""
    return np.asarray(np.log(np.maximum(observation_counts, 1)))
