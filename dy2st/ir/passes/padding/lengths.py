"""What the padding pass knows of sizes at one place in a graph, and its form of an array."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dy2st.ir.passes.padding import buffers
from dy2st.ir.passes.padding.buffers import Length
from dy2st.ir.primitives.bounded import LENGTH
from dy2st.ir.sizes.polynomials import Free, Unknown
from dy2st.ir.sizes.size import Dim, Shape, Size, room


class Padded(NamedTuple):
    """An array of the graph that is being padded."""

    buffer: Any
    scattered: frozenset[Size] = frozenset()
    """The sizes along whose axes the items lie where a mask is true, and not at the start."""


class Undefined(Exception):
    """A size is used outside the part of the graph that works it out."""


@dataclass
class Lengths:
    """The run-time values of sizes. All sizes here are `original`."""

    values: dict[Unknown, Array] = field(default_factory=dict)
    masks: dict[Size, Array] = field(default_factory=dict)
    """For the size of a selection, the mask that made it."""
    is_linear: bool = False
    """Whether JAX may transpose what is traced, which it cannot do to `stop_gradient`."""
    _known: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def nested(self) -> Lengths:
        """A copy for an inner trace, whose tracers must not get out."""
        return Lengths({**self.values}, {**self.masks}, self.is_linear, {**self._known})

    def for_other_rooms(self) -> Lengths:
        """The same, without what has a room in its shape."""
        lengths = {key: value for key, value in self._known.items() if len(key) == 1}
        return Lengths({**self.values}, {}, self.is_linear, lengths)

    def of(self, dim: Dim) -> Length:
        if type(dim) is not Size:
            return dim
        if (dim,) not in self._known:
            self._known[dim,] = dim.polynomial.evaluate(self._value, jnp.maximum)
        return self._known[dim,]

    def _value(self, factor: Unknown | Free) -> Array:
        if isinstance(factor, Free):
            return buffers.as_length(factor.size)
        if factor not in self.values:
            raise Undefined
        return self.values[factor]

    def is_item(self, size: Size, scattered: Collection[Size]) -> Array:
        """For each place along an axis, whether it is no padding."""
        if size in scattered:
            return self.masks[size]
        if (size, "is_item") not in self._known:
            self._known[size, "is_item"] = buffers.positions([room(size)], 0) < self.of(size)
        is_item: Array = self._known[size, "is_item"]
        return is_item

    def mask(self, value: Padded, shape: Shape, axes: Iterable[int] | None) -> Array | None:
        """The same for a whole buffer, or None if it has no padding along `axes`."""
        masks = [
            buffers.along(self.is_item(shape[axis], value.scattered), value.buffer.shape, axis)
            for axis in (range(len(shape)) if axes is None else axes)
            if type(shape[axis]) is Size
        ]
        return functools.reduce(lax.bitwise_and, masks) if masks else None

    def fill(self, value: Padded, shape: Shape, filler: Any, axes: Iterable[int] | None) -> Any:
        mask, buffer = self.mask(value, shape, axes), value.buffer
        return buffer if mask is None else lax.select(mask, buffer, buffers.filled(buffer, filler))

    def seal(self, value: Padded, shape: Shape) -> Any:
        buffer = value.buffer
        if not isinstance(buffer, jax.core.Tracer) or not jnp.issubdtype(buffer.dtype, jnp.inexact):
            return buffer
        if self.is_linear:
            return self.fill(value, shape, 0, None)
        mask = self.mask(value, shape, None)
        return buffer if mask is None else lax.select(mask, buffer, lax.stop_gradient(buffer))

    def arranged(self, value: Padded, shape: Shape, scattered: Collection[Size]) -> Padded:
        """The value with just these of its sizes scattered."""
        wanted = frozenset(dim for dim in shape if type(dim) is Size and dim in scattered)
        if wanted == value.scattered:
            return value
        buffer = value.buffer
        for axis, dim in enumerate(shape):
            if type(dim) is Size and (dim in wanted) != (dim in value.scattered):
                indices = self._ranks(dim) if dim in wanted else self._places(dim)
                buffer = buffers.take(buffer, axis, indices)
        return Padded(self.seal(Padded(buffer, wanted), shape), wanted)

    def _ranks(self, size: Size) -> Any:
        """For each true item of the mask, how many come before it."""
        if (size, "ranks") not in self._known:
            self._known[size, "ranks"] = lax.cumsum(self.masks[size].astype(LENGTH)) - 1
        return self._known[size, "ranks"]

    def _places(self, size: Size) -> Any:
        """Where the true items of the mask are."""
        if (size, "places") not in self._known:
            mask = self.masks[size]
            targets = jnp.where(mask, self._ranks(size), buffers.as_length(mask.shape[0]))
            places = buffers.positions(mask.shape, 0)
            self._known[size, "places"] = places.at[targets].set(places, mode="drop")
        return self._known[size, "places"]
