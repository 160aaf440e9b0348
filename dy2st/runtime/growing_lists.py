"""What can be done with a list whose length depends on an array. All else is refused."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import cast
from dy2st.runtime import numbers
from dy2st.staging.array_types import flavour_of, type_of
from dy2st.staging.branches import raise_if
from dy2st.staging.tails import Overflow, columns_of, common_type
from dy2st.staging.trace import Trace
from dy2st.state.stand_ins import UNBOUND, Tail, TupleTail, force


def refusal() -> Refusal:
    return Refusal(Reason.UNKNOWN_CONTENTS, "a list")


def _observe(trace: Trace, values: list[Any]) -> None:
    trace.journal.check(values)
    trace.shadows.guard_keys(values)


def _store(trace: Trace, values: list[Any], tail: Tail, start: int = 0) -> None:
    trace.journal.before_write(values)
    trace.operations += 1
    values[start:] = [tail]


def _by_column(change: Callable[..., Tail], tail: Tail, items: Sequence[Any] = ()) -> Tail:
    """`change(tail, items)`, which for tuples is done to each of their parts."""
    if not isinstance(tail, TupleTail):
        return change(tail, items)
    if not (found := columns_of([tail, *items])):
        raise refusal()
    return TupleTail(tail.kind, [_by_column(change, first, rest) for first, *rest in found[1]])


def _widened(
    trace: Trace, tail: Tail, items: Sequence[Any], may_promote: bool = False
) -> tuple[Tail, list[Any]]:
    """The tail and some items, in one type."""
    if (kind := common_type([tail, *items], may_promote)) is None:
        raise refusal()
    is_alike = all(flavour_of(trace, item) is tail.flavour for item in items)
    buffer, *rows = (
        cast(numbers.staged(part), kind.dtype, kind.weak_type) for part in (tail.buffer, *items)
    )
    return Tail(buffer, tail.length, tail.flavour if is_alike else None, tail.grows), rows


def _like(tail: Tail, buffer: Any, length: Any) -> Tail:
    buffer = cast(buffer, tail.buffer.dtype, tail.buffer.weak_type)
    return Tail(buffer, length, tail.flavour, tail.grows)


def whole(trace: Trace, values: list[Any], may_promote: bool = True) -> Tail:
    """All of a list's items as one tail. Those that stay in a list must not be promoted."""

    def prepend(tail: Tail, items: Sequence[Any]) -> Tail:
        tail, rows = _widened(trace, tail, items, may_promote)
        return _like(tail, jnp.concatenate([jnp.stack(rows), tail.buffer]), tail.length + len(rows))

    _observe(trace, values)
    first: list[Any] = [force(item) for item in values[:-1]]
    tail: Tail = values[-1]
    return _by_column(prepend, tail, first) if first else tail


def length(trace: Trace, values: list[Any]) -> Any:
    _observe(trace, values)
    if (size := trace.size_behind(values[-1].length)) is not None:
        return size + (len(values) - 1)
    return numbers.as_number(trace, values[-1].length + (len(values) - 1), int)


def _with_room(trace: Trace, tail: Tail, wanted: Any, most: int) -> Any:
    """The buffer, with room for `wanted` more items. Outside a loop, that is at most `most`."""
    buffer, capacity = tail.buffer, tail.buffer.shape[0]
    if not tail.grows:
        return jnp.concatenate([buffer, jnp.zeros((most, *buffer.shape[1:]), buffer.dtype)])
    raise_if(trace, tail.length + wanted > capacity, lambda: Overflow(capacity))
    return buffer


def append(trace: Trace, values: list[Any], item: Any) -> None:
    def extended(tail: Tail, items: Sequence[Any]) -> Tail:
        tail, [new] = _widened(trace, tail, items)
        buffer = lax.dynamic_update_index_in_dim(_with_room(trace, tail, 1, 1), new, tail.length, 0)
        return _like(tail, buffer, tail.length + 1)

    _store(trace, values, _by_column(extended, values[-1], [item]), start=-1)


