"""Python's integer arithmetic, staged. It is exact: what might overflow 64 bits is checked."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.libraries.numpy import kernels
from dy2st.staging.branches import raise_if
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.values import bounds as intervals
from dy2st.values.bounds import INT32, INT64, Bounds
from dy2st.values.operations import OPERATORS, Rank
from dy2st.values.scalars import Number, as_number, require_32_bits, staged

Integer = Number | int
_TOO_LARGE = "computes an integer of more than 64 bits"
_NEAR_THE_LIMIT = 2.0**63 * (1 - 2.0**-48)  # Below it, an estimate in floats proves that it fits.


def bounds_of(value: Integer) -> Bounds:
    return value.bounds if isinstance(value, Number) else Bounds(int(value), int(value))


def _arrays(dtype: Any, *values: Integer) -> list[jax.Array]:
    if not all(bounds_of(value).within(INT64) for value in values):
        raise Refusal(Reason.NEEDS_VALUE, "arithmetic on integers of more than 64 bits")
    return [cast(staged(value), np.dtype(dtype), weak=False) for value in values]


def _computed(
    trace: Trace,
    bounds: Bounds,
    function: Callable[..., jax.Array],
    operands: Sequence[Integer],
    overflows: Callable[..., jax.Array] | None = None,
) -> Number:
    """`overflows(*operands)` is asked only if `bounds` leave that open."""
    dtype = intervals.hull([bounds, *map(bounds_of, operands)]).dtype
    arrays = _arrays(dtype, *operands)
    if not bounds.within(INT64):
        assert overflows
        redo_in_python_if(trace, widths.compute(overflows, *arrays), _TOO_LARGE)
        bounds = Bounds(max(bounds.ends[0], INT64.low), min(bounds.ends[1], INT64.high))
    result = widths.compute_as([dtype], function, *arrays)
    return Number(cast(result, bounds.dtype, weak=True), bounds)


def _is_huge(estimate: jax.Array) -> jax.Array:
    return jnp.abs(estimate) >= _NEAR_THE_LIMIT


def check_estimate(trace: Trace, estimate: jax.Array) -> None:
    """For an integer result whose size was worked out in floats."""
    redo_in_python_if(trace, widths.compute(_is_huge, estimate), _TOO_LARGE)


def _sum_overflows(x: jax.Array, y: jax.Array) -> jax.Array:
    """Adding a negative number must lower the total, and any other must not."""
    return lax.ne(lax.lt(lax.add(x, y), x), lax.lt(y, np.int64(0)))


def _difference_overflows(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.ne(lax.gt(lax.sub(x, y), x), lax.lt(y, np.int64(0)))


def _add(trace: Trace, a: Integer, b: Integer) -> Number:
    bounds = intervals.of_sum(bounds_of(a), bounds_of(b))
    return _computed(trace, bounds, lax.add, [a, b], _sum_overflows)


def _subtract(trace: Trace, a: Integer, b: Integer) -> Number:
    bounds = intervals.of_sum(bounds_of(a), intervals.negated(bounds_of(b)))
    return _computed(trace, bounds, lax.sub, [a, b], _difference_overflows)


def _multiply(trace: Trace, a: Integer, b: Integer) -> Number:
    bounds = intervals.at_corners(operator.mul, bounds_of(a), bounds_of(b))
    return _computed(trace, bounds, lax.mul, [a, b], lambda x, y: _is_huge(x.astype(float) * y))


def _largest(bounds: Bounds) -> int:
    return max(map(abs, bounds.ends))


def _floor_divide(trace: Trace, a: Integer, b: Integer) -> Number:
    left, right = bounds_of(a), bounds_of(b)
    bounds = Bounds(-_largest(left), _largest(left))
    if right.ends[0] >= 0:
        bounds = intervals.at_corners(lambda x, y: x // max(y, 1), left, right)
    divide = lax.div if min(left.ends[0], right.ends[0]) >= 0 else jnp.floor_divide
    return _computed(trace, bounds, divide, [a, b], lambda x, y: (x == INT64.low) & (y == -1))


def _modulo(trace: Trace, a: Integer, b: Integer) -> Number:
    (least, _), (low, high) = bounds_of(a).ends, bounds_of(b).ends
    bounds = Bounds(min(low + 1, 0), max(high - 1, 0))
    return _computed(trace, bounds, lax.rem if min(least, low) >= 0 else jnp.remainder, [a, b])


def _check_shift(trace: Trace, count: Integer) -> None:
    if isinstance(count, Number) and count.bounds.ends[0] < 0:
        raise_if(trace, compare("<", count, 0), lambda: ValueError("negative shift count"))


def _shift_left(trace: Trace, a: Integer, b: Integer) -> Number:
    _check_shift(trace, b)
    bounds = intervals.at_corners(lambda x, n: x << min(max(n, 0), 64), bounds_of(a), bounds_of(b))
    return _computed(trace, bounds, lax.shift_left, [a, b], lambda x, n: (x << n) >> n != x)


def _shift_right(trace: Trace, a: Integer, b: Integer) -> Number:
    _check_shift(trace, b)
    bounds = intervals.at_corners(lambda x, n: x >> max(n, 0), bounds_of(a), bounds_of(b))
    return _computed(trace, bounds, lax.shift_right_arithmetic, [a, b])


def _bitwise(function: Callable[..., jax.Array], trace: Trace, a: Integer, b: Integer) -> Number:
    ends = [bounds_of(a).ends, bounds_of(b).ends]
    limit = 1 << max((~end if end < 0 else end).bit_length() for pair in ends for end in pair)
    masks = [high for low, high in ends if low >= 0]
    bounds = Bounds(0 if len(masks) == 2 else -limit, limit - 1)
    if function is lax.bitwise_and and masks:
        bounds = Bounds(0, min(masks))
    return _computed(trace, bounds, function, [a, b])


def power(trace: Trace, base: Integer, exponent: Integer) -> Number:
    """A negative exponent counts as 0."""
    most, bounds = min(max(bounds_of(exponent).ends[1], 0), 64), bounds_of(base)
    limit = max(_largest(bounds) ** most, 1)
    is_even = type(exponent) is int and exponent % 2 == 0

    def compute(x: jax.Array, n: jax.Array) -> jax.Array:
        if type(exponent) is int and exponent < 64:
            return lax.integer_pow(x, exponent)
        return kernels.power(x, jnp.maximum(n, 0))

    def overflows(x: jax.Array, n: jax.Array) -> jax.Array:
        return _is_huge(jnp.abs(x).astype(float) ** jnp.maximum(n, 0).astype(float))

    result = Bounds(0 if is_even or bounds.ends[0] >= 0 else -limit, limit)
    return _computed(trace, result, compute, [base, exponent], overflows)


BINARY: dict[str, Callable[[Trace, Integer, Integer], Number]] = {
    "+": _add,
    "-": _subtract,
    "*": _multiply,
    "//": _floor_divide,
    "%": _modulo,
    "<<": _shift_left,
    ">>": _shift_right,
    "&": functools.partial(_bitwise, lax.bitwise_and),
    "|": functools.partial(_bitwise, lax.bitwise_or),
    "^": functools.partial(_bitwise, lax.bitwise_xor),
}
"""The caller checks for a division by zero."""


def unary(trace: Trace, symbol: str, value: Number) -> Number:
    if symbol != "abs":
        return _add(trace, 0, value) if symbol == "+" else _subtract(trace, -(symbol == "~"), value)
    return _computed(
        trace, Bounds(0, _largest(value.bounds)), lax.abs, [value], lambda x: x == INT64.low
    )


def compare(symbol: str, a: Integer, b: Integer) -> Any:
    """A traced boolean, or for a constant past 64 bits, a Python one."""
    both = intervals.hull([bounds_of(a), bounds_of(b)])
    if not both.within(INT64):
        return OPERATORS[symbol](*(0 if isinstance(value, Number) else value for value in (a, b)))
    return widths.compute_as([both.dtype], OPERATORS[symbol], *_arrays(both.dtype, a, b))


def from_float(trace: Trace, array: jax.Array) -> Number:
    """Truncates, with Python's errors."""
    is_nan, is_infinite, is_huge = widths.compute_as(
        [array.dtype],
        lambda x: (jnp.isnan(x), jnp.isinf(x), (x >= 2.0**63) | (x < -(2.0**63))),
        array,
    )
    raise_if(trace, is_nan, lambda: ValueError("cannot convert float NaN to integer"))
    raise_if(trace, is_infinite, lambda: OverflowError("cannot convert float infinity to integer"))
    redo_in_python_if(trace, is_huge, _TOO_LARGE)
    return Number(cast(array, np.dtype(np.int64), weak=True))


def from_array(trace: Trace, array: jax.Array) -> Any:
    if array.dtype == np.uint64:
        redo_in_python_if(trace, widths.compute(lambda: array.reshape(()) > INT64.high), _TOO_LARGE)
    return as_number(array, int)


@require_32_bits.rule(Number, Rank.NUMBER)
def _require_32_bits(trace: Trace, value: Number) -> None:
    is_large = compare("<", value, INT32.low) | compare(">", value, INT32.high)
    redo_in_python_if(trace, is_large, "gives JAX an integer of more than 32 bits")
