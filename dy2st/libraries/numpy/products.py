"""Matrix products and their relatives, at full precision on any device."""

import functools
from collections.abc import Callable
from operator import imatmul, matmul
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Call, for_arithmetic, form, require
from dy2st.libraries.numpy.operands import Array, Operand

_FULL = lax.Precision.HIGHEST


def _factors(call: Call, *arrays: Array) -> list[Array]:
    """In the result's dtype. Booleans are counted, and the count is cast back."""
    factors = [for_arithmetic(operands.cast(array, call.dtype)) for array in arrays]
    return [factor.astype(np.int32) if call.dtype == bool else factor for factor in factors]


def _register(product: Callable[..., Array], *functions: Any) -> None:
    @form(*functions)
    def _product(call: Call, a: Array, b: Array, /) -> Array:
        return product(*_factors(call, a, b))


_register(functools.partial(jnp.matmul, precision=_FULL), np.matmul, matmul, np.linalg.matmul)
_register(functools.partial(jnp.dot, precision=_FULL), np.dot, np.ndarray.dot)
_register(functools.partial(jnp.vdot, precision=_FULL), np.vdot)
_register(functools.partial(jnp.inner, precision=_FULL), np.inner)
_register(functools.partial(jnp.vecdot, precision=_FULL), np.vecdot)
_register(jnp.outer, np.outer, np.linalg.outer)
_register(jnp.kron, np.kron)


@form(imatmul, writes=True)
def _multiply_in_place(call: Call, a: Operand, b: Array, /) -> Array:
    left = call.array(a)
    require(left.dtype == b.dtype)
    product = jnp.matmul(*_factors(call, left, b), precision=_FULL)
    call.writes.append((a, operands.cast(product, call.dtype)))
    return call.writes[-1][1]


@form(np.cross)
def _cross(call: Call, a: Array, b: Array) -> Array:
    require(a.shape[-1] == b.shape[-1] == 3 and call.dtype != np.float16)
    a, b = _factors(call, a, b)
    return jnp.cross(a, b)


@form(np.tensordot)
def _tensordot(call: Call, a: Array, b: Array, axes: Any = 2) -> Array:
    a, b = _factors(call, a, b)
    return jnp.tensordot(a, b, axes, precision=_FULL)


@form(np.einsum)
def _einsum(call: Call, subscripts: str, /, *arrays: Array, optimize: Any = False) -> Array:
    require(isinstance(subscripts, str))
    return jnp.einsum(subscripts, *_factors(call, *arrays), precision=_FULL)


@form(np.linalg.multi_dot)
def _multi_dot(call: Call, arrays: list[Array]) -> Array:
    require(all(array.dtype == call.dtype and array.ndim for array in arrays))
    return jnp.linalg.multi_dot(_factors(call, *arrays), precision=_FULL)


@form(np.convolve)
def _convolve(call: Call, a: Array, v: Array, mode: str = "full") -> Array:
    a, v = _factors(call, jnp.atleast_1d(a), jnp.atleast_1d(v))
    a, v = (a, v) if len(a) >= len(v) else (v, a)
    return _sliding_products(a, v[::-1], mode)


@form(np.correlate)
def _correlate(call: Call, a: Array, v: Array, mode: str = "valid") -> Array:
    a, v = _factors(call, a, v)
    if len(a) >= len(v):
        return _sliding_products(a, v.conj(), mode)
    return _sliding_products(v.conj(), a, mode)[::-1]


def _sliding_products(long: Array, short: Array, mode: str) -> Array:
    """Padding with zeros would turn an infinite weight into NaN, so the edges are left out."""
    require(mode in ("full", "same", "valid"))
    width = len(short)
    before = {"full": width - 1, "same": width // 2, "valid": 0}[mode]
    count = len(long) + {"full": width - 1, "same": 0, "valid": 1 - width}[mode]
    padded, places = jnp.pad(long, (before, width)), jnp.arange(count) - before

    def add_tap(tap: Array, total: Array) -> Array:
        products = lax.dynamic_slice_in_dim(padded, tap, count) * short[tap]
        return total + jnp.where((places + tap >= 0) & (places + tap < len(long)), products, 0)

    result: Array = lax.fori_loop(0, width, add_tap, jnp.zeros(count, long.dtype))
    return result
