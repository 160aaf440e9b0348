"""Integers of any kind as sizes, so that they can bound a slice or be part of a shape."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from dy2st.host.expressions import Aspect, Code
from dy2st.ir.arrays import has_kind
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.primitives.bounded import length
from dy2st.ir.sizes import indices
from dy2st.ir.sizes.book import FAR
from dy2st.ir.sizes.indices import Masked, Span
from dy2st.ir.sizes.polynomials import Unknown
from dy2st.ir.sizes.size import Dim, Size, is_at_least_zero, is_bounded, is_known_on_host, room
from dy2st.runtime.objects import tracking
from dy2st.staging.bounded_lists import Overflow
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, apply_exactly, int_bounds
from dy2st.state.call_values import ExactPerCall
from dy2st.state.lengths import rounded_up
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray, NumpyBuffer, lone_integer
from dy2st.values.scalars import Exact, FreeSize, Scalar, with_free_sizes

T = TypeVar("T")

_EXACT_ON_SIZES: dict[Callable[..., Any], Callable[..., Dim]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.neg: operator.neg,
    operator.index: lambda size: size,
    int: lambda size: size,
    np.int64: lambda size: size,
}


def is_traced_integer(value: object) -> bool:
    """Whether it is one integer that is not fixed, and no size yet."""
    if isinstance(value, Exact | Scalar):
        return value.eager_type is int or issubclass(value.eager_type, np.integer)
    return isinstance(value, Tracer) and not value.shape and has_kind(value, "iu")


def as_size(trace: Trace, value: object) -> Any:
    """A `FreeSize`, or an `int` if it turns out fixed. What is no traced integer stays as it is."""
    value = force(value)
    return with_free_sizes(_dim(trace, value)) if is_traced_integer(value) else value


def _dim(trace: Trace, value: Any) -> Dim:
    if isinstance(value, int | np.integer):
        return int(value)
    if not isinstance(value, ExactPerTrip | ExactPerCall):
        return trace.sizes.size_of(value.array if isinstance(value, Scalar) else value)
    is_integers = all(type(arg) is int or is_traced_integer(arg) for arg in value.args)
    if is_integers and value.function in _EXACT_ON_SIZES:
        size = _EXACT_ON_SIZES[value.function](*(_dim(trace, arg) for arg in value.args))
        if type(size) is not Size or _is_small(size):
            return size
    return _per_trip(trace, value) if isinstance(value, ExactPerTrip) else _per_call(trace, value)


def _is_small(size: Size) -> bool:
    """Whether 32 bits hold it. What the host knows is checked on each call."""
    if is_known_on_host(size.polynomial):
        return bool(-FAR <= size <= FAR)
    return max(-size.polynomial.low, size.polynomial.high) < 4 * FAR


def _per_trip(trace: Trace, value: ExactPerTrip) -> Dim:
    axis = value.axes[0]
    if value.function is None and isinstance(trips := value.args[0], range) and value.bounds:
        position = trace.sizes.size_of(axis.position, (0, axis.size - 1))
        return trips.start + trips.step * trace.sizes.following_an_index(position)
    bounds = int_bounds(value)

    def make() -> Dim:
        return trace.sizes.following_an_index(trace.sizes.size_of(value.staged(), bounds))

    return trace.sizes.remembered(id(value), make, value)


def _per_call(trace: Trace, value: ExactPerCall) -> Dim:
    if not -FAR <= value.sample <= FAR:
        return int(value.concrete())
    low, high = (0, FAR) if value.sample >= 0 else (-FAR, -1)
    code = Code("{} <= {} <= {}", low, value.source, high)
    trace.shadows.reads.guard(code, value.source.label, Aspect.VALUE)
    return trace.lengths.size_for(value, low, high)


def measured_index(trace: Trace, array: Any, index: Any) -> tuple[Any, ...] | None:
    """The index with its slices and masks measured, or None if it has nothing to do with sizes."""
    given = [force(part) for part in (index if type(index) is tuple else (index,))]
    arrays = [part.data if isinstance(part, NumpyArray) else part for part in given]
    is_plain = not any(isinstance(x, Tracer) and is_bounded(x.shape) for x in (array, *arrays))
    parts = list(given)
    for at, (part, axis) in enumerate(indices.with_axes(array.ndim, arrays) or ()):
        if type(part) is slice or (indices.is_mask(part) and isinstance(part, Tracer)):
            new = indices.measured(trace.sizes, _with_sizes(trace, part), array.shape[axis])
            if type(new) in (Span, Masked):
                parts[at] = type(new)(*map(with_free_sizes, new))
            elif type(new) is not slice:
                parts[at] = tracking.new(NumpyBuffer(new, new.dtype))
            elif _has_folded(part, new):
                parts[at] = slice(*map(with_free_sizes, (new.start, new.stop, new.step)))
    return None if is_plain and all(map(operator.is_, parts, given)) else tuple(parts)


def _with_sizes(trace: Trace, part: Any) -> Any:
    if type(part) is not slice:
        return part
    part = slice(*map(lone_integer, (part.start, part.stop, part.step)))
    start, stop = (dim_of(trace, end) for end in (part.start, part.stop))
    if part.step is None and (gap := _gap(trace, force(part.start), force(part.stop))) is not None:
        stop = start + gap
    return slice(start, stop, part.step.concrete() if isinstance(part.step, Exact) else part.step)


def _gap(trace: Trace, start: object, stop: object) -> Dim | None:
    """The width of a window such as `max(i - 2, 0) : i + 3`, which its ends' ranges do not tell."""
    if not (isinstance(start, ExactPerTrip) and isinstance(stop, ExactPerTrip)):
        return None
    ranges = int_bounds(start), int_bounds(stop)
    are_places = all(ends and 0 <= ends[0] and ends[1] <= FAR for ends in ranges)
    if not are_places or start.axes != stop.axes or (start.bounds and stop.bounds):
        return None

    def make() -> Dim:
        gap = apply_exactly(_distance, [start, stop])
        return gap if type(gap) is int else _per_trip(trace, gap)

    key = "gap", start.axes, tuple(map(_distance, start.table(), stop.table()))
    return trace.sizes.remembered(key, make)


