"""What can be done with a list whose length depends on an array. All else is refused."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Sequence
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.host.rows import refill
from dy2st.ir import widths
from dy2st.ir.arrays import cast, has_kind
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.kinds import integers
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.container_methods import EXTENDING
from dy2st.runtime.objects.indexed import Indexed
from dy2st.staging.array_types import scalar_type_of, type_of
from dy2st.staging.bounded_lists import Overflow, as_tail, computed_now, type_of_rows
from dy2st.staging.branches import raise_if
from dy2st.staging.columns import Parting, arrays_in, as_item, columns_of, mapped, row
from dy2st.staging.plans import Computed
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.rolling import choices
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip
from dy2st.values import operations
from dy2st.values.bounded_lists import BoundedList, BoundedRecords, tail_of
from dy2st.values.lazy import force, same
from dy2st.values.operations import DECLINED, Args, Kwargs, Operation, Rank
from dy2st.values.plain import NUMBERS, PLAIN, UNBOUND
from dy2st.values.scalars import (
    NumpyScalar,
    Scalar,
    as_count,
    as_index,
    as_number,
    size_as_number,
    staged,
)

_TABLE_LENGTH = 32


def refusal() -> Refusal:
    return Refusal(Reason.UNKNOWN_CONTENTS, "a list")


def _observe(trace: Trace, values: list[Any]) -> None:
    trace.journal.check(values)
    trace.journal.last_read[id(values)] = trace.journal.now()
    trace.shadows.guard_keys(values)


def store(trace: Trace, values: Any, tail: BoundedList, start: int = 0) -> None:
    trace.journal.before_write(values)
    trace.budget.operations += 1
    refill(values, [*list(values)[:start], tail])


def _by_column(
    trace: Trace, change: Callable[..., BoundedList], tail: BoundedList, items: Sequence[Any]
) -> BoundedList:
    """`change(tail, items)`, which for records is done to each of their parts."""

    def changed(tail: BoundedList, *items: Any) -> BoundedList:
        if not isinstance(tail, BoundedRecords):
            return change(tail, items)
        if not (found := columns_of([tail, *items])):
            raise refusal()
        return found[0]([changed(*column) for column in found[1]])

    parting = Parting(trace)
    result = changed(tail, *map(parting.of, items))
    parting.freeze()
    return result


def _widened(
    trace: Trace, tail: BoundedList, items: Sequence[Any], may_promote: bool = False
) -> tuple[BoundedList, list[Any]]:
    """The tail and some items, in one type."""
    if (found := type_of_rows([tail, *items], may_promote)) is None:
        raise refusal()
    kind = found.array
    arrays = [staged(computed_now(item)) for item in (tail.buffer, *items)]
    buffer, *rows = (cast(array, kind.dtype, kind.weak_type) for array in arrays)
    return BoundedList(buffer, tail.length, found.scalar, tail.grows), rows


def _on(tail: BoundedList, function: Callable[..., Any], *args: object) -> Any:
    """`function(tail.buffer, *args)`, at the width of the buffer."""
    return widths.compute_as([tail.buffer.dtype], function, tail.buffer, *args)


def _put(tail: BoundedList, buffer: jax.Array, item: jax.Array, position: Any) -> Any:
    return _on(tail, lambda _: lax.dynamic_update_index_in_dim(buffer, item, position, 0))


def _reordered(tail: BoundedList, places: jax.Array) -> Any:
    """Unlike a roll, this has XLA work out the place of each row, and not of each element."""
    return _on(tail, lambda items: jnp.take(items, places, 0, mode="clip"))


def _like(tail: BoundedList, buffer: Any, length: Any) -> BoundedList:
    buffer = cast(buffer, tail.buffer.dtype, tail.buffer.weak_type)
    return BoundedList(buffer, length, tail.items, tail.grows)


def whole(trace: Trace, values: list[Any], may_promote: bool = True) -> BoundedList:
    """All of a list's items as one tail. Those that stay in a list must not be promoted."""

    def prepend(tail: BoundedList, items: Sequence[Any]) -> BoundedList:
        tail, rows = _widened(trace, tail, items, may_promote)
        return _like(
            tail,
            _on(tail, lambda rest: jnp.concatenate([jnp.stack(rows), rest])),
            tail.length + len(rows),
        )

    _observe(trace, values)
    first: list[Any] = list(values)[:-1]
    tail: BoundedList = values[-1]
    return _by_column(trace, prepend, tail, first) if first else tail


