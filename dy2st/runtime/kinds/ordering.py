"""Ordering by keys that depend on arrays: `sorted`, `list.sort`, and `<` on tuples and lists."""

import functools
import operator
from collections.abc import Iterator
from types import MethodDescriptorType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.foreign import library
from dy2st.runtime.kinds import bounded_lists, tables
from dy2st.runtime.kinds.picking import gathered, picked
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.direct import callee
from dy2st.runtime.objects.logic import choose
from dy2st.runtime.statements.loops import for_
from dy2st.staging.bounded_lists import as_tail
from dy2st.staging.columns import row
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.state.walk import reachable
from dy2st.values import operations
from dy2st.values.bounded_lists import BoundedList, BoundedOptions, BoundedRecords, tail_of
from dy2st.values.lazy import force
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact

_SEQUENCE_ORDERS = (tuple.__lt__, list.__lt__)


class Keys:
    """The keys of a list's items, as vectors to compare in turn."""

    def __init__(self, trace: Trace, keys: list[Any]) -> None:
        self.trace, self.is_whole = trace, True
        """False if the keys go on with parts that no vector holds. Python must settle a tie."""
        tail = bounded_lists.whole(trace, keys) if tail_of(keys) is not None else self._table(keys)
        self.vectors = [lax.stop_gradient(vector) for vector in self._vectors(tail)]
        if not self.vectors:
            raise _refusal()
        self.length = tail.length
        self.is_item = jnp.arange(len(self.vectors[0])) < tail.length
        if floats := [v for v in self.vectors if jnp.issubdtype(v.dtype, jnp.floating)]:
            has_nan = widths.compute(lambda: sum(map(jnp.isnan, floats)) > 0) & self.is_item
            redo_in_python_if(trace, has_nan.any() & (tail.length > 1), "orders keys with a NaN")

    def _table(self, keys: list[Any]) -> BoundedList:
        tail = as_tail(self.trace, keys, may_mix=True, freezes=False)
        if tail is None and all(type(key) is tuple and len(key) > 1 for key in keys):
            self.is_whole, width = False, min(map(len, keys)) - 1
            return self._table([key[:width] for key in keys])
        if tail is None:
            raise _refusal()
        return tail

    def _vectors(self, tail: BoundedList) -> Iterator[jax.Array]:
        """They end at the first part that has none."""
        parts = [tail]
        while parts:
            part = parts.pop(0)
            if type(part) is BoundedRecords and part.kind.cls.__lt__ in _SEQUENCE_ORDERS:
                parts[:0] = part.columns
            elif isinstance(part, BoundedOptions) and {*map(type, part.by_tag.values())} == {str}:
                ranks = np.zeros(max(part.by_tag) + 1, np.int32)
                ranks[sorted(part.by_tag, key=part.by_tag.__getitem__)] = range(len(part.by_tag))
                yield jnp.asarray(ranks)[part.columns[0].buffer]
            elif (
                type(part) is BoundedList
                and part.buffer.ndim == 1
                and part.buffer.dtype.kind != "c"
            ):
                yield part.buffer
            else:
                self.is_whole = False
                return

    def give_up_on(self, is_tie: jax.Array) -> None:
        if not self.is_whole:
            redo_in_python_if(self.trace, is_tie, "breaks a tie by parts that are not numbers")

    def order(self, reverse: bool) -> Any:
        """The positions in sorted order, and then those past the end. Ties keep their order."""

        def sort() -> tuple[jax.Array, jax.Array]:
            vectors = [_opposite(vector) if reverse else vector for vector in self.vectors]
            operands = [~self.is_item, *vectors, jnp.arange(len(self.is_item), dtype=np.int32)]
            _, *vectors, order = lax.sort(operands, num_keys=len(operands) - 1)
            ties = functools.reduce(operator.and_, [v[1:] == v[:-1] for v in vectors])
            return order, (ties & self.is_item[1:]).any()

        order, has_tie = widths.compute(sort)
        self.give_up_on(has_tie)
        return order

    def first(self, reverse: bool) -> Any:
        """`order(reverse)[0]`."""

        def best() -> Any:
            is_best = self.is_item
            for vector in map(_opposite, self.vectors) if reverse else self.vectors:
                least = jnp.where(is_best, vector, vector[is_best.argmax()]).min()
                is_best &= vector == least
            return is_best

        is_best = widths.compute(best)
        self.give_up_on(is_best.sum() > 1)
        return is_best.argmax()


