"""The built-in functions that compute, convert or show one value."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from jax import lax

from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.foreign import reporting
from dy2st.runtime.kinds import floats
from dy2st.runtime.objects import text
from dy2st.runtime.objects.logic import as_bool
from dy2st.staging.trace import Trace
from dy2st.staging.trips import apply_exactly
from dy2st.state.provenance import is_users
from dy2st.values import operations
from dy2st.values.operations import ARITHMETIC, DECLINED, ORDERINGS
from dy2st.values.scalars import Exact, Number, as_scalar, is_exact


@handles(print)
def _print(trace: Trace, /, *values: Any, **options: Any) -> Any:
    return reporting.print_(trace, *values, **options)


@handles(abs)
def _abs(trace: Trace, value: Any, /) -> Any:
    return operations.unary("abs", value)


@handles(bool)
def _bool(trace: Trace, value: Any = False, /) -> Any:
    if isinstance(value, Exact):
        return apply_exactly(bool, [value])
    return as_bool(value)


@handles(int, float, complex)
def _convert(kind: type, trace: Trace, value: Any = 0, imaginary: Any = None, /) -> Any:
    if imaginary is None:
        return operations.convert(kind, value)
    parts = (value, imaginary)
    if kind is not complex or all(map(is_exact, parts)):
        return DECLINED
    return Number(
        floats.apply(lax.complex, *(as_scalar(operations.convert(float, v)) for v in parts))
    )


@handles(bin, oct, hex)
def _in_another_base(function: Callable[[int], str], trace: Trace, value: Any, /) -> Any:
    return text.on_host(trace, function, [value])


@handles(operator.index)
def _index(trace: Trace, value: Any, /) -> Any:
    return operations.convert(operator.index, value)


@handles(divmod)
def _divmod(trace: Trace, left: Any, right: Any, /) -> Any:
    if is_users(type(left)) or is_users(type(right)):
        return DECLINED
    return operations.binary("//", left, right), operations.binary("%", left, right)


@handles(pow)
def _pow(trace: Trace, base: Any, exponent: Any, /) -> Any:
    return operations.binary("**", base, exponent)


@handles(str, repr, ascii, format)
def _show(function: Any, trace: Trace, value: Any, /, *spec: Any) -> Any:
    return DECLINED if spec and function is not format else text.show(trace, function, value, *spec)


def _operator(symbol: str, trace: Trace, left: Any, right: Any, /) -> Any:
    return operations.binary(symbol, left, right)


for _symbol, _method in (ARITHMETIC | ORDERINGS).items():
    handles(getattr(operator, f"__{_method}__"))(functools.partial(_operator, _symbol))
