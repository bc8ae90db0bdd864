"""The values of a parameter at which a comparison in the model, such as `x > t`, changes its result."""

from collections.abc import Iterator, Sequence

import numpy as np

from cogspec.analysis.fitting.objective import Objective
from cogspec.backend.executable import Executable
from cogspec.ir import builder
from cogspec.ir.axes import count_elements
from cogspec.ir.node import CARRIED, PARAMETRIC, Node, Operand
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.loops import make_carry
from cogspec.ir.nodes.scan import Scan, make_scan
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array

_MAX_REFINEMENTS = 4
_BREAKPOINT_RTOL = 1e-10  # breakpoints this close are merged
_MAX_BLOCK_ELEMENTS = 2_000_000  # of the differences that are held at once


class BreakpointLocator:
    """Finds the roots of the difference between the two sides of every parametric comparison."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        differences = {bucket: list(_find_differences(bucket.arguments)) for bucket in objective.buckets}
        outputs = [node for nodes in differences.values() for node in nodes]
        operands = set(sort_topologically(outputs, _get_parametric_inputs))
        self.coordinates = [i for i, node in enumerate(objective.likelihood.parameters.values()) if node in operands]
        # A scan's body is undefined at its first step and after the last trial of a group, in any numeric domain.
        retries = not any(isinstance(node, Scan) for node in operands)
        self._executables = {
            bucket: Executable(nodes, False, _MAX_REFINEMENTS, optimizes_code=False, retries_in_extended_range=retries)
            for bucket, nodes in differences.items()
        }
        self._difference_count = max(1, sum(count_elements(node.axes) for node in outputs))

    def find_breakpoints(self, groups: Array, points: Array, coordinate: int, grid: Array) -> list[Array]:
        """Return the sorted breakpoints of `coordinate` for each of `groups`, at its row of `points`.

        Roots are bracketed on `grid` and located by regula falsi, which is exact for linear comparisons.
        """
        breakpoints = [np.empty(0)] * len(groups)
        block_size = 1 + _MAX_BLOCK_ELEMENTS // (2 * len(grid) * self._difference_count)
        for start in range(0, len(groups), block_size):
            rows = np.arange(len(groups))[start : start + block_size]
            grids = np.tile(grid, (len(rows), 1))
            for _ in range(_MAX_REFINEMENTS):
                differences = self._evaluate_differences(groups[rows], points[rows], coordinate, grids)
                changed = []
                for row, values, row_grid in zip(rows, differences, grids, strict=True):
                    roots, previous = _interpolate_roots(values, row_grid), breakpoints[row]
                    if len(roots) != len(previous) or not np.allclose(roots, previous, _BREAKPOINT_RTOL, 0):
                        breakpoints[row] = roots
                        changed += [row] if len(roots) else []
                if not len(rows := np.array(changed)):
                    break
                samples = [subsample_evenly(breakpoints[row], len(grid)) for row in rows]
                grids = np.sort([np.concatenate([grid, sample]) for sample in samples])
        return breakpoints

    def _evaluate_differences(self, groups: Array, points: Array, coordinate: int, grids: Array) -> Array:
        """Return, for each of `groups`, its differences (rows) at each value in its grid (columns)."""
        objective, width = self._objective, grids.shape[1]
        moved = points.repeat(width, axis=0)
        moved[:, coordinate] = grids.ravel()
        differences = np.full((self._difference_count, len(moved)), np.nan)
        for bucket, indices, inputs in objective.split_runs(groups.repeat(width), moved):
            offset = 0
            for array in self._executables[bucket](inputs, len(indices)):
                rows = array.reshape(-1, len(indices))
                differences[offset : (offset := offset + len(rows)), indices] = rows
        return differences.reshape(-1, len(groups), width).swapaxes(0, 1)


def _find_differences(outputs: Sequence[Operand]) -> Iterator[Node]:
    """Yield the difference between the sides of each parametric comparison under `outputs`, in scans too."""
    for node in sort_topologically(outputs, _get_parametric_inputs):
        if isinstance(node, Scan):
            yield from _record_differences(node)
        elif isinstance(node, Elementwise) and node.op in ("lt", "le") and node.flags & (PARAMETRIC | CARRIED):
            difference = builder.apply_op("sub", *node.operands)
            assert isinstance(difference, Node)
            yield difference


def _record_differences(scan: Scan) -> list[Node]:
    """Return the differences in the body of `scan` at every step, from a scan that has a carry for each."""
    differences = [node for node in _find_differences(scan.updates) if node.flags & CARRIED]
    if not differences:
        return []
    initial_values = dict(zip(scan.carries, scan.operands, strict=False))
    initial_values |= {make_carry(node.axes): 0 for node in differences}
    sequences = dict(zip(scan.slices, scan.get_sequences(), strict=True))
    updates = [*scan.updates, *differences]
    extended = make_scan(builder, scan.axis, initial_values, sequences, updates, scan.is_reversed)
    return [node for node in extended.extract_histories(builder)[len(scan.carries) :] if isinstance(node, Node)]


def subsample_evenly(array: Array, count: int) -> Array:
    """Return `count` evenly spaced elements of `array`, including its first and last."""
    return np.asarray(array[np.linspace(0, len(array) - 1, count).round().astype(np.intp)])


def _get_parametric_inputs(node: Node) -> list[Node]:
    """Omit the condition of a guard, and that of a selection among equal options, since neither changes the value."""
    inputs = node.operands[:1] if isinstance(node, Elementwise) and node.op == "guard" else node.get_inputs()
    if isinstance(node, Select) and len(set(node.operands[1:])) == 1:
        inputs = node.operands[1:2]
    return [operand for operand in inputs if isinstance(operand, Node) and operand.flags & (PARAMETRIC | CARRIED)]


def _interpolate_roots(values: Array, grid: Array) -> Array:
    """Return the distinct roots of the piecewise linear functions whose values on `grid` are `values`."""
    signs: Array = np.sign(values)
    rows, columns = (abs(np.diff(signs)) > 0).nonzero()
    left, right = values[rows, columns], values[rows, columns + 1]
    with np.errstate(all="ignore"):
        fractions = np.where(np.isfinite(left - right), left / (left - right), 0.5)
    roots = np.sort(grid[columns] * (1 - fractions) + grid[columns + 1] * fractions)
    return np.asarray(roots[np.diff(roots, prepend=-np.inf) > _BREAKPOINT_RTOL * abs(roots)])
