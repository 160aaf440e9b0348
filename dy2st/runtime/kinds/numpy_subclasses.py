"""Simple subclasses of `ndarray`: those that add attributes, methods and operators.

NumPy computes on the plain array. Which results are instances, and of which operand each is told by
`__array_finalize__`, is found by running the call on examples of a subclass that takes notes.
"""

import functools
import warnings
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.libraries.numpy.forms import Function
from dy2st.runtime.objects import probes, tracking, variables
from dy2st.runtime.objects.lookups import bind, lookup
from dy2st.staging.trace import Trace
from dy2st.state.numpy_inputs import is_simple_subclass, own_classes
from dy2st.state.provenance import describe, is_users
from dy2st.values import operations
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.numpy_subclasses import NumpySubclass
from dy2st.values.operations import ARITHMETIC, DECLINED, METHOD_NAMES, UNARY, Args, Kwargs, Rank
from dy2st.values.plain import UNBOUND
from dy2st.values.scalars import NumpyScalar

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_FOLLOWED = ("__new__", "__init__", "__array_finalize__", "__doc__", "__hash__")


def _is_subclass(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, np.ndarray) and value is not np.ndarray


def _check_simple(cls: type) -> None:
    if not is_simple_subclass(cls):
        raise Refusal(Reason.UNSUPPORTED, f"the array class {cls.__name__}")


def _own_method(trace: Trace, value: object, name: str) -> Any:
    if not isinstance(value, NumpySubclass):
        return None
    entry = lookup(trace, own_classes(value.cls), name)
    return None if entry is UNBOUND else bind(trace, entry, value, value.cls)


def _instance(trace: Trace, cls: type, array: NumpyArray, parent: object) -> NumpySubclass:
    _check_simple(cls)
    instance: NumpySubclass = tracking.new(NumpySubclass.around(cls, array))
    if finalize := _own_method(trace, instance, "__array_finalize__"):
        operations.call(finalize, (parent,), {})
    return instance


@operations.call.rule(type, Rank.USERS)
def _construct(trace: Trace, cls: type, args: Args, kwargs: Kwargs) -> Any:
    if not (_is_subclass(cls) and is_users(cls)):
        return DECLINED
    _check_simple(cls)
    instance = operations.call(operations.get_attribute(cls, "__new__"), (cls, *args), kwargs)
    if initialize := _own_method(trace, instance, "__init__"):
        operations.call(initialize, args, kwargs)
    return instance


@operations.call.rule((BuiltinFunctionType, MethodDescriptorType), Rank.USERS + 1)
def _allocate_or_cast(trace: Trace, function: Function, args: Args, kwargs: Kwargs) -> Any:
    if function is np.ndarray.__new__ and args and _is_subclass(args[0]):
        return _instance(trace, args[0], _allocated(trace, *args[1:], **kwargs), None)
    if function is not np.ndarray.view or len(given := (*args, *kwargs.values())) != 2:
        return DECLINED
    source, cls = given
    if not (isinstance(source, NumpyArray) and (cls is np.ndarray or _is_subclass(cls))):
        return DECLINED
    plain = operations.get_item(source.array if isinstance(source, NumpySubclass) else source, ...)
    return plain if cls is np.ndarray else _instance(trace, cls, plain, source)


def _allocated(
    trace: Trace, shape: Any, dtype: Any = float, buffer: Any = None, *rest: Any, **options: Any
) -> Any:
    blank = operations.call(np.zeros, (shape, dtype), {})
    if buffer is None and not rest and not options:
        return blank
    example = probes.example(trace, buffer, 0)
    is_whole = type(example) is np.ndarray and example.flags.c_contiguous
    if (
        rest
        or options
        or not (is_whole and (example.dtype, example.size) == (blank.dtype, blank.size))
    ):
        raise Refusal(Reason.UNSUPPORTED, "making an array on part of another's memory")
    plain = buffer.array if isinstance(buffer, NumpySubclass) else buffer
    return operations.call(np.reshape, (plain, shape), {})


@operations.get_attribute.rule(NumpySubclass, Rank.USERS)
def _get_attribute(trace: Trace, instance: NumpySubclass, name: str) -> Any:
    trace.journal.check(instance)
    cls, entry = instance.cls, lookup(trace, own_classes(instance.cls), name)
    if name in ("__dict__", "__weakref__"):
        raise Refusal(Reason.UNSUPPORTED, f"the attribute .{name} of a NumPy array")

    def from_class() -> Any:
        if entry is not UNBOUND:
            return bind(trace, entry, instance, cls)
        if not hasattr(np.ndarray, name):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}", name=name)
        return DECLINED

    stored = UNBOUND if hasattr(type(entry), "__set__") else instance.contents.get(name, UNBOUND)
    return variables.bound(trace, stored, from_class)


