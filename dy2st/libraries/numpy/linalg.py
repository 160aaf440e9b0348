"""Linear algebra whose answer is unique. Where LAPACK chooses signs or an order, NumPy is called.

Like NumPy, these compute in double precision whatever they are given.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.linalg import LinAlgError

from dy2st.libraries.numpy.forms import Axis, Call, form, require, require_kinds
from dy2st.libraries.numpy.kernels import KERNELS, divide, power
from dy2st.libraries.numpy.operands import Array

_MOST_POWERS = 32


def _double(matrix: Array) -> Array:
    require(all(isinstance(size, int) and size for size in matrix.shape[-2:]))
    return matrix.astype(np.complex128 if matrix.dtype.kind == "c" else np.float64)


def _diagonal(matrix: Array) -> Array:
    return jnp.linalg.diagonal(matrix)


def _only_finite(call: Call, matrix: Array) -> Array:
    """What LAPACK makes of NaN differs from build to build, and may take it for ever."""
    is_finite = jnp.isfinite(matrix)
    call.give_up_if(~is_finite, "factorizes a matrix that holds NaN or infinity")
    return jnp.where(is_finite, matrix, 0)


def _solved(call: Call, a: Array, b: Array) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dtype = np.result_type(a.dtype, b.dtype)
    a, b = (jnp.broadcast_to(m.astype(dtype), batch + m.shape[-2:]) for m in (a, b))
    if a.shape[-1] == 1:
        call.fail_if(a == 0, LinAlgError, "Singular matrix")
        return divide(b, a)
    factors, _, order = lax.linalg.lu(a)
    call.fail_if(_diagonal(factors) == 0, LinAlgError, "Singular matrix")
    rows = jnp.take_along_axis(b, order[..., None], -2, mode="promise_in_bounds")
    solve = lax.linalg.triangular_solve
    halfway = solve(factors, rows, left_side=True, lower=True, unit_diagonal=True)
    return solve(factors, halfway, left_side=True, lower=False)


@form(np.linalg.solve)
def _solve(call: Call, a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return _solved(call, _double(a), _double(b[:, None]))[..., 0]
    return _solved(call, _double(a), _double(b))


@form(np.linalg.inv)
def _inv(call: Call, a: Array) -> Array:
    return _solved(call, _double(a), jnp.eye(a.shape[-1]))


def cholesky_factor(a: Array, is_upper: bool) -> Array:
    """It reads only the triangle that it fills, and is NaN for a matrix that has no factor."""
    lower = lax.linalg.cholesky(a.mT.conj() if is_upper else a, symmetrize_input=False)
    return lower.mT.conj() if is_upper else lower


@form(np.linalg.cholesky)
def _cholesky(call: Call, a: Array, /, *, upper: bool = False) -> Array:
    triangle = jnp.triu if upper else jnp.tril
    factor = cholesky_factor(_only_finite(call, triangle(_double(a))), upper)
    call.fail_if(jnp.isnan(factor), LinAlgError, "Matrix is not positive definite")
    return factor


@form(np.linalg.slogdet)
def _slogdet(call: Call, a: Array) -> tuple[Array, Array]:
    factors, pivots, _ = lax.linalg.lu(_double(a))
    diagonal = _diagonal(factors)
    swaps = (pivots != jnp.arange(a.shape[-1])).sum(-1)
    is_singular = (diagonal == 0).any(-1)
    sign = jnp.sign(diagonal).prod(-1) * (1 - 2 * (swaps % 2))
    size = jnp.log(abs(diagonal)).sum(-1)
    call.give_up_if(~jnp.isfinite(a), "factorizes a matrix that holds NaN or infinity")
    return jnp.where(is_singular, 0, sign), jnp.where(is_singular, -np.inf, size)


@form(np.linalg.det)
def _det(call: Call, a: Array) -> Array:
    sign, size = _slogdet(call, a)
    return sign * jnp.exp(size)


@form(np.linalg.eigvalsh)
def _eigvalsh(call: Call, a: Array, UPLO: str = "L") -> Array:
    matrix = _only_finite(call, _double(a))
    return lax.linalg.eigh(matrix, lower=UPLO.upper() == "L", symmetrize_input=False)[1]


def pseudo_inverse(a: Array, floor: float, share: float) -> Array:
    """Singular values count from `floor` plus a `share` of the largest.

    Those of a singular matrix are noise, close to that limit. So this must be LAPACK's algorithm.
    """
    require(jax.default_backend() == "cpu" and a.dtype == np.float64)
    require(type(floor) in (int, float) and type(share) in (int, float))
    left, values, right = lax.linalg.svd(_double(a), full_matrices=False)
    counts = values > floor + share * values[..., :1]
    inverses = jnp.where(counts, 1 / jnp.where(counts, values, 1), 0)
    return _times(right.mT, inverses[..., None] * left.mT)


@form(np.linalg.pinv)
def _pinv(call: Call, a: Array, rcond: float | None = None) -> Array:
    call.fail_if(jnp.isnan(a), LinAlgError, "SVD did not converge")
    return pseudo_inverse(_only_finite(call, a), 0, 1e-15 if rcond is None else rcond)


@form(np.vander)
def _vander(call: Call, x: Array, N: int | None = None, increasing: bool = False) -> Array:
    require_kinds("iuf", x)
    require(isinstance(x.size, int) and 0 < (count := len(x) if N is None else N) <= _MOST_POWERS)
    x = x.astype(call.dtype)
    powers = list(itertools.accumulate([x] * (count - 1), lax.mul, initial=jnp.ones_like(x)))
    return jnp.stack(powers if increasing else powers[::-1], axis=1)


@form(np.linalg.matrix_power)
def _matrix_power(call: Call, a: Array, n: int) -> Array:
    require_kinds("iufc", a)
    require(a.dtype != np.float16)
    square = _inv(call, a).astype(call.dtype) if n < 0 else a
    result, rest = None, abs(n)
    while rest:
        if rest % 2:
            result = square if result is None else _times(result, square)
        square, rest = _times(square, square) if rest > 1 else square, rest // 2
    return jnp.broadcast_to(jnp.eye(a.shape[-1]), a.shape) if result is None else result


def _times(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


@form(np.linalg.norm)
def _norm(
    call: Call, x: Array, ord: Any = None, axis: Axis = None, keepdims: bool = False
) -> Array:
    x = x.astype(np.float64) if x.dtype.kind in "biu" else x
    require(x.dtype != np.float16 and (not isinstance(x.size, int) or x.size or ord is None))
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    if ord is None or ord in ("fro", "f") or (ord == 2 and len(axes) == 1):
        return jnp.sqrt((x * x.conj()).real.sum(axes, keepdims=keepdims))
    sizes: Array = KERNELS[np.absolute].compute(x)
    if len(axes) == 2:
        result = _matrix_norm(call, x, sizes, ord, axes)
        return jnp.expand_dims(result, axes) if keepdims else result
    if ord in (math.inf, -math.inf):
        return (jnp.max if ord > 0 else jnp.min)(sizes, axes, keepdims=keepdims)
    if ord in (0, 1):
        return (sizes if ord else sizes != 0).sum(axes, keepdims=keepdims)
    total = power(sizes, jnp.asarray(ord, sizes.dtype)).sum(axes, keepdims=keepdims)
    return power(total, jnp.asarray(1 / ord, sizes.dtype))


def _matrix_norm(call: Call, x: Array, sizes: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    if ord in ("nuc", 2, -2):
        matrix = _only_finite(call, _double(jnp.moveaxis(x, axes, (-2, -1))))
        values = jnp.linalg.svd(matrix, compute_uv=False)
    else:
        values = jnp.moveaxis(sizes, axes, (-2, -1)).sum(-2 if abs(ord) == 1 else -1)
    return values.sum(-1) if ord == "nuc" else values.max(-1) if ord > 0 else values.min(-1)


def _register_transform(name: str, many_axes: bool) -> None:
    transform = getattr(jnp.fft, name)

    def prepared(call: Call, a: Array) -> Array:
        require(not isinstance(a.size, int) or a.size)
        call.give_up_if(~jnp.isfinite(a), "takes the Fourier transform of NaN or infinity")
        real = np.finfo(call.dtype).dtype
        require(real != np.float16)
        return a.astype(np.result_type(real, 1j) if a.dtype.kind == "c" else real)

    def _along_one(
        call: Call, a: Array, n: int | None = None, axis: int = -1, norm: str | None = None
    ) -> Any:
        return transform(prepared(call, a), n, axis, norm)

    def _along_many(call: Call, a: Array, *, norm: str | None = None) -> Any:
        require(1 <= a.ndim <= 3)
        return transform(prepared(call, a), norm=norm)

    form(getattr(np.fft, name))(_along_many if many_axes else _along_one)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _register_transform(_name, many_axes=False)
    _register_transform(_name + "2", many_axes=True)
    _register_transform(_name + "n", many_axes=True)
