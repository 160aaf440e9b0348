"""What a built-in function does with each item of something long, as a loop that can be rolled."""

import functools
import math
from collections.abc import Callable
from typing import Any

from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.kinds import long_lists
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.direct import callee
from dy2st.runtime.objects.indexed import Indexed, IndexedIterator, as_indexed, taken_whole
from dy2st.runtime.statements.loops import for_
from dy2st.staging import rolling
from dy2st.staging.rolling import MANY_ITEMS
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.values import operations
from dy2st.values.lazy import peek
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED
from dy2st.values.plain import PLAIN, UNBOUND


class _Rest(Indexed):
    """Another one but for its first item."""

    def __init__(self, inner: Indexed) -> None:
        self.parts, self.count = [inner], inner.count - 1

    def at(self, position: Any) -> Any:
        return self.parts[0].at(operations.binary("+", position, 1))


def long_items(trace: Trace, values: Any) -> Indexed | None:
    """The items, if they are many. An iterator is then used up."""
    indexed = as_indexed(values) if rolling.may_index() else None
    if not indexed or type(indexed.count) is not int or indexed.count < MANY_ITEMS:
        return None
    rolling.choices().has_indexed = True
    return taken_whole(trace, values)


def long_arrays(trace: Trace, values: Any, uses_all: bool = False) -> Indexed | None:
    """The same for the rows of a traced array, or for a list of arrays."""
    if type(values) in (list, tuple):
        found = long_lists.listed(trace, values, uses_all)
        return found if found and found.has_arrays else None
    data = values.data if isinstance(values, NumpyArray) else values
    return long_items(trace, values) if isinstance(data, Tracer) else None


def collected(trace: Trace, values: Any) -> Any:
    """A long `map` or the like as a list. Any other value is left as it is."""
    is_computed = isinstance(values, IndexedIterator) and values.indexed.has_effects
    if not is_computed or not (indexed := long_items(trace, values)):
        return values
    items = appended(indexed)
    indexed.finish()
    return items


def appended(values: Any) -> list[Any]:
    """A list that a `for` statement fills, so that its loop may be rolled."""
    items: list[Any] = tracking.new([])
    for_(values, lambda item: callee(operations.get_attribute(items, "append"))(item))
    return items


def fold(
    items: Indexed,
    step: Callable[[Any, Any], Any],
    start: Any = UNBOUND,
    prepare: Callable[[Any], Any] = lambda item: item,
) -> Any:
    """`functools.reduce(step, map(prepare, items), start)`."""
    total = tracking.new([prepare(items.at(0)) if start is UNBOUND else start])

    def trip(item: Any) -> None:
        item = prepare(item)
        operations.set_item(total, 0, step(operations.get_item(total, 0), item))

    for_(_Rest(items) if start is UNBOUND else items, trip)
    items.finish()
    return operations.get_item(total, 0)


def combined(trace: Trace, symbol: str, values: Any, start: Any, python: Callable[..., Any]) -> Any:
    """All the items, joined by an operator, as the function `python` does it."""
    listed, step = collected(trace, values), functools.partial(operations.binary, symbol)
    if listed is not values and any(_can_change(peek(item)) for item in listed):
        raise rolling.OneByOne  # Making a later item may have changed an earlier one.
    if items := long_arrays(trace, listed, uses_all=True):
        return fold(items, step, start)
    terms, plain = operations.iterate(listed), list[Any]()
    for term in terms:
        if type(term) not in PLAIN or type(start) not in PLAIN:
            start = python(plain, start=start) if plain else start
            return functools.reduce(step, terms, step(start, term))
        plain.append(term)
    return python(plain, start=start) if type(start) in PLAIN else start


def _can_change(item: object) -> bool:
    return isinstance(item, NumpyArray) or bool((adapter := adapter_for(item)) and adapter.mutable)


@handles(functools.reduce)
def _reduce(trace: Trace, function: Any, values: Any, start: Any = UNBOUND, /) -> Any:
    items = long_items(trace, values)
    return fold(items, callee(function), start) if items else DECLINED


@handles(math.prod)
def _product(trace: Trace, values: Any, /, *, start: Any = 1) -> Any:
    return combined(trace, "*", values, start, math.prod)
