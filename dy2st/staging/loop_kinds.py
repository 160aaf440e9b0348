"""The kinds of loop.

A loop is *staged* if an array decides how many trips it has. It is *rolled* if Python values do:
it could then be unrolled, so rolling must not be visible.
"""

import abc
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from dy2st.errors import Escape
from dy2st.staging import rolling
from dy2st.staging.array_types import scalar_type_of, type_of
from dy2st.staging.counters import Counters, Irregular
from dy2st.staging.exits import NORMAL, Exit, Raised
from dy2st.staging.loops import AGAIN, Body, Loop
from dy2st.staging.merge import A_NUMBER, Merge
from dy2st.staging.plans import Computed, Forced
from dy2st.staging.proxy_trips import objection
from dy2st.staging.recurrences import Recurrences
from dy2st.staging.regions import Traced
from dy2st.staging.rows import Appends, FreeAppends
from dy2st.staging.trips import Axis, ExactPerTrip, Unroll
from dy2st.state.walk import reachable
from dy2st.values.deferred import Deferred
from dy2st.values.scalars import Exact, FreeSize, Number, ScalarType

COSTLY = 150
"""From this many operations in all, unrolled trips take too long to compile."""


class Peel(Exception):
    """The first trip is unlike the others, so it must run before the loop is rolled."""


class WhileLoop(Loop):
    """A `while` whose `test` gives a Python or traced boolean."""

    def __init__(self, body: Body, test: Callable[[], Any], enters: Any) -> None:
        super().__init__(body)
        self.test, self.enters = test, enters

    def goes_on(self, position: jax.Array) -> Any:
        return self.test()


class EndlessLoop(Loop):
    """A `for` over `itertools.count()`, which only a jump ends."""

    def goes_on(self, position: jax.Array) -> bool:
        return True


class CountedLoop(Loop):
    """A `for` with a traced number of trips."""

    def __init__(self, body: Body, count: jax.Array) -> None:
        super().__init__(body)
        self.count, self.enters = count, count > 0

    def goes_on(self, position: jax.Array) -> Any:
        return position + 1 < self.count


class FreeSizeLoop(CountedLoop):
    """A `for` over a free size. A `scan` of that length can collect what is appended."""

    def __init__(self, body: Body, count: Number, size: FreeSize) -> None:
        super().__init__(body, count.array)
        self.number, self.length, self.enters = count, size.size, True

    def accepts(self, trip: Traced) -> bool:
        self.collect_appends(trip, lambda exit: FreeAppends(self.trace, exit, self.number))
        return True


class _AlongAxis(Loop):
    """A rolled loop. Its index is an `ExactPerTrip` along `axis`."""

    is_staged = False

    def __init__(self, body: Body, axis: Axis, lifts: bool) -> None:
        """If it `lifts`, Python values may become arrays, so long as they keep their types."""
        super().__init__(body)
        self.axis, self.lifts = axis, lifts

    def _may_lift(self, is_promoted: bool) -> bool:
        is_allowed = self.lifts and not is_promoted
        rolling.choices().has_lifted |= is_allowed
        return is_allowed

    @abc.abstractmethod
    def when_inexact(self) -> Escape | Peel:
        """What to raise if a branch on the index changes a Python value or a dtype."""

    def begin_trip(self) -> None:
        self.axis.inexact = self.axis.is_promoted = False
        self.axis.copied = None

    def accepts(self, trip: Traced) -> bool:
        goes_on = any(exit.kind is AGAIN for exit in trip.exits)
        if not goes_on or (self.jumps and all(exit.axis for exit in self.jumps)):
            raise Unroll(self.axis, "its index alone decides when it ends")
        if self.axis.inexact and not self.jumps and not self._may_lift(self.axis.is_promoted):
            raise self.when_inexact()
        if self.operations == self.trace.budget.operations:
            raise Unroll(self.axis, "it computes only Python values")
        self._collect(trip)
        if self.axis.copied is not None:
            if reason := objection(self.trace, trip, self.since, self.axis.copied, self.appends):
                raise Unroll(self.axis, reason)
        return True

    def _collect(self, trip: Traced) -> None:
        """Find what the trip appends, if this kind of loop can stack that."""

    def value_after(self, exit: Exit, value: Exact, is_last_trip: bool) -> object:
        if not (isinstance(value, ExactPerTrip) and self.axis in value.axes):
            return value
        if is_last_trip:
            return value.at({self.axis: self.axis.size - 1}, {})
        if (array_type := type_of(value)) is not None:
            return Forced(array_type, scalar_type_of(value), value)
        if not isinstance(exit.kind, Raised) or value.provisional:
            return value.sample if value.provisional else value.concrete()
        # Only the host needs the text of an exception.
        position = Forced(jax.typeof(0), ScalarType(int), Computed(value.flat_position, ()))
        return Deferred(value.table().__getitem__, [position], type(value.sample))


