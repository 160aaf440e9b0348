"""The built-in functions that measure, make, wrap and collect iterables."""

import itertools
import operator
from collections import deque
from collections.abc import Iterator
from typing import Any

from dy2st.runtime.builtin_functions.folds import appended, collected
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.kinds import bounded_lists, tables
from dy2st.runtime.objects import iteration, tracking
from dy2st.runtime.objects.indexed import (
    IndexedIterator,
    Range,
    Reversed,
    Zipped,
    as_indexed,
    side_by_side,
)
from dy2st.runtime.objects.lookups import python_method
from dy2st.runtime.statements.emitters import can_emit
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.bounded_lists import entries_of, tail_of
from dy2st.values.operations import DECLINED
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import size_as_number


@handles(len)
def _length(trace: Trace, value: object, /) -> Any:
    return operations.length(value)


@handles(itertools.count)
def _count(trace: Trace, /, start: Any = 0, step: Any = 1) -> Any:
    return tracking.new(IndexedIterator(itertools.count, Range(start, step, None)))


@handles(enumerate)
def _enumerate(trace: Trace, /, iterable: Any, start: Any = 0) -> Any:
    start = operations.convert(operator.index, size_as_number(start))
    pairs = _zip(trace, _count(trace, start), iterable)
    if isinstance(pairs, IndexedIterator):
        pairs.eager_type = enumerate
    if can_emit(iterable):
        trace.calls.enumerated[id(pairs)] = iterable, start
    return pairs


@handles(zip)
def _zip(trace: Trace, /, *iterables: Any, strict: bool = False) -> Any:
    def fits(zipped: Zipped) -> bool:
        counts = [part.count for part in zipped.parts]
        return not strict or (all(type(count) is int for count in counts) and len({*counts}) == 1)

    if zipped := side_by_side(trace, iterables, fits):
        return tracking.new(IndexedIterator(zip, zipped))
    return tracking.new(zip(*(operations.iterate(i) for i in iterables), strict=strict))


@handles(reversed)
def _reversed(trace: Trace, value: Any, /) -> Any:
    if not isinstance(value, Iterator) and (indexed := as_indexed(value)):
        kind = type(reversed(value[:0])) if type(value) in (list, range) else reversed
        return tracking.new(IndexedIterator(kind, Reversed(indexed)))
    if type(value) in (list, tuple):
        return tracking.new(reversed(tracking.opened(trace, value)))
    return DECLINED


@handles(iter)
def _iter(trace: Trace, value: Any, /) -> Any:
    if method := python_method(trace, value, "__iter__"):
        return operations.call(method, (), {})
    return value if isinstance(value, Iterator) else tracking.new(operations.iterate(value))


@handles(next)
def _next(trace: Trace, iterator: Any, default: Any = UNBOUND, /) -> Any:
    try:
        return iteration.next_item(trace, iterator)
    except StopIteration:
        if default is UNBOUND:
            raise
        return default


@handles(list, tuple)
def _collect(kind: Any, trace: Trace, value: Any = (), /) -> Any:
    value = appended(value) if can_emit(value) else collected(trace, value)
    if tail_of(value := tables.listed(trace, value)) is not None and kind is list:
        return tracking.new(list(bounded_lists.copy(trace, value)))
    if type(value) is list and kind is list:
        tracking.touch(trace, value)
        return tracking.new(value.copy())  # What has not been read stays so.
    result = kind(operations.iterate(value))
    return tracking.new(result) if kind is list else result


@handles(deque)
def _deque(trace: Trace, /, iterable: Any = (), maxlen: Any = None) -> Any:
    made = tracking.new(deque((), maxlen.concrete() if isinstance(maxlen, StandIn) else maxlen))
    operations.call(deque.extend, (made, iterable), {})
    return made


@handles(dict)
def _dict(trace: Trace, source: Any = (), /, **more: Any) -> Any:
    if isinstance(source, dict) and entries_of(source) is not None and not more:
        trace.journal.check(source)
        return tracking.new(dict(source))
    if hasattr(type(source), "keys"):
        return tracking.new(dict(tracking.mapping(source), **more))
    pairs = (list(iteration.unpack(pair)) for pair in operations.iterate(source))
    return tracking.new(dict(((tracking.key(p[0]), *p[1:]) for p in pairs), **more))
