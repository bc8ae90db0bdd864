"""Unit tests of the IR: construction, per-node rules, the printer, the verifier and the depth of passes."""

import dataclasses
import math
import pickle
import sys
from fractions import Fraction

import numpy as np
import pytest

from cogspec.backend.executable import Executable
from cogspec.errors import DomainError
from cogspec.ir import builder
from cogspec.ir.axes import Axis
from cogspec.ir.builder import (
    apply_op,
    broadcast_to,
    make_constant,
    make_contraction,
    make_guard,
    make_iota,
    make_parameter,
    make_select,
    make_variable_ref,
    reduce_axis,
    replace_operands,
    substitute_axes,
)
from cogspec.ir.complement import build_complement
from cogspec.ir.derivatives import build_jacobians
from cogspec.ir.evaluator import evaluate_constant, evaluate_extended_range
from cogspec.ir.nan_tracing import trace_nan_source
from cogspec.ir.node import MAY_BE_NAN, PARAMETRIC, RANDOM, MissingRuleError, Node, define_node
from cogspec.ir.nodes.elementwise import Elementwise
from cogspec.ir.nodes.indexing import Gather
from cogspec.ir.nodes.loops import make_carry, make_fixed_point
from cogspec.ir.nodes.probabilistic import RandomVariableRef, VariableGroup
from cogspec.ir.nodes.reductions import Contract, Reduce
from cogspec.ir.primitives import IDENTITIES, PRIMITIVES, evaluate_exact, infer_primitive_range
from cogspec.ir.printer import format_ir
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.scalar.lowering import lower_to_scalars
from cogspec.ir.scalar.nodes import sort_scalar_nodes
from cogspec.ir.types import Interval
from cogspec.ir.verifier import VerificationError, verify_ir

ROW, COLUMN = Axis("row", 3), Axis("column", 2)
X, Y = make_parameter("x", 0, 1), make_parameter("y", 0, 1)
WEIGHTS = make_constant([1, 2, 4], (ROW,))
VECTOR = apply_op("mul", X, WEIGHTS)
GROUP = VariableGroup(lambda index: f"V[{index}]", None, 3, 2, lambda _: [])
CHAIN_LENGTH = 50_000

UNARY_OPS = {"neg", "exp", "log", "sqrt", "logistic", "abs", "not", "check_probability"}
UNARY_OPS |= {"floor", "round", "normal_cdf", "lgamma"}
LOGICAL_OPS = {"and", "or", "not"}


def evaluate_at(output, point, is_reused=False):
    batch = {parameter: np.array([value], float) for parameter, value in point.items()}
    return Executable([output], is_reused)(batch)[0][..., 0]


def assert_jacobian_matches_finite_differences(output, point, step=1e-6):
    [jacobian], axis = build_jacobians([output], list(point))
    actual = evaluate_at(broadcast_to(jacobian, (*output.axes, axis)), point)
    for index, (parameter, value) in enumerate(point.items()):
        upper, lower = (evaluate_at(output, point | {parameter: value + shift}) for shift in (step, -step))
        np.testing.assert_allclose(actual[..., index], (upper - lower) / (2 * step), rtol=1e-5, atol=1e-7)


def make_linear_loop(parameter):
    """Return the fixed point of v = `parameter` + v / 2, which is 2 * `parameter`."""
    carry = make_carry(())
    update = apply_op("add", parameter, apply_op("div", carry, 2))
    converged = apply_op("lt", apply_op("abs", apply_op("sub", update, carry)), 1e-12)
    return make_fixed_point(builder, [carry], [0], [update], converged, 1e-12)


# Construction


@pytest.mark.parametrize("field", ["operands", "axes", "flags", "op"])
def test_nodes_are_immutable(field):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(VECTOR, field, None)


@pytest.mark.parametrize(
    "build_node",
    [
        lambda: apply_op("exp", apply_op("mul", X, Y)),
        lambda: make_constant([1, 2, 3], (ROW,)),
        lambda: make_iota(ROW),
        lambda: make_select(apply_op("lt", X, Y), [X, Y]),
        lambda: broadcast_to(X, (COLUMN,)),
        lambda: reduce_axis("add", VECTOR, ROW),
        lambda: substitute_axes(VECTOR, {ROW: make_iota(COLUMN)}),
        lambda: make_variable_ref(GROUP, 1),
    ],
    ids=["elementwise", "constant", "iota", "select", "broadcast", "reduce", "gather", "variable"],
)
def test_equal_nodes_are_hash_consed(build_node):
    assert build_node() is build_node()


