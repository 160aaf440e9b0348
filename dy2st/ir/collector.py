"""Keeping Python's garbage collector out of the making of a graph."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph's many small objects would set off a full collection, which can double its time.

    Those that are garbage by the end are then freed at once. A trace's may hold the caller's files.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            gc.enable()
