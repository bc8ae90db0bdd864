"""Charts a fit: its predictions against the data, or its estimates across groups."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cogspec.analysis.queries.evaluate import diagnose_first_undefined, evaluate_outputs, list_posterior_inputs
from cogspec.compiler.elaboration.declarations import apply_with_settings
from cogspec.compiler.fit_statements import find_fit_binding, resolve_fit_statement
from cogspec.compiler.model import Model
from cogspec.compiler.outputs import Output, require_nonrandom_value
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import Plate, to_python_scalar
from cogspec.errors import DataError, SizeLimitError, SpecError, UsageError, replace_control_characters
from cogspec.ir.builder import broadcast_to
from cogspec.ir.types import Array
from cogspec.reporting.plotting.chart import Chart, Panel, Point
from cogspec.reporting.plotting.layout import (
    MAX_LINES,
    MAX_PANELS,
    Levels,
    assemble_chart,
    count_levels,
    format_dotted_name,
    format_level,
    get_levels,
    resolve_keys,
    select_determining_keys,
)
from cogspec.reporting.plotting.posterior_chart import VIEWS, build_posterior_chart
from cogspec.reporting.plotting.standard_errors import compute_mean_and_error, encode_units, find_unit_columns
from cogspec.session import Session
from cogspec.syntax import ast
lazy from cogspec.analysis.fitting.replicates import describe_replicates, find_simulated_columns, simulate_replicates
lazy from cogspec.analysis.posteriors.predictive import simulate_posterior_replicates

_MAX_UNBINNED_LEVELS = 30
_MIN_BIN_COUNT, _MAX_BIN_COUNT, _ROWS_PER_BIN = 5, 20, 20
_MAX_DEFAULT_LINES = 6


def build_fit_chart(session: Session, name: str, by: Sequence[str], is_predictive: bool = False) -> Chart:
    """Chart the fit `name` against the columns or `let`s `by`. If the first is `parameter`, chart its estimates.

    A posterior has further `VIEWS` of its draws.
    If `is_predictive`, the model's line and band come from data sets that are simulated at the estimates.
    """
    is_posterior = session.outputs[name] == "posterior"
    rows = _FitRows(session, name)
    views = VIEWS if is_posterior else ("parameter",)
    if by and by[0] in views and not rows.has_column(by[0]) and not rows.is_let(by[0]):
        if is_predictive:
            raise UsageError(None, f"a predictive check plots responses, and `by {by[0]}` plots estimates")
        if is_posterior:
            return build_posterior_chart(session, name, by[0], by[1:])
        return _build_estimate_chart(rows, by[1:])
    return _build_prediction_chart(rows, by, is_predictive)


class _FitRows:
    """The scored rows of the fit `name`, with the `levels` of each. A categorical response has a row per state."""

    def __init__(self, session: Session, name: str) -> None:
        self.session, self.name = session, name
        self.predictions = session.compute_predictions(name).rows
        with session.use_fits(name) as fits:
            self.likelihood = likelihood = fits.get_likelihood(name).first_response
        self.table, self.grouping, self.node = (
            likelihood.statement.table,
            likelihood.statement.grouping,
            likelihood.statement.node,
        )
        scored_rows = likelihood.scored_rows[likelihood.trial_counts[likelihood.scored_rows] > 0]
        self.indices = np.repeat(scored_rows, len(self.predictions) // len(scored_rows))  # in `table`
        self.levels = [get_levels(row) for row in self.predictions]
        self._column_keys = list(self.levels[0])
        members = [format_dotted_name(member) for member in self.node.by if isinstance(member, ast.Member)]
        self.group_keys = resolve_keys(members, self.levels, name)

    @cached_property
    def response_keys(self) -> list[str]:
        """The columns that the response expression names."""
        words = set(re.findall(r"\w+", self.node.response.span.text.casefold()))
        return [key for key in self._column_keys if set(re.findall(r"\w+", key.casefold())) <= words]

    @cached_property
    def read_keys(self) -> list[str]:
        """The columns that the response's distribution reads by name."""
        names = {self.table.header.members[index] for index in self.likelihood.predictor_columns}
        return [key for key in self._column_keys if key in names]

    @property
    def response_title(self) -> str:
        """The response expression, without its table's name, quotes or enclosing parentheses."""
        if isinstance(response := self.node.response, ast.Member):
            return _format_title(response.name.text)
        text = re.sub(rf'\b{re.escape(self.table.name)}\.|"', "", " ".join(response.span.text.split()))
        return _format_title(re.sub(r"^\(([^()]*)\)$", r"\1", text))

    def has_column(self, name: str) -> bool:
        return name.casefold() in (key.strip().casefold() for key in self._column_keys)

    def is_let(self, name: str) -> bool:
        binding = self.session.model.main.names.get(name)
        return isinstance(binding, Binding) and isinstance(binding.node, ast.Let)

    def resolve_keys(self, by: Sequence[str]) -> list[str]:
        """Resolve `by` to keys of `levels`, adding one for each name that is a `let` and not a column."""
        for name in by:
            if self.is_let(name) and not self.has_column(name):
                self._add_key(name, self._evaluate_let(name))
        return resolve_keys(by, self.levels, self.name)

    def add_position_key(self) -> str:
        """Add each row's position within its group to `levels`, and return its key."""
        positions = np.arange(1, self.table.axis.size + 1)
        for row_indices in self.grouping.row_indices_by_group if self.grouping else ():
            positions[row_indices] = np.arange(1, len(row_indices) + 1)
        self._add_key(key := f"position({self.table.name})", positions[self.indices])
        return key

    def keep_first_state(self) -> None:
        step = len(self.likelihood.states)
        self.predictions, self.levels, self.indices = (
            self.predictions[::step],
            self.levels[::step],
            self.indices[::step],
        )

    def simulate_replicates(self, keys: Sequence[str]) -> Array:
        """Return simulated values of `observed`, by replicate and row. No response may determine one of `keys`."""
        with self.session.use_fits(self.name) as fits:
            columns = find_simulated_columns(fits, self.name)
            for key in keys:
                if not columns.isdisjoint(self._find_columns_read(fits.create_model(), key)):
                    message = f"a predictive check can't be grouped by `{key}`, which differs between simulations"
                    raise UsageError(None, message, "Group it by the trial, or by a condition of the design.")
            if self.session.outputs[self.name] == "posterior":
                responses = simulate_posterior_replicates(self.session.posteriors, self.name)
            else:
                responses = simulate_replicates(fits, self.name)
        responses = responses[:, np.searchsorted(self.likelihood.scored_rows, self.indices)]
        if "state" not in self.predictions[0]:
            return np.asarray(responses / self.likelihood.trial_counts[self.indices])
        codes = {to_python_scalar(state): code for code, state in enumerate(self.likelihood.states)}
        return np.asarray(responses == [codes[row["state"]] for row in self.predictions])

    def _find_columns_read(self, model: Model, key: str) -> set[int]:
        """Return the indices of the columns that `key`, a column or a `let`, reads. `model` must be unused so far."""
        if self.has_column(key) or not self.is_let(key):
            return {index for index, name in enumerate(self.table.header) if name == key}
        span, frame = self.session.get_span(self.name), model.make_frame()
        table = resolve_fit_statement(model, find_fit_binding(model, ast.Name(span, self.name))).table
        table.columns_read.clear()
        frame.specialize_by_condition(lambda frame: frame.elaborate_expression(ast.Name(span, key)))
        return table.columns_read

    def _add_key(self, key: str, values: Array) -> None:
        self.levels = [row | {key: value} for row, value in zip(self.levels, values.tolist(), strict=True)]

    def _evaluate_let(self, name: str) -> Array:
        """Return the value of the `let` `name` in each row, at the fit's estimates and within its groups."""
        model, span = self.session.model, self.session.get_span(self.name)
        node, fit_name = ast.Name(span, name), ast.Name(span, self.name)
        frame = apply_with_settings(model.make_frame(), [ast.Setting(span, fit_name, None)])
        value = frame.specialize_by_condition(
            lambda frame: require_nonrandom_value(frame, frame.elaborate_expression(node), node)
        )
        axis = resolve_fit_statement(model, find_fit_binding(model, fit_name)).table.axis
        output = None if isinstance(value, Plate) else Output(model, value, broadcast_to(1, (axis,)))
        if output is None or output.axes != (axis,):
            message = f"`{name}` must have one value in each row of `{self.table.name}` to group a plot"
            raise UsageError(None, message, "Index a plate, and fix any other factor using `with`.")
        if list_posterior_inputs(output):
            message = f"`{name}` differs between the draws of `{self.name}`, so it can't group a plot"
            raise UsageError(None, message, "Group it by a column, or by a `let` that reads no free parameter.")
        [values] = evaluate_outputs(model, [output])
        if error := diagnose_first_undefined(
            output, np.where(np.isin(np.arange(len(values)), self.indices), values, 0)
        ):
            raise error
        return output.decode_values(values[self.indices])


