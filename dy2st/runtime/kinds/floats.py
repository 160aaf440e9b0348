"""Python's arithmetic on floats and complex numbers, staged in 64 bits and with its errors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.libraries.numpy import kernels
from dy2st.libraries.numpy.operands import rounded
from dy2st.runtime.kinds import integers
from dy2st.staging.branches import raise_if
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.values.bounds import INT64, WHOLE_IN_A_DOUBLE
from dy2st.values.operations import OPERATORS
from dy2st.values.scalars import Number, staged

Real = Number | int | float
MAX_DIGITS = 22  # The largest power of ten that a float holds.
_FLOAT32_EXPONENT = 6  # No float32 to this power overflows a float.

BINARY: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "+": lambda x, y: rounded(x + y),
    "-": lambda x, y: rounded(x - y),
    "*": lambda x, y: rounded(x * y),
    "/": kernels.divide,
    "//": lambda x, y: kernels.divmod_(x, y)[0],
    "%": lambda x, y: kernels.divmod_(x, y)[1],
}
"""The caller checks for a division by zero."""


def type_of_number(value: object) -> type:
    return value.eager_type if isinstance(value, Number) else type(value)


def apply(function: Callable[..., Any], *operands: Real | complex) -> Any:
    """Call `function` on the operands as 64-bit arrays, which are complex if one of them is."""
    kind: type = complex if complex in map(type_of_number, operands) else float
    values = [value.array if isinstance(value, Number) else kind(value) for value in operands]
    return widths.compute(function, *(cast(v, np.dtype(kind), weak=False) for v in values))


def compare(symbol: str, a: Real, b: Real) -> Any:
    """Python compares an integer with a float exactly, where converting it would round."""
    function = OPERATORS[symbol]
    whole: Any = a if type_of_number(a) is int else b
    may_round = type_of_number(whole) is int and not integers.bounds_of(whole).within(
        WHOLE_IN_A_DOUBLE
    )
    if not may_round or complex in map(type_of_number, (a, b)):
        return apply(function, a, b)
    if not integers.bounds_of(whole).within(INT64):
        raise Refusal(Reason.NEEDS_VALUE, "comparing with an integer of more than 64 bits")
    integer = cast(staged(whole), np.dtype(np.int64), weak=False)

    def exactly(x: jax.Array, y: jax.Array) -> jax.Array:
        real = y if whole is a else x
        excess = jnp.where(real >= 2.0**63, -1, integer - real.astype(np.int64))
        return jnp.where(x == y, function(*(excess, 0)[:: 1 if whole is a else -1]), function(x, y))

    return apply(exactly, a, b)


def power(trace: Trace, base: Real, exponent: Real) -> Number:
    is_complex = complex in map(type_of_number, (base, exponent))
    result = apply(jnp.power if is_complex else kernels.power, base, exponent)
    if _may_be_negative(exponent) and may_be_zero(base):
        by_zero = apply(lambda x, y: (x == 0) & (y.real < 0) & jnp.isfinite(y), base, exponent)
        raise_if(trace, by_zero, lambda: (0j if is_complex else 0.0) ** -1)  # type: ignore[arg-type, return-value]
    is_whole = type_of_number(exponent) in (bool, int) or (
        type(exponent) is float and exponent.is_integer()
    )
    if not (is_complex or is_whole) and _may_be_negative(base):
        is_root = apply(
            lambda x, y: (x < 0) & jnp.isfinite(x) & (y != jnp.floor(y)) & (y == y), base, exponent
        )
        redo_in_python_if(trace, is_root, "raises a negative float to a fractional power")
    if _may_overflow(base, exponent):
        finite = apply(lambda x, y: jnp.isfinite(x) & jnp.isfinite(y), base, exponent)
        overflows = finite & widths.compute(jnp.isinf, result)
        raise_if(trace, overflows, lambda: (2j if is_complex else 2.0) ** 1e9)  # type: ignore[arg-type, return-value]
    return Number(result)


def _may_be_negative(value: Real) -> bool:
    return value.bounds.ends[0] < 0 if isinstance(value, Number) else value.real < 0


def may_be_zero(value: Real) -> bool:
    return value.bounds.may_be(0) if isinstance(value, Number) else value == 0


def _may_overflow(base: Real, exponent: Real) -> bool:
    if not isinstance(exponent, Number):
        is_narrow = isinstance(base, Number) and (base.is_short or base.eager_type in (bool, int))
        return abs(exponent) > (_FLOAT32_EXPONENT if is_narrow else 0.9)
    return isinstance(base, Number) or abs(base) > 1 or _may_be_negative(exponent)


def round_to(value: Number, digits: int) -> Number:
    """Python rounds the float's exact decimal expansion, so `round(2.675, 2)` is 2.67."""
    scale = 10.0 ** abs(digits)

    def to_decimals(x: jax.Array) -> jax.Array:
        scaled = rounded(x * scale)
        error = _error_of_product(x, jnp.asarray(scale), scaled)
        is_false_tie = (scaled - jnp.floor(scaled) == 0.5) & (error != 0)
        whole = jnp.where(is_false_tie, jnp.floor(scaled) + (error > 0), jnp.round(scaled))
        return jnp.where(
            jnp.abs(scaled) < 2.0**53, jnp.copysign(kernels.divide(whole, scale), x), x
        )

    def to_tens(x: jax.Array) -> jax.Array:
        whole, rest = kernels.divmod_(jnp.abs(x), jnp.asarray(scale))
        goes_up = (2 * rest > scale) | ((2 * rest == scale) & (whole % 2 == 1))
        return jnp.where(jnp.isfinite(x), jnp.copysign((whole + goes_up) * scale, x), x)

    return Number(apply(to_decimals if digits >= 0 else to_tens, value))


def _error_of_product(x: jax.Array, y: jax.Array, product: jax.Array) -> jax.Array:
    """Dekker's way: halves of 26 bits multiply without rounding."""
    x_high, y_high = (lax.reduce_precision(factor, 11, 25) for factor in (x, y))
    x_low, y_low = x - x_high, y - y_high
    error = rounded(x_high * y_high - product)
    return rounded(rounded(error + x_high * y_low) + x_low * y_high) + x_low * y_low