def extend(trace: Trace, values: list[Any], other: list[Any]) -> None:
    """By another list whose length depends on an array."""

    def extended(tail: Tail, others: Sequence[Any]) -> Tail:
        [more] = others
        tail, _ = _widened(trace, tail, [row(trace, more, 0)])
        buffer = _with_room(trace, tail, more.length, len(more.buffer))
        moved = more.buffer.at[jnp.arange(len(buffer)) - tail.length].get(mode="clip")
        buffer = filled(Tail(buffer, tail.length), moved.astype(buffer.dtype))
        return _like(tail, buffer, tail.length + more.length)

    more = whole(trace, other, may_promote=False)
    if isinstance(more, TupleTail) != isinstance(values[-1], TupleTail):
        raise refusal()
    _store(trace, values, _by_column(extended, values[-1], [more]), start=-1)


def insert(trace: Trace, values: list[Any], index: Any, item: Any) -> None:
    def inserted(tail: Tail, items: Sequence[Any]) -> Tail:
        tail, [new] = _widened(trace, tail, items)
        buffer, position = _with_room(trace, tail, 1, 1), _clipped(tail, index)
        buffer = filled(Tail(buffer, position), jnp.roll(buffer, 1, 0))
        buffer = lax.dynamic_update_index_in_dim(buffer, new, position, 0)
        return _like(tail, buffer, tail.length + 1)

    _store(trace, values, _by_column(inserted, whole(trace, values, may_promote=False), [item]))


def pop(trace: Trace, values: list[Any], index: Any = -1) -> Any:
    tail = whole(trace, values, may_promote=False)
    raise_if(trace, tail.length == 0, lambda: IndexError("pop from empty list"))
    if type(index) is int and index == -1:
        _store(trace, values, _by_column(lambda t, _: _like(t, t.buffer, t.length - 1), tail))
        return row(trace, tail, tail.length - 1)
    return _remove(trace, values, tail, _position(trace, tail, index, "pop index out of range"))


def _remove(trace: Trace, values: list[Any], tail: Tail, position: Any) -> Any:

    def shortened(part: Tail, _: Sequence[Any]) -> Tail:
        buffer = filled(Tail(part.buffer, position), jnp.roll(part.buffer, -1, 0))
        return _like(part, buffer, part.length - 1)

    _store(trace, values, _by_column(shortened, tail))
    return row(trace, tail, position)


def reverse(trace: Trace, values: list[Any]) -> None:
    _store(trace, values, get_item(trace, values, slice(None, None, -1))[0])


def clear(trace: Trace, values: list[Any]) -> None:
    _observe(trace, values)
    trace.journal.before_write(values)
    values.clear()


def copy(trace: Trace, values: list[Any]) -> list[Any]:
    _observe(trace, values)
    trace.journal.register(result := values.copy())
    return result


def row(trace: Trace, tail: Tail, position: Any) -> Any:
    if isinstance(tail, TupleTail):
        return tuple.__new__(tail.kind, [row(trace, part, position) for part in tail.columns])
    return _as_item(trace, tail, lax.dynamic_index_in_dim(tail.buffer, position, keepdims=False))


def _as_item(trace: Trace, tail: Tail, array: Any) -> Any:
    return trace.with_flavour(cast(array, array.dtype, tail.buffer.weak_type), tail.flavour)


def _integer(index: Any) -> Any:
    kind = type_of(index)
    if kind is None or kind.shape or kind.dtype.kind not in "iu":
        raise refusal()
    return jnp.asarray(numbers.staged(index), np.int32)


def _position(trace: Trace, tail: Tail, index: Any, message: str) -> Any:
    index = _integer(index)
    raise_if(trace, (index >= tail.length) | (index < -tail.length), lambda: IndexError(message))
    return jnp.where(index < 0, index + tail.length, index)