def _build_prediction_chart(rows: _FitRows, by: Sequence[str], is_predictive: bool) -> Chart:
    """Chart the observed and predicted responses, each averaged over the `rows` that share a point."""
    predictors: list[str] = []
    with contextlib.suppress(SpecError):
        predictors = _find_predictors(rows, list(rows.levels[0]))
    unit_columns, units = _encode_participants(rows, predictors)
    keys = rows.resolve_keys(by) or _select_default_keys(rows)
    is_choice = "state" in rows.predictions[0]
    is_proportion = is_choice or "n" in rows.predictions[0]
    y_name = "proportion" if is_choice else rows.response_title + " (proportion)" * is_proportion
    if is_choice and len(rows.likelihood.states) == 2 and keys and "state" not in keys:
        rows.keep_first_state()  # the other is its complement
        y_name = f"{rows.response_title} = {format_level(rows.levels[0]['state'])} (proportion)"
        units = units[::2]
    elif is_choice and "state" not in keys:
        keys.append("state")
    observed, predicted, trial_counts = (
        np.array([row.get(key, 1) for row in rows.predictions], float) for key in ("observed", "predicted", "n")
    )
    clustered: set[bool] = set()
    replicates = rows.simulate_replicates(keys) if is_predictive else None

    def compute_points(row_indices: list[int]) -> list[Point]:
        mean, error, is_clustered = compute_mean_and_error(
            observed[row_indices], trial_counts[row_indices], units[row_indices], is_proportion
        )
        clustered.add(is_clustered)
        weights = trial_counts[row_indices]
        if replicates is None:
            return [Point(0, float(np.average(predicted[row_indices], weights=weights)), mean, error)]
        means: Array = np.average(replicates[:, row_indices], axis=1, weights=weights)
        low, high = np.quantile(means, [0.025, 0.975], method="weibull").tolist()
        return [Point(0, float(means.mean()), mean, error, (low, high))]

    levels, bin_count = rows.levels, 0
    if keys and keys[0] not in unit_columns and _is_continuous(levels, keys[0]):
        levels = _bin_levels(levels, keys, trial_counts)
        bin_count = count_levels(levels, keys[0])
    titles = {key: _format_title(key) for key in keys}
    titles |= {f"position({rows.table.name})": "trial"} | ({"state": rows.response_title} if is_choice else {})
    chart = assemble_chart(rows.name, y_name, keys, levels, compute_points, key_titles=titles)
    unit_names = [replace_control_characters(" × ".join(unit_columns))] if True in clustered else []
    unit_names += ["trials" if is_proportion else "rows"] if False in clustered else []
    if is_predictive:
        with rows.session.use_fits(rows.name) as fits:
            chart = chart._replace(notes=tuple(describe_replicates(fits, rows.name)))
    return chart._replace(error_unit=" or, within one, ".join(unit_names), bin_count=bin_count)


