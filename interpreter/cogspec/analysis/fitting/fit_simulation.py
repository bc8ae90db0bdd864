"""`simulate`: draws the responses of a fit, in one step or in a closed loop."""

import numpy as np
from numpy.random import Generator, default_rng

from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.simulation import Simulation, VectorSource, replicate_design, simulate_open_loop
from cogspec.compiler.likelihood import Likelihood
from cogspec.compiler.semantics.values import to_python_scalar
from cogspec.ir.axis_mapping import rank_within_groups
from cogspec.ir.types import Array
lazy from cogspec.analysis.fitting.closed_loop.simulator import ClosedLoopSimulator


def _get_current_vectors(likelihood: Likelihood, data_set_count: int, rng: Generator) -> Array:
    point = [likelihood.model.get_parameter_value(parameter) for parameter in likelihood.parameters]
    return np.tile(point, (1, grouping.axis.size if (grouping := likelihood.statement.grouping) else 1, 1))


def simulate_responses(
    fits: FitCache, name: str, participants: int | None, get_vectors: VectorSource = _get_current_vectors
) -> Simulation:
    """Draw the responses of the fit `name` at `get_vectors`, for `participants` or the table's own."""
    rng = default_rng(fits.options.seed)
    if not fits.is_closed_loop(name):
        return simulate_open_loop(fits.get_likelihood(name), participants, get_vectors, rng)
    simulator = ClosedLoopSimulator(fits, name, keeps_missing=False)
    likelihood = simulator.likelihood
    sources, labels = replicate_design(likelihood, participants)
    data_sets = rank_within_groups(sources)  # each repetition of a row is in a new data set
    vectors = get_vectors(likelihood, count := int(data_sets.max()) + 1, rng)
    values = simulator.draw_defined_data_sets(vectors[np.arange(count) % len(vectors)], rng)
    responses: dict[str, list[object]] = {simulator.columns[simulator.scored_indices[0]].name: []}
    for column, array in zip(simulator.columns, values, strict=True):
        responses[column.name] = [to_python_scalar(column.decode_value(x)) for x in array[data_sets, sources].tolist()]
    return Simulation(likelihood, sources, labels, responses, tuple(simulator.describe_fixed_columns()))
