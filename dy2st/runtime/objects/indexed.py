"""Iterables whose items can be computed from a position, so that a loop over them can be staged."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.staging.regions import advance
from dy2st.staging.trace import Trace, current
from dy2st.values import operations
from dy2st.values.operations import Rank
from dy2st.values.scalars import Number, size_as_number


class Indexed(abc.ABC):
    """A view of an iterable by position. Kinds give theirs through `operations.by_position`."""

    count: Any
    """An `int` or a stand-in for one, or None if there is no end."""
    parts: Sequence["Indexed"] = ()
    """Those that it takes its items from."""
    has_effects = False
    """Whether making an item runs the user's code, so that each is made once, and in order."""

    @abc.abstractmethod
    def at(self, position: Any) -> Any: ...

    def check(self) -> None:
        """Called after each trip, which may have changed what it goes through."""
        for part in self.parts:
            part.check()

    def finish(self) -> None:
        """Called when a loop over it has ended."""
        for part in self.parts:
            part.finish()

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.count, Number):
            raise Refusal(Reason.NEEDS_VALUE, "going through a range outside a for statement")
        return map(self.at, self.positions())

    def positions(self, start: int = 0) -> Iterator[int]:
        for position in itertools.count(start) if self.count is None else range(start, self.count):
            yield position
            self.check()


class Range(Indexed):
    """`count` numbers from `start` on, `step` apart."""

    def __init__(self, start: Any, step: Any, count: Any) -> None:
        self.start, self.step, self.count = start, step, count

    def at(self, position: Any) -> Any:
        if type(self.step) is not int or self.step != 1:
            position = operations.binary("*", position, self.step)
        is_zero = type(self.start) is int and self.start == 0
        return position if is_zero else operations.binary("+", self.start, position)


class Rows(Indexed):
    """An array along its first axis."""

    def __init__(self, array: object) -> None:
        self.array, self.count = array, size_as_number(operations.length(array))

    def at(self, position: Any) -> Any:
        return operations.get_item(self.array, position)


class Reversed(Indexed):
    """Another one from its end."""

    def __init__(self, inner: Indexed) -> None:
        self.parts, self.count = [inner], inner.count

    def at(self, position: Any) -> Any:
        last = operations.binary("-", self.count, 1)
        return self.parts[0].at(operations.binary("-", last, position))


class Zipped(Indexed):
    """Several side by side, as long as the shortest."""

    def __init__(self, parts: Sequence[Indexed]) -> None:
        counts = [part.count for part in parts if part.count is not None]
        self.parts, self.count = parts, operations.call(min, (counts,), {}) if counts else None
        self.has_effects = any(part.has_effects for part in parts)

    def at(self, position: Any) -> Any:
        return tuple(part.at(position) for part in self.parts)


class IndexedIterator(Iterator[Any]):
    """What `enumerate`, `zip` and `reversed` give. Until it is advanced, a loop can be rolled."""

    def __init__(self, eager_type: type, indexed: Indexed) -> None:
        self.eager_type, self.indexed = eager_type, indexed
        self.running: Iterator[Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` and `match`."""
        return self.eager_type

    def __repr__(self) -> str:
        cls, indexed = self.eager_type, self.indexed
        if cls is not itertools.count:
            name = f"{cls.__module__}.{cls.__name__}".removeprefix("builtins.")
            return f"<{name} object at {id(self):#x}>"
        if self.running or not isinstance(indexed, Range):
            raise Refusal(Reason.UNSUPPORTED, "showing an itertools.count that has advanced")
        return repr(itertools.count(indexed.start, indexed.step))

    def __next__(self) -> Any:
        if trace := current():  # A wrapper such as `islice` calls this past the runtime.
            trace.journal.check(self)
        self.running = self.running or iter(self.indexed)
        return next(self.running)


def as_indexed(value: object) -> Indexed | None:
    indexed = operations.by_position(value)
    return indexed if isinstance(indexed, Indexed) else None


def taken_whole(trace: Trace, value: Any) -> Indexed | None:
    """For another iterator to wrap."""
    if isinstance(value, IndexedIterator) and not value.running:
        advance(trace, value, "an iterator")
        trace.journal.spoil(value, Refusal(Reason.ITERATOR, "an iterator that another one wraps"))
    return as_indexed(value)


def side_by_side(
    trace: Trace, iterables: Sequence[Any], is_wanted: Callable[[Zipped], bool]
) -> Zipped | None:
    """If it is given, it has taken the iterables over."""
    parts = [part for part in map(as_indexed, iterables) if part]
    iterators = [id(iterable) for iterable in iterables if isinstance(iterable, Iterator)]
    if not parts or len(parts) < len(iterables) or len(set(iterators)) < len(iterators):
        return None
    zipped = Zipped(parts)
    # Python would make one item too many of a longer one.
    is_even = all(
        type(zipped.count) is int and part.count == zipped.count
        for part in parts
        if part.has_effects
    )
    if not (is_even and is_wanted(zipped)):
        return None
    for iterable in iterables:
        taken_whole(trace, iterable)
    return zipped


@operations.by_position.rule(Indexed, Rank.CONTAINER)
def _itself(trace: Trace, indexed: Indexed) -> Indexed:
    return indexed


@operations.by_position.rule(IndexedIterator, Rank.CONTAINER)
def _unless_advanced(trace: Trace, iterator: IndexedIterator) -> Indexed | None:
    return None if iterator.running else iterator.indexed


@operations.by_position.rule(range, Rank.CONTAINER)
def _of_range(trace: Trace, value: range) -> Range:
    return Range(value.start, value.step, max(0, -((value.start - value.stop) // value.step)))
