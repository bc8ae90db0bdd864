"""The conditional distribution of a batch of variables: its log density as IR, a sampler, and a local proposal."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from cogspec.inference.monte_carlo.particles import (
    Encoding,
    ParticleLayout,
    Substitution,
    apply_to_options,
    gather_dynamically,
)
from cogspec.inference.monte_carlo.reads import find_reads, reroll_selections
from cogspec.ir.axes import Axes, Axis
from cogspec.ir.axis_mapping import make_index_substitution
from cogspec.ir.builder import apply_op as op
from cogspec.ir.builder import broadcast_to, fold_op, make_constant, make_select, reduce_axis
from cogspec.ir.node import Operand
from cogspec.ir.nodes.probabilistic import DensityFamily, VariableGroup
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.types import Array

VIOLATION_PENALTY = 1e100  # minus the log likelihood of impossible evidence; tempering removes such particles first
_MIN_RELATIVE_PROBABILITY = 0.15  # of a possible state in the initial distribution, relative to a uniform one
_MIN_LOG_TOTAL = 1e-200  # far below rounding error, and far above underflow


class LogDensity(NamedTuple):
    """The log density `initial + beta * tempered`, at the inverse temperature `beta`."""

    initial: Operand
    tempered: Operand = 0


class Batch(NamedTuple):
    """Some `rows` of a conditional, which `substitution` arranges along `axis`."""

    rows: Array
    axis: Axis
    substitution: Substitution


class Expressions:
    """Random `operands` with one row for each index of `axis`, and the variables that each row reads."""

    def __init__(self, axis: Axis, operands: Sequence[Operand]) -> None:
        self.axis, self.operands = axis, list(map(reroll_selections, operands))
        self.reads = find_reads(self.operands, axis)

    def select_rows(self, rows: Array) -> Batch:
        axis = Axis("row", len(rows))
        return Batch(rows, axis, make_index_substitution(rows, (self.axis,), (axis,)))

    def lower_operands(self, layout: ParticleLayout, batch: Batch) -> list[Operand]:
        return [layout.lower_expression(operand, batch.substitution) for operand in self.operands]


class Conditional(Expressions, ABC):
    """The distribution of each row of `elements` in `group`. A row has several elements if it is a vector."""

    encoding = Encoding.IDENTITY

    def __init__(
        self, group: VariableGroup, elements: Array, axis: Axis, operands: Sequence[Operand], inner_axes: Axes = ()
    ) -> None:
        super().__init__(axis, operands)
        self.group, self.elements = group, elements.astype(np.intp).reshape(axis.size, -1)
        self.inner_axes = inner_axes  # of the states or components, which `operands` have besides `axis`

    def build_arguments(self, layout: ParticleLayout, batch: Batch, is_tempered: bool) -> list[Operand]:
        """Return the arguments of `sample_values`: those of the initial distribution, if it `is_tempered`."""
        return self.lower_operands(layout, batch)

    @abstractmethod
    def sample_values(self, arguments: Sequence[Array], rng: Generator) -> Array:
        """Return encoded values by row, element and particle. `arguments` are by row, `inner_axes` and particle."""

    def build_latent_density(self, layout: ParticleLayout, batch: Batch) -> LogDensity:
        """Return the log density of the encoded values in the particles."""
        raise NotImplementedError  # the variable is never an ancestor of evidence

    def build_log_likelihood(self, layout: ParticleLayout, batch: Batch, values: Array) -> Operand:
        """Return the log density of the observed `values`."""
        raise NotImplementedError  # the variable can't be observed

    def perturb_values(self, values: Array, steps: Array, rng: Generator) -> Array:
        """Return a symmetric proposal, given random `steps` by row and particle."""
        is_integer = not self.group.support or self.group.support.is_integer
        if is_integer:
            steps = np.sign(steps) * np.ceil(abs(steps))
        return np.asarray(values + steps[:, None])

    def transport_values(self, values: Array, old: Sequence[Array], new: Sequence[Array]) -> tuple[Array, Array]:
        """Map `values` from the arguments `old` to about the same quantiles under `new`, with the log Jacobian.

        Exchanging `old` and `new` gives the inverse map.
        """
        return values, np.zeros((1, 1))

    def _build_stored_values(self, layout: ParticleLayout, batch: Batch, inner_axes: Axes = ()) -> Operand:
        elements = self.elements[batch.rows] if inner_axes else self.elements[batch.rows, 0]
        return layout.build_stored_value(self.group, make_constant(elements, (batch.axis, *inner_axes)))


class FiniteConditional(Conditional):
    """Its operand is a pmf. Tempering starts with a floor under each possible state, so that rare causes are found."""

    def build_arguments(self, layout: ParticleLayout, batch: Batch, is_tempered: bool) -> list[Operand]:
        [pmf], [state_axis] = self.lower_operands(layout, batch), self.inner_axes
        floor = _MIN_RELATIVE_PROBABILITY / state_axis.size
        if not is_tempered or infer_range(self.operands[0]).low >= floor:
            return [pmf]
        weights = broadcast_to(op("mul", op("lt", 0, pmf), op("max", pmf, floor)), self.inner_axes)
        return [op("div", weights, reduce_axis("add", weights, state_axis))]

    def sample_values(self, arguments: Sequence[Array], rng: Generator) -> Array:
        return sample_categorical(arguments[0], rng)[:, None]

    def build_latent_density(self, layout: ParticleLayout, batch: Batch) -> LogDensity:
        state = {self.inner_axes[0]: self._build_stored_values(layout, batch)}
        [initial_pmf], [pmf] = (self.build_arguments(layout, batch, is_tempered) for is_tempered in (True, False))
        initial = gather_dynamically(build_log_probability(initial_pmf), state)
        if infer_range(self.operands[0]).low >= _MIN_RELATIVE_PROBABILITY / self.group.state_count:
            return LogDensity(initial)
        log_ratio = op("sub", build_log_probability(pmf), build_log_probability(initial_pmf))
        return LogDensity(initial, gather_dynamically(log_ratio, state))

    def build_log_likelihood(self, layout: ParticleLayout, batch: Batch, values: Array) -> Operand:
        is_uniform = values.min() == values.max()
        state = int(values[0]) if is_uniform else make_constant(values, (batch.axis,))
        substitution = {**batch.substitution, self.inner_axes[0]: state}
        probability = layout.lower_expression(self.operands[0], substitution)
        logarithm = layout.build_encoded_logarithm(probability)
        return build_log_probability(probability) if logarithm is None else op("max", logarithm, -VIOLATION_PENALTY)

    def perturb_values(self, values: Array, steps: Array, rng: Generator) -> Array:
        return super().perturb_values(values, steps, rng) % self.group.state_count


class DensityConditional(Conditional):
    """Its operands are the arguments of `family`, the built-in `name`."""

    def __init__(
        self,
        group: VariableGroup,
        elements: Array,
        axis: Axis,
        operands: Sequence[Operand],
        name: str,
        family: DensityFamily,
    ) -> None:
        super().__init__(group, elements, axis, operands)
        assert group.support
        if group.support.low == 0 and not group.support.is_integer:
            self.encoding = Encoding.LOGIT if group.support.high == 1 else Encoding.LOG
        self._name, self._family = name, family
        # These are sampled and scored on the encoded scale, where a small shape does not underflow.
        self._is_gamma = name == "gamma" and self.encoding is Encoding.LOG
        self.is_beta = name == "beta" and self.encoding is Encoding.LOGIT

    def sample_values(self, arguments: Sequence[Array], rng: Generator) -> Array:
        if self._is_gamma:
            values = _sample_log_gamma(arguments[0], rng) - np.log(arguments[1])
        elif self.is_beta:
            values = _sample_log_gamma(arguments[0], rng) - _sample_log_gamma(arguments[1], rng)
        else:
            flattened = [argument.ravel() for argument in arguments]
            draws = self._family.sample_responses(flattened, np.ones(len(flattened[0])), rng)
            values = self.encoding.encode_values(draws.reshape(arguments[0].shape))
        return values[:, None]

    def build_latent_density(self, layout: ParticleLayout, batch: Batch) -> LogDensity:
        stored, arguments = self._build_stored_values(layout, batch), self.lower_operands(layout, batch)
        if self._is_gamma:
            shape, rate = arguments
            scaled = op("add", stored, op("log", rate))
            return LogDensity(op("sub", op("mul", shape, scaled), op("add", op("exp", scaled), op("lgamma", shape))))
        if self.encoding is Encoding.LOGIT:
            log_value, log_complement = map(self.encoding.build_logarithm, (stored, op("neg", stored)))
            if self.is_beta:
                a, b = arguments
                log_beta = op("sub", op("add", op("lgamma", a), op("lgamma", b)), op("lgamma", op("add", a, b)))
                return LogDensity(op("sub", op("add", op("mul", a, log_value), op("mul", b, log_complement)), log_beta))
            log_jacobian = op("add", log_value, log_complement)
        else:
            log_jacobian = stored if self.encoding is Encoding.LOG else 0
        return LogDensity(
            op("add", self._build_log_density(self.encoding.build_value(stored), arguments), log_jacobian)
        )

    def build_log_likelihood(self, layout: ParticleLayout, batch: Batch, values: Array) -> Operand:
        is_possible = make_constant(self._family.is_in_support(values, np.ones(len(values))), (batch.axis,))
        density = self._build_log_density(make_constant(values, (batch.axis,)), self.lower_operands(layout, batch))
        return make_select(is_possible, [-VIOLATION_PENALTY, op("max", density, -VIOLATION_PENALTY)])

    def transport_values(self, values: Array, old: Sequence[Array], new: Sequence[Array]) -> tuple[Array, Array]:
        if self.is_beta:  # the first shape sets the lower tail, and the second the upper one
            ratios = [_compute_log_gamma_scale(y) / _compute_log_gamma_scale(x) for x, y in zip(old, new, strict=True)]
            ratio = np.where(values[:, 0] < 0, *ratios)
            return values * ratio[:, None], np.log(ratio)
        if self._is_gamma:
            old, new = ([np.log(shape / rate), _compute_log_gamma_scale(shape)] for shape, rate in (old, new))
        elif self._name == "exponential" and self.encoding is Encoding.LOG:
            old, new = ([-np.log(rate), np.ones_like(rate)] for [rate] in (old, new))
        elif self._name not in ("normal", "student_t", "lognormal"):
            return super().transport_values(values, old, new)
        ratio = new[-1] / old[-1]
        return (new[-2] + ratio * (values[:, 0] - old[-2]))[:, None], np.log(ratio)

    def _build_log_density(self, value: Operand, arguments: Sequence[Operand]) -> Operand:
        """Return the log density at `value`, which may be outside the support of the family or of a component."""
        components = getattr(self._family, "components", None)
        if components is None:
            return _build_masked_density(self._family, value, arguments)
        terms, start = [], len(components)
        for component, is_selected in zip(components, arguments, strict=False):
            own = arguments[start : (start := start + len(component.parameters))]
            terms.append(op("mul_no_nan", is_selected, _build_masked_density(component, value, own)))
        return fold_op("add", terms)


class DirichletConditional(Conditional):
    """Its operand is the concentration of each component. The density is that of the additive log-ratios."""

    encoding = Encoding.LOG

    def sample_values(self, arguments: Sequence[Array], rng: Generator) -> Array:
        return _normalize_logarithms(_sample_log_gamma(arguments[0], rng))

    def build_latent_density(self, layout: ParticleLayout, batch: Batch) -> LogDensity:
        [concentration], [axis] = self.lower_operands(layout, batch), self.inner_axes
        stored = self._build_stored_values(layout, batch, self.inner_axes)
        terms = reduce_axis("add", op("sub", op("mul", concentration, stored), op("lgamma", concentration)), axis)
        return LogDensity(op("add", terms, op("lgamma", reduce_axis("add", concentration, axis))))

    def perturb_values(self, values: Array, steps: Array, rng: Generator) -> Array:
        component_count = values.shape[1]
        is_moved = np.arange(component_count)[:, None] == rng.integers(component_count, size=steps.shape)[:, None]
        return _normalize_logarithms(values + is_moved * steps[:, None])

    def transport_values(self, values: Array, old: Sequence[Array], new: Sequence[Array]) -> tuple[Array, Array]:
        """Scale each component's log-ratio to the largest one, which remains the largest."""
        log_ratios = values - values.max(1, keepdims=True)
        scales = _compute_log_gamma_scale(new[0]) / _compute_log_gamma_scale(old[0])
        return _normalize_logarithms(log_ratios * scales), (np.log(scales) * (log_ratios < 0)).sum(1)


