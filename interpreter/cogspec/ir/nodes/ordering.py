"""The node from which order statistics are built."""

import numpy as np

from cogspec.ir.domains import NumericDomain
from cogspec.ir.node import Fetch, define_node, fetch_aligned
from cogspec.ir.nodes.reductions import Rank
from cogspec.ir.types import Array


@define_node
class OrdinalRank(Rank):
    """A `Rank` that counts from 0 and breaks ties by index. An excluded element ranks after all others."""

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        numbers, mask = fetch_aligned(self.operands, self.axes, fetch)
        values, is_included = domain.to_float64(numbers), domain.to_float64(mask) == 1
        # Logarithms order the numbers that float64 rounds to 0 or to infinity.
        logarithms = domain.to_float64(domain.apply_op("log", domain.apply_op("abs", numbers)))
        keys = np.broadcast_arrays(np.copysign(1, values) * logarithms, np.copysign(1, values), values, ~is_included)
        dimension = self.axes.index(self.axis)
        ranks = np.lexsort(keys, axis=dimension).argsort(dimension)
        return domain.from_float64(np.where(np.isnan(values) & is_included, np.nan, ranks))
