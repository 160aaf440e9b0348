"""Appends that a rolled loop makes on trips which are known while tracing.

    for step in range(10_000):
        u = advance(u)
        if step % 1000 == 0:
            frames.append(u)

The branch leaves `frames` with a bounded tail of one item or none. Stacking that for each trip
would take a thousand times the memory of the list. But only the index decides the tail's length,
so the loop can fill a buffer of just the right size.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from numpy.typing import NDArray

from dy2st.ir import control, widths
from dy2st.ir.arrays import cast, cast_to, spec, zeros
from dy2st.staging import rolling
from dy2st.staging.columns import arrays_in, mapped, row
from dy2st.staging.plans import Computed, Forced
from dy2st.staging.scan_rows import ScanRow
from dy2st.staging.trace import Trace
from dy2st.staging.trips import MAX_TABLE, Axis, ExactPerTrip
from dy2st.values.bounded_lists import BoundedList

_MOST_STACKED = 2**16
"""Elements. So few are stacked for each trip anyway, which leaves the trips independent."""
_SMALL_ROW = 2**8
"""Elements. Writing one needlessly costs less than a branch."""
_MOST_ITEMS = 10_000
"""Each takes time to trace. More stay in a tail, whose length only the program knows."""


class Schedule:
    """One list's tail, and how many items of it each trip appends."""

    def __init__(self, tail: BoundedList, lengths: NDArray[Any]) -> None:
        self.tail, self.lengths, self.total = tail, lengths, int(lengths.sum())
        buffers = {id(column.buffer): column.buffer for column in arrays_in(tail)}
        self.carried = [b for b in buffers.values() if b.size * len(lengths) > _MOST_STACKED]
        """The trip's buffers that are written into ones which the loop carries."""

    @classmethod
    def of(cls, trace: Trace, tail: BoundedList, axis: Axis) -> "Schedule | None":
        avals = [getattr(column.buffer, "aval", None) for column in arrays_in(tail)]
        are_plain = all(
            aval and aval.sharding.mesh.empty and all(type(size) is int for size in aval.shape)
            for aval in avals
        )
        lengths = _by_trip(trace, tail.length, axis) if axis.size <= MAX_TABLE else None
        return cls(tail, lengths) if are_plain and lengths is not None and lengths.any() else None

    def start(self) -> list[Any]:
        """What the loop carries for it: the number of items so far, and the buffers."""
        types = (b.aval.update(shape=(self.total + len(b), *b.shape[1:])) for b in self.carried)
        return [*map(zeros, [spec((), np.int32), *types])]

    def after_trip(self, carries: Sequence[Any], replayed: Mapping[int, Any]) -> list[Any]:
        (count, *buffers), length = carries, replayed[id(self.tail.length)]
        parts = [replayed.get(id(buffer), buffer) for buffer in self.carried]

        def written() -> list[Any]:
            return [*map(functools.partial(_written, count), buffers, parts)]

        if sum(part.size for part in parts) > _SMALL_ROW:
            return [count + length, *control.switch(length > 0, [lambda: buffers, written])]
        return [count + length, *written()]

    def items(self, trace: Trace, carries: Sequence[Any], stacked: Mapping[int, Any]) -> list[Any]:
        """What the list gains."""
        filled = dict(zip(map(id, self.carried), carries[1:], strict=True))

        def whole(column: BoundedList) -> BoundedList:
            buffer = column.buffer
            [trips, places] = np.nonzero(np.arange(len(buffer)) < self.lengths[:, None])

            def rows() -> Any:
                if id(buffer) in filled:
                    return filled[id(buffer)][: self.total]
                return (
                    stacked[id(buffer)][trips, places] if id(buffer) in stacked else buffer[places]
                )

            array = cast(widths.compute_as([buffer.dtype], rows), buffer.dtype, buffer.weak_type)
            return BoundedList(array, cast(self.total, np.int32, False), column.items)

        tail = mapped(self.tail, whole)
        if self.total > _MOST_ITEMS or not rolling.may_index():
            return [tail]
        rolling.choices().has_indexed = True  # Only a tail can `pop` at a place that arrays decide.
        if type(tail) is BoundedList and not tail.has_mutable_items:
            return [ScanRow(tail.buffer, place, tail.items) for place in range(self.total)]
        return [row(trace, tail, place) for place in range(self.total)]


def _written(place: Any, buffer: Any, part: Any) -> Any:
    put = functools.partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)
    return cast_to(widths.compute_as([buffer.dtype], put, buffer, part, place), buffer.aval)


def _by_trip(trace: Trace, value: Any, axis: Axis) -> NDArray[Any] | None:
    """What it is on each trip, if it is made of integers and of tests on the loop's index."""
    if type(value) is int:
        return np.full(axis.size, value)
    if isinstance(value, ExactPerTrip):
        is_known = value.axes == (axis,) and not (value.provisional or value.inputs)
        return np.array(value.table()) if is_known else None
    if type(value) is Forced:
        return _by_trip(trace, value.value, axis)
    if id(value) in trace.merges.formulas:
        _, value = trace.merges.formulas[id(value)]
    if type(value) is not Computed or value.function not in (operator.add, np.where):
        return None
    operands = [_by_trip(trace, operand, axis) for operand in value.args]
    return None if any(operand is None for operand in operands) else value.function(*operands)
