"""The built-in functions that measure, make, wrap and collect iterables."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import (
    attributes,
    calls,
    cut_arrays,
    free_sizes,
    growing_lists,
    iteration,
    numbers,
    objects,
    probes,
    text,
)
from dy2st.runtime.builtin_functions.registry import UNHANDLED, handles
from dy2st.staging.branches import raise_if
from dy2st.staging.regions import advance
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import Trace
from dy2st.staging.trips import apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.stand_ins import (
    UNBOUND,
    Cut,
    Deferred,
    NumpyArray,
    Symbol,
)


@handles(len)
def length(trace: Any, value: Any, /) -> Any:
    if isinstance(value, iteration.Indexed):
        return value.count
    if tail_of(value) is not None:
        return growing_lists.length(trace, value)
    if isinstance(value, Cut):
        return cut_arrays.shape(trace, value)[0]
    if isinstance(value, NumpyArray | Tracer):
        data = value.data if isinstance(value, NumpyArray) else value
        return data.shape[0] if data.ndim else len(probes.dummy(trace, value))
    if isinstance(value, Symbol | Deferred):
        return text.on_host(trace, len, [value], int)
    if method := attributes.python_method(trace, value, "__len__"):
        return calls.call(trace, method, (), {})
    if adapter_for(value):
        objects.touch(trace, value)
    elif trace.shadows.is_outside(value):
        return calls.query(trace, len, (value,))
    return len(value)


@handles(range)
def _range(trace: Trace, /, *args: Any) -> Any:
    bounds = [numbers.index(trace, arg) for arg in args]
    if not 0 < len(bounds) < 4 or all(type(bound) is int for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(step, Tracer):
        raise_if(trace, step == 0, lambda: ValueError("range() arg 3 must not be zero"))
    if not any(isinstance(bound, Tracer) for bound in bounds):
        count = apply_exactly(lambda *b: len(range(*b)), [start, stop, step])
    elif (size := _free_length(args)) is not None:
        count = free_sizes.as_number(trace, size)
    else:
        range(0, 1, probes.dummy(trace, step))
        first, last, stride = map(numbers.staged, (start, stop, step))
        trips = last - first if type(stride) is int and stride == 1 else -((first - last) // stride)
        count = numbers.as_number(trace, jnp.maximum(trips, 0), int)
    return objects.new(iteration.Range(start, step, count))


def _free_length(bounds: tuple[Any, ...]) -> Any:
    """The length of a range as a free size, if it is one and never 0."""
    if bounds[2:] or not all(type(b) is int or free_sizes.is_free(b) for b in bounds):
        return None
    size = bounds[1] - bounds[0] if bounds[1:] else bounds[0]
    return size if free_sizes.is_free(size) and free_sizes.is_positive(size) else None


def _taken_whole(trace: Trace, value: Any) -> "iteration.Indexed | None":
    if isinstance(value, iteration.IndexedIterator) and not value.running:
        advance(trace, value, "an iterator")
        trace.journal.spoil(value, Refusal(Reason.ITERATOR, "an iterator that another one wraps"))
    return iteration.as_indexed(value)


@handles(itertools.count)
def _count(trace: Trace, /, start: Any = 0, step: Any = 1) -> Any:
    return objects.new(iteration.IndexedIterator(iteration.Range(start, step, None)))


@handles(enumerate)
def _enumerate(trace: Trace, /, iterable: Any, start: Any = 0) -> Any:
    return _zip(trace, _count(trace, numbers.index(trace, start)), iterable)


@handles(zip)
def _zip(trace: Trace, /, *iterables: Any, strict: bool = False) -> Any:
    parts = [part for part in map(iteration.as_indexed, iterables) if part]
    counts = [part.count for part in parts]
    fits = not strict or (all(type(count) is int for count in counts) and len(set(counts)) == 1)
    is_distinct = len({id(i) for i in iterables if isinstance(i, Iterator)}) == sum(
        isinstance(i, Iterator) for i in iterables
    )
    if parts and len(parts) == len(iterables) and fits and is_distinct:
        for iterable in iterables:
            _taken_whole(trace, iterable)
        return objects.new(iteration.IndexedIterator(iteration.Zipped(trace, parts)))
    return objects.new(zip(*(iteration.iterate(trace, i) for i in iterables), strict=strict))


@handles(reversed)
def _reversed(trace: Trace, value: Any, /) -> Any:
    if not isinstance(value, Iterator) and (indexed := iteration.as_indexed(value)):
        return objects.new(iteration.IndexedIterator(iteration.Reversed(indexed)))
    if type(value) in (list, tuple):
        return objects.new(reversed(objects.opened(trace, value)))
    return UNHANDLED


@handles(map)
def _map(trace: Trace, function: Any, /, *iterables: Any) -> Any:
    return objects.new(
        map(calls.callee(function), *(iteration.iterate(trace, i) for i in iterables))
    )


@handles(iter)
def _iter(trace: Trace, value: Any, /) -> Any:
    if method := attributes.python_method(trace, value, "__iter__"):
        return calls.call(trace, method, (), {})
    return value if isinstance(value, Iterator) else objects.new(iteration.iterate(trace, value))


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
    if tail_of(value) is not None and kind is list:
        return growing_lists.copy(trace, value)
    if type(value) is list and kind is list:
        objects.touch(trace, value)
        return objects.new(value.copy())  # What has not been read stays so.
    result = kind(iteration.iterate(trace, value))
    return objects.new(result) if kind is list else result


@handles(dict)
def _dict(trace: Trace, source: Any = (), /, **more: Any) -> Any:
    if hasattr(type(source), "keys"):
        return objects.new(dict(objects.mapping(source), **more))
    pairs = (list(iteration.unpack(pair)) for pair in iteration.iterate(trace, source))
    return objects.new(dict(((objects.key(p[0]), *p[1:]) for p in pairs), **more))
