"""The one walk over a value and its parts, which may share parts or hold themselves.

A caller says where to stop by its `read`, which gives a value's parts, or None for a leaf.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dy2st.state.adapters import adapter_for
from dy2st.values.lazy import force
from dy2st.values.plain import PLAIN
from dy2st.values.protocol import Contents

Reader = Callable[[Any], Contents | None]


def parts_of(value: object) -> Contents | None:
    adapter = adapter_for(value)
    return adapter.read(value) if adapter else None


def reachable(roots: Iterable[object], read: Reader = parts_of) -> Iterator[Any]:
    """Each value that the roots lead to, once, the nearest first. Plain values are left out."""
    pending, seen = list(roots), set()
    for value in pending:
        if type(value) not in PLAIN and id(value) not in seen:
            seen.add(id(value))
            yield value
            pending += (read(value) or {}).values()


def copied(
    value: object,
    leaf: Callable[[Any], object],
    read: Reader,
    on_copy: Callable[[Any], object],
    made: dict[int, Any] | None = None,
) -> Any:
    """A deep copy with `leaf(v)` for each leaf. `on_copy` is told of each new mutable object."""
    copies = {} if made is None else made

    def copy(value: object) -> object:
        if id(value := force(value)) in copies:
            return copies[id(value)]
        if (parts := read(value)) is None or not (adapter := adapter_for(value)):
            return leaf(value)
        if not adapter.mutable:
            return adapter.create(adapter.layout(value), {k: copy(v) for k, v in parts.items()})
        result = copies[id(value)] = adapter.create(adapter.layout(value), {})
        on_copy(result)
        adapter.write(result, {key: copy(part) for key, part in parts.items()})
        return result

    return copy(value)


def replaced(value: object, leaf: Callable[[Any], object], read: Reader) -> Any:
    """The value with `leaf(v)` for each leaf. What can change is changed in place."""
    seen: set[int] = set()

    def replace(value: object) -> object:
        if id(value) in seen:
            return value
        if (parts := read(value)) is None or not (adapter := adapter_for(value)):
            return leaf(value)
        if adapter.mutable:
            seen.add(id(value))
        new = {key: replace(part) for key, part in parts.items()}
        if all(map(operator.is_, parts.values(), new.values())):
            return value
        if not adapter.mutable:
            return adapter.create(adapter.layout(value), new)
        adapter.write(value, new)
        return value

    return replace(value)
