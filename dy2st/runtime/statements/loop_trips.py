"""The trips of a loop statement whose number Python knows: unrolled, or rolled into one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from dy2st.errors import Reason, Refusal, current_site
from dy2st.runtime.objects import iteration
from dy2st.runtime.objects.indexed import Indexed, IndexedIterator, Range
from dy2st.runtime.statements.frames import cell_ids, cells_named, run_block
from dy2st.staging import rolling, slow_calls
from dy2st.staging.branches import land, run_steps, unless_exited
from dy2st.staging.exits import CONTINUE, Block, Jump
from dy2st.staging.loop_kinds import COSTLY, InnerLoop, Peel, RolledLoop
from dy2st.staging.loop_variables import Variables
from dy2st.staging.loops import Body
from dy2st.staging.merge import A_NUMBER
from dy2st.staging.regions import foresee_regions
from dy2st.staging.trace import Trace
from dy2st.staging.trial_trips import kernels_in
from dy2st.staging.trips import LONGEST_PERIOD, Axis, ExactPerTrip, Unroll, pinned_bounds
from dy2st.values import operations
from dy2st.values.scalars import staged

ROLL_FROM = 16
"""The fewest trips that are rolled whatever they cost."""
MAX_PYTHON_TRIPS = 500_000
HOPELESS = (Reason.IMPURE_CALL, Reason.RECURSION, Reason.TOO_LARGE)
_MANY_KERNELS = 16
_FEWEST_ROLLED, _LONGEST_WARM_UP = 3, 24
_MAX_PEELS, _MAX_SPLITS, _SHORT_PERIOD = 3, 4, 4

Names = tuple[str, ...]
Steps = tuple[tuple[str, int | None], ...]


@dataclasses.dataclass
class _Progress:
    """How far a loop that is to be rolled has come. `done` trips are in the graph."""

    count: int
    done: int
    end: int
    """Where the stretch that is tried next ends."""
    peels: int = 0
    splits: int = 0
    stride: int = 1
    """How many trips make one of the rolled loop. Two undo a swap, as of double buffers."""
    is_cut: bool = False
    """Whether it is being cut at the few trips on which a branch goes the other way."""
    cost: int = 0
    """The operations of the last attempt."""
    seems_cheap: bool = True
    """Whether no attempt was thought to be worth turning Python values into arrays."""
    has_recurrences: bool = False
    """Whether the last attempt relied on one."""


class Trips:
    """One run of a loop statement in a trace, and the ways to put its trips into the graph."""

    def __init__(
        self,
        trace: Trace,
        body: Any,
        orelse: Block | None,
        carried: Names,
        scratch: Names,
        dead: Names,
        sums: Steps,
        totals: Names = (),
    ) -> None:
        self.trace, self.orelse = trace, orelse
        self.body: Callable[..., Jump | None] = functools.partial(run_block, trace, body)
        cells = cells_named([body])
        unread = cell_ids(cells, scratch), cell_ids(cells, dead)
        self.variables = Variables(cells, carried, *unread, dict(sums), totals)
        self.start = trace.journal.now()
        self.site, self.may_split = current_site(), True
        self.trip_cost = 0
        """The operations of the last trip that was unrolled."""

    def _trip(self, *item: Any) -> Jump | None:
        trace, variables = self.trace, self.variables
        trace.budget.python_trips += 1
        if trace.budget.python_trips > MAX_PYTHON_TRIPS:
            raise Refusal(Reason.TOO_LARGE, "the number of loop trips that run while compiling")
        block = functools.partial(self.body, *item)
        before = trace.budget.operations
        jump = land(trace, block, CONTINUE, variables.scratch & variables.dead)
        self.trip_cost = trace.budget.operations - before
        return jump

    def _body(self, run: Callable[[jax.Array], Jump | None]) -> Body:
        return Body(self.trace, self.variables, run, break_is_normal=not self.orelse)

    def _indexed_trip(self, indexed: Indexed, position: Any) -> Jump | None:
        try:
            return self.body(indexed.at(position))
        finally:
            indexed.check()

    def _is_short(self, indexed: Indexed) -> bool:
        count, choices = indexed.count, rolling.choices()
        if type(count) is not int or count >= ROLL_FROM:
            return False
        if count > _FEWEST_ROLLED:
            trips = count * self.trace.budget.unrolled
            if trips >= 4 * ROLL_FROM:
                return False
            if self.site not in choices.tried:
                choices.tried.add(self.site)
                if self._kernels_per_trip(indexed) * trips >= _MANY_KERNELS:
                    choices.costly.add(self.site)
        return not (count > 1 and self.site in choices.costly)

    def _kernels_per_trip(self, indexed: Indexed) -> int:
        unread = self.variables.scratch & self.variables.dead
        return kernels_in(self.trace, lambda: self._trip(indexed.at(0)), unread)

    def _is_costly(self, trips: int, repeats: int) -> bool:
        """One or two trips are worth a loop only if the loops around repeat them."""
        is_worth_a_loop = trips >= _FEWEST_ROLLED or (trips > 0 and repeats >= _FEWEST_ROLLED)
        return is_worth_a_loop and self.trip_cost * trips * repeats >= COSTLY

    def _use_up(self, items: Any) -> None:
        """A rolled loop does not move its iterator on."""
        if isinstance(items, IndexedIterator):
            self.trace.journal.spoil(items, Refusal(Reason.ITERATOR, "an iterator"))

    def _run_short(self, items: Any, indexed: Indexed) -> Jump | None:
        """Unroll the first trip, and then roll the others if it was costly."""
        count, repeats, choices = indexed.count, self.trace.budget.unrolled, rolling.choices()
        reason, is_rolled = f"it has only {count} trips", False

        def steps(iterator: Iterator[Any]) -> Iterator[Block]:
            begun = choices.begun
            yield from self._steps(itertools.islice(iterator, 1), reason)
            # In the middle of a nest, each loop around has it traced about twice.
            copies = repeats * 2 ** (choices.depth - 1) if choices.begun > begun else repeats
            if self._is_costly(count - 1, copies):
                yield roll_the_rest
            else:
                yield from self._steps(iterator, reason)

        def roll_the_rest() -> Jump | None:
            nonlocal is_rolled
            is_rolled = True
            choices.costly.add(self.site)
            self._use_up(items)
            return self._roll(indexed, 1)

        with iteration.owned_items(self.trace, items) as iterator:
            try:
                return self._run_steps(steps(iterator), count)
            finally:
                if not is_rolled:
                    self.trace.note(f"loop unrolled: {reason}")

    def _roll(self, indexed: Indexed, done: int = 0) -> Jump | None:
        """Roll the trips from `done` on: as one loop if they are alike, or else as a few."""
        at = _Progress(indexed.count, done, indexed.count, peels=done)
        while at.done < at.count:
            outcome = self._try_stretch(indexed, at)
            if not isinstance(outcome, Unroll):
                at.done, at.end, at.stride = at.end, at.count, 1
                if not outcome and at.done == at.count - 1:
                    outcome = self._before_odd_trip(indexed, at, 0)
            elif at.has_recurrences and (outcome.like_trips is None or at.peels + at.splits > 1):
                rolling.choices().irregular.add(self.site)
                outcome = None
            elif stride := self._group_size(at, outcome):
                at.stride, at.end, outcome = stride, at.end - (at.end - at.done) % stride, None
            elif outcome.like_trips is None or at.peels >= _MAX_PEELS or at.splits >= _MAX_SPLITS:
                if not self.may_split or (like := outcome.axis.before_rare_trip()) is None:
                    return self._unroll_the_rest(indexed, at, outcome)
                # `if step % 100 == 0: saved[step] = x` need not unroll the other trips.
                counts = at.splits, at.peels
                outcome = self._before_odd_trip(indexed, at, like * at.stride)
                at.is_cut, (at.splits, at.peels) = True, counts
            else:
                outcome = self._before_odd_trip(indexed, at, outcome.like_trips * at.stride)
            if outcome:
                return outcome
        indexed.check()
        return None

    def _group_size(self, at: _Progress, failure: Unroll) -> int | None:
        """How many trips to take as one, if unlike trips may make like groups."""
        if failure.like_trips != 0 or not self.may_split or at.stride > 1:
            return None
        period, left = failure.axis.period if failure.axis.choices else 1, at.end - at.done
        # A long period is the last resort: after a peel, one trip that carries a tag may do.
        if 1 < period <= min(LONGEST_PERIOD if at.peels else _SHORT_PERIOD, left // 2):
            return period
        return 2 if at.peels >= _MAX_PEELS and left >= ROLL_FROM else None

    def _try_stretch(self, indexed: Indexed, at: _Progress) -> Jump | Unroll | None:
        """An `Unroll` says why it could not be rolled."""
        axis = Axis((at.end - at.done) // at.stride, self.trace.region.depth, stride=at.stride)
        axis.is_cut, before = at.is_cut, self.trace.budget.operations
        try:
            return self._roll_stretch(indexed, at, axis)
        except Peel as peel:
            return Unroll(axis, f"{peel} keeps changing from trip to trip", 0)
        except Unroll as unroll:
            if unroll.axis is not axis:
                raise
            return Unroll(axis, unroll.reason, unroll.like_trips if self.may_split else None)
        except Refusal as refusal:
            # A short loop may be part of a recursion that only its index ends.
            if refusal.reason in HOPELESS and at.count >= ROLL_FROM:
                raise
            return Unroll(axis, f"when rolled, {refusal.cause}")
        finally:
            at.cost = self.trace.budget.operations - before

    def _unroll_the_rest(self, indexed: Indexed, at: _Progress, failure: Unroll) -> Jump | None:
        if at.cost:  # Trying again would be as costly.
            rolling.choices().costly.discard(self.site)
        reason, is_tried_again = failure.reason, False
        may_settle = failure.like_trips == 0 and 0 < at.done <= _LONGEST_WARM_UP // 2

        def steps() -> Iterator[Block]:
            nonlocal is_tried_again
            rest = self._steps(map(indexed.at, indexed.positions(at.done)), reason)
            budget, regions = self.trace.budget, self.trace.budget.regions
            for done, step in enumerate(rest, at.done + 1):
                yield step
                left = at.count - done
                # The trips so far may have been only a warm-up, as while a window fills.
                is_time = at.seems_cheap or (may_settle and done == 2 * at.done)
                if is_time and left >= ROLL_FROM and self._is_costly(left, 1):
                    indexed.check()
                    is_tried_again = True
                    yield functools.partial(self._roll, indexed, done)
                    return
                if not (may_settle and done < 2 * at.done):
                    foresee_regions(self.trace, budget.regions - regions, done - at.done, left)

        try:
            return unless_exited(self.trace, self.start, lambda: self._run_steps(steps(), at.count))
        finally:
            if not is_tried_again:
                self.trace.note(f"loop unrolled: {reason}")

    def _before_odd_trip(self, indexed: Indexed, at: _Progress, like: int) -> Jump | None:
        """Deal with the `like` trips that come before one of another kind, or else with that."""
        at.splits, at.peels = at.splits + bool(like), at.peels + (not like)
        group, at.stride, at.end = at.stride, 1, at.end if at.stride == 1 else at.count
        if like >= _FEWEST_ROLLED:
            at.end = at.done + like
            return None
        for _ in range(like or group):
            if jump := unless_exited(
                self.trace, self.start, lambda: self._trip(indexed.at(at.done))
            ):
                return jump
            at.done += 1
        at.end = at.end if at.done < at.end else at.count
        return None

    def _roll_stretch(self, indexed: Indexed, at: _Progress, axis: Axis) -> Jump | None:
        index = ExactPerTrip.along(axis, range(at.done, at.end, at.stride))

        def group(_: jax.Array) -> Jump | None:
            items = (indexed.at(operations.binary("+", index, n)) for n in range(at.stride))
            jump = run_steps(self.trace, (functools.partial(self._trip, item) for item in items))
            indexed.check()
            return jump

        body = self._body(group if at.stride > 1 else lambda _: self._indexed_trip(indexed, index))
        if at.end < at.count:  # Later trips read its variables, and a `break` must skip those.
            variables = self.variables
            variables = dataclasses.replace(variables, dead=variables.scratch & variables.dead)
            body = dataclasses.replace(body, variables=variables, break_is_normal=False)
        is_costly = max(at.cost, self.trip_cost) * axis.size >= COSTLY
        at.seems_cheap &= not is_costly
        choices = rolling.choices()
        lifts = choices.may_lift and at.peels > 0 and is_costly
        loop = RolledLoop(body, axis, self.start, lifts)
        try:
            jump = loop.stage()
        except Refusal as refusal:
            if refusal.reason in HOPELESS or not (loop.has_tried_lifting or loop.began_joining):
                raise
            if loop.began_joining:
                choices.joining[self.site] = choices.joins_objects = False
            raise Peel("an object" if loop.began_joining else A_NUMBER) from None
        finally:
            at.has_recurrences = loop.recurrences.are_in_use
        operation = "scan" if loop.is_scan else "while_loop"
        self.trace.note(f"loop rolled into {operation}: it has {at.count} trips")
        return jump

    def _roll_within(self, indexed: Indexed, count: ExactPerTrip) -> Jump | None:
        """A loop whose bounds follow the index of a rolled loop around it."""
        trace, outer = self.trace, count.axes[0]
        is_unit_range = (
            isinstance(indexed, Range) and type(indexed.step) is int and indexed.step == 1
        )
        first = indexed.start if isinstance(indexed, Range) and is_unit_range else 0
        starts, ends = pinned_bounds(first), pinned_bounds(operations.binary("+", first, count))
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
        count = len(items) if type(items) in (list, tuple, range) else 1
        with iteration.owned_items(self.trace, items) as iterator:
            self.trace.note(f"loop unrolled: {reason}")
            return self._run_steps(self._steps(iterator, reason), count)

    def _steps(self, items: Iterator[Any], reason: str) -> Iterator[Block]:
        budget, before = self.trace.budget, self.trace.budget.operations
        for trips, item in enumerate(items, 1):
            yield functools.partial(self._trip, item)
            progress = slow_calls.Unrolled(budget.operations - before, trips, reason)
            slow_calls.note_unrolled(self.site, progress)

    def _run_steps(self, steps: Iterator[Block], count: int) -> Jump | None:
        budget = self.trace.budget
        outer, budget.unrolled = budget.unrolled, budget.unrolled * max(count, 1)
        try:
            return run_steps(self.trace, steps)
        finally:
            budget.unrolled = outer
