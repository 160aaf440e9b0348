"""`range` with bounds that are not fixed."""

import operator
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.kinds import integers
from dy2st.runtime.objects import probes
from dy2st.runtime.objects.indexed import Range
from dy2st.staging.branches import raise_if
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.staging.trips import apply_exactly, at_least_zero
from dy2st.values import operations
from dy2st.values.bounds import INT32, Bounds, hull
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.ranges import StagedRange
from dy2st.values.scalars import (
    FreeSize,
    Number,
    as_index,
    as_scalar,
    size_as_number,
    staged,
)


@handles(range)
def _range(trace: Trace, /, *args: Any) -> Any:
    bounds = [operations.convert(operator.index, size_as_number(arg)) for arg in args]
    if not 0 < len(bounds) < 4 or all(type(bound) is int for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(step, Number):
        is_zero = operations.truth(operations.binary("==", step, 0))
        raise_if(trace, is_zero, lambda: ValueError("range() arg 3 must not be zero"))
    if not any(isinstance(bound, Number) for bound in bounds):
        count = _exact_count(start, stop, step)
    elif (size := _free_length(args)) is not None:
        count = size_as_number(size)
    else:
        range(0, 1, probes.example(trace, step))
        count = _count(trace, *map(as_scalar, (start, stop, step)))
    return StagedRange(start, stop, step, count)


def _exact_count(start: Any, stop: Any, step: Any) -> Any:
    """As arithmetic where it can be, from which the passes prove bounds checks needless."""
    if type(step) is not int or step not in (1, -1):
        return apply_exactly(lambda *bounds: len(range(*bounds)), [start, stop, step])
    span = apply_exactly(operator.sub, [stop, start] if step == 1 else [start, stop])
    return apply_exactly(at_least_zero, [span])


def _count(trace: Trace, start: Any, stop: Any, step: Any) -> Number:
    """A staged loop counts its trips in 32 bits."""
    if type(step) is int and step in (1, -1):
        trips = stop - start if step == 1 else start - stop
    else:
        trips = -((start - stop) // step)
    if not (trips.bounds.suits_jax or trips.bounds.ends[1] <= INT32.high):
        is_long = integers.compare(">", trips, INT32.high)
        redo_in_python_if(trace, is_long, f"makes a range of more than {INT32.high} items")
    return Number(
        jnp.maximum(as_index(trips), 0), Bounds(0, min(max(trips.bounds.ends[1], 0), INT32.high))
    )


class _Items(Range):
    """The items of a range lie between its ends, so computing them needs no check."""

    def __init__(self, value: StagedRange) -> None:
        super().__init__(value.start, value.step, value.count)
        self.stop = value.stop

    def at(self, position: Any) -> Any:
        if not isinstance(position, Number):
            return super().at(position)
        start, stop, step = map(as_scalar, (self.start, self.stop, self.step))
        first, last, stride = map(integers.bounds_of, (start, stop, step))
        bounds = hull([first, last])
        if stride.ends[0] > 0:
            bounds = Bounds(first.low, max(last.high - 1, first.low), last.rises, first.falls)
        offset, base, unit = (
            cast(staged(v), bounds.dtype, weak=False) for v in (position, start, step)
        )
        return Number(widths.compute_as([bounds.dtype], lambda: base + offset * unit), bounds)


def _free_length(bounds: tuple[Any, ...]) -> FreeSize | None:
    """The length of a range as a free size, if it is one and never 0."""
    if bounds[2:] or not all(type(bound) in (int, FreeSize) for bound in bounds):
        return None
    size = operations.binary("-", bounds[1], bounds[0]) if bounds[1:] else bounds[0]
    return size if isinstance(size, FreeSize) and size.is_positive else None


@operations.by_position.rule(StagedRange, Rank.NUMBER)
def _by_position(trace: Trace, value: StagedRange) -> Range:
    return _Items(value)


@operations.iterate.rule(StagedRange, Rank.NUMBER)
def _iterate(trace: Trace, value: StagedRange) -> Iterator[Any]:
    return iter(_by_position(trace, value))


@operations.length.rule(StagedRange, Rank.NUMBER)
def _length(trace: Trace, value: StagedRange) -> Any:
    return value.count


@operations.truth.rule(StagedRange, Rank.NUMBER)
def _truth(trace: Trace, value: StagedRange) -> Any:
    return operations.truth(value.count)


@operations.get_attribute.rule(StagedRange, Rank.NUMBER)
def _get_attribute(trace: Trace, value: StagedRange, name: str) -> Any:
    return getattr(value, name) if name in ("start", "stop", "step") else DECLINED
