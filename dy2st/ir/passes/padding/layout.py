"""Padding rules for operations that move items by the shape alone."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dy2st.ir.passes.padding import buffers
from dy2st.ir.passes.padding.indexing import write_window
from dy2st.ir.passes.padding.step import Rules, Step, every_size, no_size
from dy2st.ir.sizes.size import Dim, Shape, Size, is_bounded, original, room, room_for

rules = Rules()


@rules.add("broadcast_in_dim", no_size)
def _broadcast(step: Step, array: Any) -> Any:
    return step.bind(array, shape=step.room)


def _outline(shape: Shape) -> list[tuple[Dim, Dim]]:
    """Each bounded axis merged with the fixed ones after it, as a size and its room.

    Arrays of one outline have their padding in the same places.
    """
    starts = [0, *(axis for axis, dim in enumerate(shape) if type(dim) is Size), len(shape)]
    groups = [shape[start:stop] for start, stop in itertools.pairwise(starts)]
    return [(math.prod(group), math.prod(room_for(group))) for group in groups]


def _keeps_padding(step: Step) -> bool:
    return step.params["dimensions"] is None and _outline(step.shapes[0]) == _outline(step.shape)


def _reshaped_sizes(step: Step) -> Iterable[Dim]:
    before, after = ([d for d in s if type(d) is Size] for s in (step.shapes[0], step.shape))
    return () if before == after and _keeps_padding(step) else every_size(step)


@rules.add("reshape", _reshaped_sizes, seals=False)
def _reshape(step: Step, array: Array) -> Any:
    step.require(math.prod(step.shapes[0]) == math.prod(step.shape))
    if _keeps_padding(step):
        return step.bind(array, new_sizes=step.room)
    shape = step.shapes[0]
    if (order := step.params["dimensions"]) is not None:
        array, shape = lax.transpose(array, order), tuple(shape[axis] for axis in order)
    return step.seal(_regrouped(step, array, shape, step.shape), step.shape)


def _regrouped(step: Step, array: Array, old: Shape, new: Shape) -> Array:
    """Axes that end both shapes move whole."""
    if 0 in old or 0 in new:
        return jnp.zeros(room_for(new), array.dtype)
    kept = 0
    while kept + 1 < min(len(old), len(new)) and old[-1 - kept] == new[-1 - kept]:
        kept += 1
    old, new = old[: len(old) - kept], new[: len(new) - kept]
    lengths, new_lengths = ([*map(step.length, shape)] for shape in (old, new))
    return buffers.reshaped(array, lengths, room_for(new), new_lengths)


@rules.add("tile")
def _tile(step: Step, array: Array) -> Any:
    for axis, (old, new) in enumerate(zip(step.shapes[0], step.shape, strict=True)):
        if old != new:
            period = jnp.maximum(buffers.as_length(step.length(old)), 1)
            array = buffers.take(array, axis, lax.rem(buffers.positions([room(new)], 0), period))
    return array


@rules.add("rev", lambda step: [step.shape[axis] for axis in step.params["dimensions"]])
def _reverse(step: Step, array: Array) -> Any:
    array = step.bind(array)
    for axis in step.params["dimensions"]:
        if type(size := step.shape[axis]) is Size:
            spare = buffers.as_length(room(size)) - step.length(size)
            array = buffers.starting_at(array, axis, spare, room(size))
    return array


def _joined_sizes(step: Step) -> Iterable[Dim]:
    axis = step.params["axis" if "axis" in step.params else "dimension"]
    return [shape[axis] for shape in (*step.shapes, *step.result_shapes)]


@rules.add("concatenate", _joined_sizes, seals=False)
def _concatenate(step: Step, *parts: Array) -> Any:
    axis = step.params["dimension"]
    sizes = [shape[axis] for shape in step.shapes]
    # Up to the first bounded part, all are in their places.
    placed = next((at + 1 for at, size in enumerate(sizes) if type(size) is Size), len(sizes))
    result = buffers.fit_axis(lax.concatenate(parts[:placed], axis), axis, step.room[axis])
    for at in range(placed, len(parts)):
        starts = [step.length(sum(sizes[:at])) if a == axis else 0 for a in range(result.ndim)]
        result = write_window(step, result, step.shape, parts[at], step.shapes[at], starts)
    return result


@rules.add("split", _joined_sizes)
def _split(step: Step, array: Array) -> Any:
    axis, sizes = step.params["axis"], [shape[step.params["axis"]] for shape in step.result_shapes]
    return [
        buffers.starting_at(array, axis, step.length(sum(sizes[:at])), room(size))
        for at, size in enumerate(sizes)
    ]


def _resized_sizes(step: Step) -> Iterable[Dim]:
    pairs = zip(step.shapes[0], step.shape, strict=True)
    return [dim for pair in pairs if pair[0] != pair[1] for dim in pair]


@rules.add("slice", _resized_sizes)
def _slice(step: Step, array: Array) -> Any:
    strides = step.params["strides"] or [1] * array.ndim
    step.require(not is_bounded(strides))
    for axis, (start, stride) in enumerate(zip(step.params["start_indices"], strides, strict=True)):
        if step.shapes[0][axis] != step.shape[axis]:
            span = step.room[axis] * stride
            array = buffers.starting_at(array, axis, step.length(start), span)
            array = lax.slice_in_dim(array, 0, span, stride, axis) if stride > 1 else array
    return array


def _padded_sizes(step: Step) -> Iterable[Dim]:
    axes = [a for a, widths in enumerate(step.params["padding_config"]) if widths != (0, 0, 0)]
    return [shape[axis] for shape in (step.shapes[0], step.shape) for axis in axes]


@rules.add("pad", _padded_sizes)
def _pad(step: Step, array: Array, value: Any) -> Any:
    for axis, (low, high, gap) in enumerate(step.params["padding_config"]):
        if (low, high, gap) != (0, 0, 0):
            size = step.shapes[0][axis]
            array = spread_out(step, array, axis, size, (low, gap), step.room[axis], value)
    return array


def spread_out(
    step: Step, array: Array, axis: int, size: Dim, spacing: Sequence[Dim], span: Dim, value: Any
) -> Array:
    """`span` places along an axis, with `value` in all that hold none of its `size` items.

    `spacing` says how many places come before the first item, and how many between two.
    """
    low, gap = map(original, spacing)
    step.require(type(gap) is not Size)
    if type(size) is Size:
        is_item = buffers.along(step.lengths.is_item(size, ()), array.shape, axis)
        array = lax.select(is_item, array, buffers.filled(array, value))
    most = room(low) if type(low) is Size else low
    least = min(int(low.polynomial.low), most) if type(low) is Size else low
    spread = (array.shape[axis] - 1) * (gap + 1) + 1 if array.shape[axis] else 0
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = most, span - least - spread, gap
    array = lax.pad(array, value, widths)
    if type(low) is not Size:
        return array
    return buffers.slice_along(array, axis, most - step.length(low), span)
