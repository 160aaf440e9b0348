"""Generators that are dropped while they wait inside a `with` or a `try`.

Python closes a generator as soon as nothing refers to it, which runs its `finally` blocks. A trace
keeps its objects alive, so it asks after each statement and call which of them it alone still
holds. A cleanup that cannot be run at Python's moment, on every path, is refused.
"""

import sys
from types import FrameType, GeneratorType, TracebackType
from typing import TypeVar

from dy2st.errors import Escape, Reason, Refusal, Site, current_site
from dy2st.staging.regions import advance
from dy2st.staging.trace import Trace, current

T = TypeVar("T")


class Cleanup:
    """Rewritten code puts this around each `with` or `try` that yields and has cleaning to do."""

    def __enter__(self) -> None:
        self.trace = trace = current()
        if trace is None or not _is_followed(trace, sys._getframe(1)):
            self.trace = None
            return
        self.site, self.region, self.since = current_site(), trace.region, trace.journal.now()
        trace.calls.cleanups.append(self)

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        trace = self.trace
        if trace is None or self not in trace.calls.cleanups:
            return
        trace.calls.cleanups.remove(self)
        is_skipped = trace.region is not self.region or trace.parked_since(self.since)
        if is_skipped and current() is trace and not isinstance(error, Escape):
            raise _refusal(Reason.ITERATOR, "a generator that has to clean up", self.site)


def _refusal(reason: Reason, subject: str, site: Site | None) -> Refusal:
    refusal = Refusal(reason, subject, site)
    vars(refusal)["is_for_cleanup"] = True
    return refusal


def is_for_cleanup(refusal: Refusal) -> bool:
    """Then no piece may be traced either: its garbage would keep the generator alive."""
    return "is_for_cleanup" in vars(refusal)


def _is_followed(trace: Trace, frame: FrameType) -> bool:
    """That of a `@contextmanager` is not: its `with` statement finishes it on each path."""
    return any(getattr(it, "gi_frame", None) is frame for it in trace.journal.iterators())


def close_dropped(value: T = None) -> T:  # type: ignore[assignment]
    """Close the generators that Python would have closed by now. Returns `value`."""
    trace = current()
    while trace and trace.calls.cleanups and (dropped := trace.journal.unreferenced_iterators()):
        while dropped:
            _close(trace, dropped.pop())
    return value


def _close(trace: Trace, iterator: object) -> None:
    if type(iterator) is GeneratorType and "Cleanup" in iterator.gi_code.co_names:
        if iterator.gi_suspended:
            advance(trace, iterator, "a generator that has to clean up")
        try:
            iterator.close()
        except Exception:  # Python would print it and go on.
            raise Refusal(Reason.UNSUPPORTED, "an error in a dropped generator") from None
    trace.journal.forget(iterator)


def abandon_since(trace: Trace, time: int) -> None:
    """The code that ran since then is given up, and will be traced in another way."""
    trace.calls.cleanups[:] = [c for c in trace.calls.cleanups if c.since < time]


def check_none_waits(trace: Trace) -> None:
    for cleanup in trace.calls.cleanups:
        subject = "keeping a generator that has yet to clean up"
        raise _refusal(Reason.UNSUPPORTED, subject, cleanup.site)
