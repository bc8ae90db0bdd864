"""Simplexes: plates of parameters with a `dirichlet` prior, whose elements sum to 1.

The IR divides each element by their sum, so a search can cover the unit box. A fit then fixes the scale by a penalty.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cogspec.compiler.elaboration.comprehensions import bind_plate_indices, elaborate_static_domains
from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.semantics.values import Set, Value, format_value
from cogspec.errors import DeclarationError, DomainError, Span, format_list
from cogspec.ir.constant_folding import get_uniform_value
from cogspec.ir.types import to_float
from cogspec.syntax import ast

_SUM_TOLERANCE = 1e-4  # admits values that are rounded as a table prints them, for a few elements


class Simplex(NamedTuple):
    """The plate `name`, with the `element_names` and their Dirichlet `concentrations`."""

    name: str
    element_names: tuple[str, ...]
    concentrations: tuple[float, ...]

    def check_sum(self, values: Sequence[ArrayLike], span: Span | None) -> None:
        """Raise an error unless `values`, which has an entry for each element, sums to 1 at every point."""
        totals = np.ravel(sum(map(np.asarray, values)))
        if (is_invalid := abs(totals - 1) > _SUM_TOLERANCE * len(values)).any():
            message = f"the elements of the simplex `{self.name}` must sum to 1, not {totals[is_invalid][0]:g}"
            raise DomainError(span, message, f"Give {format_list(self.element_names)} values together.")


def is_dirichlet_call(node: ast.Expression | None) -> bool:
    return isinstance(node, ast.Call) and node.function.span.text == "dirichlet"


def elaborate_concentrations(frame: Frame, node: ast.Param, keys: Set) -> tuple[float, ...]:
    """Return the concentration that the `dirichlet` prior of `node` gives each of `keys`."""
    assert isinstance(node.prior, ast.Call)
    concentrations: dict[int, float] = {}
    for argument in node.prior.arguments:
        for inner, key in _expand_argument(frame, argument):
            constant = get_uniform_value(inner.elaborate_number(argument.value))
            if constant is None or not 0 < to_float(constant) < math.inf:
                raise DeclarationError(argument.value.span, "a concentration must be a finite constant above 0")
            if (index := keys.find_index(key)) is None or index in concentrations:
                cause = f"is not among the keys of `{node.name.text}`" if index is None else "is listed twice"
                raise DeclarationError(argument.span, f"`{format_value(key)}` {cause}")
            concentrations[index] = to_float(constant)
    if omitted := [format_value(key) for index, key in enumerate(keys) if index not in concentrations]:
        raise DeclarationError(node.prior.span, f"`dirichlet` has no concentration for {format_list(omitted)}")
    return tuple(concentrations[index] for index in range(len(keys)))


def _expand_argument(frame: Frame, argument: ast.Argument) -> Iterator[tuple[Frame, Value]]:
    """Yield the frame and the key of each iteration of `argument`."""
    if (key := argument.key) is None:
        raise DeclarationError(argument.span, "a concentration needs a key", "Write `dirichlet(d: 1 for d in S)`.")
    binders, condition = (argument.loops.binders, argument.loops.condition) if argument.loops else ((), None)
    key_sets = elaborate_static_domains(frame, binders)
    is_label = isinstance(key, ast.Name) and all(binder.name.text != key.text for binder in binders)
    for indices in itertools.product(*(range(len(keys)) for keys in key_sets)):
        inner = bind_plate_indices(frame, binders, key_sets, indices)
        if condition is None or inner.require_static_index(inner.elaborate_condition(condition), condition.span):
            yield inner, key.span.text if is_label else inner.elaborate_expression(key)
