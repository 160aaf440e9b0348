"""Giving the original function's result the kind of numbers that its program's result has.

A program's numbers have a few methods of an array (`numbers.py`). A caller that uses them must not
notice when the original starts to run in the program's place.
"""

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
    """The items of a list or a dict are taken to be alike, and those of a tuple to differ."""
    if not depth or not examples:
        return None
    items = [item for one in examples if isinstance(one, list) for item in one]
    items += [item for one in examples if isinstance(one, dict) for item in one.values()]
    of_item = _like_any(items, depth - 1)
    tuples = [one for one in examples if isinstance(one, tuple)]
    places = range(max(map(len, tuples), default=0))
    by_place = [_like_any([one[at] for one in tuples if one[at:]], depth - 1) for at in places]
    has_numbers = any(type(one) in PLAIN_TYPES for one in examples)
    if not (of_item or any(by_place)):
        return like_an_array if has_numbers else None

    def finish(value: Any) -> Any:
        if of_item and isinstance(value, list):
            list.__setitem__(value, slice(None), [*map(_quickest(of_item, value), value)])
        elif of_item and isinstance(value, dict):
            dict.update(value, [(key, of_item(item)) for key, item in value.items()])
        elif isinstance(value, tuple) and any(by_place) and not getattr(value, "__dict__", None):
            head = (f(item) if f else item for f, item in zip(by_place, value, strict=False))
            return tuple.__new__(type(value), (*head, *value[len(by_place) :]))
        return like_an_array(value) if has_numbers else value

    return finish


def _quickest(of_item: Finish, items: list[Any]) -> Finish:
    kinds = {*map(type, items)} if of_item is like_an_array else set()
    return SUBCLASSES.get(kinds.pop(), of_item) if len(kinds) == 1 else of_item
