"""Derivatives of IR with respect to parameters."""

from collections.abc import Sequence

import numpy as np

from cogspec.ir import builder
from cogspec.ir.axes import Axis, count_elements, get_shape
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.forward_mode import propagate_tangents
from cogspec.ir.node import Node, Operand, get_axes
from cogspec.ir.nodes.loops import FixedPoint
from cogspec.ir.reverse_mode import is_differentiable, propagate_cotangents
from cogspec.ir.traversal import sort_topologically


def build_jacobians(outputs: Sequence[Operand], parameters: Sequence[Node]) -> tuple[list[Operand], Axis]:
    """Return the Jacobian of each of `outputs`, and the axis along which it indexes `parameters`."""
    axis = Axis("parameter", len(parameters))
    seeds = {
        parameter: builder.make_constant(row, (axis,))
        for parameter, row in zip(parameters, np.eye(axis.size), strict=True)
    }
    return propagate_tangents(builder, resolve_queries(outputs), seeds, axis), axis


def build_gradients(output: Operand, parameters: Sequence[Node]) -> list[Operand]:
    """Return the derivative of each element of `output` with respect to each of `parameters`, in reverse mode.

    A result has the axes of `output` and of its parameter. The cost is proportional to the size of `output`, and
    does not grow with the number of parameters.
    """
    [output] = resolve_queries([output])
    axes = get_axes(output)
    seed_axes = tuple([Axis(axis.name, axis.size) for axis in axes])
    identity = builder.make_constant(np.eye(count_elements(axes)).reshape(get_shape(axes) * 2), axes + seed_axes)
    # A fixed point that stops early has the derivative of its iterations, which it does not record. So it is an
    # input of the reverse pass, and is differentiated in forward mode.
    nodes = sort_topologically([output], lambda node: node.get_inputs() if is_differentiable(node) else [])
    loops = [node for node in nodes if isinstance(node, FixedPoint) and is_differentiable(node)]
    cotangents = propagate_cotangents(builder, [output], [identity], [*parameters, *loops])
    gradients = cotangents[: len(parameters)]
    if loops:
        jacobians, axis = build_jacobians(loops, parameters)
        products = [
            builder.apply_op("mul_no_nan", *pair) for pair in zip(cotangents[len(parameters) :], jacobians, strict=True)
        ]
        total = builder.fold_op(
            "add", [builder.reduce_axes("add", x, loop.axes) for x, loop in zip(products, loops, strict=True)]
        )
        gradients = [
            builder.apply_op("add", x, builder.substitute_axes(total, {axis: i})) for i, x in enumerate(gradients)
        ]
    renaming = {seed_axis: builder.make_iota(axis) for seed_axis, axis in zip(seed_axes, axes, strict=True)}
    return [builder.broadcast_to(builder.substitute_axes(gradient, renaming), axes) for gradient in gradients]