def get_item(trace: Trace, values: list[Any], index: Any) -> Any:
    if type(index) is int and 0 <= index < len(values) - 1:
        _observe(trace, values)
        return force(values[index])
    tail = whole(trace, values, may_promote=not isinstance(index, slice))
    if isinstance(index, slice):
        trace.journal.register(result := [_by_column(lambda t, _: _sliced(t, index), tail)])
        return result
    return row(trace, tail, _position(trace, tail, index, "list index out of range"))


def _clipped(tail: Tail, index: Any) -> Any:
    index = _integer(index)
    return jnp.clip(jnp.where(index < 0, index + tail.length, index), 0, tail.length)


def _sliced(tail: Tail, part: slice) -> Tail:
    if type(part.step) is int and part.step == -1 and part.start is None and part.stop is None:
        return _like(tail, jnp.roll(tail.buffer[::-1], tail.length, 0), tail.length)
    if part.step is not None:
        raise refusal()
    start = _clipped(tail, 0 if part.start is None else part.start)
    stop = tail.length if part.stop is None else _clipped(tail, part.stop)
    return _like(tail, jnp.roll(tail.buffer, -start, 0), jnp.maximum(stop - start, 0))


def set_item(trace: Trace, values: list[Any], index: Any, item: Any) -> None:
    """Assign an item, or with `UNBOUND`, delete it."""
    tail = whole(trace, values, may_promote=False)
    position = _position(trace, tail, index, "list assignment index out of range")
    if item is UNBOUND:
        _remove(trace, values, tail, position)
        return

    def changed(part: Tail, items: Sequence[Any]) -> Tail:
        part, [new] = _widened(trace, part, items)
        buffer = lax.dynamic_update_index_in_dim(part.buffer, new, position, 0)
        return _like(part, buffer, part.length)

    _store(trace, values, _by_column(changed, tail, [item]))


def filled(tail: Tail, fill: Any) -> Any:
    """The buffer, with `fill` past the list's end."""
    is_item = lax.broadcasted_iota(np.int32, tail.buffer.shape, 0) < tail.length
    return jnp.where(is_item, tail.buffer, fill)


def scalars(trace: Trace, values: list[Any]) -> Tail:
    if (tail := whole(trace, values)).buffer.ndim != 1:
        raise refusal()
    return tail


def total(trace: Trace, values: list[Any]) -> Any:
    tail = whole(trace, values)
    if tail.buffer.dtype == bool:
        trues = filled(tail, False).sum(0)
        return trace.with_flavour(cast(trues, trues.dtype, weak=True), tail.flavour)
    return _as_item(trace, tail, filled(tail, 0).sum(0, tail.buffer.dtype))


def extreme(trace: Trace, which: Any, values: list[Any]) -> Any:
    """Python never moves on to a NaN, nor away from one."""
    tail = scalars(trace, values)
    raise_if(trace, tail.length == 0, lambda: which(()))
    items = filled(tail, tail.buffer[0])
    best = (jnp.nanargmin if which is min else jnp.nanargmax)(items)
    return row(trace, tail, jnp.where(jnp.isnan(items[0]), 0, best))


def _matches(trace: Trace, values: list[Any], item: Any) -> Any:
    tail, [wanted] = _widened(trace, scalars(trace, values), [item], may_promote=True)
    return filled(Tail(tail.buffer == wanted, tail.length), False)


def contains(trace: Trace, values: list[Any], item: Any) -> Any:
    return numbers.as_number(trace, _matches(trace, values, item).any(), bool)


def count(trace: Trace, values: list[Any], item: Any) -> Any:
    return numbers.as_number(trace, _matches(trace, values, item).sum(), int)


METHODS: dict[tuple[str, int], Callable[..., Any]] = {
    ("append", 1): append,
    ("clear", 0): clear,
    ("copy", 0): copy,
    ("count", 1): count,
    ("insert", 2): insert,
    ("pop", 0): pop,
    ("pop", 1): pop,
    ("reverse", 0): reverse,
}
"""By name and number of arguments."""
