"""Assigns the rows of a result to an x axis, lines and panels."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from cogspec.errors import DataError, SizeLimitError, UsageError, format_list, replace_control_characters, suggest_name
from cogspec.output.table_layout import format_entry
from cogspec.reporting.plotting.chart import Chart, Panel, Point
from cogspec.results import Row
from cogspec.syntax import ast

MAX_LINES = 16
MAX_PANELS = 24
MAX_LABELS = 100  # along the x axis

type Levels = dict[str, Any]


def format_dotted_name(key: ast.Name | ast.Member) -> str:
    return f"{key.owner.span.text}.{key.name.text}" if isinstance(key, ast.Member) else key.text


def get_levels(row: Row) -> Levels:
    return {**row["at"], **({"state": row["state"]} if "state" in row else {})}


def resolve_keys(by: Sequence[str], levels: Sequence[Levels], subject: str) -> list[str]:
    """Resolve the names `by` to keys of `levels`, where a column is qualified only if its name is ambiguous."""
    available_keys, keys = list(levels[0]), []
    for name in by:
        candidates = [name, name.partition(".")[2]]
        case_insensitive_matches = [
            key for key in available_keys if key.strip().casefold() in map(str.casefold, candidates)
        ]
        matches = [key for key in candidates if key in available_keys] or case_insensitive_matches
        if not matches:
            hint = suggest_name(name, available_keys) or f"It varies by {format_list(available_keys, 20) or 'nothing'}."
            raise UsageError(None, f"`{subject}` has no factor or column `{name}`", hint)
        if matches[0] in keys:
            raise UsageError(None, f"`{name}` is named twice")
        keys.append(matches[0])
    return keys


def count_levels(levels: Sequence[Levels], key: str) -> int:
    return len({row_levels[key] for row_levels in levels})


def select_determining_keys(
    levels: Sequence[Levels], values: Sequence[object], required_keys: list[str], preferred_keys: Collection[str] = ()
) -> list[str]:
    """Return `required_keys` plus a minimal set of other keys of `levels` that determines `values`.

    Where there is a choice, it keeps `preferred_keys`, and then the keys with fewer levels.
    """

    def is_determining(keys: Collection[str]) -> bool:
        value_by_coordinates: dict[tuple[object, ...], object] = {}
        row_coordinates = (tuple([row_levels[key] for key in keys]) for row_levels in levels)
        return all(
            value_by_coordinates.setdefault(coordinates, value) == value
            for coordinates, value in zip(row_coordinates, values, strict=True)
        )

    extra_keys = [key for key in levels[0] if key not in required_keys]
    if not is_determining(required_keys + extra_keys):
        hint = "Give the table a column that identifies its rows, such as a trial number."
        raise DataError(None, "some rows have the same levels but different values", hint)
    for key in sorted(extra_keys, key=lambda key: (key not in preferred_keys, count_levels(levels, key)))[::-1]:
        if is_determining(required_keys + (reduced_keys := [other for other in extra_keys if other != key])):
            extra_keys = reduced_keys
    return required_keys + extra_keys


def assemble_chart(
    title: str,
    y_name: str,
    keys: Sequence[str],
    levels: Sequence[Levels],
    compute_points: Callable[[list[int]], list[Point]],
    is_curve: bool = False,
    key_titles: Mapping[str, str] = frozendict(),
) -> Chart:
    """Map `keys` to the x axis, the lines and the panels, in that order. A curve supplies its own x values.

    `key_titles` gives the text that is displayed in place of a key.
    """

    def format_key(key: str) -> str:
        return replace_control_characters(key_titles.get(key, key))

    x_key, line_key, *panel_keys = [*keys, "", ""][: max(len(keys), 2)]
    rows_by_point: dict[tuple[str, str, Any], list[int]] = defaultdict(list)
    for row_index, row_levels in enumerate(levels):
        panel = ", ".join(f"{format_key(key)} = {format_level(row_levels[key])}" for key in panel_keys)
        line, x = format_level(row_levels.get(line_key, "")), "" if is_curve else row_levels.get(x_key, "")
        rows_by_point[panel, line, x].append(row_index)
    titles, lines, xs = (list(dict.fromkeys(part)) for part in zip(*rows_by_point, strict=True))
    is_numeric = is_curve or all(type(x) in (int, float) for x in xs)
    x_positions = {x: x if is_numeric else index for index, x in enumerate(xs)}
    for count, limit, description, names in (
        (0 if is_numeric else len(xs), MAX_LABELS, "labels along its axis", [x_key]),
        (len(lines), MAX_LINES, "lines", [line_key]),
        (len(titles), MAX_PANELS, "panels", panel_keys),
    ):
        if count > limit:
            raise SizeLimitError(
                None,
                f"this plot has {count:,} {description}, one for each {format_list(f'`{name}`' for name in names)}, "
                f"and the limit is {limit}",
                "Put that factor first, fix it using `with`, or average over it using `mean(... over ...)`.",
            )
    panels = {title: Panel(title, defaultdict(list)) for title in titles}
    for (panel, line, x), row_indices in sorted(rows_by_point.items(), key=lambda item: x_positions[item[0][2]]):
        panels[panel].lines[line] += [
            point._replace(x=point.x if is_curve else x_positions[x], y=_round_for_display(point.y))
            for point in compute_points(row_indices)
        ]
    labels = [] if is_numeric else list(map(format_level, xs))
    title, y_name = map(replace_control_characters, (title, y_name))
    x_name, line_name = map(format_key, (x_key, line_key))
    return Chart(title, x_name, y_name, line_name, labels, lines, list(panels.values()), is_curve)


def _round_for_display(value: float) -> float:
    """Round `value` to 12 digits, because the axis of a constant line would magnify floating-point error."""
    return float(f"{value:.12g}") if abs(value) < 1e300 else math.nan


def format_level(level: object) -> str:
    return "missing" if level is None else replace_control_characters(format_entry(level))
