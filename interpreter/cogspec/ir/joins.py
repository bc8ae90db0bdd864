"""Joins: where a table's rows meet a factor that one of its columns names, the rows determine the factor's level."""

from collections.abc import Callable

from cogspec.errors import DeclarationError
from cogspec.ir.axes import Axes, Axis
from cogspec.ir.node import Operand

type JoinFinder = Callable[[Axis], Operand | None]


class RowAxis(Axis):
    """The rows of a table, or groups of rows.

    `find_outgoing` gives each row's index along another axis, and `find_incoming` the row for each index of one.
    """

    __slots__ = ("_find_incoming", "_find_outgoing")

    def __init__(
        self, name: str, size: int, find_outgoing: JoinFinder, find_incoming: JoinFinder | None = None
    ) -> None:
        super().__init__(name, size, is_factor=True)
        self._find_outgoing, self._find_incoming = find_outgoing, find_incoming

    def find_joined_index(self, axis: Axis) -> Operand | None:
        """Return each row's index along `axis`, or None if the rows do not determine it."""
        if (index := self._find_outgoing(axis)) is None and isinstance(axis, RowAxis) and axis._find_incoming:
            return axis._find_incoming(self)
        return index


def find_join_substitution(axes: Axes) -> dict[Axis, Operand]:
    """Return the members of `axes` that a row axis among them determines, each with its index for every row."""
    if len(axes) < 2 or not (row_axes := [axis for axis in axes if isinstance(axis, RowAxis)]):
        return {}
    joins = {
        (rows, axis): index
        for rows in row_axes
        for axis in axes
        if axis.is_factor and axis is not rows and (index := rows.find_joined_index(axis)) is not None
    }
    determined = {axis for rows, axis in joins if (axis, rows) not in joins or rows.order < axis.order}
    substitution: dict[Axis, Operand] = {}
    for (rows, axis), index in joins.items():
        if rows not in determined and substitution.setdefault(axis, index) is not index:
            raise DeclarationError(
                None,
                f"two tables are joined here, and each has a column that sets `{axis.name}`",
                f"Rename that column in `{rows.name}`, or aggregate one of the tables with `over` first.",
            )
    return substitution
