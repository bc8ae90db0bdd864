"""The states of a `beta` variable: the nodes of a quadrature rule, as IR constants."""

from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.quadrature.rules import (
    compute_node_values,
    make_gauss_jacobi_rule,
    make_pilot_rule,
    make_trapezoidal_rule,
)
from cogspec.compiler.semantics.quadrature_types import QuadratureNodes, RuleOptions
from cogspec.compiler.semantics.scopes import Binding
from cogspec.ir.builder import make_constant_node
from cogspec.ir.complement import COMPLEMENT
from cogspec.ir.node import INEXACT, UNVERIFIED_QUADRATURE
from cogspec.ir.range_analysis import assume_range
from cogspec.ir.types import PROBABILITY_RANGE

_GAUSSIAN_SHAPE_RANGE = (0.05, 1e6)  # outside it, eigenvalues near 0 or 1 lose their relative accuracy


def make_quadrature_nodes(
    frame: Frame, variable: Binding, constant_shapes: tuple[float, float] | None, min_shape: float
) -> QuadratureNodes:
    """Return the nodes that the settings of `frame` select for `variable`, and record them in the model."""
    settings = frame.context.settings
    breakpoints = sorted(value for binding, value in settings.breakpoints if binding is variable)
    options_by_variable = dict(settings.quadrature_rules)
    options: RuleOptions | None = options_by_variable.get(variable, options_by_variable.get(None))
    if options is None:
        rule = make_pilot_rule(breakpoints)
    elif options.is_gaussian and constant_shapes and supports_gaussian_rule(constant_shapes):
        rule = make_gauss_jacobi_rule(options, *constant_shapes)
    else:
        rule = make_trapezoidal_rule(options, breakpoints, min_shape)
    axis = frame.state.slots.get_state_axis(len(rule.offsets))
    arrays = *compute_node_values(rule, options.level if options else 0), *rule[:3]
    tables = [make_constant_node(array, (axis,), UNVERIFIED_QUADRATURE | INEXACT) for array in arrays]
    nodes = QuadratureNodes(variable, constant_shapes, rule, axis, *tables)
    assume_range(nodes.values, PROBABILITY_RANGE)
    assume_range(nodes.complements, PROBABILITY_RANGE)
    nodes.values.metadata.intern_table[COMPLEMENT] = nodes.complements
    frame.state.quadrature_nodes.update(dict.fromkeys(tables, nodes))
    return nodes


def supports_gaussian_rule(shapes: tuple[float, float]) -> bool:
    """Return whether Gauss-Jacobi nodes can be computed accurately for a prior with these `shapes`."""
    return _GAUSSIAN_SHAPE_RANGE[0] <= min(shapes) and max(shapes) <= _GAUSSIAN_SHAPE_RANGE[1]
