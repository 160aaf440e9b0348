"""A slice or an update that moves along an array with each trip, made for all trips at once.

    x[2 * i + 1 : 2 * i + 3] for i in range(n)        x[1 : 2 * n + 1].reshape(n, 2)

The trips are the first axis of what is read or written. `starts` are those of the first trip.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax


@dataclass(frozen=True)
class Sweep:
    """A window of `shape` that moves by `step` along `axis`, and lies inside its array."""

    shape: tuple[int, ...]
    axis: int
    step: int
    trips: int

    @property
    def pieces(self) -> int:
        """How many slices a read takes."""
        width = self.shape[self.axis]
        return 1 if width == abs(self.step) else min(width, self.trips)

    def read(self, array: Any, *starts: Any) -> list[Any]:
        axis, width, stride = self.axis, self.shape[self.axis], abs(self.step)
        span = self._span(array, starts)
        if width == stride:
            items = span.reshape(self._with_axis(self.trips, width))
        elif width <= self.trips:
            reach = stride * (self.trips - 1) + 1
            columns = [lax.slice_in_dim(span, k, k + reach, stride, axis) for k in range(width)]
            items = _stacked(columns, axis + 1)
        else:
            firsts = range(0, stride * self.trips, stride)
            items = _stacked([lax.slice_in_dim(span, k, k + width, 1, axis) for k in firsts], axis)
        return [self._in_order(moved(items, axis, 0))]

    def write(self, array: Any, items: Any, *starts: Any) -> list[Any]:
        """The windows must not overlap."""
        span = self._spread(moved(self._in_order(items), 0, self.axis))
        if self.shape[self.axis] != abs(self.step):
            places = lax.broadcasted_iota(np.int32, span.shape, self.axis)
            is_written = lax.rem(places, np.int32(abs(self.step))) < self.shape[self.axis]
            span = lax.select(is_written, span, self._span(array, starts))
        lowest = self._lowest(starts)
        return [lax.dynamic_update_slice(array, span, lowest, allow_negative_indices=False)]

    def _with_axis(self, *sizes: int) -> tuple[int, ...]:
        return *self.shape[: self.axis], *sizes, *self.shape[self.axis + 1 :]

    @property
    def _length(self) -> int:
        return abs(self.step) * (self.trips - 1) + self.shape[self.axis]

    def _lowest(self, starts: tuple[Any, ...]) -> list[Any]:
        first, back = starts[self.axis], -self.step * (self.trips - 1)
        lowest = first if self.step > 0 else lax.sub(first, lax.full_like(first, back))
        return [*starts[: self.axis], lowest, *starts[self.axis + 1 :]]

    def _span(self, array: Any, starts: tuple[Any, ...]) -> Any:
        sizes = self._with_axis(self._length)
        return lax.dynamic_slice(array, self._lowest(starts), sizes, allow_negative_indices=False)

    def _in_order(self, items: Any) -> Any:
        return items if self.step > 0 else lax.rev(items, [0])

    def _spread(self, items: Any) -> Any:
        """The windows at their places in the span. The gaps hold any values."""
        axis, stride = self.axis, abs(self.step)
        if gap := stride - self.shape[axis]:
            filler = lax.full_like(items, 0, shape=self._with_axis(self.trips, gap))
            items = lax.concatenate([items, filler], axis + 1)
        whole = items.reshape(self._with_axis(self.trips * stride))
        return lax.slice_in_dim(whole, 0, self._length, 1, axis) if gap else whole


def moved(array: Any, source: int, target: int) -> Any:
    """`jnp.moveaxis`, without its call to trace."""
    order = [axis for axis in range(array.ndim) if axis != source]
    return lax.transpose(array, [*order[:target], source, *order[target:]])


def _stacked(arrays: list[Any], axis: int) -> Any:
    return lax.concatenate([lax.expand_dims(array, [axis]) for array in arrays], axis)
