"""Decides a claim for all parameter values strictly inside their bounds.

A claim is proved when exact arithmetic shows that every case in which it is false or undefined is empty.
It is refuted when it is false at a point, either sampled or found in such a case. Interval arithmetic checks
that point on the scalar IR, independently of the algebra that found it.
"""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from random import Random
from typing import Literal, NamedTuple

from cogspec.analysis.symbolic.budget import Bounds, Budget, BudgetExceededError
from cogspec.analysis.symbolic.prover.bernstein import UnitCube
from cogspec.analysis.symbolic.prover.case_split import count_variables, find_failing_cases
from cogspec.analysis.symbolic.prover.interval_arithmetic import IntervalEvaluator
from cogspec.analysis.symbolic.prover.subdivision import RegionSearch
from cogspec.ir.scalar.nodes import Scalar, sort_scalar_nodes

MAX_STEPS = 4_000_000

_SAMPLE_COUNT = 60
_SAMPLING_STEPS = 300_000
_ROUNDING_STEPS = 1_000_000
_POINTS_PER_CASE = 8

type _Assignment = dict[str, Fraction]


class Verdict(NamedTuple):
    verdict: Literal["proved", "refuted", "undecided"]
    counterexample: _Assignment | None = None
    reason: str | None = None  # a clause that explains an undecided verdict


def prove_claims(claims: list[Scalar], assumptions: list[Scalar], bounds: Bounds) -> Verdict:
    """Decide whether each of `claims` holds wherever the corresponding element of `assumptions` does.

    A counterexample assigns every parameter that a row reads. Unsatisfiable assumptions prove nothing.
    """
    prover = _Prover(list(dict.fromkeys(zip(claims, assumptions, strict=True))), bounds, Budget(MAX_STEPS))
    unrepresentable = None  # a counterexample that is not one after rounding to float64
    try:
        for assignment in prover.find_counterexamples():
            if (rounded := prover.round_counterexample(assignment)) is not None:
                return Verdict("refuted", rounded)
            unrepresentable = unrepresentable or assignment
    except BudgetExceededError as error:
        prover.incomplete_reason = prover.incomplete_reason or str(error)
    if unrepresentable is not None:
        return Verdict("refuted", unrepresentable)
    if reason := prover.undefined_reason or prover.incomplete_reason:
        return Verdict("undecided", reason=reason)
    if prover.is_vacuous():
        return Verdict("undecided", reason="no parameter values satisfy its assumption")
    return Verdict("proved")


def is_implied(claim: Scalar, assumption: Scalar, bounds: Bounds, budget: Budget) -> bool:
    """Return whether `claim` is proved, within `budget`, from `assumption` and `bounds`."""
    with suppress(BudgetExceededError):
        prover = _Prover([(claim, assumption)], bounds, budget)
        return next(prover.find_failing_points(claim, assumption), None) is None
    return False


class _Prover:
    def __init__(self, rows: list[tuple[Scalar, Scalar]], bounds: Bounds, budget: Budget) -> None:
        self.rows = rows
        self.nodes = sort_scalar_nodes([scalar for row in rows for scalar in row])
        used_names = {node.name for node in self.nodes if node.op == "parameter"}
        self.bounds = {name: interval for name, interval in bounds.items() if name in used_names}
        self.cube = UnitCube(count_variables(self.nodes), budget)
        self.undefined_reason = self.incomplete_reason = ""

    def find_counterexamples(self) -> Iterator[_Assignment]:
        """Yield counterexamples. The claims hold if there are none and `incomplete_reason` stays empty."""
        with suppress(BudgetExceededError):
            budget = Budget(_SAMPLING_STEPS)
            yield from (sample for sample in self._draw_samples() if self._is_counterexample(sample, budget))
        for claim, assumption in self.rows:
            for point in self.find_failing_points(claim, assumption):
                if self._is_counterexample(assignment := self._scale_to_bounds(point), self.cube.budget):
                    yield assignment
                self.incomplete_reason = "the prover cannot bound its non-polynomial functions tightly enough"

    def round_counterexample(self, assignment: _Assignment) -> _Assignment | None:
        """Round `assignment` to the fewest digits at which it is a counterexample, also in float64."""
        with suppress(BudgetExceededError, OverflowError):
            budget = Budget(_ROUNDING_STEPS)
            for digits in range(1, 18):
                rounded = {name: Fraction(f"{float(value):.{digits}g}") for name, value in assignment.items()}
                floats = {name: Fraction(float(value)) for name, value in rounded.items()}
                if self._is_counterexample(rounded, budget) and self._is_counterexample(floats, budget):
                    return rounded
        return None

    def is_vacuous(self) -> bool:
        with suppress(BudgetExceededError):
            assumptions = dict.fromkeys(assumption for _, assumption in self.rows)
            return all(next(self.find_failing_points(0, assumption), None) is None for assumption in assumptions)
        return False

    def find_failing_points(self, claim: Scalar, assumption: Scalar) -> Iterator[list[Fraction]]:
        """Yield at least one point of the unit cube from each nonempty case in which `claim` fails."""
        for signs in find_failing_cases(claim, assumption, self.bounds, self.cube):
            points = (point for point in RegionSearch(self.cube).find_points(signs) if point is not None)
            for point in islice(points, _POINTS_PER_CASE):
                yield [point[index] for index in range(len(self.bounds))]

    def _draw_samples(self) -> Iterator[_Assignment]:
        """Yield random assignments. Half of the values are near a bound, where claims fail most often."""
        rng = Random(0)
        for _ in range(_SAMPLE_COUNT):
            values = [rng.choice([1, 999]) if rng.random() < 0.5 else rng.randint(1, 999) for _ in self.bounds]
            yield self._scale_to_bounds([Fraction(value, 1000) for value in values])

    def _scale_to_bounds(self, point: list[Fraction]) -> _Assignment:
        coordinates = zip(self.bounds.items(), point, strict=True)
        return {name: low + (high - low) * coordinate for (name, (low, high)), coordinate in coordinates}

    def _is_counterexample(self, assignment: _Assignment, budget: Budget) -> bool:
        for name, (low, high) in self.bounds.items():
            if not (low < assignment[name] < high or low == assignment[name] == high):
                return False
        evaluator = IntervalEvaluator(self.nodes, assignment, budget)
        outcomes = {
            (evaluator.get_truth_value(assumption), evaluator.get_truth_value(claim)) for claim, assumption in self.rows
        }
        is_undefined = any(assumed is None or assumed and holds is None for assumed, holds in outcomes)
        if is_undefined and evaluator.is_exact and not self.undefined_reason:
            values = ", ".join(f"{name} = {float(value):.6g}" for name, value in assignment.items())
            self.undefined_reason = f"it is undefined at {values}" if values else "it is undefined"
        return (True, False) in outcomes
