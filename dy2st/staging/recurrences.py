"""Lists that a rolled loop both fills and reads, at places that Python knows for every trip.

    for t in range(1, n):                    for t in reversed(range(n - 1)):
        xs.append(step(xs[-1]))                  back[t] = step(back[t + 1])

A first pass surveys where the trips write. After it, what they write is appended, and so becomes an
output of the `scan`. What they read is either an item that the list had before, or was written a
fixed number of writes ago, and then the loop carries it in a hidden variable.

A trip that writes into a row of a table, as `table[i][j] = table[i - 1][j] + 1` does, is taken to
start with `table[i] = table[i].copy()`. If the old row is ever used again, the trace starts over.
"""

from collections import Counter
from collections.abc import Sequence
from types import CellType
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.staging import rolling
from dy2st.staging.exits import Exit, Raised
from dy2st.staging.merge import same_contents
from dy2st.staging.rows import Appends
from dy2st.staging.trace import Trace
from dy2st.staging.trips import Axis, ExactPerTrip, Unroll
from dy2st.state.journal import SPOILED, Snapshot
from dy2st.values import operations
from dy2st.values.bounded_lists import tail_of
from dy2st.values.lazy import force, same

_FARTHEST = 64
"""How many writes back a trip may read."""
_IRREGULAR = "it reads and writes a list at irregular places"


def _unknown() -> Refusal:
    return Refusal(Reason.UNKNOWN_CONTENTS, "a list")