def test_hash_consing_distinguishes_ops_operands_and_axes():
    nodes = [apply_op("sub", X, Y), apply_op("sub", Y, X), apply_op("add", X, Y), apply_op("sub", X, 2)]
    nodes += [make_constant([1, 2, 3], (axis,)) for axis in (ROW, Axis("row", 3))]
    assert len(set(nodes)) == len(nodes)


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("add", (0.1, 0.2), Fraction(3, 10)),
        ("div", (1, 3), Fraction(1, 3)),
        ("pow", (2, -2), Fraction(1, 4)),
        ("binomial", (1, 3, 0.5), Fraction(3, 8)),
        ("add", (0, X), X),
        ("mul", (X, 1), X),
        ("pow", (X, 1), X),
        ("mul_no_nan", (X, 0), 0),
        ("or", (1, X), 1),
    ],
)
def test_constants_and_identities_fold(op, operands, expected):
    assert apply_op(op, *operands) == expected


def test_constant_indices_fold():
    assert make_select(1, [X, Y]) is Y
    assert substitute_axes(WEIGHTS, {ROW: 2}) == 4
    assert substitute_axes(VECTOR, {ROW: make_iota(ROW)}) is VECTOR


def test_flags_propagate_from_operands():
    assert apply_op("div", X, 2).flags == PARAMETRIC
    assert apply_op("add", apply_op("log", X), make_variable_ref(GROUP, 0)).flags == PARAMETRIC | MAY_BE_NAN | RANDOM


# NaN and tolerances


def test_only_absorbing_operations_mask_nan():
    undefined, point = apply_op("log", apply_op("neg", X)), {X: 0.5, Y: 0}
    assert math.isnan(evaluate_at(apply_op("mul", undefined, 0), point))
    assert math.isnan(evaluate_at(apply_op("pow", undefined, Y), point))
    assert evaluate_at(apply_op("mul_no_nan", undefined, Y), point) == 0
    assert evaluate_at(apply_op("and", undefined, Y), point) == 0
    assert evaluate_at(make_select(apply_op("lt", Y, X), [undefined, X]), point) == 0.5


def test_nan_is_traced_to_the_failed_guard():
    guard = make_guard(VECTOR, apply_op("le", VECTOR, 1), lambda value: DomainError(None, f"{value} > 1"), VECTOR)
    total = reduce_axis("add", apply_op("exp", guard), ROW)
    assert trace_nan_source(total, {}, {X: np.array([0.5])}).message == "2.0 > 1"


def test_comparison_tolerates_only_rounding_error():
    is_equal = apply_op("eq", apply_op("add", X, Y), 0.3)
    assert evaluate_at(is_equal, {X: 0.1, Y: 0.2}) == 1
    assert evaluate_at(is_equal, {X: 0.1, Y: 0.2 + 1e-12}) == 0


def test_complement_of_logistic_avoids_cancellation():
    complement = build_complement(apply_op("logistic", X))
    assert evaluate_at(complement, {X: 40}) == pytest.approx(math.exp(-40), rel=1e-12, abs=0)


# Rules


@pytest.mark.parametrize("op", PRIMITIVES)
def test_primitive_partials_match_finite_differences(op):
    fixed = {"binomial": (2, 5, X), "guard": (X, 1), "mod": (apply_op("mul", 7, X), Y)}
    if op in LOGICAL_OPS:
        operands = [apply_op("lt", X, 0.5), apply_op("lt", Y, 0.5)]
    else:
        operands = [apply_op("sub", X, 0.5) if op == "abs" else X, Y]
    output = apply_op(op, *fixed.get(op, operands[: 1 if op in UNARY_OPS else 2]))
    for x, y in np.random.default_rng(0).uniform(0.05, 0.95, (6, 2)):
        assert_jacobian_matches_finite_differences(output, {X: x, Y: y})


@pytest.mark.parametrize(
    "output",
    [
        *(reduce_axis(op, apply_op("sub", VECTOR, Y), ROW) for op in ("add", "mul", "min", "max")),
        reduce_axis("mul", apply_op("sub", VECTOR, 0.5), ROW),  # one element is 0
        make_select(apply_op("lt", WEIGHTS, 2), [VECTOR, Y]),
        substitute_axes(VECTOR, {ROW: make_constant([2, 0], (COLUMN,))}),
        broadcast_to(apply_op("mul", X, Y), (COLUMN,)),
        make_contraction("mul", VECTOR, apply_op("pow", WEIGHTS, Y), ((ROW,), (ROW,)), (ROW,)),
        make_linear_loop(apply_op("mul", X, Y)),
    ],
    ids=["sum", "product", "min", "max", "product with zero", "select", "gather", "broadcast", "contract", "loop"],
)
def test_node_tangents_match_finite_differences(output):
    verify_ir([output])
    assert_jacobian_matches_finite_differences(output, {X: 0.25, Y: 0.7})


