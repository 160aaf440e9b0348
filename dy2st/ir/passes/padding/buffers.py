"""Moving the items of buffers by amounts that are known only at run time."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dy2st.ir.primitives.bounded import LENGTH
from dy2st.ir.sizes.size import Dim

Length: TypeAlias = Any
"""An integer, a free size of a saved model, or a 32-bit array."""


def positions(shape: Sequence[Dim], axis: int) -> Array:
    return lax.broadcasted_iota(LENGTH, tuple(shape), axis)


def along(vector: Array, shape: Sequence[Dim], axis: int) -> Array:
    return lax.broadcast_in_dim(vector, tuple(shape), (axis,))


def filled(like: Array, value: Any) -> Array:
    if not isinstance(value, Array):
        if jnp.issubdtype(like.dtype, jax.dtypes.extended):
            return jnp.zeros_like(like)
        value = np.asarray(value).astype(like.dtype)
    return lax.broadcast(value, like.shape)


def padded_by(array: Array, axis: int, low: Dim, high: Dim) -> Array:
    widths = [(low, high, 0) if at == axis else (0, 0, 0) for at in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def fit_axis(array: Array, axis: int, room: Dim) -> Array:
    """Cut or lengthen an axis at its end."""
    have = array.shape[axis]
    if have == room:
        return array
    if isinstance(have - room, int) and have > room:
        return lax.slice_in_dim(array, 0, room, axis=axis)
    return padded_by(array, axis, 0, room - have)


def fit(array: Array, shape: Sequence[Dim]) -> Array:
    for axis, room in sorted(enumerate(shape), key=lambda pair: not _is_cut(array, *pair)):
        array = fit_axis(array, axis, room)
    return array


def _is_cut(array: Array, axis: int, room: Dim) -> bool:
    excess = array.shape[axis] - room
    return isinstance(excess, int) and excess > 0


def at_least(array: Array, axis: int, room: Dim) -> Array:
    return fit_axis(array, axis, jax.core.max_dim(array.shape[axis], room))


def take(array: Array, axis: int, indices: Array) -> Array:
    return jnp.take(at_least(array, axis, 1), indices, axis, mode="clip")


def starting_at(array: Array, axis: int, start: Length, room: Dim) -> Array:
    """`room` items from `start` on, which may reach past the end."""
    if isinstance(start, int):
        return lax.slice_in_dim(at_least(array, axis, start + room), start, start + room, axis=axis)
    return slice_along(padded_by(array, axis, 0, room), axis, start, room)


def moved_to(array: Array, axis: int, start: Length, room: Dim) -> Array:
    """`room` items, among which those of `array` begin at `start`."""
    if isinstance(start, int):
        return fit_axis(padded_by(array, axis, start, 0), axis, room)
    array = padded_by(array, axis, room, room - array.shape[axis])
    return slice_along(array, axis, as_length(room) - start, room)


def slice_along(array: Array, axis: int, start: Length, size: Dim) -> Array:
    return lax.dynamic_slice_in_dim(
        array, as_length(start), size, axis, allow_negative_indices=False
    )


def as_length(value: Length) -> Array:
    return jnp.asarray(value).astype(LENGTH)


def flat_positions(room: Sequence[Dim], lengths: Sequence[Length]) -> Array:
    """For each place of a buffer, which item of the true array it is, counted row by row."""
    flat = jnp.zeros(tuple(room), LENGTH)
    for axis, length in enumerate(lengths):
        flat = flat * as_length(length) + positions(room, axis)
    return flat


def reshaped(
    array: Array, lengths: Sequence[Length], room: Sequence[Dim], new_lengths: Sequence[Length]
) -> Array:
    """The same items in the same order, with other true sizes for the leading axes."""
    rooms, rest = array.shape[: len(lengths)], array.shape[len(lengths) :]
    flat, place = flat_positions(room, new_lengths), jnp.zeros(tuple(room), LENGTH)
    for axis in reversed(range(len(rooms))):
        length = jnp.maximum(as_length(lengths[axis]), 1)
        index, flat = (lax.rem(flat, length), lax.div(flat, length)) if axis else (flat, flat)
        place += index * as_length(math.prod(rooms[axis + 1 :]))
    return take(array.reshape(math.prod(rooms), *rest), 0, place)


def extreme(dtype: Any, is_highest: bool) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if is_highest else jnp.iinfo(dtype).min
    if dtype == np.bool_:
        return is_highest
    infinity = np.inf if is_highest else -np.inf
    return complex(infinity, infinity) if jnp.issubdtype(dtype, jnp.complexfloating) else infinity
