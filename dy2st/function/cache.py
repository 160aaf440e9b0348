"""One function's programs: finding the one that fits a call, or building it."""

import collections
import contextlib
import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

from dy2st.errors import ConversionError, FallbackWarning, Reason, Refusal, Site
from dy2st.function import retracing
from dy2st.function.free_axes import free_axes
from dy2st.function.programs import (
    AlwaysRaises,
    EagerEntry,
    Entry,
    Mismatch,
    Options,
    Program,
    with_pins,
)
from dy2st.function.retracing import Retracing
from dy2st.function.stack_room import deep_stack, with_stack_room
from dy2st.function.tracing import Invocation, Tracing, lock, site_of
from dy2st.host.expressions import Aspect, Guard
from dy2st.host.fast_call import MISS
from dy2st.ir.collector import collector_paused
from dy2st.ir.jax_compat import runs_now
from dy2st.staging import slow_calls
from dy2st.staging.bounded_lists import GROWTH, Overflow
from dy2st.staging.effects import effects_reached, effects_to_skip
from dy2st.staging.exits import Doubt, Redo
from dy2st.staging.records import FIRST_CAPACITY
from dy2st.staging.trace import current
from dy2st.state.call_values import Pin
from dy2st.state.lengths import LengthHistory
from dy2st.values import operations

MAX_PROGRAMS = 64
_RETRIES = 2
"""How often a trace is refused at one place before other numbers and shapes are not even tried."""
_COSTLY_REFUSAL = 3.0
"""Seconds. A trace that took longer to be refused is not made again for them even once."""
_DIAGNOSED = 4

logger = logging.getLogger("dy2st")

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _distance(failed: list[Guard]) -> int:
    """From a call to a program. Numbers do not count, as the next program will take any."""
    return sum(guard.aspect is not Aspect.NUMBER for guard in failed)


