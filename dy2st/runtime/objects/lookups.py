"""Finding a name on a class, and binding what is found, as Python does."""

import functools
from types import (
    BuiltinFunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any

from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.objects.direct import Direct
from dy2st.staging.trace import Trace
from dy2st.state import provenance
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import cell_value
from dy2st.state.libraries import OWN_PACKAGE
from dy2st.state.provenance import is_users, library_of, package_of
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.plain import PLAIN, UNBOUND
from dy2st.values.protocol import StandIn

NATIVE_STORAGE = (MemberDescriptorType, GetSetDescriptorType)


def is_tracked_class(trace: Trace, cls: type) -> bool:
    return is_users(cls) and not trace.journal.birth(cls)


def lookup(trace: Trace, classes: tuple[type, ...], name: str, guard_miss: bool = False) -> Any:
    """The first entry called `name` in `classes`, or `UNBOUND`."""
    shadows = trace.shadows
    if (
        not guard_miss
        and not name.startswith("__")
        and not any(name in vars(c) or (id(c), name) in shadows.variables for c in classes)
    ):
        return UNBOUND
    for cls in classes:
        entry = vars(cls).get(name, UNBOUND)
        if is_tracked_class(trace, cls) and not isinstance(entry, NATIVE_STORAGE):
            entry = force(cell_value(shadows.variable(cls, name)))
        if entry is not UNBOUND:
            note_class_data(trace, cls, name)
            return entry
    return UNBOUND


def note_class_data(trace: Trace, cls: type, name: str) -> None:
    """An unlisted package's class keeps its data for its own code to read, so it gets no shadow."""
    is_data = name in vars(cls) and not hasattr(type(vars(cls)[name]), "__get__")
    if is_data and not name.startswith("__") and library_of(cls).is_watched:
        trace.shadows.held.note_name(cls, name, f"{cls.__name__}.{name}")


def python_method(trace: Trace, obj: Any, name: str) -> Any:
    """The special method `name` of `obj`, bound, if it is written in Python."""
    if (
        type(obj) in PLAIN
        or isinstance(obj, Tracer | StandIn)
        or package_of(type(obj)) in (OWN_PACKAGE, "jaxlib")
    ):
        return None
    entry = lookup(trace, type(obj).__mro__, name)
    if isinstance(entry, WrapperDescriptorType | MethodDescriptorType):
        # Under another name, as in `__getattr__ = dict.__getitem__`, the class chose it.
        is_chosen = entry.__name__ != name and (is_users(type(obj)) or adapter_for(obj))
        return MethodType(entry, obj) if is_chosen else None
    if entry is UNBOUND or entry is None or isinstance(entry, BuiltinFunctionType):
        return None
    method = bind(trace, entry, obj, type(obj))
    return (
        method
        if type(method) is MethodType
        else MethodType(Direct(lambda _, *a, **k: operations.call(method, a, k)), obj)
    )


def bind(trace: Trace, entry: Any, obj: Any, cls: type) -> Any:
    """Apply the descriptor protocol. `obj` is `UNBOUND` for access through the class."""
    kind, instance = type(entry), None if obj is UNBOUND else obj
    if isinstance(entry, provenance.Wrapper):
        return bind(trace, entry.__wrapped__, obj, cls)
    if kind is property and obj is not UNBOUND and entry.fget:
        return operations.call(entry.fget, (obj,), {})
    if kind is functools.cached_property and obj is not UNBOUND:
        value = operations.call(operations.get_attribute(entry, "func"), (obj,), {})
        trace.journal.before_write(obj)
        vars(obj)[entry.attrname] = value
        return value
    if not hasattr(kind, "__get__"):
        return entry
    if getter := python_method(trace, entry, "__get__"):
        return operations.call(getter, (instance, cls), {})
    return kind.__get__(entry, instance, cls)
