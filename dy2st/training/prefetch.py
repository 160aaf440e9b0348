"""Loading the next batches while the device works."""

import contextvars
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_DEPTH = 4


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, and the same exception in its turn. Closing it stops the thread."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(_DEPTH), threading.Event()

    def load() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=(load,), name="dy2st-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        thread.join(timeout=1)  # A loader that hangs must not hold up Ctrl-C.
