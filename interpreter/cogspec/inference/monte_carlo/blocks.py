"""Splits variables into blocks that share no factor, and compiles each variable's Markov blanket.

The variables of a block are conditionally independent, so they are updated together (Gonzalez et al. 2011).
"""

from collections.abc import Hashable, Sequence

import numpy as np

from cogspec.inference.monte_carlo.conditionals import Conditional
from cogspec.inference.monte_carlo.model import Factor, GroundModel
from cogspec.inference.monte_carlo.particles import Particles, arrange_array
from cogspec.inference.monte_carlo.reads import Read
from cogspec.ir import builder
from cogspec.ir.axes import Axis
from cogspec.ir.builder import apply_op, broadcast_to, fold_op, make_constant, make_parameter, reduce_axis
from cogspec.ir.node import Operand
from cogspec.ir.nodes.probabilistic import VariableGroup
from cogspec.ir.reverse_mode import build_scatter_add
from cogspec.ir.types import Array


class FactorGraph:
    """The factors of `model`, indexed by the variables that they read."""

    def __init__(self, model: GroundModel) -> None:
        self.model, self.layout = model, model.layout
        self.inverse_temperature = make_parameter("beta", 0, 1)
        self._readers: dict[tuple[VariableGroup, int], dict[int, None]] = {}
        for index, factor in enumerate(model.factors):
            for read in factor.source.reads:
                for element in np.unique(read.list_candidates(factor.rows)).tolist():
                    self._readers.setdefault((read.group, element), {})[index] = None

    def list_readers(self, group: VariableGroup, elements: Array) -> list[tuple[Factor, list[Read]]]:
        """Return the factors that may read `elements` of `group`, each with its reads of that group."""
        indices = {index for x in elements.ravel().tolist() for index in self._readers.get((group, x), ())}
        factors = [self.model.factors[index] for index in sorted(indices)]
        return [(factor, [read for read in factor.source.reads if read.group is group]) for factor in factors]

    def color_variables(self, conditional: Conditional, elements: Array) -> list[Array]:
        """Color the rows of `elements` greedily, so that no factor reads two of one color in the same particle."""
        positions = _index_elements(conditional.group, elements)
        cliques_by_position: list[list[int]] = [[] for _ in elements]
        clique_count = 0
        for factor, reads in self.list_readers(conditional.group, elements):
            if factor.source is conditional:
                reads = [*reads, Read(conditional.group, conditional.elements[:, :1], np.zeros(1, np.intp))]
            for clique in _list_cliques(reads, factor.rows, positions):
                for position in clique:
                    cliques_by_position[position].append(clique_count)
                clique_count += 1
        used_colors, colors = [0] * clique_count, []  # a bit mask for each clique
        for cliques in cliques_by_position:
            forbidden = 0
            for index in cliques:
                forbidden |= used_colors[index]
            lowest_free = ~forbidden & (forbidden + 1)
            for index in cliques:
                used_colors[index] |= lowest_free
            colors.append(lowest_free.bit_length() - 1)
        return [np.flatnonzero(np.equal(colors, color)) for color in range(max(colors) + 1)]


