"""Python numbers that a rolled loop updates from themselves and the index, such as `count += 1`.

Their recurrence is read off one traced trip and run in Python, so they stay exact.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax

from dy2st.errors import Refusal
from dy2st.staging import rolling
from dy2st.staging.exits import NORMAL, Exit, Jump, Raised
from dy2st.staging.regions import trace_region
from dy2st.staging.trace import Trace
from dy2st.staging.trips import MAX_TABLE, Axis, ExactPerTrip, Unroll, apply_exactly
from dy2st.state.call_values import ExactPerCall
from dy2st.values.lazy import force, same
from dy2st.values.plain import NUMBERS
from dy2st.values.scalars import Exact

Location = tuple[int, Any]
_SIGNS: dict[object, int] = {operator.add: 1, operator.sub: -1}


class Counters:
    """The counters of one rolled loop, each at a `Location`: an object's id and a key."""

    def __init__(self, trace: Trace, axis: Axis) -> None:
        self.trace, self.axis = trace, axis
        self.holders: dict[Location, Any] = {}
        self.values: dict[Location, ExactPerTrip] = {}
        self.carried: set[Location] = set()
        """Numbers that are left to the loop's carry, as each call would need another series."""
        self._starts: dict[Location, Any] = {}
        self._final: dict[Location, Any] = {}
        self._strides: dict[Location, int] = {}
        self._is_solved = False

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
        if updates and not self._is_solved:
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
                is_known = (identity, key) in self.holders or (identity, key) in self.carried
                if is_known or key not in before or same(before[key], new):
                    continue
                if _is_number(force(before[key])) and _is_number(force(new)):
                    self.holders[identity, key] = obj
        if len(self.holders) == known:
            return False
        self._is_solved = False
        for location, obj in self.holders.items():
            start = self._starts[location] = force(journal.read(obj)[location[1]])
            self.values[location] = ExactPerTrip.along(self.axis, [_sample(start)])
            self.values[location].provisional = True
        return True

    def _updates(self, exit: Exit) -> dict[Location, Any]:
        return {
            location: force(self.trace.journal.read(obj, exit.state).get(location[1]))
            for location, obj in self.holders.items()
        }

    def _run(self, updates: dict[Location, Any], goes_on: Any = True) -> dict[Location, list[Any]]:
        """Each counter's values on this call, until the trips run out or `goes_on` is false."""
        series = {location: [self.values[location].sample] for location in updates}
        for location in updates:
            if isinstance(start := self._starts[location], ExactPerTrip):
                start.concrete()
        try:
            for trip in range(self.axis.size):
                known = {id(self.values[place]): values[-1] for place, values in series.items()}
                *news, is_going = (
                    value.at({self.axis: trip}, known) if isinstance(value, ExactPerTrip) else value
                    for value in (*updates.values(), goes_on)
                )
                for values, new in zip(series.values(), news, strict=True):
                    new = new.sample if isinstance(new, ExactPerCall) else new
                    if type(new) is not type(values[0]):
                        raise Irregular
                    values.append(new)
                if _sample(is_going) is not True or isinstance(is_going, ExactPerTrip):
                    break
        except Exception:
            raise Irregular from None
        return series

    def _solve(self, updates: dict[Location, Any]) -> None:
        """A start that varies costs nothing if each trip adds a constant to it."""
        self._strides = {
            location: stride
            for location, update in updates.items()
            if isinstance(start := self._starts[location], Exact)
            and start.eager_type is int
            and (stride := _offset(update, self.values[location]))
        }
        others = {place: update for place, update in updates.items() if place not in self._strides}
        if rolling.choices().may_lift:
            self._carry_changing(others)
        if any(self._follows(update, self._strides) for update in others.values()):
            self._strides, others = {}, {place: updates[place] for place in self.holders}
        for location, values in self._run(others).items():
            if isinstance(start := self._starts[location], Exact):
                start.concrete()
            self._final[location] = values.pop()
            self.values[location] = ExactPerTrip.along(self.axis, _compact(values))
        for location, stride in self._strides.items():
            gains = ExactPerTrip.along(self.axis, range(0, stride * self.axis.size, stride))
            self.values[location] = apply_exactly(operator.add, [self._starts[location], gains])
        self._is_solved = True

    def _carry_changing(self, updates: dict[Location, Any]) -> None:
        """Take those out of `updates` that follow a number which changes between calls."""
        changing = {place for place in self.holders if _changes(self._starts[place])}
        while found := [
            location
            for location, update in updates.items()
            if location in changing or _changes(update) or self._follows(update, changing)
        ]:
            changing.update(found)
            self.carried.update(found)
            for location in found:
                del updates[location], self.holders[location]

    def _follows(self, update: Any, locations: Iterable[Location]) -> bool:
        counters, pending, seen = {id(self.values[place]) for place in locations}, [update], set()
        for value in pending:
            if isinstance(value, ExactPerTrip) and id(value) not in seen:
                seen.add(id(value))
                pending += value.args
        return not counters.isdisjoint(seen)

    def _verify(self, location: Location, update: Any) -> None:
        """The recurrence was read off one path through the trip, which others may not share."""
        if location in self._strides:
            if _offset(update, self.values[location]) != self._strides[location]:
                raise Irregular
            return
        expected = [*self.values[location].table()[1:], self._final[location]]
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
    return type(_sample(value)) in NUMBERS


def _sample(value: Any) -> Any:
    return value.sample if isinstance(value, Exact) else value


def _changes(value: Any) -> bool:
    """Whether it differs from call to call."""
    return bool(value.inputs) if isinstance(value, ExactPerTrip) else isinstance(value, Exact)


def _offset(value: Any, counter: ExactPerTrip) -> int | None:
    """By how much it exceeds the counter, if it is made from that by adding constant integers."""
    offset = 0
    while value is not counter:
        if not isinstance(value, ExactPerTrip) or value.function not in _SIGNS:
            return None
        sign, (value, term) = _SIGNS[value.function], value.args
        if sign > 0 and type(value) is int:
            value, term = term, value
        if type(term) is not int:
            return None
        offset += sign * term
    return offset


def _compact(values: list[Any]) -> Any:
    if type(values[0]) is int and len(values) > 1 and (step := values[1] - values[0]):
        steady = range(values[0], values[0] + step * len(values), step)
        return steady if list(steady) == values else values
    return values
