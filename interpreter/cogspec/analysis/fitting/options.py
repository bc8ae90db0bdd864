"""The options of `Spec.using`, which control how fits are run."""

from typing import NamedTuple

from cogspec.errors import UsageError


class Options(NamedTuple):
    intervals: bool = False
    folds: int | str | None = None  # a number of random folds, or a column with one fold for each level
    seed: int = 0
    jobs: int = 1
    scheduler: str | None = None
    progress: bool = False
    draws: int | None = None  # the minimum for each posterior, over all chains

    @property
    def has_workers(self) -> bool:
        return self.scheduler is not None or self.jobs > 1

    def validate_values(self) -> Options:
        check_integer_range("seed", self.seed, 0, 2**63)
        check_integer_range("jobs", self.jobs, 1, 256)
        if self.draws is not None:
            check_integer_range("draws", self.draws, 1, 1_000_000)
        if self.folds is not None and not (isinstance(self.folds, str) and self.folds):
            check_integer_range("folds", self.folds, 2, 1000)
        if self.scheduler is not None and self.jobs > 1:
            raise UsageError(None, "`jobs` is for this machine and `scheduler` for a cluster", "Give one of them.")
        return self


def check_integer_range(name: str, value: object, minimum: int, maximum: int) -> None:
    if not hasattr(value, "__index__") or not minimum <= value.__index__() <= maximum:
        raise UsageError(None, f"`{name}` must be an integer from {minimum} to {maximum:,}, not `{value}`")