def _distance(start: int, stop: int) -> int:
    return max(stop - start, 0)


def dim_of(trace: Trace, value: object) -> Dim:
    """`as_size`, as it stands in a shape."""
    size = as_size(trace, value)
    return size.size if isinstance(size, FreeSize) else size


def _has_folded(given: Any, sized: slice) -> bool:
    """Whether a traced bound has turned out to be a constant."""
    pairs = (given.start, sized.start), (given.stop, sized.stop)
    return any(is_traced_integer(old) and type(new) is int for old, new in pairs)


def _is_run_time_size(value: object) -> bool:
    return isinstance(value, FreeSize) and type(value.size) is Size


def sized_range(trace: Trace, args: tuple[Any, ...]) -> tuple[Any, Any, int] | None:
    """For `arange`: its first number, how many there are and their step, unless all are fixed.

    Only the count needs room, however far from 0 the numbers are.
    """
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1, 1, 1)[:3]
    unfixed = [is_traced_integer(end) or _is_run_time_size(end) for end in (start, stop)]
    is_integers = all(u or type(end) is int for u, end in zip(unfixed, (start, stop), strict=True))
    if args[3:] or not (any(unfixed) and is_integers and type(step) is int and step):
        return None
    first, last = (dim_of(trace, end) for end in (start, stop))
    count, rooms = -((first - last) * (step // abs(step)) // abs(step)), Rooms(trace)
    count = rooms.limited(with_free_sizes(jax.core.max_dim(count, 0)))
    rooms.check()
    return with_free_sizes(first), count, step


def noted(trace: Trace, result: T, *operands: object) -> T:
    """Record, for `explain`, each axis of the result whose size is new."""
    known = {u for x in operands if isinstance(x, Tracer) for u in _unknowns(*x.shape)}
    first = next(iter(result), None) if isinstance(result, tuple) else result
    array = first.data if isinstance(first, NumpyBuffer) else first
    for axis, size in enumerate(array.shape if isinstance(array, Tracer) else ()):
        if new := _unknowns(size) - known:
            cause = "a loop's index" if new <= trace.sizes.indices else "an array"
            cause = "a Python number that changes" if is_known_on_host(size.polynomial) else cause
            trace.note(f"axis {axis} is bounded by {room(size)}: {cause} decides its size")
    return result


def _unknowns(*sizes: Dim) -> set[Unknown]:
    return {u for size in sizes if type(size) is Size for u in size.polynomial.unknowns}


class Rooms:
    """Gives room to sizes that have no natural bound, so that they can be used as shapes."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._guessed: list[tuple[Size, int]] = []

    def limited(self, value: Any) -> Any:
        size = value.size if isinstance(value, FreeSize) else None
        if type(size) is not Size or size.polynomial.high < FAR // 2:
            return value
        if is_known_on_host(size.polynomial):
            most = rounded_up(size.polynomial.original.evaluate(lambda unknown: unknown.sample))
            is_at_least_zero(size.polynomial * -1 + most)  # Asking makes it a guard.
        else:
            most = self.trace.options.capacity
            self._guessed.append((size, most))
        return with_free_sizes(jax.core.min_dim(size, most))

    def check(self) -> None:
        """Stage the end of the call, to be made again with more room, if a guess is too small."""
        for size, most in self._guessed:
            raise_if(self.trace, length(size) > most, lambda most=most: Overflow(most))  # type: ignore[misc]
