"""How bounded arrays cross a branch or a loop: as a buffer, and a length for each new size.

An axis that has the same size on all paths keeps it. Any other gets a new size. In a loop, the room
of an axis that grows is worked out from the number of trips, or else guessed as a list's is.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast, spec
from dy2st.ir.jaxprs import ArrayType
from dy2st.ir.passes.padding.buffers import fit
from dy2st.ir.primitives.bounded import LENGTH, buffer_of, length
from dy2st.ir.sizes.polynomials import Polynomial
from dy2st.ir.sizes.size import Dim, Shape, Size, is_bounded, original, polynomial, room
from dy2st.staging.array_types import type_of
from dy2st.staging.bounded_lists import MAX_BYTES
from dy2st.staging.exits import NORMAL, Exit
from dy2st.staging.plans import Computed, NewSize
from dy2st.staging.trace import Trace
from dy2st.values.numpy_arrays import NumpyBuffer

Place = tuple[Any, ...]
"""Where an axis is: the path to its array, and its number."""
Dims = Mapping[Exit, Dim]


def _of(dim: Dim) -> Polynomial:
    value = polynomial(dim)
    assert value
    return value


def family_of(value: object) -> tuple[Hashable, Shape] | None:
    """What arrays must have in common to be merged into a bounded one, and its own shape."""
    if isinstance(value, NumpyBuffer):
        return (value.dtype, value.writable, value.order, value.data.ndim), value.data.shape
    kind = type_of(value)
    return None if kind is None else ((kind.dtype, kind.ndim), kind.shape)


def length_along(exit: Exit, dim: Dim) -> Any:
    """The value of a size, in a form that can fill a slot for this exit."""
    if exit.region and type(dim) is Size and dim in exit.region.lengths:
        return exit.region.lengths[dim]
    return length(dim)


@dataclass
class Growth:
    """What one loop has found out about the axes that change from trip to trip."""

    capacity: int
    trips: int | None
    """The most that the loop makes, if that is known."""
    again: Hashable
    """The kind of exit that leads to the next trip."""
    joins_fixed_shapes: bool = True
    has_joined: bool = False
    is_rolled: bool = False
    """Whether Python alone says how many trips there are, so that sizes must stay exact."""
    head: dict[Place, Dim] = field(default_factory=dict)
    latest: Collection[Exit] = ()
    """The sizes with which the trip traced last began, and its exits."""
    rooms: dict[Place, Dim] = field(default_factory=dict)
    steps: dict[Place, tuple[Dim, int]] = field(default_factory=dict)
    """For an axis that changes by the same amount on each trip, its first size and that amount."""

    def learn(self, place: Place, dims: Dims) -> None:
        """From the sizes with which trips begin, settle on the room."""
        # The loop may start with no such array, as after `cache = None`.
        origin = next((exit for exit in dims if not exit.region), next(iter(dims)))
        first = dims[origin]
        before = self.head.get(place, first)
        after = [dim for exit, dim in dims.items() if exit in self.latest]
        changes = {(_of(dim) - _of(before)).constant for dim in after}
        self.steps.pop(place, None)
        if not origin.region and len(changes) == 1 and (step := changes.pop()) is not None:
            self.steps[place] = first, step
        self.rooms[place] = functools.reduce(jax.core.max_dim, map(room, [first, *after]))
        growing = [dim for dim in after if _exceeds(room(dim), room(before))]
        steps = [self._step(dim, before) for dim in growing]
        if steps and None not in steps:
            most = max(step or 0 for step in steps)
            self.rooms[place] = room(first) + (self.trips or self.capacity) * most
        elif steps and place in self.head:
            self.rooms[place] = room(first) * self.capacity + self.capacity

    def _step(self, dim: Dim, before: Dim) -> int | None:
        """The most by which a trip lengthens the axis, if that does not depend on its length."""
        change = _of(dim) - _of(before)
        is_added = change.unknowns.isdisjoint(_of(before).unknowns) and math.isfinite(change.high)
        is_plain = is_added and (type(before) is Size or change.low >= 0)
        return int(change.high) if is_plain else None

    def may_overflow(self, place: Place, dims: Dims) -> bool:
        most, before = self.rooms[place], self.head.get(place)
        first = self.steps.get(place, (None,))[0]
        for exit, dim in dims.items():
            if (exit in self.latest or not exit.region) and _exceeds(room(dim), most):
                step = None if before is None else self._step(dim, before)
                if not (self.trips and first is not None and step is not None):
                    return True
                if _exceeds(room(first) + self.trips * max(step, self.steps[place][1]), most):
                    return True
        return False

    def final(self, place: Place, dims: Dims) -> Dim | None:
        """The size after the last trip of a rolled loop, if it can be worked out."""
        if not (self.is_rolled and self.trips and place in self.steps and place in self.head):
            return None
        first, step = self.steps[place]
        is_regular = all(dim == self.head[place] + step for dim in dims.values())
        return first + self.trips * step if is_regular else None


def _exceeds(size: Dim, most: Dim) -> bool:
    return _of(size - most).high > 0


class SizeMerge:
    """The sizes along all exits of one kind. Axes that always agree share one new size."""

    def __init__(
        self,
        trace: Trace,
        kind: Hashable,
        growth: Growth | None,
        fill_slot: Callable[[Place, ArrayType, dict[Exit, Any]], Hashable],
    ) -> None:
        self.trace, self.kind, self.growth, self._fill_slot = trace, kind, growth, fill_slot
        self._made: list[tuple[Dims, NewSize]] = []
        self.limits: dict[Hashable, Dim] = {}
        """For each slot of a length that may be too large for its buffer, the room."""
        self.is_inexact = False
        """Whether a size that Python would know has become one that only the program does."""

    def merged(self, path: Place, shapes: Mapping[Exit, Shape]) -> tuple[Shape, Shape]:
        """The shape of the merged array, which may hold a `NewSize`, and that of its buffer."""
        rank = len(next(iter(shapes.values())))
        columns = [{e: original(s[axis]) for e, s in shapes.items()} for axis in range(rank)]
        pairs = [self._axis((*path, axis), dims) for axis, dims in enumerate(columns)]
        return tuple(size for size, _ in pairs), tuple(most for _, most in pairs)

    def _axis(self, place: Place, dims: Dims) -> tuple[Dim | NewSize, Dim]:
        growth, first = self.growth, next(iter(dims.values()))
        if growth and self.kind is growth.again and any(dim != first for dim in dims.values()):
            growth.learn(place, dims)
            self.is_inexact |= self._loses_exactness(growth, place, dims)
        is_carried = growth is not None and place in growth.rooms
        if growth and self.kind is NORMAL and (final := growth.final(place, dims)) is not None:
            return final, growth.rooms[place]
        if all(dim == first for dim in dims.values()) and self.trace.sizes.is_visible(first):
            return first, room(first)
        if growth and growth.is_rolled and self.kind is NORMAL:
            self.is_inexact |= self._follows_indices(dims.values(), ())
        most = functools.reduce(jax.core.max_dim, map(room, dims.values()))
        size = self._new_size(place, dims, growth.rooms[place] if growth and is_carried else most)
        if growth and is_carried and growth.may_overflow(place, dims):
            self.limits[size.slot] = size.room
        return size, size.room + size.offset

    def _loses_exactness(self, growth: Growth, place: Place, dims: Dims) -> bool:
        if not growth.is_rolled or place in growth.steps or place not in growth.head:
            return False
        recent = [dim for exit, dim in dims.items() if exit in growth.latest or not exit.region]
        return self._follows_indices(recent, _of(growth.head[place]).unknowns)

    def _follows_indices(self, dims: Collection[Dim], own: Collection[object]) -> bool:
        indices = self.trace.sizes.indices
        return all(u in indices or u in own for dim in dims for u in _of(dim).unknowns)

    def _new_size(self, place: Place, dims: Dims, most: Dim) -> NewSize:
        for others, size in self._made:
            if others.keys() == dims.keys():
                offsets = {(_of(dims[exit]) - _of(others[exit])).constant for exit in dims}
                offset = offsets.pop()
                if not offsets and offset is not None and size.low + offset >= 0:
                    return size._replace(place=place, offset=offset)
        lengths = {exit: length_along(exit, dim) for exit, dim in dims.items()}
        slot = self._fill_slot((*place, most), spec((), LENGTH), lengths)
        self._made.append((dims, NewSize(place, slot, self._lowest(dims), most, 0)))
        return self._made[-1][1]

    def _lowest(self, dims: Dims) -> int:
        """In a loop, an axis that shrinks at all is taken to shrink to nothing."""
        lows = {exit: max(_of(dim).low, 0) for exit, dim in dims.items()}
        lowest = min(lows.values())
        is_shrinking = all(exit.region for exit, low in lows.items() if low == lowest)
        return 0 if self.growth and self.kind is self.growth.again and is_shrinking else int(lowest)


def as_buffer(value: Any, is_inner: bool, buffer_type: ArrayType) -> Any:
    """What fills a slot of this type for an array. A region gives its own arrays as buffers."""
    fixed = [size for size in buffer_type.shape if isinstance(size, int)]
    if math.prod(fixed) * buffer_type.dtype.itemsize > MAX_BYTES:
        raise Refusal(Reason.TOO_LARGE, "the memory for an array that keeps growing")
    if value is None:
        return None
    if not is_inner and is_bounded(value.shape):
        value = buffer_of(value)
    return Computed(functools.partial(_fitted, buffer_type), (value,))


def _fitted(kind: ArrayType, buffer: Any) -> Any:
    return widths.compute_as(
        [kind.dtype], fit, cast(buffer, kind.dtype, kind.weak_type), kind.shape
    )
