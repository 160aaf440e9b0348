"""The built-in functions that look at types and attributes."""

import functools
import operator
from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType, UnionType
from typing import Any, Union, get_args, get_origin

import jax

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Aspect, Code
from dy2st.ir.arrays import is_free
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.indexed import IndexedIterator
from dy2st.staging import promotions
from dy2st.staging.branches import land
from dy2st.staging.exits import RETURN, Jump, Raised
from dy2st.staging.trace import Trace
from dy2st.state.adapters.instances import instance_dict
from dy2st.state.provenance import describe, is_users, library_of, package_of
from dy2st.values import operations
from dy2st.values.choices import may_be_missing
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import NumpyScalar


@handles(type)
def _exact_type(trace: Trace, value: object, /) -> type:
    _need_eager_type(trace, value, lambda _: True)
    return _type(value)


def _need_eager_type(trace: Trace, value: object, is_seen: Callable[[type], bool]) -> None:
    if not promotions.need_eager_type(trace, value, is_seen):
        raise Refusal(Reason.NEEDS_VALUE, "the type of a number that a branch or loop chose")


def _type(value: object) -> type:
    cls = value.eager_type if isinstance(value, StandIn | IndexedIterator) else type(value)
    return _array_class() if issubclass(cls, Tracer) or cls is jax.Array else cls


@functools.cache
def _array_class() -> type:
    with probes.eagerly():
        return type(jax.device_put(0))


@handles(isinstance)
def _isinstance(trace: Trace, value: object, kinds: Any, /) -> bool:
    if not isinstance(value, StandIn | Tracer):
        return isinstance(value, kinds) or _guard_unregistered(trace, type(value), kinds)
    members = _members(kinds)
    if any(map(_users_test, members)):
        return any(_by_the_users_test(trace, value, kind) for kind in members)
    if any(_has_own_test(kind, value) for kind in members):
        return _by_a_librarys_test(trace, value, kinds)
    try:
        holds: bool = _issubclass(trace, _type(value), kinds)
        _need_eager_type(trace, value, lambda former: issubclass(former, kinds) != holds)
        return holds
    except TypeError:  # As for a protocol with attributes, which only an instance can be held to.
        return isinstance(probes.example(trace, value), kinds)


def _members(kinds: Any) -> list[Any]:
    is_several = type(kinds) is tuple or get_origin(kinds) in (Union, UnionType)
    parts = (kinds if type(kinds) is tuple else get_args(kinds)) if is_several else None
    return [kinds] if parts is None else [member for part in parts for member in _members(part)]


def _has_own_test(kind: object, value: object) -> bool:
    """Whether it looks at more than a value's class, as jaxtyping's `Float[Array, "n"]` does."""
    test = getattr(type(kind), "__instancecheck__", None)
    if type(test) is not FunctionType or library_of(test).is_standard:
        return False
    return package_of(test) != "jax" or isinstance(value, NumpyScalar)


def _users_test(kind: object) -> FunctionType | None:
    test = getattr(type(kind), "__instancecheck__", None)
    return test if type(test) is FunctionType and is_users(test) else None


def _by_the_users_test(trace: Trace, value: object, kind: Any) -> bool:
    if not (test := _users_test(kind)):
        return bool(_isinstance(trace, value, kind))
    is_held = operations.call(tracking.outside(trace, test, test.__name__), (kind, value), {})
    return bool(operations.call(bool, (is_held,), {}))


def _by_a_librarys_test(trace: Trace, value: object, kinds: Any) -> bool:
    """A library for JAX takes a tracer as it takes an array."""
    if isinstance(value, Tracer) and any(map(is_free, value.shape)):
        return isinstance(value, kinds)
    answers = set()
    for fill in (1, 2, 0):
        example = probes.example(trace, value, fill)
        with probes.eagerly():
            answers.add(isinstance(example, kinds))
    if len(answers) > 1 or (isinstance(value, NumpyArray) and any(map(is_free, value.data.shape))):
        raise Refusal(Reason.NEEDS_VALUE, "this use of isinstance()")
    return answers.pop()


@handles(issubclass)
def _issubclass(trace: Trace, cls: Any, kinds: Any, /) -> bool:
    return issubclass(cls, kinds) or _guard_unregistered(trace, cls, kinds)


def _guard_unregistered(trace: Trace, cls: type, kinds: Any) -> bool:
    """A no turns into a yes when the class is registered with an abstract one."""
    for kind in kinds if type(kinds) is tuple else get_args(kinds) or [kinds]:
        # One that is made by calling `ABCMeta` gets that module's name.
        is_open = isinstance(kind, ABCMeta) and (
            is_users(kind) or is_users(cls) or kind.__module__ == "abc"
        )
        if is_open and not trace.journal.birth(cls) and not trace.journal.birth(kind):
            code = Code("not issubclass({}, {})", cls, kind)
            trace.shadows.reads.guard(code, cls.__name__, Aspect.TYPE)
    return False


@handles(callable)
def _callable(trace: Trace, value: Any, /) -> bool:
    return callable(value)


@handles(super, slice)
def _plain_call(function: Any, trace: Trace, /, *args: Any) -> Any:
    return function(*args) if args else DECLINED


@handles(getattr)
def _getattr(trace: Trace, obj: Any, name: Any, default: Any = UNBOUND, /) -> Any:
    get = functools.partial(operations.get_attribute, obj, _name(name))
    return get() if default is UNBOUND else _or_default(trace, get, default)


@handles(hasattr)
def _hasattr(trace: Trace, obj: Any, name: Any, /) -> Any:
    return _or_default(trace, lambda: (operations.get_attribute(obj, _name(name)), True)[1], False)


def _name(name: Any) -> str:
    name = tracking.key(name)
    if not isinstance(name, str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    return name


def _or_default(trace: Trace, get: Callable[[], Any], default: Any) -> Any:
    def attempt() -> Jump:
        start = trace.journal.now()
        try:
            value = get()
        except AttributeError:
            value = default
        for exit in trace.parked_since(start):
            if isinstance(exit.kind, Raised) and issubclass(exit.kind.type, AttributeError):
                exit.kind, exit.value = RETURN, default
        return Jump(RETURN, value)

    jump = land(trace, attempt, RETURN)
    return jump.value if jump else None


@handles(setattr, delattr)
def _setattr(function: Any, trace: Trace, obj: Any, name: Any, value: Any = UNBOUND, /) -> Any:
    if (value is UNBOUND) is not (function is delattr):
        return DECLINED
    return operations.set_attribute(obj, _name(name), value)


@operations.call.rule(operator.attrgetter, Rank.OBJECT + 1)
def _call_getter(trace: Trace, getter: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) != 1 or kwargs:
        return DECLINED
    paths = [name.split(".") for name in getter.__reduce__()[1]]
    found = tuple(functools.reduce(operations.get_attribute, path, args[0]) for path in paths)
    return found if found[1:] else found[0]


@handles(dir)
def _dir(trace: Trace, value: object, /) -> Any:
    if not isinstance(value, StandIn | Tracer):
        if any(map(may_be_missing, (instance_dict(value) or {}).values())):
            raise Refusal(Reason.UNKNOWN_CONTENTS, describe(value))
        return DECLINED
    return tracking.new(dir(probes.example(trace, value)))


@handles(vars)
def _vars(trace: Trace, obj: Any, /) -> Any:
    return operations.get_attribute(obj, "__dict__") if hasattr(obj, "__dict__") else vars(obj)
