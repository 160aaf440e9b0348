"""Functions that work item by item without being ufuncs: casts, `where`, `clip`, `round`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from dy2st.libraries.numpy import kernels, operands, ties
from dy2st.libraries.numpy.forms import (
    Call,
    Shape,
    error_text,
    form,
    in_common,
    require,
    require_kinds,
)
from dy2st.libraries.numpy.operands import Array, Operand
from dy2st.libraries.numpy.ufuncs import apply

SCALAR_TYPES = frozenset(t for t in np.sctypeDict.values() if operands.is_stageable(np.dtype(t)))


@form(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
def _array(
    call: Call,
    object: Operand,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = None,
    order: str | None = None,
    ndmin: int = 0,
) -> Array:
    array = call.array(object, call.dtype)
    return array.reshape((1,) * (np.ndim(call.expected) - array.ndim) + array.shape)


@form(*SCALAR_TYPES, jnp.bfloat16.dtype.type)
def _scalar(call: Call, value: Operand, /) -> Array:
    return call.array(value, call.dtype)


@form(np.astype, np.ndarray.astype)
def _astype(call: Call, x: Array, /, dtype: DTypeLike, *, copy: bool = True) -> Array:
    return operands.cast(x, call.dtype)


@form(np.copy, np.ndarray.copy)
def _copy(call: Call, a: Array, order: str = "K", subok: bool = False) -> Array:
    return a


@form(np.full)
def _full(call: Call, shape: Shape, fill_value: Operand, dtype: DTypeLike | None = None) -> Array:
    is_checked = type(operands.example_of(fill_value)) is int
    fill = call.array(fill_value, call.dtype if is_checked else None)
    return jnp.broadcast_to(operands.cast(fill, call.dtype), shape)


@form(np.full_like)
def _full_like(call: Call, a: Array, fill_value: Operand, dtype: DTypeLike | None = None) -> Array:
    return _full(call, a.shape, fill_value)


@form(np.zeros_like, np.empty_like)
def _zeros_like(call: Call, a: Array, dtype: DTypeLike | None = None) -> Array:
    return jnp.zeros(a.shape, call.dtype)


@form(np.ones_like)
def _ones_like(call: Call, a: Array, dtype: DTypeLike | None = None) -> Array:
    return jnp.ones(a.shape, call.dtype)


def _choice(call: Call, value: Operand) -> Array:
    """Before NumPy 2.5, `where` wraps a Python integer that is out of range."""
    is_checked = bool(error_text(lambda: np.where(True, np.int8(0), 300)))
    return operands.cast(call.array(value, call.dtype if is_checked else None), call.dtype)


@form(np.where)
def _where(call: Call, condition: Array, x: Operand, y: Operand, /) -> Array:
    choices = [_choice(call, value) for value in (x, y)]
    return jnp.where(operands.cast(condition, np.dtype(bool)), choices[0], choices[1])


@form(np.clip)
def _clip(call: Call, a: Array, a_min: Operand, a_max: Operand) -> Array:
    return _clip_method(call, a, a_min, a_max)


@form(np.ndarray.clip)
def _clip_method(call: Call, a: Array, /, min: Operand = None, max: Operand = None) -> Array:
    require_kinds("biuf", a)
    result = operands.cast(a, call.dtype)
    for bound, other, ufunc in ((min, max, np.maximum), (max, min, np.minimum)):
        if bound is None:
            continue
        if a.dtype.kind in "iu" and type(operands.example_of(bound)) is int:
            bound = _reachable(bound, np.iinfo(a.dtype), ufunc is np.maximum)
        limit = call.array(bound, call.dtype)
        require_kinds("biuf", limit)
        if ties.may_tie(call.dtype, bound):
            like = None if other is None else functools.partial(_clip_one_side, ufunc, other)
            result = ties.extreme(ufunc, call.dtype, result, limit, like)
        else:
            result = kernels.KERNELS[ufunc].compute(result, limit)
    return result


def _clip_one_side(ufunc: np.ufunc, other: Operand, a: Any, bound: Any) -> Any:
    """`np.clip` of zeros, with the `other` bound out of their way."""
    far = np.ones(np.shape(operands.example_of(other)), a.dtype)
    return np.clip(a, bound, far) if ufunc is np.maximum else np.clip(a, -far, bound)


def _reachable(bound: Operand, limits: np.iinfo[Any], is_lower: bool) -> Operand:
    """A Python integer beyond the dtype's range, on its own side, is no bound at all."""
    if type(bound) is int:
        return max(bound, limits.min) if is_lower else min(bound, limits.max)
    data = bound.data.astype(np.int64)
    edge = limits.min if is_lower else min(limits.max, 2**63 - 1)
    return operands.Traced(jnp.maximum(data, edge) if is_lower else jnp.minimum(data, edge), 0)


@form(np.round, np.around, np.ndarray.round)
def _round(call: Call, a: Array, decimals: int = 0) -> Array:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    require_kinds("iuf", a)
    require(abs(decimals) < 23)
    a = a.astype(np.float64) if a.dtype.kind in "iu" else a
    up, down = (np.multiply, np.divide) if decimals >= 0 else (np.divide, np.multiply)
    scale = 10.0 ** abs(decimals)
    result: Array = apply(call, down, jnp.rint(apply(call, up, a, scale)), scale)
    return result if decimals else jnp.rint(a)