def sample_operand(rng, op, index):
    """Return a random interval for operand `index` of `op`, and values in it that include its bounds."""
    if op in LOGICAL_OPS or (op, index) == ("guard", 1):
        interval = Interval(0, 1, is_integer=True)
    elif op == "binomial":
        interval = Interval(0, 6, is_integer=True) if index < 2 else Interval(0, 1)
    else:
        interval = Interval(*sorted(rng.integers(-3, 5, 2).tolist()), is_integer=bool(rng.integers(2)))
    low, high, is_integer = interval
    values = np.concatenate([rng.uniform(low, high, 40), rng.choice([low, high, np.clip(0, low, high)], 40)])
    return interval, rng.permutation(np.round(values) if is_integer else values)


def sample_operands(rng, op):
    arity = 1 if op in UNARY_OPS else 3 if op == "binomial" else 2
    return zip(*(sample_operand(rng, op, index) for index in range(arity)), strict=True)


@pytest.mark.parametrize("op", PRIMITIVES)
def test_primitive_range_contains_sampled_values(op):
    rng = np.random.default_rng(0)
    for _ in range(200):
        intervals, operands = sample_operands(rng, op)
        low, high, is_integer = infer_primitive_range(op, list(intervals))
        with np.errstate(all="ignore"):
            values = PRIMITIVES[op].evaluate(*operands)
        values = values[~np.isnan(values)]
        assert ((low - 1e-12 <= values) & (values <= high + 1e-12)).all(), intervals
        assert not is_integer or (values == np.round(values)).all(), intervals


@pytest.mark.parametrize("op", [op for op, primitive in PRIMITIVES.items() if primitive.evaluate_exact])
def test_primitive_exact_value_matches_float_value(op):
    rng, compared_count = np.random.default_rng(0), 0
    for _ in range(20):
        operands = np.round(np.multiply(list(sample_operands(rng, op))[1], 4)) / 4
        with np.errstate(all="ignore"):
            values = PRIMITIVES[op].evaluate(*operands)
        for arguments, value in zip(operands.T.tolist(), values, strict=True):
            # A probability of 0 as a divisor, or a negative one, is outside the domain of `prob_div`.
            if (exact := evaluate_exact(op, tuple(arguments))) is not None and (op != "prob_div" or min(arguments) > 0):
                assert value == pytest.approx(float(exact), abs=1e-12), arguments
                compared_count += 1
    assert compared_count


@pytest.mark.parametrize("op", IDENTITIES)
def test_reduction_range_contains_sampled_values(op):
    is_logical = op in LOGICAL_OPS
    output = reduce_axis(op, apply_op("lt", VECTOR, 1) if is_logical else apply_op("sub", VECTOR, 1), ROW)
    low, high, _ = infer_range(output)
    assert all(low <= evaluate_at(output, {X: x}) <= high for x in np.linspace(0, 1, 9))


@define_node
class NodeWithoutRules(Node):
    pass


@pytest.mark.parametrize(
    ("run_pass", "rule"),
    [
        (lambda node: evaluate_at(node, {X: 0.5}), "evaluation"),
        (infer_range, "range"),
        (lambda node: build_jacobians([node], [X]), "derivative"),
        (lambda node: verify_ir([node]), "axis"),
        (lambda node: replace_operands(node, [Y]), "replace its operands"),
        (lambda node: lower_to_scalars([node]), "evaluation"),
    ],
)
def test_missing_rule_raises(run_pass, rule):
    with pytest.raises(MissingRuleError, match=f"NodeWithoutRules has no .*{rule}"):
        run_pass(NodeWithoutRules((X,), (), PARAMETRIC))


# The printer and the verifier


def test_printer_writes_each_node_once_in_ssa_form():
    assert format_ir([reduce_axis("add", apply_op("div", VECTOR, X), ROW), 1]).splitlines() == [
        "%0 = Parameter(name=x, bounds=0..1) : [] parametric",
        "%1 = Constant(values=[1, 2, 4]) : [row:3]",
        "%2 = Elementwise(%0, %1, op=mul) : [row:3] parametric",
        "%3 = Elementwise(%2, %0, op=div) : [row:3] parametric may_be_nan",
        "%4 = Reduce(%3, op=add, axis=row) : [] parametric may_be_nan",
        "return %4, 1",
    ]


