"""Coerces values to IR operands: a number, a Boolean, a probability or an index into a set."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import cast

import numpy as np

from cogspec.compiler.semantics.cell_matching import find_ambiguous_numbers
from cogspec.compiler.semantics.values import (
    BOOLEANS,
    NUMBER_TYPES,
    DeferredError,
    MissingCell,
    Plate,
    Set,
    SymbolicUnion,
    Value,
    describe_value,
    format_value,
    get_equality_key,
)
from cogspec.data.cell_parser import Text, is_number
from cogspec.errors import DataError, DomainError, Span, SpecError, SpecTypeError, format_list
from cogspec.ir.builder import apply_op, make_constant, make_guard, make_undefined, substitute_axes
from cogspec.ir.constant_folding import get_uniform_value
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import NON_CONSTANT, ErrorFactory, ErrorSite, Node, Operand
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array

type OptionErrorFactory = Callable[[Value], SpecError]


class Column(Set):
    """The distinct cells of a table's column. `get_span` locates the cell in a given row."""

    def __init__(
        self,
        members: Sequence[Value],
        name: str,
        get_span: Callable[[int], Span],
        get_texts: Callable[[], Sequence[str]],
    ) -> None:
        super().__init__(members)
        self.name, self.get_span, self._get_texts = name, get_span, get_texts

    def map_cells(self, function: Callable[[Value], Value]) -> Column:
        return Column(list(map(function, self.members)), self.name, self.get_span, self._get_texts)

    def check_identifiers(self, compared: Value = None) -> None:
        """Raise an error if cells such as `1.1` and `1.10` equal `compared` or, by default, any number."""
        for value, (first, second) in self._ambiguous_numbers.items():
            if compared is None or get_equality_key(compared) == get_equality_key(value):
                raise DataError(
                    self.get_span([text.strip() for text in self._get_texts()].index(second)),
                    f"`{first}` and `{second}` in column `{self.name}` are equal as numbers, "
                    "but may be different identifiers",
                    f"If they are one value, write them alike. If they are two, add a letter: `s{second}`.",
                )

    @cached_property
    def _ambiguous_numbers(self) -> dict[float, tuple[str, str]]:
        return find_ambiguous_numbers(self._get_texts()) if float in map(type, self.members) else {}


def check_identifiers(value: Value, compared: Value = None) -> None:
    """Apply `Column.check_identifiers` if `value` is a table's cell that is used as a key."""
    if isinstance(value, SymbolicUnion) and isinstance(value.options, Column):
        value.options.check_identifiers(None if isinstance(compared, SymbolicUnion | Node) else compared)


def to_numeric(value: Value, span: Span | None) -> Operand:
    if isinstance(value, Node):
        return value
    if isinstance(value, NUMBER_TYPES):
        return int(value) if type(value) is bool else value
    if isinstance(value, DeferredError):
        return make_undefined(lambda: value.cause.with_default_span(span))
    if not isinstance(value, SymbolicUnion):
        raise _make_non_numeric_error(value, span)
    options = value.options
    if options is BOOLEANS:
        return value.selector
    if isinstance(options.members, range):
        return apply_op("add", value.selector, options.members.start)
    return _gather_by_option(value, options.numeric_values, span, lambda option: _make_non_numeric_error(option, span))


def to_boolean(value: Value, span: Span | None) -> Operand:
    def make_error(actual: float) -> SpecError:
        message = f"a condition must be true or false, but this is {actual:g}"
        return DomainError(span, message, "Compare it with a value.")

    if isinstance(value, str):
        hint = f"Compare something with it, as in `X = {value}` or `X in {{{value}, ...}}`."
        raise SpecTypeError(span, f"`{value}` is a label, not a condition", hint)
    if isinstance(value, SymbolicUnion) and value.owner and has_only_labels(value.options):
        message = f"`{value.owner}` is not true or false: it is one of {format_list(value.options)}"
        hint = f"Say which you mean, as in `{span.text if span else value.owner} = {value.options.members[0]}`."
        raise SpecTypeError(span, message, hint)
    operand = to_numeric(value, span)
    if infer_range(operand).is_boolean:
        return operand
    is_valid = apply_op("or", apply_op("eq", operand, 0), apply_op("eq", operand, 1))
    return guard_eagerly(apply_op("ne", operand, 0), is_valid, ErrorSite(span, make_error), operand)


def has_only_labels(options: Set) -> bool:
    """Return whether all `options` are text with no numeric value. The states of a network file may have one."""
    is_text = all(isinstance(option, str) for option in options)
    return is_text and bool(np.isnan(evaluate_constant(options.numeric_values)).all())


def to_probability(value: Value, span: Span) -> Operand:
    def make_error(actual: float) -> SpecError:
        hint = f"For a percentage, write {actual / 100:g}." if 2 < actual <= 100 else None
        if -1 <= actual < 0:
            hint = f"A cause that prevents is written `C -| E : {-actual:g}`."
        return DomainError(span, f"a probability must be from 0 to 1, but this is {actual:.12g}", hint)

    operand = to_numeric(value, span)
    low, high, _ = infer_range(operand)
    if low >= 0 and high <= 1:
        return operand
    if not isinstance(operand, Node):
        raise make_error(low)
    return apply_op("check_probability", operand, make_error=ErrorSite(span, make_error))


