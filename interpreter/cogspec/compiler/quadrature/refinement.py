"""Integrates over `beta` variables: sizes a rule for each row from its degree, and refines it to convergence.

A query is first elaborated on a small pilot rule, only to find its breakpoints and degrees. Rows of similar
degree then share a sequence of rules, and each row takes the first value that agrees with the one before.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cogspec.backend.executable import Executable
from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.quadrature.breakpoints import add_kink_breakpoints, get_moving_steps
from cogspec.compiler.quadrature.degree_analysis import DegreeAnalysis
from cogspec.compiler.quadrature.nodes import supports_gaussian_rule
from cogspec.compiler.quadrature.row_selection import select_rows
from cogspec.compiler.quadrature.rules import DENSITY_BY_LEVEL, DIFFUSE_CONCENTRATION
from cogspec.compiler.semantics.quadrature_types import BreakpointSearch, RuleOptions
from cogspec.compiler.semantics.scopes import Binding
from cogspec.errors import ConvergenceError, ResourceLimitError, SizeLimitError, Span, SpecError
from cogspec.ir.axes import Axes, Axis, count_elements, expand_to_axes, get_shape
from cogspec.ir.axis_mapping import make_index_substitution
from cogspec.ir.builder import (
    apply_op,
    broadcast_to,
    fold_op,
    guard_underflow,
    make_constant,
    make_guard,
    make_select,
    make_undefined,
    substitute_axes,
)
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.evaluator import (
    MAX_ELEMENTS,
    MAX_EXTENDED_RANGE_ELEMENTS,
    Schedule,
    evaluate_constants,
    make_array_size_error,
)
from cogspec.ir.node import (
    CARRIED,
    DEFERRED,
    INEXACT,
    MAY_BE_NAN,
    NON_CONSTANT,
    PARAMETRIC,
    SIGNED_WEIGHTS,
    UNVERIFIED_QUADRATURE,
    Node,
    Operand,
    get_axes,
    get_flags,
)
from cogspec.ir.nodes.elementwise import Identity
from cogspec.ir.range_analysis import assume_range, infer_range
from cogspec.ir.types import Array

RELATIVE_TOLERANCE = 1e-7
MAX_DEGREE = 1_000_000_000
MAX_TOTAL_ELEMENTS = 2_000_000_000  # in the largest table of one rule, over all the rows that use it

_ABSOLUTE_TOLERANCE = 1e-13  # of a sum that may cancel to 0
_SAFETY_FACTOR = 4  # under algebraic convergence, the error can exceed the difference between two levels
_MIN_DEGREE = 16
# For a concentrated prior and a diffuse one. Above these, the trapezoidal rule has about as few nodes.
_GAUSSIAN_DEGREE_THRESHOLDS = (128, 1024)
_GAUSSIAN_LEVEL_COUNTS = (4, 6)  # moving breakpoints add the degree of one variable to that of another
# A rule for 1/16 of the degree has a node within 2 standard deviations of any peak, so it cannot miss one.
_DEGREE_DIVISORS = (4, 16)
# For one variable and for several. A higher degree counts only if the current parameters have it.
_PROBE_DEGREE_THRESHOLDS = (2**22, 2**17)
_LOOP_DEGREE, _LOOP_LEVEL = 1024, 3  # inside a `fixpoint`, whose values are not known in advance
_SELECTION_THRESHOLD = 50_000  # elements: a smaller table is cheaper to compute for every row
_CHUNK_ELEMENTS = 1_000_000
_INTERIOR_PROBES = 6
_CORNER_DIMENSIONS = 5  # further parameters repeat the corners of these
_CORNER_LEVEL_COUNT = 5  # from this level on, a corner that does not converge no longer slows the other points
_CORNER_INSET = 1e-3  # of a parameter's range, as a degree is often infinite at a bound

type Elaborator = Callable[[Frame], Operand]
type RuleSet = dict[Binding | None, RuleOptions]  # None is for any variable that the analysis did not reach


class _Chunk(NamedTuple):
    """The flat indices of some `rows`, and the `axis` that they are gathered on. None keeps the row axes."""

    rows: Array
    axis: Axis | None


def refine_quadrature(frame: Frame, elaborate: Elaborator, span: Span, is_mean: bool) -> Operand:
    """Return the query that `elaborate` builds, undefined wherever its integrals do not converge.

    If `is_mean`, the value may have either sign. Errors are reported at `span`.
    """
    model, settings = frame.state, frame.context.settings
    if settings.quadrature_rules or settings.breakpoints:
        frame = frame.with_settings(quadrature_rules=frozenset(), breakpoints=frozenset())
    initial = elaborate(frame)
    if not isinstance(initial, Node) or not initial.flags & UNVERIFIED_QUADRATURE:
        return initial
    if initial not in model.integrals and model.make_unrefined_error:
        model.integrals[initial] = _mark_verified(make_guard(initial, 0, model.make_unrefined_error), initial)
    if initial not in model.integrals:
        while True:  # two variables that are compared take each other's breakpoints
            breakpoints = model.breakpoints
            pilot_frame = frame.with_settings(breakpoints=breakpoints)
            pilot = elaborate(pilot_frame)
            if not isinstance(pilot, Node) or not pilot.flags & UNVERIFIED_QUADRATURE:
                return pilot
            analysis = DegreeAnalysis(pilot, model.quadrature_nodes)
            add_kink_breakpoints(frame, analysis.kinks)
            if breakpoints == model.breakpoints:
                break
        result: Operand = pilot  # inference may have removed every `beta` variable, as when the evidence is false
        if analysis.degrees:
            result = _Refinement(pilot_frame, elaborate, pilot, analysis, span, is_mean).refine_rules()
        if pilot.flags & SIGNED_WEIGHTS and not is_mean:
            result = apply_op("min", apply_op("max", result, 0), 1)
        model.integrals[initial] = _mark_verified(broadcast_to(result, pilot.axes), pilot)
    return model.integrals[initial]


class _Refinement:
    """The refinement of one query, whose rows are numbered along the axes of `pilot`."""

    def __init__(
        self, frame: Frame, elaborate: Elaborator, pilot: Node, analysis: DegreeAnalysis, span: Span, is_mean: bool
    ) -> None:
        self._frame, self._elaborate, self._analysis = frame, elaborate, analysis
        if count_elements(pilot.axes) > MAX_ELEMENTS:
            raise make_array_size_error(count_elements(pilot.axes))
        self._row_axes, self._flags = pilot.axes, pilot.flags
        self._absolute_tolerance = _ABSOLUTE_TOLERANCE if is_mean or pilot.flags & SIGNED_WEIGHTS else 0
        self._search = BreakpointSearch(pilot.axes)
        if analysis.may_have_moving_kinks or get_moving_steps(frame).is_present:
            rules = frozenset([(None, RuleOptions(0, 0, search=self._search))])
            elaborate(frame.with_settings(quadrature_rules=rules))
        self._search.is_complete = True
        self._make_error = partial(_make_convergence_error, span)
        self._integrals: dict[frozenset[tuple[Binding | None, RuleOptions]], Operand | None] = {}
        self._results: list[Operand] = [make_undefined(partial(_make_size_error, span))]
        self._result_index = np.zeros(count_elements(pilot.axes), int)  # of each row, in `_results`

    def refine_rules(self) -> Operand:
        """Refine each group of rows of equal degree, and return the results in their rows."""
        variables = list(self._analysis.degrees)
        estimates = np.stack([self._estimate_degrees(degree) for degree in self._analysis.degrees.values()], -1)
        distinct, codes = np.unique(estimates[:, 0], axis=0, return_inverse=True)
        for code in range(len(distinct)):
            rows = np.flatnonzero(codes == code)
            degree_sets = [tuple(degrees) for degrees in estimates[rows].max(0).tolist()]
            candidates = [(degrees, 1) for degrees in degree_sets]
            candidates += [(degree_sets[-1], divisor) for divisor in _DEGREE_DIVISORS]
            for degrees, divisor in dict.fromkeys(candidates):
                for rule_sets in self._list_sequences(dict(zip(variables, degrees, strict=True)), divisor):
                    if len(rows):
                        rows = self._refine_rows(rows, rule_sets)
                rows = rows[self._result_index[rows] == 0]  # a coarser rule helps only where none has fitted
        return make_select(self._make_row_constant(self._result_index), self._results)

    def _estimate_degrees(self, degree: Operand) -> Array:
        """Return each row's `degree` as powers of 2: over all probes, over interior ones, and at present."""
        if get_flags(degree) & CARRIED:
            return np.full((len(self._result_index), 3), _LOOP_DEGREE)
        values = np.nan_to_num(_evaluate_at_probes(self._frame, degree, includes_corners=True))
        threshold = _PROBE_DEGREE_THRESHOLDS[len(self._analysis.degrees) > 1]
        values[..., 1:][values[..., 1:] > threshold] = 0
        maxima = np.stack([values[..., :count].max(-1) for count in (None, 1 + _INTERIOR_PROBES, 1)], -1)
        exponents = np.ceil(np.log2(np.clip(maxima, _MIN_DEGREE, 2 * MAX_DEGREE)))
        return self._broadcast_to_rows(2 ** exponents.astype(int), get_axes(degree))

    def _list_sequences(self, degrees: dict[Binding, int], divisor: int) -> Iterator[list[RuleSet]]:
        """Yield sequences of ever denser rules for `degrees` over `divisor`, the cheapest first."""
        trapezoidal: RuleSet = {None: RuleOptions(_MIN_DEGREE, 0)}
        gaussian: RuleSet = {}
        has_breakpoints = {variable for variable, _ in self._frame.context.settings.breakpoints}
        for variable, degree in degrees.items():
            priors = self._analysis.constant_shapes[variable]
            concentration = max(sum(shapes or ()) for shapes in priors)
            if max(degree / 2, concentration) > MAX_DEGREE:
                return
            is_diffuse = concentration <= DIFFUSE_CONCENTRATION
            total_degree = 2 ** math.ceil(math.log2(degree + concentration * (not is_diffuse)))
            trapezoidal[variable] = RuleOptions(total_degree // divisor, 0)
            # For a concentrated prior, only an exact rule has nodes wherever the posterior may be.
            gaussian_degree = max(degree // divisor, 4) if is_diffuse else degree
            if (
                gaussian_degree <= _GAUSSIAN_DEGREE_THRESHOLDS[is_diffuse]
                and variable not in has_breakpoints
                and all(shapes and supports_gaussian_rule(shapes) for shapes in priors)
            ):
                gaussian[variable] = RuleOptions(gaussian_degree, 0, is_gaussian=True)
        if self._flags & SIGNED_WEIGHTS:  # sinc quadrature needs equal nodes, at twice the degree
            shared_degree = 2 * max(options.degree for options in trapezoidal.values())
            trapezoidal, gaussian = {None: RuleOptions(shared_degree, 0)}, {}
        levels = range(len(DENSITY_BY_LEVEL))
        searches = [self._search] * self._search.has_boundaries + [None] * (not self._search.has_steps)
        for search in searches:
            trapezoidal[None] = trapezoidal[None]._replace(search=search)
            if self._flags & CARRIED:
                yield _set_levels(trapezoidal, levels[_LOOP_LEVEL - 1 : _LOOP_LEVEL + 1])
                return
            # Parameters may bring a singularity near an endpoint, and one dimension can afford nodes for that.
            if gaussian and (search or not (self._flags & PARAMETRIC and len(degrees) == 1)):
                yield _set_levels(trapezoidal | gaussian, levels[: _GAUSSIAN_LEVEL_COUNTS[bool(search)]])
            yield _set_levels(trapezoidal, levels)

    def _refine_rows(self, rows: Array, rule_sets: list[RuleSet]) -> Array:
        """Record a result for `rows` from each pair of `rule_sets`. Return the rows that do not converge."""
        for coarse_rules, fine_rules in pairwise(rule_sets):
            fine = self._elaborate_integral(fine_rules)
            if fine is None or not (chunks := self._split_rows(fine, rows)):
                break
            coarse = self._elaborate_integral(coarse_rules)
            assert coarse is not None
            rows = np.concatenate([self._check_chunk(chunk, coarse, fine, fine_rules) for chunk in chunks])
            if not len(rows):
                break
        return rows

    def _elaborate_integral(self, rules: RuleSet) -> Operand | None:
        """Return the query under `rules`, or None if a table is too large to elaborate."""
        key = frozenset(rules.items())
        if key not in self._integrals:
            try:
                self._integrals[key] = self._elaborate(self._frame.with_settings(quadrature_rules=key))
            except ResourceLimitError:
                raise
            except SpecError:  # the pilot has raised every error that does not depend on the size
                self._integrals[key] = None
        return self._integrals[key]

    def _split_rows(self, integral: Operand, rows: Array) -> list[_Chunk]:
        """Split `rows` into chunks whose tables in `integral` fit the limits. Return none if that fails."""
        full_size = _measure_largest_table(integral)
        is_most_rows = 2 * len(rows) > len(self._result_index)
        if full_size <= (MAX_EXTENDED_RANGE_ELEMENTS if is_most_rows else _SELECTION_THRESHOLD):
            return [_Chunk(rows, None)]
        if not self._row_axes:
            return []
        row_size = _measure_largest_table(self._select_chunk(integral, _make_chunk(rows[:1])))
        if row_size > MAX_EXTENDED_RANGE_ELEMENTS or row_size * len(rows) > MAX_TOTAL_ELEMENTS:
            return [_Chunk(rows, None)] if full_size <= MAX_EXTENDED_RANGE_ELEMENTS else []
        length = max(1, int(_CHUNK_ELEMENTS // row_size))
        return [_make_chunk(rows[start : start + length]) for start in range(0, len(rows), length)]

    def _select_chunk(self, operand: Operand, chunk: _Chunk) -> Operand:
        if chunk.axis is None:
            return operand
        return select_rows(operand, make_index_substitution(chunk.rows, self._row_axes, (chunk.axis,)))

    def _build_degree_check(self, rules: RuleSet) -> Operand:
        """Return the condition that `rules` can miss no peak, for degrees that depend on parameters."""
        conditions = []
        for variable, degree in self._analysis.degrees.items():
            if get_flags(degree) & NON_CONSTANT:
                options = rules.get(variable, rules[None])
                resolved_degree = options.degree * DENSITY_BY_LEVEL[options.level] ** 2
                conditions.append(apply_op("le", degree, resolved_degree * _DEGREE_DIVISORS[-1]))
        return fold_op("and", conditions)

    def _check_chunk(self, chunk: _Chunk, coarse: Operand, fine: Operand, rules: RuleSet) -> Array:
        """Record `fine` for `chunk`, guarded by agreement with `coarse`. Return the rows that disagree."""
        coarse, fine = self._select_chunk(coarse, chunk), self._select_chunk(fine, chunk)
        tolerance = apply_op("mul", RELATIVE_TOLERANCE / _SAFETY_FACTOR, apply_op("abs", fine))
        tolerance = apply_op("add", tolerance, self._absolute_tolerance)
        error = apply_op("abs", apply_op("sub", fine, coarse))
        result = apply_op("guard", fine, apply_op("le", error, tolerance), make_error=self._make_error)
        if not self._flags & NON_CONSTANT:
            evaluate_constants([coarse, fine])  # cached for the next level and for the result
        is_converged = np.ones((len(chunk.rows), 1))
        if not self._flags & CARRIED:
            # Two values that underflow to 0 agree in float64, though their logarithm may be needed.
            condition = apply_op("le", error, guard_underflow(tolerance))
            condition = broadcast_to(condition, (chunk.axis,) if chunk.axis else ())
            is_converged = _evaluate_at_probes(self._frame, condition, rules[None].level < _CORNER_LEVEL_COUNT)
            if not chunk.axis:
                is_converged = self._broadcast_to_rows(is_converged, get_axes(condition))[chunk.rows]
        if not self._flags & NON_CONSTANT and (is_converged == 1).all():
            result = fine
        if chunk.axis:
            indices = np.zeros(len(self._result_index))
            indices[chunk.rows] = np.arange(len(chunk.rows))
            result = substitute_axes(result, {chunk.axis: self._make_row_constant(indices)})
        self._result_index[chunk.rows] = len(self._results)
        self._results.append(make_guard(result, self._build_degree_check(rules), self._make_error))
        unconverged_rows = np.asarray(chunk.rows[(is_converged == 0).any(1)])
        if not self._flags & NON_CONSTANT and len(unconverged_rows):  # their error then needs no second evaluation
            self._result_index[unconverged_rows] = len(self._results)
            self._results.append(make_undefined(self._make_error))
        return unconverged_rows

    def _make_row_constant(self, values: Array) -> Operand:
        return make_constant(values.reshape(get_shape(self._row_axes)), self._row_axes)

    def _broadcast_to_rows(self, values: Array, axes: Axes) -> Array:
        """Return `values`, which has `axes` and a last dimension, with one row for each row of the query."""
        shape = *get_shape(self._row_axes), values.shape[-1]
        return np.broadcast_to(expand_to_axes(values, axes, self._row_axes), shape).reshape(-1, values.shape[-1])


def _set_levels(rules: RuleSet, levels: range) -> list[RuleSet]:
    return [{variable: options._replace(level=level) for variable, options in rules.items()} for level in levels]


def _make_chunk(rows: Array) -> _Chunk:
    return _Chunk(rows, Axis("row", len(rows)))


def _measure_largest_table(integral: Operand) -> float:
    """Return the element count of the largest product in `integral`, or infinity if it cannot be planned."""
    try:
        return Schedule(
            resolve_queries([integral]), lambda node: not node.flags & UNVERIFIED_QUADRATURE
        ).get_max_product_size()
    except SpecError:
        return math.inf


def _evaluate_at_probes(frame: Frame, operand: Operand, includes_corners: bool) -> Array:
    """Evaluate `operand` at the current parameters, at interior points, and optionally near corners.

    A sweep or a fit uses one rule at every point, so the rule must suit the whole box of parameters.
    """
    program = Executable([operand])
    corner_count = includes_corners * 2 ** min(len(program.parameters), _CORNER_DIMENSIONS)
    points: dict[Node, Array] = {}
    for index, parameter in enumerate(program.parameters):
        low, high, _ = infer_range(parameter)
        interior = np.roll([0.03, 0.999, *np.arange(2, _INTERIOR_PROBES) * math.sqrt(index + 2.5) % 1], index)
        corners = np.where(np.arange(corner_count) >> index % _CORNER_DIMENSIONS & 1, 1 - _CORNER_INSET, _CORNER_INSET)
        source = frame.state.posterior_inputs.get(parameter)
        value = frame.state.get_parameter_value(source.parameter_name if source else parameter.name)
        values = np.append(value, low + (high - low) * np.append(interior, corners))
        points[parameter] = np.broadcast_to(values, (*get_shape(parameter.axes), len(values)))
    [result] = program(points, 1 + _INTERIOR_PROBES + corner_count if get_flags(operand) & PARAMETRIC else 1)
    return result


def _mark_verified(result: Operand, pilot: Node) -> Node:
    """Return a new identity node over `result`, which hides its quadrature nodes from enclosing queries."""
    flags = (get_flags(result) | pilot.flags) & ~(UNVERIFIED_QUADRATURE | SIGNED_WEIGHTS) | INEXACT | MAY_BE_NAN
    flags = flags & ~DEFERRED | get_flags(result) & DEFERRED
    return assume_range(Identity((result,), get_axes(result), flags), infer_range(pilot))


def _make_size_error(span: Span) -> SpecError:
    return SizeLimitError(
        span,
        f"the integral over `beta` variables needs more nodes than the limits allow, "
        f"to reach an accuracy of {RELATIVE_TOLERANCE:g}",
        "Use fewer `beta` variables in one expression, fewer trials, or `estimate` in place of `query`.",
    )


def _make_convergence_error(span: Span) -> SpecError:
    return ConvergenceError(
        span,
        f"the integral over a `beta` variable does not reach an accuracy of {RELATIVE_TOLERANCE:g}",
        "Check that it is finite. Use fewer `beta` variables together, a `uniform` over a `grid`, or `estimate`.",
    )