class Recurrence:
    """One such list. An `index` is an integer or a slice, and may follow the loop's own."""

    def __init__(self, loop: "Recurrences", values: list[Any]) -> None:
        self.trace, self.axis, self.loop, self.values = loop.trace, loop.axis, loop, values
        self.before = list(self.trace.journal.read(values, loop.trip_start).values())
        self.stored: list[Any] = self._hidden([])
        """Gets what a trip assigns to items. The list itself gets it after the loop."""
        self.stores: dict[int, list[int]] = {}
        """For a trip's first assignment, its second and so on, the place on each trip."""
        self.places: Sequence[int] = ()
        """Of all writes in their order, once they are surveyed."""
        self.has_guessed = False
        """Whether the survey gave the first trip's item where trips differ, or held a write."""
        self._earlier: dict[int, tuple[CellType, int]] = {}
        """By how many writes before the trip it was made: a value, and its place at first."""
        self._surveyed_rows: dict[tuple[int, ...], list[Any]] = {}
        """By its place on each trip, the copy of a row that the survey gave out."""
        self.has_rows = False
        """Whether its `stores` are those of the copies of rows."""

    def _hidden(self, obj: Any) -> Any:
        self.trace.journal.register(obj, self.loop.born)
        return obj

    def _irregular(self) -> Unroll:
        return Unroll(self.axis, _IRREGULAR)

    @property
    def _per_trip(self) -> int:
        return len(self.places) // self.axis.size

    def _written(self) -> list[Any]:
        """By this trip so far."""
        if tail_of(self.stored) is not None or (self.stores and self._appended()):
            raise self._irregular()
        return self.stored if self.stores else self._appended()

    def _appended(self) -> list[Any]:
        return self.values[len(self.before) :]

    def length(self) -> Any:
        now = len(self.values)
        if self.stores or not self.places:
            return now
        return ExactPerTrip.along(self.axis, range(now, now + len(self.places), self._per_trip))

    def _each(self, index: Any) -> list[Any]:
        if type(index) is slice:
            return [*map(slice, *map(self._each, (index.start, index.stop, index.step)))]
        return index.table() if isinstance(index, ExactPerTrip) else [index] * self.axis.size

    def _places(self, index: Any) -> list[Any]:
        """A place, or a range of them, for each trip."""
        pairs = zip(self._each(self.length()), self._each(index), strict=True)
        places = []
        try:
            for length, part in pairs:
                places.append(range(length)[part])
        except (IndexError, ValueError):  # A branch may keep that trip from this line.
            raise Unroll(self.axis, _IRREGULAR, len(places)) from None
        return places

    def guess(self, index: Any) -> Any:
        """In the survey, what the first trip reads."""
        self.has_guessed, items = True, self.values.copy()
        for places, item in zip(self.stores.values(), self._written(), strict=False):
            items[places[0]] = item
        try:
            item = items[self._each(index)[0]]
        except (IndexError, ValueError):
            raise Unroll(self.axis, _IRREGULAR, 0) from None
        if type(index) is slice or self.stores or not self.loop.is_own(item):
            return item
        if (key := tuple(self._each(index))) not in self._surveyed_rows:
            self._surveyed_rows[key] = item.copy()
            self.trace.journal.register(self._surveyed_rows[key], self.loop.trip_began)
        return self._surveyed_rows[key]

    def find_written_rows(self, trip: Exit) -> None:
        """After the survey."""
        count, read = len(self.before), self.trace.journal.read
        rows, self._surveyed_rows = self._surveyed_rows, {}
        for places, copy in rows.items() if not self.stores else ():
            if min(places) < -count or max(places) >= count:
                continue
            if not same_contents(read(copy, trip.state), read(self.before[places[0]])):
                self.stores[len(self.stores)] = [place % count for place in places]
                self.has_rows = True

    def old_rows(self) -> list[Any]:
        return [self.before[place] for place in self.places] if self.has_rows else []

    def copy_rows(self) -> None:
        """At the start of a trip."""
        for places in self.stores.values() if self.has_rows else ():
            rows = [self.before[place] for place in places]
            if not all(map(self.loop.is_own, rows)) or len(set(map(len, rows))) > 1:
                raise self._irregular()
            copy = [*map(self._on_this_trip, zip(*rows, strict=True))]
            self.trace.journal.register(copy)
            self.trace.journal.before_write(self.stored)
            self.stored.append(copy)

    def read(self, index: Any) -> Any:
        places = self._places(index)
        if type(index) is not slice:
            return self._item(places)
        if len(set(map(len, places))) > 1 or len(places[0]) > _FARTHEST:
            raise self._irregular()
        return [self._item(column) for column in zip(*places, strict=True)]

    def _item(self, places: Sequence[int]) -> Any:
        written, step = self._written(), self._per_trip
        distances = self._distances(places, len(written))
        if not (distance := max(distances)):
            return self._on_this_trip(tuple(self.before[place] for place in places))
        back = distance - len(written)
        seeded = max(0, -(-back // step))
        if back > _FARTHEST or distances != [0] * seeded + [distance] * (len(places) - seeded):
            raise self._irregular()
        for trip in range(seeded):
            self._seed(back - trip * step, places[trip])
        return self._earlier[back][0].cell_contents if seeded else written[-distance]

    def _distances(self, places: Sequence[int], done: int) -> list[int]:
        """How many writes ago each trip's place was last written, or 0 if it never was."""
        latest: dict[int, int] = {}
        distances, start, step = [], 0, self._per_trip
        if done > step:
            raise self._irregular()
        for trip, place in enumerate(places):
            now = trip * step + done
            latest.update(zip(self.places[start:now], range(start, now), strict=True))
            distances.append(now - latest.get(place, now))
            start = now
        return distances

    def _on_this_trip(self, items: tuple[Any, ...]) -> Any:
        if all(same(item, items[0]) for item in items):
            return items[0]
        return operations.get_item(items, ExactPerTrip.along(self.axis, range(self.axis.size)))

    def _seed(self, back: int, place: int) -> None:
        if back not in self._earlier:
            self._earlier[back] = self._hidden(CellType(force(self.before[place]))), place
        if self._earlier[back][1] != place:
            raise self._irregular()

    def write(self, index: Any, item: Any) -> None:
        self.has_guessed = True
        count, places = len(self.stored), self._places(index)
        is_odd = tail_of(self.stored) is not None or (self.places and count not in self.stores)
        if is_odd or self.stores.setdefault(count, places) != places:
            raise self._irregular()
        self.trace.journal.before_write(self.stored)
        self.stored.append(item)

    def hand_on(self) -> None:
        """At the end of a trip, give the hidden variables their values for the next."""
        if not self._earlier:
            return
        written, step = self._written(), self._per_trip
        if len(written) != step or tail_of(written) is not None:
            raise self._irregular()
        for back, (cell, _) in sorted(self._earlier.items(), reverse=True):
            self.trace.journal.before_write(cell)
            nearer = self._earlier.get(back - step)
            cell.cell_contents = nearer[0].cell_contents if nearer else force(written[-back])

    def places_after(self, trip: Exit) -> Sequence[int]:
        """Where all trips write, if they are like this one. Empty if that is not regular."""
        assert trip.region
        journal, count = self.trace.journal, len(self.before)
        contents = [journal.read(obj, trip.state) for obj in (self.values, self.stored)]
        if any(SPOILED in each for each in contents):
            return ()
        values, stored = (list(each.values()) for each in contents)
        is_seen = journal.last_read.get(id(self.values), 0) > trip.region.start.time
        is_seen &= bool(self.places) or not self.has_guessed  # Other rules go first in a survey.
        is_kept = len(values) >= count and all(map(same, self.before, values))
        has_tail = any(tail_of(items) is not None for items in (self.before, values, stored))
        if is_seen or has_tail or not is_kept or journal.twins(self.values):
            return ()
        if not self.stores:
            return range(count, count + (len(values) - count) * self.axis.size)
        is_survey_of_rows = self.has_rows and not self.places
        if len(values) > count or len(stored) != (0 if is_survey_of_rows else len(self.stores)):
            return ()
        return [place for places in zip(*self.stores.values(), strict=True) for place in places]

    def has_rows_to_itself(self, start: Snapshot) -> bool:
        """Whether the old rows are distinct, and a trip has reached none of them."""
        journal, rows = self.trace.journal, self.old_rows()
        count = Counter(map(id, self.before if rows else ()))
        return len(set(map(id, rows))) == len(rows) and not any(
            count[id(row)] > 1
            or journal.last_read.get(id(row), 0) > start.time
            or id(row) in start.saved
            or journal.twins(row)
            for row in rows
        )


class Recurrences:
    """Those of one rolled loop. Make it before the loop is staged."""

    def __init__(self, trace: Trace, axis: Axis) -> None:
        self.trace, self.axis, self.born = trace, axis, trace.journal.now()
        self.lists: dict[int, Recurrence] = {}
        self._ordinary: set[int] = set()

    def begin_trip(self) -> None:
        self.trace.region.recurrences = self
        self.trip_start, self.trip_began = self.trace.region.start, self.trace.journal.now()
        for one in self.lists.values():
            one.copy_rows()

    def is_own(self, value: object) -> bool:
        """Whether it is a plain list that the function made before the loop."""
        journal = self.trace.journal
        if type(value) is not list or not 0 < journal.birth(value) < self.born:
            return False
        journal.check(value)
        return tail_of(value) is None and not journal.behind(value)

    @property
    def are_in_use(self) -> bool:
        """Whether the trips were traced in another way than they would be without."""
        return any(one.places or one.has_guessed for one in self.lists.values())

    def of(self, values: list[Any]) -> Recurrence | None:
        """None if the loop is to treat the list as any other."""
        journal, key = self.trace.journal, id(values)
        if key in self._ordinary or not self.is_own(values):
            return None
        if key not in self.lists:
            self.lists[key] = Recurrence(self, values)
            journal.last_read[key] = max(journal.last_read.get(key, 0), self.born)
        return self.lists[key]

    def hand_on(self) -> None:
        for one in self.lists.values():
            one.hand_on()

    def settle(self, again: Exit | None) -> bool:
        """Look at the one way in which a trip ends, if any. False has it traced again."""
        is_settled = True
        for key, one in list(self.lists.items()):
            if again and rolling.choices().may_lift:
                one.find_written_rows(again)
            places = one.places_after(again) if again else ()
            if one.places and places != one.places:
                raise Unroll(self.axis, _IRREGULAR)
            if one.has_guessed and not places:  # A list that is only read may start with odd items.
                raise Unroll(self.axis, _IRREGULAR, None if one.stores or not again else 0)
            is_settled &= bool(one.places) or not places
            one.places = places
            if not one.has_rows_to_itself(self.trip_start):
                raise Unroll(self.axis, _IRREGULAR)
            if not places:
                del self.lists[key]
                self._ordinary.add(key)
                if again:  # Else what it appends is not collected in any case.
                    self.trace.journal.last_read[key] = self.trace.journal.now()
        return is_settled

    def check_collected(self, appends: Appends | None, exits: Sequence[Exit]) -> None:
        for one in self.lists.values():
            written = id(one.stored if one.stores else one.values)
            if not appends or written not in appends.lists or written in appends.reversed:
                raise Unroll(self.axis, _IRREGULAR)
            for exit in (exit for exit in exits if isinstance(exit.kind, Raised)):
                exit.state.saved[id(one.values)] = one.values, {SPOILED: _unknown()}

    def store(self) -> None:
        """After the loop, put what its trips assigned in its places."""
        for one in (one for one in self.lists.values() if one.stores):
            rolling.choices().has_lifted |= one.has_rows
            for row in one.old_rows():
                self.trace.journal.before_write(row)
                self.trace.journal.spoil(row, _unknown())
            self.trace.journal.before_write(one.values)
            for place, item in zip(one.places, one.stored, strict=True):
                one.values[place] = item