class Cache:
    """One function's entries, the most recently used first. A subclass says how to fall back."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.entries: tuple[Entry, ...] = ()
        self.trace_count = self.eager_calls = self.pieces_run = 0
        self.history: collections.deque[str] = collections.deque(maxlen=MAX_PROGRAMS)
        self.notes: dict[Site, dict[str, None]] = {}
        self._capacity = options.max_list_length or FIRST_CAPACITY
        self._changing: set[str] = set()
        self._pinned: set[str] = set()
        placements = options.donate_argnames or None, options.in_shardings, options.out_shardings
        self._lengths = LengthHistory(is_off=any(option is not None for option in placements))
        self._bounded: list[str] = []
        """Which axes of its inputs the last program bounds."""
        self._refusals: collections.Counter[Site | None] = collections.Counter()
        self._warned: set[Any] = set()
        self._retracing = Retracing()

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current():
            return operations.call(target, args, kwargs)
        try:
            if entries := self.entries:
                try:
                    result = entries[0].call(target, args, kwargs)
                    if result is not MISS:
                        return result
                except Mismatch:
                    pass
            return self._find_or_build(target, args, kwargs)
        except Redo as redo:
            error: ConversionError = redo.with_traceback(None)  # Or this frame would hold itself.
        except Overflow as overflow:
            error = overflow.with_traceback(None)
        try:
            if isinstance(error, Overflow):
                return self._call_with_more_room(target, args, kwargs)
        except Redo as redo:
            error = redo.with_traceback(None)
        return self._redo(error, Invocation(target, args, kwargs))

    def _redo(self, cause: ConversionError, invocation: Invocation) -> Any:
        """Make a call in Python whose program met a value that it cannot compute with."""
        text = f"{self.name}: {cause}"
        if isinstance(cause, Doubt):
            result = invocation.run()  # If it raises, there is nothing to tell.
            text += "\nSo such a call runs in Python."
            self._when_left_to_python(Doubt, text, site_of(invocation.target))
            return result
        with lock:  # The call stored nothing, so the same guards hold.
            program = next((e for e in self.entries if not e.failed_guards(invocation)), None)
        has_effects = isinstance(program, Program) and program.has_effects
        has_acted = isinstance(program, Program) and not program.is_reversible
        if has_acted or (has_effects and effects_reached.get()):
            text += "\nPython cannot redo the call, which has had effects or donated its arguments."
        elif not self.options.full_graph:
            text += "\nSo such a call runs in Python."
            self._when_left_to_python(Redo, text, site_of(invocation.target))
            return invocation.run()
        raise ConversionError(text) from None

    def _find_or_build(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The path of any call that the most recently used entry did not take."""
        invocation = Invocation(target, args, kwargs)
        while True:
            entries = self.entries
            for entry in entries:
                try:
                    result = entry.call(target, args, kwargs)
                except Mismatch:
                    if isinstance(entry, EagerEntry) or not entry.tighten(invocation):
                        raise
                    continue
                if result is not MISS:
                    if entry is not entries[0] and self.entries is entries:
                        self.entries = (entry, *(other for other in entries if other is not entry))
                    return result
            self._before_build()
            if self._retracing.is_paused and self._may_settle():
                return self._run_while_paused(invocation)
            reporting = slow_calls.reporting_if_slow(self.name, site_of(target), self._warned)
            with self._retracing.building(), reporting as stop:
                with lock:  # Another thread's trace may have just built the program, or hidden it.
                    failures = [entry.failed_guards(invocation) for entry in entries[:_DIAGNOSED]]
                    if self.entries is not entries or not all(failures):
                        continue
                    entry = self._build(invocation, min(failures, key=_distance, default=[]))
                if isinstance(entry, EagerEntry):
                    stop()
                with deep_stack() if isinstance(entry, Program) else contextlib.nullcontext():
                    result = with_stack_room(functools.partial(entry.call, target, args, kwargs))
            if result is not MISS:
                return result
            with lock:
                if not (failed := entry.failed_guards(invocation)):
                    continue
                # What it read changes by itself, so no program would ever fit.
                self.entries = tuple(other for other in self.entries if other is not entry)
                run = self._when_refused(
                    Refusal(Reason.OPAQUE_OBJECT, failed[0].label, site_of(target))
                )
            return run(target, args, kwargs)

    def _may_settle(self) -> bool:
        return False

    def _run_while_paused(self, invocation: Invocation) -> Any:
        text = (
            f"{self.name} needs a new program on nearly every call, because "
            f"{self._retracing.cause}. Most such calls now run in Python. Keep that value fixed, "
            "or pass it as an array, or have them all compiled with full_graph=True."
        )
        self._when_left_to_python(Retracing, text, site_of(invocation.target))
        with self._retracing.in_python():
            return invocation.run()

    def _call_with_more_room(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Start again after a list overflowed. The call stored nothing, but may have printed."""
        invocation = Invocation(target, args, kwargs)
        while True:
            with lock:
                self.entries = tuple(e for e in self.entries if e.failed_guards(invocation))
                self._capacity *= GROWTH
                try:
                    entry = self._build(
                        invocation, [], f"a list needs room for {self._capacity} items"
                    )
                except ConversionError:
                    self._capacity //= GROWTH
                    raise
            reset = effects_to_skip.set(effects_reached.get())
            try:
                return entry.call(target, args, kwargs)
            except Overflow:
                continue
            finally:
                effects_to_skip.reset(reset)

    @collector_paused()
    def _build(self, invocation: Invocation, failed: list[Guard], reason: str = "") -> Entry:
        guard = f"{failed[0].label} {failed[0].aspect.value}" if failed else "the first call"
        cause = reason or guard
        self._retracing.cause = cause
        self._changing.update(guard.label for guard in failed if guard.aspect is Aspect.NUMBER)
        self._lengths.is_off |= not self._changing.isdisjoint(self._lengths.labels)
        self._lengths.free = free_axes(self.options.input_spec, invocation)
        logger.info("tracing %s: %s", self.name, cause)
        entry = with_pins(
            invocation, self._changing, self._pinned, lambda t: self._trace(t, bool(reason))
        )
        if isinstance(entry, Program):
            for site, notes in entry.notes.items():
                self.notes.setdefault(site, {}).update(notes)
            self.trace_count += 1
            self.history.append(f"program {self.trace_count}: {'; '.join([cause, *self._bounded])}")
            if not entry.is_reusable:
                return entry
        if len(self.entries) >= MAX_PROGRAMS:
            text = (
                f"{self.name} has needed more than {MAX_PROGRAMS} programs, "
                f"lately because {cause}. "
                "Each takes a compilation, and the least recently used are dropped. "
                "Keep that value fixed, or pass it as an array of one shape."
            )
            self._warn_once(MAX_PROGRAMS, UserWarning, text, site_of(invocation.target))
        self.entries = (entry, *self.entries[: MAX_PROGRAMS - 1])
        return entry

    def _trace(self, tracing: Tracing, is_retry: bool) -> Entry:
        tracing.options.capacity = self._capacity
        tracing.options.lengths = self._lengths if runs_now() else None
        start = retracing.clock()
        try:
            return self._program_for_many_lengths(tracing)
        except AlwaysRaises as raises:
            site = raises.kind.traceback[-1] if raises.kind.traceback else None
            subject = f"this line raised {raises.kind.type.__name__}"
            doubt = Refusal(
                Reason.LIBRARY_ERROR, subject, site or site_of(tracing.invocation.target)
            )
            run = self._when_raising(tracing.first_refusal or doubt)
            return EagerEntry(tracing, run, lenient=False, raises=True)
        except Refusal as refusal:
            if is_retry:  # Python would repeat what the first attempt printed.
                raise ConversionError(f"{self.name}: {refusal}") from None
            site, run = refusal.site, self._when_refused(refusal)
        self._refusals[site] += _RETRIES if retracing.clock() - start > _COSTLY_REFUSAL else 1
        return self._refused(tracing, run, is_lenient=self._refusals[site] >= _RETRIES)

    def _refused(self, tracing: Tracing, run: Run, is_lenient: bool) -> Entry:
        return EagerEntry(tracing, run, is_lenient)

    def _program_for_many_lengths(self, tracing: Tracing) -> Entry:
        """If sizes that the host knows may be what failed, they are made constants again."""
        try:
            entry = self._program(tracing)
        except (Refusal, AlwaysRaises, Pin) as failure:
            lengths = tracing.trace.lengths
            if isinstance(failure, Pin) and failure.labels.isdisjoint(self._lengths.labels):
                raise
            if lengths.inputs:
                self._lengths.is_off |= not isinstance(failure, AlwaysRaises)
                tracing.options.lengths = None
                return self._program_for_many_lengths(tracing)
            if lengths.unknowns and isinstance(failure, Refusal):
                raise Pin(lengths.labels) from None
            raise
        self._bounded = tracing.trace.lengths.notes
        return entry

    def _before_build(self) -> None:
        """Called when no entry fits. It may raise instead of letting one be built."""

    def _program(self, tracing: Tracing) -> Entry:
        return Program(tracing, self.options)

    def _when_refused(self, refusal: Refusal) -> Run:
        """Raise, or return how to make calls like this one."""
        raise NotImplementedError

    def _when_raising(self, refusal: Refusal) -> Run:
        """The same if it raises on every path. `refusal` is the cause if eager mode does not."""
        raise NotImplementedError

    def _when_left_to_python(self, key: object, text: str, site: Site | None) -> None:
        """For one call that runs the original, though the function can be compiled."""
        self._warn_once(key, FallbackWarning, text, site)

    def _warn_once(self, key: Any, kind: type[Warning], text: str, site: Site | None) -> None:
        if key not in self._warned:
            file, line = (site.file, site.line) if site else ("<unknown>", 0)
            warnings.warn_explicit(text, kind, file, line)
            self._warned.add(key)
