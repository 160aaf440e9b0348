"""Objects that a library knows by their identity, so that no copy may stand for one."""

import sys
import weakref
from typing import Any

from dy2st.state import provenance
from dy2st.state.adapters.instances import instance_dict
from dy2st.values.plain import PLAIN

_markers: weakref.WeakKeyDictionary[type, set[int]] = weakref.WeakKeyDictionary()


def is_singleton(value: Any) -> bool:
    return is_marker(value) or (callable(value) and _is_function(value))


def _is_function(value: Any) -> bool:
    """Whether it is an object in form only, as `jax.nn.relu` is for its derivative rule."""
    names = instance_dict(value) or {}
    module, name = names.get("__module__"), names.get("__name__")
    if type(module) is not str or type(name) is not str:
        return False
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    return namespace.get(name) is value and provenance.is_steady_library(namespace)


def is_marker(value: Any) -> bool:
    """Whether it is one of a library's tags or sentinels: a global that holds only plain values."""
    cls = type(value)
    if cls not in _markers:
        _markers[cls] = _markers_of(cls)
    # While its package is being rewritten, that code reads the same copy as the user's.
    return id(value) in _markers[cls] and not provenance.is_users(cls)


def _markers_of(cls: type) -> set[int]:
    package = provenance.package_of(cls)
    if any(vars(b).get("__slots__") for b in cls.__mro__) or not provenance.may_be_library(package):
        return set()
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    if any("__eq__" in vars(b) for b in cls.__mro__[:-1]):  # Then only its class's one instance.
        modules = []
    namespaces = [vars(cls), *(getattr(module, "__dict__", {}) for module in modules)]
    found = [value for names in namespaces for value in list(names.values()) if type(value) is cls]
    return {id(v) for v in found if PLAIN.issuperset(map(type, (instance_dict(v) or {}).values()))}
