"""Giving the original function's result the kind of numbers that its program's result has.

A program's numbers have a few methods of an array (`numbers.py`). A caller that uses them must not
notice when the original starts to run in the program's place.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from dy2st.host.numbers import PLAIN_TYPES, SUBCLASSES, like_an_array

Finish = Callable[[Any], Any]
_DEEPEST = 6
"""A list may hold itself."""


def finish_like(example: object) -> Finish | None:
    """None if `example` has no such numbers. Lists and dicts are changed in place."""
    return _like_any([example], _DEEPEST)


def _like_any(examples: Sequence[Any], depth: int) -> Finish | None:
    """The items of a list are taken to be alike. So are those of a dict, unless they have names."""
    if not depth or not examples:
        return None
    items, by_part = list[Any](), defaultdict[int | str, list[Any]](list)
    for one in examples:
        if isinstance(one, list):
            items += one
        for key, part in one.items() if isinstance(one, dict) else ():
            (by_part[key] if type(key) is str else items).append(part)
        for place, part in enumerate(one) if _is_a_plain_tuple(one) else ():
            by_part[place].append(part)
    of_item = _like_any(items, depth - 1)
    of_part = {key: f for key, parts in by_part.items() if (f := _like_any(parts, depth - 1))}
    has_numbers = any(type(one) in PLAIN_TYPES for one in examples)
    if not (of_item or of_part):
        return like_an_array if has_numbers else None

    def finish(value: Any) -> Any:
        if of_item and isinstance(value, list):
            list.__setitem__(value, slice(None), [*map(_quickest(of_item, value), value)])
        elif isinstance(value, dict):
            for key, item in [*value.items()]:
                if change := of_part.get(key) if type(key) is str else of_item:
                    dict.__setitem__(value, key, change(item))
        elif of_part and _is_a_plain_tuple(value):
            parts = [of_part[n](part) if n in of_part else part for n, part in enumerate(value)]
            return (
                value if all(map(operator.is_, parts, value)) else tuple.__new__(type(value), parts)
            )
        return like_an_array(value) if has_numbers else value

    return finish


def _is_a_plain_tuple(value: object) -> bool:
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _quickest(of_item: Finish, items: list[Any]) -> Finish:
    kinds = {*map(type, items)} if of_item is like_an_array else set()
    return SUBCLASSES.get(kinds.pop(), of_item) if len(kinds) == 1 else of_item
