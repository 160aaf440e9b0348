"""Lists and deques of the caller's that calls keep adding to, such as a replay buffer.

Reading one whole ties the program to its length. What is done here does not: appending, `len`,
and reading a few items, which the host finds anew for each call.
"""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, MethodDescriptorType
from typing import Any

import jax
import numpy as np

from dy2st.host.expressions import Code, Source, calling
from dy2st.host.numbers import PLAIN_TYPES
from dy2st.host.rows import Extension
from dy2st.runtime.objects import probes, tracking
from dy2st.staging.branches import split
from dy2st.staging.trace import Trace
from dy2st.staging.trips import apply_exactly
from dy2st.state.adapters.callables import VALUE
from dy2st.state.call_values import ExactPerCall, outside_number
from dy2st.state.shadows import Origin
from dy2st.values import operations
from dy2st.values.bounded_lists import tail_of
from dy2st.values.choices import Choice
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank, binary
from dy2st.values.scalars import as_index, as_scalar

_NUMERIC = (int, float, np.number, np.ndarray, jax.Array)


class Length(ExactPerCall):
    """That of a history. A position that is drawn below it is for the host to look up."""


class _Appended:
    """What a call appends to a deque that it has not read. It waits in a list beside the deque,
    where it could push out items, and the host appends it in the end."""

    def __init__(self, trace: Trace, origin: Origin) -> None:
        self.trace, self.deque, self.items = trace, origin.shadow, list[Any]()
        trace.journal.register_outside(self.items)
        self._cell, label = CellType(self.items), origin.source.label
        place = trace.shadows.reads.define(calling(Extension, origin.source), label)
        trace.shadows.remember(self._cell, Extension(origin.real), place, {VALUE: None})
        trace.shadows.observe_identity(origin.shadow)
        trace.journal.protect(self._cell)

    def settle(self) -> None:
        """The deque is about to be read after all."""
        if not self.items:
            return
        items = tracking.new(self.items.copy())
        operations.call(list.clear, (self.items,), {})
        self.trace.shadows.guard_keys(self.deque)
        operations.call(deque.extend, (self.deque, items), {})
        saved = self.trace.root.start.saved  # What still waits on another path is stored last.
        saved[id(self._cell)] = saved.pop(id(self._cell))


def _unread_origin(trace: Trace, values: Any) -> Origin | None:
    if trace.options.is_for_saving:  # The items are then the program's own state.
        return None
    origin = trace.shadows.origins.get(id(values))
    is_plain = type(values) in (list, deque) and not trace.journal.twins(values)
    return origin if origin and is_plain and not origin.keys_guarded else None


