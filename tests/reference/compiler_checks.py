"""Differential checks of scans, native code and reverse mode. Each raises AssertionError on a mismatch."""

import math
import os
from unittest import mock

import numpy as np

import cogspec
from cogspec.backend.executable import Executable
from cogspec.compiler.elaboration import scans
from cogspec.ir.builder import broadcast_to, substitute_axes
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.derivatives import build_gradients, build_jacobians
from cogspec.ir.node import DEFERRED, RANDOM, get_axes
from cogspec.ir.verifier import verify_ir
from reference.checks import select_possible_queries
from reference.recurrences import LEVELS

_POINT_COUNT = 5  # more than one vector of lanes
_STEP = 1e-6


def use_scans(is_enabled=True):
    """Return a context in which even a short recurrence becomes a scan, or in which none does."""
    return mock.patch.object(scans, "MIN_SCAN_LENGTH", 4 if is_enabled else math.inf)


def use_backend(name):
    return mock.patch.dict(os.environ, COGSPEC_BACKEND=name)


def elaborate_queries(text, names):
    session = cogspec.loads(text).session
    with session.locate_errors(None):
        return resolve_queries([session.elaborate_statement(name).node for name in names])


def check_recurrence_values(spec):
    """Compare the scan and the unrolled recurrence with the reference, and their errors with each other."""
    expected = {k: spec.compute_value(spec.query, spec.rows, k=k) for k in LEVELS}
    errors = []
    for is_scanned in (True, False):
        with use_scans(is_scanned):
            try:
                rows = cogspec.loads(spec.text).run("q").rows
            except cogspec.SpecError as error:
                assert any(map(math.isnan, expected.values())), f"{is_scanned=}: {error}"
                errors.append((error.code, error.span and error.span.text))
                continue
        for row in rows:
            value = expected[row["at"].get("k", 1)]
            assert math.isclose(row["value"], value, abs_tol=1e-9), f"{is_scanned=}: {row} for {value}"
    assert not errors or errors == errors[:1] * 2, errors


def check_recurrence_code(spec):
    if not any(math.isnan(spec.compute_value(spec.query, spec.rows, k=k)) for k in LEVELS):
        with use_scans():
            assert_backends_and_derivatives_agree(elaborate_queries(spec.text, ["q"]), spec.seed)


def check_recurrence_fit(spec):
    """Compare the log likelihood of each subject, at its estimate, with the reference on that subject's rows alone."""
    groups = {subject: [row for row in spec.rows if row[0] == subject] for subject, *_ in spec.rows}

    def compute_log_likelihood(rows, **point):
        means = [spec.compute_value(spec.prediction, rows, t, k=2, **point) for t in range(1, len(rows) + 1)]
        residuals = [row[3] - mean - point["a"] for row, mean in zip(rows, means, strict=True)]
        return -sum(residual**2 + math.log(2 * math.pi) for residual in residuals) / 2

    if any(math.isnan(compute_log_likelihood(rows, a=a)) for rows in groups.values() for a in (0.01, 0.3137, 0.99)):
        return
    fit = f"fit f = d.y ~ normal(a + ({spec.prediction.text} with k = 2, b = 0.6219), 1) by d.subject"
    with use_scans(), use_backend(("numpy", "llvm")[len(spec.rows) % 2]):
        result = cogspec.loads(f"{spec.declarations}\n{fit}").run("f")
    for row, rows in zip(result.rows, groups.values(), strict=True):
        # The maximum may be at a discontinuity, where rounding decides the side.
        expected = [compute_log_likelihood(rows, a=row["estimates"]["a"] + shift) for shift in (0, -1e-9, 1e-9)]
        assert any(math.isclose(row["loglik"], value, abs_tol=1e-6) for value in expected), f"{row} for {expected}"


def check_native_code_and_reverse_mode(spec):
    assert_backends_and_derivatives_agree(
        elaborate_queries(spec.text, select_possible_queries(spec).queries), spec.seed
    )


def assert_backends_and_derivatives_agree(nodes, seed):
    """Compare native code with numpy on `nodes`, and reverse mode with forward mode and central differences."""
    with use_backend("numpy"):
        parameters = Executable(nodes).parameters
    if not parameters:
        return
    rng = np.random.default_rng(seed)
    points = {parameter: rng.uniform(0.05, 0.95, _POINT_COUNT) for parameter in parameters}

    def evaluate_nodes(outputs, backend, inputs=points):
        with use_backend(backend):
            return Executable(outputs)(inputs, _POINT_COUNT)

    node = nodes[seed % len(nodes)]
    reverse = build_gradients(node, parameters)
    [jacobian], axis = build_jacobians([node], parameters)
    forward = [broadcast_to(substitute_axes(jacobian, {axis: index}), get_axes(node)) for index in range(axis.size)]
    verify_ir(outputs := [*reverse, *forward, node, *nodes], forbidden_flags=RANDOM | DEFERRED)
    expected = evaluate_nodes(outputs, "numpy")
    is_defined = np.isfinite(expected[2 * axis.size])
    for index, actual in enumerate(evaluate_nodes(outputs, "llvm")):
        mask = is_defined if index < 2 * axis.size else ...
        np.testing.assert_allclose(actual[mask], expected[index][mask], 1e-8, 1e-10, err_msg=f"llvm, output {index}")
    for index, parameter in enumerate(parameters):
        gradient = expected[index]
        np.testing.assert_allclose(
            gradient[is_defined], expected[axis.size + index][is_defined], 1e-8, 1e-10, err_msg="forward mode"
        )
        above, below = (
            evaluate_nodes([node], "numpy", points | {parameter: points[parameter] + shift})[0]
            for shift in (_STEP, -_STEP)
        )
        is_smooth = np.abs(above + below - 2 * expected[2 * axis.size]) < 1e-10
        differences = (above - below)[is_smooth] / (2 * _STEP)
        np.testing.assert_allclose(gradient[is_smooth], differences, 1e-4, 1e-4, err_msg="central differences")


RECURRENCE_CHECKS = (check_recurrence_values, check_recurrence_code)
