"""Computing with the stack of a list whose length depends on an array. All else is refused.

The work is done on the whole buffer. Its padding reaches neither a result nor a gradient.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.arrays import cast
from dy2st.runtime.foreign import library
from dy2st.runtime.objects.direct import Direct
from dy2st.staging.array_types import type_of
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.bounded_arrays import BoundedArray
from dy2st.values.operations import DECLINED, OPERATORS, UNARY_OPERATORS, Rank, not_in_place
from dy2st.values.scalars import as_count, as_index, is_python_number

_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "any", "all", "max", "min", "argmax", "argmin")
_NEED_AN_ITEM = ("max", "min", "argmax", "argmin")
_ELEMENTWISE = [
    *(getattr(jnp, name) for name in "abs square sqrt exp log log1p sin cos tanh sign".split()),
    *(jnp.isnan, jnp.isfinite, jnp.maximum, jnp.minimum, jax.nn.relu, jax.nn.sigmoid),
]


def _usable(cut: BoundedArray) -> BoundedArray:
    """Not if having no items would give it another rank or dtype, as in `jnp.array([])`."""
    return cut if cut.empty is None and cut.numpy is None else cut.concrete()


def _is_item(cut: BoundedArray) -> Any:
    return lax.broadcasted_iota(np.int32, cut.buffer.shape, cut.axis) < cut.length


def _select(mask: Any, array: Any, other: Any) -> Any:
    return cast(jnp.where(mask, array, other), array.dtype, array.weak_type)


def shape(trace: Trace, cut: BoundedArray) -> tuple[Any, ...]:
    sizes = list(_usable(cut).buffer.shape)
    sizes[cut.axis] = as_count(cut.length)
    return tuple(sizes)


@operations.get_attribute.rule(BoundedArray, Rank.BOUNDED)
def _get_attribute(trace: Trace, cut: BoundedArray, name: str) -> Any:
    buffer = _usable(cut).buffer
    if name == "shape":
        return shape(trace, cut)
    if name in ("dtype", "ndim"):
        return getattr(buffer, name)
    if name == "T":
        return BoundedArray(buffer.T, cut.length, buffer.ndim - 1 - cut.axis, None)
    if name == "astype":
        return Direct(_as_type, trace, cut)
    return functools.partial(getattr(jnp, name), cut) if name in _REDUCTIONS else cut.concrete()


def _as_type(trace: Trace, cut: BoundedArray, dtype: Any) -> BoundedArray:
    return BoundedArray(
        operations.call(jnp.astype, (cut.buffer, dtype), {}), cut.length, cut.axis, None
    )


@operations.length.rule(BoundedArray, Rank.BOUNDED)
def _length(trace: Trace, cut: BoundedArray) -> Any:
    return shape(trace, cut)[0]


@operations.get_item.rule(BoundedArray, Rank.BOUNDED)
def _get_item(trace: Trace, cut: BoundedArray, index: Any) -> Any:
    """As in JAX, an index out of range is clamped."""
    kind = type_of(index)
    if _usable(cut).axis or kind is None or kind.shape or kind.dtype.kind != "i":
        cut.concrete()
    raise_if(trace, cut.length == 0, lambda: cut.buffer[:0][0])
    position = as_index(index)
    position = jnp.clip(jnp.where(position < 0, position + cut.length, position), 0, cut.length - 1)
    return library.call_library(trace, operator.getitem, (cut.buffer, position), {})


@operations.binary.rule(BoundedArray, Rank.BOUNDED)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    symbol = not_in_place(symbol)
    return DECLINED if symbol == "@" else elementwise(trace, OPERATORS[symbol], [left, right])


@operations.unary.rule(BoundedArray, Rank.BOUNDED)
def _unary(trace: Trace, symbol: str, cut: BoundedArray) -> BoundedArray:
    return elementwise(trace, UNARY_OPERATORS[symbol], [cut])


@operations.call_with.rule(BoundedArray, Rank.BOUNDED)
def _call(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A library function with a `BoundedArray` among its arguments."""
    for name in _REDUCTIONS:
        fits = len(args) <= 2 and type(args[0]) is BoundedArray and set(kwargs) <= {"axis"}
        if function is getattr(jnp, name) and fits and not (args[1:] and kwargs):
            return _reduce(trace, name, *args, **kwargs)
    if any(function is known for known in _ELEMENTWISE) and not kwargs:
        return elementwise(trace, function, args)
    return DECLINED


def elementwise(
    trace: Trace, function: Callable[..., Any], operands: Sequence[Any]
) -> BoundedArray:
    cut = _usable(next(operand for operand in operands if type(operand) is BoundedArray))
    from_end, given = cut.axis - cut.buffer.ndim, []
    for operand in operands:
        if type(operand) is BoundedArray:
            is_aligned = operand.axis - _usable(operand).buffer.ndim == from_end
            operand = operand.buffer if is_aligned and operand.length is cut.length else None
        elif isinstance(operand, jax.Array) and operand.shape[from_end:][:1] != (1,):
            operand = operand if operand.ndim < -from_end else None
        if not (isinstance(operand, jax.Array) or is_python_number(operand)):
            cut.concrete()
        if isinstance(operand, jax.Array) and jnp.issubdtype(operand.dtype, jnp.inexact):
            mask = (jnp.arange(cut.buffer.shape[cut.axis]) < cut.length).reshape(
                -1, *[1] * (-from_end - 1)
            )
            operand = _select(mask, operand, lax.stop_gradient(operand))
        given.append(operand)
    try:
        result = library.call_library(trace, function, tuple(given), {})
    except (TypeError, ValueError):  # Its text would show the buffer's shape.
        return cut.concrete()  # type: ignore[no-any-return]
    return BoundedArray(result, cut.length, result.ndim + from_end, None)


def _reduce(trace: Trace, name: str, cut: BoundedArray, axis: Any = None) -> Any:
    function, buffer = getattr(jnp, name), _usable(cut).buffer
    if axis is not None and not (type(axis) is int and -buffer.ndim <= axis < buffer.ndim):
        cut.concrete()
    axis, mask = None if axis is None else axis % buffer.ndim, _is_item(cut)
    if axis not in (None, cut.axis):
        result = operations.call(function, (_select(mask, buffer, 0), axis), {})
        return BoundedArray(result, cut.length, cut.axis - (axis < cut.axis), None)
    if name not in _NEED_AN_ITEM:
        result = operations.call(function, (_select(mask, buffer, 0), axis), {"where": mask})
        kind = jax.eval_shape(functools.partial(function, axis=axis), buffer)
        return cast(result, kind.dtype, kind.weak_type)
    if (name.startswith("arg") and axis is None and cut.axis) or buffer.dtype.kind in "cb":
        cut.concrete()
    nothing = lax.slice_in_dim(buffer, 0, 0, axis=cut.axis)
    raise_if(trace, cut.length == 0, lambda: function(nothing, axis))
    least, most = -np.inf, np.inf
    if jnp.issubdtype(buffer.dtype, jnp.integer):
        least, most = jnp.iinfo(buffer.dtype).min, jnp.iinfo(buffer.dtype).max
    loser = np.asarray(least if name.endswith("max") else most, buffer.dtype)
    return operations.call(function, (_select(mask, buffer, loser), axis), {})
