"""Padding rules for reads and writes at positions that arrays give.

An index is clamped, or found out of range, by the true length and not by the room.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dy2st.ir.passes.padding import buffers
from dy2st.ir.passes.padding.buffers import Length, as_length
from dy2st.ir.passes.padding.step import Rules, Step
from dy2st.ir.primitives.bounded import LENGTH
from dy2st.ir.sizes.size import Dim, Shape, Size, original, room, room_for

rules = Rules()

_Mode = lax.GatherScatterMode
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
}


def _as_position(index: Any) -> Array:
    """In 32 bits, where an index that is too large stays too large."""
    limits, own = np.iinfo(LENGTH), np.iinfo(index.dtype)
    if own.max > limits.max:
        ends = np.array([max(own.min, limits.min), limits.max], index.dtype)
        index = lax.clamp(ends[0], index, ends[1])
    return as_length(index)


def _last_start(step: Step, size: Dim, width: Dim) -> Array:
    return as_length(step.length(size - width))


def _clamped(step: Step, start: Any, size: Dim, width: Dim) -> Length:
    if size == width or (not isinstance(start, Array) and start <= 0):
        return 0
    start = _as_position(jnp.asarray(start))
    return jnp.maximum(jnp.minimum(start, _last_start(step, size, width)), 0)


def _loose_axes(shape: Shape, window: Shape) -> list[int]:
    """Those along which the window is bounded, and is not the whole axis."""
    return [axis for axis, dim in enumerate(window) if type(dim) is Size and dim != shape[axis]]


def _fixed_part(
    array: Array, shape: Shape, window: Shape, starts: Sequence[Length]
) -> tuple[Array, list[Array], dict[int, Length]]:
    """A part of fixed shape that holds the window, where that part is, and for each loose axis,
    where in it the window starts."""
    corner, sizes, offsets = [*map(as_length, starts)], [*room_for(window)], {}
    for axis in _loose_axes(shape, window):
        spare = array.shape[axis] - sizes[axis]
        if type(spare) is int and type(sizes[axis]) is int and spare >= sizes[axis]:
            corner[axis] = jnp.minimum(corner[axis], spare)
            offsets[axis] = as_length(starts[axis]) - corner[axis]
        else:
            corner[axis], sizes[axis], offsets[axis] = as_length(0), array.shape[axis], starts[axis]
    return lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False), corner, offsets


def read_window(array: Array, shape: Shape, window: Shape, starts: Sequence[Length]) -> Array:
    part, _, loose = _fixed_part(array, shape, window, starts)
    for axis, start in loose.items():
        part = buffers.starting_at(part, axis, start, room(window[axis]))
    return part


def write_window(
    step: Step,
    array: Array,
    shape: Shape,
    update: Array,
    window: Shape,
    starts: Sequence[Length],
    combine: Callable[[Any, Any], Any] = _COMBINE["scatter"],
    is_valid: Any = None,
) -> Array:
    """Put `combine(old, update)` in a window that lies within the array, if `is_valid`."""
    old, corner, loose = _fixed_part(array, shape, window, starts)
    masks = [] if is_valid is None else [lax.broadcast(is_valid, old.shape)]
    for axis, start in loose.items():
        update = buffers.moved_to(update, axis, start, old.shape[axis])
        offsets = buffers.positions(old.shape, axis) - as_length(start)
        masks.append((offsets >= 0) & (offsets < step.length(window[axis])))
    if masks:
        mask = functools.reduce(lax.bitwise_and, masks)
        if combine is jnp.multiply:  # Its derivative would multiply by the padding.
            update = lax.select(mask, update, buffers.filled(update, 1))
        update = lax.select(mask, combine(old, update), old)
    else:
        update = combine(old, update)
    return lax.dynamic_update_slice(array, update, corner, allow_negative_indices=False)


def _sliced_sizes(step: Step) -> Iterable[Dim]:
    window = step.shape if len(step.shapes) == len(step.shape) + 1 else step.shapes[1]
    pairs = zip(step.shapes[0], window, strict=True)
    return [dim for pair in pairs if pair[0] != pair[1] for dim in pair]


@rules.add("dynamic_slice", _sliced_sizes)
def _dynamic_slice(step: Step, array: Array, *starts: Any) -> Any:
    clamped = [*map(functools.partial(_clamped, step), starts, step.shapes[0], step.shape)]
    return read_window(array, step.shapes[0], step.shape, clamped)


@rules.add("dynamic_update_slice", _sliced_sizes, seals=False)
def _dynamic_update_slice(step: Step, array: Array, update: Array, *starts: Any) -> Any:
    shape, window = step.shapes[:2]
    clamped = [*map(functools.partial(_clamped, step), starts, shape, window)]
    return write_window(step, array, shape, update, window, clamped)


def _checked(
    step: Step, indices: Array, axes: Sequence[int], window: Shape
) -> tuple[dict[int, Array], Array]:
    """The clamped start along each indexed axis, and whether the window was in range."""
    starts, is_valid = {}, jnp.ones(indices.shape[:-1], bool)
    for place, axis in enumerate(axes):
        start = _as_position(lax.index_in_dim(indices, place, indices.ndim - 1, keepdims=False))
        last = _last_start(step, step.shapes[0][axis], window[axis])
        is_valid &= (start >= 0) & (start <= last)
        starts[axis] = jnp.maximum(jnp.minimum(start, last), 0)
    return starts, is_valid


def _gather_window(step: Step) -> Shape:
    return tuple(map(original, step.params["slice_sizes"]))


def _gathered_sizes(step: Step) -> Iterable[Dim]:
    batched = step.params["dimension_numbers"].operand_batching_dims
    pairs = enumerate(zip(step.shapes[0], _gather_window(step), strict=True))
    return [d for axis, pair in pairs if axis not in batched and pair[0] != pair[1] for d in pair]


@rules.add("gather", _gathered_sizes)
def _gather(step: Step, array: Array, indices: Array) -> Any:
    numbers, shape, window = step.params["dimension_numbers"], step.shapes[0], _gather_window(step)
    starts, is_valid = _checked(step, jnp.asarray(indices), numbers.start_index_map, window)
    if indices.ndim == 1:
        corner = [0 if shape[a] == window[a] else starts.get(a, 0) for a in range(array.ndim)]
        part = read_window(array, shape, window, corner)
        result = lax.squeeze(part, numbers.collapsed_slice_dims)
    else:
        for axis, width in enumerate(window):
            if type(width) is Size and width != shape[axis]:
                array = buffers.padded_by(array, axis, 0, room(width))
        columns = jnp.stack([*starts.values()], -1) if starts else indices
        options = {"indices_are_sorted": False, "unique_indices": False, "fill_value": None}
        result = step.bind(array, columns, slice_sizes=room_for(window), mode=_Mode.CLIP, **options)
    batch = [axis for axis in range(result.ndim) if axis not in numbers.offset_dims]
    is_valid, mode = lax.broadcast_in_dim(is_valid, result.shape, batch), step.params["mode"]
    if mode == _Mode.FILL_OR_DROP:
        return lax.select(is_valid, result, buffers.filled(result, step.params["fill_value"]))
    if mode == _Mode.CLIP or not batch or step.lengths.is_linear:
        return result
    # JAX clamps such an index when it reads, and drops it when it pulls a gradient back.
    return lax.select(is_valid, result, lax.stop_gradient(result))


def _scatter_window(step: Step) -> tuple[Shape, dict[int, int]]:
    """The size of one update along each axis of the operand, and the updates' axis for those."""
    numbers = step.params["dimension_numbers"]
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    kept = [axis for axis in range(len(step.shape)) if axis not in dropped]
    axes = dict(zip(kept, numbers.update_window_dims, strict=True))
    return tuple(step.shapes[2][axes[a]] if a in axes else 1 for a in range(len(step.shape))), axes


