"""Iterating, and the iterables whose items can be computed from a position that is traced."""

import abc
import builtins
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import GeneratorType
from typing import Any, cast

import jax

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import (
    attributes,
    builtin_functions,
    calls,
    free_sizes,
    growing_lists,
    items,
    objects,
    operators,
    probes,
)
from dy2st.staging.branches import split
from dy2st.staging.exits import Raised
from dy2st.staging.regions import advance
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import Owner, Trace, current
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import describe
from dy2st.state.reads import compares_by_value
from dy2st.state.stand_ins import PLAIN, UNBOUND, Choice, NumpyArray, StandIn, force, same


class Indexed(abc.ABC):
    """An iterable that a staged loop can go through. `count` is None if it has no end."""

    count: Any

    @abc.abstractmethod
    def at(self, trace: Trace, position: Any) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        trace = current()
        assert trace
        if isinstance(self.count, Tracer):
            raise Refusal(Reason.NEEDS_VALUE, "going through a range outside a for statement")
        positions = itertools.count() if self.count is None else range(self.count)
        return (self.at(trace, position) for position in positions)


class Range(Indexed):
    def __init__(self, start: Any, step: Any, count: Any) -> None:
        self.start, self.step, self.count = start, step, count

    def at(self, trace: Trace, position: Any) -> Any:
        if type(self.step) is not int or self.step != 1:
            position = operators.binary("*", position, self.step)
        is_zero = type(self.start) is int and self.start == 0
        return position if is_zero else operators.binary("+", self.start, position)


class Rows(Indexed):
    def __init__(self, array: Any) -> None:
        trace = current()
        assert trace
        self.array = array
        self.count = free_sizes.as_number(trace, builtin_functions.length(trace, array))

    def at(self, trace: Trace, position: Any) -> Any:
        return items.get_item(trace, self.array, position)


class GrownList(Indexed):
    def __init__(self, values: list[Any]) -> None:
        trace = current()
        assert trace
        self.values, self.items = values, values.copy()
        self.count = free_sizes.as_number(trace, growing_lists.length(trace, values))

    def at(self, trace: Trace, position: Any) -> Any:
        if len(self.values) != len(self.items) or not all(map(same, self.values, self.items)):
            raise Refusal(Reason.UNKNOWN_CONTENTS, "a list that changes during its own loop")
        return growing_lists.row(trace, growing_lists.whole(trace, self.values), position)


class Reversed(Indexed):
    def __init__(self, inner: Indexed) -> None:
        self.inner, self.count = inner, inner.count

    def at(self, trace: Trace, position: Any) -> Any:
        return self.inner.at(
            trace, operators.binary("-", operators.binary("-", self.count, 1), position)
        )


class Zipped(Indexed):
    def __init__(self, trace: Trace, parts: Sequence[Indexed]) -> None:
        counts = [part.count for part in parts if part.count is not None]
        self.parts, self.count = parts, calls.call(trace, min, (counts,), {}) if counts else None

    def at(self, trace: Trace, position: Any) -> Any:
        return tuple(part.at(trace, position) for part in self.parts)


class IndexedIterator(Iterator[Any]):
    """What `enumerate`, `zip` and `reversed` give. Until it is advanced, a loop can be rolled."""

    def __init__(self, indexed: Indexed) -> None:
        self.indexed, self.running = indexed, None

    running: Iterator[Any] | None

    def __next__(self) -> Any:
        self.running = self.running or iter(self.indexed)
        return next(self.running)


