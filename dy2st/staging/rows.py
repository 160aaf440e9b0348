"""What a rolled loop appends to lists: the outputs of its `scan`, cut into rows only if needed."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from dy2st.ir.jax_compat import Tracer, current_jax_trace, owner_of
from dy2st.staging.exits import Exit
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import Trace
from dy2st.staging.trips import Axis, TripValue
from dy2st.state.adapters import adapter_for
from dy2st.state.stand_ins import Lazy, Tail, force, same


class Row(Lazy):
    __slots__ = ("flavour", "home", "index", "stacked", "trace")

    def __init__(self, trace: Trace, stacked: Any, index: int, flavour: Any) -> None:
        self.trace, self.stacked, self.index, self.flavour = trace, stacked, index, flavour
        self.home = current_jax_trace()

    def compute(self) -> Any:
        with core.set_current_trace(self.home):  # The row is kept, so it must outlive any branch.
            row = lax.index_in_dim(self.stacked, self.index, keepdims=False)
        return self.trace.with_flavour(row, self.flavour)


def stretches(items: Sequence[Any]) -> list[Any] | None:
    """If `items` holds rows, arrays that concatenate to its stack: one per run of rows."""
    if not any(isinstance(item, Row) for item in items):
        return None
    parts: list[Any] = []
    start = 0
    while start < len(items):
        first, end = items[start], start + 1
        if not isinstance(first, Row):
            parts.append([force(first)])
        else:
            step = -1 if end < len(items) and _follows(items[end], first, -1) else 1
            while end < len(items) and _follows(items[end], items[end - 1], step):
                end += 1
            low = min(first.index, items[end - 1].index)
            parts.append(first.stacked[low : low + end - start][::step])
        start = end
    return parts


def _follows(item: Any, row: Row, step: int) -> bool:
    return isinstance(item, Row) and item.stacked is row.stacked and item.index == row.index + step


class Appends:
    """The lists that one trip only appended to, without looking at them."""

    def __init__(self, trace: Trace, exit: Exit, axis: Axis | None) -> None:
        self.trace, self.exit, self.axis = trace, exit, axis
        self.lists: dict[int, tuple[list[Any], list[Any]]] = {}
        self.tracers: dict[int, Any] = {}
        for key, (obj, _) in exit.region.start.saved.items():
            if type(obj) is list and trace.journal.last_read.get(key, 0) < exit.region.start.time:
                items = list(trace.journal.read(obj, exit.state).values())
                if len(items) > len(obj) and all(map(same, obj, items)):
                    self.lists[key] = obj, items[len(obj) :]
        for _, items in self.lists.values():
            for item in items:
                self._collect(item)

    def _parts(self, value: Any) -> dict[Any, Any] | None:
        adapter = adapter_for(value)
        is_inner = self.trace.journal.birth(value) > self.exit.region.start.time
        if adapter and (is_inner or not adapter.mutable):
            return self.trace.journal.read(value, self.exit.state)
        return None

    def _collect(self, value: Any) -> None:
        value = force(value)
        if isinstance(value, Tracer):
            if owner_of(value) is self.exit.region.jax_trace:
                self.tracers[id(value)] = value
        else:
            for part in (self._parts(value) or {}).values():
                self._collect(part)

    def extend(self, stacked: Mapping[int, Any]) -> None:
        """Fill the lists, given the `scan`'s output for each of `tracers`."""
        assert self.axis
        for obj, items in self.lists.values():
            self.trace.journal.before_write(obj)
            for trip in range(self.axis.size):
                made: dict[int, Any] = {}
                obj += [self._on_trip(item, trip, stacked, made, lazy=True) for item in items]

    def _on_trip(
        self, value: Any, trip: int, stacked: Mapping[int, Any], made: dict[int, Any], lazy: bool
    ) -> Any:
        value = force(value)
        if id(value) in stacked:
            row = Row(self.trace, stacked[id(value)], trip, self.trace.flavour(value))
            return row if lazy else force(row)
        if isinstance(value, TripValue) and self.axis:
            return value.at({self.axis: trip}, {})
        parts, adapter = self._parts(value), adapter_for(value)
        if parts is None or adapter is None:
            return value
        if id(value) not in made:
            lazy = isinstance(value, list | dict)
            parts = {k: self._on_trip(v, trip, stacked, made, lazy) for k, v in parts.items()}
            made[id(value)] = adapter.create(adapter.layout(value), parts)
            self.trace.journal.register(made[id(value)])
        return made[id(value)]


class FreeAppends(Appends):
    """The same for a loop over a free size. Each list must get one array a trip."""

    def __init__(self, trace: Trace, exit: Exit, count: Any) -> None:
        super().__init__(trace, exit, None)
        self.count = count
        self.lists = {
            key: (obj, items)
            for key, (obj, items) in self.lists.items()
            if len(items) == 1 and id(force(items[0])) in self.tracers and tail_of(obj) is None
        }

    def extend(self, stacked: Mapping[int, Any]) -> None:
        for obj, [item] in self.lists.values():
            self.trace.journal.before_write(obj)
            row = force(item)
            obj.append(Tail(stacked[id(row)], self.count, self.trace.flavour(row)))
