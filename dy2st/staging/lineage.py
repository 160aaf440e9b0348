"""Which of the objects that a rolled loop appends are the very ones that it carries.

In `for _ in range(n): states.append(state); state = step(state)` the first item is the caller's own
object. With the append last, the last item is `state` after the loop. Writes must reach both.
"""

from typing import Any, NamedTuple

from dy2st.staging.exits import Exit
from dy2st.staging.merge import same_contents
from dy2st.staging.plans import Plan
from dy2st.state.journal import Journal, Snapshot

Objects = dict[int, Any]
"""By the id of an object of the traced trip, the one that it is on some trip."""


class _Carried(NamedTuple):
    """One place that holds another object on each trip."""

    first: object
    head: object
    """What the traced trip finds there."""
    next: object
    """What it leaves there."""


class Lineage:
    """The traced trip began with the plan `head` at `start`, and ended with `again` at `end`."""

    def __init__(
        self, journal: Journal, head: Plan, again: Plan, entry: Exit, end: Exit, start: Snapshot
    ) -> None:
        assert end.region
        self._journal, self._since = journal, end.region.start.time
        heads = {copy.path: obj for copy, obj in head.made.items()}
        places = [
            _Carried(copy.sources.get(entry), heads[copy.path], copy.sources.get(end))
            for copy in again.copies()
            if copy.path in heads
        ]
        self._nexts = {id(place.head): place.next for place in places}
        self._written = [place for place in places if _is_written(journal, place.head, start, end)]
        self._read = [place for place in places if all(place is not p for p in self._written)]

    def writes_to_one_of(self, appended: set[int]) -> bool:
        """Whether a trip writes to an object that an earlier one has appended."""
        earlier, count = set(appended), 0
        while len(earlier) > count:
            count = len(earlier)
            earlier |= {id(place.head) for place in self._read if id(place.next) in earlier}
        return any(id(place.next) in earlier for place in self._written)

    def is_uncertain(self, obj: object) -> bool:
        """Whether a branch decides if it is the same object on two trips."""
        for _ in self._nexts:
            obj = self._nexts.get(id(obj), obj)
        return id(obj) not in self._nexts and bool(self._journal.twins(obj))

    def on_the_first_trip(self) -> Objects:
        return {id(place.head): place.first for place in self._read if place.first is not None}

    def after(self, trip: Objects) -> Objects:
        """What the next trip starts with."""
        return {
            id(head): trip.get(id(left), left)
            for _, head, left in self._read
            if id(left) in trip or (left is not None and self._journal.birth(left) < self._since)
        }


def _is_written(journal: Journal, obj: object, start: Snapshot, end: Exit) -> bool:
    if id(obj) not in start.saved:
        return False
    return not same_contents(start.saved[id(obj)][1], journal.read(obj, end.state))