def length(trace: Trace, values: list[Any]) -> Any:
    _observe(trace, values)
    if (size := values[-1].size_behind) is not None:
        return operations.binary("+", size, len(values) - 1)
    return as_count(values[-1].length + (len(values) - 1))


def _with_room(trace: Trace, tail: BoundedList, wanted: Any, most: int) -> Any:
    """The buffer, with room for `wanted` more items. Outside a loop, that is at most `most`."""
    buffer, capacity = tail.buffer, tail.buffer.shape[0]
    if not tail.grows:
        return _on(tail, jnp.pad, [(0, most), *[(0, 0)] * (buffer.ndim - 1)])
    raise_if(trace, tail.length + wanted > capacity, lambda: Overflow(capacity))
    return buffer


def append(trace: Trace, values: list[Any], item: Any) -> None:
    def extended(tail: BoundedList, items: Sequence[Any]) -> BoundedList:
        tail, [new] = _widened(trace, tail, items)
        buffer = _put(tail, _with_room(trace, tail, 1, 1), new, tail.length)
        length = tail.length + 1
        trace.merges.formulas[id(length)] = length, Computed(operator.add, (tail.length, 1))
        return _like(tail, buffer, length)

    store(trace, values, _by_column(trace, extended, values[-1], [item]), start=-1)


def extend(trace: Trace, values: list[Any], other: list[Any]) -> None:
    """By another list whose length depends on an array."""

    def extended(tail: BoundedList, others: Sequence[Any]) -> BoundedList:
        [more] = others
        if isinstance(more, BoundedRecords):
            raise refusal()
        tail, _ = _widened(trace, tail, [row(trace, more, 0)])
        buffer = _with_room(trace, tail, more.length, len(more.buffer))
        sources = jnp.arange(len(buffer)) - tail.length
        moved = _on(more, lambda items: items.at[sources].get(mode="clip"))
        buffer = filled(BoundedList(buffer, tail.length), cast(moved, buffer.dtype, weak=False))
        return _like(tail, buffer, tail.length + more.length)

    more = whole(trace, other, may_promote=False)
    store(trace, values, _by_column(trace, extended, values[-1], [more]), start=-1)


def insert(trace: Trace, values: list[Any], index: Any, item: Any) -> None:
    def inserted(tail: BoundedList, items: Sequence[Any]) -> BoundedList:
        tail, [new] = _widened(trace, tail, items)
        buffer, position = _with_room(trace, tail, 1, 1), _clipped(tail, index)
        places = jnp.arange(len(buffer))
        buffer = _reordered(BoundedList(buffer, position), places - (places > position))
        buffer = _put(tail, buffer, new, position)
        return _like(tail, buffer, tail.length + 1)

    store(
        trace, values, _by_column(trace, inserted, whole(trace, values, may_promote=False), [item])
    )


def pop(trace: Trace, values: list[Any], index: Any = -1) -> Any:
    tail, trace.notes.imitates_python = whole(trace, values, may_promote=False), True
    raise_if(trace, tail.length == 0, lambda: type(values)().pop())
    if type(index) is int and index == -1:
        store(trace, values, mapped(tail, lambda t: _like(t, t.buffer, t.length - 1)))
        return row(trace, tail, tail.length - 1)
    return _remove(trace, values, tail, _position(trace, tail, index, "pop index out of range"))


