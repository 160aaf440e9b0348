"""Operations on sizes that are not fixed, such as a saved model's batch size.

Sums and products stay symbolic, to remain usable as shapes. Any other use makes a size a `Number`.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from dy2st.ir.jax_compat import TRACER_ERRORS, is_free
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.operations import OPERATORS, UNARY_OPERATORS, Rank, not_in_place
from dy2st.values.scalars import FreeSize, size_as_number, with_free_sizes

_SYMBOLIC = ("+", "-", "*", "//", "%", "<", "<=", ">", ">=")


def equality(left: Any, right: Any) -> bool | None:
    """Whether two of JAX's sizes are equal, or None if that depends on the inputs."""
    difference = left - right
    if not is_free(difference):
        return bool(difference == 0)
    return False if FreeSize(difference).is_positive or FreeSize(-difference).is_positive else None


@operations.binary.rule(FreeSize, Rank.FREE_SIZE)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    plain = not_in_place(symbol)
    if all(type(side) in (int, FreeSize) for side in (left, right)):
        sizes = [side.size if isinstance(side, FreeSize) else side for side in (left, right)]
        if plain in ("==", "!=") and (equal := equality(*sizes)) is not None:
            return equal is (plain == "==")
        # A symbolic division by zero would kill the process that compiles it.
        may_fail = plain in ("//", "%") and equality(sizes[1], 0) is not False
        if plain in _SYMBOLIC and not may_fail:
            with contextlib.suppress(*TRACER_ERRORS):
                return with_free_sizes(OPERATORS[plain](*sizes))
    return operations.binary(symbol, size_as_number(left), size_as_number(right))


@operations.unary.rule(FreeSize, Rank.FREE_SIZE)
def _unary(trace: Trace, symbol: str, value: FreeSize) -> Any:
    if symbol in ("+", "-"):
        return FreeSize(UNARY_OPERATORS[symbol](value.size))
    return operations.unary(symbol, size_as_number(value))


@operations.truth.rule(FreeSize, Rank.FREE_SIZE)
def _truth(trace: Trace, value: FreeSize) -> Any:
    return operations.truth(operations.binary("!=", value, 0))


@operations.convert.rule(FreeSize, Rank.FREE_SIZE)
def _convert(trace: Trace, kind: Callable[[Any], Any], value: FreeSize) -> Any:
    return (
        value if kind in (int, operator.index) else operations.convert(kind, size_as_number(value))
    )
