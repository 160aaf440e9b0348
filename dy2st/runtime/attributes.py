"""Python's attribute protocol, step by step, so that each read is guarded and each write logged."""

import builtins
import functools
import operator
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import (
    calls,
    cut_arrays,
    items,
    numbers,
    numpy_arrays,
    objects,
    probes,
    text,
    variables,
)
from dy2st.staging.branches import split
from dy2st.staging.trace import PYTHON, Trace, current
from dy2st.state import provenance
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import cell_value, set_cell
from dy2st.state.adapters.instances import instance_dict
from dy2st.state.provenance import describe, is_users, package_of
from dy2st.state.reads import compares_by_value
from dy2st.state.stand_ins import PLAIN, UNBOUND, Choice, Cut, Deferred, NumpyArray, Symbol, force

_NATIVE_STORAGE = (MemberDescriptorType, GetSetDescriptorType)


def get_attribute(trace: Trace, obj: Any, name: str) -> Any:
    cls = type(obj)
    if cls in PLAIN:
        return getattr(obj, name)
    if issubclass(cls, ModuleType):
        return _module_attribute(trace, obj, name)
    if issubclass(cls, Tracer):
        return _tracer_attribute(trace, obj, name)
    if cls is Cut:
        return cut_arrays.get_attribute(trace, obj, name)
    if cls is Choice:
        return split(trace, obj, lambda option: get_attribute(trace, option, name))
    if issubclass(cls, NumpyArray):
        return numpy_arrays.get_attribute(trace, obj, name)
    if issubclass(cls, Symbol | Deferred):
        return _host_attribute(trace, obj, name)
    if issubclass(cls, type):
        return _class_attribute(trace, obj, name)
    if cls is super:
        return _super_attribute(trace, obj, name)
    if not adapter_for(obj):
        return _atom_attribute(trace, obj, name)
    try:
        hook = python_method(trace, obj, "__getattribute__")
        if hook and package_of(hook.__func__) != "equinox":  # Its hook only wraps bound methods.
            return calls.call(trace, hook, (name,), {})
        return object_attribute(trace, obj, name)
    except AttributeError:
        if not (fallback := python_method(trace, obj, "__getattr__")):
            raise
    return calls.call(trace, fallback, (name,), {})


def _is_tracked_class(trace: Trace, cls: type) -> bool:
    return is_users(cls) and not trace.journal.birth(cls)


def lookup(trace: Trace, classes: tuple[type, ...], name: str, guard_miss: bool = False) -> Any:
    """The first entry called `name` in `classes`, or `UNBOUND`."""
    shadows = trace.shadows
    if not guard_miss and not any(
        name in vars(c) or (id(c), name) in shadows.variables for c in classes
    ):
        return UNBOUND
    for cls in classes:
        entry = vars(cls).get(name, UNBOUND)
        if _is_tracked_class(trace, cls) and not isinstance(entry, _NATIVE_STORAGE):
            entry = force(cell_value(shadows.variable(cls, name)))
        if entry is not UNBOUND:
            return entry
    return UNBOUND


def python_method(trace: Trace, obj: Any, name: str) -> Any:
    """The special method `name` of `obj`, bound, if it is written in Python."""
    if (
        type(obj) in PLAIN
        or isinstance(obj, Tracer)
        or package_of(type(obj)) in ("dy2st", "jaxlib")
    ):
        return None
    entry = lookup(trace, type(obj).__mro__, name)
    if isinstance(entry, WrapperDescriptorType | MethodDescriptorType):
        # Under another name, as in `__getattr__ = dict.__getitem__`, it is the user's doing.
        return MethodType(entry, obj) if entry.__name__ != name and is_users(type(obj)) else None
    if entry is UNBOUND or entry is None or isinstance(entry, BuiltinFunctionType):
        return None
    method = _bind(trace, entry, obj, type(obj))
    return (
        method
        if type(method) is MethodType
        else MethodType(lambda _, *a, **k: calls.call(trace, method, a, k), obj)
    )


