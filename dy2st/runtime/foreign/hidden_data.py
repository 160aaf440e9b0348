"""Telling whether an object that has no adapter leads to data that can change."""

import gc
from collections import deque
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from dy2st.state.provenance import is_users, package_of
from dy2st.state.walk import reachable


def holds_what_can_change(value: Any) -> bool:
    """For an atom that a library can read, such as the user's module or an `np.vectorize`."""
    if isinstance(value, ModuleType):
        return is_users(value)
    if isinstance(value, MappingProxyType):
        return True
    is_wrapper = package_of(type(value)) in ("functools", "operator", "numpy") and callable(value)
    if not is_wrapper or hasattr(value, "cache_info"):
        return False
    if package_of(type(value)) != "numpy" and _holds_a_container(value):
        return True
    parts = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
    parts += [item for part in parts if type(part) is tuple for item in part]
    return any(type(p) is np.ndarray or (type(p) is FunctionType and is_users(p)) for p in parts)


def _holds_a_container(wrapper: object) -> bool:
    """Such as a list among a `methodcaller`'s arguments. Its own dicts only hold those."""
    held = [p for part in gc.get_referents(wrapper) for p in _values_of(part)]
    return any(isinstance(part, list | dict | set | deque) for part in reachable(held))


def _values_of(part: object) -> list[object]:
    if type(part) is dict:
        return [value for name, value in part.items() if not name.startswith("__")]
    return [*part] if type(part) is tuple else []
