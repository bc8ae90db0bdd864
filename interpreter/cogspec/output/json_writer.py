"""Writes results as one object of strict JSON."""

import json
import math
from collections.abc import Sequence
from typing import TextIO

from cogspec.output.result_data import ResultData


def write_json(results: Sequence[ResultData], stream: TextIO) -> None:
    document: dict[str, object] = {"results": {result.name: result.rows for result in results}}
    if notes := {result.name: result.notes for result in results if result.notes}:
        document["notes"] = notes
    try:
        text = json.dumps(document, allow_nan=False)
    except ValueError:  # Non-finite values are rare, and scanning for them costs more than encoding.
        text = json.dumps(_replace_non_finite(document), allow_nan=False)
    print(text, file=stream)


def _replace_non_finite(entry: object) -> object:
    """Return `entry` with each NaN or infinity replaced by `None`, since JSON cannot represent them."""
    match entry:
        case dict():
            return {key: _replace_non_finite(value) for key, value in entry.items()}
        case list() | tuple():
            return [_replace_non_finite(value) for value in entry]
        case float() if not math.isfinite(entry):
            return None
    return entry
