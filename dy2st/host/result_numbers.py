"""Giving the original function's result the kind of numbers that its program's result has.

A program's numbers have a few methods of an array (`numbers.py`). A caller that uses them must not
notice when the original starts to run in the program's place.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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
    return _Parts(of_item, of_part, has_numbers)


@dataclass
class _Parts:
    """Finishes a container: each of its items alike, and its named or numbered parts."""

    of_item: Finish | None
    of_part: dict[int | str, Finish]
    may_be_number: bool

    def __call__(self, value: Any) -> Any:
        of_item, of_part = self.of_item, self.of_part
        if of_item and isinstance(value, list):
            list.__setitem__(value, slice(None), [*_finish_all(of_item, value)])
        elif isinstance(value, dict):
            for key, item in [*value.items()]:
                if change := of_part.get(key) if type(key) is str else of_item:
                    dict.__setitem__(value, key, change(item))
        elif of_part and _is_a_plain_tuple(value):
            parts = [of_part[n](part) if n in of_part else part for n, part in enumerate(value)]
            return (
                value if all(map(operator.is_, parts, value)) else tuple.__new__(type(value), parts)
            )
        return like_an_array(value) if self.may_be_number else value


def _is_a_plain_tuple(value: object) -> bool:
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _finish_all(finish: Finish, items: Sequence[Any]) -> Iterable[Any]:
    """Like numbers, and like tuples of them by columns, need no call of Python's for each."""
    [kind, *others] = {*map(type, items)} or {object}
    if finish is like_an_array and not others:
        return map(SUBCLASSES.get(kind, finish), items)
    if type(finish) is _Parts and kind is tuple and not others and len({*map(len, items)}) == 1:
        of_part, columns = finish.of_part, [*enumerate(zip(*items, strict=True))]
        if any(n in of_part and type(column[0]) in SUBCLASSES for n, column in columns):
            changed = (_finish_all(of_part[n], c) if n in of_part else c for n, c in columns)
            return zip(*changed, strict=True)
    return map(finish, items)
