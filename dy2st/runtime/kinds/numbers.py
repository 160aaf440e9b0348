"""Operations on Python numbers that depend on arrays. `integers` and `floats` do the arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.kinds import floats, integers
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.staging import promotions
from dy2st.staging.branches import branch_value, raise_if
from dy2st.staging.scan_rows import FEW_ROWS, ScanRow
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.bounds import Bounds
from dy2st.values.choices import Choice
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import (
    DECLINED,
    DIVISIONS,
    OPERATORS,
    ORDERINGS,
    UNARY_OPERATORS,
    Rank,
    not_in_place,
)
from dy2st.values.scalars import (
    Number,
    Scalar,
    as_number,
    as_scalar,
    is_python_number,
    python_type,
    staged,
)

_MAX_LIST = 4096


def _is_whole(value: object) -> bool:
    return floats.type_of_number(value) in (bool, int)


@operations.binary.rule(Number, Rank.NUMBER)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if not (is_python_number(left) and is_python_number(right)):
        return DECLINED
    symbol, a, b = not_in_place(symbol), as_scalar(left), as_scalar(right)
    function, are_whole = OPERATORS[symbol], _is_whole(a) and _is_whole(b)
    example = function(*probes.example(trace, (a, b)))  # Raises what is certain to.
    trace.budget.operations += 1
    if symbol in ORDERINGS:
        return as_number((integers if are_whole else floats).compare(symbol, a, b), bool)
    if type(example) is bool:
        return Number(function(staged(a), staged(b)))
    if symbol in DIVISIONS and isinstance(b, Number) and floats.may_be_zero(b):
        first, zero = probes.example(trace, a), b.eager_type(0)
        raise_if(trace, ~_truth(trace, b), lambda: function(first, zero))
    if symbol == "**":
        return _whole_power(trace, a, b) if are_whole else floats.power(trace, a, b)
    if type(example) is int:
        return integers.BINARY[symbol](trace, a, b)
    return Number(floats.apply(floats.BINARY[symbol], a, b))


def _whole_power(trace: Trace, base: Any, exponent: Any) -> Any:
    """It is an int, or for a negative exponent a float."""
    low, high = integers.bounds_of(exponent).ends
    if low >= 0 or high < 0:
        return (integers.power if low >= 0 else floats.power)(trace, base, exponent)
    is_negative = integers.compare("<", exponent, 0)
    whole = integers.power(trace, base, exponent)
    fraction = branch_value(trace, is_negative, lambda: floats.power(trace, base, exponent), float)
    return Choice(is_negative.astype(np.int32), [whole, fraction])


@operations.unary.rule(Number, Rank.NUMBER)
def _unary(trace: Trace, symbol: str, value: Number) -> Any:
    UNARY_OPERATORS[symbol](probes.example(trace, value))
    trace.budget.operations += 1
    if _is_whole(value):
        return integers.unary(trace, symbol, value)
    result = widths.compute_as([value.array.dtype], UNARY_OPERATORS[symbol], value.array)
    return Number(result, is_short=value.is_short)


@operations.truth.rule(Scalar, Rank.NUMBER)
def _truth(trace: Trace, value: Scalar) -> Any:
    array = value.array
    return array if array.dtype == bool else widths.compute_as([array.dtype], lambda: array != 0)


@operations.convert.rule(Scalar | Tracer | NumpyArray, Rank.NUMBER)
def convert(trace: Trace, kind: Callable[[Any], Any], value: Any) -> Any:
    result = type(kind(probes.example(trace, value)))
    if isinstance(value, Number) and value.eager_type is result:
        return value
    trace.budget.operations += 1
    if result is not int or not isinstance(array := _array_of(value), Tracer):
        return as_number(_array_of(value), result)
    if array.dtype.kind in "biu":
        return integers.from_array(trace, array)
    return integers.from_float(trace, as_number(array, float).array)


def _array_of(value: Any) -> Any:
    return value.data if isinstance(value, NumpyArray) else staged(value)


@handles(round)
def _round(trace: Trace, /, number: Any, ndigits: Any = None) -> Any:
    if (result := _rounded(trace, number, ndigits)) is DECLINED:
        promotions.need_eager_type(trace, number, lambda kind: kind is int and ndigits is not None)
    promotions.follow(trace, lambda x: round(x, None if ndigits is None else 0), result, number)
    return result


def _rounded(trace: Trace, number: Any, ndigits: Any) -> Any:
    if not (isinstance(number, Number) or (isinstance(number, Scalar) and ndigits is None)):
        return DECLINED
    digits = None if ndigits is None else operator.index(ndigits)
    round(probes.example(trace, number), digits)
    value = number if isinstance(number, Number) else _item(trace, number)
    if _is_whole(value):
        return _round_whole(trace, convert(trace, int, value), 10 ** max(-(digits or 0), 0))
    if digits is None:
        return integers.from_float(trace, floats.apply(jnp.round, value))
    return floats.round_to(value, digits) if abs(digits) <= floats.MAX_DIGITS else DECLINED


def _round_whole(trace: Trace, value: Number, unit: int) -> Any:
    """To the nearest multiple of `unit`, and at a tie to the even one."""
    if unit == 1:
        return value
    whole, rest = value // unit, value % unit  # type: ignore[operator]
    return (whole + (2 * rest + whole % 2 > unit)) * unit


@operations.get_attribute.rule(Number, Rank.NUMBER)
def _get_attribute(trace: Trace, value: Number, name: str) -> Any:
    member = getattr(probes.example(trace, value), name)
    if value.eager_type is complex and name in ("real", "imag", "conjugate"):
        part = Number(floats.apply(getattr(jnp, name), value))
    elif name in ("real", "numerator", "conjugate"):
        part = convert(trace, int if _is_whole(value) else float, value)
    elif name == "is_integer":
        part = Number(floats.apply(lambda x: jnp.isfinite(x) & (x == jnp.floor(x)), value))
    elif name == "bit_length":
        size = cast(integers.unary(trace, "abs", value).array, np.dtype(np.int64), weak=False)
        part = as_number(widths.compute(lambda: 64 - lax.clz(size)), int, Bounds(0, 64))
    else:
        return member if name in ("imag", "denominator") else DECLINED
    return Direct(lambda: part) if callable(member) else part


def python_values(trace: Trace, array: object, name: str) -> Direct:
    """The method `item` or `tolist` of any kind of array. As in eager mode, no gradient passes."""
    return Direct(_item if name == "item" else _tolist, trace, array)


def _as_item(trace: Trace, array: jax.Array) -> Any:
    trace.budget.operations += 1
    if python_type(array.dtype) is int:
        return integers.from_array(trace, array)
    return as_number(lax.stop_gradient(array) if isinstance(array, Tracer) else array)


def _item(trace: Trace, value: Any, *index: int) -> Any:
    probes.example(trace, value).item(*index)
    data = _array_of(value)

    def pick() -> Any:
        return data[index] if len(index) > 1 else data.ravel()[index or 0] if data.ndim else data

    return _as_item(
        trace, widths.compute_as([data.dtype], pick) if isinstance(data, Tracer) else pick()
    )


def _tolist(trace: Trace, value: Any) -> Any:
    if not isinstance(data := _array_of(value), Tracer):
        return tracking.adopt(trace, data.tolist())
    if not data.ndim:
        return _as_item(trace, data)
    if data.size > _MAX_LIST:
        raise Refusal(Reason.TOO_LARGE, "the length of a list made by tolist()")
    if data.ndim == 1 and len(data) >= FEW_ROWS and data.dtype != np.uint64:
        first = _as_item(
            trace, widths.compute_as([data.dtype], lax.index_in_dim, data, 0, 0, False)
        )
        kind, kept = (
            jax.typeof(first.array),
            widths.compute_as([data.dtype], lax.stop_gradient, data),
        )
        stacked = cast(kept, kind.dtype, kind.weak_type)
        return tracking.new([ScanRow(stacked, n, first.scalar_type) for n in range(len(data))])
    rows: list[jax.Array] = widths.compute_as([data.dtype], list, data)
    return tracking.new([_tolist(trace, row) for row in rows])
