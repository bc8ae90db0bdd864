"""One-sided derivatives at a parameter's bound, where the chain rule can give 0 * inf, as in exp(log(0))."""

from collections.abc import Mapping

import numpy as np

from cogspec.backend.executable import Executable
from cogspec.ir.node import Node
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.types import Array

_RELATIVE_STEPS = 1e-9, 1e-12  # into the range, relative to the bound's magnitude or to a narrower range
_LIMIT_TOLERANCE = 1e-5


def evaluate_with_gradients(executable: Executable, inputs: Mapping[Node, Array], batch_size: int) -> list[Array]:
    """Return the outputs of `executable`: a value, and then its partial derivative for each of `inputs`.

    At a bound where the value is continuous, the derivative is its limit from inside the parameter's range.
    """
    value, *partials = executable(inputs, batch_size)
    for index, (parameter, partial) in enumerate(zip(inputs, partials, strict=True), 1):
        lower, upper, _ = infer_range(parameter)
        if not np.count_nonzero(is_at_bound := (inputs[parameter] == lower) | (inputs[parameter] == upper)):
            continue
        mask = np.broadcast_to(is_at_bound, batch_size)
        selected = {node: np.broadcast_to(values, batch_size)[mask] for node, values in inputs.items()}
        bound = selected[parameter]
        inward = np.where(bound == lower, 1, -1) * np.minimum(upper - lower, np.maximum(np.abs(bound), 1))
        coarse, fine = (executable(selected | {parameter: bound + h * inward}, len(bound)) for h in _RELATIVE_STEPS)
        with np.errstate(all="ignore"):
            coarse_change, fine_change = (np.abs(outputs[0] - value[..., mask]) for outputs in (coarse, fine))
            is_continuous = fine_change <= coarse_change * 0.9 + 1e-12
            limit = _estimate_limit(partial[..., mask], coarse[index], fine[index])
            partial[..., mask] = np.where(is_continuous, limit, partial[..., mask])
    return [value, *partials]


def _estimate_limit(at_bound: Array, coarse: Array, fine: Array) -> Array:
    """Return the derivative `at_bound`, unless those at the `coarse` and `fine` steps tend to another limit."""
    has_converged = np.isclose(coarse, fine, _LIMIT_TOLERANCE, 0)
    has_other_limit = has_converged & ~np.isclose(at_bound, fine, _LIMIT_TOLERANCE, _LIMIT_TOLERANCE)
    is_receding = np.isnan(at_bound) | (np.abs(fine - at_bound) > np.abs(coarse - at_bound) + 1)
    is_divergent = is_receding & (np.abs(fine) > 1.1 * np.abs(coarse))
    return np.select([has_other_limit, is_divergent], [fine, np.copysign(np.inf, fine)], at_bound)
