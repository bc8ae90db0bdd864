"""A sequential Monte Carlo sampler with adaptive tempering (Del Moral, Doucet & Jasra 2006).

The particles form independent replicates, each of which is resampled only within itself and has its own estimate of
the evidence. Weighted by those estimates, their means are consistent even where the moves do not mix.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from cogspec.errors import ConvergenceError, SizeLimitError, format_count
from cogspec.inference.monte_carlo.ancestral import AncestralSampler, reject_fixed_cycles
from cogspec.inference.monte_carlo.blocks import FactorGraph
from cogspec.inference.monte_carlo.chains import Chains, Run
from cogspec.inference.monte_carlo.conditionals import VIOLATION_PENALTY, Conditional
from cogspec.inference.monte_carlo.model import GroundModel, group_variables
from cogspec.inference.monte_carlo.moves import Move, make_block_move
from cogspec.inference.monte_carlo.noncentered import make_noncentered_moves
from cogspec.inference.monte_carlo.particles import Particles, arrange_array
from cogspec.inference.monte_carlo.partition_moves import PartitionMove
from cogspec.inference.monte_carlo.partitions import PartitionConditional
from cogspec.ir.axes import Axes, count_elements
from cogspec.ir.builder import fold_op, reduce_axis
from cogspec.ir.node import Operand, get_axes
from cogspec.ir.types import Array

REPLICATE_COUNT = 32
MAX_PARTICLE_ELEMENTS = 8_000_000  # in the variables and targets of all particles
_MIN_REPLICATE_SIZE, _MAX_REPLICATE_SIZE = 8, 4096
_TYPICAL_PARTICLE_SIZE = 80  # variables and targets
_MIN_RELATIVE_ESS = 0.7  # of the incremental weights of one tempering step
_MIN_COSTLY_SWEEP_COUNT = 8  # after shorter tempering, further particles are more useful than longer chains
_MAX_SWEEPS_PER_STEP, _MAX_CORRELATION, _MIN_DECORRELATION = 10, 0.5, 0.01
_MIN_VIOLATION = math.sqrt(VIOLATION_PENALTY)  # a lower log likelihood is that of impossible evidence
_MAX_TEMPERED_VIOLATION = 1e5  # in nats, at which the search for a possible particle ends
_MIN_LOG_INCREMENT = math.log(1e-30 / VIOLATION_PENALTY)
_BISECTION_COUNT = 16


class ImpossibleEvidenceError(ConvergenceError):
    """No particle satisfies the evidence."""


class SmcSampler:
    """Estimates the posterior means of the targets of `model`, each along its entry in `target_axes`."""

    def __init__(self, model: GroundModel, target_axes: Sequence[Axes]) -> None:
        self._model, self._target_axes, self._graph = model, [*target_axes, ()], FactorGraph(model)
        layout = model.layout
        reject_fixed_cycles(model)
        self._initial_sampler = AncestralSampler(model, model.latent, is_tempered=True)
        self._predictive_sampler = AncestralSampler(model, model.predicted, is_tempered=False)
        self._block_moves: dict[Conditional, list[Move]] = {}
        self._partition_moves: list[PartitionMove] = []
        for conditional, rows in group_variables(model.latent).items():
            if isinstance(conditional, PartitionConditional):
                self._partition_moves += [PartitionMove(self._graph, conditional, row) for row in rows.tolist()]
            else:
                blocks = self._graph.color_variables(conditional, conditional.elements[rows])
                self._block_moves[conditional] = [make_block_move(self._graph, conditional, rows[x]) for x in blocks]
        initial: list[Operand] = [0]
        tempered: list[Operand] = [-VIOLATION_PENALTY * model.has_contradiction]
        for factor in model.factors:
            density, batch = factor.build_density(layout, np.arange(len(factor.rows)))
            initial.append(reduce_axis("add", density.initial, batch.axis))
            tempered.append(reduce_axis("add", density.tempered, batch.axis))
        self._log_weights, self._log_densities = map(layout.compile_function, (tempered, [*initial, *tempered]))
        self._noncentered_moves = make_noncentered_moves(self._graph, self._log_densities)
        self._targets = [layout.lower_expression(target, {}) for target in model.targets.operands]
        self._targets.append(fold_op("add", tempered))  # the log likelihood shows mixing even if no target does
        self._target_function = layout.compile_function(self._targets)
        self._size = sum(group.size for group in layout.inputs) + sum(
            count_elements(get_axes(x)) for x in self._targets
        )

    def scale_replicate_size(self, size: int) -> int:
        """Return up to twice `size` for a small model, whose particles are nearly free, and half for a large one."""
        return math.ceil(size * min(max(_TYPICAL_PARTICLE_SIZE / self._size, 0.5), 2))

    def get_max_replicate_size(self, inputs: Particles) -> int:
        size = self._size + sum(x.size // REPLICATE_COUNT for x in inputs.values() if x.shape[-1] > 1)
        if size > (limit := MAX_PARTICLE_ELEMENTS // (REPLICATE_COUNT * _MIN_REPLICATE_SIZE)):
            message = (
                f"this needs {format_count(size)} variables and results in each sample, and the limit is {limit:,}"
            )
            raise SizeLimitError(None, message, "Make the model smaller, or ask for fewer rows.")
        return min(MAX_PARTICLE_ELEMENTS // (REPLICATE_COUNT * size), _MAX_REPLICATE_SIZE)

    def run_replicates(self, replicate_size: int, inputs: Particles, rng: Generator) -> Run:
        """Run `replicate_size` particles in each replicate. `inputs` has one value, or one for each replicate."""
        with np.errstate(all="ignore"):
            count = REPLICATE_COUNT * replicate_size
            particles = self._model.layout.allocate_particles(count)
            particles |= {node: x if x.shape[-1] == 1 else x.repeat(replicate_size, -1) for node, x in inputs.items()}
            particles[self._graph.inverse_temperature] = np.zeros(1)
            self._initial_sampler.sample_variables(particles, rng)
            for move in self._partition_moves:
                move.initialize_labels(particles, self._log_densities, rng)
            log_evidence, sweep_count = self._temper_particles(particles, count, rng)
            self._replace_impossible_replicates(particles, np.exp(log_evidence - log_evidence.max()))
            measure_targets = partial(self._measure_targets, particles, count, rng)
            run = Chains(measure_targets, log_evidence, replicate_size).run_first_segments(sweep_count)
        return run if sweep_count >= _MIN_COSTLY_SWEEP_COUNT else run._replace(chains=None)

    def _temper_particles(self, particles: Particles, count: int, rng: Generator) -> tuple[Array, int]:
        """Raise the inverse temperature to 1. Return each replicate's log evidence, and the number of sweeps."""
        beta, log_evidence, sweep_count = 0.0, np.zeros(REPLICATE_COUNT), 0
        log_weights = self._compute_log_weights(particles, count)
        while beta < 1:
            increment = _choose_increment(log_weights, log_evidence, beta)
            beta = 1 if increment >= 1 - beta else beta + increment
            maxima = log_weights.max(1, keepdims=True)
            weights = np.exp(increment * (log_weights - maxima))
            log_evidence = log_evidence + increment * maxima[:, 0] + np.log(weights.mean(1))
            ancestors = _resample_systematically(weights, rng)
            for node in self._model.layout.inputs.values():
                particles[node] = particles[node].take(ancestors, axis=1)
            particles[self._graph.inverse_temperature] = np.full(1, beta)
            resampled, correlation = log_weights.take(ancestors), 1.0
            for _ in range(_MAX_SWEEPS_PER_STEP):  # until the next weights are nearly independent of these
                self._apply_moves(particles, rng)
                log_weights, sweep_count = self._compute_log_weights(particles, count), sweep_count + 1
                previous, correlation = correlation, _correlate_weights(resampled, log_weights.ravel(), increment)
                if not _MAX_CORRELATION < correlation < previous - _MIN_DECORRELATION:
                    break
        return log_evidence, sweep_count

    def _replace_impossible_replicates(self, particles: Particles, weights: Array) -> None:
        """Overwrite each replicate of weight 0, since a target may be undefined where the evidence fails."""
        for node in self._model.layout.inputs.values():
            replicates = particles[node].reshape(len(particles[node]), REPLICATE_COUNT, -1)
            replicates[:, weights == 0] = replicates[:, [weights.argmax()]]

    def _compute_log_weights(self, particles: Particles, count: int) -> Array:
        """Return the tempered terms of each particle. An undefined term is an error, unless another excludes it."""
        terms = self._log_weights(particles, count)
        self._log_weights.reject_undefined(terms, particles, np.nansum(terms, axis=0) > -_MIN_VIOLATION)
        totals: Array = np.nan_to_num(terms, nan=-VIOLATION_PENALTY).sum(0)
        return totals.reshape(REPLICATE_COUNT, -1)

    def _apply_moves(self, particles: Particles, rng: Generator) -> None:
        moves: list[Move] = list(self._partition_moves)
        for conditional, block_moves in self._block_moves.items():
            if not any(move.updates_conditional(conditional) for move in self._partition_moves):
                moves += block_moves
        for move in (*moves, *self._noncentered_moves):
            move.update_particles(particles, rng)

    def _measure_targets(self, particles: Particles, count: int, rng: Generator, sweep_count: int) -> list[Array]:
        """Return the first two moments of each target in each replicate, over `sweep_count` sweeps."""
        totals: list[Array] = [np.zeros(())] * len(self._targets)
        for _ in range(sweep_count):
            self._apply_moves(particles, rng)
            numbered = particles
            for move in self._partition_moves:
                numbered = move.restore_numbers(numbered)
            self._predictive_sampler.sample_variables(numbered, rng)
            arrays = self._target_function(numbered, count)
            self._target_function.reject_undefined([*arrays[:-1], np.zeros(1)], numbered)
            for index, (array, target) in enumerate(zip(arrays, self._targets, strict=True)):
                values = array.reshape(*array.shape[:-1], REPLICATE_COUNT, -1)
                means = [arrange_array(x.mean(-1), target, self._target_axes[index]) for x in (values, values**2)]
                totals[index] = totals[index] + np.stack(means) / sweep_count
        return totals


