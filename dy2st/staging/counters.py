"""Python numbers that a rolled loop updates from themselves and the index, such as `count += 1`.

Their recurrence is read off one traced trip and run in Python, so they stay exact.
"""

from collections.abc import Callable
from typing import Any

import jax

from dy2st.errors import Refusal
from dy2st.staging.exits import NORMAL, Exit, Jump, Raised
from dy2st.staging.regions import trace_region
from dy2st.staging.trace import Trace
from dy2st.staging.trips import MAX_TABLE, Axis, ExactPerTrip, Unroll
from dy2st.state.call_values import ExactPerCall
from dy2st.values.lazy import force, same
from dy2st.values.plain import NUMBERS
from dy2st.values.scalars import Exact

Location = tuple[int, Any]


class Counters:
    """The counters of one rolled loop, each at a `Location`: an object's id and a key."""

    def __init__(self, trace: Trace, axis: Axis) -> None:
        self.trace, self.axis = trace, axis
        self.holders: dict[Location, Any] = {}
        self.values: dict[Location, ExactPerTrip] = {}
        self.final: dict[Location, Any] = {}

    def install(self) -> None:
        """At the start of a trip, give each counter its value for that trip."""
        journal = self.trace.journal
        for location, obj in self.holders.items():
            journal.protect(obj)
            journal.restore(obj, journal.read(obj) | {location[1]: self.values[location]})

    def settle(self, exit: Exit, ignored: set[int]) -> bool:
        """Look at the end of a trip. Returns False if the trip must be traced again."""
        if self.axis.size > MAX_TABLE:
            return True
        if self._discover(exit, ignored):
            return False
        journal, updates = self.trace.journal, self._updates(exit)
        if any(value.provisional for value in self.values.values()):
            self._solve(updates)
            return False
        for location, update in updates.items():
            self._verify(location, update)
            obj = self.holders[location]  # Hide it from the loop's carry.
            contents = journal.read(obj, exit.state) | {location[1]: journal.read(obj)[location[1]]}
            exit.state.saved[id(obj)] = obj, contents
        return True

    def _discover(self, exit: Exit, ignored: set[int]) -> bool:
        journal, known = self.trace.journal, len(self.holders)
        for identity, (obj, before) in exit.region.start.saved.items():
            after = {} if identity in ignored else journal.read(obj, exit.state)
            for key, new in after.items():
                if key not in before or same(before[key], new) or (identity, key) in self.holders:
                    continue
                old = force(before[key])
                if _is_number(old) and _is_number(force(new)):
                    self.holders[identity, key] = obj
        if len(self.holders) == known:
            return False
        for location, obj in self.holders.items():
            start = force(journal.read(obj)[location[1]])
            start = start.concrete() if isinstance(start, Exact) else start
            self.values[location] = ExactPerTrip.along(self.axis, [start])
            self.values[location].provisional = True
        return True

    def _updates(self, exit: Exit) -> dict[Location, Any]:
        return {
            location: force(self.trace.journal.read(obj, exit.state).get(location[1]))
            for location, obj in self.holders.items()
        }

    def _run(self, updates: dict[Location, Any], goes_on: Any = True) -> dict[Location, list[Any]]:
        """Each counter's values, until the trips run out or `goes_on` is false."""
        series = {location: [value.sample] for location, value in self.values.items()}
        try:
            for trip in range(self.axis.size):
                known = {id(self.values[place]): values[-1] for place, values in series.items()}
                *news, is_going = (
                    value.at({self.axis: trip}, known) if isinstance(value, ExactPerTrip) else value
                    for value in (*updates.values(), goes_on)
                )
                for values, new in zip(series.values(), news, strict=True):
                    new = new.concrete() if isinstance(new, ExactPerCall) else new
                    if type(new) is not type(values[0]):
                        raise Irregular
                    values.append(new)
                if (
                    is_going.concrete() if isinstance(is_going, ExactPerCall) else is_going
                ) is not True:
                    break
        except Exception:
            raise Irregular from None
        return series

    def _solve(self, updates: dict[Location, Any]) -> None:
        series = self._run(updates)
        for location, values in series.items():
            self.final[location] = values.pop()
            self.values[location] = ExactPerTrip.along(self.axis, _compact(values))

    def _verify(self, location: Location, update: Any) -> None:
        """The recurrence was read off one path through the trip, which others may not share."""
        expected = [*self.values[location].table()[1:], self.final[location]]
        if isinstance(update, ExactPerTrip) and update.axes != (self.axis,):
            raise Unroll(update.axes[0], "a Python number is updated in an inner loop")
        update = update.concrete() if isinstance(update, ExactPerCall) else update
        found = update.table() if isinstance(update, ExactPerTrip) else [update] * len(expected)
        if not all(map(same, expected, found)):
            raise Irregular


def predict_trips(trace: Trace, trip: Callable[[], Jump | None], scratch: set[int]) -> int | None:
    """How many trips a `while` has left, if only counters decide that.

    `trip` runs the body and gives the condition after it as the value of a `NORMAL` jump.
    """
    axis, operations = Axis(MAX_TABLE, trace.region.depth), trace.budget.operations
    counters = Counters(trace, axis)

    def run(position: Any) -> Jump | None:
        axis.position = position
        counters.install()
        return trip()

    try:
        for _ in range(2):
            exits = trace_region(trace, run, jax.typeof(0)).exits
            ends = [exit for exit in exits if not isinstance(exit.kind, Raised)]
            if (
                len(ends) != 1
                or ends[0].kind is not NORMAL
                or operations == trace.budget.operations
            ):
                return None
            if not counters.holders and not counters._discover(ends[0], scratch):
                return None
        goes_on = ends[0].value
        if not (isinstance(goes_on, ExactPerTrip) and goes_on.axes == (axis,)):
            return None
        count = len(next(iter(counters._run(counters._updates(ends[0]), goes_on).values()))) - 1
    except Unroll as unroll:
        if unroll.axis is not axis:
            raise
        return None
    except (Irregular, Refusal):
        return None
    return count if count < MAX_TABLE else None


class Irregular(Exception):
    """A counter follows no simple recurrence, or changes its type after the first trip."""


def _is_number(value: Any) -> bool:
    return type(value.sample if isinstance(value, Exact) else value) in NUMBERS


def _compact(values: list[Any]) -> Any:
    if type(values[0]) is int and len(values) > 1 and (step := values[1] - values[0]):
        steady = range(values[0], values[0] + step * len(values), step)
        return steady if list(steady) == values else values
    return values