class RolledLoop(_AlongAxis):
    """A loop with a known number of trips."""

    def __init__(self, body: Body, axis: Axis, began: int, lifts: bool) -> None:
        """The statement `began` before any trips that were peeled off."""
        super().__init__(body, axis, lifts)
        self.began, self.has_tried_lifting = began, False
        self.count = self.length = axis.size
        self.counters: Counters | None = Counters(self.trace, axis)
        self.recurrences = Recurrences(self.trace, axis)
        self._shifted = len(self.trace.merges.shifted)

    def goes_on(self, position: jax.Array) -> jax.Array:
        return lax.lt(position, self.axis.size - 1)

    def move_to(self, position: jax.Array) -> None:
        self.axis.position = position

    def begin_trip(self) -> None:
        super().begin_trip()
        if self.counters:
            self.lifts |= bool(self.counters.carried)
            self.counters.install()
        if self.site not in rolling.choices().irregular:
            self.recurrences.begin_trip()

    def end_trip(self) -> None:
        self.recurrences.hand_on()

    def after_appends(self) -> None:
        self.recurrences.store()

    def when_inexact(self) -> Peel:
        return Peel("what a branch on its index assigns")

    def _collect(self, trip: Traced) -> None:
        self.collect_appends(trip, lambda exit: Appends(self.trace, exit, self.axis))
        self.recurrences.check_collected(self.appends, trip.exits)

    def accepts(self, trip: Traced) -> bool:
        shifted = [*self.trace.merges.shifted.values()][self._shifted :]
        if any(self.trace.journal.birth(items) < self.began for items in shifted):
            raise Peel("a list's length")  # Next time it gets no spare room.
        again = next((exit for exit in trip.exits if exit.kind is AGAIN), None)
        if not self.recurrences.settle(None if self.jumps else again):
            return False
        super().accepts(trip)
        assert again
        try:
            return not self.counters or self.counters.settle(again, self.variables.scratch)
        except Irregular:
            self.counters = None  # They become arrays, which is then checked like any other.
            return False

    def check_merge(self, merge: Merge) -> None:
        plan, after = merge.plans[AGAIN], merge.plans.get(NORMAL)
        inexact = plan.inexact or (self.axis.inexact and "what a branch on its index assigns")
        kinds = [kind.type for kind in merge.plans if isinstance(kind, Raised)]
        if plan.binds_a_variable and any(issubclass(kind, NameError) for kind in kinds):
            inexact = "whether a variable is bound"
        # A result whose type an array decides could not be given under the caller's `jit`.
        is_seen = plan.is_promoted or (after is not None and after.has_choice())
        is_a_count = inexact is A_NUMBER and not (is_seen or self.axis.inexact)
        if inexact and not self.jumps and not self._may_lift(is_seen):
            if not (is_a_count and self._may_try_lifting()):
                raise Peel(inexact)
        if not self.jumps and any(map(self._may_be_needed, merge.left_behind)):
            raise Peel("which NumPy array is written to")

    def _may_try_lifting(self) -> bool:
        """A count in an object that each trip replaces needs no peeled trip, unlike a flag.

        The next pass tells them apart: the count is then computed from the array that it became.
        """
        choices, cost = rolling.choices(), self.trace.budget.operations - self.operations
        if self.has_tried_lifting or not choices.may_lift or cost * self.axis.size < COSTLY:
            return False
        self.has_tried_lifting = choices.has_lifted = True
        return True

    def _may_be_needed(self, array: object) -> bool:
        """One that a peeled trip made is known only by the names that each trip rebinds."""
        lists = [obj for obj, _ in self.appends.lists.values()] if self.appends else []
        is_listed = any(item is array for item in reachable(lists))
        return is_listed or self.trace.journal.birth(array) < self.began


class InnerLoop(_AlongAxis):
    """A loop whose bounds follow the index of the rolled loop `outer`: `for j in range(i)`.

    Its `axis` spans all values that its index ever has, and the first trip is at `offset`.
    """

    def __init__(self, body: Body, axis: Axis, outer: Axis, count: jax.Array, offset: Any) -> None:
        super().__init__(body, axis, rolling.choices().may_lift)
        self.outer, self.count, self.offset, self.enters = outer, count, offset, count > 0

    def goes_on(self, position: jax.Array) -> Any:
        return position + 1 < self.count

    def move_to(self, position: jax.Array) -> None:
        self.axis.position = position + self.offset

    def when_inexact(self) -> Unroll:
        return Unroll(self.axis, "a branch on its index changes a Python value or a dtype")

    def check_merge(self, merge: Merge) -> None:
        # An exception that nothing handles is the end of the outer loop too.
        is_final = not self.trace.errors.handlers
        plans = [p for kind, p in merge.plans.items() if not (is_final and type(kind) is Raised)]
        is_inexact = merge.left_behind or any(p.inexact or p.binds_a_variable for p in plans)
        if not self.jumps and (is_inexact or self.axis.inexact):
            self.outer.inexact = True
            is_promoted = any(plan.is_promoted for plan in plans)
            self.outer.is_promoted |= is_promoted or bool(merge.left_behind)