class MarkovBlanket:
    """The log density of the factors of each row of `elements`, which are one block of `group`.

    `own_factor` is the distribution of those rows, if that is to be included.
    """

    def __init__(self, graph: FactorGraph, group: VariableGroup, elements: Array, own_factor: Factor | None) -> None:
        self._graph, self._axis = graph, Axis("variable", len(elements))
        self._input, self._positions = graph.layout.get_input(group), _index_elements(group, elements)
        self._static_terms: list[Operand] = []
        self._dynamic_terms: list[Operand] = []
        self._dynamic_elements: list[Operand] = []  # that each of those terms reads
        own_initial: Operand = 0
        if own_factor:
            density, batch = own_factor.build_density(graph.layout, np.arange(len(elements)))
            own_initial, tempered = (
                builder.substitute_axes(x, {batch.axis: builder.make_iota(self._axis)}) for x in density
            )
            self._static_terms.append(apply_op("mul_no_nan", graph.inverse_temperature, tempered))
        for factor, reads in graph.list_readers(group, elements):
            self._add_factor(factor, reads, own_factor)
        self._totals = own_initial, fold_op("add", self._static_terms)
        # A constant output would make the executable copy the others.
        nonzero_totals = [total for total in self._totals if total != 0]
        self._function = graph.layout.compile_function([*nonzero_totals, *self._dynamic_terms])
        self._element_function = graph.layout.compile_function(self._dynamic_elements)

    def find_owners(self, particles: Particles) -> list[Array]:
        """Return the variable and particle, as a flat index, of each term that reads at a random index.

        They do not depend on the values of this block. Indices start with a row for the terms of other blocks.
        """
        if not self._dynamic_elements:
            return []
        count = particles[self._input].shape[-1]
        arrays = self._element_function(particles, count)
        rows = ((self._positions + 1).take(elements.astype(np.intp), mode="clip") for elements in arrays)
        return [(row * count + np.arange(count)).ravel() for row in rows]

    def count_terms(self, owners: Sequence[Array], count: int) -> Array:
        """Return how many of `owners` each variable has, in each of `count` particles."""
        return np.asarray(sum(self._sum_by_index(indices, None, count) for indices in owners))

    def evaluate_terms(self, particles: Particles, owners: Sequence[Array] | None = None) -> tuple[Array, Array]:
        """Return, by variable and particle, the initial log density of `own_factor` and the sum of all other terms."""
        count = particles[self._input].shape[-1]
        arrays = iter(self._function(particles, count))
        own, total = (
            arrange_array(next(arrays) if operand != 0 else np.zeros(count), operand, (self._axis,))
            for operand in self._totals
        )
        for terms, indices in zip(arrays, self.find_owners(particles) if owners is None else owners, strict=True):
            total = total + self._sum_by_index(indices, terms.ravel(), count)
        return own, total

    def _sum_by_index(self, indices: Array, terms: Array | None, count: int) -> Array:
        return np.bincount(indices, terms, (self._axis.size + 1) * count)[count:].reshape(-1, count)

    def _add_factor(self, factor: Factor, reads: Sequence[Read], own_factor: Factor | None) -> None:
        candidates = [self._positions[read.list_candidates(factor.rows)] for read in reads]
        all_candidates = np.concatenate(candidates, axis=1)
        owners = all_candidates.max(1)
        if own_factor and factor.source is own_factor.source:
            owners[np.isin(factor.rows, own_factor.rows)] = -1
        is_dynamic = ((all_candidates >= 0) & (all_candidates != owners[:, None])).any(1) & (owners >= 0)
        if len(positions := np.flatnonzero((owners >= 0) & ~is_dynamic)):
            terms, axis = self._build_terms(factor, positions)
            self._static_terms.append(self._sum_by_owner(terms, axis, owners[positions]))
        for read, read_candidates in zip(reads, candidates, strict=True):
            if len(positions := np.flatnonzero(is_dynamic & (read_candidates >= 0).any(1))):
                is_dynamic[positions] = False
                columns = read_candidates[positions].argmax(1) // len(read.offsets)
                self._add_dynamic_terms(factor, positions, read, read.elements[factor.rows[positions], columns])

    def _add_dynamic_terms(self, factor: Factor, positions: Array, read: Read, base_elements: Array) -> None:
        """Add the terms at `positions`, each of which belongs to the variable that a random index selects."""
        terms, axis = self._build_terms(factor, positions)
        substitution = {factor.source.axis: make_constant(factor.rows[positions], (axis,))}
        offsets = [apply_op("mul", self._graph.layout.lower_expression(x, substitution), y) for x, y in read.indices]
        element = fold_op("add", [make_constant(base_elements, (axis,)), *offsets])
        self._dynamic_terms.append(broadcast_to(terms, (axis,)))
        self._dynamic_elements.append(element)

    def _build_terms(self, factor: Factor, positions: Array) -> tuple[Operand, Axis]:
        density, batch = factor.build_density(self._graph.layout, positions)
        tempered = apply_op("mul", self._graph.inverse_temperature, density.tempered) if density.tempered != 0 else 0
        return apply_op("add", density.initial, tempered), batch.axis

    def _sum_by_owner(self, terms: Operand, axis: Axis, owners: Array) -> Operand:
        if self._axis.size == 1:
            return reduce_axis("add", terms, axis)
        return build_scatter_add(builder, terms, (axis,), owners, (self._axis,))


def _index_elements(group: VariableGroup, elements: Array) -> Array:
    """Return the row of `elements` that has each element of `group`, or -1. The extra last entry serves index -1."""
    positions = np.full(group.size + 1, -1)
    positions[elements] = np.arange(len(elements))[:, None]
    return positions


def _list_cliques(reads: Sequence[Read], rows: Array, positions: Array) -> list[set[int]]:
    """Return the variables of each of `rows` that reads several. The options of one random index count as one."""
    columns: list[tuple[Hashable, list[list[int]]]] = []
    for read in reads:
        candidates = positions[read.list_candidates(rows)].reshape(len(rows), -1, len(read.offsets))
        columns += [(read.indices, column.tolist()) for column in np.unique(candidates, axis=1).transpose(1, 0, 2)]
    cliques = []
    for index in range(len(rows) if len(columns) > 1 else 0):
        selections = {(key, tuple(column[index])) for key, column in columns if max(column[index]) >= 0}
        if len(selections) > 1:
            cliques.append({position for _, options in selections for position in options} - {-1})
    return cliques
