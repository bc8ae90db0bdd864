"""The axes along which a factor table indexes the states of its variables."""

from cogspec.ir.axes import Axis

_STATE_SLOT = 1000  # after the slots of any parents


class SlotAxes:
    """One axis for each slot of a table and each state count.

    Tables refer to variables by slot, so that the tables of a chain or a plate are hash-consed into one node.
    """

    def __init__(self) -> None:
        self._axes: dict[tuple[int, int], Axis] = {}

    def get_axis(self, slot: int, state_count: int) -> Axis:
        axis = self._axes.get((slot, state_count))
        if axis is None:
            order = -(1 << 60) + (slot << 40) + state_count  # before every other axis
            axis = self._axes[slot, state_count] = Axis(f"slot{slot}", state_count, order=order)
        return axis

    def get_state_axis(self, state_count: int) -> Axis:
        """Return the axis of a variable's own states in its conditional probability table."""
        return self.get_axis(_STATE_SLOT, state_count)


def is_slot_axis(axis: Axis) -> bool:
    return axis.order < 0
