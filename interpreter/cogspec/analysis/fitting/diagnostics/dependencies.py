"""What a fit's predictions depend on: responses, other fits' estimates, and other participants' rows.

Elaboration folds data into constants, so the IR does not record where a value came from. Each dependency is
found by perturbation instead: change an input, elaborate the fit again, and compare its predictions. That
covers every route, including `let`, joins, `by` and a second `table` on the same file.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from numpy.random import default_rng

from cogspec.analysis.fitting.diagnostics.perturbation import Perturbation, PerturbedFiles, copy_row_selection
from cogspec.analysis.fitting.objective import Objective, transpose_to_axes
from cogspec.analysis.fitting.row_deduplication import find_parametric_nodes
from cogspec.backend.cost_model import measure_cost
from cogspec.backend.executable import Executable
from cogspec.compiler.fit_statements import find_response_columns
from cogspec.compiler.likelihood import Likelihood, elaborate_predictions
from cogspec.compiler.lookup import find_declarations
from cogspec.compiler.model import Model
from cogspec.compiler.semantics.long_tables import LongTable
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.data.participant_columns import is_participant_column
from cogspec.errors import DataError, SpecError
from cogspec.ir.axes import Axes, Axis, remove_axes
from cogspec.ir.axis_mapping import rank_within_groups
from cogspec.ir.node import Node
from cogspec.ir.types import Array
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse_expression

_PROBE_COUNT = 3  # parameter vectors at which predictions are compared
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_MIN_CUT_COUNT = 6
_CUT_BUDGET = 20_000  # elaboration steps
_CALLS_PER_STEP = 4  # of the evaluator, which makes a scan cost about as many steps as if it were unrolled

type EstimatesByFit = Mapping[str, Mapping[str, Array]]
type ModelFactory = Callable[[SourceLoader, EstimatesByFit], Model]


class ResponseDependence(IntEnum):
    """Which scored responses reach the prediction for a row, in increasing order of severity."""

    NONE = 0
    EARLIER_ROWS = 1
    OWN_OR_LATER_ROWS = 2
    REUSED_ESTIMATES = 3


class ReusedEstimate(NamedTuple):
    fit_name: str
    parameter_name: str
    group_index: int
    observation_count: int  # of the group that it was estimated from


class Source(NamedTuple):
    """A fit that `with FIT` names."""

    objective: Objective
    observation_counts: Array  # by group
    dependencies: Dependencies


class _Snapshot(NamedTuple):
    """Each array has an entry for each scored row."""

    predictions: Array
    responses: Array


class Dependencies:
    """The dependencies of the predictions of `likelihood` in `rows`, which default to the scored rows.

    Unless `is_exhaustive`, the order of dependence on responses is tested at only `_MIN_CUT_COUNT` trials.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        create_model: ModelFactory,
        sources: Sequence[Source],
        rows: Array | None = None,
        is_exhaustive: bool = True,
    ) -> None:
        self._likelihood, self._create_model, self.sources = likelihood, create_model, sources
        self._cut_budget = _CUT_BUDGET if is_exhaustive else 0
        self._files, self._rows = (
            PerturbedFiles(likelihood.model.files),
            likelihood.scored_rows if rows is None else rows,
        )
        table, grouping = likelihood.statement.table, likelihood.statement.grouping
        self._declared_table = table.wide if isinstance(table, LongTable) else table
        self._groups = grouping.groups.codes[self._rows] if grouping else np.zeros(len(self._rows), np.intp)

    @cached_property
    def response_dependence(self) -> ResponseDependence:
        """The least dependence among the columns of the response.

        In `(d.choice = d.stimulus) ~ ...`, `stimulus` is a predictor as long as `choice` is not read too.
        In a wide table, every column holds responses, so the greatest dependence applies.
        """
        model = self._create_model(self._files, {})
        copy_row_selection(model, self._declared_table)
        columns = find_response_columns(model, self._likelihood.statement.node)
        select = max if isinstance(self._likelihood.statement.table, LongTable) else min
        return select(map(self._classify_column, columns), default=ResponseDependence.NONE)

    @cached_property
    def reused_estimates(self) -> dict[int, set[ReusedEstimate]]:
        """The estimates of other fits that the predictions depend on, by the index of each own group."""
        reused: dict[int, set[ReusedEstimate]] = defaultdict(set)
        for source in self.sources:
            inherited = set[ReusedEstimate]().union(*source.dependencies.reused_estimates.values())
            fit_name, counts = source.objective.likelihood.statement.name, source.observation_counts
            independent_names = set(source.objective.likelihood.independent_names)
            for index, name in enumerate(source.objective.parameter_names):
                if name not in independent_names:
                    continue
                is_shared = name in source.objective.likelihood.shared_names
                for group, source_group in self._find_dependent_groups(source, index):
                    origin = (0, int(counts.sum())) if is_shared else (source_group, int(counts[source_group]))
                    reused[group].add(ReusedEstimate(fit_name, name, *origin))
                    reused[group] |= inherited
        return dict(reused)

    @cached_property
    def carry_over_column(self) -> str | None:
        """A participant column that would change the predictions if it were added to `by`.

        The candidates have a conventional name or, if this fit has no `by`, are in the `by` of another.
        Without a conventional name, the file is a candidate too.
        """
        statement = self._likelihood.statement
        table, span = statement.table, statement.node.span
        grouping_names = {
            key.name.text
            for binding in find_declarations(self._likelihood.model, ast.Fit).values()
            if not statement.grouping
            for key in binding.node.by
            if isinstance(key, ast.Member)
        }
        owner, header = ast.Name(span, table.name), table.data.header
        candidates: list[tuple[str, ast.Expression, Array]] = [
            (name, ast.Member(span, owner, ast.Name(span, name)), table.data.parse_column(index).column[1])
            for index, name in enumerate(header)
            if is_participant_column(name) or name.casefold() == "id" or name in grouping_names
        ]
        if not any(map(is_participant_column, header)) and (codes := table.data.get_file_codes()) is not None:
            text = f"filename({table.name})"
            candidates.append((text, parse_expression(make_source("<expression>", text)), codes))
        for name, column, codes in candidates:
            try:
                pairs = self._groups * table.axis.size + codes[self._rows]
                if len(set(pairs.tolist())) in (len(set(self._groups.tolist())), len(pairs)):
                    continue  # each group is one participant, or the column identifies rows
                snapshot = self._take_snapshot(self._files, {}, (column,))
            except SpecError:
                continue  # the model is not defined for one participant's rows alone
            # The last feature is the group, which differs by construction.
            if _find_changed_rows(self._baseline.predictions[:, :-1], snapshot.predictions[:, :-1]).any():
                return str(name)
        return None

    def _classify_column(self, column: int) -> ResponseDependence:
        """Return how the predictions depend on the scored cells of the response column at index `column`."""
        data, rng = self._likelihood.statement.table.data, default_rng(0)
        cells, codes = data.read_column(column)
        observed = np.unique(codes[self._rows])
        if len(observed) == 1:
            observed, cells = np.append(observed, len(cells)), (*cells, int(cells[observed[0]] == 0))

        def perturb_rows(is_perturbed: Array) -> SourceLoader:
            rows = self._rows[is_perturbed]
            offsets = rng.integers(1, len(observed), len(rows))
            new_codes = observed[(np.searchsorted(observed, codes[rows]) + offsets) % len(observed)]
            return PerturbedFiles(self._files, Perturbation(data, column, rows, cells, new_codes))

        # Changing every response can leave a mean as it was, so two subsets are changed too.
        ranks = rank_within_groups(self._groups)
        variants = [perturb_rows(mask) for mask in (ranks >= 0, ranks == 0, rng.random(len(ranks)) < 0.5)]
        if any(map(self._changes_reused_estimates, variants)):
            return ResponseDependence.REUSED_ESTIMATES
        is_dependent = np.any([self._find_changed_predictions(files) for files in variants], axis=0)
        if not is_dependent.any():
            return ResponseDependence.NONE

        # A cut tests that no row up to a rank in its group depends on a row from that rank on.
        first_cut, *other_cuts = np.unique(ranks[is_dependent]).tolist()
        call_count = measure_cost(find_parametric_nodes(self._likelihood.arguments)).call_count
        cost = self._likelihood.model.step_count + call_count // _CALLS_PER_STEP + len(codes) // 20 + 20
        for cut in [first_cut, *rng.permutation(other_cuts)][: max(_MIN_CUT_COUNT, self._cut_budget // cost)]:
            for mask in (ranks >= cut, ranks == cut):
                if self._find_changed_predictions(perturb_rows(mask))[ranks <= cut].any():
                    return ResponseDependence.OWN_OR_LATER_ROWS
        return ResponseDependence.EARLIER_ROWS

    def _changes_reused_estimates(self, files: SourceLoader) -> bool:
        """Return whether `files` changes the likelihood of any fit whose estimates are reused."""
        names = {estimate.fit_name for group in self.reused_estimates.values() for estimate in group}
        return any(
            source.dependencies._changes_likelihood(files)
            for source in self.sources
            if source.objective.likelihood.statement.name in names
        )

    def _changes_likelihood(self, files: SourceLoader) -> bool:
        try:
            snapshot = self._take_snapshot(files, {})
        except SpecError:
            return True
        is_changed = any(_find_changed_rows(*pair).any() for pair in zip(self._baseline, snapshot, strict=True))
        return is_changed or self._changes_reused_estimates(files)

    def _find_dependent_groups(self, source: Source, parameter_index: int) -> Iterator[tuple[int, int]]:
        """Yield each (own group, group of `source`) that the parameter at `parameter_index` links."""
        objective, statement = source.objective, source.objective.likelihood.statement
        is_fitted = objective.row_counts > 0

        def predict_perturbed(is_perturbed: Array, fraction: float) -> Array:
            # The other estimates take an interior value, since one at 0 could cancel this parameter.
            fractions = np.full((len(is_fitted), len(objective.parameter_names)), 1 / _GOLDEN_RATIO)
            fractions[is_perturbed, parameter_index], fractions[~is_fitted] = fraction, np.nan
            estimates = objective.lower + fractions * (objective.upper - objective.lower)
            overrides = {statement.name: dict(zip(objective.parameter_names, estimates.T, strict=True))}
            return self._take_snapshot(self._files, overrides).predictions

        def find_dependent_rows(is_perturbed: Array) -> Array:
            try:
                low, high = predict_perturbed(is_perturbed, 0.02), predict_perturbed(is_perturbed, 0.99)
            except SpecError:
                return np.ones(len(self._rows), bool)
            return np.asarray(_find_changed_rows(low, high) | np.isnan(low[:, :-1]).all(axis=1))

        is_dependent = find_dependent_rows(is_fitted)
        groups = self._groups[is_dependent].tolist()
        if groups and statement.grouping and statement.table.data is self._likelihood.statement.table.data:
            # Usually each row reads its own group's estimate. Test that on the unread and the odd groups.
            codes = statement.grouping.groups.codes[self._rows]
            indices = np.arange(len(is_fitted))
            is_tested = ~np.isin(indices, codes[is_dependent]) | (indices % 2 == 1)
            if is_tested[codes[find_dependent_rows(is_tested)]].all():
                yield from set(zip(groups, codes[is_dependent].tolist(), strict=True))
                return
        for group in set(groups):
            yield from ((group, source_group) for source_group in np.flatnonzero(is_fitted).tolist())

    def _find_changed_predictions(self, files: SourceLoader) -> Array:
        """Flag the scored rows whose predictions change. An elaboration error counts as a change in all."""
        baseline = self._baseline
        try:
            return _find_changed_rows(baseline.predictions, self._take_snapshot(files, {}).predictions)
        except SpecError:
            return np.ones(len(self._rows), bool)

    @cached_property
    def _baseline(self) -> _Snapshot:
        return self._take_snapshot(self._files, {})

    def _take_snapshot(
        self, files: SourceLoader, estimates: EstimatesByFit, extra_by: tuple[ast.Expression, ...] = ()
    ) -> _Snapshot:
        model = self._create_model(files, estimates)
        copy_row_selection(model, self._declared_table)
        binding = get_fit_binding(model, self._likelihood.statement.name)
        statement, arguments, responses = elaborate_predictions(model, binding, extra_by)
        if len(responses) != len(self._likelihood.responses):
            raise DataError(statement.span, "the number of rows depends on the perturbed input")
        # An additive recurrence (Weyl sequence) gives interior points with no two coordinates equal.
        indices = np.arange(1, len(model.parameters) * _PROBE_COUNT + 1).reshape(-1, _PROBE_COUNT)
        fractions = 0.05 + 0.9 * (indices * _GOLDEN_RATIO % 1)
        points: dict[Node, Array] = {}
        for (name, (_, declared)), fraction in zip(model.parameters.items(), fractions, strict=True):
            values = float(declared.low) + fraction * (float(declared.high) - float(declared.low))
            # Wide bounds can saturate the predictions, so one probe stays near the declared value.
            values[0] = 0.99 * model.get_parameter_value(name) + 0.01 * values[0]
            points[declared.node] = values
        arrays = Executable(arguments)(points, _PROBE_COUNT)
        features = [
            transpose_to_axes(array, node, _order_axes(node, statement.table.axis)).reshape(len(responses), -1)
            for array, node in zip(arrays, arguments, strict=True)
        ]
        # The group selects the estimates, so it is a part of the prediction.
        groups = statement.grouping.groups.codes if statement.grouping else np.zeros(len(responses))
        return _Snapshot(np.column_stack([*features, groups])[self._rows], responses[self._rows, None])


def get_fit_binding(model: Model, name: str) -> Binding:
    binding = model.main.names[name]
    assert isinstance(binding, Binding)
    return binding


def _order_axes(node: Node, row_axis: Axis) -> Axes:
    return row_axis, *remove_axes(node.axes, (row_axis,))


def _find_changed_rows(expected: Array, actual: Array) -> Array:
    if expected.shape != actual.shape:
        return np.ones(len(expected), bool)
    return np.asarray(~np.isclose(expected, actual, rtol=1e-9, atol=1e-12, equal_nan=True).all(axis=1))
