"""Calling a function with one large block of memory for Python's frames.

CPython keeps frames in blocks of 16 KiB. It maps a block when a call needs one, and unmaps it on
the return. A trace's stack is many blocks deep, so that would happen thousands of times, and take
up to a sixth of a first call.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_stack_room(function: Callable[[], T]) -> T:
    return function()


# This frame needs just over 1 MiB, and so gets 2. The frames above it go in the other half.
with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**17)
