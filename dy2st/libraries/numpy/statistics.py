"""Means, spreads, quantiles and covariances."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Axis, Call, for_arithmetic, form, require, require_kinds
from dy2st.libraries.numpy.kernels import divide
from dy2st.libraries.numpy.operands import Array
from dy2st.libraries.numpy.reductions import from_zero


def _inexact(a: Array, dtype: DTypeLike | None = None) -> Array:
    own = np.float64 if a.dtype.kind in "biu" else a.dtype
    result = for_arithmetic(operands.cast(a, np.dtype(own if dtype is None else dtype)))
    require_kinds("fc", result)
    return result


def _axes(a: Array, axis: Axis) -> tuple[int, ...]:
    return (
        tuple(range(a.ndim)) if axis is None or not a.ndim else normalize_axis_tuple(axis, a.ndim)
    )


def _count(a: Array, axis: Axis, keepdims: bool, kept: Array | None) -> Any:
    if kept is None:
        return math.prod(a.shape[i] for i in _axes(a, axis))
    return kept.sum(_axes(a, axis), keepdims=keepdims)


def _mean_of(a: Array, axis: Axis, keepdims: bool, kept: Array | None = None) -> Array:
    total = from_zero(a, _axes(a, axis), keepdims=keepdims, where=kept)
    return divide(total, _count(a, axis, keepdims, kept))


def _variance_of(a: Array, axis: Axis, ddof: float, keepdims: bool, kept: Array | None) -> Array:
    gaps = a - _mean_of(a, axis, True, kept)
    squares = (gaps * gaps.conj()).real.sum(_axes(a, axis), keepdims=keepdims, where=kept)
    freedom = _count(a, axis, keepdims, kept) - jnp.asarray(ddof)
    variance = divide(squares, jnp.maximum(freedom, 0))
    return variance if kept is None else jnp.where(freedom > 0, variance, np.nan)


@form(np.mean, np.ndarray.mean)
def _mean(
    call: Call,
    a: Array,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
) -> Array:
    return _mean_of(_inexact(a, dtype), axis, keepdims)


@form(np.nanmean)
def _nanmean(call: Call, a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _mean_of(_inexact(a), axis, keepdims, a == a)


def _register_spread(functions: tuple[Any, ...], is_root: bool, skips_nan: bool) -> None:
    @form(*functions)
    def _spread(
        call: Call, a: Array, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Array:
        require(a.dtype != np.float16)  # NumPy's squares overflow there.
        kept = a == a if skips_nan and a.dtype.kind in "fc" else None
        variance = _variance_of(_inexact(a), axis, ddof, keepdims, kept)
        return jnp.sqrt(variance) if is_root else variance


_register_spread((np.var, np.ndarray.var), is_root=False, skips_nan=False)
_register_spread((np.std, np.ndarray.std), is_root=True, skips_nan=False)
_register_spread((np.nanvar,), is_root=False, skips_nan=True)
_register_spread((np.nanstd,), is_root=True, skips_nan=True)


@form(np.average)
def _average(
    call: Call,
    a: Array,
    axis: Axis = None,
    weights: Array | None = None,
    *,
    keepdims: bool = False,
) -> Array:
    if weights is None:
        return _mean(call, a, axis, keepdims=keepdims)
    require(call.dtype != np.float16)
    a, weights, axes = _inexact(a, call.dtype), _inexact(weights, call.dtype), _axes(a, axis)
    if weights.shape != a.shape:
        require(len(axes) == 1)
        weights = jnp.expand_dims(weights, [i for i in range(a.ndim) if i not in axes])
    scale = weights.sum(axes, keepdims=keepdims)
    call.fail_if(scale == 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return divide((a * weights).sum(axes, keepdims=keepdims), scale)


def _sorted_rows(a: Array, axis: Axis) -> Array:
    """With the reduced axes as one, which comes first."""
    axes = _axes(a, axis)
    rows = jnp.moveaxis(a, axes, range(len(axes)))
    rows = rows.reshape(math.prod(rows.shape[: len(axes)]), *rows.shape[len(axes) :])
    require(isinstance(rows.shape[0], int) and rows.shape[0])
    return jnp.sort(rows, 0)


@form(np.median)
def _median(call: Call, a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    require_kinds("biuf", a)
    rows = _inexact(_sorted_rows(a, axis))
    low, high = rows[(len(rows) - 1) // 2], rows[len(rows) // 2]
    middle = jnp.where(jnp.isnan(rows[-1]), np.nan, low if len(rows) % 2 else (low + high) / 2)
    return jnp.expand_dims(middle, _axes(a, axis)) if keepdims else middle


@form(np.quantile)
def _quantile(
    call: Call, a: Array, q: ArrayLike, axis: Axis = None, *, keepdims: bool = False
) -> Array:
    require_kinds("iuf", a)
    require(np.asarray(q).dtype.kind == "f" and a.dtype != np.float16)
    rows = _sorted_rows(a, axis)
    place = np.asarray(q) * (len(rows) - 1)
    below = np.floor(place).astype(int)
    low, high = rows[below], rows[np.minimum(below + 1, len(rows) - 1)]
    share = (place - below).reshape(place.shape + (1,) * (rows.ndim - 1)).astype(call.dtype)
    gap, low, high = (part.astype(call.dtype) for part in (high - low, low, high))
    result = jnp.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    result = jnp.where(jnp.isnan(rows[-1]), np.nan, result)
    kept = [place.ndim + i for i in _axes(a, axis)]
    return jnp.expand_dims(result, kept) if keepdims else result


@form(np.percentile)
def _percentile(
    call: Call, a: Array, q: ArrayLike, axis: Axis = None, *, keepdims: bool = False
) -> Array:
    return _quantile(call, a, np.true_divide(q, 100), axis, keepdims=keepdims)


@form(np.cov)
def _cov(
    call: Call,
    m: Array,
    y: Array | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Array:
    require(all(part.size for part in (m, y) if part is not None))
    rows = [_variables(m, call, rowvar or m.ndim < 2)]
    if y is not None:
        require(rowvar or y.ndim < 2 or y.shape[0] != 1)
        rows.append(_variables(y, call, rowvar or y.ndim < 2))
    require(rowvar or m.ndim < 2 or m.shape[0] != 1)  # NumPy's versions disagree about this.
    data = jnp.concatenate(rows)
    gaps = data - _mean_of(data, 1, True)
    freedom = jnp.maximum(data.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    products = jnp.matmul(gaps, gaps.T.conj(), precision=lax.Precision.HIGHEST)
    return (products * (1 / freedom)).squeeze()


def _variables(data: Array, call: Call, is_by_row: bool) -> Array:
    require_kinds("biuf", data)
    rows = jnp.atleast_2d(data.astype(call.dtype))
    return rows if is_by_row else rows.T


@form(np.corrcoef)
def _corrcoef(call: Call, x: Array, y: Array | None = None, rowvar: bool = True) -> Array:
    covariance = _cov(call, x, y, rowvar)
    if not covariance.ndim:
        return divide(covariance, covariance)
    spread = jnp.sqrt(jnp.diagonal(covariance))
    return jnp.clip(divide(divide(covariance, spread[:, None]), spread), -1, 1)
