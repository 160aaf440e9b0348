"""The operations on a list that a rolled loop can follow. See `staging/recurrences.py`."""

import functools
from typing import Any

from dy2st.runtime.objects import tracking
from dy2st.staging.recurrences import Recurrence, Recurrences
from dy2st.staging.trace import Trace
from dy2st.staging.trips import Axis, ExactPerTrip, int_bounds
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.plain import PLAIN, UNBOUND


def _parts(index: Any) -> tuple[Any, ...]:
    parts = (index.start, index.stop, index.step) if type(index) is slice else ()
    return tuple(part for part in parts if part is not None) if parts else (index,)


def _follows_the_loop(index: Any) -> bool:
    return any(isinstance(part, ExactPerTrip) for part in _parts(index))


def _recurrence(trace: Trace, values: Any, index: Any, outer: bool = False) -> Recurrence | None:
    """That of the innermost loop. If `outer`, the index may be that of a loop around it."""
    bounds = int_bounds(index) if outer and type(index) is ExactPerTrip else None
    for region in trace.regions():
        loop = region.recurrences
        if isinstance(loop, Recurrences) and all(_is_known(p, loop.axis) for p in _parts(index)):
            return loop.of(values)
        may_pass = bounds and bounds[0] >= 0 and id(values) not in region.start.saved
        if region.position is not None and not may_pass:
            break
    return None


def _is_known(index: Any, axis: Axis) -> bool:
    is_along = type(index) is ExactPerTrip and index.axes == (axis,)
    return type(index) is int or bool(is_along and int_bounds(index))


def _taken(result: Any, index: Any) -> Any:
    return tracking.new(result) if type(index) is slice else force(result)


@operations.get_item.rule(list, Rank.BOUNDED + 2)
def _read(trace: Trace, values: list[Any], index: Any) -> Any:
    if not (recurrence := _recurrence(trace, values, index, outer=True)):
        return DECLINED
    if recurrence.places:
        return _taken(recurrence.read(index), index)
    if recurrence.stores:
        return _taken(recurrence.guess(index), index)
    return DECLINED if _follows_the_loop(index) else _taken(values[index], index)


@operations.get_item.rule(list, Rank.OBJECT + 1)
def _read_rather_than_unroll(trace: Trace, values: list[Any], index: Any) -> Any:
    recurrence = _recurrence(trace, values, index, outer=True) if _follows_the_loop(index) else None
    if not recurrence:
        return DECLINED
    bounds = int_bounds(index)
    is_inside = bounds and -len(values) <= bounds[0] and bounds[1] < len(values)
    if is_inside and all(type(value) in PLAIN for value in values):
        return DECLINED
    return _taken(recurrence.guess(index), index)


def _write(has_started: bool, trace: Trace, values: list[Any], index: Any, item: Any) -> Any:
    is_item = isinstance(index, ExactPerTrip) and item is not UNBOUND
    recurrence = _recurrence(trace, values, index) if is_item else None
    if not recurrence or bool(recurrence.stores) != has_started:
        return DECLINED
    return recurrence.write(index, item)


# A long list of Python numbers is better off as one table, which a loop around can carry.
operations.set_item.rule(list, Rank.OBJECT + 1)(functools.partial(_write, False))
operations.set_item.rule(list, Rank.BOUNDED + 2)(functools.partial(_write, True))


@operations.length.rule(list, Rank.BOUNDED + 2)
def _length(trace: Trace, values: list[Any]) -> Any:
    return recurrence.length() if (recurrence := _recurrence(trace, values, 0)) else DECLINED


@operations.truth.rule(list, Rank.BOUNDED + 2)
def _truth(trace: Trace, values: list[Any]) -> Any:
    length = _length(trace, values)
    return DECLINED if length is DECLINED else operations.truth(length)
