"""The domain of a formula: a condition on the parameters under which its scalar node is defined.

Simplification discards guards and cancels denominators, so the domain is computed from the nodes. Conditions
that hold strictly inside the parameters' bounds are omitted. A condition that the prover can't decide within
its budget is kept, so the formula holds on the whole reported domain.
"""

from itertools import count
from typing import cast

from cogspec.analysis.symbolic.budget import Bounds, Budget
from cogspec.analysis.symbolic.closed_form.expressions import BOOLEAN_KINDS, PRIME, Expression
from cogspec.analysis.symbolic.closed_form.translate import COMPARISONS, Translator, Undefined, Value
from cogspec.analysis.symbolic.prover.prove import is_implied
from cogspec.ir.scalar.nodes import Scalar, ScalarNode, ScalarOp

_STEPS_PER_PROOF = 50_000
_STEPS_PER_FORMULA = 1_000_000
_MAX_ANALYZED_DEPTH = 120  # the analysis of one expression recurses


class DomainAnalysis:
    """Computes the domain of each node after `translator` has translated it."""

    def __init__(self, translator: Translator, bounds: Bounds) -> None:
        self._translator, self._builder, self._bounds = translator, translator.builder, bounds
        self._true, self._false = self._builder.one, self._builder.zero
        self._domains: dict[ScalarNode, Expression] = {}
        self._positive: set[int] = set()  # fingerprints of expressions that are positive inside the bounds
        self._comparisons: dict[tuple[str, Expression], Expression] = {}
        self._scalars: dict[Expression, Scalar] = {}
        self._serials = count()
        self._remaining_proof_steps = _STEPS_PER_FORMULA

    def analyze_node(self, node: ScalarNode) -> None:
        value = self._translator.get_value(node)
        if isinstance(value, Undefined):
            self._domains[node] = self._false
            return
        arguments = list(map(self._translator.get_value, node.operands))
        self._propagate_signs(node, value, arguments)
        self._domains[node] = self._compute_domain(node, arguments)

    def get_minimal_domain(self, root: Scalar) -> Expression:
        """Return the domain of `root`, without the conjuncts that the other conjuncts imply."""
        domain = self._get_domain(root)
        conjuncts = sorted(domain.arguments if domain.kind == "and" else [domain], key=lambda item: item.size)
        for conjunct in conjuncts[::-1] if domain.kind in ("and", "or") else ():
            others = [other for other in conjuncts if other != conjunct]
            if self._remaining_proof_steps > 0 and self._is_implied(conjunct, self._make_conjunction(*others)):
                conjuncts = others
        domain = self._make_conjunction(*conjuncts)
        return self._false if domain.kind == "and" and self._is_implied(self._false, domain) else domain

    def _get_domain(self, scalar: Scalar) -> Expression:
        if isinstance(scalar, ScalarNode):
            return self._domains[scalar]
        return self._true if scalar == scalar else self._false  # NaN differs from itself

    def _compute_domain(self, node: ScalarNode, arguments: list[Value]) -> Expression:
        builder, true, false = self._builder, self._true, self._false
        domains = list(map(self._get_domain, node.operands))
        match node.op, arguments:
            case "select", [Expression() as selector, *options]:
                domains[1:] = [
                    self._make_disjunction(self._test_unselected(selector, index, len(options)), domain)
                    for index, domain in enumerate(domains[1:])
                    if domain != true
                ]
            case "guard", [_, condition, *_]:
                domains[2:] = [self._test_truth(condition) if isinstance(condition, Expression) else false]
            case "mul_no_nan" | "and" | "or", _ if domains != [true, true]:
                # One operand can absorb an undefined one. Absorption at isolated points is ignored.
                absorptions = [
                    self._make_conjunction(domain, self._test_truth(operand, node.op == "or"))
                    if isinstance(operand, Expression) and (operand.is_piecewise or operand.kind == "number")
                    else false
                    for operand, domain in zip(arguments, domains, strict=True)
                ]
                domains = list(map(self._make_disjunction, absorptions[::-1], domains, strict=True))
            case "div" | "prob_div" | "mod", [_, Expression() as divisor]:
                domains.append(self._compare_with_zero("ne", divisor))
            case "log", [Expression() as argument] if argument != builder.zero:
                domains.append(self._compare_with_zero("lt", argument))
            case "lgamma", [Expression() as argument]:
                domains.append(self._compare_with_zero("lt", argument))
            case "sqrt", [Expression() as argument]:
                domains.append(self._compare_with_zero("le", argument))
            case "exp", [Expression() as argument] if self._translator.log_zero in argument.factors:
                domains.append(self._compare_with_zero("lt", builder.multiply(argument, self._translator.log_zero, -1)))
            case "pow", [Expression() as base, Expression() as exponent]:
                if not _is_integer(exponent):
                    domains.append(self._compare_with_zero("le", base))
                if (is_nonnegative := self._compare_with_zero("le", exponent)) != true:
                    domains.append(self._make_disjunction(self._compare_with_zero("ne", base), is_nonnegative))
        return true if all(domain is true for domain in domains) else self._make_conjunction(*domains)

    def _make_conjunction(self, *conditions: Expression) -> Expression:
        return self._builder.make_connective("and", *conditions)

    def _make_disjunction(self, *conditions: Expression) -> Expression:
        return self._builder.make_connective("or", *conditions)

    def _test_unselected(self, selector: Expression, index: int, option_count: int) -> Expression:
        if option_count == 2:
            return self._test_truth(selector, expected=not index)
        return self._compare_with_zero("ne", self._builder.add(selector, self._builder.make_number(-index)))

    def _test_truth(self, value: Expression, expected: bool = True) -> Expression:
        """Return the condition, in negation normal form, that the truth value of `value` is `expected`."""
        builder = self._builder
        builder.budget.consume_steps(5)
        match value.kind if value.depth <= _MAX_ANALYZED_DEPTH else None, value.arguments:
            case "not", [operand]:
                return self._test_truth(operand, not expected)
            case "and" | "or", operands:
                combine = self._make_conjunction if (value.kind == "and") == expected else self._make_disjunction
                return combine(*(self._test_truth(operand, expected) for operand in operands))
            case "lt" | "le" | "eq" | "ne", [left, right]:
                relation = value.kind
                if not expected:
                    relation = {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}[relation]
                    left, right = right, left
                return self._compare_with_zero(relation, builder.add(right, builder.scale(-1, left)))
        return self._compare_with_zero("ne" if expected else "eq", value)

    def _compare_with_zero(self, relation: str, value: Expression) -> Expression:
        """Return the simplified condition `0 relation value`."""
        if self._is_positive(value):
            return self._builder.make_number(int(relation != "eq"))
        if (relation, value) not in self._comparisons:
            self._comparisons[relation, value] = self._simplify_comparison(relation, value)
        return self._comparisons[relation, value]

    def _simplify_comparison(self, relation: str, value: Expression) -> Expression:
        builder, compare = self._builder, self._compare_with_zero
        number, factors = value.as_product()
        factors = {base: exponent for base, exponent in factors.items() if not self._is_positive(base)}
        if not factors:
            return builder.make_number(int(COMPARISONS[relation](0, number)))
        if relation in ("eq", "ne") and factors != {value: 1}:
            combine = self._make_conjunction if relation == "ne" else self._make_disjunction
            return combine(*(compare(relation, base) for base, exponent in factors.items() if exponent > 0))
        value = builder.make_product(1 if number > 0 else -1, factors)
        if value.depth <= _MAX_ANALYZED_DEPTH:
            if value.kind == "if":
                test, then, otherwise = value.arguments
                if_true, if_false = compare(relation, then), compare(relation, otherwise)
                return (
                    if_true
                    if if_true == if_false
                    else self._make_conjunction(
                        self._make_disjunction(self._test_truth(test, False), if_true),
                        self._make_disjunction(self._test_truth(test), if_false),
                    )
                )
            if value.kind in BOOLEAN_KINDS and relation != "le":
                return self._test_truth(value, relation != "eq")
        condition = self._balance_sides(relation, value)
        if self._is_implied(condition, self._true):
            return self._true
        return self._false if self._is_implied(self._false, condition) else condition

    def _balance_sides(self, relation: str, value: Expression) -> Expression:
        """Write `0 relation value` with its negative terms on the left, as in `b + w <= 1` or `w < 1/2`."""
        builder = self._builder
        offset, terms = builder.as_sum(value)
        if len(terms) == 1:
            [(term, coefficient)] = terms.items()
            bound = builder.scale(-offset, builder.multiply(builder.one, builder.make_number(coefficient), -1))
            return builder.make_atom(relation, *((bound, term) if coefficient > 0 else (term, bound)))
        left = builder.make_sum(max(-offset, 0), {term: -n for term, n in terms.items() if n < 0})
        right = builder.make_sum(max(offset, 0), {term: n for term, n in terms.items() if n > 0})
        return builder.make_atom(relation, left, right)

    def _propagate_signs(self, node: ScalarNode, value: Expression, arguments: list[Value]) -> None:
        """Record whether `value` and `1 - value` are positive. This decides most denominators cheaply."""
        is_positive = is_below_one = False
        match node.op, arguments:
            case "parameter", _:
                low, high = self._bounds[node.name]
                is_positive, is_below_one = low >= 0 and high > 0, high <= 1 and low < 1
            case "logistic" | "normal_cdf", _:
                is_positive = is_below_one = True
            case "add" | "mul" | "mul_no_nan" | "div" | "prob_div", [Expression() as a, Expression() as b]:
                is_positive = self._is_positive(a) and self._is_positive(b)
                is_product = node.op in ("mul", "mul_no_nan")
                is_below_one = is_positive and is_product and self._is_below_one(a) and self._is_below_one(b)
        if is_positive:
            self._positive.add(value.fingerprint)
        if is_below_one:
            self._positive.add((1 - value.fingerprint) % PRIME)

    def _is_below_one(self, value: Expression) -> bool:
        return value.number < 1 if value.kind == "number" else (1 - value.fingerprint) % PRIME in self._positive

    def _is_positive(self, value: Expression) -> bool:
        if value.kind == "number":
            return value.number > 0
        if value.kind == "exp" or value.fingerprint in self._positive:
            return True
        self._builder.budget.consume_steps(2)
        match value.kind if value.depth <= _MAX_ANALYZED_DEPTH else None:
            case "product" if value.number > 0:
                operands = list(value.factors)
            case "sum" if min(value.number, *value.terms.values()) >= 0:
                operands = list(value.terms)
            case "pow" | "sqrt":
                operands = [value.arguments[0]]
            case "if":
                operands = list(value.arguments[1:])
            case _:
                return False
        if all(map(self._is_positive, operands)):
            self._positive.add(value.fingerprint)
        return value.fingerprint in self._positive

    def _is_implied(self, condition: Expression, assumption: Expression) -> bool:
        steps = min(_STEPS_PER_PROOF, self._remaining_proof_steps)
        if steps <= 0 or max(condition.depth, assumption.depth) > _MAX_ANALYZED_DEPTH:
            return False
        budget = Budget(steps)
        result = is_implied(self._to_scalar(condition), self._to_scalar(assumption), self._bounds, budget)
        self._remaining_proof_steps -= steps - budget.remaining_steps
        return result

    def _to_scalar(self, value: Expression) -> Scalar:
        """Convert `value` back to the scalar IR, which is the prover's input."""

        def make_node(primitive: ScalarOp, *arguments: Scalar) -> ScalarNode:
            return ScalarNode(primitive, arguments, next(self._serials), value.name)

        if value not in self._scalars:
            result: Scalar = value.number
            for term, coefficient in value.terms.items():
                result = make_node("add", result, make_node("mul", coefficient, self._to_scalar(term)))
            for base, exponent in value.factors.items():
                result = make_node("mul", result, make_node("pow", self._to_scalar(base), exponent))
            match value.kind, list(map(self._to_scalar, value.arguments)):
                case "name", _:
                    result = make_node("parameter")
                case "if", [test, then, otherwise]:
                    result = make_node("select", test, otherwise, then)
                case "and" | "or", [result, *operands]:
                    for operand in operands:
                        result = make_node(value.kind, result, operand)
                case primitive, [_, *_] as arguments:
                    result = make_node(cast(ScalarOp, primitive), *arguments)
            self._scalars[value] = result
        return self._scalars[value]


def _is_integer(value: Expression) -> bool:
    """Return whether the structure of `value` shows that it is always an integer."""
    if value.kind in ("number", "sum", "product"):
        numbers = [value.number, *value.terms.values()]
        is_polynomial = all(n.denominator == 1 for n in numbers) and all(n > 0 for n in value.factors.values())
        return is_polynomial and all(map(_is_integer, value.terms or value.factors))
    return value.kind in BOOLEAN_KINDS or value.kind == "if" and all(map(_is_integer, value.arguments[1:]))
