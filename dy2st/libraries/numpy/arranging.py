"""Functions that only move items: reshaping, joining, splitting, padding.

The common ones have forms of their own. For the rest NumPy is run on the items' positions, and the
result is gathered from where it says.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, DTypeLike

from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Axis, Call, Shape, form, require
from dy2st.libraries.numpy.operands import Array, Operand


@form(np.reshape)
def _reshape(call: Call, a: Array, /, shape: Shape, order: str = "C") -> Array:
    require(order in ("C", "F"))
    has_items = not isinstance(a.size, int) or a.size
    return a.reshape(shape if has_items else np.shape(call.expected), order=order)


@form(np.ndarray.reshape)
def _reshape_method(call: Call, a: Array, /, *shape: Any, order: str = "C") -> Array:
    return _reshape(call, a, shape[0] if len(shape) == 1 else shape, order)


@form(np.ravel, np.ndarray.ravel, np.ndarray.flatten)
def _ravel(call: Call, a: Array, order: str = "C") -> Array:
    return _reshape(call, a, a.size, order)


@form(np.transpose)
def _transpose(call: Call, a: Array, axes: Sequence[int] | None = None) -> Array:
    return jnp.transpose(a, None if axes is None else np.atleast_1d(axes).astype(int).tolist())


@form(np.ndarray.transpose)
def _transpose_method(call: Call, a: Array, /, *axes: Any) -> Array:
    return _transpose(call, a, axes[0] if len(axes) == 1 else axes or None)


@form(np.swapaxes, np.ndarray.swapaxes)
def _swapaxes(call: Call, a: Array, axis1: int, axis2: int) -> Array:
    return jnp.swapaxes(a, axis1, axis2)


@form(np.moveaxis)
def _moveaxis(call: Call, a: Array, source: Shape, destination: Shape) -> Array:
    return jnp.moveaxis(a, source, destination)


@form(np.squeeze, np.ndarray.squeeze)
def _squeeze(call: Call, a: Array, axis: Axis = None) -> Array:
    return jnp.squeeze(a, axis if a.ndim else None)


@form(np.expand_dims)
def _expand_dims(call: Call, a: Array, axis: Shape) -> Array:
    return jnp.expand_dims(a, axis)


@form(np.broadcast_to)
def _broadcast_to(call: Call, array: Array, shape: Shape) -> Array:
    return jnp.broadcast_to(array, shape)


@form(np.flip)
def _flip(call: Call, m: Array, axis: Axis = None) -> Array:
    return jnp.flip(m, axis)


@form(np.diagonal, np.ndarray.diagonal)
def _diagonal(call: Call, a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return a.diagonal(offset, axis1, axis2)


@form(np.roll)
def _roll(call: Call, a: Array, shift: Operand, axis: Axis = None) -> Array:
    if operands.is_constant(shift):
        return jnp.roll(a, shift, axis)
    require(operands.dtype_of(shift).kind in "iu")
    rolled: Array = jnp.roll(a, call.array(shift, np.dtype(np.int64)), axis)
    return rolled


@form(np.repeat, np.ndarray.repeat)
def _repeat(call: Call, a: Array, repeats: ArrayLike, axis: int | None = None) -> Array:
    require(np.asarray(repeats).dtype.kind in "iu")
    return jnp.repeat(a, np.asarray(repeats), axis if a.ndim else None)


@form(np.tile)
def _tile(call: Call, A: Array, reps: Shape) -> Array:
    return jnp.tile(A, np.atleast_1d(reps).tolist())


def _register_plain(name: str) -> None:
    @form(getattr(np, name))
    def _plain(call: Call, a: Array, /) -> Array:
        result: Array = getattr(jnp, name)(a)
        return result


def _register_banded(name: str) -> None:
    @form(getattr(np, name))
    def _banded(call: Call, a: Array, /, k: int = 0) -> Array:
        require(a.ndim > 1 or name == "diag")
        result: Array = getattr(jnp, name)(a, k)
        return result


def _register_stack(name: str) -> None:
    @form(getattr(np, name))
    def _stack_along(call: Call, tup: Operand) -> Array:
        return _joined(call, tup, getattr(jnp, name))


for _name in ("atleast_1d", "atleast_2d", "atleast_3d", "fliplr", "flipud", "matrix_transpose"):
    _register_plain(_name)
for _name in ("diag", "tril", "triu"):
    _register_banded(_name)
for _name in ("vstack", "hstack", "dstack", "column_stack"):
    _register_stack(_name)


def _joined(call: Call, parts: Operand, join: Callable[[list[Array]], Array]) -> Array:
    """`parts` may also be one array, whose rows are then not cut apart."""
    if isinstance(parts, list | tuple):
        return join([operands.cast(call.array(part), call.dtype) for part in parts])
    rows = operands.cast(call.array(parts), call.dtype)
    one, two = (jax.eval_shape(join, [rows[0]] * count).shape for count in (1, 2))
    axis = next((axis for axis, size in enumerate(one) if size != two[axis]), 0)
    pieces = jax.vmap(lambda row: join([row]), out_axes=axis)(rows)
    return lax.collapse(pieces, axis, axis + 2)


@form(np.concatenate)
def _concatenate(
    call: Call, arrays: Operand, /, axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Array:
    if axis is None and isinstance(arrays, list | tuple):
        require(not any(map(operands.is_weak, arrays)))
    return _joined(call, arrays, lambda parts: jnp.concatenate(parts, axis))


@form(np.stack)
def _stack(call: Call, arrays: Operand, axis: int = 0, *, dtype: DTypeLike | None = None) -> Array:
    return _joined(call, arrays, lambda parts: jnp.stack(parts, axis))


@form(type(np.r_).__getitem__)
def _joined_by_subscript(call: Call, joiner: object, key: Operand, /) -> Array:
    parts = key if isinstance(key, tuple) else (key,)
    require(not any(isinstance(part, slice | str) for part in parts))
    arrays = [call.array(part, call.dtype) for part in parts]
    if joiner is np.r_:
        return jnp.concatenate(list(map(jnp.atleast_1d, arrays)))
    return jnp.concatenate([a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays], -1)


@form(np.append)
def _append(call: Call, arr: Array, values: Array, axis: int | None = None) -> Array:
    return jnp.concatenate([operands.cast(part, call.dtype) for part in (arr, values)], axis)


@form(np.block)
def _block(call: Call, arrays: Operand) -> Array:
    def convert(part: Operand) -> Any:
        if isinstance(part, list):
            return [convert(item) for item in part]
        return operands.cast(call.array(part), call.dtype)

    return jnp.block(convert(arrays))


@form(np.split, np.array_split)
def _split(call: Call, ary: Array, indices_or_sections: Shape, axis: int = 0) -> list[Array]:
    if np.ndim(indices_or_sections) == 0:
        return jnp.array_split(ary, indices_or_sections, axis)
    edges = [0, *np.asarray(indices_or_sections).tolist(), None]
    before = (slice(None),) * (axis % ary.ndim)
    return [ary[(*before, slice(*pair))] for pair in zip(edges, edges[1:], strict=False)]


@form(getattr(np, "unstack", "numpy.unstack"))  # It is new in NumPy 2.1.
def _unstack(call: Call, x: Array, /, *, axis: int = 0) -> Sequence[Array]:
    return jnp.unstack(x, axis=axis)


@form(np.pad)
def _pad(
    call: Call,
    array: Array,
    pad_width: ArrayLike,
    mode: str = "constant",
    *,
    constant_values: Operand = 0,
) -> Array:
    require(array.ndim and not isinstance(pad_width, dict))
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if mode != "constant":
        require(mode in ("edge", "reflect", "symmetric", "wrap"))
        for axis, width in enumerate(widths):
            require(isinstance(size := array.shape[axis], int) and size)
            array = jnp.take(array, np.pad(np.arange(size), width, mode), axis)  # type: ignore[call-overload]
        return array
    fill = call.array(constant_values)
    require(fill.ndim == 0)
    # It is stored as a NumPy scalar would be.
    fill = call.item(operands.Traced(fill, fill.dtype.type()), array.dtype)
    return lax.pad(array, fill, [(before, after, 0) for before, after in widths])


@form(np.meshgrid)
def _meshgrid(call: Call, *xi: Array, indexing: str = "xy") -> Sequence[Array]:
    return jnp.meshgrid(*(x.ravel() for x in xi), indexing=indexing)


def gathered(function: Callable[..., Any], array: Array, *args: Any, **kwargs: Any) -> Any:
    """`function(array, ...)`, for one that only moves items or fills in zeros."""
    require(all(isinstance(size, int) for size in array.shape))
    places = function(np.arange(1, array.size + 1).reshape(array.shape), *args, **kwargs)
    items = jnp.concatenate([jnp.zeros(1, array.dtype), array.ravel()])
    return jax.tree.map(lambda part: items[np.asarray(part)], places)


def _register_mover(function: Callable[..., Any]) -> None:
    @form(function)
    def _mover(call: Call, a: Array, /, *args: Any, **kwargs: Any) -> Any:
        return gathered(function, a, *args, **kwargs)


for _function in (
    *(np.rot90, np.delete, np.resize, np.rollaxis, np.diagflat, np.hsplit, np.vsplit, np.dsplit),
    *(sliding_window_view, np.fft.fftshift, np.fft.ifftshift),
):
    _register_mover(_function)


@form(np.ndarray.view)
def _view(call: Call, a: Array, /, dtype: DTypeLike | None = None) -> Array:
    require(type(call.expected) is np.ndarray and call.expected.dtype.isnative)
    # XLA has no booleans but 0 and 1, and JAX makes complex numbers by arithmetic.
    require(call.dtype.kind not in "bc" or a.dtype == call.dtype)
    return a.view(call.dtype)
