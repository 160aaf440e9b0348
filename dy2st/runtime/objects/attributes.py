"""Python's attribute protocol, step by step, so that each read is guarded and each write logged."""

import builtins
import functools
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Aspect, Code
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.objects import probes, tracking, variables
from dy2st.runtime.objects.lookups import (
    NATIVE_STORAGE,
    bind,
    is_tracked_class,
    lookup,
    python_method,
)
from dy2st.runtime.objects.queries import query
from dy2st.staging.regions import is_on_every_path
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import cell_value, set_cell
from dy2st.state.adapters.instances import instance_dict
from dy2st.state.provenance import Detour, describe, is_users, library_of, module_of, package_of
from dy2st.state.reads import compares_by_value
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.lazy import force
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.plain import PLAIN, UNBOUND

_DESCRIBING = (*functools.WRAPPER_ASSIGNMENTS, "__annotations__", "__code__", "__closure__")
_CALLABLES = (FunctionType, functools.partial)
"""They count as unchanging, and their `__dict__` as a part with an identity of its own."""


@operations.get_attribute.rule(object, Rank.OBJECT)
def _get_attribute(trace: Trace, obj: Any, name: str) -> Any:
    if type(obj) in PLAIN:
        return getattr(obj, name)
    if not adapter_for(obj):
        return _atom_attribute(trace, obj, name)
    try:
        hook = python_method(trace, obj, "__getattribute__")
        if hook and not library_of(hook.__func__).is_transparent(hook.__func__):
            return operations.call(hook, (name,), {})
        return object_attribute(trace, obj, name)
    except AttributeError:
        if not (fallback := python_method(trace, obj, "__getattr__")):
            raise
    return operations.call(fallback, (name,), {})


@operations.get_attribute.rule(FunctionType, Rank.CONTAINER)
def _function_attribute(trace: Trace, function: Any, name: str) -> Any:
    """What describes the caller's function is the real one's, and not its rewritten shadow's."""
    origin = trace.shadows.origins.get(id(function))
    if origin is None and name == "__closure__" and is_rewritten(function.__code__):
        raise Refusal(Reason.OPAQUE_OBJECT, f"the closure of {describe(function)}")
    if origin is None or name not in _DESCRIBING:
        return DECLINED
    value = getattr(origin.real, name)
    return trace.shadows.of(value, trace.shadows.reads.attribute(origin.source, name))


def _comes_first(entry: object) -> bool:
    """Whether a class's entry wins over the instance's own. One that only sets does not."""
    kind = type(entry)
    return hasattr(kind, "__get__") and (hasattr(kind, "__set__") or hasattr(kind, "__delete__"))


def object_attribute(trace: Trace, obj: Any, name: str) -> Any:
    """What `object.__getattribute__` does."""
    cls, journal = type(obj), trace.journal
    journal.check(obj)
    stored = instance_dict(obj) or {}
    entry = lookup(trace, cls.__mro__, name, guard_miss=name not in stored)

    def from_class() -> Any:
        trace.shadows.guard_absent(obj, name)
        if entry is UNBOUND or isinstance(entry, MemberDescriptorType):
            if cls is MethodType:
                return operations.get_attribute(obj.__func__, name)
            message = f"{cls.__name__!r} object has no attribute {name!r}"
            raise AttributeError(message, name=name)
        return bind(trace, entry, obj, cls)

    if isinstance(entry, NATIVE_STORAGE):
        try:
            value = entry.__get__(obj, cls)
        except AttributeError:
            value = UNBOUND
        if name == "__dict__" and value is not obj and not isinstance(obj, _CALLABLES):
            journal.need_original(obj)
            journal.owners[id(value)] = obj
        value = value.__wrapped__ if isinstance(value, Detour) else value  # A partial's `func`.
        return variables.bound(trace, value, from_class)
    if _comes_first(entry):
        return bind(trace, entry, obj, cls)
    if isinstance(obj, _CALLABLES) and name not in stored:
        tracking.touch(trace, vars(obj))
    return variables.bound(trace, stored.get(name, UNBOUND), from_class)


