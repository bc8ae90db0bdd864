"""Data sets simulated at a fit's estimates or a posterior's draws, for a predictive check."""

from collections.abc import Callable

import numpy as np
from numpy.random import default_rng

from cogspec.analysis.fitting.diagnostics.dependencies import get_fit_binding
from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.simulation import draw_responses
from cogspec.analysis.fitting.true_parameters import get_estimates
from cogspec.compiler.fit_statements import find_response_columns
from cogspec.compiler.likelihood import Likelihood
from cogspec.compiler.responses import find_base_fit
from cogspec.errors import UnsupportedError
from cogspec.ir.types import Array
lazy from cogspec.analysis.fitting.closed_loop.simulator import ClosedLoopSimulator

REPLICATE_COUNT = 200


def simulate_replicates(fits: FitCache, name: str, get_vectors: Callable[[Likelihood], Array] | None = None) -> Array:
    """Return the responses of the fit `name` in each replicate (rows) and each of its scored rows (columns).

    `get_vectors` gives the parameters of a likelihood by replicate and group. They default to the fit's estimates.
    """
    likelihood, rng = fits.get_likelihood(name), default_rng(fits.options.seed)
    rows = likelihood.first_response.scored_rows
    if not fits.is_closed_loop(name):
        objective = Objective(likelihood, rows)
        vectors = get_vectors(likelihood) if get_vectors else [get_estimates(fits, likelihood)]
        counts, repeats = likelihood.trial_counts[rows], range(REPLICATE_COUNT // len(vectors))
        predictions = map(objective.compute_predictions, vectors)
        return np.array([draw_responses(objective, x, counts, rng) for x in predictions for _ in repeats])
    simulator = ClosedLoopSimulator(fits, name, keeps_missing=True)
    if missing := [name for name in simulator.likelihood.parameters if name not in likelihood.parameters]:
        message = f"`{name}` can't be simulated at its estimates: the data give none for `{missing[0]}`"
        raise UnsupportedError(None, message, "Fix it, using `with`.")
    if get_vectors:
        points = get_vectors(simulator.likelihood)
    else:
        points = np.tile(get_estimates(fits, simulator.likelihood), (REPLICATE_COUNT, 1, 1))
    return simulator.draw_defined_data_sets(points, rng)[simulator.scored_indices[0]][:, rows]


def describe_replicates(fits: FitCache, name: str) -> list[str]:
    """Return a note if the replicates of the fit `name` keep recorded columns that may depend on its responses."""
    is_closed_loop = fits.is_closed_loop(name)
    return ClosedLoopSimulator(fits, name, keeps_missing=True).describe_fixed_columns() if is_closed_loop else []


def find_simulated_columns(fits: FitCache, name: str) -> set[int]:
    """Return the indices of the columns that the responses of the fit `name` read."""
    model = fits.create_model()
    node = find_base_fit(model, get_fit_binding(model, name)).node
    responses = [node.response, *(later.response for later in node.later_responses)]
    return {index for x in responses for index in find_response_columns(fits.create_model(), node._replace(response=x))}