def _scattered_sizes(step: Step) -> Iterable[Dim]:
    batched = step.params["dimension_numbers"].operand_batching_dims
    pairs = enumerate(zip(step.shape, _scatter_window(step)[0], strict=True))
    return [d for axis, pair in pairs if axis not in batched and pair[0] != pair[1] for d in pair]


@rules.add("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _scattered_sizes)
def _scatter(step: Step, array: Array, indices: Array, updates: Array) -> Any:
    numbers, name = step.params["dimension_numbers"], step.equation.primitive.name
    window, _ = _scatter_window(step)
    indices = jnp.asarray(indices)
    starts, is_valid = _checked(step, indices, numbers.scatter_dims_to_operand_dims, window)
    clips = step.params["mode"] == _Mode.CLIP
    # `x.at[i].apply(f)` is a plain scatter with a function of its own.
    is_plain = name in _COMBINE and (name != "scatter" or step.params["update_jaxpr"] is None)
    if indices.ndim == 1 and is_plain:
        update = lax.expand_dims(jnp.asarray(updates), numbers.inserted_window_dims)
        corner = [0 if step.shape[a] == window[a] else starts.get(a, 0) for a in range(array.ndim)]
        condition = None if clips else is_valid
        return write_window(
            step, array, step.shape, update, window, corner, _COMBINE[name], condition
        )
    is_valid = jnp.ones_like(is_valid) if clips else is_valid
    return _scatter_items(step, array, updates, starts, is_valid)


def _scatter_items(
    step: Step, array: Array, updates: Array, starts: dict[int, Array], is_valid: Array
) -> Any:
    """Each item of a bounded window gets an index of its own, and the padding one out of range."""
    numbers, (window, axes) = step.params["dimension_numbers"], _scatter_window(step)
    loose = {
        a: u for a, u in axes.items() if type(window[a]) is Size and window[a] != step.shape[a]
    }
    old_batch = [u for u in range(updates.ndim) if u not in numbers.update_window_dims]
    batch = sorted([*old_batch, *loose.values()])
    shape = tuple(step.shapes[2][u] for u in batch)
    places = [batch.index(u) for u in old_batch]
    starts = {a: lax.broadcast_in_dim(x, room_for(shape), places) for a, x in starts.items()}
    for axis, update_axis in loose.items():
        offsets = buffers.positions(room_for(shape), batch.index(update_axis))
        starts[axis] = starts[axis] + offsets if axis in starts else offsets
    step.require(bool(starts))
    is_valid = step.fill(lax.broadcast_in_dim(is_valid, room_for(shape), places), shape, False)
    columns = [jnp.where(is_valid, start, np.iinfo(LENGTH).max) for start in starts.values()]
    numbers = numbers._replace(
        update_window_dims=tuple(u for u in numbers.update_window_dims if u not in batch),
        inserted_window_dims=tuple(sorted([*numbers.inserted_window_dims, *loose])),
        scatter_dims_to_operand_dims=tuple(starts),
        scatter_indices_batching_dims=tuple(
            places[axis] for axis in numbers.scatter_indices_batching_dims
        ),
    )
    updates = step.fill(updates, step.shapes[2], 1 if "mul" in step.equation.primitive.name else 0)
    options = {"dimension_numbers": numbers, "indices_are_sorted": False}
    return step.bind(array, jnp.stack(columns, -1), updates, mode=_Mode.FILL_OR_DROP, **options)
