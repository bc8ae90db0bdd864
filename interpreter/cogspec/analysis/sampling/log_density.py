"""Builds the log posterior density of a likelihood, with its gradient, as a `DensityProgram`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.group_slicing import GroupBucket
from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.sampling.parameterization import Draws, Parameterization
from cogspec.analysis.sampling.transforms import (
    BoxTransform,
    build_standard_normal_log_density,
    make_input,
    materialize_vector,
    select_elements,
)
from cogspec.backend.density.program import DensityProgram, GroupLoop, Step
from cogspec.ir import builder
from cogspec.ir.axes import Axis, get_shape, sort_axes
from cogspec.ir.builder import apply_op as op
from cogspec.ir.builder import broadcast_to, fold_op, reduce_axes, reduce_axis, stack_operands, substitute_axes
from cogspec.ir.derivatives import build_gradients
from cogspec.ir.node import Node, Operand
from cogspec.ir.nodes.elementwise import Identity
from cogspec.ir.reverse_mode import propagate_cotangents
from cogspec.ir.types import Array


class _Link(NamedTuple):
    """The `value` that the prologue assigns to `node`, whose cotangent is the `total` of each group's `cotangent`."""

    node: Node
    value: Operand
    cotangent: Node
    total: Node

    @staticmethod
    def from_value(name: str, value: Operand, *axes: Axis) -> _Link:
        return _Link(make_input(name, *axes), value, make_input("cotangent", *axes), make_input("total", *axes))


class PosteriorDensity:
    """The posterior of the parameters of `objective`, given one of `responses` for each of its rows.

    `pooled` transforms the parameters that each group has to itself, and `shared` the others. Either may be None.
    """

    def __init__(self, objective: Objective, responses: Array) -> None:
        self.objective, likelihood = objective, objective.likelihood
        is_grouped = likelihood.statement.grouping is not None
        pooled_names = [name for name in likelihood.parameters if is_grouped and name not in likelihood.shared_names]
        shared_names = [name for name in likelihood.parameters if not is_grouped or name in likelihood.shared_names]
        self.pooled, self.shared = (
            BoxTransform(likelihood, names) if names else None for names in (pooled_names, shared_names)
        )
        self.pooled_count = self.pooled.axis.size if self.pooled else 0
        self.location_count = self.pooled_count + (self.shared.axis.size if self.shared else 0)
        self.groups = np.concatenate([bucket.groups for bucket in objective.buckets])  # of each column
        self.parameterization = Parameterization.create_identity(
            self.location_count + self.pooled_count, (self.pooled_count, len(self.groups))
        )
        self.program = _ProgramBuilder(self).build_program(objective.compute_statistics([responses]).statistics)

    @property
    def transforms(self) -> list[BoxTransform]:
        """The transforms of the first `location_count` elements of the population vector, in order."""
        return [transform for transform in (self.pooled, self.shared) if transform]

    def set_parameterization(self, parameterization: Parameterization) -> None:
        """Copy `parameterization` into the arrays that `program` reads."""
        for target, source in zip(self.parameterization, parameterization, strict=True):
            target[...] = source

    def _compute_location_values(self, locations: Array) -> dict[str, Array]:
        """Return each parameter's population median, for the `locations` along the first dimension."""
        values: dict[str, Array] = {}
        for transform, part in ((self.pooled, np.s_[: self.pooled_count]), (self.shared, np.s_[self.pooled_count :])):
            if transform:
                values.update(zip(transform.names, transform.compute_values(locations[part]), strict=True))
        return values

    def compute_named_draws(self, draws: Draws) -> dict[str, Array]:
        """Return `draws` as `Posterior.draws`."""
        population = np.moveaxis(draws.population, -1, 0)
        medians = self._compute_location_values(population[: self.location_count])
        if not self.pooled:
            return medians
        chain_count, draw_count, _, group_count = draws.groups.shape
        by_group = np.empty((len(self.pooled.names), chain_count, draw_count, group_count))
        for index, chain in enumerate(draws.groups):
            by_group[:, index] = self.pooled.compute_values(chain[..., np.argsort(self.groups)].swapaxes(0, 1))
        values = dict(zip(self.pooled.names, by_group, strict=True))
        indices = {name: index for index, name in enumerate(self.pooled.coordinate_names)}
        named: dict[str, Array] = {}
        for name in self.objective.parameter_names:
            named[f"{name}.median" if name in values else name] = medians[name]
            if name in indices:
                named[f"{name}.mu"] = population[indices[name]].copy()
                named[f"{name}.sigma"] = np.exp(population[self.location_count + indices[name]])
        return named | values


