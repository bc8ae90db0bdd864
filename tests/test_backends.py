"""The LLVM back end against the numpy evaluator, which is the reference."""

import inspect
import itertools
import math
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import cogspec
from cogspec.backend.llvm.kernel import Kernel
from cogspec.ir.builder import apply_op, make_parameter
from cogspec.ir.primitives import PRIMITIVES

MAGNITUDES = [
    0,
    5e-324,
    1e-310,
    1e-260,
    1e-60,
    0.1,
    0.3,
    0.7,
    1 - 1e-16,
    1,
    1 + 5e-14,
    2,
    3,
    37.5,
    709.7,
    745,
    1e308,
    math.inf,
]
EDGE_VALUES = [*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES), math.nan]
COUNTS = [-1, 0, 1, 7, 40]  # the compiler gives `binomial` only integer counts


def run_natively(op, *arrays):
    parameters = [make_parameter(f"x{index}", -math.inf, math.inf) for index in range(len(arrays))]
    kernel = Kernel([apply_op(op, *parameters)], operation_count=1)
    [result], is_finite = kernel.run(dict(zip(parameters, arrays, strict=True)), len(arrays[0]))
    assert is_finite == np.isfinite(result).all()
    return result


@pytest.mark.parametrize("op", PRIMITIVES)
def test_primitive_agrees_at_edge_values(op):
    parameters = inspect.signature(PRIMITIVES[op].lower).parameters.values()
    arity = sum(parameter.kind != parameter.VAR_POSITIONAL for parameter in parameters) - 1
    domains = [COUNTS, COUNTS[1:], [0, 1e-310, 0.3, 1, math.nan]] if op == "binomial" else [EDGE_VALUES] * arity
    arrays = np.array(list(itertools.product(*domains)), float).T
    with np.errstate(all="ignore"):
        expected = PRIMITIVES[op].evaluate(*arrays)
    atol = 1e-15 if op == "lgamma" else 1e-323  # Python's `lgamma` has only absolute accuracy near its zeros
    np.testing.assert_allclose(run_natively(op, *arrays), expected, rtol=1e-13, atol=atol)


@pytest.mark.parametrize("op", ["exp", "log"])
def test_elementary_function_is_within_two_ulps(op):
    rng = np.random.default_rng(0)
    exponents = np.concatenate([rng.uniform(-570, 709, 100_000), rng.normal(0, 1, 100_000), rng.normal(0, 1e-6, 1000)])
    values = exponents if op == "exp" else np.exp(exponents)
    np.testing.assert_array_max_ulp(run_natively(op, values), getattr(np, op)(values), maxulp=2)


@pytest.mark.parametrize("point_count", [1, 2, 3, 4, 5, 7, 400_001])
def test_every_batch_size_is_computed_whole(point_count, monkeypatch):
    monkeypatch.setenv("COGSPEC_BACKEND", "llvm")
    function = cogspec.loads("param a = 0.5\nparam b = 0.5\nfactor k in 1..20\nquery q = a * k + b").function("q")
    points = np.random.default_rng(0).random((point_count, 2))
    assert np.array_equal(function(a=points[:, 0], b=0.25), points[:, :1] * np.arange(1, 21) + 0.25)


def test_numpy_evaluator_is_used_without_llvmlite():
    script = """
import sys; sys.modules["llvmlite"] = None
import cogspec, numpy
print(cogspec.loads("param a = 0.5\\nfactor k in 1..900\\nquery q = a * k").function("q")(a=numpy.ones(60_000))[-1, -1])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "900.0\n"


def test_interrupt_stops_native_work():
    script = """
import cogspec, numpy
text = "param a = 0.5\\nlet v[t in 0..20000] = if t = 0 then a else exp(-v[t - 1]) * a\\nquery q = v[20000]"
function = cogspec.loads(text).function("q")
function(a=0.5)
print(flush=True)
function(a=numpy.full(50_000_000, 0.5))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(1.5)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]  # the whole call would take hours
