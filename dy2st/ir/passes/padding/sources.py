"""Padding rules for what makes bounded arrays: sizes, cuts, selections, ranges, random draws."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dy2st.ir.arrays import cast
from dy2st.ir.passes.padding import buffers
from dy2st.ir.passes.padding.lengths import Padded
from dy2st.ir.passes.padding.step import Rules, Step, no_size
from dy2st.ir.sizes.size import Size, is_bounded, original, room

rules = Rules()


@rules.add("dy2st_define_size")
def _define(step: Step, value: Any) -> Any:
    step.lengths.values[step.params["unknown"]] = buffers.as_length(value)
    return []


@rules.add("dy2st_size_value")
def _size_value(step: Step) -> Any:
    return cast(step.length(step.params["size"]), step.params["dtype"], weak=True)


@rules.add("dy2st_resize", ordered=None)
def _resize(step: Step, value: Padded) -> Padded:
    [shape] = step.shapes
    pairs = list(zip(shape, step.shape, strict=True))
    moved = {dim for pair in pairs if pair[0] != pair[1] for dim in pair}
    value = step.lengths.arranged(value, shape, value.scattered - moved)
    if jax.debug_nans.value or jax.debug_infs.value:  # They look at whole buffers.
        value = Padded(step.lengths.fill(value, shape, 0, None), value.scattered)
    value = Padded(buffers.fit(value.buffer, step.room), value.scattered)
    is_cut = any(type(new) is Size and old != new for old, new in pairs)
    return Padded(step.lengths.seal(value, step.shape), value.scattered) if is_cut else value


def _register_mask(step: Step, mask: Padded, count: Size) -> None:
    if count not in step.lengths.masks:
        mask = step.lengths.arranged(mask, step.shapes[1], ())
        is_true = step.lengths.fill(mask, step.shapes[1], False, None)
        step.lengths.masks[count] = buffers.fit(jnp.asarray(is_true), [room(count)])


@rules.add("dy2st_take_selected", ordered=None)
def _take_selected(step: Step, value: Padded, mask: Padded) -> Padded:
    axis, count, shape = step.params["axis"], original(step.params["count"]), step.shapes[0]
    _register_mask(step, mask, count)
    # If another axis has this size already, it has to be scattered too.
    value = step.lengths.arranged(value, shape, value.scattered - {shape[axis]} | {count})
    value = Padded(buffers.fit(value.buffer, step.room), value.scattered | {count})
    return Padded(step.lengths.seal(value, step.shape), value.scattered)


@rules.add("dy2st_put_selected", ordered=None)
def _put_selected(step: Step, items: Padded, mask: Padded) -> Padded:
    axis, shape = step.params["axis"], step.shapes[0]
    _register_mask(step, mask, shape[axis])
    items = step.lengths.arranged(
        items, shape, items.scattered - {step.shape[axis]} | {shape[axis]}
    )
    whole = buffers.fit(step.lengths.fill(items, shape, 0, [axis]), step.room)
    return Padded(whole, items.scattered.intersection(step.shape))


@rules.add("iota", lambda step: [step.shape[step.params["dimension"]]], seals=False)
def _iota(step: Step) -> Any:
    return step.bind(shape=step.room)


@rules.add("empty empty2", no_size, seals=False)
def _empty(step: Step) -> Any:
    return lax.full(step.room, 0, step.equation.outvars[0].aval.dtype)


@rules.add("random_bits random_split")
def _random(step: Step, keys: Array) -> Any:
    """In JAX's default generator, what an item draws depends only on how many come before it."""
    shape = tuple(map(original, step.params["shape"]))
    step.require(str(jax.random.key_impl(keys)) == "threefry2x32")
    if not is_bounded(shape):
        return step.bind(keys)
    step.require(bool(jax.threefry_partitionable.value))
    rooms = step.room[keys.ndim :]
    if not is_bounded(shape[1:]):
        return step.bind(keys, shape=rooms)
    places = buffers.flat_positions(rooms, [*map(step.length, shape)])
    streams = step.bind(keys, shape=(math.prod(rooms),))  # One array, or in newer JAX a list.
    return jax.tree.map(lambda drawn: buffers.take(drawn, keys.ndim, places), streams)
