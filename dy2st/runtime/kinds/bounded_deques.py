"""The methods of a deque whose length depends on an array. It is kept as such a list is."""

import functools
from collections import deque
from collections.abc import Callable
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import widths
from dy2st.runtime.kinds import bounded_lists
from dy2st.runtime.kinds.joins import JOINERS
from dy2st.runtime.objects import tracking
from dy2st.staging.bounded_lists import as_tail
from dy2st.staging.columns import mapped
from dy2st.staging.trace import Trace
from dy2st.state.provenance import package_of
from dy2st.values import operations
from dy2st.values.bounded_lists import BoundedList, tail_of
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.scalars import as_count


def _changing(change: Callable[..., object], keeps_end: bool) -> Callable[..., None]:
    """Make a change to the items as a list, and then drop those past `maxlen`."""

    def method(trace: Trace, values: deque[Any], *args: Any) -> None:
        trace.journal.check(values)
        trace.shadows.guard_keys(values)
        items = tracking.new(list(values))
        change(items, *args)
        if values.maxlen is not None:
            length = bounded_lists.whole(trace, items, may_promote=False).length
            start = as_count(jnp.maximum(length - values.maxlen, 0)) if keeps_end else 0
            items = operations.get_item(items, slice(start, None if keeps_end else values.maxlen))
        if (tail := as_tail(trace, items, may_mix=True)) is None:
            raise bounded_lists.refusal()
        bounded_lists.store(trace, values, mapped(tail, functools.partial(_cut, values.maxlen)))

    return method


def _cut(room: int | None, column: BoundedList) -> BoundedList:
    """A buffer that does not grow was padded for the new items, which would go on for ever."""
    if not room or column.grows or len(column.buffer) <= room:
        return column
    buffer = widths.compute_as([column.buffer.dtype], lax.slice_in_dim, column.buffer, 0, room)
    return BoundedList(buffer, column.length, column.items)


def _by_list(method: Any, *first: object) -> Callable[..., object]:
    return lambda items, last: operations.call(method, (items, *first, last), {})


_METHODS: dict[tuple[str, int], Callable[..., Any]] = {
    ("append", 1): _changing(_by_list(list.append), keeps_end=True),
    ("appendleft", 1): _changing(_by_list(list.insert, 0), keeps_end=False),
    ("extend", 1): _changing(_by_list(list.extend), keeps_end=True),
    ("popleft", 0): lambda trace, values: bounded_lists.pop(trace, values, 0),
    ("pop", 0): bounded_lists.pop,
    ("clear", 0): bounded_lists.clear,
    ("copy", 0): bounded_lists.copy,
    ("count", 1): bounded_lists.count,
    ("index", 1): bounded_lists.index,
    ("remove", 1): bounded_lists.remove,
    ("reverse", 0): bounded_lists.reverse,
}


@operations.call.rule((MethodDescriptorType, WrapperDescriptorType), Rank.BOUNDED)
def _call_method(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not args or type(args[0]) is not deque or kwargs:
        return DECLINED
    name = function.__name__
    if all(tail_of(value) is None for value in (args if name == "extend" else args[:1])):
        return DECLINED
    if not (method := _METHODS.get((name, len(args) - 1))):
        raise bounded_lists.refusal()
    return method(trace, *args)


@operations.call_with.rule((list, deque), Rank.BOUNDED - 1)
def _as_arrays(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """NumPy makes an array of a list or a deque before it computes with it."""
    if package_of(function) != "numpy" or all(tail_of(value) is None for value in args):
        return DECLINED
    if type(args[0]) is deque and tail_of(args[0]) is not None:
        return operations.call(function, (operations.call(list, args[:1], {}), *args[1:]), kwargs)
    if function in (*JOINERS, np.vstack, np.hstack, np.dstack, np.column_stack, np.block):
        return DECLINED
    arrays = (v if tail_of(v) is None else operations.call(np.array, (v,), {}) for v in args)
    return operations.call(function, tuple(arrays), kwargs)