@operations.get_attribute.rule(ModuleType, Rank.CONTAINER)
def _module_attribute(trace: Trace, module: Any, name: str) -> Any:
    if name == "__dict__":
        raise Refusal(Reason.OPAQUE_OBJECT, f"the dict of the module {module.__name__}")
    if hasattr(ModuleType, name):
        return getattr(module, name)
    if library_of(module).is_steady:  # Its names change only when someone patches one.
        value = getattr(module, name)
        if vars(module).get(name) is not value:
            return value
        if not (callable(value) and is_users(value)):
            code = Code("{}[{}] is {}", vars(module), name, value)
            trace.shadows.reads.guard(code, f"{module.__name__}.{name}", Aspect.VALUE)
            return value

    def computed() -> Any:
        return _queried(trace, module, name)

    return variables.bound(trace, cell_value(trace.shadows.variable(vars(module), name)), computed)


@operations.get_attribute.rule(type, Rank.CONTAINER)
def _class_attribute(trace: Trace, cls: type, name: str) -> Any:
    meta = type(cls)
    if not any(map(is_users, cls.__mro__)):
        lookup(trace, cls.__mro__, name)  # For its guards.
        return getattr(cls, name)
    meta_entry = lookup(trace, meta.__mro__, name)
    if _comes_first(meta_entry):
        if name == "__dict__":
            raise Refusal(Reason.OPAQUE_OBJECT, f"the dict of the class {cls.__name__}")
        return bind(trace, meta_entry, cls, meta)

    def from_metaclass() -> Any:
        if meta_entry is not UNBOUND:
            return bind(trace, meta_entry, cls, meta)
        return _queried(trace, cls, name)

    entry = variables.bound(
        trace, lookup(trace, cls.__mro__, name, guard_miss=True), from_metaclass
    )
    is_enum_member = package_of(type(entry)) == "enum" and name in getattr(cls, "__members__", ())
    return getattr(cls, name) if is_enum_member else bind(trace, entry, UNBOUND, cls)


@operations.get_attribute.rule(super, Rank.CONTAINER)
def _super_attribute(trace: Trace, proxy: Any, name: str) -> Any:
    obj, cls = proxy.__self__, proxy.__self_class__
    if cls is None or name == "__class__":
        return getattr(proxy, name)
    later = cls.__mro__[cls.__mro__.index(proxy.__thisclass__) + 1 :]
    entry = lookup(trace, later, name)
    if entry is UNBOUND:
        return getattr(proxy, name)
    return bind(trace, entry, UNBOUND if obj is cls else obj, cls)


def _atom_attribute(trace: Trace, obj: Any, name: str) -> Any:
    """An object without an adapter: a library's, or one of a class that extends a library's."""
    cls = type(obj)
    entry = lookup(trace, cls.__mro__, name)
    is_own = name in (instance_dict(obj) or {})
    if isinstance(entry, FunctionType | classmethod | staticmethod) and not is_own:
        return bind(trace, entry, obj, cls)
    is_native = isinstance(entry, property) and module_of(entry.fget) == "nanobind"
    if isinstance(entry, property) and entry.fget and is_users(entry.fget) and not is_native:
        return bind(trace, entry, obj, cls)
    is_method = callable(entry) and not is_own
    is_outside = trace.shadows.is_outside(obj) or obj is jax.config
    if is_outside and not is_method and not compares_by_value(obj):
        return _queried(trace, obj, name)
    trace.untracked.use(obj)
    value = getattr(obj, name)
    if not isinstance(value, np.ndarray) or is_outside or not trace.untracked.has(obj):
        return value
    trace.untracked.note(value, obj)
    return tracking.adopt(trace, value)


def _queried(trace: Trace, obj: object, name: str) -> Any:
    if (value := query(trace, getattr, (obj, name, UNBOUND))) is UNBOUND:
        return getattr(obj, name)  # For its error. That it is missing has been guarded.
    return value


@operations.set_attribute.rule(object, Rank.OBJECT)
def _set_attribute(trace: Trace, obj: Any, name: str, value: Any) -> None:
    given = () if value is UNBOUND else (value,)
    if isinstance(obj, ModuleType) and is_users(obj):
        variables.set_global(vars(obj), name, value)
    elif isinstance(obj, type) and is_tracked_class(trace, obj):
        cell = trace.shadows.variable(obj, name)
        trace.journal.protect(cell)
        set_cell(cell, value)
    elif isinstance(obj, FunctionType) and adapter_for(obj) and not hasattr(FunctionType, name):
        operations.set_item(vars(obj), name, value)
    elif isinstance(obj, jax.Array) or type(obj) in PLAIN:
        (setattr if given else delattr)(probes.example(trace, obj), name, *given)
    elif not adapter_for(obj) or isinstance(obj, FunctionType):
        before_lasting_write(trace, obj, name)
        (setattr if given else delattr)(obj, name, *given)
    elif hook := python_method(trace, obj, "__setattr__" if given else "__delattr__"):
        operations.call(hook, (name, *given), {})
    else:
        set_object_attribute(trace, obj, name, value)