def test_printer_distinguishes_axes_with_one_name():
    assert "[row:3, row.1:2]" in format_ir([broadcast_to(WEIGHTS, (Axis("row", 2),))])


def test_printer_replaces_control_characters():
    assert "\x1b" not in format_ir([make_parameter("\x1b[2J", 0, 1)])


def test_printer_includes_loop_bodies():
    text = format_ir([make_linear_loop(X)])
    assert "Carry()" in text and "op=div" in text


MALFORMED_NODES = {
    "not sorted": Elementwise((X, 1), (COLUMN, ROW), PARAMETRIC, "add"),
    "axes should be": Elementwise((VECTOR, 1), (), PARAMETRIC, "add"),
    "flag of an operand is missing": Elementwise((X, 1), (), 0, "add"),
    "primitive is unknown": Elementwise((X,), (), PARAMETRIC, "tan"),
    "not associative": Reduce((VECTOR,), (), PARAMETRIC, "sub", ROW),
    "lacks the reduced axis": Reduce((VECTOR,), (ROW,), PARAMETRIC, "add", COLUMN),
    "index depends on a parameter": Gather((WEIGHTS, X), (), PARAMETRIC, (ROW,)),
    "lacks an indexed axis": Gather((WEIGHTS, 0), (ROW,), 0, (COLUMN,)),
    "view differs in shape": Contract((VECTOR, WEIGHTS), (), PARAMETRIC, "mul", ((ROW,), (COLUMN,))),
    "update differs in axes": dataclasses.replace(make_linear_loop(X), updates=(VECTOR,)),
    "index is not constant": RandomVariableRef((X,), (), RANDOM | PARAMETRIC, GROUP),
    "forbidden flags": make_carry(()),
}


@pytest.mark.parametrize("violation", MALFORMED_NODES)
def test_verifier_rejects_malformed_node(violation):
    with pytest.raises(VerificationError, match=violation):
        verify_ir([apply_op("exp", MALFORMED_NODES[violation])])


def test_verifier_rejects_only_the_forbidden_flags():
    variable = make_variable_ref(GROUP, 0)
    verify_ir([variable], forbidden_flags=PARAMETRIC)
    with pytest.raises(VerificationError, match="forbidden flags"):
        verify_ir([variable], forbidden_flags=RANDOM)


def test_pickling_preserves_sharing_and_values():
    output = reduce_axis("add", apply_op("mul", VECTOR, make_linear_loop(X)), ROW)
    restored, parameter = pickle.loads(pickle.dumps((output, X)))
    assert format_ir([restored]) == format_ir([output])
    assert evaluate_at(restored, {parameter: 0.5}) == pytest.approx(3.5)


# Depth


@pytest.fixture
def default_recursion_limit():
    original = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(original)


def build_chain(start, extend):
    for _ in range(CHAIN_LENGTH):
        start = extend(start)
    return start


@pytest.mark.usefixtures("default_recursion_limit")
def test_analysis_and_evaluation_do_not_recurse():
    x = make_parameter("x", 0, 1)
    chain, expected = build_chain(x, lambda node: apply_op("add", node, x)), CHAIN_LENGTH + 1
    verify_ir([chain])
    assert len(format_ir([chain]).splitlines()) == expected + 1
    assert infer_range(chain) == Interval(0, expected)
    assert evaluate_at(chain, {x: 0.5}) == evaluate_at(chain, {x: 0.5}, is_reused=True) == expected / 2
    assert evaluate_extended_range([chain], {x: np.array([0.5])})[0] == expected / 2
    assert evaluate_constant(build_jacobians([chain], [x])[0][0]) == expected
    assert len(sort_scalar_nodes([lower_to_scalars([chain])[0].item()])) == expected


@pytest.mark.usefixtures("default_recursion_limit")
def test_substitution_does_not_recurse():
    axis = Axis("index", 3)
    chain = build_chain(make_variable_ref(GROUP, make_iota(axis)), lambda node: apply_op("not", node))
    node = substitute_axes(chain, {axis: 2})
    assert build_chain(node, lambda node: node.operands[0]) is make_variable_ref(GROUP, 2)


@pytest.mark.usefixtures("default_recursion_limit")
def test_complement_does_not_recurse():
    x = make_parameter("x", 0, 50)
    chain = build_chain(apply_op("logistic", x), lambda node: apply_op("check_probability", node))
    leaf = build_chain(build_complement(chain), lambda node: node.operands[0])
    assert leaf is apply_op("logistic", apply_op("neg", x))
