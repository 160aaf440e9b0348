"""Sums, extremes and their running forms, with NumPy's accumulators."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from dy2st.libraries.numpy import operands, ties
from dy2st.libraries.numpy.forms import Axis, Call, for_arithmetic, form, require, require_kinds
from dy2st.libraries.numpy.kernels import KERNELS
from dy2st.libraries.numpy.operands import Array, Operand


def from_zero(a: Array, axis: Axis, **options: Any) -> Array:
    """NumPy's sum starts at +0. XLA's leaves a lone term as it is, though that be -0."""
    total = jnp.sum(a, axis, **options)
    is_lone = all(type(n) is int for n in a.shape) and a.size == total.size
    return total + 0.0 if is_lone and a.dtype.kind == "f" else total


_REDUCERS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: from_zero,
    np.multiply: jnp.prod,
    np.maximum: jnp.max,
    np.minimum: jnp.min,
    np.logical_and: jnp.all,
    np.logical_or: jnp.any,
}
_RUNNING: dict[np.ufunc, Callable[..., Array]] = {
    np.add: lax.cumsum,
    np.multiply: lax.cumprod,
    np.maximum: lax.cummax,
}


def _reduce(
    call: Call,
    ufunc: np.ufunc,
    a: Array,
    axis: Axis,
    keepdims: bool = False,
    initial: Operand = None,
    where: Array | None = None,
) -> Array:
    a = operands.cast(a, call.dtype)
    if ufunc in ties.EXTREMES and where is None:
        if (best := ties.short_extreme(ufunc, a, axis, keepdims)) is not None:
            if initial is None:
                return best
            return ties.extreme(ufunc, a.dtype, call.item(initial, a.dtype), best)
    a = for_arithmetic(a)
    require_kinds(KERNELS[ufunc].kinds, a)
    axis = axis if a.ndim else None
    if initial is None:
        return _REDUCERS[ufunc](a, axis, keepdims=keepdims, where=where)
    start = for_arithmetic(call.item(initial, call.dtype))
    if ufunc.identity is None:
        return _REDUCERS[ufunc](a, axis, keepdims=keepdims, where=where, initial=start)
    total = _REDUCERS[ufunc](a, axis, keepdims=keepdims, where=where)
    result: Array = KERNELS[ufunc].compute(start, total)
    return result


def _register_total(ufunc: np.ufunc, functions: tuple[Any, ...], skipping_nan: Any) -> None:
    @form(*functions)
    def _total(
        call: Call,
        a: Array,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        initial: Operand = None,
        where: Array | None = None,
    ) -> Array:
        return _reduce(call, ufunc, a, axis, keepdims, initial, where)

    @form(skipping_nan)
    def _nan_total(call: Call, a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
        return _reduce(
            call, ufunc, jnp.where(a != a, a.dtype.type(ufunc.identity), a), axis, keepdims
        )


def _register_extreme(ufunc: np.ufunc, functions: tuple[Any, ...], skipping_nan: Any) -> None:
    @form(*functions)
    def _extreme(
        call: Call,
        a: Array,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        initial: Operand = None,
        where: Array | None = None,
    ) -> Array:
        return _reduce(call, ufunc, a, axis, keepdims, initial, where)

    @form(skipping_nan)
    def _nan_extreme(call: Call, a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
        require_kinds("biuf", a)
        skipping, reducer = (np.fmax, jnp.nanmax) if ufunc is np.maximum else (np.fmin, jnp.nanmin)
        if (best := ties.short_extreme(skipping, a, axis, keepdims)) is not None:
            return best
        return reducer(a, axis if a.ndim else None, keepdims=keepdims)


def _register_test(ufunc: np.ufunc, *functions: Any) -> None:
    @form(*functions)
    def _test(
        call: Call,
        a: Array,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        where: Array | None = None,
    ) -> Array:
        return _reduce(call, ufunc, a, axis, keepdims, None, where)


def _register_position(find: Callable[..., Array], *functions: Any) -> None:
    @form(*functions)
    def _position(
        call: Call, a: Array, axis: int | None = None, *, keepdims: bool = False
    ) -> Array:
        require_kinds("biuf", a)
        return find(a, axis if a.ndim else None, keepdims=keepdims)


def _register_running(ufunc: np.ufunc, *functions: Any) -> None:
    @form(*functions)
    def _running(
        call: Call, a: Array, axis: int | None = None, dtype: DTypeLike | None = None
    ) -> Array:
        return _accumulate(call, ufunc, a if axis is not None and a.ndim else a.ravel(), axis or 0)


_register_total(np.add, (np.sum, np.ndarray.sum), np.nansum)
_register_total(np.multiply, (np.prod, np.ndarray.prod), np.nanprod)
_register_extreme(np.maximum, (np.max, np.amax, np.ndarray.max), np.nanmax)
_register_extreme(np.minimum, (np.min, np.amin, np.ndarray.min), np.nanmin)
_register_test(np.logical_and, np.all, np.ndarray.all)
_register_test(np.logical_or, np.any, np.ndarray.any)
_register_position(jnp.argmax, np.argmax, np.ndarray.argmax)
_register_position(jnp.argmin, np.argmin, np.ndarray.argmin)
_register_running(np.add, np.cumsum, np.ndarray.cumsum)
_register_running(np.multiply, np.cumprod, np.ndarray.cumprod)


@form(np.ufunc.reduce)
def _ufunc_reduce(
    call: Call,
    ufunc: np.ufunc,
    array: Array,
    /,
    axis: Axis = 0,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
) -> Array:
    require(ufunc in _REDUCERS)
    return _reduce(call, ufunc, array, axis, keepdims)


@form(np.ufunc.accumulate)
def _accumulate(call: Call, ufunc: np.ufunc, array: Array, /, axis: int = 0) -> Array:
    require(ufunc in _REDUCERS)
    array, axis = operands.cast(array, call.dtype), axis % array.ndim
    require_kinds(KERNELS[ufunc].kinds, array)
    combine, length = KERNELS[ufunc].compute, array.shape[axis]
    if ufunc in ties.EXTREMES:
        combine = functools.partial(ties.extreme, ufunc, array.dtype)
    if operands.kind_of(array.dtype) in "fc" and (not isinstance(length, int) or length > 1):
        # In another order a sum of weights could fall, a product overflow, or another zero win.
        return _from_the_left(combine, array, axis)
    if array.dtype == bool:
        is_any = ufunc in (np.add, np.maximum, np.logical_or)
        return (lax.cummax if is_any else lax.cummin)(array.astype(np.int8), axis) != 0
    return _RUNNING.get(ufunc, lax.cummin)(array, axis)


def _from_the_left(combine: Callable[[Array, Array], Array], array: Array, axis: int) -> Array:
    rows = jnp.moveaxis(array, axis, 0)

    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        total = jnp.where(state[0], row, combine(state[1], row))
        return (jnp.array(False), total), total

    _, totals = lax.scan(step, (jnp.array(True), jnp.zeros_like(rows, shape=rows.shape[1:])), rows)
    return jnp.moveaxis(totals, 0, axis)


@form(np.count_nonzero)
def _count_nonzero(call: Call, a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return jnp.sum(a != 0, axis if a.ndim else None, keepdims=keepdims)


@form(np.ptp)
def _ptp(call: Call, a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    high, low = (_reduce(call, end, a, axis, keepdims) for end in (np.maximum, np.minimum))
    return high - low


@form(np.trace, np.ndarray.trace)
def _trace(call: Call, a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return _reduce(call, np.add, jnp.diagonal(a, offset, axis1, axis2), -1)