@operations.set_attribute.rule(NumpySubclass, Rank.USERS)
def _set_attribute(trace: Trace, instance: NumpySubclass, name: str, value: Any) -> Any:
    entry = lookup(trace, own_classes(instance.cls), name)
    if isinstance(entry, property) and entry.fset and value is not UNBOUND:
        return operations.call(entry.fset, (instance, value), {})
    is_special = hasattr(type(entry), "__set__") or hasattr(np.ndarray, name)
    if value is UNBOUND or is_special or trace.shadows.is_outside(instance):
        raise Refusal(Reason.OPAQUE_OBJECT, f"a NumPy array, whose .{name} is assigned,")
    trace.journal.before_write(instance)
    instance.contents[name] = value
    return None


@operations.unary.rule(NumpySubclass, Rank.USERS)
def _unary(trace: Trace, symbol: str, instance: NumpySubclass) -> Any:
    method = _own_method(trace, instance, f"__{UNARY[symbol]}__")
    return operations.call(method, (), {}) if method else DECLINED


@operations.binary.rule(NumpySubclass, Rank.USERS)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    name = METHOD_NAMES[symbol]
    is_in_place = name not in _MIRRORED and name not in ARITHMETIC.values()
    own = _own_method(trace, left, f"__{name}__")
    if is_in_place and not own and isinstance(left, NumpyArray):
        return DECLINED
    mirrored = _MIRRORED.get(name) or "r" + (name[1:] if is_in_place else name)
    reflected = _own_method(trace, right, f"__{mirrored}__")
    is_alike = isinstance(left, NumpySubclass) and left.cls is getattr(right, "cls", None)
    if reflected and not is_alike:
        if isinstance(left, NumpySubclass | NumpyScalar | np.generic):
            raise Refusal(Reason.UNSUPPORTED, f"this `{symbol}` on a subclass of ndarray")
        own, right = reflected, left
    result = operations.call(own, (right,), {}) if own else DECLINED
    return DECLINED if result is NotImplemented else result


class _Noting(np.ndarray[Any, Any]):
    """Keeps the array that it was made from."""

    parent: Any = None

    def __array_finalize__(self, parent: Any) -> None:
        self.parent = parent


@functools.cache
def _noting_class(overridden: frozenset[str]) -> type[_Noting]:
    """NumPy's own Python code might call a method that the user has replaced."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Refusal(Reason.UNSUPPORTED, "NumPy's use of a subclass's own method")

    return type("Noting", (_Noting,), dict.fromkeys(overridden, refuse))


def as_instances(
    trace: Trace, given: list[NumpySubclass], call: tuple[Function, Args, Kwargs], result: Any
) -> Any:
    """`result`, which `call` gave for plain arrays, as it is with instances in their place."""
    function, args, kwargs = call
    cls = given[0].cls
    if any(instance.cls is not cls for instance in given):
        raise Refusal(Reason.UNSUPPORTED, "mixing subclasses of ndarray")
    names = {name for base in own_classes(cls) for name in vars(base) if name in vars(np.ndarray)}
    noting = _noting_class(frozenset(names.difference(_FOLLOWED)))
    made = {id(one): probes.example(trace, one.array).view(noting) for one in given}
    originals = {id(made[id(one)]): one for one in given}
    try:
        args, kwargs = probes.example(trace, (args, kwargs), 1, made)
        with probes.eagerly(), warnings.catch_warnings(action="ignore"):
            expected = function(*args, **kwargs)
    except Exception:
        raise Refusal(Reason.UNSUPPORTED, f"{describe(function)} on a {cls.__name__}") from None

    def adapted(example: Any, plain: Any) -> Any:
        if isinstance(example, list | tuple):
            items = list(map(adapted, example, plain))
            return tracking.new(items) if type(plain) is list else tuple.__new__(type(plain), items)
        if not isinstance(example, _Noting) or id(example) in originals:
            return originals.get(id(example), plain)
        array = operations.call(np.asarray, (plain,), {})
        parent = None if example.parent is None else adapted(example.parent, array)
        return _instance(trace, cls, array, parent)

    return adapted(expected, result)
