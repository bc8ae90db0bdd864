"""Random-effects Bayesian model selection, in which each group has its own model.

The variational posterior over model frequencies is that of Stephan, Penny, Daunizeau, Moran and Friston (2009).
The protected exceedance probability is that of Rigoux, Stephan, Friston and Daunizeau (2014).
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.fit_result import FittedModel
from cogspec.errors import format_list
from cogspec.ir.primitives import PRIMITIVES, Op
from cogspec.ir.special_functions import build_digamma, compute_log_gamma
from cogspec.ir.types import Array
from cogspec.results import Row

_TIE_TOLERANCE = 1e-3  # in log evidence, which is above the optimizer's error
_CONVERGENCE_RTOL = 1e-10
_MAX_ITERATIONS = 100_000
_GRID_SIZE = 2**16


class ModelSelection(NamedTuple):
    frequencies: Array  # the posterior mean for each model
    protected_exceedance: Array
    omnibus_risk: float  # the posterior probability that all models are equally frequent


def compare_by_group(fits: Sequence[FittedModel]) -> tuple[dict[str, Row], list[str]]:
    """Return result keys by name, and notes, for the first two or more of `fits` that have the same groups."""
    fits_by_partition: dict[bytes, list[FittedModel]] = {}
    for fit in fits:
        if len(fit.problems.groups) > 1:
            # Groups are numbered by first appearance, so equal partitions have equal codes.
            fits_by_partition.setdefault(fit.objective.group_of_row.tobytes(), []).append(fit)
    if not (members := next((group for group in fits_by_partition.values() if len(group) > 1), None)):
        return {}, []
    log_evidence = np.column_stack([_approximate_log_evidence(fit) for fit in members])
    is_best = log_evidence >= log_evidence.max(axis=1, keepdims=True) - _TIE_TOLERANCE
    has_winner = is_best.sum(axis=1) == 1
    selection = select_models(log_evidence)
    columns = is_best[has_winner].sum(axis=0), selection.frequencies, selection.protected_exceedance
    rows = {
        fit.name: dict(zip(("wins", "frequency", "pxp"), [column[index].item() for column in columns], strict=True))
        for index, fit in enumerate(members)
    }
    subject = "" if len(members) == len(fits) else f" among {format_list(f'`{name}`' for name in rows)}"
    ties = f", with {tie_count:,} tied" if (tie_count := int((~has_winner).sum())) else ""
    return rows, [
        f"`wins` counts the lowest BIC{subject} in each of {len(log_evidence):,} groups{ties}. `pxp` is the protected "
        f"exceedance probability; the Bayesian omnibus risk is {selection.omnibus_risk:.3g}."
    ]


def select_models(log_evidence: Array) -> ModelSelection:
    """Infer model frequencies from `log_evidence`, with shape (groups, models), under a uniform Dirichlet prior."""
    group_count, model_count = log_evidence.shape
    log_evidence = log_evidence - log_evidence.max(axis=1, keepdims=True)
    evidence = np.exp(log_evidence)
    concentrations = np.full(model_count, 1 + group_count / model_count)
    for _ in range(_MAX_ITERATIONS):
        weights = np.exp(_compute_digamma(concentrations))
        previous, concentrations = concentrations, 1 + weights * (1 / (evidence @ weights) @ evidence)
        if np.allclose(concentrations, previous, _CONVERGENCE_RTOL, 0):
            break
    # The evidence lower bound, with each group's posterior over models at its optimum.
    expected_logs = _compute_digamma(concentrations) - _compute_digamma(concentrations.sum(keepdims=True))
    log_normalizer = compute_log_gamma(concentrations).sum() - math.lgamma(concentrations.sum())
    divergence = (concentrations - 1) @ expected_logs - log_normalizer - math.lgamma(model_count)
    free_energy = np.log(evidence @ np.exp(expected_logs)).sum() - divergence
    null_log_evidence = np.log(evidence.mean(axis=1)).sum()
    risk = math.exp(-np.logaddexp(0, free_energy - null_log_evidence))
    protected_exceedance = (1 - risk) * _compute_exceedance(concentrations) + risk / model_count
    return ModelSelection(concentrations / concentrations.sum(), protected_exceedance, risk)


def _approximate_log_evidence(fit: FittedModel) -> Array:
    """Return -BIC / 2 for each group of `fit`. The groups that reuse one estimate divide its penalty equally."""
    reused = [fit.dependencies.reused_estimates.get(group, set()) for group in fit.problems.groups.tolist()]
    use_counts = Counter(estimate for estimates in reused for estimate in estimates)
    bics = [
        fit.compute_criteria(slice(index, index + 1), ())["bic"]
        + math.fsum(math.log(max(estimate.observation_count, 1)) / use_counts[estimate] for estimate in estimates)
        for index, estimates in enumerate(reused)
    ]
    return np.array(bics) / -2


def _compute_exceedance(concentrations: Array) -> Array:
    """Return the probability that each component of a Dirichlet vector with `concentrations` is the largest.

    The vector is proportional to independent gamma variables, so each is a one-dimensional integral. The midpoint
    rule is applied to their square roots, whose standard deviations are all near 1/2.
    """
    roots = (np.arange(_GRID_SIZE) + 0.5) * ((math.sqrt(concentrations.max()) + 7) / _GRID_SIZE)
    log_densities = (2 * concentrations[:, None] - 1) * np.log(roots) - roots**2
    masses = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
    masses /= masses.sum(axis=1, keepdims=True)
    cdfs = masses.cumsum(axis=1) - masses / 2
    integrals = np.array([mass @ np.delete(cdfs, index, 0).prod(axis=0) for index, mass in enumerate(masses)])
    return np.asarray(integrals / integrals.sum())


def _compute_digamma(x: Array) -> Array:
    def apply_op(op: Op, *operands: Array | float) -> Array:
        return PRIMITIVES[op].evaluate(*map(np.asarray, operands))

    return np.asarray(build_digamma(apply_op, x))