def _remove(trace: Trace, values: list[Any], tail: BoundedList, position: Any) -> Any:
    def shortened(part: BoundedList) -> BoundedList:
        places = jnp.arange(len(part.buffer))
        return _like(part, _reordered(part, places + (places >= position)), part.length - 1)

    store(trace, values, mapped(tail, shortened))
    if len(arrays_in(tail)[0].buffer) > trace.options.capacity:
        trace.merges.shifted[id(values)] = values
    return row(trace, tail, position)


def truncate(trace: Trace, values: list[Any], count: Any) -> None:
    tail = whole(trace, values, may_promote=False)
    store(trace, values, mapped(tail, lambda column: _like(column, column.buffer, as_index(count))))


def reverse(trace: Trace, values: list[Any]) -> None:
    tail = whole(trace, values, may_promote=False)
    store(trace, values, mapped(tail, lambda column: _sliced(column, slice(None, None, -1))))


def clear(trace: Trace, values: list[Any]) -> None:
    _observe(trace, values)
    trace.journal.before_write(values)
    values.clear()


def copy(trace: Trace, values: list[Any]) -> list[Any]:
    _observe(trace, values)
    trace.journal.register(result := values.copy())
    return result


def _integer(index: Any) -> Any:
    kind = type_of(index)
    if kind is None or kind.shape or kind.dtype.kind not in "iu":
        raise refusal()
    return as_index(index)


def _position(trace: Trace, tail: BoundedList, index: Any, message: str) -> Any:
    index = _integer(index)
    raise_if(trace, (index >= tail.length) | (index < -tail.length), lambda: IndexError(message))
    return jnp.where(index < 0, index + tail.length, index)


def get_item(trace: Trace, values: list[Any], index: Any) -> Any:
    if type(index) is int and 0 <= index < len(values) - 1:
        _observe(trace, values)
        return force(values[index])
    tail = whole(trace, values, may_promote=not isinstance(index, slice))
    if isinstance(index, slice):
        type(values)()[:]  # A deque has no slices.
        trace.journal.register(result := [mapped(tail, lambda t: _sliced(t, index))])
        return result
    return row(
        trace, tail, _position(trace, tail, index, f"{type(values).__name__} index out of range")
    )


def _clipped(tail: BoundedList, index: Any) -> Any:
    index = _integer(index)
    return jnp.clip(jnp.where(index < 0, index + tail.length, index), 0, tail.length)


def _sliced(tail: BoundedList, part: slice) -> BoundedList:
    if type(part.step) is int and part.step == -1 and part.start is None and part.stop is None:
        return _like(
            tail, _on(tail, lambda items: jnp.roll(items[::-1], tail.length, 0)), tail.length
        )
    if part.step is not None:
        raise refusal()
    start = _clipped(tail, 0 if part.start is None else part.start)
    stop = tail.length if part.stop is None else _clipped(tail, part.stop)
    buffer = _reordered(tail, jnp.arange(len(tail.buffer)) + start)
    return _like(tail, buffer, jnp.maximum(stop - start, 0))


def set_item(trace: Trace, values: list[Any], index: Any, item: Any) -> None:
    """Assign an item, or with `UNBOUND`, delete it."""
    tail = whole(trace, values, may_promote=False)
    what = "list assignment" if type(values) is list else "deque"
    position = _position(trace, tail, index, f"{what} index out of range")
    if item is UNBOUND:
        _remove(trace, values, tail, position)
        return

    def changed(part: BoundedList, items: Sequence[Any]) -> BoundedList:
        part, [new] = _widened(trace, part, items)
        buffer = _put(part, part.buffer, new, position)
        return _like(part, buffer, part.length)

    store(trace, values, _by_column(trace, changed, tail, [item]))


def filled(tail: BoundedList, fill: Any) -> Any:
    """The buffer, with `fill` past the list's end."""
    is_item = lax.broadcasted_iota(np.int32, tail.buffer.shape, 0) < tail.length
    return _on(tail, lambda items: jnp.where(is_item, items, fill))


def scalars(trace: Trace, values: list[Any]) -> BoundedList:
    if (tail := whole(trace, values)).buffer.ndim != 1:
        raise refusal()
    return tail


