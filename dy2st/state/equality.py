"""Telling apart values that `==` takes for one, though code can see a difference.

`1`, `1.0` and `True` are one key of a dict, and noon in London equals one o'clock in Paris.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence

from dy2st.host.expressions import Code

_LOOSE = frozenset(["builtins", "datetime", "decimal", "numpy", "pathlib", "types", "typing"])


def are_interchangeable(a: object, b: object) -> bool:
    if type(a) is not type(b) or not a == b:
        return False
    if isinstance(a, tuple | frozenset) and isinstance(b, tuple | frozenset):
        return all(map(are_interchangeable, a, b))
    return shown(a) == shown(b)


def shown(value: object) -> str | None:
    """The text of a value whose `==` may overlook what that tells."""
    if isinstance(value, Mapping):
        return repr([*value])
    return repr(value) if str(type(value).__module__).partition(".")[0] in _LOOSE else None


def told_apart(key: Hashable) -> Hashable:
    """Equal only for keys that are interchangeable."""
    if isinstance(key, tuple | frozenset):
        return type(key), *map(told_apart, key)
    return type(key), key, shown(key)


def keys_code(found: Code, keys: Sequence[Hashable]) -> Code:
    """True while the list `found` has just these keys. Names, the usual case, are quick."""
    if all(type(key) is str or _is_name(key) for key in keys):
        return Code("{} == {}", found, keys)
    return Code("{}({}, {})", are_same_keys, found, keys)


def _is_name(key: object) -> bool:
    return isinstance(key, tuple) and all(type(part) is str for part in key)


def are_same_keys(found: Sequence[object], keys: Sequence[object]) -> bool:
    if len(found) != len(keys):
        return False
    if all(map(operator.is_, found, keys)):
        return True
    return all(a is b or are_interchangeable(a, b) for a, b in zip(found, keys, strict=True))