def _bind(trace: Trace, entry: Any, obj: Any, cls: type) -> Any:
    """Apply the descriptor protocol. `obj` is `UNBOUND` for access through the class."""
    kind, instance = type(entry), None if obj is UNBOUND else obj
    if isinstance(entry, provenance.Wrapper):
        return _bind(trace, entry.__wrapped__, obj, cls)
    if kind is property and obj is not UNBOUND and entry.fget:
        return calls.call(trace, entry.fget, (obj,), {})
    if kind is functools.cached_property and obj is not UNBOUND:
        value = calls.call(trace, get_attribute(trace, entry, "func"), (obj,), {})
        trace.journal.before_write(obj)
        vars(obj)[entry.attrname] = value
        return value
    if not hasattr(kind, "__get__"):
        return entry
    if getter := python_method(trace, entry, "__get__"):
        return calls.call(trace, getter, (instance, cls), {})
    return kind.__get__(entry, instance, cls)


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
                return get_attribute(trace, obj.__func__, name)
            message = f"{cls.__name__!r} object has no attribute {name!r}"
            raise AttributeError(message, name=name)
        return _bind(trace, entry, obj, cls)

    if isinstance(entry, _NATIVE_STORAGE):
        try:
            value = entry.__get__(obj, cls)
        except AttributeError:
            value = UNBOUND
        if name == "__dict__" and value is not obj and cls is not FunctionType:
            journal.owners[id(value)] = obj
        return variables.bound(trace, value, from_class)
    if hasattr(type(entry), "__set__"):
        return _bind(trace, entry, obj, cls)
    if cls is FunctionType and name not in stored:
        objects.touch(trace, vars(obj))
    return variables.bound(trace, stored.get(name, UNBOUND), from_class)


def _module_attribute(trace: Trace, module: Any, name: str) -> Any:
    if package_of(module) in provenance.FRAMEWORKS or hasattr(ModuleType, name):
        if name == "__dict__":
            raise Refusal(Reason.OPAQUE_OBJECT, f"the dict of the module {module.__name__}")
        return getattr(module, name)

    def computed() -> Any:
        return calls.query(trace, getattr, (module, name))

    return variables.bound(trace, cell_value(trace.shadows.variable(vars(module), name)), computed)


def _tracer_attribute(trace: Trace, tracer: Any, name: str) -> Any:
    flavour = trace.flavour(tracer)
    if flavour is PYTHON or name in numbers.ARRAY_METHODS:
        return numbers.get_attribute(trace, tracer, name)
    if flavour is not None:
        return numpy_arrays.get_attribute(trace, tracer, name)
    if name == "__class__":
        return type(probes.dummy(trace, tracer))
    try:
        return getattr(tracer, name)
    except AttributeError:
        getattr(probes.dummy(trace, tracer), name)  # Raises if eager mode would.
        raise Refusal(Reason.NEEDS_VALUE, f"the attribute .{name}") from None


def _host_attribute(trace: Trace, value: Symbol | Deferred, name: str) -> Any:
    kind = value.kind if isinstance(value, Deferred) else type(value.sample)
    member = getattr(kind() if isinstance(value, Deferred) else value.sample, name)
    if name == "__class__":
        return kind
    if callable(member):
        return MethodType(getattr(kind, name), value)
    return text.on_host(trace, operator.attrgetter(name), [value], type(member))


def _class_attribute(trace: Trace, cls: type, name: str) -> Any:
    meta = type(cls)
    if not any(map(is_users, cls.__mro__)):
        return getattr(cls, name)
    meta_entry = lookup(trace, meta.__mro__, name)
    if hasattr(type(meta_entry), "__set__"):
        if name == "__dict__":
            raise Refusal(Reason.OPAQUE_OBJECT, f"the dict of the class {cls.__name__}")
        return _bind(trace, meta_entry, cls, meta)

    def from_metaclass() -> Any:
        if meta_entry is not UNBOUND:
            return _bind(trace, meta_entry, cls, meta)
        return calls.query(trace, getattr, (cls, name))

    entry = variables.bound(
        trace, lookup(trace, cls.__mro__, name, guard_miss=True), from_metaclass
    )
    is_enum_member = package_of(type(entry)) == "enum" and name in getattr(cls, "__members__", ())
    return getattr(cls, name) if is_enum_member else _bind(trace, entry, UNBOUND, cls)