def before_lasting_write(trace: Trace, obj: object, name: str) -> None:
    """For an attribute that the journal cannot put back."""
    is_new_function = isinstance(obj, FunctionType) and not trace.shadows.is_outside(obj)
    if not ((is_new_function or trace.journal.birth(obj)) and is_on_every_path(trace, obj)):
        raise Refusal(Reason.OPAQUE_OBJECT, f"{describe(obj)}, whose .{name} is assigned,")


def set_object_attribute(trace: Trace, obj: Any, name: str, value: Any = UNBOUND) -> None:
    """What `object.__setattr__` and `object.__delattr__` do."""
    given = () if value is UNBOUND else (value,)
    entry = lookup(trace, type(obj).__mro__, name)
    if isinstance(entry, property) and (accessor := entry.fset if given else entry.fdel):
        operations.call(accessor, (obj, *given), {})
    elif setter := python_method(trace, entry, "__set__" if given else "__delete__"):
        operations.call(setter, (obj, *given), {})
    elif name in ("__class__", "__dict__") and trace.shadows.is_outside(obj):
        raise Refusal(Reason.UNSUPPORTED, f"assigning to {name}")
    elif name == "__class__" and any(
        trace.journal.birth(obj) < snapshot.time for snapshot in trace.journal.snapshots
    ):
        raise Refusal(Reason.UNSUPPORTED, "assigning to __class__ in a staged branch or loop")
    elif isinstance(obj, functools.partial) and not _comes_first(entry):
        if not given:
            object_attribute(trace, obj, name)
        operations.set_item(_dict_of_partial(trace, obj), name, value)
    else:
        if not given:
            object_attribute(trace, obj, name)
        trace.journal.before_write(obj)
        if name == "__dict__" and value is not instance_dict(obj):
            _change_dict(trace, obj, value)
        base = getattr(adapter_for(obj), "native_base", object)
        (base.__setattr__ if given else base.__delattr__)(obj, name, *given)


def _dict_of_partial(trace: Trace, partial: functools.partial[Any]) -> dict[str, Any]:
    """An empty one has not been followed so far. The keywords tell the partial's age."""
    journal, attributes = trace.journal, vars(partial)
    if not journal.is_known(attributes):
        if id(partial) in trace.shadows.records:
            raise Refusal(Reason.OPAQUE_OBJECT, "a partial, which gets its first attribute,")
        if journal.birth(partial.keywords) > trace.region.start.time:
            journal.register(attributes)
    return attributes


def _change_dict(trace: Trace, obj: object, new: object) -> None:
    """Call before `obj.__dict__ = new`. The journal follows a dict through only one object."""
    journal, since, old = trace.journal, trace.region.start.time, instance_dict(obj)
    is_free = isinstance(new, dict) and journal.birth(new) > since and id(new) not in journal.owners
    is_held = id(old) in journal.owners
    if not (new is obj or is_free) or (is_held and journal.birth(obj) < since):
        raise Refusal(Reason.UNSUPPORTED, "assigning to __dict__")
    if is_held:
        del journal.owners[id(old)]
        journal.register(old)
    if new is not obj:
        journal.before_write(new)
        journal.owners[id(new)] = obj


def super_(function: Any, cls: Any, first: Any) -> Any:
    """`super()` without arguments, whose frame Python would have inspected for them."""
    if function is not builtins.super:
        return operations.call(function, (), {})
    if not cls.__closure__:
        raise RuntimeError("super(): __class__ cell not found")
    owner, obj = (force(cell_value(thunk.__closure__[0])) for thunk in (cls, first))
    if obj is UNBOUND or owner is UNBOUND:
        problem = "arg[0] deleted" if obj is UNBOUND else "empty __class__ cell"
        raise RuntimeError(f"super(): {problem}")
    if not isinstance(owner, type):
        raise RuntimeError(f"super(): __class__ is not a type ({type(owner).__name__})")
    if current() and isinstance(obj, Choice):
        obj.concrete()
    return super(owner, obj)
