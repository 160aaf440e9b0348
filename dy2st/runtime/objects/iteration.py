"""Iterating over Python's own values and the user's objects."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from types import GeneratorType
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.lookups import python_method
from dy2st.staging import rolling
from dy2st.staging.exits import Raised
from dy2st.staging.records import Owner
from dy2st.staging.regions import advance
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import describe
from dy2st.state.reads import compares_by_value
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.lazy import force
from dy2st.values.operations import Rank
from dy2st.values.plain import PLAIN, UNBOUND
from dy2st.values.protocol import StandIn


@operations.iterate.rule(object, Rank.OBJECT)
def _iterate(trace: Trace, value: Any) -> Iterator[Any]:
    if type(value) in PLAIN or type(value) is tuple:
        return iter(value)  # type: ignore[no-any-return]
    tracking.use(trace, value)
    if method := python_method(trace, value, "__iter__"):
        result = operations.call(method, (), {})
        if python_method(trace, result, "__next__") and adapter_for(result):
            return _advancing(trace, result)
        return operations.iterate(result)
    if isinstance(value, list):
        return _list_items(trace, value)
    if isinstance(value, Iterator):
        advance(trace, value, describe(value))
        return _advancing(trace, value)
    if _has_lost_its_order(trace, value):
        origin = trace.shadows.origins[id(tracking.opened(trace, value))]
        if [*value] != [*origin.initial]:
            raise Refusal(Reason.UNKNOWN_CONTENTS, "the order of a set")
        return iter([*origin.real])
    if adapter_for(value):
        if not isinstance(value, Iterable) and python_method(trace, value, "__getitem__"):
            return _by_index(trace, value)
        (tracking.touch if isinstance(value, dict) else tracking.opened)(trace, value)
    elif trace.shadows.is_outside(value) and isinstance(value, Iterable):
        if not (isinstance(value, type) or compares_by_value(value)):
            raise Refusal(Reason.OPAQUE_OBJECT, describe(value))
    elif trace.untracked.has(value):
        return _untracked_items(trace, value)
    return map(force, iter(value))


def _untracked_items(trace: Trace, value: Any) -> Iterator[Any]:
    def taken(item: object) -> Any:
        trace.untracked.use(value)
        return tracking.adopt(trace, force(item))

    return map(taken, iter(value))


def _has_lost_its_order(trace: Trace, value: object) -> bool:
    """The copy of a caller's set may differ in that, if members were once removed."""
    origin = trace.shadows.origins.get(id(value)) if type(value) is set else None
    return bool(origin and [*origin.initial] != [*origin.real])


@contextlib.contextmanager
def owned_items(trace: Trace, value: Any) -> Iterator[Iterator[Any]]:
    """The items for a loop that advances from inside the guards of its own jumps.

    If an array may have stopped the loop, no iterator that it moved can be used afterwards.
    """
    start, owner = trace.journal.now(), Owner(trace.region.start.time)

    # `owner` is an argument because on Python 3.13 a closed generator may keep its closure.
    def items(iterator: Iterator[Any], owner: Owner) -> Generator[Any, None, None]:
        while True:
            outer, trace.calls.owner, owner.region = trace.calls.owner, owner, trace.region
            try:
                item = next(iterator, UNBOUND)
            finally:
                trace.calls.owner = outer
            if item is UNBOUND:
                return
            try:
                yield item
            except GeneratorExit:  # Python 3.12.3 frees its variables only if it has a handler.
                return

    running = items(operations.iterate(value), owner)
    try:
        yield running
    finally:
        running.close()  # Whatever still refers to it must not keep a generator alive.
        for exit in trace.parked_since(start):
            exit.advanced |= owner.advanced


def _list_items(trace: Trace, values: list[Any]) -> Iterator[Any]:
    for index in itertools.count():
        tracking.touch(trace, values)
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
            item = _certainly(trace, IndexError, lambda: operations.get_item(value, index))  # noqa: B023
        except IndexError:
            return
        yield item


def next_item(trace: Trace, iterator: Any) -> Any:
    if adapter_for(iterator) and (method := python_method(trace, iterator, "__next__")):
        return _certainly(trace, StopIteration, lambda: operations.call(method, (), {}))
    if isinstance(iterator, Iterator):
        advance(trace, iterator, "an iterator")
    elif isinstance(iterator, StandIn):  # An array's `flat`, or one of several iterators.
        if isinstance(iterator, Choice) or hasattr(iterator.eager_type, "__next__"):
            iterator = iterator.concrete()
    # A generator's own `try` is Python's, and would not see an exception that is only pending.
    catches = isinstance(iterator, GeneratorType) and "Escape" in iterator.gi_code.co_names
    return force(_certainly(trace, Exception if catches else StopIteration, lambda: next(iterator)))


def unless_stopped(step: Callable[[], Any]) -> Any:
    """Run code that Python would run inside an iterator, where `StopIteration` means more."""
    trace = current()
    assert trace
    try:
        return _certainly(trace, StopIteration, step)
    except StopIteration:
        raise rolling.OneByOne from None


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
            operations.iterate(value), None if "*" in shape or not shape else len(shape) + 1
        )
    )
    star = shape.index("*") if "*" in shape else len(shape)
    for index, inner in enumerate(shape):
        at = index if index < star else index - len(shape)
        if isinstance(inner, tuple) and -len(parts) <= at < len(parts):
            parts[at] = unpack(parts[at], inner)
    return iter(parts)


def is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable | StandIn) or hasattr(type(value), "__getitem__")


def each(value: Any, shape: Any) -> Any:
    """The iterable of a loop or comprehension that Python itself runs."""
    trace = current()
    if trace is None:
        return value
    iterator = operations.iterate(value)
    return (unpack(item, shape) for item in iterator) if isinstance(shape, tuple) else iterator


def delegate(value: Any) -> Any:
    """The operand of `yield from`, which also sends to a generator."""
    trace = current()
    if trace and isinstance(value, GeneratorType):
        advance(trace, value, describe(value))
        return value
    return each(value, None)
