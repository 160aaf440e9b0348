"""What one library call may read and change besides its arguments."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

import jax

from dy2st.errors import Advice, Reason, Refusal
from dy2st.runtime.foreign.watch import current_watch
from dy2st.runtime.objects import tracking
from dy2st.staging.merge import same_contents
from dy2st.staging.trace import Trace
from dy2st.state import unlisted
from dy2st.state.journal import SPOILED
from dy2st.state.libraries import Library
from dy2st.state.provenance import describe, library_of
from dy2st.values.protocol import Contents, StandIn

_MAX_WRAPPERS = 16


def libraries_behind(function: object) -> list[Library]:
    """That of the function first. A decorator may come from another than what it decorates."""
    owners = [function, *type(function).__mro__[:-1]]
    while type(function) is FunctionType and len(owners) < _MAX_WRAPPERS:
        owners.append(function := vars(function).get("__wrapped__"))
    return [library_of(owner) for owner in owners]


def acting_library(function: object) -> Library:
    behind = libraries_behind(function)
    return next((library for library in behind if library.is_watched), behind[0])


def running_objects(trace: Trace, function: object, args: tuple[object, ...]) -> list[object]:
    """The hidden arguments that the libraries' records declare."""
    found = []
    for library in trace.shadows.libraries:
        running = library.running()
        found += running if running and library.uses_running(function, args) else []
    for obj in found:
        is_callers = any(obj is other for other in trace.shadows.callers_objects)
        is_seen = trace.journal.is_known(obj) or isinstance(obj, FunctionType)
        if is_callers or (trace.region.depth and not is_seen):
            raise Refusal(Reason.OPAQUE_OBJECT, f"{describe(obj)}, which runs around this call,")
    return found


def refuse_moves(function: object, args: list[object]) -> None:
    """Inside a program, JAX would ignore the one device that an array is sent to."""
    may_move = function is not jax.lax.with_sharding_constraint  # A program eagerly too.
    for arg in args if may_move and library_of(function).takes_arrays else ():
        devices = [*arg.device_set] if isinstance(arg, jax.sharding.Sharding) else [arg]
        if isinstance(devices[0], jax.Device) and not devices[1:] and devices != jax.devices():
            subject = f"giving one device to {describe(function)}"
            raise Refusal(Reason.UNSUPPORTED, subject, None, Advice.DEVICES)


@contextmanager
def on_constants(trace: Trace, function: object) -> Iterator[None]:
    """Around a call that runs at once. What it takes from outside, such as a seed, would stay."""
    if not library_of(function).may_reach_outside:
        yield
        return
    surroundings, watch = Surroundings(trace, function, [], False), current_watch()
    watch.runs_eagerly = True
    try:
        yield
    finally:
        watch.runs_eagerly = False
        surroundings.close()


class Surroundings:
    """Made just before the call, and closed just after it.

    An unlisted package may keep a stack of contexts in its globals, as Haiku does. A call from a
    branch of the user's function changes that, so it is journaled like the user's own objects.
    """

    def __init__(self, trace: Trace, function: object, args: list[object], has_numpy: bool) -> None:
        self._trace, self._function, self._watch = trace, function, current_watch()
        refuse_moves(function, args)
        for library in libraries_behind(function):
            trace.shadows.meet(library)
        library, attempt = acting_library(function), unlisted.attempt.get()
        self._stays_on = bool(attempt and attempt.met)
        self._is_unlisted = library.is_watched
        trace.notes.calls_unlisted |= library.is_watched
        may_name_a_file = any(isinstance(arg, str | bytes | os.PathLike) for arg in args)
        is_suspect = library.may_reach_outside or (may_name_a_file and not library.is_standard)
        self._is_watched = self._stays_on or is_suspect
        self._stops = is_suspect and not self._stays_on and not self._watch.is_on
        self._lent: dict[int, tuple[object, Contents]] = {}
        self._bindings: list[object] = []
        if library.is_watched and has_numpy:
            self._watch.given_numpy.update(library.packages)
        self._lends = library.is_watched and (trace.journal.snapshots[1:] or self._watch.has_lent)
        if self._lends:
            self._bindings, self._watch.has_lent = trace.shadows.held.bindings(), True
            self._lend()
            self._watch.lenders.append(self._lend_newly_met)
        if self._is_watched:
            self._watch.calls.append(function)
            self._watch.start()

    def _lend(self) -> None:
        journal, held = self._trace.journal, self._trace.shadows.held
        for obj in held.live_objects():
            journal.protect(obj)
            contents = journal.read(obj)
            if SPOILED in contents or any(isinstance(v, StandIn) for v in contents.values()):
                raise self._uncertain()
            self._lent[id(obj)] = obj, contents

    def _lend_newly_met(self) -> None:
        """A global is known only once code that names it is entered, and has yet to change."""
        journal, held = self._trace.journal, self._trace.shadows.held
        for obj in held.live_objects():
            if held.holds(obj) and id(obj) not in self._lent:
                journal.protect(obj)
                self._lent[id(obj)] = obj, journal.read(obj)

    def _uncertain(self) -> Refusal:
        return Refusal(Reason.UNKNOWN_CONTENTS, f"the state behind {describe(self._function)}")

    def resume(self) -> None:
        """The user's function returns to the library, which may go on to read what it changed.

        A set is let through: it holds the names that are taken, and only a new call adds one.
        """
        live = self._trace.shadows.held.live_objects() if self._watch.has_lent else ()
        if any(SPOILED in self._trace.journal.read(obj) for obj in live if type(obj) is not set):
            raise self._uncertain()

    def close(self) -> None:
        if not self._is_watched:
            return
        trace, watch, attempt = self._trace, self._watch, unlisted.attempt.get()
        watch.calls.pop()
        if self._lends:
            watch.lenders.pop()
        if self._stops and not (attempt and attempt.met):
            watch.stop()
        if self._is_unlisted or self._stops:
            watch.streams.check(describe(self._function))
        if any(
            a is not b for a, b in zip(self._bindings, trace.shadows.held.bindings(), strict=False)
        ):
            subject = f"{describe(self._function)}, which assigns a global on only some paths,"
            raise Refusal(Reason.OPAQUE_OBJECT, subject)
        self.note_births()

    def note_births(self) -> None:
        """What it has put on its stacks is new, so no branch or loop around it need carry that."""
        trace = self._trace
        for obj, contents in self._lent.values():
            if not same_contents(now := trace.journal.read(obj), contents):
                for key, part in now.items():
                    if part is not contents.get(key):
                        tracking.adopt(trace, part, boxes=False)
