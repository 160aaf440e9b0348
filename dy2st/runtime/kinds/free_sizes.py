"""Operations on sizes that are not fixed, such as a saved model's batch size.

Sums and products stay symbolic, to remain usable as shapes. Any other use makes a size a `Number`.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from dy2st.ir.arrays import is_free
from dy2st.ir.jax_compat import TRACER_ERRORS, Tracer
from dy2st.ir.sizes.size import Size, Undecided, is_zero
from dy2st.runtime.objects.sizes import as_size
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip
from dy2st.values import operations
from dy2st.values.operations import OPERATORS, UNARY_OPERATORS, Rank, not_in_place
from dy2st.values.scalars import FreeSize, size_as_number, with_free_sizes

_SYMBOLIC = ("+", "-", "*", "//", "%", "<", "<=", ">", ">=")


def equality(left: Any, right: Any) -> bool | None:
    """Whether two sizes are equal, or None if only the running program can tell."""
    difference = left - right
    if type(difference) is Size:
        with contextlib.suppress(Undecided):
            return is_zero(difference.polynomial)
        return None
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
                if not isinstance(result := OPERATORS[plain](*sizes), Tracer):
                    return with_free_sizes(result)
    elif plain in ("+", "-") and all(map(_is_integer, (left, right))):
        return _with_exact_integer(trace, plain, left, right)
    return operations.binary(symbol, _as_number(left), _as_number(right))


def _is_integer(value: object) -> bool:
    is_size = isinstance(value, FreeSize) and type(value.size) is Size
    return is_size or (
        isinstance(value, ExactPerTrip) and value.eager_type is int and bool(value.bounds)
    )


def _with_exact_integer(trace: Trace, symbol: str, left: object, right: object) -> Any:
    """`len(x) - i` stays a size, which can be seen to equal others."""
    return operations.binary(symbol, as_size(trace, left), as_size(trace, right))


def _as_number(value: object) -> Any:
    exact = value.as_exact() if isinstance(value, FreeSize) else None
    return size_as_number(value) if exact is None else exact


@operations.binary.rule(Size, Rank.PLAIN)
def _from_a_library(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    """A shape that a library has handed to the user's code holds its sizes as they are."""
    return operations.binary(symbol, with_free_sizes(left), with_free_sizes(right))


@operations.unary.rule(FreeSize, Rank.FREE_SIZE)
def _unary(trace: Trace, symbol: str, value: FreeSize) -> Any:
    if symbol in ("+", "-"):
        return FreeSize(UNARY_OPERATORS[symbol](value.size))
    return operations.unary(symbol, _as_number(value))


@operations.truth.rule(FreeSize, Rank.FREE_SIZE)
def _truth(trace: Trace, value: FreeSize) -> Any:
    return operations.truth(operations.binary("!=", value, 0))


@operations.convert.rule(FreeSize, Rank.FREE_SIZE)
def _convert(trace: Trace, kind: Callable[[Any], Any], value: FreeSize) -> Any:
    return value if kind in (int, operator.index) else operations.convert(kind, _as_number(value))