def guard_eagerly(value: Operand, is_valid: Operand, make_error: ErrorFactory, *error_operands: Operand) -> Operand:
    """Apply `make_guard`, but raise at once if `is_valid` is 0 and `error_operands` are all numbers."""
    if is_valid == 0 and not any(isinstance(operand, Node) for operand in error_operands):
        raise make_error(*(infer_range(operand).low for operand in error_operands))
    return make_guard(value, is_valid, make_error, *error_operands)


def guard_domain(value: Operand, is_valid: Operand, span: Span, requirement: str) -> Operand:
    """Return `value`, guarded by an error that states `requirement` wherever `is_valid` is false."""
    make_error = ErrorSite(span, lambda actual: DomainError(span, f"{requirement}, but this is {actual:g}"))
    return guard_eagerly(value, is_valid, make_error, value)


def map_options_to_numbers(
    value: SymbolicUnion, numbers: Sequence[float], span: Span | None, make_error: OptionErrorFactory
) -> Operand:
    """Return `numbers[value.selector]`. Selecting a NaN is reported by `make_error`, given the option."""
    if numbers == list(range(len(numbers))):
        return value.selector
    return _gather_by_option(value, make_constant(numbers, (value.options.axis,)), span, make_error)


def to_member_index(value: Value, keys: Set, span: Span | None, expected: str) -> Operand:
    """Return the index in `keys` of `value`, which must not be an IR node. `expected` describes `keys` in errors."""
    if not isinstance(value, SymbolicUnion):
        if (index := keys.find_index(value)) is not None:
            return index
        if isinstance(value, DeferredError | MissingCell):
            raise value.make_error()
        raise keys.make_membership_error(value, span, expected)
    check_identifiers(value)
    if value.options is keys:
        return value.selector
    if isinstance(key_range := keys.members, range) and set(map(type, value.options)) == {int}:  # a long time index
        indices = [
            option - key_range.start if option in key_range else math.nan for option in cast(Set[int], value.options)
        ]
    else:
        indices = [math.nan if (index := keys.find_index(option)) is None else index for option in value.options]
    return map_options_to_numbers(value, indices, span, lambda key: keys.make_membership_error(key, span, expected))


def find_missing_mask(operand: Operand) -> Array | None:
    """Return a mask of the elements of `operand` that are NaN and read a missing cell.

    The result is None if `operand` is not a constant that contains NaN.
    """
    if not isinstance(operand, Node) or operand.flags & NON_CONSTANT or not np.isnan(evaluate_constant(operand)).any():
        return None
    reads_missing: Operand = 0
    for node in sort_topologically([operand], lambda node: [item for item in node.operands if isinstance(item, Node)]):
        is_missing_guard = isinstance(getattr(node.get_error_factory(), "__self__", None), MissingCell)
        if is_missing_guard and set(node.axes) <= set(operand.axes):
            reads_missing = apply_op("or", reads_missing, apply_op("not", node.operands[1]))
    mask = apply_op("and", reads_missing, make_constant(np.isnan(evaluate_constant(operand)), operand.axes))
    return np.broadcast_to(evaluate_constant(mask) == 1, evaluate_constant(operand).shape)


def _gather_by_option(
    value: SymbolicUnion, table: Operand, span: Span | None, make_option_error: OptionErrorFactory
) -> Operand:
    """Return `table[value.selector]`, with guards against the options at which `table` is NaN."""
    options, selector = value.options, value.selector
    result = substitute_axes(table, {options.axis: selector})
    is_undefined = np.isnan(evaluate_constant(table)).reshape(-1)
    if not is_undefined.any():
        uniform_value = get_uniform_value(result)
        return result if uniform_value is None or not isinstance(table, Node) or table.operands else uniform_value

    def make_error(index: float, *row: float) -> SpecError:
        option = options.members[int(index)]
        if isinstance(option, DeferredError | MissingCell):
            return option.make_error().with_default_span(span)
        error = make_option_error(option)
        if row and isinstance(options, Column):
            return error.replace(options.get_span(int(row[0])), f"in column `{options.name}`, {error.message}")
        return error

    def build_not_selected(mask: Array) -> Operand:
        return substitute_axes(make_constant(~mask, (options.axis,)), {options.axis: selector})

    rows = () if value.row is None else (value.row,)
    if is_undefined.all() and not rows and not any(isinstance(item, DeferredError | MissingCell) for item in options):
        raise make_error(0)
    is_missing = np.array([isinstance(option, MissingCell) for option in options]) & is_undefined
    if rows and isinstance(cell := options.members[int(is_missing.argmax())], MissingCell) and is_missing.any():
        result = make_guard(result, build_not_selected(is_missing), cell.make_error, *rows)
        is_undefined = is_undefined & ~is_missing
    if not is_undefined.any():
        return result
    return make_guard(result, build_not_selected(is_undefined), ErrorSite(span, make_error), selector, *rows)


def _make_non_numeric_error(value: Value, span: Span | None) -> SpecError:
    if isinstance(value, MissingCell):
        return value.make_error()
    if isinstance(value, Plate):
        example = ", ".join(format_value(keys.members[0]) if len(keys) else "i" for keys in value.keys)
        hint = f"Pick one, as in `{value.name}[{example}]`, or combine them with `all`, `any`, `count` or `sum`."
        return SpecTypeError(span, f"`{value.name}` is a whole plate, and one value is needed here", hint)
    has_decimal_comma = isinstance(value, Text) and "," in value and is_number(value)
    comma_hint = (
        'To read the comma as a decimal mark, declare the table `with decimal = ","`.' if has_decimal_comma else None
    )
    return SpecTypeError(span, f"{describe_value(value)} is not a number", comma_hint)