def _find_predictors(rows: _FitRows, candidates: Sequence[str]) -> list[str]:
    """Return the `candidates` that determine the prediction within each group, or raise `DataError`."""
    response = rows.node.response.name.text if isinstance(rows.node.response, ast.Member) else None
    columns = [{key: row[key] for key in candidates if key != response} for row in rows.levels]
    predictions = [f"{row['predicted']:.10g}" for row in rows.predictions]
    keys = select_determining_keys(columns, predictions, rows.group_keys, rows.read_keys)
    return keys[len(rows.group_keys) :]


def _select_default_keys(rows: _FitRows) -> list[str]:
    """Return the predictors of the fit, a continuous one first, or the trial number if it reads earlier rows."""
    candidates = list(rows.levels[0])
    if rows.session.model.design.hides_unread_columns:
        read_names = {*rows.table.get_labels(0, all_columns=False), "state"}
        candidates = [key for key in candidates if key in read_names]
    try:
        keys = _find_predictors(rows, candidates)
    except DataError:
        return [rows.add_position_key()]
    if not set(rows.read_keys).isdisjoint(rows.response_keys):
        return [rows.add_position_key()]
    keys = [key for key in keys if key != "state"]
    if continuous_key := next((key for key in keys if _is_continuous(rows.levels, key)), None):
        # Its values may identify the rows, which hides the other predictors from `_find_predictors`.
        others = [key for key in dict.fromkeys([*keys, *rows.read_keys]) if key not in rows.group_keys]
        return [continuous_key, *(key for key in others if 1 < count_levels(rows.levels, key) <= _MAX_DEFAULT_LINES)][
            :3
        ]
    return keys


