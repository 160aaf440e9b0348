"""Letting Ctrl-C stop a compiled loop on the CPU.

Python runs a signal's handler only between its own instructions, so not while a program runs. But
it writes the signal's number at once to the file that `signal.set_wakeup_fd` names. Here that file
is mapped into memory and given to the program as an array, which its loops keep reading.
"""

import contextlib
import functools
import mmap
import os
import signal
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

PAGE_SIZE = 4096
IS_POSSIBLE = os.name == "posix"
_SIGINT = bytes([signal.SIGINT])


class _Page:
    """A file, and an array that shares its memory."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)
        self.file.truncate(PAGE_SIZE)
        self.descriptor = self.file.fileno()
        os.set_blocking(self.descriptor, False)
        self.memory = mmap.mmap(self.descriptor, PAGE_SIZE)
        with jax.transfer_guard("allow"):
            self.array = jax.device_put(np.frombuffer(self.memory, np.uint8), may_alias=True)

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):
            self.file.close()


@functools.cache
def _page() -> _Page | None:
    try:
        return _Page()
    except OSError:  # There is nowhere to make a file.
        return None


@functools.cache
def _blank() -> jax.Array:
    with jax.transfer_guard("allow"):
        array: jax.Array = jax.device_put(np.zeros(PAGE_SIZE, np.uint8))
    return array


if IS_POSSIBLE:
    os.register_at_fork(after_in_child=_page.cache_clear)

_watched: list[_Page] = []


def is_interrupted() -> bool:
    """Whether the running program has been told to stop, so that its values mean nothing."""
    return any(page.memory.find(_SIGINT, 0) >= 0 for page in _watched)


def call(program: Callable[..., list[Any]], can_repeat: bool, *inputs: Any) -> list[Any]:
    """Run `program(*inputs, page)` to its end, or until Ctrl-C.

    A handler of the user's own may raise nothing. Then a program that has been stopped is run
    again, and one that cannot be repeated is never stopped.
    """
    may_stop = can_repeat or signal.getsignal(signal.SIGINT) is signal.default_int_handler
    page = _page() if may_stop and not _watched else None
    try:
        previous = signal.set_wakeup_fd(page.descriptor) if page else -1
    except ValueError:  # Only the main thread gets signals.
        page = None
    if page is None:
        return program(*inputs, _blank())
    try:
        _watched.append(page)
        outputs = program(*inputs, page.array)
        if outputs:
            outputs[0].block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError):  # The latter from JAX's fast dispatch.
        if not is_interrupted():
            raise
        raise KeyboardInterrupt from None  # It was raised in a callback, and XLA wrapped it.
    finally:
        signal.set_wakeup_fd(previous)
        _watched.pop()
        was_stopped = page.memory[0] and _SIGINT in _retire(page, previous)
    if was_stopped and not can_repeat:
        raise KeyboardInterrupt
    return call(program, True, *inputs) if was_stopped else outputs


def _retire(page: _Page, previous: int) -> bytes:
    """The page is not wiped, as the program may not have seen it yet."""
    _page.cache_clear()
    signals = page.memory[:].rstrip(b"\0")
    if previous >= 0:  # An event loop is waiting for them.
        with contextlib.suppress(OSError):
            os.write(previous, signals)
    return signals
