"""Which library functions may be run once while tracing. Each library's record says."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import dy2st.libraries  # noqa: F401  It registers the records.
from dy2st.errors import Reason, Refusal
from dy2st.state.provenance import describe, is_users, library_of, package_of


def is_pure(function: Any) -> bool:
    if isinstance(function, type) and is_users(function):
        return all(is_users(base) or is_pure(base) for base in function.__mro__)
    package = package_of(function)
    inner = getattr(function, "__wrapped__", None) if package == "contextlib" else None
    if inner is not None and not is_users(inner):  # A library's `@contextmanager`.
        return is_pure(inner)
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    if is_users(function) and hasattr(function, "__self__"):  # Say, `__new__` of a user's class.
        return isinstance(function.__self__, type) and is_pure(function.__self__)
    return library_of(function).is_pure(function)


class GlobalStreams:
    """Where Python's and NumPy's global random streams stood when this was made."""

    def __init__(self) -> None:
        self._pythons, self._numpys = random.getstate(), np.random.get_state(legacy=False)

    def check(self, subject: str) -> None:
        """Undo and refuse any draw since then."""
        now = GlobalStreams()
        if self._pythons != now._pythons or _flat(self._numpys) != _flat(now._numpys):
            random.setstate(self._pythons)
            np.random.set_state(self._numpys)
            raise Refusal(Reason.IMPURE_CALL, subject)


def _flat(state: object) -> object:
    if isinstance(state, dict):
        return [_flat(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


@contextmanager
def without_random_draws(function: object) -> Iterator[None]:
    streams = GlobalStreams()
    try:
        yield
    finally:
        streams.check(describe(function))


def takes_arrays(function: Any) -> bool:
    """Whether it computes with its arguments, rather than only moving them around."""
    return library_of(function).computes(function)