def _refusal() -> Refusal:
    return Refusal(Reason.NEEDS_VALUE, "ordering by keys that are not numbers or tuples of them")


def _opposite(vector: jax.Array) -> jax.Array:
    return -vector if jnp.issubdtype(vector.dtype, jnp.floating) else ~vector


def depends_on_arrays(values: object) -> bool:
    def read(value: object) -> dict[int, Any] | None:
        return dict(enumerate(map(force, value))) if isinstance(value, list | tuple) else None

    found = reachable([values], read)
    return any(isinstance(v, Tracer | StandIn) and not isinstance(v, Exact) for v in found)


def keys_of(items: list[Any], key: Any) -> list[Any]:
    if key is None:
        return items if tail_of(items) is not None else list(operations.iterate(items))
    if tail_of(items) is None:
        return [operations.call(key, (item,), {}) for item in operations.iterate(items)]
    keys: list[Any] = tracking.new([])
    for_(items, lambda item: operations.call(list.append, (keys, callee(key)(item)), {}))
    return keys


def reorder(trace: Trace, items: list[Any], order: jax.Array) -> None:
    if tail_of(items) is None:
        operations.set_item(items, slice(None), picked(trace, items, order))
        return
    tail = column = bounded_lists.whole(trace, items, may_promote=False)
    while isinstance(column, BoundedRecords):
        column = column.columns[0]
    order = jnp.resize(order, column.buffer.shape[:1])  # The keys may have had other room.
    bounded_lists.store(trace, items, gathered(tail, order))


def _sort(trace: Trace, items: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    reverse, keys = bool(reverse), keys_of(items, key)
    if tail_of(keys) is not None or (keys[1:] and depends_on_arrays(keys)):
        return reorder(trace, items, Keys(trace, keys).order(reverse))
    values = list(operations.iterate(items))
    positions = tracking.new(list(range(len(values))))
    library.call_library(trace, _sort_positions, (positions, keys, reverse), {}, numeric=False)
    operations.set_item(items, slice(None), [values[position] for position in positions])


def _sort_positions(positions: list[int], keys: list[Any], reverse: bool) -> None:
    positions.sort(key=keys.__getitem__, reverse=reverse)


@operations.call.rule(MethodDescriptorType, Rank.BOUNDED + 1)
def _call_sort(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    is_sort = function is list.sort and len(args) == 1 and type(args[0]) is list
    return (
        _sort(trace, *args, **kwargs) if is_sort and {*kwargs} <= {"key", "reverse"} else DECLINED
    )


@handles(sorted)
def _sorted(trace: Trace, values: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    items = operations.call(list, (tables.listed(trace, values, in_any_order=key is None),), {})
    _sort(trace, items, key=key, reverse=reverse)
    return items


def extreme(trace: Trace, items: list[Any], key: Any, is_max: bool) -> Any:
    """For a list whose length depends on an array, and is not 0."""
    position = Keys(trace, keys_of(items, key)).first(reverse=is_max)
    return row(trace, bounded_lists.whole(trace, items), position)


@operations.binary.rule((tuple, list), Rank.CONTAINER + 1)
def _compare(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    is_plain = all(
        getattr(type(side), "__lt__", None) in _SEQUENCE_ORDERS for side in (left, right)
    )
    if (
        symbol not in ("<", "<=", ">", ">=")
        or not is_plain
        or type(left).__lt__ != type(right).__lt__
    ):
        return DECLINED
    lefts, rights = list(operations.iterate(left)), list(operations.iterate(right))

    def from_place(place: int) -> Any:
        if place == min(len(lefts), len(rights)):
            return operations.binary(symbol, len(lefts), len(rights))
        a, b = lefts[place], rights[place]
        is_equal = a is b or operations.binary("==", a, b)
        return choose(
            is_equal, lambda: from_place(place + 1), lambda: operations.binary(symbol, a, b)
        )

    return from_place(0) if depends_on_arrays((lefts, rights)) else DECLINED
