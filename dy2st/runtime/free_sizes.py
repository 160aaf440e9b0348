"""Sizes that a saved model leaves free, such as its batch size.

JAX's symbolic sizes answer `==` with a silent False. So sums and products stay symbolic, to remain
usable as shapes, while any other use makes a size a traced Python integer.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.graph.jax_compat import TRACER_ERRORS
from dy2st.runtime import numbers, operators
from dy2st.staging.trace import Trace

_SYMBOLIC = ("+", "-", "*", "//", "%")
_ORDERS = ("<", "<=", ">", ">=")


def is_free(value: Any) -> bool:
    return type(value).__module__.startswith("jax.") and jax.export.is_symbolic_dim(value)


def as_number(trace: Trace, value: Any) -> Any:
    if not is_free(value):
        return value
    # JAX folds arithmetic on sizes once they are known, and dies on `6 // 0` in a path not taken.
    return numbers.as_number(trace, jax.lax.optimization_barrier(jnp.asarray(value)), int)


def equality(left: Any, right: Any) -> bool | None:
    """Whether two sizes are equal, or None if that depends on the inputs."""
    difference = left - right
    if not is_free(difference):
        return bool(difference == 0)
    for side in (difference, -difference):
        with contextlib.suppress(*TRACER_ERRORS):
            if side > 0:
                return False
    return None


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