def as_indexed(value: Any) -> Indexed | None:
    if isinstance(value, Indexed):
        return value
    if isinstance(value, IndexedIterator):
        return None if value.running else value.indexed
    if tail_of(value) is not None:
        return GrownList(value)
    if type(value) is range:
        return Range(value.start, value.step, max(0, -((value.start - value.stop) // value.step)))
    data = value.data if isinstance(value, NumpyArray) else value
    is_array = isinstance(value, NumpyArray | jax.Array) and data.ndim > 0
    return Rows(value) if is_array else None


def iterate(trace: Trace, value: Any) -> Iterator[Any]:
    """What `iter(value)` gives."""
    cls = type(value)
    if cls in PLAIN or cls is tuple or isinstance(value, Indexed):
        return iter(cast(Iterable[Any], value))
    if isinstance(value, Choice):
        return iterate(trace, _as_one_tuple(trace, value))
    if isinstance(value, NumpyArray | Tracer):
        return iter(as_indexed(value) or iter(probes.dummy(trace, value)))
    if method := attributes.python_method(trace, value, "__iter__"):
        result = calls.call(trace, method, (), {})
        if attributes.python_method(trace, result, "__next__") and adapter_for(result):
            return _advancing(trace, result)
        return iterate(trace, result)
    if isinstance(value, list):
        return _list_items(trace, value)
    if isinstance(value, Iterator):
        advance(trace, value, describe(value))
        return _advancing(trace, value)
    if isinstance(value, StandIn):
        return iter(cast(Iterable[Any], value.concrete()))
    if adapter_for(value):
        if not isinstance(value, Iterable) and attributes.python_method(
            trace, value, "__getitem__"
        ):
            return _by_index(trace, value)
        (objects.touch if isinstance(value, dict) else objects.opened)(trace, value)
    elif trace.shadows.is_outside(value) and isinstance(value, Iterable):
        if not (isinstance(value, type) or compares_by_value(value)):
            raise Refusal(Reason.OPAQUE_OBJECT, describe(value))
    return map(force, iter(value))


@contextlib.contextmanager
def owned_items(trace: Trace, value: Any) -> Iterator[Iterator[Any]]:
    """The items for a loop that advances from inside the guards of its own jumps.

    If an array may have stopped the loop, no iterator that it moved can be used afterwards.
    """
    start, owner = trace.journal.now(), Owner(trace.region.start.time)
    iterator = iterate(trace, value)

    def items() -> Iterator[Any]:
        while True:
            outer, trace.owner, owner.region = trace.owner, owner, trace.region
            try:
                item = next(iterator, UNBOUND)
            finally:
                trace.owner = outer
            if item is UNBOUND:
                return
            yield item

    try:
        yield items()
    finally:
        for exit in trace.parked_since(start):
            exit.advanced |= owner.advanced


def _as_one_tuple(trace: Trace, choice: Choice) -> Any:
    merged = split(trace, choice, lambda option: tuple(iterate(trace, option)))
    if isinstance(merged, Choice):
        raise Refusal(Reason.UNKNOWN_CONTENTS, "an iterable")
    return merged


def _list_items(trace: Trace, values: list[Any]) -> Iterator[Any]:
    for index in itertools.count():
        objects.touch(trace, values)
        if index >= list.__len__(values):
            return
        yield force(list.__getitem__(values, index))


def _advancing(trace: Trace, iterator: Any) -> Iterator[Any]:
    while True:
        try:
            item = next_item(trace, iterator)
        except StopIteration:
            return
        yield item


def _by_index(trace: Trace, value: Any) -> Iterator[Any]:
    for index in itertools.count():
        try:
            item = _certainly(trace, IndexError, lambda: items.get_item(trace, value, index))  # noqa: B023
        except IndexError:
            return
        yield item


def next_item(trace: Trace, iterator: Any) -> Any:
    if adapter_for(iterator) and (method := attributes.python_method(trace, iterator, "__next__")):
        return _certainly(trace, StopIteration, lambda: calls.call(trace, method, (), {}))
    if isinstance(iterator, Iterator):
        advance(trace, iterator, "an iterator")
    # A generator's own `try` is Python's, and would not see an exception that is only pending.
    catches = isinstance(iterator, GeneratorType) and "Escape" in iterator.gi_code.co_names
    return force(_certainly(trace, Exception if catches else (), lambda: next(iterator)))


def _certainly(trace: Trace, kinds: Any, step: Any) -> Any:
    """Run `step`, which must not raise one of `kinds` on only some paths."""
    start = trace.journal.now()
    try:
        return step()
    finally:
        for exit in trace.parked_since(start):
            if isinstance(exit.kind, Raised) and issubclass(exit.kind.type, kinds):
                raise Refusal(Reason.ITERATOR, "an iterator")


def unpack(value: Any, shape: Any = ()) -> Any:
    """The right side of `a, (b, *c) = value`, or the operand of `*`."""
    trace = current()
    if trace is None or not is_iterable(value):
        return value
    parts = list(
        itertools.islice(
            iterate(trace, value), None if "*" in shape or not shape else len(shape) + 1
        )
    )
    star = shape.index("*") if "*" in shape else len(shape)
    for index, inner in enumerate(shape):
        at = index if index < star else index - len(shape)
        if isinstance(inner, tuple) and -len(parts) <= at < len(parts):
            parts[at] = unpack(parts[at], inner)
    return iter(parts)


def is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable | Choice) or hasattr(type(value), "__getitem__")


def each(value: Any, shape: Any) -> Any:
    """The iterable of a loop or comprehension that Python itself runs."""
    trace = current()
    if trace is None:
        return value
    iterator = iterate(trace, value)
    return (unpack(item, shape) for item in iterator) if isinstance(shape, tuple) else iterator


def consume(function: Any, name: str, items: Any, generator: Any, loop: Any) -> Any:
    """`function(generator(items))`. If an array decides their number, `loop` stands in."""
    trace = current()
    indexed = as_indexed(items) if trace and function is vars(builtins)[name] else None
    if not (indexed and isinstance(indexed.count, Tracer)):
        return calls.callee(function)(generator(items))
    result = loop(items)
    return calls.callee(function)(result) if function in (min, max) else result


def delegate(value: Any) -> Any:
    """The operand of `yield from`, which also sends to a generator."""
    trace = current()
    if trace and isinstance(value, GeneratorType):
        advance(trace, value, describe(value))
        return value
    return each(value, None)
