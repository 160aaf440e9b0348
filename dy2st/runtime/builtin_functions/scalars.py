"""The built-in functions that compute, convert or show one value."""

import functools
import operator
from typing import Any

from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import (
    attributes,
    calls,
    conditions,
    free_sizes,
    numbers,
    operators,
    reporting,
    text,
)
from dy2st.runtime.builtin_functions.registry import UNHANDLED, handles
from dy2st.staging.trace import PYTHON, Trace
from dy2st.staging.trips import apply_exactly
from dy2st.state.provenance import is_users
from dy2st.state.stand_ins import (
    ARITHMETIC,
    ORDERINGS,
    NumpyArray,
    Symbol,
)


@handles(print)
def _print(trace: Trace, /, *values: Any, **options: Any) -> Any:
    return reporting.print_(trace, *values, **options)


@handles(abs)
def _abs(trace: Trace, value: Any, /) -> Any:
    return operators.unary("abs", value)


@handles(bool)
def _bool(trace: Trace, value: Any = False, /) -> Any:
    if isinstance(value, Symbol):
        return apply_exactly(bool, [value])
    return conditions.as_bool(trace, value)


@handles(int, float, complex)
def _convert(kind: Any, trace: Trace, value: Any = 0, /) -> Any:
    if kind is int and free_sizes.is_free(value):
        return value
    value = free_sizes.as_number(trace, value)
    if isinstance(value, Tracer | NumpyArray):
        return numbers.convert(trace, kind, value)
    if numbers.is_exact(value):
        return apply_exactly(kind, [value])
    if method := attributes.python_method(trace, value, f"__{kind.__name__}__"):
        return calls.call(trace, method, (), {})
    return UNHANDLED


@handles(operator.index)
def _index(trace: Trace, value: Any, /) -> Any:
    return numbers.index(trace, value)


@handles(round)
def _round(trace: Trace, /, number: Any, ndigits: Any = None) -> Any:
    flavour = trace.flavour(number)
    if flavour is PYTHON or (flavour is not None and ndigits is None):
        return numbers.round_(trace, number, ndigits)
    return UNHANDLED


@handles(divmod)
def _divmod(trace: Trace, left: Any, right: Any, /) -> Any:
    if is_users(type(left)) or is_users(type(right)):
        return UNHANDLED
    return operators.binary("//", left, right), operators.binary("%", left, right)


@handles(pow)
def _pow(trace: Trace, base: Any, exponent: Any, /) -> Any:
    return operators.binary("**", base, exponent)


@handles(str, repr, ascii, format)
def _show(function: Any, trace: Trace, value: Any, /, *spec: Any) -> Any:
    return (
        UNHANDLED if spec and function is not format else text.show(trace, function, value, *spec)
    )


def _operator(symbol: str, trace: Trace, left: Any, right: Any, /) -> Any:
    return operators.binary(symbol, left, right)


for _symbol, _method in (ARITHMETIC | ORDERINGS).items():
    handles(getattr(operator, f"__{_method}__"))(functools.partial(_operator, _symbol))
