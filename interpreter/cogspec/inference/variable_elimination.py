"""Variable elimination, with a downward pass for marginals. It emits IR and evaluates nothing."""

from collections.abc import Collection, Sequence

from cogspec.inference.elimination_order import StateCounts, find_elimination_order
from cogspec.inference.network import VariableIds
from cogspec.inference.slots import SlotAxes
from cogspec.ir.axes import Axes, count_elements
from cogspec.ir.builder import apply_op, broadcast_to, join_operands, make_contraction
from cogspec.ir.node import Operand, get_axes

_AXIS_ID_OFFSET = 1 << 40  # greater than any variable id


class Potential:
    """A table over the variables `scope`, which is also a vertex of the binary tree of products."""

    __slots__ = ("table", "scope", "parent", "sibling", "downward_message")

    def __init__(self, table: Operand, scope: VariableIds) -> None:
        self.table, self.scope = table, scope
        self.parent: Potential | None = None
        self.sibling: Potential | None = None
        self.downward_message: Potential | None = None  # the product of all other factors, summed onto `scope`

    @property
    def batch_axes(self) -> Axes:
        """The axes of the table that do not index a variable."""
        return get_axes(self.table)[len(self.scope) :]


class VariableElimination:
    """Sums every variable not in `kept` out of the product of `factors`, which leaves `joint`."""

    def __init__(
        self, slots: SlotAxes, sizes: StateCounts, factors: Sequence[Potential], kept: Collection[int]
    ) -> None:
        self._slots, self._sizes, self._kept = slots, sizes, kept
        self._products: dict[tuple[Operand, Operand, VariableIds, VariableIds], Operand] = {}
        self._factors_by_variable: dict[int, dict[Potential, None]] = {}
        self._buckets: dict[int, list[Potential]] = {}  # the factors of each variable when it was eliminated
        self._scalar_factors: list[Potential] = []
        self._has_batch_axes = any(len(get_axes(factor.table)) > len(factor.scope) for factor in factors)
        for factor in factors:
            self._add_factor(factor)
        self._eliminate_all()
        self.joint = self._multiply_all([*self._scalar_factors, *self._list_open_factors()] or [Potential(1, ())], ())
        self.joint.downward_message = Potential(1, ())

    def compute_marginal(self, variable: int) -> Potential:
        """Return the unnormalized marginal of the eliminated `variable`."""
        factor = min(self._buckets[variable], key=_count_table_elements)
        others = [other for other in factor.scope if other != variable]
        return self.multiply_pair(factor, self.get_downward_message(factor), others)

    def get_downward_message(self, factor: Potential) -> Potential:
        path = []
        while factor.downward_message is None:
            path.append(factor)
            assert factor.parent
            factor = factor.parent
        message = factor.downward_message
        for factor in reversed(path):
            assert factor.sibling
            summed = [variable for variable in message.scope + factor.sibling.scope if variable not in factor.scope]
            message = factor.downward_message = self.multiply_pair(message, factor.sibling, summed)
        return message

    def multiply_pair(self, left: Potential, right: Potential, summed: Collection[int] = ()) -> Potential:
        """Return the product of `left` and `right`, with the variables `summed` marginalized out."""
        scope = left.scope + tuple([variable for variable in right.scope if variable not in left.scope])
        kept = tuple([variable for variable in scope if variable not in summed]) if summed else scope
        key = left.table, right.table, tuple(map(scope.index, right.scope)), tuple(map(scope.index, kept))
        table = self._products.get(key)
        if table is None:
            table = self._products[key] = self._build_product(left, right, scope, summed)
        return Potential(table, kept)

    def _build_product(self, left: Potential, right: Potential, scope: VariableIds, summed: Collection[int]) -> Operand:
        if not summed and not (left.scope and right.scope):
            slot_axes = get_axes(left.table if left.scope else right.table)[: len(scope)]
            return broadcast_to(apply_op("prob_mul", left.table, right.table), slot_axes)  # it may have folded to 0
        slots = {variable: self._slots.get_axis(slot, self._sizes[variable]) for slot, variable in enumerate(scope)}
        tables: Sequence[Operand] = left.table, right.table
        if left.batch_axes and right.batch_axes:
            tables, _ = join_operands((left.table, right.table))

        def get_view(factor: Potential, table: Operand) -> Axes:
            return (*map(slots.__getitem__, factor.scope), *get_axes(table)[len(factor.scope) :])

        views = get_view(left, tables[0]), get_view(right, tables[1])
        return make_contraction("prob_mul", tables[0], tables[1], views, tuple(map(slots.__getitem__, summed)))

    def _eliminate_all(self) -> None:
        self._eliminate_without_fill()
        if any(variable not in self._kept for variable in self._factors_by_variable):
            self._eliminate_in_greedy_order()

    def _eliminate_without_fill(self) -> None:
        """Eliminate variables that enlarge no factor. Neighbours wait for the next round, so each halves a chain."""
        worklist = dict.fromkeys(self._factors_by_variable)
        while worklist:
            candidates, worklist = worklist, {}
            for variable in candidates:
                if variable not in worklist and variable not in self._kept and self._is_almost_simplicial(variable):
                    for neighbour in self._eliminate_variable(variable).scope:
                        worklist[neighbour] = None

    def _eliminate_in_greedy_order(self) -> None:
        """A batch axis enters the cost as a variable that is never eliminated."""
        factors = self._list_open_factors()
        axis_ids = {axis: _AXIS_ID_OFFSET + axis.order for factor in factors for axis in factor.batch_axes}
        sizes = {variable: self._sizes[variable] for variable in self._factors_by_variable}
        sizes |= {axis_id: axis.size for axis, axis_id in axis_ids.items()}
        scopes = [(*factor.scope, *map(axis_ids.__getitem__, factor.batch_axes)) for factor in factors]
        for variable in find_elimination_order(scopes, sizes, {*self._kept, *axis_ids.values()}):
            if variable in self._factors_by_variable:
                self._eliminate_variable(variable)

    def _list_open_factors(self) -> list[Potential]:
        return list(dict.fromkeys([factor for bucket in self._factors_by_variable.values() for factor in bucket]))

    def _is_almost_simplicial(self, variable: int) -> bool:
        bucket = self._factors_by_variable.get(variable)
        if bucket is None:
            return False
        if self._has_batch_axes and len({factor.batch_axes for factor in bucket}) > 1:
            widest = max(bucket, key=lambda factor: (len(factor.scope), len(factor.batch_axes)))
            if any(axis not in widest.batch_axes for factor in bucket for axis in factor.batch_axes):
                return False
        scopes = [factor.scope for factor in bucket]
        clique = set().union(*scopes)
        if len(clique) == max(map(len, scopes)):
            return True
        return len(clique) == 3 and min(map(self._sizes.__getitem__, clique)) <= self._sizes[variable]

    def _eliminate_variable(self, variable: int) -> Potential:
        """Sum out `variable`, and any other variable that occurs only in its bucket."""
        factors_by_variable, bucket = self._factors_by_variable, list(self._factors_by_variable[variable])
        summed = []
        for factor in bucket:
            for member in factor.scope:
                del factors_by_variable[member][factor]
                if not factors_by_variable[member] and member not in self._kept:
                    del factors_by_variable[member]
                    summed.append(member)
                    self._buckets[member] = bucket if member == variable else [f for f in bucket if member in f.scope]
        message = self._multiply_all(bucket, summed)
        self._add_factor(message)
        return message

    def _add_factor(self, factor: Potential) -> None:
        if not factor.scope:
            self._scalar_factors.append(factor)
        for variable in factor.scope:
            if variable in self._factors_by_variable:
                self._factors_by_variable[variable][factor] = None
            else:
                self._factors_by_variable[variable] = {factor: None}

    def _multiply_all(self, factors: list[Potential], summed: Collection[int]) -> Potential:
        if len(factors) > 2:
            factors_by_scope: dict[VariableIds, list[Potential]] = {}
            for factor in factors:
                factors_by_scope.setdefault(factor.scope, []).append(factor)
            factors = sorted(map(self._multiply_pairwise, factors_by_scope.values()), key=_count_table_elements)
        if len(factors) == 1:
            return self._merge_subtrees(factors[0], Potential(1, ()), summed) if summed else factors[0]
        product = factors[0]
        for factor in factors[1:-1]:
            product = self._merge_subtrees(product, factor)
        return self._merge_subtrees(product, factors[-1], summed)

    def _multiply_pairwise(self, level: list[Potential]) -> Potential:
        """Equal pairs are one node, so a thousand equal factors cost ten products."""
        while len(level) > 1:
            pairs = list(map(self._merge_subtrees, level[::2], level[1::2], strict=False))
            level = pairs + level[2 * len(pairs) :]
        return level[0]

    def _merge_subtrees(self, left: Potential, right: Potential, summed: Collection[int] = ()) -> Potential:
        left.parent = right.parent = product = self.multiply_pair(left, right, summed)
        left.sibling, right.sibling = right, left
        return product


def _count_table_elements(factor: Potential) -> int:
    return count_elements(get_axes(factor.table))