def total(trace: Trace, values: list[Any]) -> Any:
    tail = whole(trace, values)
    kind, items = tail.items and tail.items.eager_type, filled(tail, tail.buffer.dtype.type(0))
    if kind is bool:
        return as_count(items.sum())
    if kind is int:
        estimate = widths.compute(lambda: items.astype(float).sum())
        integers.check_estimate(trace, estimate)
    if kind in NUMBERS:
        return as_number(widths.compute(items.sum, 0, np.dtype(kind)))
    if tail.buffer.dtype == bool and kind and items.ndim > 1:
        raise refusal()
    if tail.buffer.dtype == bool and kind:
        return NumpyScalar(widths.compute(items.sum, 0, np.int64), np.dtype(np.int64))
    if tail.buffer.dtype == bool:
        return cast(trues := items.sum(0), trues.dtype, weak=True)
    return as_item(trace, tail, _on(tail, lambda _: items.sum(0, items.dtype)))


def extreme(trace: Trace, which: Any, values: list[Any]) -> Any:
    """Python never moves on to a NaN, nor away from one."""
    tail = scalars(trace, values)
    items = filled(tail, _on(tail, operator.itemgetter(0)))
    find = jnp.nanargmin if which is min else jnp.nanargmax
    best = _on(tail, lambda _: jnp.where(jnp.isnan(items[0]), 0, find(items)))
    return row(trace, tail, as_index(best))


def matches(trace: Trace, values: list[Any], item: Any) -> Any:
    """For each row, whether it is an item that equals `item`.

    Python also finds a NaN if it is the very same object, which only Python can tell.
    """

    def equal(tail: BoundedList, wanted: Any) -> Any:
        if isinstance(tail, BoundedRecords):
            is_by_value = issubclass(tail.eager_type, tuple | list | dict) or all(
                type(option) in PLAIN for option in getattr(tail, "by_tag", {0: tail}).values()
            )
            if not (is_by_value and (found := columns_of([tail, wanted]))):
                raise refusal()
            return functools.reduce(operator.and_, [equal(*column) for column in found[1]])
        tail, [wanted] = _widened(trace, tail, [wanted], may_promote=True)
        if tail.buffer.ndim != 1:
            raise refusal()
        if jnp.issubdtype(tail.buffer.dtype, jnp.inexact):
            are_nans = _on(tail, lambda rows, one: (rows != rows) & (one != one), wanted)
            is_open = filled(BoundedList(are_nans, tail.length), False).any()
            redo_in_python_if(trace, is_open, "looks for a NaN among others")
        return _on(tail, operator.eq, wanted)

    tail = whole(trace, values)
    return filled(BoundedList(equal(tail, Parting(trace).of(item)), tail.length), False)


def contains(trace: Trace, values: list[Any], item: Any) -> Any:
    return as_number(matches(trace, values, item).any(), bool)


def index(trace: Trace, values: list[Any], item: Any) -> Any:
    found = matches(trace, values, item)
    redo_in_python_if(trace, ~found.any(), "looks for an item that is not in the list")
    return as_count(found.argmax())


def remove(trace: Trace, values: list[Any], item: Any) -> None:
    set_item(trace, values, index(trace, values, item), UNBOUND)


def count(trace: Trace, values: list[Any], item: Any) -> Any:
    return as_count(matches(trace, values, item).sum())


_METHODS: dict[tuple[str, int], Callable[..., Any]] = {
    ("append", 1): append,
    ("clear", 0): clear,
    ("copy", 0): copy,
    ("count", 1): count,
    ("index", 1): index,
    ("remove", 1): remove,
    ("insert", 2): insert,
    ("pop", 0): pop,
    ("pop", 1): pop,
    ("reverse", 0): reverse,
}
"""By name and number of arguments."""


