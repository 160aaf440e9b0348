"""Room for Python's frames: a higher limit, and one large block of memory.

CPython keeps frames in blocks of 16 KiB. It maps a block when a call needs one, and unmaps it on
the return. A trace's stack is many blocks deep, so that would happen thousands of times, and take
up to a sixth of a first call.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_EXTRA_FRAMES = 8000
_limit_lock = threading.Lock()


def with_stack_room(function: Callable[[], T]) -> T:
    return function()


# This frame needs just over 1 MiB, and so gets 2. The frames above it go in the other half.
with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**17)


@contextlib.contextmanager
def deep_stack() -> Iterator[None]:
    """A converted call takes several frames, and a staged branch a few dozen, in the passes too."""
    _move_limit(_EXTRA_FRAMES)
    try:
        yield
    finally:
        _move_limit(-_EXTRA_FRAMES)


def _move_limit(step: int) -> None:
    with _limit_lock:  # Several threads may be compiling.
        sys.setrecursionlimit(sys.getrecursionlimit() + step)
