"""`while` and `for`: run in Python, unrolled, rolled or staged, as their values allow."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.runtime.objects import iteration
from dy2st.runtime.objects.indexed import Indexed, IndexedIterator, Range, as_indexed
from dy2st.runtime.statements.frames import cell_ids, cells_named, run_block
from dy2st.staging.branches import land, pending_jumps, run_steps, split, unless_exited
from dy2st.staging.counters import predict_trips
from dy2st.staging.exits import BREAK, CONTINUE, NORMAL, Block, Jump
from dy2st.staging.loop_kinds import (
    CountedLoop,
    EndlessLoop,
    FreeSizeLoop,
    InnerLoop,
    Peel,
    RolledLoop,
    WhileLoop,
)
from dy2st.staging.loops import Body, Variables
from dy2st.staging.regions import advance
from dy2st.staging.trace import Trace, current
from dy2st.staging.trips import Axis, ExactPerTrip, Unroll, int_bounds
from dy2st.state.provenance import describe
from dy2st.values import operations
from dy2st.values.bounds import INT32, Bounds
from dy2st.values.choices import Choice
from dy2st.values.plain import Marker
from dy2st.values.scalars import Exact, Number, as_index, staged

ROLL_FROM = 16
"""The fewest trips that are rolled, unless the loops around multiply them to four times this."""
MAX_PYTHON_TRIPS = 500_000
_MAX_PEELS = 3
_PREDICT_AFTER = 2
_MAX_GUARDED_TRIPS = 40
"""How long a `while` that cannot be staged is unrolled, in case Python values end it."""
_HOPELESS = (Reason.IMPURE_CALL, Reason.RECURSION, Reason.TOO_LARGE)

_POSITIONS = Bounds(0, INT32.high - 1)
Names = tuple[str, ...]


def while_(
    test: Callable[[], Any],
    body: Block,
    orelse: Block | None = None,
    carried: Names = (),
    scratch: Names = (),
    dead: Names = (),
) -> Jump | None:
    trace = current()
    if trace:
        loop = _Statement(trace, body, orelse, carried, scratch, dead)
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
) -> Jump | None:
    trace = current()
    if trace:
        loop = _Statement(trace, body, orelse, carried, scratch, dead)
        return loop.finish(lambda: loop.run_for(items))
    for item in items:
        jump = body(item)
        if jump and jump.kind is not CONTINUE:
            return None if jump.kind is BREAK else jump
    return orelse() if orelse else None


class _Statement:
    """One run of a loop statement in a trace, which picks how its trips are traced."""

    def __init__(
        self,
        trace: Trace,
        body: Any,
        orelse: Block | None,
        carried: Names,
        scratch: Names,
        dead: Names,
    ) -> None:
        self.trace, self.orelse = trace, orelse
        self.body: Callable[..., Jump | None] = functools.partial(run_block, trace, body)
        cells = cells_named([body])
        self.variables = Variables(cells, carried, cell_ids(cells, scratch), cell_ids(cells, dead))
        self.start = trace.journal.now()

    def finish(self, run: Block) -> Jump | None:
        """Run the trips and the `else` block, and land this loop's breaks."""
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

    def _trip(self, *item: Any) -> Jump | None:
        trace, variables = self.trace, self.variables
        trace.budget.python_trips += 1
        if trace.budget.python_trips > MAX_PYTHON_TRIPS:
            raise Refusal(Reason.TOO_LARGE, "the number of loop trips that run while compiling")
        block = functools.partial(self.body, *item)
        return land(trace, block, CONTINUE, variables.scratch & variables.dead)

    def _body(self, run: Callable[[jax.Array], Jump | None]) -> Body:
        return Body(self.trace, self.variables, run, break_is_normal=not self.orelse)

    def run_while(self, test: Callable[[], Any]) -> Jump | None:
        trace, refusal, guarded, trips = self.trace, None, 0, itertools.count()

        def holds() -> Any:
            result = operations.truth(test())
            return result.concrete() if isinstance(result, ExactPerTrip) else result

        while (enters := holds()) is not False:
            may_have_left = bool(pending_jumps(trace, self.start))
            if enters is not True or (may_have_left and not refusal):
                loop = WhileLoop(self._body(lambda _: self.body()), holds, enters)
                try:
                    jump = loop.stage()
                except Refusal as error:
                    if enters is not True or error.reason in _HOPELESS:
                        raise
                    refusal = error  # Python's own condition may still end it, if unrolled.
                else:
                    trace.note("loop staged as while_loop: an array decides when it ends")
                    return jump
            if next(trips) == _PREDICT_AFTER and not may_have_left:
                count = predict_trips(
                    trace, lambda: self._trip_and_test(test), self.variables.scratch
                )
                if count and count + _PREDICT_AFTER >= ROLL_FROM:
                    return self._roll_while(test, count)
            guarded += may_have_left
            if refusal and guarded > _MAX_GUARDED_TRIPS:
                raise refusal
            if jump := unless_exited(trace, self.start, self._trip):
                return jump
        trace.note("loop unrolled: its condition is a Python value")
        return None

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

        counted.body = body
        jump = counted._roll(Range(0, 1, count))
        if len(verdicts) > count:  # It was unrolled after all.
            del verdicts[None]
        if not all(verdicts.values()):
            raise Refusal(Reason.UNSUPPORTED, "a loop whose counters change their rule")
        return jump

    def run_for(self, items: Any) -> Jump | None:
        trace = self.trace
        if isinstance(items, Choice):
            split(trace, items, lambda option: self._unchanged(self.run_for(option)))
            return None
        indexed = as_indexed(items)
        if not indexed:
            return self._unroll(items, f"it goes through {describe(items)}")
        if isinstance(items, IndexedIterator):
            advance(trace, items, "an iterator")
            if not _is_short(trace, indexed.count):
                trace.journal.spoil(items, Refusal(Reason.ITERATOR, "an iterator"))
        if _is_short(trace, indexed.count):
            return self._unroll(items, f"it has only {indexed.count} trips")
        if type(indexed.count) is int:
            return self._roll(indexed)
        if isinstance(indexed.count, ExactPerTrip):
            return self._roll_within(indexed, indexed.count)
        return self._stage(indexed)

    def _unchanged(self, jump: Jump | None) -> None:
        if jump and jump.kind is not NORMAL:
            raise Refusal(Reason.UNKNOWN_CONTENTS, "the iterable of a loop")

    def _indexed_trip(self, indexed: Indexed, position: Any) -> Jump | None:
        return self.body(indexed.at(position))

    def _stage(self, indexed: Indexed) -> Jump | None:
        count = indexed.count
        body = self._body(
            lambda position: self._indexed_trip(indexed, Number(position, _POSITIONS))
        )
        self.trace.note("loop staged as while_loop: an array decides how many trips it has")
        if count is None:
            return EndlessLoop(body).stage()
        if count.size_behind is not None:
            return FreeSizeLoop(body, count, count.size_behind).stage()
        return CountedLoop(body, as_index(count)).stage()

    def _roll(self, indexed: Indexed) -> Jump | None:
        """Roll what is left after the first few trips, which may still change types."""
        trace, count = self.trace, indexed.count
        for done in range(_MAX_PEELS + 1):
            axis = Axis(count - done, trace.region.depth)
            index = ExactPerTrip.along(axis, range(done, count))
            trip = functools.partial(lambda i, _: self._indexed_trip(indexed, i), index)
            loop = RolledLoop(self._body(trip), axis, self.start)
            try:
                jump = loop.stage()
            except Peel as peel:
                reason = f"{peel} keeps changing from trip to trip"
            except Unroll as unroll:
                if unroll.axis is not axis:
                    raise
                reason = unroll.reason
                break
            except Refusal as refusal:
                if refusal.reason in _HOPELESS:
                    raise
                reason = f"when rolled, {refusal.cause}"
                break
            else:
                operation = "scan" if loop.is_scan else "while_loop"
                trace.note(f"loop rolled into {operation}: it has {count} trips")
                return jump
            if done + 1 == count or done == _MAX_PEELS:
                break
            step = functools.partial(self._trip, indexed.at(done))
            if jump := unless_exited(trace, self.start, step):
                return jump
        rest = (indexed.at(position) for position in range(done, count))
        return unless_exited(trace, self.start, lambda: self._run_trips(rest, count, reason))

    def _roll_within(self, indexed: Indexed, count: ExactPerTrip) -> Jump | None:
        """A loop whose bounds follow the index of a rolled loop around it."""
        trace, outer = self.trace, count.axes[0]
        is_unit_range = (
            isinstance(indexed, Range) and type(indexed.step) is int and indexed.step == 1
        )
        first = indexed.start if isinstance(indexed, Range) and is_unit_range else 0
        starts, ends = int_bounds(first), int_bounds(operations.binary("+", first, count))
        if not starts or not ends or ends[1] <= starts[0]:
            raise Unroll(outer, "the bounds of an inner loop follow its index")
        axis = Axis(ends[1] - starts[0], trace.region.depth)
        index = ExactPerTrip.along(axis, range(starts[0], ends[1]))
        offset = staged(operations.binary("-", first, starts[0]))

        def trip(_: Any) -> Jump | None:
            return self.body(index if is_unit_range else indexed.at(index))

        loop = InnerLoop(self._body(trip), axis, outer, count.staged(), offset)
        try:
            jump = loop.stage()
        except Unroll as unroll:
            raise Unroll(outer, unroll.reason) if unroll.axis is axis else unroll from None
        trace.note("loop rolled into while_loop: its bounds follow the index of the loop around it")
        return jump

    def _unroll(self, items: Any, reason: str) -> Jump | None:
        trace = self.trace
        count = len(items) if type(items) in (list, tuple, range) else 1
        with iteration.owned_items(trace, items) as iterator:
            return self._run_trips(iterator, count, reason)

    def _run_trips(self, items: Iterator[Any], count: int, reason: str) -> Jump | None:
        trace = self.trace
        trace.note(f"loop unrolled: {reason}")
        outer, trace.budget.unrolled = trace.budget.unrolled, trace.budget.unrolled * max(count, 1)
        try:
            return run_steps(trace, (functools.partial(self._trip, item) for item in items))
        finally:
            trace.budget.unrolled = outer


def _is_short(trace: Trace, count: Any) -> bool:
    if type(count) is not int:
        return False
    return count < ROLL_FROM and (count < 4 or count * trace.budget.unrolled < 4 * ROLL_FROM)


def _always_holds(test: object) -> bool:
    """If it depends on changing numbers, they are held to their values."""
    if isinstance(test, ExactPerTrip):
        return not test.provisional and all(test.table())
    return (test.concrete() if isinstance(test, Exact) else test) is True
