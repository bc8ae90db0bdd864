"""Relaxes the interpreter's limits during work on a spec, and reports exceeding them as a `SpecError`."""

import gc
import sys
from _thread import allocate_lock, get_ident  # importing `threading` would slow every start
from collections.abc import Iterator
from contextlib import contextmanager

from cogspec.errors import ResourceLimitError

_RECURSION_LIMIT = 50_000
_RETAINED_BLOCK_BYTES = 30 * 2**20


class _SharedRecursionLimit:
    """The limit is process-wide, so the first caller raises it and the last one restores it."""

    def __init__(self) -> None:
        self._lock = allocate_lock()
        self._active_count = 0
        self._original_limit = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._active_count:
                self._original_limit = sys.getrecursionlimit()
                sys.setrecursionlimit(max(self._original_limit, _RECURSION_LIMIT))
            self._active_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_count -= 1
            if not self._active_count and sys.getrecursionlimit() == _RECURSION_LIMIT:
                sys.setrecursionlimit(self._original_limit)


_RAISED_RECURSION_LIMIT = _SharedRecursionLimit()
_IMPORTING_THREAD_ID = get_ident()


def retain_freed_memory() -> None:
    """Keep the C allocator from returning array-sized blocks to the system, which costs a page fault at each reuse.

    Freeing one large block raises glibc's thresholds to its size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(_RETAINED_BLOCK_BYTES)


@contextmanager
def room_to_work() -> Iterator[None]:
    """Raise the recursion limit and pause garbage collection, which can free no term of a live spec.

    Only one thread ever pauses collection: overlapping calls from several could pause it indefinitely.
    """
    pauses_collection = get_ident() == _IMPORTING_THREAD_ID and gc.isenabled()
    try:
        if pauses_collection:
            gc.disable()
        with _RAISED_RECURSION_LIMIT:
            yield
    except RecursionError:
        hint = "For a long sequence use an indexed `let`, and for a long sum `sum(... for ...)`."
        raise ResourceLimitError(None, "definitions nest past the limit of about 5,000 deep", hint) from None
    except MemoryError:
        raise ResourceLimitError(
            None, "this needs more memory than there is", "Make the model or the design smaller."
        ) from None
    finally:
        if pauses_collection:
            gc.enable()
