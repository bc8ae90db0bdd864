"""Reassociation, Horner factoring and global value numbering on the scalar IR.

A node's fingerprint is its value at a pseudo-random point, modulo a large prime. Sums of products with equal
fingerprints are the same polynomial with high probability (Schwartz-Zippel), so only the first is computed.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence

from cogspec.ir.scalar.lowering import ScalarBuilder, get_serial
from cogspec.ir.scalar.nodes import Scalar, ScalarNode, ScalarOp, sort_scalar_nodes

_PRIME = 3060356081250980396954933663  # a safe prime, so that powers of 2 have distinct residues
_PRODUCT_OPS = ("mul", "mul_no_nan", "prob_mul")  # equivalent here, since a NaN is recomputed in extended range
_MAX_INLINE_DEPTH = 12

type Product = list[Scalar]


def optimize_scalar_graph(outputs: Sequence[Scalar], builder: ScalarBuilder) -> list[Scalar]:
    optimizer = _Optimizer(builder, list(outputs))
    return [optimizer.get_replacement(output) for output in outputs]


class _Optimizer:
    def __init__(self, builder: ScalarBuilder, outputs: list[Scalar]) -> None:
        self._builder, self._rng = builder, random.Random(0)
        self._fingerprints: dict[Scalar, int] = {}
        self._value_table: dict[int, Scalar] = {0: 0.0, 1: 1.0}
        self._replacements: dict[Scalar, Scalar] = {}
        order = sort_scalar_nodes(outputs)
        use_counts = Counter([*outputs, *(operand for node in order for operand in node.operands)])
        self._inline_depths: dict[Scalar, int] = {}  # of the nodes that are inlined into their only user
        for node in order:
            depth = 1 + max([self._inline_depths.get(operand, 0) for operand in node.operands], default=0)
            if use_counts[node] == 1 and depth < _MAX_INLINE_DEPTH:
                self._inline_depths[node] = depth
            else:
                self.get_replacement(node)

    def get_replacement(self, node: Scalar) -> Scalar:
        if not isinstance(node, ScalarNode) or not node.operands:
            return node
        if node not in self._replacements:
            self._replacements[node] = self._rewrite_node(node)
        return self._replacements[node]

    def _rewrite_node(self, node: ScalarNode) -> Scalar:
        if node.op == "add" or node.op in _PRODUCT_OPS:
            addends = self._flatten_operands(node, ("add",), True)
            return self._build_sum([self._collect_factors(addend, addend is node) for addend in addends])
        match node.op, node.operands:
            case "div", [ScalarNode(op="prob_div") as numerator, ScalarNode(op="prob_div") as denominator] if (
                numerator.operands[1] is denominator.operands[1]
            ):
                joints = numerator.operands[0], denominator.operands[0]  # the evidence cancels
                return self._make_node("prob_div", *map(self.get_replacement, joints))
        return self._make_node(node.op, *map(self.get_replacement, node.operands))

    def _flatten_operands(self, node: Scalar, ops: Sequence[str], is_root: bool) -> list[Scalar]:
        """Return the leaves of the tree of `ops` at `node`, descending only into inlined nodes."""
        if isinstance(node, ScalarNode) and node.op in ops and (is_root or node in self._inline_depths):
            return [leaf for operand in node.operands for leaf in self._flatten_operands(operand, ops, False)]
        return [node]

    def _collect_factors(self, node: Scalar, is_root: bool) -> Product:
        return [self.get_replacement(operand) for operand in self._flatten_operands(node, _PRODUCT_OPS, is_root)]

    def _build_sum(self, products: list[Product]) -> Scalar:
        """Sum `products`, repeatedly factoring out the most frequent factor (greedy multivariate Horner scheme)."""
        while len(products) > 1:
            factors = [factor for product in products for factor in dict.fromkeys(product)]
            if len(set(factors)) == len(factors):
                break
            [(common, _)] = Counter(factors).most_common(1)
            quotients = [list(product) for product in products if common in product]
            for product in quotients:
                product.remove(common)
            products = [
                [common, self._build_sum(quotients)],
                *(product for product in products if common not in product),
            ]
        return self._combine_operands("add", [self._combine_operands("mul", product) for product in products])

    def _combine_operands(self, op: ScalarOp, operands: list[Scalar]) -> Scalar:
        """Fold `operands` with `op`. Pairs whose result exists come first, then the oldest, which are most shared."""
        if len(operands) > 2:
            operands = sorted(operands, key=get_serial)
        while len(operands) > 2:
            pairs = ((i, j) for j in range(min(len(operands), 6)) for i in range(j))
            existing = (
                (i, j) for i, j in pairs if self._compute_fingerprint(op, operands[i], operands[j]) in self._value_table
            )
            i, j = next(existing, (0, 1))
            operands[i] = self._make_node(op, operands[i], operands.pop(j))
        return self._make_node(op, *operands) if len(operands) == 2 else operands[0] if operands else 1.0

    def _make_node(self, op: ScalarOp, *operands: Scalar) -> Scalar:
        fingerprint = self._compute_fingerprint(op, *operands)
        if fingerprint is None:
            return self._builder.make_node(op, *operands)
        if fingerprint not in self._value_table:
            node = self._value_table[fingerprint] = self._builder.make_node(op, *operands)
            self._fingerprints.setdefault(node, fingerprint)
        return self._value_table[fingerprint]

    def _compute_fingerprint(self, op: ScalarOp, *operands: Scalar) -> int | None:
        if op == "add":
            return (self._get_fingerprint(operands[0]) + self._get_fingerprint(operands[1])) % _PRIME
        if op == "mul" and 0 not in operands:  # 0 * NaN is NaN
            return self._get_fingerprint(operands[0]) * self._get_fingerprint(operands[1]) % _PRIME
        # Any other subtraction may suffer cancellation, so it must not replace a sum of products.
        if op == "sub" and operands[0] == 1 and isinstance(operands[1], ScalarNode) and not operands[1].operands:
            return (1 - self._get_fingerprint(operands[1])) % _PRIME
        return None

    def _get_fingerprint(self, scalar: Scalar) -> int:
        if scalar not in self._fingerprints:
            if isinstance(scalar, ScalarNode) or not math.isfinite(scalar):
                self._fingerprints[scalar] = self._rng.randrange(_PRIME)
            else:
                numerator, denominator = scalar.as_integer_ratio()
                self._fingerprints[scalar] = numerator * pow(denominator, -1, _PRIME) % _PRIME
            self._value_table.setdefault(self._fingerprints[scalar], scalar)
        return self._fingerprints[scalar]