class DeterministicConditional(Conditional):
    """Its operand is the value."""

    def sample_values(self, arguments: Sequence[Array], rng: Generator) -> Array:
        return arguments[0].reshape(len(arguments[0]), self.elements.shape[1], -1)


def build_log_probability(probability: Operand) -> Operand:
    """Return the logarithm of `probability`. The square root keeps the operand of `log` from seeming to underflow."""
    return apply_to_options(
        lambda p: op("max", op("mul", 2, op("log", op("sqrt", p))), -VIOLATION_PENALTY), probability
    )


def sample_categorical(weights: Array, rng: Generator) -> Array:
    """Return an index into the second dimension of `weights`, by inverting the distribution function."""
    totals = weights.cumsum(1)
    thresholds = (1 - rng.random(totals[:, -1].shape)) * totals[:, -1]
    return np.asarray((totals[:, :-1] < thresholds[:, None]).sum(1), float)


def _build_masked_density(family: DensityFamily, value: Operand, arguments: Sequence[Operand]) -> Operand:
    has_negative_values, has_large_values = family.is_in_support(np.array([-1.0, 2.0]), np.ones(2))
    conditions = [1 if has_negative_values else op("le", 0, value), 1 if has_large_values else op("le", value, 1)]
    return make_select(fold_op("and", conditions), [-VIOLATION_PENALTY, family.build_log_density(value, arguments)])


