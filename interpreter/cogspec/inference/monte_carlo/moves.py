"""Markov kernels that leave the tempered posterior invariant."""

from typing import Protocol

import numpy as np
from numpy.random import Generator

from cogspec.inference.monte_carlo.ancestral import ConditionalSampler
from cogspec.inference.monte_carlo.blocks import FactorGraph, MarkovBlanket
from cogspec.inference.monte_carlo.conditionals import Conditional, FiniteConditional, sample_categorical
from cogspec.inference.monte_carlo.model import Factor
from cogspec.inference.monte_carlo.particles import Particles
from cogspec.ir.types import Array

_MAX_GIBBS_STATES = 8
_MAX_COMPONENT_STEPS = 8  # random-walk steps for a vector in one sweep
_TARGET_ACCEPTANCE_RATE = 0.4
_ADAPTATION_GAIN, _FACTOR_BOUNDS = 2, (1e-6, 4)
_SPREAD_SAMPLE_SIZE = 32  # particles


class Move(Protocol):
    def update_particles(self, particles: Particles, rng: Generator) -> None: ...


def make_block_move(graph: FactorGraph, conditional: Conditional, rows: Array) -> Move:
    is_enumerable = isinstance(conditional, FiniteConditional) and conditional.group.state_count <= _MAX_GIBBS_STATES
    return (GibbsMove if is_enumerable else MetropolisMove)(graph, conditional, rows)


class GibbsMove:
    """Draws each of `rows` from its full conditional distribution."""

    def __init__(self, graph: FactorGraph, conditional: Conditional, rows: Array) -> None:
        self._input, self._elements = graph.layout.get_input(conditional.group), conditional.elements[rows, 0]
        self._state_count = conditional.group.state_count
        self._blanket = MarkovBlanket(graph, conditional.group, conditional.elements[rows], Factor(conditional, rows))

    def update_particles(self, particles: Particles, rng: Generator) -> None:
        array = particles[self._input]
        current, owners = array[self._elements], self._blanket.find_owners(particles)
        logits = np.empty((len(current), self._state_count, current.shape[1]))
        for state in range(self._state_count):
            array[self._elements] = state
            np.add(*self._blanket.evaluate_terms(particles, owners), out=logits[:, state])
        logits = np.fmax(logits, -np.inf)  # a state at which the model is undefined is not proposed
        maximum = logits.max(1, keepdims=True)
        draws = sample_categorical(np.exp(logits - maximum), rng)
        array[self._elements] = np.where(np.isfinite(maximum[:, 0]), draws, current)


class RandomWalk:
    """Symmetric proposals for some rows of `conditional`.

    A step is the spread of the particles, times a factor that adapts to the acceptance rate, times a log-uniform
    multiplier that serves particles whose conditional distributions differ in width. It is divided by the square
    root of `term_counts`, which for a cluster's parameter is the number of its items, and so differs among particles.
    """

    def __init__(self, conditional: Conditional) -> None:
        self._conditional = conditional
        self._factors: Array = np.ones((1, 1))

    def propose_values(self, values: Array, rng: Generator, term_counts: Array | int = 1) -> Array:
        group, shape = self._conditional.group, (len(values), values.shape[-1])
        differences = np.diff(values[:, :, :: max(1, shape[1] // _SPREAD_SAMPLE_SIZE)])
        spreads = np.median(np.abs(differences).reshape(len(values), -1), axis=1, keepdims=True)
        positive_spreads: Array = np.where(spreads > 0, spreads, 1)
        scales = np.minimum(positive_spreads * self._factors, group.state_count or np.inf)
        exponents: Array = 3 * rng.random(shape) - 1.5
        multipliers: Array = np.exp(exponents) / term_counts**0.5
        steps: Array = scales * multipliers * rng.standard_normal(shape)
        return self._conditional.perturb_values(values, steps, rng)

    def accept_proposals(self, log_ratios: Array, rng: Generator, term_counts: Array | int = 1) -> Array:
        is_accepted: Array = log_ratios > -rng.standard_exponential(log_ratios.shape)
        weights = np.broadcast_to(term_counts, is_accepted.shape)
        error = np.average(is_accepted, 1, weights, keepdims=True) - _TARGET_ACCEPTANCE_RATE
        self._factors = np.clip(self._factors * np.exp(_ADAPTATION_GAIN * error), *_FACTOR_BOUNDS)
        return is_accepted


class MetropolisMove:
    """Proposes each of `rows` from its own distribution given its parents, and then by a random walk."""

    def __init__(self, graph: FactorGraph, conditional: Conditional, rows: Array) -> None:
        self._sampler = ConditionalSampler(graph.layout, conditional, rows, is_tempered=True)
        self._blanket = MarkovBlanket(graph, conditional.group, self._sampler.elements, Factor(conditional, rows))
        self._walk = RandomWalk(conditional)

    def update_particles(self, particles: Particles, rng: Generator) -> None:
        sampler, array = self._sampler, particles[self._sampler.input]
        values, owners = array[sampler.elements], self._blanket.find_owners(particles)
        own, others = self._blanket.evaluate_terms(particles, owners)
        term_counts = self._blanket.count_terms(owners, array.shape[1]).clip(min=1)
        for step in range(1 + min(values.shape[1], _MAX_COMPONENT_STEPS)):
            proposal = (
                self._walk.propose_values(values, rng, term_counts)
                if step
                else sampler.sample_values(particles, rng, False)
            )
            array[sampler.elements] = proposal
            new_own, new_others = self._blanket.evaluate_terms(particles, owners)
            if step:
                is_accepted = self._walk.accept_proposals(new_others - others + (new_own - own), rng, term_counts)
            else:
                is_accepted = others - new_others < rng.standard_exponential(own.shape)
            values = np.where(is_accepted[:, None], proposal, values)
            own, others = np.where(is_accepted, new_own, own), np.where(is_accepted, new_others, others)
        array[sampler.elements] = values