def _choose_increment(log_weights: Array, log_evidence: Array, beta: float) -> float:
    """Return the largest increase of `beta` that keeps the conditional effective sample size (Zhou et al. 2016)."""
    replicate_weights = np.exp(log_evidence - log_evidence.max())
    is_alive = replicate_weights > 0
    log_weights, replicate_weights = log_weights[is_alive], replicate_weights[is_alive] / replicate_weights.sum()
    best, limit = log_weights.max(), 1 - beta
    if best < -_MIN_VIOLATION:  # equal penalties would allow any step, before the moves have found a possible state
        if -best * beta > _MAX_TEMPERED_VIOLATION:
            raise ImpossibleEvidenceError(None, "no sample satisfies the evidence")
        limit = min(limit, max(beta / 2, -1 / best))

    def keeps_sample_size(increment: float) -> bool:
        weights = np.exp(increment * (log_weights - best))
        first, second = (replicate_weights @ x.mean(1) for x in (weights, weights**2))
        return bool(first**2 >= _MIN_RELATIVE_ESS * second)

    if keeps_sample_size(limit):
        return limit
    low, high = _MIN_LOG_INCREMENT, math.log(limit)
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        low, high = (middle, high) if keeps_sample_size(math.exp(middle)) else (low, middle)
    return math.exp(high)


def _correlate_weights(first: Array, second: Array, increment: float) -> float:
    """Return the correlation of the incremental weights for two sets of log weights, or NaN if one is constant."""
    best = max(first.max(), second.max())
    x, y = (np.exp(increment * (log_weights - best)) for log_weights in (first, second))
    return float(np.mean((x - x.mean()) * (y - y.mean())) / (x.std() * y.std()))


def _resample_systematically(weights: Array, rng: Generator) -> Array:
    """Return the flat index of an ancestor for each particle, drawn within its own row of `weights`."""
    totals, size = weights.cumsum(1), weights.shape[1]
    offsets: Array = rng.random((len(weights), 1))
    cumulative_counts: Array = (totals / totals[:, -1:] * size + offsets).astype(np.intp)
    offspring_counts: Array = np.diff(cumulative_counts.clip(max=size), prepend=0)
    return np.arange(weights.size).repeat(offspring_counts.ravel())
