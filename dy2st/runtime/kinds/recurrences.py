"""The operations on a list that a rolled loop can follow. See `staging/recurrences.py`."""

import functools
from typing import Any

from dy2st.runtime.objects import tracking
from dy2st.staging.recurrences import Recurrence, Recurrences
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, int_bounds
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.plain import PLAIN, UNBOUND


def _parts(index: Any) -> tuple[Any, ...]:
    parts = (index.start, index.stop, index.step) if type(index) is slice else ()
    return tuple(part for part in parts if part is not None) if parts else (index,)


def _follows_the_loop(index: Any) -> bool:
    return any(isinstance(part, ExactPerTrip) for part in _parts(index))


def _recurrence(trace: Trace, values: Any, index: Any = 0) -> Recurrence | None:
    loop = next((region for region in trace.regions() if region.position is not None), None)
    if type(values) is not list or not loop or not isinstance(loop.recurrences, Recurrences):
        return None
    axes = (loop.recurrences.axis,)
    is_known = all(
        type(part) is int or (type(part) is ExactPerTrip and part.axes == axes and int_bounds(part))
        for part in _parts(index)
    )
    return loop.recurrences.of(values) if is_known else None


def _taken(result: Any, index: Any) -> Any:
    return tracking.new(result) if type(index) is slice else force(result)


@operations.get_item.rule(list, Rank.BOUNDED + 2)
def _read(trace: Trace, values: list[Any], index: Any) -> Any:
    if not (recurrence := _recurrence(trace, values, index)):
        return DECLINED
    if recurrence.places:
        return _taken(recurrence.read(index), index)
    if recurrence.stores:
        return _taken(recurrence.guess(index), index)
    return DECLINED if _follows_the_loop(index) else _taken(values[index], index)


@operations.get_item.rule(list, Rank.OBJECT + 1)
def _read_rather_than_unroll(trace: Trace, values: list[Any], index: Any) -> Any:
    if not (_follows_the_loop(index) and (recurrence := _recurrence(trace, values, index))):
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
    return recurrence.length() if (recurrence := _recurrence(trace, values)) else DECLINED


@operations.truth.rule(list, Rank.BOUNDED + 2)
def _truth(trace: Trace, values: list[Any]) -> Any:
    length = _length(trace, values)
    return DECLINED if length is DECLINED else operations.truth(length)