def _sample_log_gamma(shapes: Array, rng: Generator) -> Array:
    """Return logarithms of standard gamma draws. Gamma(a) is Gamma(a + 1) times U^(1/a) (Marsaglia & Tsang 2000)."""
    is_small = bool((shapes < 1).any())
    draws: Array = rng.standard_gamma(shapes + is_small)
    logarithms: Array = np.log(draws)
    return logarithms - rng.standard_exponential(shapes.shape) / shapes if is_small else logarithms


def _compute_log_gamma_scale(shapes: Array) -> Array:
    """Return about the standard deviation of the logarithm of a gamma variable."""
    return np.asarray(np.sqrt(shapes + 1) / shapes)


def _normalize_logarithms(logarithms: Array) -> Array:
    """Subtract the logarithm of the total. Its floor keeps components in order where they round to 1."""
    shifted: Array = logarithms - logarithms.max(1, keepdims=True)
    smaller: Array = np.where(shifted < 0, shifted, -np.inf)
    remainder: Array = np.exp(smaller).sum(1, keepdims=True) + ((shifted == 0).sum(1, keepdims=True) - 1)
    floor: Array = _MIN_LOG_TOTAL / (1 - smaller.max(1, keepdims=True))
    log_total: Array = np.maximum(np.log1p(remainder), floor)
    return np.asarray(shifted - log_total)
