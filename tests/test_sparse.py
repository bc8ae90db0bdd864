"""Sparse evaluation, against dense evaluation and against a rational speech act model in numpy."""

import random

import numpy as np
import pytest

import cogspec
from cogspec.ir import sparse
from cogspec.ir.axes import Axis
from cogspec.ir.builder import (
    apply_op,
    make_constant,
    make_iota,
    make_parameter,
    make_select,
    reduce_axis,
    substitute_axes,
)
from cogspec.ir.domains import FLOAT64
from cogspec.ir.evaluator import Schedule, evaluate_constant
from cogspec.ir.node import PARAMETRIC

SPEAKER_WEIGHTS = {
    "(referent % u = 0) * exp(beta * {listener})": lambda mask, beta, listener: mask * np.exp(beta * listener),
    "if referent % u = 0 then {listener} + beta else 0": lambda mask, beta, listener: mask * (listener + beta),
    "{listener} ^ beta / u": lambda mask, beta, listener: listener**beta / np.arange(1, 121)[:, None],
}
RSA = """
param beta = 1 in 0..10
set items = 1..120
var referent ~ uniform(items)
var said[t in 0..3] ~ proportional(u: (if t = 0 then referent % u = 0 else {weight}) for u in items)
let listener[t in 0..3, u in items, r in items] = P(referent = r | said[t] = u)
factor meant in items
query q = listener[3, 2, meant]
"""


@pytest.fixture
def sparse_reductions(monkeypatch):
    """The calls of `reduce_elements`, which show that a value stayed sparse."""
    calls = []
    monkeypatch.setattr(
        "cogspec.ir.nodes.reductions.reduce_elements", lambda *args: calls.append(args) or sparse.reduce_elements(*args)
    )
    monkeypatch.setenv("COGSPEC_BACKEND", "numpy")
    return calls


@pytest.mark.parametrize("weight", SPEAKER_WEIGHTS)
def test_nested_listener_with_a_sparse_lexicon(weight, sparse_reductions):
    def predict(beta):
        speaker = mask = (np.arange(1, 121) % np.arange(1, 121)[:, None] == 0) * 1.0
        for _ in range(4):
            speaker = speaker / speaker.sum(0)
            listener = speaker / speaker.sum(1, keepdims=True)
            speaker = SPEAKER_WEIGHTS[weight](mask, beta, listener)
        return listener[1]

    function = cogspec.loads(RSA.format(weight=weight.format(listener="listener[t - 1, u, referent]"))).function("q")
    assert function(beta=[0, 0.5, 2]) == pytest.approx(np.array([predict(beta) for beta in (0, 0.5, 2)]), rel=1e-10)
    sparse_reductions.clear()
    assert function(beta=2) == pytest.approx(predict(2), rel=1e-10)
    assert len(sparse_reductions) >= 6
    slope = (predict(1.5 + 1e-6) - predict(1.5 - 1e-6)) / 2e-6
    assert function.gradient(beta=1.5)["beta"] == pytest.approx(slope, abs=1e-7)


@pytest.mark.parametrize("seed", range(60))
def test_random_graph_has_the_same_values_as_in_dense_evaluation(seed, sparse_reductions):
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    rows, extra, columns = axes = Axis("row", 110), Axis("extra", 2), Axis("column", 110)
    mask = generator.random((110, 110)) < 0.03
    mask[0], mask[1] = True, False
    selector, scale = make_constant(mask, (rows, columns)), make_parameter("scale", -1, 1)
    vectors = [make_constant(generator.choice([0, 1, 2.5, -1, np.inf], axis.size), (axis,)) for axis in axes]
    node = apply_op("mul", scale, make_constant(mask * generator.random(mask.shape), (rows, columns)))
    outputs = [reduce_axis("add", node, rows)]
    for _ in range(6):
        other = rng.choice([*vectors, scale, selector, node, outputs[-1]])
        node = rng.choice([
            apply_op(rng.choice(["add", "mul", "div", "max", "lt", "mul_no_nan"]), node, other),
            apply_op(rng.choice(["exp", "log", "sqrt"]), node),
            make_select(selector, [other, node]),
            substitute_axes(node, {rows: make_iota(columns), columns: make_iota(rows)}),
        ])  # fmt: skip
        outputs += [node, reduce_axis(rng.choice(["add", "min", "max"]), node, rng.choice(axes))]
    schedule = Schedule(outputs, lambda node: node is scale or not node.flags & PARAMETRIC)
    inputs = {node: evaluate_constant(node)[..., None] for node in schedule.inputs if node is not scale}
    inputs[scale] = np.array([0.5, 0, -1])
    expected = schedule.run(FLOAT64, inputs, on_node_evaluated=lambda *_: None)  # an observer needs dense values
    assert not sparse_reductions
    for actual, dense in zip(schedule.run(FLOAT64, inputs), expected, strict=True):
        np.testing.assert_allclose(actual, dense, rtol=1e-9, atol=1e-12, strict=True)
    assert sparse_reductions