@operations.call.rule(MethodDescriptorType, Rank.BOUNDED + 1)
def _append(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    is_adding = (function is deque.append or function is deque.extend) and len(args) == 2
    if not (is_adding and (origin := _unread_origin(trace, args[0]))):
        return DECLINED
    if id(args[0]) not in trace.journal.put_off:
        trace.journal.put_off[id(args[0])] = _Appended(trace, origin)
    items = trace.journal.put_off[id(args[0])].items
    return operations.call(getattr(list, function.__name__), (items, args[1]), kwargs)


class History:
    """The caller's `earlier` items, and then those that this call has `added`."""

    def __init__(self, trace: Trace, origin: Origin, added: list[Any]) -> None:
        self.trace, self.origin, self.added = trace, origin, added
        source, shadows = origin.source, trace.shadows
        count = shadows.reads.define(calling(len, source), f"len({source.label})")
        self.earlier = shadows.of(len(origin.real), count)
        self.total = binary("+", self.earlier, len(added)) if added else self.earlier
        maxlen = getattr(origin.real, "maxlen", None)
        self.length = self.total if maxlen is None else apply_exactly(min, [self.total, maxlen])

    @classmethod
    def of(cls, trace: Trace, values: Any) -> "History | None":
        """None unless its length is known to change from call to call."""
        if (history := cls._if_unread(trace, values)) is None and type(values) is deque:
            trace.journal.check(values)  # What waits beside it may give it a tail.
        return history

    @classmethod
    def _if_unread(cls, trace: Trace, values: Any) -> "History | None":
        origin = _unread_origin(trace, values)
        if not origin or tail_of(values) is not None:
            return None
        waiting = trace.journal.put_off.get(id(values))
        added = waiting.items if waiting else list(values)[len(origin.initial) :]
        if tail_of(added) is not None:
            return None
        if not waiting:
            trace.journal.check(values)
        trace.journal.last_read[id(waiting.items if waiting else values)] = trace.journal.now()
        trace.shadows.observe_identity(values)
        history = cls(trace, origin, added)
        return history if isinstance(history.earlier, ExactPerCall) else None

    def from_end(self, back: int) -> Any:
        """`values[-back]`, which must be there."""
        if back <= len(self.added):
            return force(self.added[-back])
        return self.earlier_item(len(self.added) - back)

    def earlier_item(self, index: int | ExactPerCall) -> Any:
        source, shadows = self.origin.source, self.trace.shadows
        operand, sample = (index, index) if isinstance(index, int) else (index.source, index.sample)
        label = f"{source.label}[{index if isinstance(index, int) else '...'}]"
        place = shadows.reads.define(Code("{}[{}]", source, operand), label)
        return self._outside(self.origin.real[sample], place)

    def _outside(self, real: object, source: Source) -> Any:
        is_number = type(real) in (int, float, *PLAIN_TYPES) or isinstance(real, np.number)
        if is_number:  # It is sure to change.
            return outside_number(self.trace.shadows, real, source, is_changing=True)
        return self.trace.shadows.of(real, source)

    def condensed(self, reduce: Callable[..., object]) -> list[Any] | None:
        """The items, with `reduce` of the earlier ones in their place, which the host computes."""
        first = binary("-", self.total, self.length)
        if not operations.truth(binary("<", first, self.earlier)):
            return None
        try:
            with probes.eagerly():
                sample = _reduced(reduce, self.origin.real, getattr(first, "sample", first))
        except Exception:
            return None
        source = self.origin.source
        code = calling(_reduced, reduce, source, getattr(first, "source", first))
        total = self._outside(sample, self.trace.shadows.reads.define(code, source.label))
        return tracking.new([total, *self.added])  # type: ignore[no-any-return]

    def at(self, index: ExactPerCall) -> Any:
        """`values[index]` for an index in range that is not negative."""
        position = binary("+", index, binary("-", self.total, self.length))
        if not self.added:
            return self.earlier_item(position)
        if operations.truth(binary("==", self.earlier, 0)):
            return operations.get_item(tuple(map(force, self.added)), as_scalar(position))
        earlier = self.earlier_item(apply_exactly(min, [position, binary("-", self.earlier, 1)]))
        beyond = apply_exactly(max, [binary("+", binary("-", position, self.earlier), 1), 0])
        options = Choice(as_index(as_scalar(beyond)), [earlier, *map(force, self.added)])
        return split(self.trace, options, lambda option: option)


@operations.length.rule((list, deque), Rank.BOUNDED + 1)
def _length(trace: Trace, values: Any) -> Any:
    if not (history := History.of(trace, values)):
        return DECLINED
    length = Length(trace.shadows, history.length.source, history.length.sample)
    vars(length).update(vars(history.length))
    return length


@operations.truth.rule((list, deque), Rank.BOUNDED + 1)
def _truth(trace: Trace, values: Any) -> Any:
    return operations.truth(history.length) if (history := History.of(trace, values)) else DECLINED


@operations.get_item.rule((list, deque), Rank.BOUNDED + 1)
def _get_item(trace: Trace, values: Any, index: Any) -> Any:
    is_slice = type(index) is slice and type(values) is list and index.step is None
    first = index.start if is_slice else index
    is_from_end = type(first) is int and first < 0
    if is_slice and not (
        is_from_end and (index.stop is None or type(index.stop) is int and index.stop < 0)
    ):
        return DECLINED
    is_changing = isinstance(index, ExactPerCall) and issubclass(index.eager_type, int | np.integer)
    if not (is_from_end or is_changing) or not (history := History.of(trace, values)):
        return DECLINED
    if is_changing:
        index = operations.convert(int, index)
        is_in_range = apply_exactly(_is_in_range, [index, history.length])
        return history.at(index) if operations.truth(is_in_range) else DECLINED
    count = operator.index(apply_exactly(min, [history.length, -first]))
    if is_slice:
        return tracking.new([*map(history.from_end, range(count, -(index.stop or 0), -1))])
    return history.from_end(count) if count == -first else DECLINED


def _reduced(reduce: Callable[..., object], values: Iterable[object], first: int) -> object:
    items = list(itertools.islice(values, first, None))
    if not all(issubclass(kind, _NUMERIC) for kind in set(map(type, items))):
        raise TypeError("other values may compute with effects")
    return reduce(items)


def _is_in_range(index: int, length: int) -> bool:
    return 0 <= index < length


@operations.iterate.rule(NumpyBuffer, Rank.NUMPY + 1)
def _drawn_positions(trace: Trace, array: NumpyBuffer) -> Any:
    known = next(
        filter(None, (s.positions.get(id(array.data)) for s in trace.calls.streams.values())), None
    )
    return DECLINED if known is None else _while_unchanged(array, array.data, known)


def _while_unchanged(array: NumpyBuffer, data: object, items: list[ExactPerCall]) -> Iterator[Any]:
    for index, item in enumerate(items):
        yield item if array.data is data else operations.get_item(array, index)


@operations.by_position.rule(NumpyBuffer, Rank.NUMPY + 1)
def _one_by_one(trace: Trace, array: NumpyBuffer) -> Any:
    return DECLINED if _drawn_positions(trace, array) is DECLINED else None
