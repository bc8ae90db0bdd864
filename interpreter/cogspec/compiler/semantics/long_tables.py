"""The long form of a wide table, whose rows a fit such as `d[item] ~ ...` scores."""

from collections.abc import Sequence

import numpy as np

from cogspec.compiler.semantics.design_axes import Design, Factor, RowSelection, Table
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.compiler.semantics.values import Scalar
from cogspec.ir.axes import count_elements, get_shape
from cogspec.ir.builder import make_constant
from cogspec.ir.node import Operand


class LongTable(Table):
    """Each row of `wide`, repeated for each combination of the levels of `factors`.

    `response_columns` holds the indices of the columns that the responses are in.
    """

    def __init__(
        self, design: Design, files: SourceLoader, wide: Table, factors: Sequence[Factor], response_columns: set[int]
    ) -> None:
        axes = tuple([factor.axis for factor in factors])
        self.wide, self.factors, self.response_columns = wide, factors, response_columns
        self.level_count = count_elements(axes)
        self._wide_rows, combinations = np.divmod(np.arange(wide.axis.size * self.level_count), self.level_count)
        self._level_indices = dict(zip(factors, np.unravel_index(combinations, get_shape(axes)), strict=True))
        data = files.select_rows(wide.data, self._wide_rows)
        super().__init__(design, wide.name, data, wide.order, RowSelection(wide, self._wide_rows))
        self.columns_read = wide.columns_read  # expressions read the columns of `wide`

    def get_labels(self, row_index: int, all_columns: bool) -> dict[str, Scalar]:
        labels = self.wide.get_labels(int(self._wide_rows[row_index]), all_columns)
        for column_index in self.response_columns:
            labels.pop(str(self.header.members[column_index]), None)
        for factor, indices in self._level_indices.items():
            labels |= factor.get_level_labels(int(indices[row_index]))
        return labels

    def describe_level(self, index: int) -> str:
        levels = ", ".join(factor.describe_level(int(codes[index])) for factor, codes in self._level_indices.items())
        return f"{self.wide.describe_level(int(self._wide_rows[index]))} at {levels}"

    def _build_join_index(self, other: Factor) -> Operand | None:
        if other in self._level_indices:
            return make_constant(self._level_indices[other], (self.axis,))
        return super()._build_join_index(other)


def get_long_table(
    design: Design, files: SourceLoader, wide: Table, factors: Sequence[Factor], response_columns: set[int]
) -> LongTable:
    """Return the `LongTable` of `design` with these arguments, which is created on first use."""
    for table in design.values():
        if isinstance(table, LongTable) and table.wide is wide and table.factors == factors:
            return table
    return LongTable(design, files, wide, factors, response_columns)
