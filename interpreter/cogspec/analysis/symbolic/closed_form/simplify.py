"""Rewrites that shorten the sum of two expressions. They run before the conversion to SymPy.

Without them the shipped formulas are twice as long, and the formula of a chain grows exponentially.
"""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import product

from cogspec.analysis.symbolic.closed_form.expressions import PRIME, Expression, ExpressionBuilder, get_common_factors
from cogspec.analysis.symbolic.closed_form.horner import to_horner_form

_MAX_REWRITE_DEPTH = 3
_MAX_CANDIDATES = 8  # terms that are searched for a match
_WEIGHT_SIZE_THRESHOLD = 10  # a weight this much larger than its components is never repeated
_MAX_TERMWISE_DEPTH = 60  # termwise addition recurses


class SumSimplifier:
    def __init__(self, builder: ExpressionBuilder) -> None:
        self.builder = builder
        self._sums: dict[int, Expression] = {}
        self._operands: dict[Expression, list[tuple[Expression, Expression]]] = {}

    def multiply(self, left: Expression, right: Expression) -> Expression:
        """Return `left * right`, and record both operands, since either may be a mixture weight."""
        result = self.builder.multiply(left, right)
        self._operands[result] = [(left, right), (right, left)]
        return result

    def add(self, left: Expression, right: Expression) -> Expression:
        fingerprint = (left.fingerprint + right.fingerprint) % PRIME
        if fingerprint not in self._sums:
            self._sums[fingerprint] = self.builder.find_constant(fingerprint) or self._add_as_mixture(left, right)
        return self._sums[fingerprint]

    def _add_as_mixture(self, left: Expression, right: Expression) -> Expression:
        """Add `left` and `right` with a mixture weight written once, so a chain's formula grows linearly."""
        splits = ([*self._operands.get(side, ()), (side, self.builder.one)] for side in (left, right))
        for (weight, a), (complement, b) in product(*splits):
            if weight.atom_mask and (weight.fingerprint + complement.fingerprint) % PRIME == 1:
                mixed = min(self._rewrite_mixture(weight, a, complement, b), key=_get_expression_cost, default=None)
                if mixed and (not mixed.has_repeats or weight.size > _WEIGHT_SIZE_THRESHOLD + a.size + b.size):
                    return mixed
        return self._add_with_rewrites(left, right, _MAX_REWRITE_DEPTH)

    def _add_with_rewrites(self, left: Expression, right: Expression, depth: int) -> Expression:
        builder = self.builder
        if not left.fingerprint or not right.fingerprint:
            return left if left.fingerprint else right
        existing = builder.find_shortest(left.fingerprint + right.fingerprint)
        if existing and existing.kind in ("number", "name"):
            return existing
        # A common factor is always extracted, even if the result is not shorter, since a ratio may cancel it.
        common, left, right = builder.extract_common_factor(left, right)
        if common.kind != "number":
            return builder.multiply(common, self._add_with_rewrites(left, right, depth))
        if existing and not existing.has_repeats:
            return existing
        collected = builder.add(left, right)
        if not collected.has_repeats:
            return collected
        best = existing if existing and existing.size < collected.size else collected
        for rewritten in self._generate_rewrites(collected, left, right, depth):
            if not rewritten.has_repeats or rewritten.size <= max(left.size, right.size) < best.size:
                return rewritten  # it is no larger than an operand, or has no repeated atom
            best = rewritten if rewritten.size < best.size else best
        return best

    def _add_termwise(self, left: Expression, right: Expression) -> Iterator[Expression]:
        """Add matching terms of `left` and `right`: `(x*a + y*b) + (x*(1 - a) + y*(1 - b))` is `x + y`."""
        if max(left.depth, right.depth) > _MAX_TERMWISE_DEPTH:
            return
        terms, candidates = self._distribute_product(left), self._distribute_product(right)
        if not 1 < len(terms) == len(candidates):
            return
        merged = []
        for term in terms:
            matched = max(candidates, key=partial(_get_common_factor_size, term))
            if not _get_common_factor_size(term, matched):
                return
            candidates.remove(matched)
            merged.append(self._add_with_rewrites(term, matched, 0))
            if merged[-1].size > max(term.size, matched.size):
                return
        total = reduce(self.builder.add, merged[1:])
        common, first, second = self.builder.extract_common_factor(merged[0], total)
        yield self.builder.multiply(common, self.builder.add(first, second))

    def _distribute_product(self, expression: Expression) -> list[Expression]:
        """Return the terms of `expression` after distributing over its largest sum factor."""
        builder = self.builder
        sums = [
            base for base, n in expression.as_product()[1].items() if n == 1 and 1 < len(base.terms) <= _MAX_CANDIDATES
        ]
        if not sums:
            return [expression]
        largest = max(sums, key=lambda base: base.size)
        cofactor = builder.multiply(expression, largest, -1)
        terms = [builder.multiply(cofactor, builder.scale(n, term)) for term, n in largest.terms.items()]
        return [*terms, builder.scale(largest.number, cofactor)] if largest.number else terms

    def _generate_rewrites(
        self, collected: Expression, left: Expression, right: Expression, depth: int
    ) -> Iterator[Expression]:
        if depth == _MAX_REWRITE_DEPTH:
            yield to_horner_form(collected, self.builder)
        yield from self._add_termwise(left, right)
        if depth:
            yield from self._combine_fractions(left, right, depth - 1)
            for first, second in ((left, right), (right, left)):
                yield from self._collect_factor(first, second, depth - 1)

    def _combine_fractions(self, left: Expression, right: Expression, depth: int) -> Iterator[Expression]:
        """Put `left` and `right` over a common denominator: `1 - a/(a + b)` is `b/(a + b)`."""
        builder = self.builder
        factors = {base: -n for side in (left, right) for base, n in side.factors.items() if n < 0}
        if factors:
            denominator = builder.make_product(1, factors)
            numerator = self._add_with_rewrites(
                builder.multiply(left, denominator), builder.multiply(right, denominator), depth
            )
            yield builder.multiply(numerator, denominator, -1)

    def _collect_factor(self, total: Expression, addend: Expression, depth: int) -> Iterator[Expression]:
        """Merge `addend` into one term of `total`: `(x*a + y) + x*b` is `x*(a + b) + y`."""
        builder = self.builder
        offset, terms = builder.as_sum(total)
        if 1 < len(terms) + bool(offset) <= _MAX_CANDIDATES:
            matched = max(terms, key=partial(_get_common_factor_size, addend))
            if get_common_factors(matched, addend):
                others = builder.make_sum(offset, {**terms, matched: 0})
                yield self._add_with_rewrites(
                    others, self._add_with_rewrites(builder.scale(terms[matched], matched), addend, depth), 0
                )

    def _rewrite_mixture(
        self, weight: Expression, a: Expression, complement: Expression, b: Expression
    ) -> Iterator[Expression]:
        """Yield `weight*a + complement*b` as `b + weight*(a - b)` and as `a + complement*(b - a)`."""
        builder = self.builder
        difference = self._add_with_rewrites(a, builder.scale(-1, b), 1)
        if difference.size < a.size + b.size + weight.size or weight.size > a.size + b.size:
            yield self._add_with_rewrites(b, builder.multiply(weight, difference), 0)
            yield self._add_with_rewrites(a, builder.multiply(complement, builder.scale(-1, difference)), 0)


def _get_expression_cost(expression: Expression) -> tuple[bool, int]:
    return expression.has_repeats, expression.size


def _get_common_factor_size(left: Expression, right: Expression) -> int:
    return sum(base.size * abs(n) for base, n in get_common_factors(left, right).items())