class _ProgramBuilder:
    """The likelihood reads scalar parameters and the transforms read vectors, so the chain rule joins them here."""

    def __init__(self, density: PosteriorDensity) -> None:
        self._density, self._likelihood = density, density.objective.likelihood
        self._loglik, self._group_log_density = make_input("loglik"), make_input("log density")

    def build_program(self, statistics: Sequence[Array]) -> DensityProgram:
        density, pooled, shared = self._density, self._density.pooled, self._density.shared
        tuning = density.parameterization
        position_axis, axis = Axis("position", len(tuning.offset)), Axis("population", len(tuning.offset))
        position, offset = make_input("position", position_axis), make_input("offset", axis)
        if tuning.factor.ndim == 2:
            factor = make_input("factor", position_axis, axis)  # the transpose of the matrix
            scaled = reduce_axis("add", op("mul", factor, position), position_axis)
        else:
            factor = make_input("factor", axis)
            scaled = op("mul", factor, select_elements(position, position_axis, np.arange(axis.size), axis))
        population = materialize_vector(op("add", offset, scaled), axis)

        def select_range(start: int, target_axis: Axis) -> Node:
            return select_elements(population, axis, start + np.arange(target_axis.size), target_axis)

        log_priors: list[Operand] = []
        links: list[_Link] = []
        scores: dict[BoxTransform, Node] = {}
        prologue: list[Step] = []
        before: list[Step] = []
        after: dict[Node, Operand] = {self._group_log_density: self._loglik}
        group_position = group_gradient = None
        group_settings: dict[Node, Array] = {}
        if shared:
            coordinates = select_range(density.pooled_count, shared.axis)
            log_priors.append(shared.build_log_prior(coordinates))
            links.append(link := _Link.from_value("shared", shared.build_values(coordinates), shared.parameter_axis))
            prologue.append(self._assign_parameters(shared, link.node))
            scores[shared] = link.cotangent
        if pooled:
            mu_value, log_sigma = select_range(0, pooled.axis), select_range(density.location_count, pooled.axis)
            mu, sigma = (
                _Link.from_value("mu", mu_value, pooled.axis),
                _Link.from_value("sigma", op("exp", log_sigma), pooled.axis),
            )
            links += [mu, sigma]
            log_priors += [
                pooled.build_log_prior(mu_value),
                build_standard_normal_log_density(sigma.value, pooled.axis),
                reduce_axis("add", log_sigma, pooled.axis),
            ]
            group_position, group_gradient, precision, shift = (
                make_input(name, pooled.axis) for name in ("position", "gradient", "precision", "shift")
            )
            group_settings = {precision: tuning.precision, shift: tuning.shift}
            z, log_prior = _build_deviations(group_position, mu.node, sigma.node, precision, shift, pooled.axis)
            values = pooled.build_values(op("add", mu.node, op("mul", sigma.node, z)))
            before.append(self._assign_parameters(pooled, values))
            scores[pooled] = make_input("score", pooled.parameter_axis)
            cotangents = propagate_cotangents(
                builder, [values, log_prior], [scores[pooled], 1], [group_position, mu.node, sigma.node]
            )
            after = {self._group_log_density: op("add", self._loglik, log_prior)}
            after.update(zip((group_gradient, mu.cotangent, sigma.cotangent), cotangents, strict=True))

        loops, start = [], 0
        for bucket in density.objective.buckets:
            data, step = self._build_likelihood_step(bucket, statistics, scores)
            loops.append(GroupLoop(slice(start, start := start + len(bucket.groups)), data, [*before, step, after]))
        total, log_prior = make_input("total"), fold_op("add", log_priors)
        [gradient] = propagate_cotangents(
            builder, [log_prior, *(link.value for link in links)], [1, *(link.total for link in links)], [position]
        )
        log_density, population_gradient = make_input("log density"), make_input("gradient", position_axis)
        return DensityProgram(
            population_position=position,
            population_gradient=population_gradient,
            log_density=log_density,
            group_position=group_position,
            group_gradient=group_gradient,
            population_settings={offset: tuning.offset, factor: tuning.factor.T},
            group_settings=group_settings,
            prologue=[{link.node: link.value for link in links}, *prologue],
            loops=loops,
            totals={total: self._group_log_density, **{link.total: link.cotangent for link in links}},
            epilogue=[{log_density: op("add", log_prior, total), population_gradient: gradient}],
        )

    def _assign_parameters(self, transform: BoxTransform, values: Node) -> Step:
        return {
            self._likelihood.parameters[name]: substitute_axes(values, {transform.parameter_axis: index})
            for index, name in enumerate(transform.names)
        }

    def _build_likelihood_step(
        self, bucket: GroupBucket, statistics: Sequence[Array], scores: dict[BoxTransform, Node]
    ) -> tuple[dict[Node, Array], Step]:
        """Return the data of the groups of `bucket`, and the step that assigns their log likelihood and `scores`."""
        axes, group_count = sort_axes(bucket.axes), len(bucket.groups)
        data: dict[Node, Array] = {}
        for array in statistics:
            by_pool = array.reshape(self._density.objective.pool_count, -1)[bucket.pools]
            by_group = by_pool.reshape(group_count, *get_shape(bucket.axes))
            data[make_input("statistic", *axes)] = by_group.transpose([*(1 + bucket.axes.index(a) for a in axes), 0])
        entries = broadcast_to(self._likelihood.distribution.build_loglik(bucket.arguments, list(data)), axes)
        assert isinstance(entries, Node)
        loglik = reduce_axes("add", Identity((entries,), axes, entries.flags), axes)
        parameters = self._likelihood.parameters
        gradients = dict(zip(parameters, build_gradients(loglik, list(parameters.values())), strict=True))
        step = {self._loglik: loglik}
        for transform, score in scores.items():
            stacked = stack_operands(transform.parameter_axis, [gradients[name] for name in transform.names])
            step[score] = broadcast_to(stacked, score.axes)
        return data | {bucket.group_index: np.arange(group_count, dtype=float)}, step


def _build_deviations(
    position: Node, mu: Node, sigma: Node, precision: Node, shift: Node, axis: Axis
) -> tuple[Operand, Operand]:
    """Return a group's `z` at its `position`, and the log prior of that position. See `parameterization.py`."""
    sd = op("div", 1, op("sqrt", op("add", 1, op("mul", precision, op("mul", sigma, sigma)))))
    pull = op("mul", sigma, op("sub", shift, op("mul", precision, mu)))
    z = op("mul", sd, op("add", position, op("mul", sd, pull)))
    return z, op("add", build_standard_normal_log_density(z, axis), reduce_axis("add", op("log", sd), axis))
