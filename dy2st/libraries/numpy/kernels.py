"""What each ufunc computes, once its operands have the dtypes of its inner loop.

Most are their namesakes in `jax.numpy`. Those written out here differ from theirs at the edges, or
have to be kept from XLA's algebra, which treats floats as real numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.libraries.numpy.operands import Array, rounded


class Kernel(NamedTuple):
    """A function on arrays, and the kinds of dtype for which it is NumPy's."""

    compute: Callable[..., Any]
    kinds: str


def divide(x: Array, y: Any) -> Array:
    """XLA would multiply by a constant's reciprocal, which makes `49 / 49` less than one."""
    y = jnp.asarray(y, x.dtype)
    if x.dtype.kind == "c":
        return _complex_quotient(x, y)
    return rounded(x / jnp.where(x != x, x, y))


def _complex_quotient(x: Array, y: Array) -> Array:
    """Smith's method, in which a zero divisor gives infinities part by part."""
    is_flat = abs(y.real) >= abs(y.imag)
    large, small = jnp.where(is_flat, y.real, y.imag), jnp.where(is_flat, y.imag, y.real)
    is_zero = (large == 0) & (small == 0)
    ratio = small / jnp.where(is_zero, 1, large)
    scale = jnp.where(is_zero, 0, large + small * ratio)
    real = jnp.where(is_flat, x.real + x.imag * ratio, x.real * ratio + x.imag)
    imag = jnp.where(is_flat, x.imag - x.real * ratio, x.imag * ratio - x.real)
    real, imag = jnp.where(is_zero, x.real, real), jnp.where(is_zero, x.imag, imag)
    return lax.complex(real / scale, imag / scale)


def divmod_(x: Array, y: Array) -> tuple[Array, Array]:
    x, y = jnp.broadcast_arrays(x, y)
    if x.dtype.kind in "iu":
        is_zero = y == 0
        quotient, rest = jnp.divmod(x, jnp.where(is_zero, 1, y))
        return jnp.where(is_zero, 0, quotient), rest
    rest = lax.rem(x, y)
    is_crossed = (rest != 0) & ((y < 0) != (rest < 0))
    quotient = jnp.round(divide(x - rest, y) - is_crossed)
    ratio = divide(x, y)
    quotient = jnp.where(quotient == 0, jnp.copysign(0, ratio), quotient)
    rest = jnp.where(rest == 0, jnp.copysign(0, y), jnp.where(is_crossed, rest + y, rest))
    return jnp.where(y == 0, ratio, quotient), rest


def _fmod(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, y)
    return lax.rem(x, jnp.where(y == 0, 1, y) if x.dtype.kind in "iu" else y)


def power(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return rounded(lax.pow(*jnp.broadcast_arrays(x, y)))

    def next_bit(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, rest = state
        return jnp.where(rest & 1, result * square, result), square * square, rest >> 1

    # `jnp.power` looks at six bits of the exponent, but NumPy's products go on wrapping.
    x, y = jnp.broadcast_arrays(x, y)
    result: Array = lax.fori_loop(0, 8 * y.dtype.itemsize, next_bit, (jnp.ones_like(x), x, y))[0]
    return result


def _logarithm(base: int) -> Callable[[Array], Array]:
    """Code such as `int(np.log2(n))` counts on whole results being exact."""

    def compute(x: Array) -> Array:
        estimate = divide(jnp.log(x), np.log(base))
        whole = jnp.round(estimate)
        is_exact = (lax.pow(jnp.full_like(whole, base), whole) == x) & jnp.isfinite(estimate)
        return estimate + lax.stop_gradient(jnp.where(is_exact, whole - estimate, 0))

    return compute


def _cube_root(x: Array) -> Array:
    """XLA takes a power of one third, which is too small, so that 64 gives less than 4."""
    estimate = jnp.cbrt(x)
    step = (x / (estimate * estimate) - estimate) / 3
    whole = jnp.round(estimate)
    step = jnp.where(whole * whole * whole == x, whole - estimate, step)
    return estimate + lax.stop_gradient(jnp.where(jnp.isfinite(step) & (x != 0), step, -0.0))


def _hypot(x: Array, y: Array) -> Array:
    square, info = x * x + y * y, jnp.finfo(x.dtype)
    is_plain = (square < info.max) & (square > info.tiny / info.eps)
    return jnp.where(is_plain, jnp.sqrt(jnp.where(is_plain, square, 1)), jnp.hypot(x, y))


def _absolute(x: Array) -> Array:
    return _hypot(x.real, x.imag) if x.dtype.kind == "c" else jnp.abs(x)


def _reciprocal(x: Array) -> Array:
    return divide(jnp.ones_like(x), x)


def _logaddexp(x: Array, y: Array) -> Array:
    return jnp.where(x == y, x + np.log(2).astype(x.dtype), jnp.logaddexp(x, y))


_NAMESAKES = {
    "biufc": "add subtract multiply negative positive conjugate square equal not_equal "
    "isnan isinf isfinite logical_and logical_or logical_xor logical_not",
    "biuf": "maximum minimum fmax fmin less less_equal greater greater_equal floor ceil trunc",
    "biu": "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift gcd lcm bitwise_count",
    "f": "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh log "
    "log1p expm1 rint fabs copysign signbit deg2rad rad2deg radians degrees logaddexp2 heaviside",
}
KERNELS: dict[np.ufunc, Kernel] = {
    getattr(np, name): Kernel(getattr(jnp, name), kinds)
    for kinds, names in _NAMESAKES.items()
    for name in names.split()
} | {
    np.absolute: Kernel(_absolute, "biufc"),
    np.sign: Kernel(lambda x: jnp.where(x == 0, 0, jnp.sign(x)), "iuf"),
    np.divide: Kernel(divide, "fc"),
    np.reciprocal: Kernel(_reciprocal, "f"),
    np.divmod: Kernel(divmod_, "iuf"),
    np.floor_divide: Kernel(lambda x, y: divmod_(x, y)[0], "iuf"),
    np.remainder: Kernel(lambda x, y: divmod_(x, y)[1], "iuf"),
    np.fmod: Kernel(_fmod, "iuf"),
    np.power: Kernel(power, "iuf"),
    np.float_power: Kernel(power, "f"),
    np.sqrt: Kernel(lambda x: rounded(jnp.sqrt(rounded(x))), "f"),
    np.exp: Kernel(lambda x: rounded(jnp.exp(x)), "fc"),
    np.exp2: Kernel(lambda x: power(jnp.full_like(x, 2), x), "f"),
    np.log2: Kernel(_logarithm(2), "f"),
    np.log10: Kernel(_logarithm(10), "f"),
    np.cbrt: Kernel(_cube_root, "f"),
    np.hypot: Kernel(_hypot, "f"),
    np.logaddexp: Kernel(_logaddexp, "f"),
}
