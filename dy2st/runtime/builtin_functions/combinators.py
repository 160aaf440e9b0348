"""`map` and `itertools`, by position where they are long, so that a loop over them is rolled."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.objects import iteration, tracking
from dy2st.runtime.objects.direct import callee
from dy2st.runtime.objects.indexed import (
    Indexed,
    IndexedIterator,
    Range,
    Rows,
    Zipped,
    as_indexed,
    side_by_side,
)
from dy2st.runtime.objects.logic import choose
from dy2st.staging import rolling
from dy2st.staging.rolling import MANY_ITEMS
from dy2st.staging.trace import Trace
from dy2st.staging.trips import MAX_TABLE
from dy2st.values import operations
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED
from dy2st.values.plain import Marker

_NOTHING_YET = Marker("NOTHING_YET")


class _Mapped(Indexed):
    """A function's results on the items of another."""

    has_effects = True

    def __init__(self, function: Any, arguments: Zipped) -> None:
        self.function, self.parts, self.count = function, [arguments], arguments.count

    def at(self, position: Any) -> Any:
        arguments = self.parts[0].at(position)
        return iteration.unless_stopped(lambda: operations.call(self.function, arguments, {}))


class _Accumulated(Indexed):
    """The running results of a function. Its items are asked for in order."""

    has_effects = True

    def __init__(self, function: Any, inner: Indexed) -> None:
        self.function, self.parts, self.count = function, [inner], inner.count
        self.total = tracking.new([_NOTHING_YET])

    def at(self, position: Any) -> Any:
        item, before = self.parts[0].at(position), operations.get_item(self.total, 0)
        is_first = operations.binary("is", before, _NOTHING_YET)
        step = functools.partial(callee(self.function), before, item)
        total = choose(is_first, lambda: item, lambda: iteration.unless_stopped(step))
        operations.set_item(self.total, 0, total)
        return total


class _Pooled(Indexed):
    """An array's rows, of which `itertools` would cut each only once."""

    def __init__(self, trace: Trace, rows: Rows) -> None:
        self.picked, self.parts, self.count = trace.merges.picked, [rows], rows.count

    def at(self, position: Any) -> Any:
        row = self.parts[0].at(position)
        self.picked[id(row)] = row
        return row


class _Product(Indexed):
    """Each item of one with each of the next. The last goes round fastest."""

    def __init__(self, parts: Sequence[Indexed]) -> None:
        self.parts, self.count = parts, math.prod(part.count for part in parts)

    def at(self, position: Any) -> Any:
        items = []
        for part in reversed(self.parts):
            items.append(part.at(operations.binary("%", position, part.count)))
            position = operations.binary("//", position, part.count)
        return tuple(reversed(items))


class _Chosen(Indexed):
    """Tuples of another's items, at positions that are listed beforehand."""

    def __init__(self, inner: Indexed, places: Iterator[tuple[int, ...]]) -> None:
        self.parts, self.columns = [inner], list(zip(*places, strict=True))
        self.count = len(self.columns[0])

    def at(self, position: Any) -> Any:
        return tuple(
            self.parts[0].at(operations.get_item(column, position)) for column in self.columns
        )


class _Pairs(Indexed):
    """Each item with the next."""

    def __init__(self, inner: Indexed) -> None:
        self.parts, self.count = [inner], inner.count - 1

    def at(self, position: Any) -> Any:
        return self.parts[0].at(position), self.parts[0].at(operations.binary("+", position, 1))


def _is_long(count: Any) -> bool:
    return type(count) is int and count >= MANY_ITEMS and rolling.may_index()


def _iterator(kind: type, indexed: Indexed) -> Any:
    rolling.choices().has_indexed = True
    return tracking.new(IndexedIterator(kind, indexed))


def _fixed(trace: Trace, value: object) -> Indexed | None:
    """If its items are the same whenever they are taken, as `itertools` takes them only once."""
    indexed = None if isinstance(value, Iterator | list) else as_indexed(value)
    is_plain = isinstance(indexed, Range | Rows) or type(value) is tuple
    is_changeable = isinstance(value, NumpyArray) and value.data.ndim == 1
    is_fixed = indexed and is_plain and not is_changeable and type(indexed.count) is int
    if is_fixed and isinstance(indexed, Rows):
        return _Pooled(trace, indexed)
    return indexed if is_fixed else None


@handles(map)
def _map(trace: Trace, function: Any, /, *iterables: Any) -> Any:
    if arguments := side_by_side(trace, iterables, lambda zipped: _is_long(zipped.count)):
        return _iterator(map, _Mapped(function, arguments))
    return tracking.new(map(callee(function), *map(operations.iterate, iterables)))


@handles(itertools.accumulate)
def _accumulate(trace: Trace, /, iterable: Any, func: Any = None) -> Any:
    zipped = side_by_side(trace, [iterable], lambda zipped: _is_long(zipped.count))
    function = operator.add if func is None else func
    if not zipped:
        return DECLINED
    return _iterator(itertools.accumulate, _Accumulated(function, zipped.parts[0]))


@handles(itertools.product)
def _product(trace: Trace, /, *iterables: Any, repeat: Any = 1) -> Any:
    parts = [part for iterable in iterables if (part := _fixed(trace, iterable))]
    if len(parts) < len(iterables) or type(repeat) is not int:
        return DECLINED
    product = _Product(parts * repeat)
    return _iterator(itertools.product, product) if _is_long(product.count) else DECLINED


@handles(itertools.combinations, itertools.combinations_with_replacement, itertools.permutations)
def _choices(which: Any, trace: Trace, /, iterable: Any, r: Any) -> Any:
    if not (inner := _fixed(trace, iterable)) or type(r) is not int or not 0 < r <= inner.count:
        return DECLINED
    places = list(itertools.islice(which(range(inner.count), r), MAX_TABLE + 1))
    is_suitable = _is_long(len(places)) and len(places) <= MAX_TABLE
    return _iterator(which, _Chosen(inner, iter(places))) if is_suitable else DECLINED


@handles(itertools.pairwise)
def _pairwise(trace: Trace, iterable: Any, /) -> Any:
    inner = _fixed(trace, iterable)
    if not inner or not _is_long(inner.count):
        return DECLINED
    return _iterator(itertools.pairwise, _Pairs(inner))
