"""The operations that make arrays with a `Size` in their shape, and turn them back into buffers.

None of them can be run or compiled: the padding pass replaces them all.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from dy2st.ir.sizes.size import Dim, Shape, Size, is_bounded, original, room_for, size_value_p

COMPARES_FORMS = True  # See `Size`.
LENGTH = np.dtype(np.int32)

define_p = Primitive("dy2st_define_size")
resize_p = Primitive("dy2st_resize")
take_selected_p = Primitive("dy2st_take_selected")
put_selected_p = Primitive("dy2st_put_selected")


def define(size: Dim, value: Array) -> Dim:
    """Say what a size from `new_size` is at run time. It holds for the rest of the graph."""
    if type(size) is Size:
        [unknown] = size.polynomial.unknowns
        define_p.bind(lax.convert_element_type(value, LENGTH), unknown=unknown)
    return size


def length(size: Dim) -> Array:
    """The size as a 32-bit array."""
    value = size_value_p.bind(size=size, dtype=LENGTH) if type(size) is Size else size
    return jnp.asarray(value).astype(LENGTH)


def resize(array: Array, shape: Sequence[Dim]) -> Array:
    """The array under another shape of the same rank. Items that it did not have are arbitrary."""
    if tuple(shape) == array.shape:
        return array
    if not is_bounded([*shape, *array.shape]):  # A size may turn out the same on all trips.
        widths = [(0, new - old, 0) for new, old in zip(shape, array.shape, strict=True)]
        return lax.pad(array, jnp.zeros((), array.dtype), widths)
    resized: Array = resize_p.bind(array, shape=tuple(shape))
    return resized


def buffer_of(array: Array) -> Array:
    """An array of fixed shape that starts with the items of a bounded one."""
    return resize(array, room_for(array.shape))


def take_selected(array: Array, mask: Array, count: Dim, axis: int = 0) -> Array:
    """`array[mask]` along an axis. `count` is the number of true items."""
    if type(count) is not Size:
        return lax.slice_in_dim(array, 0, 0, axis=axis)
    taken: Array = take_selected_p.bind(array, mask, count=count, axis=axis)
    return taken


def put_selected(items: Array, mask: Array, axis: int = 0) -> Array:
    """The reverse of `take_selected`, with zeros where the mask is false."""
    if not is_bounded([items.shape[axis]]):
        return items
    spread: Array = put_selected_p.bind(items, mask, axis=axis)
    return spread


def _with_size(array: Any, axis: int, size: Dim) -> Any:
    return array.update(shape=(*array.shape[:axis], size, *array.shape[axis + 1 :]))


def _transpose_resize(cotangent: Any, array: Any, *, shape: Shape) -> list[Any]:
    result = resize(ad.instantiate_zeros(cotangent), array.aval.shape)
    for axis, (kept, had) in enumerate(zip(shape, result.shape, strict=True)):
        if original(kept) != original(had):
            is_kept = lax.broadcasted_iota(LENGTH, result.shape, axis) < length(kept)
            result = lax.select(is_kept, result, ad.zeros_like_aval(jax.typeof(result)))
    return [result]


def _batch_resize(arrays: Sequence[Any], axes: Sequence[int], *, shape: Shape) -> tuple[Any, int]:
    [array], [axis] = arrays, axes
    return resize(array, (*shape[:axis], array.shape[axis], *shape[axis:])), axis


def _linear_in_first(primitive: Primitive, transpose: Any) -> None:
    def batch(operands: Sequence[Any], axes: Sequence[Any], *, axis: int, **params: Any) -> Any:
        if axes[1] is not None:
            raise jax.errors.NonConcreteBooleanIndexError(jax.typeof(operands[1]))
        rows = jnp.moveaxis(operands[0], axes[0], 0)
        return primitive.bind(rows, operands[1], axis=axis + 1, **params), 0

    ad.defjvp(primitive, lambda tangent, _, mask, **p: primitive.bind(tangent, mask, **p), None)
    ad.primitive_transposes[primitive] = lambda cotangent, array, mask, axis, **_: [
        transpose(ad.instantiate_zeros(cotangent), mask, array.aval.shape[axis], axis),
        None,
    ]
    batching.primitive_batchers[primitive] = batch


def _define_for_each_row(values: Sequence[Any], axes: Sequence[Any], **_: Any) -> Any:
    raise jax.errors.TracerIntegerConversionError(values[0])


define_p.multiple_results = True
define_p.def_abstract_eval(lambda value, *, unknown: [])
batching.primitive_batchers[define_p] = _define_for_each_row

resize_p.def_abstract_eval(lambda array, *, shape: array.update(shape=shape))
ad.deflinear2(resize_p, _transpose_resize)
batching.primitive_batchers[resize_p] = _batch_resize

take_selected_p.def_abstract_eval(lambda array, _, *, count, axis: _with_size(array, axis, count))
put_selected_p.def_abstract_eval(lambda items, mask, *, axis: _with_size(items, axis, *mask.shape))
_linear_in_first(take_selected_p, lambda ct, mask, _, axis: put_selected(ct, mask, axis))
_linear_in_first(put_selected_p, take_selected)
