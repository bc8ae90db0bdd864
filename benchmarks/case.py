"""The definition of a benchmark: a spec, its input files and the command to run."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple


class Job(NamedTuple):
    spec: str
    files: Mapping[str, str] = {}
    command: tuple[str, ...] = ("run",)  # a command and its arguments, without the spec's file


class Case(NamedTuple):
    """One feature at two sizes. `small` and `large` build their jobs on demand from seeded simulated data."""

    name: str
    small: Callable[[], Job]
    large: Callable[[], Job]


def make_case(name: str, make_job: Callable[..., Job], small: object, large: object, *arguments: str) -> Case:
    """Return a case whose jobs are `make_job(small, *arguments)` and `make_job(large, *arguments)`."""
    return Case(name, partial(make_job, small, *arguments), partial(make_job, large, *arguments))


def format_csv(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    return "".join(",".join(map(str, row)) + "\n" for row in [header, *rows])