def _super_attribute(trace: Trace, proxy: Any, name: str) -> Any:
    obj, cls = proxy.__self__, proxy.__self_class__
    if cls is None or name == "__class__":
        return getattr(proxy, name)
    later = cls.__mro__[cls.__mro__.index(proxy.__thisclass__) + 1 :]
    entry = lookup(trace, later, name)
    if entry is UNBOUND:
        return getattr(proxy, name)
    return _bind(trace, entry, UNBOUND if obj is cls else obj, cls)


def _atom_attribute(trace: Trace, obj: Any, name: str) -> Any:
    """An object without an adapter: a library's, or one of a class that extends a library's."""
    cls = type(obj)
    entry = lookup(trace, cls.__mro__, name)
    is_own = name in (instance_dict(obj) or {})
    if isinstance(entry, FunctionType | classmethod | staticmethod) and not is_own:
        return _bind(trace, entry, obj, cls)
    if isinstance(entry, property) and entry.fget and is_users(entry.fget):
        return _bind(trace, entry, obj, cls)
    is_method = callable(entry) and not is_own
    is_outside = trace.shadows.is_outside(obj) or obj is jax.config
    if is_method or not is_outside or compares_by_value(obj):
        return getattr(obj, name)
    return calls.query(trace, getattr, (obj, name))


def set_attribute(trace: Trace, obj: Any, name: str, value: Any) -> None:
    """Assign an attribute, or with `UNBOUND`, delete it."""
    given = () if value is UNBOUND else (value,)
    if isinstance(obj, Choice):
        split(trace, obj, lambda option: set_attribute(trace, option, name, value))
    elif isinstance(obj, ModuleType) and is_users(obj):
        variables.set_global(vars(obj), name, value)
    elif isinstance(obj, type) and _is_tracked_class(trace, obj):
        cell = trace.shadows.variable(obj, name)
        trace.journal.protect(cell)
        set_cell(cell, value)
    elif isinstance(obj, FunctionType) and adapter_for(obj) and not hasattr(FunctionType, name):
        items.set_item(trace, vars(obj), name, value)
    elif isinstance(obj, jax.Array) or type(obj) in PLAIN:
        (setattr if given else delattr)(probes.dummy(trace, obj), name, *given)
    elif not adapter_for(obj) or isinstance(obj, NumpyArray | FunctionType):
        is_new_function = isinstance(obj, FunctionType) and not trace.shadows.is_outside(obj)
        if not is_new_function and trace.journal.birth(obj) < trace.region.start.time:
            raise Refusal(Reason.OPAQUE_OBJECT, f"{describe(obj)}, whose .{name} is assigned,")
        (setattr if given else delattr)(obj, name, *given)
    elif hook := python_method(trace, obj, "__setattr__" if given else "__delattr__"):
        calls.call(trace, hook, (name, *given), {})
    else:
        set_object_attribute(trace, obj, name, value)


def set_object_attribute(trace: Trace, obj: Any, name: str, value: Any = UNBOUND) -> None:
    """What `object.__setattr__` and `object.__delattr__` do."""
    given = () if value is UNBOUND else (value,)
    entry = lookup(trace, type(obj).__mro__, name)
    if isinstance(entry, property) and (accessor := entry.fset if given else entry.fdel):
        calls.call(trace, accessor, (obj, *given), {})
    elif setter := python_method(trace, entry, "__set__" if given else "__delete__"):
        calls.call(trace, setter, (obj, *given), {})
    elif name in ("__class__", "__dict__") and trace.shadows.is_outside(obj):
        raise Refusal(Reason.UNSUPPORTED, f"assigning to {name}")
    else:
        if not given:
            object_attribute(trace, obj, name)
        trace.journal.before_write(obj)
        base = getattr(adapter_for(obj), "native_base", object)
        (base.__setattr__ if given else base.__delattr__)(obj, name, *given)


def super_(function: Any, cls: Any, first: Any) -> Any:
    """`super()` without arguments, whose frame Python would have inspected for them."""
    if function is not builtins.super:
        return calls.callee(function)()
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
