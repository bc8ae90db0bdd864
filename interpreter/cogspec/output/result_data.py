"""The rows of a result, as the writers read them."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

type Row = dict[str, Any]


class Field(NamedTuple):
    """One column of a result, after nested entries such as `at` and `estimates` are flattened."""

    key: str  # the row key that the column comes from
    heading: str
    entries: list[Any]  # None where a row has no such entry


class ResultData:
    """The rows of one statement, as `--format json` prints them. `rows` may be a function that builds them."""

    def __init__(
        self, name: str, kind: str, rows: list[Row] | Callable[[], list[Row]], notes: tuple[str, ...] = ()
    ) -> None:
        self.name, self.kind, self.notes, self._rows = name, kind, notes, rows

    @cached_property
    def rows(self) -> list[Row]:
        return self._rows() if callable(self._rows) else self._rows

    @property
    def ok(self) -> bool:
        """Whether the result is neither a failed claim nor an unproved proposition."""
        if self.kind == "claim":
            return bool(self.rows[0]["holds"])
        return self.kind != "prove" or self.rows[0]["verdict"] == "proved"

    def list_fields(self) -> list[Field]:
        """Return the columns, conditions first. A nested name that collides is qualified, as in `at.value`."""
        keys = sorted(_collect_keys(self.rows), key=lambda key: (key != "at", key != "state"))
        used_headings = {key for key in keys if not any(isinstance(row.get(key), dict) for row in self.rows)}
        nested_keys = set(keys) - used_headings
        columns = []
        for key in keys:
            entries = [row.get(key) for row in self.rows]
            if key not in nested_keys:
                columns.append(Field(key, key, entries))
                continue
            mappings = [_flatten_intervals(entry or {}) if key == "intervals" else entry or {} for entry in entries]
            for name in _collect_keys(mappings):
                heading = f"{key}.{name}" if name in used_headings else name
                used_headings.add(heading)
                columns.append(Field(key, heading, [mapping.get(name) for mapping in mappings]))
        return columns


def _collect_keys(rows: Iterable[Row]) -> list[str]:
    return list({key: None for row in rows for key in row})


def _flatten_intervals(intervals: Row) -> Row:
    return {
        f"{name}.{end}": bound
        for name, bounds in intervals.items()
        for end, bound in zip(("low", "high"), bounds, strict=True)
    }
