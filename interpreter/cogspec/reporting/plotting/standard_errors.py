"""The data at one point of a fit's plot: their mean, its standard error, and the unit of analysis."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

import numpy as np

from cogspec.data.participant_columns import is_participant_column
from cogspec.ir.types import Array

type Levels = Sequence[Mapping[str, object]]

_MIN_UNORDERED_IDENTIFIERS = 5


def find_unit_columns(
    levels: Levels, fitted_by: Sequence[str], modelled: Collection[str], file_key: str | None
) -> list[str]:
    """Return the columns of `levels` that identify a participant, or none if the rows are independent.

    A conventional name comes first, then `fitted_by`, then `file_key`, which names the rows' files if there are
    several, then the layout of the columns not in `modelled`.
    """
    names = list(levels[0])
    named = [name for name in names if is_participant_column(name)]
    if named or fitted_by:
        return named[:1] or list(fitted_by)
    if file_key:
        return [file_key]
    scores = {
        name: score
        for name in names
        if name not in modelled and (score := _score_identifier([row[name] for row in levels], name == names[0]))
    }
    return [max(scores, key=scores.__getitem__)] if scores else []


def _score_identifier(cells: Sequence[object], is_first_column: bool) -> tuple[bool, int] | None:
    """Rank `cells` as participant identifiers: contiguous runs of rows first, then more distinct values."""
    counts = Counter(cells)
    is_text = all(isinstance(cell, str) for cell in counts)
    if len(counts) < 2 or None in counts or any(isinstance(cell, bool) for cell in counts):
        return None
    if 2 * len(counts) > len(cells) and not (is_text and is_first_column):
        return None  # a trial number, a timestamp or a measurement
    is_contiguous = sum(1 for _ in groupby(cells)) == len(counts)
    is_balanced = len(set(counts.values())) == 1
    is_plausible = is_contiguous or is_balanced or (is_text and len(counts) >= _MIN_UNORDERED_IDENTIFIERS)
    return (is_contiguous, len(counts)) if is_plausible else None


def encode_units(levels: Levels, columns: Sequence[str]) -> Array:
    """Return an integer for each row of `levels`, equal for rows that agree in `columns`."""
    codes: dict[tuple[object, ...], int] = {}
    return np.array([codes.setdefault(tuple([row[name] for name in columns]), len(codes)) for row in levels])


def compute_mean_and_error(
    observed: Array, trial_counts: Array, units: Array, is_proportion: bool
) -> tuple[float, float, bool]:
    """Return the mean of `observed`, its standard error, and whether that is clustered by `units`."""
    mean, total = float(np.average(observed, weights=trial_counts)), trial_counts.sum()
    distinct, codes = np.unique(units, return_inverse=True)
    if (count := len(distinct)) > 1:
        residuals = np.bincount(codes, trial_counts * (observed - mean))
        return mean, math.sqrt(count / (count - 1) * (residuals**2).sum()) / total, True
    if is_proportion:
        return mean, math.sqrt(max(mean * (1 - mean), 0) / total), False
    return mean, observed.std(ddof=1) / math.sqrt(total) if total > 1 else 0, False
