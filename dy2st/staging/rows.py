"""What a rolled loop appends to lists: the outputs of its `scan`."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeGuard

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer, owner_of
from dy2st.ir.sizes.size import is_bounded
from dy2st.staging.array_types import scalar_type_of
from dy2st.staging.columns import end_to_end
from dy2st.staging.exits import Exit
from dy2st.staging.lineage import Lineage, Objects
from dy2st.staging.plans import Forced
from dy2st.staging.scan_rows import ScanRow
from dy2st.staging.schedules import Schedule
from dy2st.staging.trace import Trace
from dy2st.staging.trips import Axis, ExactPerTrip
from dy2st.state.adapters import adapter_for
from dy2st.state.journal import SPOILED
from dy2st.state.provenance import describe
from dy2st.state.walk import copied, reachable
from dy2st.values.bounded_lists import BoundedList, tail_of
from dy2st.values.lazy import Lazy, force, peek, same
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.protocol import Contents
from dy2st.values.scalars import (
    FreeSize,
    Number,
    Scalar,
)


@dataclass
class _Uncut:
    """Marks an item that is to become a `ScanRow`."""

    item: object


class Appends:
    """The lists that one trip only appended to, or only prepended to, without looking at them."""

    def __init__(self, trace: Trace, exit: Exit, axis: Axis | None) -> None:
        self.trace, self.exit, self.axis = trace, exit, axis
        self.lists: dict[int, tuple[list[Any], list[Any]]] = {}
        self.tracers: dict[int, Any] = {}
        self.reversed: set[int] = set()
        for key, (obj, _) in exit.region.start.saved.items():
            if type(obj) is list and trace.journal.last_read.get(key, 0) < exit.region.start.time:
                if SPOILED in (contents := trace.journal.read(obj, exit.state)):
                    continue
                items = list(contents.values())
                is_joinable = tail_of(items) is None or (axis and len(items) == len(obj) + 1)
                prepends = trace.journal.prepends.get(key, [])
                if regions := [at for time, at in prepends if time >= exit.region.start.time]:
                    is_all = len(items) == len(obj) + len(regions) and tail_of(items) is None
                    if not (axis and is_all and all(at is exit.region for at in regions)):
                        continue
                    self.reversed.add(key)
                    if all(map(same, obj, items[len(regions) :])):
                        self.lists[key] = obj, items[: len(regions)][::-1]
                elif len(items) > len(obj) and all(map(same, obj, items)) and is_joinable:
                    self.lists[key] = obj, items[len(obj) :]
        self.schedules = {
            key: schedule
            for key, (_, items) in self.lists.items()
            if axis and (tail := tail_of(items)) is not None
            if (schedule := Schedule.of(trace, tail, axis))
        }
        appended = [item for _, items in self.lists.values() for item in items]
        self._reached = list(reachable(appended, self._parts))
        for value in self._reached:
            if isinstance(value, Tracer) and owner_of(value) is exit.region.jax_trace:
                self.tracers[id(value)] = value
            if is_bounded(
                value.shape
                if id(value) in self.tracers
                else [getattr(value, "size", 0)]
                if type(value) is FreeSize
                else ()
            ):
                raise Refusal(Reason.UNKNOWN_CONTENTS, "a list of arrays of run-time sizes")
            is_new = trace.journal.birth(value) > exit.region.start.time
            if is_new and not adapter_for(value):  # An iterator, say. It cannot be copied.
                raise Refusal(Reason.UNKNOWN_CONTENTS, f"a list that gets {describe(value)}")

    def _parts(self, value: Any) -> dict[Any, Any] | None:
        if isinstance(value, Lazy):
            return {0: value.stacked if _is_uncut(value) else force(value)}
        adapter = adapter_for(value)
        is_inner = self.trace.journal.birth(value) > self.exit.region.start.time
        if adapter and (is_inner or not adapter.mutable):
            if SPOILED in (contents := self.trace.journal.read(value, self.exit.state)):
                raise contents[SPOILED]
            return contents
        return None

    def follow(self, lineage: Lineage) -> None:
        """Find out which of the objects that it appends a trip shares with others."""
        trace, self._lineage = self.trace, lineage
        inner = [v for v in self._reached if trace.journal.birth(v) > self.exit.region.start.time]
        self._uncertain = {id(obj): obj for obj in inner if lineage.is_uncertain(obj)}
        trace.merges.has_guessed |= bool(self._uncertain)
        if lineage.writes_to_one_of({*map(id, inner)}) or (
            self._uncertain and not trace.options.may_guess
        ):
            raise Refusal(Reason.UNCERTAIN_ALIAS, "an item of a list that the loop also carries")
        identities = trace.merges.identities
        self._identities = {
            key: force(identities[key]) for key in self._uncertain.keys() & identities
        }
        self._serials = {
            key: trace.serials.of(obj)
            for key, obj in self._uncertain.items()
            if trace.serials.length
        }
        orders = {id(obj): trace.key_orders.tag_of_result(obj) for obj in inner}
        self._orders = {key: tag for key, tag in orders.items() if tag is not None}
        tables = self._identities, self._serials, self._orders
        self.tracers |= {id(tag): tag for table in tables for tag in table.values()}

    def start(self) -> list[Any]:
        """What the loop carries for the lists that have schedules."""
        return [carry for schedule in self.schedules.values() for carry in schedule.start()]

    def after_trip(self, carries: Iterable[Any], replayed: Mapping[int, Any]) -> list[Any]:
        shares = self._by_list(carries).items()
        return [new for key, own in shares for new in self.schedules[key].after_trip(own, replayed)]

    def _by_list(self, carries: Iterable[Any]) -> dict[int, list[Any]]:
        rest = iter(carries)
        return {key: [*islice(rest, 1 + len(one.carried))] for key, one in self.schedules.items()}

    def extend(self, stacked: Mapping[int, Any], carries: Iterable[Any]) -> Objects:
        """Fill the lists, given the `scan`'s output for each of `tracers`, and its last carries.

        Gives the objects of the last trip.
        """
        assert self.axis
        appended, filled = [], self._by_list(carries)
        for obj, items in self.lists.values():
            self.trace.journal.before_write(obj)
            if id(obj) in self.reversed:  # A loop around this one must not take them for appends.
                self.trace.journal.last_read[id(obj)] = self.trace.journal.now()
            if id(obj) in filled:
                obj.extend(self.schedules[id(obj)].items(self.trace, filled[id(obj)], stacked))
            elif (tail := tail_of(items)) is not None:  # Arrays decide what each trip appends.
                obj.append(end_to_end(tail, self.axis.size, stacked))
            else:
                appended += [(obj, item) for item in items]
        items = [item for _, item in appended]
        keys = [(id(_array_in(item)), scalar_type_of(force(item))) for item in items]
        are_rows = all(key in stacked for key, _ in keys)  # The usual case, and much quicker.
        objects = {} if are_rows else self._lineage.on_the_first_trip()
        for trip in range(self.axis.size):
            if are_rows:
                copies = [ScanRow(stacked[key], trip, kind) for key, kind in keys]
            else:  # Together, so that an object that went into two lists stays one.
                objects = self._lineage.after(objects) if trip else objects
                copies = self._on_trip(items, trip, stacked, objects)
            for (obj, _), copy in zip(appended, copies, strict=True):
                obj.insert(0 if id(obj) in self.reversed else len(obj), copy)
        return objects

    def _on_trip(
        self, items: list[Any], trip: int, stacked: Mapping[int, Any], objects: Objects
    ) -> list[Any]:
        """A copy of the items. In a list, dict or NumPy array, a row is cut only when read.

        Those that are among `objects` exist already, and the others are added.
        """
        trace, earlier = self.trace, set(objects)

        def read(value: object) -> Contents | None:
            parts = dict(enumerate(items)) if value is items else self._parts(value)
            if parts is None or not isinstance(value, list | dict | NumpyBuffer):
                return parts
            return {
                key: _Uncut(part) if _is_uncut(part) or id(_array_in(part)) in stacked else part
                for key, part in parts.items()
            }

        @functools.cache
        def of_this_trip(key: int) -> Any:
            return force(ScanRow(stacked[key], trip, None))

        def leaf(value: object) -> object:
            if isinstance(value, ExactPerTrip) and self.axis:
                return value.at({self.axis: trip}, {})
            if isinstance(value, _Uncut) and _is_uncut(row := value.item):
                return ScanRow(of_this_trip(id(row.stacked)), row.index, row.scalar_type)
            if isinstance(value, _Uncut):
                item = force(value.item)
                return ScanRow(stacked[id(_array_in(item))], trip, scalar_type_of(item))
            return of_this_trip(id(value)) if id(value) in stacked else value

        copies = list(copied(items, leaf, read, trace.journal.register, objects))
        for key in objects.keys() - earlier:
            if key in self._uncertain:
                trace.journal.link(objects[key], (), [self._uncertain[key]], self)
            if (tag := self._identities.get(key)) is not None:
                trace.merges.identities[id(objects[key])] = ScanRow(stacked[id(tag)], trip, None)
            if (tag := self._serials.get(key)) is not None:
                trace.serials.given[id(objects[key])] = ScanRow(stacked[id(tag)], trip, None)
            if (tag := self._orders.get(key)) is not None:
                trace.key_orders.give_tag(objects[key], ScanRow(stacked[id(tag)], trip, None))
        return copies


class FreeAppends(Appends):
    """The same for a loop over a free size. Each list must get one array a trip."""

    def __init__(self, trace: Trace, exit: Exit, count: Number) -> None:
        super().__init__(trace, exit, None)
        self.count = count
        self.lists = {
            key: (obj, items)
            for key, (obj, items) in self.lists.items()
            if len(items) == 1 and id(_array_in(items[0])) in self.tracers and tail_of(obj) is None
        }

    def extend(self, stacked: Mapping[int, Any], carries: Iterable[Any]) -> Objects:
        for obj, [item] in self.lists.values():
            self.trace.journal.before_write(obj)
            rows = stacked[id(_array_in(item))]
            tail = BoundedList(rows, self.count.array, scalar_type_of(force(item)))
            tail.size_behind = self.count.size_behind
            obj.append(tail)
        return {}


def _is_uncut(item: object) -> TypeGuard[ScanRow]:
    """Whether it is a row that left its region as a part of its array."""
    return isinstance(item, ScanRow) and isinstance(peek(item), Forced)


def _array_in(value: object) -> object:
    return value.array if isinstance(value := force(value), Scalar) else value
