"""The functions of SciPy that are hot in loops. All its other pure ones are called on the host."""

import functools
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Axis, Call, error_text, form, require, require_kinds
from dy2st.libraries.numpy.kernels import divide
from dy2st.libraries.numpy.linalg import cholesky_factor, pseudo_inverse
from dy2st.libraries.numpy.operands import Array

_MOST_COORDINATES = 16


def _real(call: Call, x: Array) -> Array:
    require_kinds("biuf", x)
    require(call.dtype in (np.float32, np.float64))
    return operands.cast(x, call.dtype)


def _register(name: str, compute: Callable[[Array], Array]) -> None:
    @form(f"scipy.special.{name}")
    def _special(call: Call, x: Array, /) -> Array:
        return compute(_real(call, x))


_register("expit", lambda x: 1 / (1 + jnp.exp(-x)))
_register("log_expit", jax.nn.log_sigmoid)
_register("erf", lax.erf)
_register("erfc", lax.erfc)
_register("ndtr", lambda x: lax.erfc(x * -(0.5**0.5)) / 2)


@form("scipy.special.softmax")
def _softmax(call: Call, x: Array, axis: Axis = None) -> Array:
    require_kinds("f", x)
    powers = jnp.exp(_real(call, x) - x.max(axis, keepdims=True))
    return divide(powers, powers.sum(axis, keepdims=True))


@form("scipy.special.logsumexp")
def _logsumexp(call: Call, a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    require(a.ndim and (not isinstance(a.size, int) or a.size))
    result: Array = jax.nn.logsumexp(_real(call, a), axis, keepdims=keepdims)
    return result


def _check_finite(call: Call, a: Array) -> None:
    require(a.size and a.dtype.kind in "fc" and a.dtype != np.float16)
    call.fail_if(~jnp.isfinite(a), ValueError, "array must not contain infs or NaNs")


@form("scipy.linalg.norm")
def _norm(call: Call, a: Array) -> Array:
    """Unlike NumPy's, a vector's does not overflow."""
    _check_finite(call, a)
    require(a.ndim == 1)
    sizes = abs(a)
    scale = jnp.where(sizes.any(), sizes.max(), 1)
    return jnp.sqrt(jnp.sum(divide(sizes, scale) ** 2)) * scale


@form("scipy.linalg.pinv")
def _pinv(call: Call, a: Array, *, atol: float | None = None, rtol: float | None = None) -> Array:
    require(a.ndim == 2 and all(isinstance(size, int) for size in a.shape))
    _check_finite(call, a)
    share = max(a.shape) * sys.float_info.epsilon if rtol is None else rtol
    return pseudo_inverse(jnp.where(jnp.isfinite(a), a, 0), atol or 0, share)


@form("scipy.spatial.distance.cdist")
def _cdist(call: Call, XA: Array, XB: Array, metric: str = "euclidean", *, p: float = 2) -> Array:
    """For points of a few coordinates. SciPy's own loops are as fast on longer ones."""
    require_kinds("iuf", XA, XB)
    require(all(isinstance(size, int) for size in (*XA.shape, *XB.shape)))
    require(0 < XA.shape[1] <= _MOST_COORDINATES and type(metric) is str)
    order = {"cityblock": 1, "euclidean": 2, "sqeuclidean": 2, "minkowski": p}.get(metric)
    require(order in (1, 2))
    pairs = zip(XA.astype(np.float64).T, XB.astype(np.float64).T, strict=True)
    gaps = [operands.rounded(these[:, None] - those) for these, those in pairs]
    total = functools.reduce(lax.add, [abs(gap) if order == 1 else gap * gap for gap in gaps])
    return total if order == 1 or metric == "sqeuclidean" else jnp.sqrt(operands.rounded(total))


@form("scipy.linalg.cholesky")
def _cholesky(call: Call, a: Array, lower: bool = False) -> Array:
    require(a.ndim == 2)
    _check_finite(call, a)
    factor = cholesky_factor(jnp.where(jnp.isfinite(a), a, 0), not lower)
    message = functools.partial(_cholesky_error, lower)
    call.fail_if(jnp.isnan(factor), np.linalg.LinAlgError, message, a)
    return factor


def _cholesky_error(lower: bool, matrix: Array) -> str:
    """SciPy's message says how far the factorization came."""
    return error_text(lambda: sys.modules["scipy.linalg"].cholesky(np.asarray(matrix), lower))
