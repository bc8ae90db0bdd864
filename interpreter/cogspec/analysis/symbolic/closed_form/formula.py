"""The pipeline of `derive`: scalar IR, simplified expression and domain, SymPy."""

from typing import NamedTuple

import sympy

from cogspec.analysis.symbolic.budget import Bounds, BudgetExceededError
from cogspec.analysis.symbolic.closed_form.domains import DomainAnalysis
from cogspec.analysis.symbolic.closed_form.to_sympy import convert_condition, convert_expression
from cogspec.analysis.symbolic.closed_form.translate import Translator, Undefined
from cogspec.ir.scalar.nodes import Scalar, sort_scalar_nodes

MAX_SYMBOLS = 20_000
MAX_DEPTH = 120

EMPTY_DOMAIN = Undefined("it is undefined for all parameter values inside the bounds")


class Formula(NamedTuple):
    """Unevaluated SymPy trees. `expression` holds where `domain` is true, strictly inside the bounds."""

    expression: sympy.Expr
    domain: sympy.Basic


def derive_formula(root: Scalar, bounds: Bounds) -> Formula | Undefined:
    """Return the closed form of `root` for parameters within `bounds`, or raise `BudgetExceededError`."""
    translator = Translator()
    analysis = DomainAnalysis(translator, bounds)
    for node in sort_scalar_nodes([root]):
        translator.translate_node(node)
        analysis.analyze_node(node)
    expression = translator.get_value(root)
    if isinstance(expression, Undefined):
        return expression
    domain = analysis.get_minimal_domain(root)
    if domain == translator.builder.zero:
        return EMPTY_DOMAIN
    for subject, value in (("it", expression), ("its domain", domain)):
        if value.size > MAX_SYMBOLS:
            raise BudgetExceededError(f"{subject} has more than {MAX_SYMBOLS:,} symbols")
        if value.depth > MAX_DEPTH:
            raise BudgetExceededError(f"{subject} is nested more than {MAX_DEPTH} deep")
    return Formula(convert_expression(expression), convert_condition(domain))
