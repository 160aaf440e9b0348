"""Operations that Python itself computes: now, on each call, or once the program has run."""

import functools
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from dy2st.runtime.objects import probes, text, tracking
from dy2st.runtime.objects.direct import with_keywords
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, apply_exactly
from dy2st.state.call_values import ExactPerCall
from dy2st.state.provenance import library_of
from dy2st.values import operations
from dy2st.values.deferred import Deferred
from dy2st.values.operations import (
    DECLINED,
    OPERATORS,
    ORDERINGS,
    UNARY_OPERATORS,
    Args,
    Kwargs,
    Rank,
    not_in_place,
)
from dy2st.values.scalars import Exact, is_exact

_ON_HOST = Exact | Deferred


@operations.binary.rule((str, Exact, Deferred), Rank.TEXT)
def _on_text(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    is_formatting = (symbol := not_in_place(symbol)) == "%" and text.is_text(left)
    if not (is_formatting or isinstance(left, Deferred) or isinstance(right, Deferred)):
        return DECLINED
    return text.on_host(
        trace, OPERATORS[symbol], [left, right], bool if symbol in ORDERINGS else str
    )


@operations.binary.rule((Exact, np.generic, tuple), Rank.EXACT)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if not (is_exact(left) and is_exact(right)):
        return DECLINED
    result = apply_exactly(OPERATORS[not_in_place(symbol)], [left, right])
    return tracking.adopt(trace, result) if type(result) is np.ndarray else result


@operations.unary.rule(Exact, Rank.EXACT)
def _unary(trace: Trace, symbol: str, value: Exact) -> Any:
    return apply_exactly(UNARY_OPERATORS[symbol], [value])


@operations.convert.rule(Exact, Rank.EXACT)
def _convert(trace: Trace, kind: Callable[[Any], Any], value: Exact) -> Any:
    if kind is not operator.index:
        return apply_exactly(kind, [value])
    if not isinstance(value, ExactPerTrip):
        return kind(value)
    return value if value.eager_type is int else apply_exactly(kind, [value])


@operations.truth.rule(Exact, Rank.EXACT)
def _truth(trace: Trace, value: Exact) -> Any:
    test = value if value.eager_type is bool else apply_exactly(bool, [value])
    return test.concrete() if isinstance(test, ExactPerCall) else test


@operations.call_with.rule(Exact, Rank.NUMPY + 1)
def _scalar_function(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    values = [*args, *kwargs.values()]
    is_scalar_code = library_of(function).takes_numbers and not isinstance(function, type)
    if not (is_scalar_code and all(map(is_exact, values))):
        return DECLINED
    result = apply_exactly(functools.partial(with_keywords, function, tuple(kwargs)), values)
    return tracking.adopt(trace, result)  # It may be an array, as of `np.full(3, prior)`.


@operations.get_attribute.rule(_ON_HOST, Rank.EXACT)
def _get_attribute(trace: Trace, value: Exact | Deferred, name: str) -> Any:
    member = getattr(probes.example(trace, value), name)
    if name == "__class__" or name in ("dtype", "shape", "ndim", "size"):
        return member
    if callable(member):
        return MethodType(getattr(value.eager_type, name), value)
    return text.on_host(trace, operator.attrgetter(name), [value], type(member))


@operations.get_item.rule(_ON_HOST, Rank.EXACT)
def _get_item(trace: Trace, value: Exact | Deferred, index: Any) -> Any:
    return text.on_host(trace, operator.getitem, [value, index])


@operations.length.rule(_ON_HOST, Rank.EXACT)
def _length(trace: Trace, value: Exact | Deferred) -> Any:
    return text.on_host(trace, len, [value], int)


@operations.contains.rule(_ON_HOST, Rank.EXACT)
def _contains(trace: Trace, container: Exact | Deferred, item: Any) -> Any:
    return text.on_host(trace, operator.contains, [container, item], bool)