def _encode_participants(rows: _FitRows, predictors: Sequence[str]) -> tuple[list[str], Array]:
    """Return the columns that identify a participant, and each row's code. Record them for packs."""
    table, levels = rows.table, rows.levels
    file_codes, file_key = table.data.get_file_codes(), f"filename({table.name})"
    files = [] if file_codes is None else file_codes[rows.indices].tolist()
    modelled = {*rows.group_keys, *predictors, *rows.response_keys, "state"}
    columns = find_unit_columns(levels, rows.group_keys, modelled, file_key if len(set(files)) > 1 else None)
    table.data.usage.identifier_indices |= {index for index, column in enumerate(table.header) if column in columns}
    if columns == [file_key] and file_key not in levels[0]:
        table.data.usage.file_identifier = file_key
        levels = [{file_key: code} for code in files]
    return columns, encode_units(levels, columns)


def _is_continuous(levels: Sequence[Levels], key: str) -> bool:
    return all(type(row[key]) in (int, float) for row in levels) and count_levels(levels, key) > _MAX_UNBINNED_LEVELS


def _bin_levels(levels: Sequence[Levels], keys: Sequence[str], weights: Array) -> list[Levels]:
    """Return `levels` with the first of `keys` replaced by its mean in each quantile bin. Ties share a bin."""
    xs = np.array([row[keys[0]] for row in levels], float)
    if not np.isfinite(xs).all():
        raise DataError(None, f"`{keys[0]}` is infinite in some rows, so it can't be binned")
    line_count = len({tuple([row[key] for key in keys[1:]]) for row in levels})
    bin_count = min(max(len(xs) // (line_count * _ROWS_PER_BIN), _MIN_BIN_COUNT), _MAX_BIN_COUNT)
    _, level_codes, level_sizes = np.unique(xs, return_inverse=True, return_counts=True)
    midranks = np.cumsum(level_sizes) - level_sizes / 2
    _, bin_codes = np.unique(np.floor(midranks * bin_count / len(xs)), return_inverse=True)
    codes = bin_codes[level_codes]
    means = np.bincount(codes, weights * xs) / np.bincount(codes, weights)
    return [row | {keys[0]: x} for row, x in zip(levels, means[codes].tolist(), strict=True)]


def _build_estimate_chart(rows: _FitRows, by: Sequence[str]) -> Chart:
    """Chart each parameter's estimates across the fit's groups, with a strip for each combination of `by`."""
    results = rows.session.run_statement(rows.name).rows
    if rows.grouping is None or not results[0]["estimates"]:
        hint = "Give the fit free parameters and a `by`, as in `by d.subject`."
        raise UsageError(None, f"`{rows.name}` has no estimates that vary across groups", hint)
    keys, label_by_group = rows.resolve_keys(by), dict[int, str]()
    codes = rows.grouping.groups.codes
    for group, row in zip(codes[rows.indices].tolist(), rows.levels, strict=True):
        label = ", ".join(format_level(row[key]) for key in keys)
        if label_by_group.setdefault(group, label) != label:
            message = f"`{', '.join(keys)}` varies within {rows.grouping.describe_level(group)}, which has one estimate"
            raise UsageError(None, message, "Add it to the fit's `by`.")
    estimates_by_label: dict[str, list[dict[str, float]]] = defaultdict(list)
    for group, result in zip(np.unique(codes[rows.likelihood.scored_rows]).tolist(), results, strict=True):
        if group in label_by_group:  # a group whose rows have no trials has no label
            estimates_by_label[label_by_group[group]].append(result["estimates"])
    parameters = list(results[0]["estimates"])
    for count, limit, noun in (
        (len(parameters), MAX_PANELS, "parameters"),
        (len(estimates_by_label), MAX_LINES, "strips"),
    ):
        if count > limit:
            raise SizeLimitError(None, f"this plot has {count:,} {noun}, and the limit is {limit}")

    def make_panel(parameter: str) -> Panel:
        samples = [tuple([row[parameter] for row in estimates]) for estimates in estimates_by_label.values()]
        points = [_make_strip_point(x, strip) for x, strip in enumerate(samples)]
        return Panel(_format_title(replace_control_characters(parameter)), {"": points})

    x_name, unit = (replace_control_characters(text) for text in (", ".join(keys), " × ".join(rows.grouping.names)))
    panels, labels = list(map(make_panel, parameters)), list(estimates_by_label)
    return Chart(
        rows.name, _format_title(x_name), "estimates", "", labels, [""], panels, error_unit=unit, is_strip=True
    )


def _make_strip_point(x: int, samples: tuple[float, ...]) -> Point:
    mean = float(np.mean(samples))
    error = float(np.std(samples, ddof=1)) / math.sqrt(len(samples)) if len(samples) > 1 else 0
    return Point(x, mean, mean, error, samples=samples)


def _format_title(name: str) -> str:
    return re.sub(r"(?<=\w)_(?=\w)", " ", name)
