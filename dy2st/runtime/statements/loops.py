"""`while` and `for`: run in Python, unrolled, rolled or staged, as their values allow."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.runtime.objects.indexed import Indexed, IndexedIterator, Range, as_indexed
from dy2st.runtime.statements.emitters import emitter_of
from dy2st.runtime.statements.frames import run_block
from dy2st.runtime.statements.loop_trips import HOPELESS, ROLL_FROM, Names, Steps, Trips
from dy2st.staging import rolling
from dy2st.staging.branches import land, pending_jumps, split, unless_exited
from dy2st.staging.counters import predict_trips
from dy2st.staging.exits import BREAK, CONTINUE, NORMAL, Block, Jump
from dy2st.staging.loop_kinds import (
    CountedLoop,
    EndlessLoop,
    FreeSizeLoop,
    WhileLoop,
)
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.regions import advance
from dy2st.staging.trace import current
from dy2st.staging.trial_trips import Ending, ending_of
from dy2st.staging.trips import ExactPerTrip
from dy2st.state.adapters.callables import cell_value, set_cell
from dy2st.state.provenance import describe
from dy2st.values import operations
from dy2st.values.bounds import INT32, Bounds
from dy2st.values.choices import Choice
from dy2st.values.plain import Marker
from dy2st.values.scalars import Exact, Number, as_index, staged

_PREDICT_AFTER = 2
_MAX_GUARDED_TRIPS = 40
"""How long a `while` that cannot be staged is unrolled, in case Python values end it."""


_POSITIONS = Bounds(0, INT32.high - 1)


def while_(
    test: Callable[[], Any],
    body: Block,
    orelse: Block | None = None,
    carried: Names = (),
    scratch: Names = (),
    dead: Names = (),
    sums: Steps = (),
) -> Jump | None:
    trace = current()
    if trace:
        loop = _Statement(trace, body, orelse, carried, scratch, dead, sums)
        return loop.finish(lambda: loop.run_while(test))
    while test():
        jump = body()
        if jump and jump.kind is not CONTINUE:
            return None if jump.kind is BREAK else jump
    return orelse() if orelse else None


def for_(
    items: Any,
    body: Callable[[Any], Jump | None],
    orelse: Block | None = None,
    carried: Names = (),
    scratch: Names = (),
    dead: Names = (),
    sums: Steps = (),
    totals: Names = (),
) -> Jump | None:
    trace = current()
    if trace:
        loop = _Statement(trace, body, orelse, carried, scratch, dead, sums, totals)
        return loop.finish(lambda: loop.run_for(items))
    for item in items:
        jump = body(item)
        if jump and jump.kind is not CONTINUE:
            return None if jump.kind is BREAK else jump
    return orelse() if orelse else None


class _Statement(Trips):
    """One run of a loop statement in a trace, which picks how its trips are traced."""

    def finish(self, run: Block) -> Jump | None:
        """Run the trips and the `else` block, and land this loop's breaks."""
        choices = rolling.choices()
        choices.depth, choices.begun = choices.depth + 1, choices.begun + 1
        joined_before = choices.joins_objects
        choices.joins_objects |= choices.joining.get(self.site, False)
        try:
            return self._finish(run)
        finally:
            choices.depth, choices.joins_objects = choices.depth - 1, joined_before

    def _finish(self, run: Block) -> Jump | None:
        trace = self.trace
        if not self.orelse:
            return land(trace, run, BREAK, self.variables.dead)
        own = Marker("BREAK")  # A `break` in the `else` block belongs to the loop around.

        def with_orelse() -> Jump | None:
            try:
                jump = run()
            finally:
                for exit in trace.parked_since(self.start):
                    exit.kind = own if exit.kind is BREAK else exit.kind
            if jump:
                return Jump(own) if jump.kind is BREAK else jump
            return unless_exited(trace, self.start, lambda: run_block(trace, self.orelse))

        return land(trace, with_orelse, own)

    def run_while(self, test: Callable[[], Any]) -> Jump | None:
        trace, refusal, guarded, trips = self.trace, None, 0, itertools.count()

        def holds() -> Any:
            result = operations.truth(test())
            return _for_all_trips(result) if isinstance(result, ExactPerTrip) else result

        while (enters := holds()) is not False:
            may_have_left, done = bool(pending_jumps(trace, self.start)), next(trips)
            ending = self._ending(test) if not done and enters is True else None
            is_early = ending is Ending.AN_ARRAY
            if enters is not True or is_early or (may_have_left and not refusal):
                loop = WhileLoop(self._body(lambda _: self.body()), holds, enters)
                try:
                    jump = loop.stage()
                except Refusal as error:
                    if enters is not True or error.reason in HOPELESS:
                        raise
                    # Python's own condition may still end it, if unrolled.
                    refusal = None if is_early else error
                else:
                    trace.note("loop staged as while_loop: an array decides when it ends")
                    return jump
            if ending is Ending.COUNTERS or (done == _PREDICT_AFTER and not may_have_left):
                count = predict_trips(
                    trace, lambda: self._trip_and_test(test), self.variables.scratch
                )
                if count and count + done >= ROLL_FROM:
                    return self._roll_while(test, count)
                rolling.choices().entered_by_python.add(self.site)
            guarded += may_have_left
            if refusal and guarded > _MAX_GUARDED_TRIPS:
                raise refusal
            if jump := unless_exited(trace, self.start, self._trip):
                return jump
        trace.note("loop unrolled: its condition is a Python value")
        return None

    def _ending(self, test: Callable[[], Any]) -> Ending | None:
        """Asked before the first trip, which would be compiled by itself if it were unrolled."""
        trace, unrolled = self.trace, rolling.choices().entered_by_python
        if self.site in unrolled or not trace.options.may_guess:
            return None
        if ending := ending_of(trace, lambda: self._trip_and_test(test), self.variables):
            trace.merges.has_guessed = True
        else:
            unrolled.add(self.site)
        return ending

    def _trip_and_test(self, test: Callable[[], Any]) -> Jump:
        return self._trip() or Jump(NORMAL, operations.truth(test()))

    def _roll_while(self, test: Callable[[], Any], count: int) -> Jump | None:
        """Roll a `while` as a counted loop, which checks on each trip that the count was right."""
        counted, verdicts = copy.copy(self), dict[int | None, bool]()

        def body(index: Any) -> Jump | None:
            jump = self._trip_and_test(test)
            if jump.kind is not NORMAL:
                return jump
            # The passes over a rolled trip share a key, as only the last has the real counters.
            key = index if type(index) is int else None
            verdict = operations.binary("==", jump.value, operations.binary("<", index, count - 1))
            verdicts[key] = _always_holds(verdict)
            return None

        counted.body, counted.may_split = body, False
        jump = counted._roll(Range(0, 1, count))
        if len(verdicts) > count:  # It was unrolled after all.
            del verdicts[None]
        if not all(verdicts.values()):
            raise rolling.Miscounted(Reason.UNSUPPORTED, "a loop whose counters change their rule")
        return jump

    def run_for(self, items: Any) -> Jump | None:
        trace = self.trace
        if isinstance(items, Choice):
            split(trace, items, lambda option: self._unchanged(self.run_for(option)))
            return None
        if emitter := emitter_of(trace, items):
            self.trace.note("loop run inside its generator")
            return emitter(self._emitted_trip())
        indexed = as_indexed(items)
        if not indexed:
            return self._unroll(items, f"it goes through {describe(items)}")
        if isinstance(items, IndexedIterator):
            advance(trace, items, "an iterator")
        if self._is_short(indexed):
            return self._run_short(items, indexed)
        self._use_up(items)
        if type(indexed.count) is int:
            return self._roll(indexed)
        if isinstance(indexed.count, ExactPerTrip):
            return self._roll_within(indexed, indexed.count)
        return self._stage(indexed)

    def _emitted_trip(self) -> Callable[[Any], Jump | None]:
        """The generator's loops must not see the variables that only one trip needs."""
        unread = self.variables.scratch & self.variables.dead
        cells = [cell for cell in self.variables.cells.values() if id(cell) in unread]
        before = list(map(cell_value, cells))

        def trip(item: Any) -> Jump | None:
            jump = self._trip(item)
            jumped = pending_jumps(self.trace, self.start)
            for cell, value in zip(cells, before, strict=True):
                set_cell(cell, value)
                for exit in jumped:
                    exit.state.saved[id(cell)] = cell, self.trace.journal.read(cell)
            return jump

        return trip

    def _unchanged(self, jump: Jump | None) -> None:
        if jump and jump.kind is not NORMAL:
            raise Refusal(Reason.UNKNOWN_CONTENTS, "the iterable of a loop")

    def _stage(self, indexed: Indexed) -> Jump | None:
        count = indexed.count

        def trip(position: jax.Array) -> Jump | None:
            if count is None:
                why = f"makes more than {_POSITIONS.high} trips"
                redo_in_python_if(self.trace, position > _POSITIONS.high, why)
            return self._indexed_trip(indexed, Number(position, _POSITIONS))

        body = self._body(trip)
        self.trace.note("loop staged as while_loop: an array decides how many trips it has")
        if count is None:
            return EndlessLoop(body).stage()
        if count.size_behind is not None:
            return FreeSizeLoop(body, count, count.size_behind).stage()
        return CountedLoop(body, as_index(count)).stage()


def _for_all_trips(test: ExactPerTrip) -> Any:
    """A `while` that follows the index of a long loop is staged, or that would be unrolled."""
    if not rolling.choices().may_lift or max(axis.size for axis in test.axes) < 2 * ROLL_FROM:
        return test.concrete()
    rolling.choices().has_lifted = True
    return staged(test)


def _always_holds(test: object) -> bool:
    """If it depends on changing numbers, they are held to their values."""
    if isinstance(test, ExactPerTrip):
        return not test.provisional and all(test.table())
    return (test.concrete() if isinstance(test, Exact) else test) is True
