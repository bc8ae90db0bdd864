"""The result of a fit as a table with one row for each group, and its joins to other tables."""

from collections.abc import Mapping, Sequence

import numpy as np

from cogspec.compiler.semantics.design_axes import Design, Factor, Grouping, Table
from cogspec.compiler.semantics.values import Scalar, Set, Value
from cogspec.errors import DomainError, SpecError
from cogspec.ir.axes import Axis
from cogspec.ir.builder import apply_op, make_constant, make_guard, make_iota, substitute_axes
from cogspec.ir.joins import RowAxis
from cogspec.ir.node import Operand
from cogspec.ir.types import Array
lazy from cogspec.data.table_loader import load_frame


class FitTable(Table):
    """The `columns` of the fit `name`, of which the first are the keys of its `grouping`.

    Rows are matched on those keys. A join has one direction: this table determines the rows of a table whose keys
    are unique, such as one of participants, and is determined by the rows of any other, such as one of trials.
    """

    def __init__(
        self,
        design: Design,
        name: str,
        columns: Mapping[str, Sequence[object]],
        grouping: Grouping | None,
        order: tuple[int, ...],
    ) -> None:
        self._grouping, self._key_names = grouping, Set(grouping.names if grouping else ())
        self._referring_indices: dict[Axis, Operand | None] = {}
        super().__init__(design, name, load_frame(columns, name), order)

    def _create_axis(self) -> Axis:
        return RowAxis(self.name, len(self.levels), self.get_join_index, self._get_referring_index)

    def get_level_labels(self, index: int) -> dict[str, Scalar]:
        return {name: self.get_display_column(column)[index] for column, name in enumerate(self._key_names)}

    def describe_level(self, index: int) -> str:
        return Factor.describe_level(self, index) or f"the one row of `{self.name}`"

    def is_one_to_one_with(self, other: Factor) -> bool:
        """Return whether `other` is a table in which each row of this one determines a different row."""
        if not isinstance(other, Table) or other is self or self.get_join_index(other.axis) is None:
            return False
        key_indices: list[int | None] = [*self._read_keys(other)] or [self._find_key_column(other)]
        columns = [self.read_cells(index)[1].tolist() for index in key_indices if index is not None]
        return len(set(zip(*columns, strict=True))) == self.axis.size

    def _find_key_column(self, other: Factor) -> int | None:
        """Consider only the keys, so that a column such as `n` does not set a factor of that name."""
        index = super()._find_key_column(other)
        return index if index is not None and index < len(self._key_names) else None

    def _build_join_index(self, other: Factor) -> Operand | None:
        owner = other.table if isinstance(other, Grouping) else other
        if not isinstance(owner, Table) or owner.root is self or not (keys := self._read_keys(other)):
            return super()._build_join_index(other)
        if isinstance(other, Grouping | FitTable):
            if len(keys) < len(other.names if isinstance(other, Grouping) else other._key_names):
                return None
            has_same_keys = isinstance(other, FitTable) and len(keys) == len(self._key_names)
            if has_same_keys and (other.axis.size, other.axis.order) < (self.axis.size, self.axis.order):
                return None  # of two fits with the same keys, the one with fewer rows determines the other
        elif self._is_fitted_table(other):
            return None
        own_keys, other_keys = self._encode_keys(keys)
        matched_keys = [key for key in other_keys if None not in key]
        if len(set(matched_keys)) < len(matched_keys):
            return None
        return _build_lookup(self, own_keys, other, other_keys)

    def _get_referring_index(self, axis: Axis) -> Operand | None:
        """Return the row of this table that each row along `axis` determines, if it has all the keys."""
        if axis not in self._referring_indices:
            self._referring_indices[axis] = self._build_referring_index(self._design.get(axis))
        return self._referring_indices[axis]

    def _build_referring_index(self, other: Factor | None) -> Operand | None:
        if not self._grouping or not isinstance(other, Table | Grouping) or self.get_join_index(other.axis) is not None:
            return None
        source: Factor = other
        index: Operand = make_iota(other.axis)
        if self._is_fitted_table(other) and (group_index := other.get_join_index(self._grouping.axis)) is not None:
            source, index = self._grouping, group_index  # the keys may be formulas, not columns
        if len(keys := self._read_keys(source)) < len(self._key_names):
            return None
        own_keys, source_keys = self._encode_keys(keys)
        return substitute_axes(_build_lookup(source, source_keys, self, own_keys), {source.axis: index})

    def _is_fitted_table(self, other: Factor) -> bool:
        return isinstance(other, Table) and self._grouping is not None and other.root is self._grouping.table.root

    def _read_keys(self, other: Factor) -> dict[int, tuple[Sequence[Value], Array]]:
        """Map the index of each key that `other` has too to its cells there, and the code of each level."""
        keys: dict[int, tuple[Sequence[Value], Array]] = {}
        for index, name in enumerate(self._key_names):
            if isinstance(other, Grouping) and (position := Set(other.names).find_index(name)) is not None:
                labels = [other.get_level_labels(level)[other.names[position]] for level in range(other.axis.size)]
                keys[index] = labels, np.arange(other.axis.size)
            elif isinstance(other, Table):
                header = other._key_names if isinstance(other, FitTable) else other.header
                if (position := header.find_index(name)) is not None:
                    keys[index] = other.read_cells(position)
        return keys

    def _encode_keys(self, keys: Mapping[int, tuple[Sequence[Value], Array]]) -> tuple[list[_Key], list[_Key]]:
        """Return the key of each own row and of each level in `keys`, as codes of this table's cells."""
        own_columns, other_columns = [], []
        for index, (cells, codes) in keys.items():
            own_cells, own_codes = self.read_cells(index)
            matches = list(map(Set(own_cells).find_index, cells))
            own_columns.append(own_codes.tolist())
            other_columns.append([matches[code] for code in codes.tolist()])
        return list(zip(*own_columns, strict=True)), list(zip(*other_columns, strict=True))


type _Key = tuple[int | None, ...]


def _build_lookup(source: Factor, source_keys: Sequence[_Key], target: Factor, target_keys: Sequence[_Key]) -> Operand:
    """Return, for each level of `source`, the index of the level of `target` with an equal key."""

    def make_error(index: float) -> SpecError:
        return DomainError(None, f"`{target.name}` has no row for {source.describe_level(int(index))}")

    index_by_key = {key: index for index, key in enumerate(target_keys)}
    indices = make_constant([index_by_key.get(key, -1) for key in source_keys], (source.axis,))
    return make_guard(apply_op("max", indices, 0), apply_op("le", 0, indices), make_error, make_iota(source.axis))