@form(np.real)
def _real(call: Call, val: Array) -> Array:
    return val.real


@form(np.imag)
def _imag(call: Call, val: Array) -> Array:
    return val.imag


@form(np.ndarray.conj, np.ndarray.conjugate)
def _conjugate(call: Call, a: Array, /) -> Array:
    return a.conj()


@form(np.angle)
def _angle(call: Call, z: Array, deg: bool = False) -> Array:
    parts = (z.imag, z.real) if z.dtype.kind == "c" else (0, z)
    radians: Array = apply(call, np.arctan2, *parts)
    return radians * (180 / np.pi) if deg else radians


@form(np.sinc)
def _sinc(call: Call, x: Array) -> Array:
    require_kinds("f", x)
    y = jnp.where(x == 0, jnp.finfo(x.dtype).eps, np.pi * x)
    return kernels.divide(jnp.sin(y), y)


@form(np.nan_to_num, writes=True)
def _nan_to_num(
    call: Call,
    x: Operand,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Array:
    array = call.array(x)
    require_kinds("biuf", array)
    require(np.ndim(nan) == np.ndim(posinf or 0) == np.ndim(neginf or 0) == 0)
    if array.dtype.kind in "biu":
        return array
    limits = jnp.finfo(array.dtype)
    fills = [
        nan,
        limits.max if posinf is None else posinf,
        limits.min if neginf is None else neginf,
    ]
    tests = [jnp.isnan(array), array == np.inf, array == -np.inf]
    result = jnp.select(tests, [call.array(fill, array.dtype) for fill in fills], array)
    if not copy and isinstance(operands.example_of(x), np.ndarray):
        call.writes.append((x, result))
    return result


@form(np.isclose)
def _isclose(
    call: Call,
    a: Operand,
    b: Operand,
    rtol: Operand = 1e-5,
    atol: Operand = 1e-8,
    equal_nan: bool = False,
) -> Array:
    do = functools.partial(apply, call)
    is_number = operands.is_weak(b)
    y = call.array(b, np.result_type(operands.dtype_of(b), 1.0))
    if is_number:  # It stays weak.
        b = operands.Traced(y, operands.example_of(b) * 1.0)
    share = do(np.multiply, rtol, size := do(np.absolute, y))
    # The select keeps the product and the sum from being rounded as one, which would decide ties.
    room = do(np.add, atol, jnp.where(share == 0, (size * 0).astype(share.dtype), share))
    if is_number and operands.is_weak(atol) and operands.is_weak(rtol):
        room = operands.Traced(room, 1.0)
    b = b if is_number else y
    is_near = do(np.less_equal, do(np.absolute, do(np.subtract, a, b)), room) & jnp.isfinite(y)
    result: Array = is_near | do(np.equal, a, b)
    return result | (do(np.isnan, a) & jnp.isnan(y)) if equal_nan else result


@form(np.allclose)
def _allclose(
    call: Call,
    a: Operand,
    b: Operand,
    rtol: Operand = 1e-5,
    atol: Operand = 1e-8,
    equal_nan: bool = False,
) -> Array:
    return _isclose(call, a, b, rtol, atol, equal_nan).all()


@form(np.array_equal)
def _array_equal(call: Call, a1: Array, a2: Array, equal_nan: bool = False) -> Array:
    require(all(isinstance(size, int) for size in a1.shape + a2.shape))
    if a1.shape != a2.shape:
        return jnp.asarray(False)
    same: Array = apply(call, np.equal, a1, a2)
    return (same | (jnp.isnan(a1) & jnp.isnan(a2)) if equal_nan else same).all()


@form(np.select)
def _select(call: Call, condlist: list[Array], choicelist: Operand, default: Operand = 0) -> Array:
    require(isinstance(choicelist, list | tuple))
    *choices, result = (operands.cast(call.array(v), call.dtype) for v in (*choicelist, default))
    for condition, choice in reversed([*zip(condlist, choices, strict=True)]):
        result = jnp.where(condition, choice, result)
    return result


@form(np.polyval)
def _polyval(call: Call, p: Array, x: Array) -> Array:
    require(p.ndim == 1 and p.shape[0] <= 64)
    y = jnp.zeros_like(x)
    for coefficient in p:
        y = apply(call, np.add, apply(call, np.multiply, y, x), coefficient)
    return y


@form(np.isin)
def _isin(call: Call, element: Array, test_elements: Array, *, invert: bool = False) -> Array:
    require(element.size * test_elements.size < 2**22 or element.ndim == 0)
    require(np.result_type(element.dtype, test_elements.dtype).kind != "f" or _is_float(element))
    x, y = in_common(call, *(operands.Traced(a, a.dtype.type()) for a in (element, test_elements)))
    return (x[..., None] == y.ravel()).any(-1) != invert


def _is_float(array: Array) -> bool:
    return operands.kind_of(array.dtype) == "f"
