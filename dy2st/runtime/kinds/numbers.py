"""Python's arithmetic on numbers that depend on arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer, cast
from dy2st.ir.passes.speedups import as_bit_operation
from dy2st.runtime.objects import probes, text, tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import Trace
from dy2st.state.provenance import package_of
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.deferred import Deferred
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import (
    DECLINED,
    OPERATORS,
    ORDERINGS,
    UNARY_OPERATORS,
    Kwargs,
    Rank,
    not_in_place,
)
from dy2st.values.scalars import (
    FreeSize,
    Number,
    Scalar,
    as_number,
    is_python_number,
    size_as_number,
    staged,
)

_MAX_LIST = 4096


def arithmetic_operand(value: Any) -> Any:
    """Python counts with booleans, where JAX would do logic."""
    value = staged(value)
    if isinstance(value, Tracer) and value.dtype == bool:
        return cast(value, jax.dtypes.canonicalize_dtype(int), weak=True)
    return int(value) if type(value) is bool else value


@operations.binary.rule(Number, Rank.NUMBER)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if not (is_python_number(left) and is_python_number(right)):
        return DECLINED
    symbol, trace.budget.operations = not_in_place(symbol), trace.budget.operations + 1
    function = as_bit_operation(symbol, staged(left), right) or OPERATORS[symbol]
    function(*(probes.example(trace, v) for v in (left, right)))  # Raises what is certain to.
    if symbol in ORDERINGS or symbol in "&|^":
        operands = [staged(left), staged(right)]
    else:
        operands = [arithmetic_operand(left), arithmetic_operand(right)]
    if any(type(v) is int and abs(v) >= 2**31 for v in operands) and not _has_64_bits():
        raise Refusal(Reason.NEEDS_VALUE, "arithmetic on integers of more than 32 bits")
    if symbol in ("/", "//", "%") and isinstance(operands[1], Tracer):
        zero = type(probes.example(trace, right))(0)
        raise_if(trace, operands[1] == 0, lambda: function(probes.example(trace, left), zero))
    if symbol == "**" and all(isinstance(probes.example(trace, v), int) for v in (left, right)):
        if isinstance(right, Number):
            return _integer_power(trace, *operands)
        operands[0] = operands[0] * 1.0 if right < 0 else operands[0]
    return as_number(function(*operands))


def _has_64_bits() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(int) == np.int64)


def _integer_power(trace: Trace, base: Any, exponent: Any) -> Any:
    """It is an int, or for a negative exponent a float."""
    whole = as_number(jnp.power(base, jnp.maximum(exponent, 0)), int)
    fraction = as_number(jnp.power(base * 1.0, exponent), float)
    return Choice((exponent < 0).astype(np.int32), [whole, fraction])


@operations.unary.rule(Number, Rank.NUMBER)
def _unary(trace: Trace, symbol: str, value: Number) -> Any:
    UNARY_OPERATORS[symbol](probes.example(trace, value))
    return as_number(UNARY_OPERATORS[symbol](arithmetic_operand(value)))


@operations.truth.rule(Scalar, Rank.NUMBER)
def _truth(trace: Trace, value: Scalar) -> Any:
    return operations.truth(value.array)


@operations.convert.rule(Scalar | Tracer | NumpyArray, Rank.NUMBER)
def convert(trace: Trace, kind: Callable[[Any], Any], value: Any) -> Any:
    result = kind(probes.example(trace, value))
    trace.budget.operations += 1
    return as_number(_array_of(value), type(result))


def _array_of(value: Any) -> Any:
    return value.data if isinstance(value, NumpyArray) else staged(value)


def round_(value: Scalar, digits: Any = None) -> Any:
    if digits is None:
        return as_number(jnp.round(value.array), int)
    rounded = as_number(jnp.round(value.array, digits))
    rounded.all_digits = Deferred(round, [value, digits], value.eager_type)
    return rounded


@operations.get_attribute.rule(Number, Rank.NUMBER)
def _get_attribute(trace: Trace, value: Number, name: str) -> Any:
    getattr(probes.example(trace, value), name)
    if name == "is_integer":
        return Direct(lambda: as_number(value.array == jnp.floor(value.array), bool))
    return as_number(getattr(jnp, name)(value.array)) if name in ("real", "imag") else DECLINED


def python_values(trace: Trace, array: object, name: str) -> Direct:
    """The method `item` or `tolist` of any kind of array."""
    return Direct(_item if name == "item" else _tolist, trace, array)


def _item(trace: Trace, value: Any, *index: int) -> Any:
    probes.example(trace, value).item(*index)
    data = _array_of(value)
    trace.budget.operations += 1
    return as_number(data[index] if len(index) > 1 else data.ravel()[index or 0])


def _tolist(trace: Trace, value: Any) -> Any:
    if not isinstance(data := _array_of(value), Tracer):
        return tracking.adopt(trace, data.tolist())
    if data.size > _MAX_LIST:
        raise Refusal(Reason.TOO_LARGE, "the length of a list made by tolist()")
    trace.budget.operations += 1
    return tracking.new([_tolist(trace, row) for row in data]) if data.ndim else as_number(data)


_MATH: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(jnp, name)
        for name in "sqrt exp expm1 log1p log2 log10 fabs cbrt exp2".split()
    },
    **{name: getattr(jnp, name) for name in "sin cos tan sinh cosh tanh degrees radians".split()},
    **{name: getattr(jnp, name) for name in "asin acos atan atan2 asinh acosh atanh".split()},
    **{name: getattr(jnp, name) for name in "isnan isinf isfinite copysign fmod pow".split()},
    **{name: getattr(jnp, name) for name in ("floor", "ceil", "trunc")},
    "log": lambda x, base=None: jnp.log(x) if base is None else jnp.log(x) / jnp.log(base),
    "hypot": lambda *sides: functools.reduce(jnp.hypot, sides, jnp.asarray(0.0)),
    "erf": jax.lax.erf,
    "erfc": jax.lax.erfc,
    "lgamma": jax.lax.lgamma,
}
_PARTIAL = frozenset("sqrt log log1p log2 log10 asin acos acosh atanh fmod pow".split())


@operations.call_with.rule(Scalar | Tracer | FreeSize, Rank.NUMBER)
def _call_math(trace: Trace, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    if package_of(function) != "math":
        return DECLINED
    args = [size_as_number(arg) for arg in args]
    name = function.__name__
    if name == "isclose":
        a, b = (staged(arg) for arg in args)
        scale = jnp.maximum(abs(a), abs(b)) * kwargs.get("rel_tol", 1e-9)
        is_near = jnp.isfinite(a - b) & (abs(a - b) <= jnp.maximum(scale, kwargs.get("abs_tol", 0)))
        return as_number((a == b) | is_near, bool)
    if name not in _MATH or kwargs:
        return DECLINED
    is_rounding = name in ("floor", "ceil", "trunc")
    if is_rounding and staged(args[0]).dtype.kind in "iub":
        return convert(trace, int, args[0])
    values = [
        convert(trace, float, a) if isinstance(a, Tracer | Scalar | NumpyArray) else a for a in args
    ]
    numbers, values = values, [staged(value) for value in values]
    result = _MATH[name](*values)
    if name in _PARTIAL:
        can_overflow = name in ("pow", "sqrt")
        failed = jnp.isnan(result) if can_overflow else ~jnp.isfinite(result)
        for value in values:
            failed &= ~jnp.isnan(value) & (value != math.inf)
        message = functools.partial(_domain_message, function)
        raise_if(trace, failed, lambda: ValueError(text.deferred(trace, message, numbers)))
    return as_number(result, int if is_rounding else None)


def _domain_message(function: Any, *values: float) -> str:
    try:
        function(*values)
    except (ValueError, ZeroDivisionError) as error:
        return str(error)
    return "math domain error"
