"""Settling a function that needs a new program on nearly every call.

Such calls then run in Python. A program is still built now and then, in case its values do come
round again, but seldom enough to add little to the time that Python takes.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

MAX_BUILDS_IN_A_ROW, MAX_BUILDS_FOR_ANY_CAUSE = 8, 16
_PYTHON_TIME_PER_BUILD = 10
"""As a multiple of the time that the last build took."""

clock: Callable[[], float] = time.perf_counter


class _Build(NamedTuple):
    """When one program was traced and compiled, and why."""

    cause: str
    start: float
    seconds: float


class Retracing:
    """One function's latest builds."""

    def __init__(self) -> None:
        self.cause = ""
        """Why the last program was needed. Its builder sets this."""
        self._builds: collections.deque[_Build] = collections.deque(maxlen=MAX_BUILDS_FOR_ANY_CAUSE)
        self._seconds_owed = 0.0
        self._has_settled = False

    @property
    def is_paused(self) -> bool:
        """Whether a call that no program fits is to run in Python."""
        return self._seconds_owed > 0

    @property
    def is_constant(self) -> bool:
        """Whether builds have been taking most of the time."""
        return self._has_settled

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        start = clock()
        yield
        self._builds.append(_Build(self.cause, start, clock() - start))
        self._has_settled |= self._takes_most_of_the_time()
        if self._has_settled:
            self._seconds_owed = _PYTHON_TIME_PER_BUILD * self._builds[-1].seconds

    @contextlib.contextmanager
    def in_python(self) -> Iterator[None]:
        start = clock()
        try:
            yield
        finally:
            self._seconds_owed -= clock() - start

    def _takes_most_of_the_time(self) -> bool:
        builds = [*self._builds]
        latest = builds[-MAX_BUILDS_IN_A_ROW:]
        if len(latest) == MAX_BUILDS_IN_A_ROW and len({b.cause for b in latest}) == 1:
            builds = latest
        elif len(builds) < MAX_BUILDS_FOR_ANY_CAUSE:
            return False
        return 2 * sum(b.seconds for b in builds) > clock() - builds[0].start
