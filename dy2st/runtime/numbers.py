"""Python numbers in a trace: exact ones, and those that depend on an array and so are tracers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer, cast
from dy2st.runtime import free_sizes, objects, probes, text
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import PYTHON, Trace
from dy2st.staging.trips import TripValue
from dy2st.state.stand_ins import NUMBERS, ORDERINGS, PLAIN, Choice, Deferred, NumpyArray, Symbol

ARRAY_METHODS = ("item", "tolist", "block_until_ready")
_MAX_LIST = 4096
_KINDS = {"b": bool, "i": int, "u": int, "c": complex}


def is_exact(value: Any) -> bool:
    if type(value) is tuple:
        return all(type(item) in PLAIN for item in value)
    return type(value) in PLAIN or isinstance(value, Symbol | np.generic)


def is_number(trace: Trace, value: Any) -> bool:
    value = value.sample if isinstance(value, Symbol) else value
    return type(value) in NUMBERS or trace.flavour(value) is PYTHON


def kind_of(array: Any) -> type:
    return _KINDS.get(array.dtype.kind, float)


def staged(value: Any) -> Any:
    return value.staged() if isinstance(value, Symbol) else value


def as_number(trace: Trace, array: Any, kind: type | None = None) -> Any:
    """The tracer that stands for a Python number with the value of `array`."""
    kind = kind or kind_of(array)
    if not isinstance(array, Tracer):
        return kind(array)
    scalar = array.reshape(()) if array.shape else array
    number = cast(scalar, jax.dtypes.canonicalize_dtype(kind), weak=kind is not bool)
    if number is array and trace.flavour(array) is not PYTHON:
        number = array & True if kind is bool else array * 1  # Flavours go by identity.
    trace.operations += 1
    return trace.with_flavour(number, PYTHON)


def arithmetic_operand(value: Any) -> Any:
    """Python counts with booleans, where JAX would do logic."""
    value = staged(value)
    if isinstance(value, Tracer) and value.dtype == bool:
        return cast(value, jax.dtypes.canonicalize_dtype(int), weak=True)
    return int(value) if type(value) is bool else value


def binary(trace: Trace, symbol: str, function: Any, left: Any, right: Any) -> Any:
    function(*(probes.dummy(trace, v) for v in (left, right)))  # Raises what is certain to.
    if symbol in ORDERINGS or symbol in "&|^":
        operands = [staged(left), staged(right)]
    else:
        operands = [arithmetic_operand(left), arithmetic_operand(right)]
    if any(type(v) is int and abs(v) >= 2**31 for v in operands) and not _has_64_bits():
        raise Refusal(Reason.NEEDS_VALUE, "arithmetic on integers of more than 32 bits")
    if symbol in ("/", "//", "%") and isinstance(operands[1], Tracer):
        zero = type(probes.dummy(trace, right))(0)
        raise_if(trace, operands[1] == 0, lambda: function(probes.dummy(trace, left), zero))
    if symbol == "**" and all(isinstance(probes.dummy(trace, v), int) for v in (left, right)):
        if isinstance(right, Tracer):
            return _integer_power(trace, *operands)
        operands[0] = operands[0] * 1.0 if right < 0 else operands[0]
    return as_number(trace, function(*operands))


def _has_64_bits() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(int) == np.int64)


def _integer_power(trace: Trace, base: Any, exponent: Any) -> Any:
    """It is an int, or for a negative exponent a float."""
    whole = as_number(trace, jnp.power(base, jnp.maximum(exponent, 0)), int)
    fraction = as_number(trace, jnp.power(base * 1.0, exponent), float)
    return Choice((exponent < 0).astype(np.int32), [whole, fraction])


def convert(trace: Trace, kind: type, value: Any) -> Any:
    """`int(value)`, `float(value)` or `complex(value)` of a tracer or a NumPy array."""
    kind(probes.dummy(trace, value))
    return as_number(trace, value.data if isinstance(value, NumpyArray) else value, kind)


def round_(trace: Trace, value: Any, digits: Any = None) -> Any:
    if digits is None:
        return as_number(trace, jnp.round(value), int)
    rounded = as_number(trace, jnp.round(value, digits) * 1)
    trace.exact_values[id(rounded)] = rounded, Deferred(round, [value, digits], kind_of(value))
    return rounded


def get_attribute(trace: Trace, value: Any, name: str) -> Any:
    getattr(probes.dummy(trace, value), name)
    if name in ARRAY_METHODS:
        return functools.partial(globals()[f"_{name}"], trace, value)
    if name == "is_integer":
        return lambda: as_number(trace, value == jnp.floor(value), bool)
    if name in ("real", "imag"):
        return as_number(trace, getattr(jnp, name)(value))
    if name == "__class__":
        return kind_of(value)
    raise Refusal(Reason.NEEDS_VALUE, f"the attribute .{name} of a number")


def _block_until_ready(trace: Trace, value: Any) -> Any:
    return value


def _item(trace: Trace, value: Any, *index: int) -> Any:
    probes.dummy(trace, value).item(*index)
    data = value.data if isinstance(value, NumpyArray) else value
    return as_number(trace, data[index] if len(index) > 1 else data.ravel()[index or 0])


def _tolist(trace: Trace, value: Any) -> Any:
    data = value.data if isinstance(value, NumpyArray) else value
    if not isinstance(data, Tracer):
        return objects.adopt(trace, data.tolist())
    if data.size > _MAX_LIST:
        raise Refusal(Reason.TOO_LARGE, "the length of a list made by tolist()")
    return (
        objects.new([_tolist(trace, row) for row in data]) if data.ndim else as_number(trace, data)
    )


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


def call_math(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A function of `math` on scalars of which some are traced, or None if it cannot be staged."""
    name = function.__name__
    if name == "isclose":
        a, b = (staged(arg) for arg in args)
        scale = jnp.maximum(abs(a), abs(b)) * kwargs.get("rel_tol", 1e-9)
        is_near = jnp.isfinite(a - b) & (abs(a - b) <= jnp.maximum(scale, kwargs.get("abs_tol", 0)))
        return as_number(trace, (a == b) | is_near, bool)
    if name not in _MATH or kwargs:
        return None
    is_rounding = name in ("floor", "ceil", "trunc")
    if is_rounding and args[0].dtype.kind in "iub":
        return convert(trace, int, args[0])
    values = [convert(trace, float, a) if isinstance(a, Tracer | NumpyArray) else a for a in args]
    values = [staged(value) for value in values]
    result = _MATH[name](*values)
    if name in _PARTIAL:
        can_overflow = name in ("pow", "sqrt")
        failed = jnp.isnan(result) if can_overflow else ~jnp.isfinite(result)
        for value in values:
            failed &= ~jnp.isnan(value) & (value != math.inf)
        message = functools.partial(_domain_message, function)
        raise_if(trace, failed, lambda: ValueError(text.deferred(trace, message, values)))
    return as_number(trace, result, int if is_rounding else None)


def _domain_message(function: Any, *values: float) -> str:
    try:
        function(*values)
    except (ValueError, ZeroDivisionError) as error:
        return str(error)
    return "math domain error"


def index(trace: Trace, value: Any) -> Any:
    """What `operator.index` gives."""
    value = free_sizes.as_number(trace, value)
    if isinstance(value, Tracer | NumpyArray):
        operator.index(probes.dummy(trace, value))
        return convert(trace, int, value)
    return value if isinstance(value, TripValue) else operator.index(value)