class _Items(Indexed):
    """A bounded list, which must not change while a loop goes through it."""

    def __init__(self, trace: Trace, values: list[Any]) -> None:
        self.trace, self.values, self.items = trace, values, values.copy()
        self.count = size_as_number(length(trace, values))

    def at(self, position: Any) -> Any:
        if len(self.values) != len(self.items) or not all(map(same, self.values, self.items)):
            raise Refusal(Reason.UNKNOWN_CONTENTS, "a list that changes during its own loop")
        return row(self.trace, whole(self.trace, self.values), as_index(position))


def _if_bounded(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda trace, values, *rest: (
        DECLINED if tail_of(values) is None else rule(trace, values, *rest)
    )


_RULES: dict[Operation[..., Any], Callable[..., Any]] = {
    operations.get_item: lambda trace, values, index: get_item(
        trace, values, size_as_number(index)
    ),
    operations.set_item: set_item,
    operations.contains: contains,
    operations.length: length,
    operations.by_position: _Items,
    operations.truth: lambda trace, values: operations.truth(length(trace, values)),
}
for _operation, _rule in _RULES.items():
    _operation.rule((list, deque), Rank.BOUNDED)(_if_bounded(_rule))


def _is_staged_place(index: Any) -> bool:
    if isinstance(index, ExactPerTrip):
        is_long = math.prod(axis.size for axis in index.axes) >= _TABLE_LENGTH
        return is_long and type(index.sample) is int
    is_staged = isinstance(index, Tracer | Scalar) and not staged(index).shape
    return is_staged and has_kind(staged(index), "iu")


def _as_table(trace: Trace, values: list[Any], index: Any, *new: Any) -> list[Any] | None:
    """A long list of like numbers as a tail, whose items are picked without a branch for each."""
    is_long = type(values) is list and len(values) >= _TABLE_LENGTH and tail_of(values) is None
    if not is_long or not _is_staged_place(index):
        return None
    items = list(operations.iterate(values))
    if isinstance(index, ExactPerTrip) and not new and all(type(item) in PLAIN for item in items):
        return None  # Python can look these up for each trip.
    kinds = {(kind := scalar_type_of(item)) and kind.eager_type for item in (*items, *new)}
    is_alike = len(kinds) == 1 and None not in kinds
    tail = as_tail(trace, items) if is_alike else None
    return None if tail is None or tail.buffer.ndim != 1 else tracking.new([tail])


@operations.get_item.rule(list, Rank.BOUNDED)
def _read_table(trace: Trace, values: list[Any], index: Any) -> Any:
    table = _as_table(trace, values, index)
    return get_item(trace, table, index) if table else DECLINED


@operations.set_item.rule(list, Rank.BOUNDED)
def _write_table(trace: Trace, values: list[Any], index: Any, item: Any) -> Any:
    """A tail can do less than a list. If that is refused later, the trace starts again without."""
    if not (choices().may_lift and (table := _as_table(trace, values, index, item))):
        return DECLINED
    choices().has_lifted = True
    store(trace, values, table[0])
    return set_item(trace, values, index, item)


@operations.binary.rule(list, Rank.BOUNDED)
def _concatenate(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    is_bounded = tail_of(left) is not None or tail_of(right) is not None
    if not (symbol == "+" and is_bounded and type(left) is type(right)):
        return DECLINED
    return operations.binary("+=", copy(trace, left), right)


@operations.call.rule((MethodDescriptorType, WrapperDescriptorType), Rank.BOUNDED)
def _call_method(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not args or type(values := args[0]) is not list or kwargs:
        return DECLINED
    name, given = function.__name__, args[1:]
    if tail_of(values) is not None and (method := _METHODS.get((name, len(given)))):
        return method(trace, values, *given)
    if name not in EXTENDING or len(given) != 1 or all(tail_of(v) is None for v in args):
        return DECLINED
    if tail_of(values) is None:
        tracking.touch(trace, values)
        trace.journal.before_write(values)
        values.extend(copy(trace, given[0]))
    elif tail_of(given[0]) is not None:
        extend(trace, values, given[0])
    else:
        for item in list(operations.iterate(given[0])):
            append(trace, values, item)
    return values if name == "__iadd__" else None
