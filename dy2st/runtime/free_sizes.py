"""Sizes that a saved model leaves free, such as its batch size.

JAX's symbolic sizes answer `==` with a silent False. So sums and products stay symbolic, to remain
usable as shapes, while any other use makes a size a traced Python integer.
"""

import contextlib
from typing import Any

from dy2st.ir.jax_compat import TRACER_ERRORS, size_as_array
from dy2st.ir.jax_compat import is_free as is_free
from dy2st.runtime import numbers, operators
from dy2st.staging.trace import Trace

_SYMBOLIC = ("+", "-", "*", "//", "%")
_ORDERS = ("<", "<=", ">", ">=")


def as_number(trace: Trace, value: Any) -> Any:
    if not is_free(value):
        return value
    number = numbers.as_number(trace, size_as_array(value), int)
    if is_positive(value):
        trace.sizes[id(number)] = number, value
    return number


def is_positive(size: Any) -> bool:
    """Whatever the inputs are."""
    with contextlib.suppress(*TRACER_ERRORS):
        return bool(size > 0)
    return False


def equality(left: Any, right: Any) -> bool | None:
    """Whether two sizes are equal, or None if that depends on the inputs."""
    difference = left - right
    if not is_free(difference):
        return bool(difference == 0)
    return False if is_positive(difference) or is_positive(-difference) else None


def binary(trace: Trace, symbol: str, function: Any, left: Any, right: Any) -> Any:
    if all(is_free(side) or type(side) is int for side in (left, right)):
        if symbol in ("==", "!=") and (equal := equality(left, right)) is not None:
            return equal is (symbol == "==")
        # A symbolic division by zero would kill the process that compiles it.
        may_fail = symbol in ("//", "%") and equality(right, 0) is not False
        if symbol in _SYMBOLIC + _ORDERS and not may_fail:
            with contextlib.suppress(*TRACER_ERRORS):
                return function(left, right)
    elif isinstance(left, list | tuple | str) or isinstance(right, list | tuple | str):
        return function(left, right)
    return operators.binary(symbol, as_number(trace, left), as_number(trace, right))
