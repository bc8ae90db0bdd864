"""Samples a posterior in rounds, until every quantity that its result reports has converged."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.convergence_errors import make_zero_likelihood_error
from cogspec.analysis.sampling import convergence
from cogspec.analysis.sampling.diagnostics import Summary, compute_split_rhat
from cogspec.analysis.sampling.log_density import PosteriorDensity
from cogspec.analysis.sampling.modes import Mode, Modes, find_modes
from cogspec.analysis.sampling.parameterization import Draws
from cogspec.analysis.sampling.posterior import Posterior
from cogspec.analysis.sampling.walnuts import Settings, run_chains
from cogspec.backend.density.function import DensityFunction
from cogspec.compiler.likelihood import Likelihood
from cogspec.errors import DataError, DeclarationError, SizeLimitError, format_list
from cogspec.ir.node import Operand
from cogspec.ir.nodes.elementwise import Elementwise
from cogspec.ir.nodes.reductions import Rank
from cogspec.ir.nodes.scan import Scan
from cogspec.ir.reverse_mode import is_differentiable
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array

CHAIN_COUNT = 4
MAX_DRAW_ELEMENTS = 20_000_000  # draws times coordinates, in one posterior

_PILOT = Settings(warmup_count=75, draw_count=75)
_MAX_PILOT_COUNT, _MAX_PILOT_RHAT = 5, 1.1
_WARMUP_COUNT, _DRAW_COUNT, _MIN_DRAW_COUNT = 150, 1000, 250  # for each chain
_MAX_LENGTH_FACTOR = 16  # of the last round's chains to the first's
_MAX_EXTENDED_RHAT = 1.05  # above it, the next round discards the draws, which may still be warming up
_MIN_EFFICIENCY, _MAX_LEAPFROG_COUNT = 0.05, 16  # effective draws for each draw
_MAX_INITIAL_SIGMA = 0.2  # a larger one lets single groups fall into a mirror mode
_POOLED_LOG_SIGMA = -50
_MAX_JUMP = 20.0  # in the log density, that a trajectory may cross
_STEP_FUNCTIONS = frozenset({"eq", "ne", "lt", "le", "floor", "round", "mod"})


class ProgressObserver(NamedTuple):
    """Functions that receive counts of iterations, when they are planned and when they are completed."""

    add_total: Callable[[int], None] = lambda _: None
    advance: Callable[[int], None] = lambda _: None


class SampledDraws(NamedTuple):
    """The part of a `Posterior` that a worker returns, with the `summary` of each row of its result."""

    groups: Array
    draws: dict[str, Array]
    notes: tuple[str, ...]
    summary: Summary

    def to_posterior(self, likelihood: Likelihood) -> Posterior:
        return Posterior(likelihood, self.groups, self.draws, self.notes)


def sample_posterior(
    likelihood: Likelihood, responses: Array | None = None, seed: int = 0, min_draw_count: int | None = None
) -> Posterior:
    """Return the posterior of `likelihood` or raise `ConvergenceError`. `responses`, by table row, replace its own."""
    return Sampler(likelihood, responses, seed).run_rounds(min_draw_count).to_posterior(likelihood)


class Sampler:
    def __init__(
        self, likelihood: Likelihood, responses: Array | None, seed: int, observer: ProgressObserver | None = None
    ) -> None:
        self._likelihood, self._observer = likelihood, observer or ProgressObserver()
        statement, rows = likelihood.statement, likelihood.scored_rows
        if not len(rows):
            cause = "every response is missing" if likelihood.is_selected.any() else "`where` holds in none"
            raise DataError(statement.span, f"`{statement.name}` has no rows to score: {cause}")
        if not likelihood.independent_names:
            message = f"`{statement.name}` has no free parameter, so it has no posterior"
            hint = "Write `fit` in place of `posterior`. `compare` accepts such a fit beside posteriors."
            raise DeclarationError(statement.span, message, hint)
        responses = likelihood.responses if responses is None else responses
        self._density = PosteriorDensity(Objective(likelihood, rows), responses[rows])
        self._rng = np.random.default_rng(seed)
        self._max_energy_error = _MAX_JUMP if _has_jumps(likelihood.arguments) else _PILOT.max_energy_error

    @cached_property
    def _function(self) -> DensityFunction:
        """Compiled on first use, so that a posterior past `MAX_DRAW_ELEMENTS` is refused before that cost."""
        return DensityFunction(self._density.program)

    def run_rounds(self, min_draw_count: int | None) -> SampledDraws:
        """Return converged draws, at least `min_draw_count` over all chains."""
        density, groups, length = self._density, np.sort(self._density.groups), self._get_first_length(min_draw_count)
        modes = find_modes(
            self._evaluate_pooled_density, self._evaluate_log_jacobian, self._get_declared_location(), self._rng
        )
        if not modes.sampled:
            raise make_zero_likelihood_error(density.objective)
        draws = self._run_pilots(self._initialize_chains(modes.sampled))
        settings, max_length = Settings(_WARMUP_COUNT, length), _MAX_LENGTH_FACTOR * length
        is_extended, separation_count = False, 0
        while True:
            draws = self._run_round(draws, settings, is_extended)
            named = density.compute_named_draws(draws)
            summary = convergence.summarize_quantities(named)
            if (shortfalls := convergence.measure_shortfall(summary)).max() < 1:
                notes = self._describe_modes(modes, draws)
                return SampledDraws(groups, named, notes, summary)
            worst = convergence.list_quantities(named)[shortfalls.argmax()]
            separation_count += convergence.are_chains_separated(worst.get_draws(named))
            # An oscillation across a ridge ends each trajectory early. Longer ones don't help to cross between modes,
            # which a single group may have even if the population has one.
            may_be_ridge = (len(modes.sampled) == 1 and worst.group is None) or convergence.find_correlated_name(
                named, worst
            )
            is_inefficient = summary.ess.min() < _MIN_EFFICIENCY * CHAIN_COUNT * settings.draw_count
            if separation_count == 2:
                break
            if is_inefficient and may_be_ridge and settings.leapfrog_count < _MAX_LEAPFROG_COUNT:
                settings, is_extended = settings._replace(leapfrog_count=4 * settings.leapfrog_count), False
            elif settings.draw_count < max_length and shortfalls.max() < max_length / settings.draw_count:
                settings = settings._replace(draw_count=2 * settings.draw_count)
                is_extended = summary.rhat.max() < _MAX_EXTENDED_RHAT
            else:
                break
            del named
            density.set_parameterization(density.parameterization.tune_coordinates(draws))
        raise convergence.make_convergence_error(self._likelihood, groups, named, summary, len(modes.sampled) > 1)

    @property
    def _capacity(self) -> int:
        """The number of draws of each chain that may be stored."""
        return MAX_DRAW_ELEMENTS // (CHAIN_COUNT * self._density.program.size)

    def _get_first_length(self, min_draw_count: int | None) -> int:
        length = max(math.ceil((min_draw_count or 0) / CHAIN_COUNT), _MIN_DRAW_COUNT)
        if length > self._capacity:
            message = (
                f"{CHAIN_COUNT * length:,} draws of {self._density.program.size:,} parameters exceed the limit of "
                f"{MAX_DRAW_ELEMENTS:,} numbers"
            )
            raise SizeLimitError(self._likelihood.statement.span, message, "Use fewer draws, or share parameters.")
        return min(max(length, _DRAW_COUNT), self._capacity)

    def _run_round(self, draws: Draws, settings: Settings, is_extended: bool) -> Draws:
        """Return chains of `settings.draw_count` iterations, thinned to fit in memory, which continue `draws`.

        If `is_extended`, `draws` are their first half.
        """
        stride = 1 << (math.ceil(settings.draw_count / self._capacity) - 1).bit_length()
        parts = [draws.select(np.s_[:, :: min(stride, 2)])] if is_extended else []
        remaining_count = math.ceil(settings.draw_count / stride) - sum(len(part.population[0]) for part in parts)
        while remaining_count:
            count = min(remaining_count, self._capacity // stride)
            parts.append(draws := self._advance_chains(draws, settings._replace(draw_count=count * stride), stride))
            remaining_count -= count
        return Draws(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))

    def _get_declared_location(self) -> Array:
        return np.concatenate([transform.declared_coordinates for transform in self._density.transforms])

    def _evaluate_pooled_density(self, location: Array) -> tuple[float, Array]:
        """Return the log density and its gradient where every group is at the population's `location`."""
        position, count = np.zeros(self._function.size), len(location)
        position[:count], position[count : count + self._density.pooled_count] = location, _POOLED_LOG_SIGMA
        value, gradient = self._function.evaluate(position)
        return value, gradient[:count]

    def _evaluate_log_jacobian(self, location: Array) -> tuple[float, Array]:
        transforms = self._density.transforms
        parts = np.split(location, np.cumsum([transform.axis.size for transform in transforms[:-1]], dtype=int))
        terms = [transform.compute_log_jacobian(part) for transform, part in zip(transforms, parts, strict=True)]
        return sum(value for value, _ in terms), np.concatenate([gradient for _, gradient in terms])

    def _initialize_chains(self, modes: list[Mode]) -> Draws:
        """Tune the parameterization to the first of `modes`, and return one draw near one of them for each chain."""
        density, mode, count = self._density, modes[0], self._density.location_count
        tuning, group_count = density.parameterization, len(density.groups)
        group_scales = mode.scales[: density.pooled_count] * math.sqrt(group_count)
        log_sigmas = np.log(np.minimum(group_scales, _MAX_INITIAL_SIGMA))
        factor = np.concatenate([mode.scales, np.full(density.pooled_count, 0.25)])
        if tuning.factor.ndim == 2:
            factor = np.diag(factor)
            factor[:count, :count] = mode.factor
        precision = np.maximum(group_scales**-2 - 1, 0)[:, None]
        shift = precision * mode.location[: density.pooled_count, None]
        offset = np.concatenate([mode.location, log_sigmas])
        density.set_parameterization(tuning._replace(offset=offset, factor=factor, precision=precision, shift=shift))

        positions = self._rng.standard_normal((CHAIN_COUNT, self._function.size))
        for chain, position in enumerate(positions):
            population = np.concatenate([modes[chain % len(modes)].location, log_sigmas])
            groups = np.repeat(population[: density.pooled_count, None], group_count, axis=1)
            centre = tuning.to_positions(Draws(population, groups))
            min_value = self._function.evaluate(centre)[0] - 10 * len(position)
            while position.any() and self._function.evaluate(centre + position)[0] < min_value:
                position /= 4
            position += centre
        return tuning.to_draws(positions[:, None])

    def _run_pilots(self, draws: Draws) -> Draws:
        """Retune the parameterization on short runs from the last of `draws`, until the chains roughly agree."""
        for _ in range(_MAX_PILOT_COUNT):
            draws = self._advance_chains(draws, _PILOT)
            self._density.set_parameterization(self._density.parameterization.tune_coordinates(draws))
            if compute_split_rhat(np.moveaxis(draws.population, -1, 0)).max() < _MAX_PILOT_RHAT:
                break
        return draws

    def _advance_chains(self, draws: Draws, settings: Settings, stride: int = 1) -> Draws:
        """Continue each chain from the last of `draws`, and return every `stride`-th draw."""
        tuning, seed = self._density.parameterization, int(self._rng.integers(2**31))
        starts = tuning.to_positions(draws.select(np.s_[:, -1]))
        settings = settings._replace(max_energy_error=self._max_energy_error)

        def run_sampler() -> Array:
            self._observer.add_total(CHAIN_COUNT * (settings.warmup_count + settings.draw_count))
            return run_chains(self._function.pointer, starts, settings, seed, self._observer.advance)

        chains = self._function.run_chains(run_sampler, starts)[:, stride - 1 :: stride]
        return Draws(*map(np.stack, zip(*map(tuning.to_draws, chains), strict=True)))  # by chain, for less memory

    def _describe_modes(self, modes: Modes, draws: Draws) -> tuple[str, ...]:
        """Return a note on another of `modes` that `draws` include, and one on a mirror mode that they exclude."""
        density, mode, notes = self._density, modes.sampled[0], dict[bool, str]()
        names = [name for transform in density.transforms for name in transform.coordinate_names]
        locations = draws.population[..., : len(names)].reshape(-1, len(names))
        mirrored_names: set[str] = set()
        for index, other in enumerate([*modes.mirrors, *modes.sampled[1:]]):
            distances = (other.location - mode.location) / mode.scales
            fractions = (locations - mode.location) / mode.scales @ distances / (distances @ distances)
            counts = np.histogram(fractions, np.arange(-1, 10, 2) / 8)[0]  # from `mode` to `other`
            moved = [name for name, x in zip(names, abs(distances), strict=True) if x >= min(2, abs(distances).max())]
            if not counts[-1] and index < len(modes.mirrors):
                mirrored_names.update(moved)
                moved = [name for name in names if name in mirrored_names]
                notes[False] = (
                    f"A mirror mode fits equally well, with other values for {format_list(moved, 20)}. These draws "
                    "are from the mode nearest the declared values; narrower bounds would rule out the rest."
                )
            elif 2 * counts[1:-1].min() < counts[[0, -1]].min():  # otherwise a curved ridge joins the two
                notes[True] = (
                    f"The posterior has several modes in {format_list(moved, 20)}. The draws cover them all, so a "
                    "mean may lie between them; narrower bounds would select one."
                )
        return tuple(notes.values())


def _has_jumps(outputs: Sequence[Operand]) -> bool:
    """Return whether `outputs` may be discontinuous in the parameters."""
    for node in sort_topologically(outputs, lambda node: list(filter(is_differentiable, node.get_inputs()))):
        is_step = isinstance(node, Rank) or (isinstance(node, Elementwise) and node.op in _STEP_FUNCTIONS)
        if is_differentiable(node) and (is_step or (isinstance(node, Scan) and _has_jumps(node.updates))):
            return True
    return False
