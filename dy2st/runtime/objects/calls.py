"""Calls that lead to converted code, or to the methods of Python's own objects."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.rewrite.build import cells_of, is_rewritten, rebuild
from dy2st.runtime.objects import attributes, container_methods, text, tracking
from dy2st.runtime.objects.direct import callee, with_keywords
from dy2st.runtime.objects.lookups import lookup, python_method
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import cell_value, unbound
from dy2st.state.provenance import Wrapper, describe, is_users, package_of
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank

_PLACEHOLDER = getattr(functools, "Placeholder", object())  # Since Python 3.14.
_TEXT_METHODS = frozenset(
    "format format_map join upper lower title capitalize strip lstrip rstrip ljust rjust center "
    "zfill replace removeprefix removesuffix".split()
)


@operations.call.rule(FunctionType, Rank.USERS)
def _call_function(trace: Trace, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
    if is_rewritten(function.__code__):
        tracking.opened(trace, function.__kwdefaults__)
        result = function(*args, **kwargs)
        return tracking.new(result) if type(result) is GeneratorType else result
    if function in trace.calls.unconverted:
        return function(*args, **kwargs)
    if is_users(function):
        return operations.call(tracking.outside(trace, function, function.__name__), args, kwargs)
    return DECLINED


@operations.call.rule(MethodType, Rank.USERS)
def _call_method(trace: Trace, method: MethodType, args: Args, kwargs: Kwargs) -> Any:
    return operations.call(method.__func__, (method.__self__, *args), kwargs)


@operations.call.rule(Wrapper, Rank.USERS)
def _call_wrapped(trace: Trace, wrapper: Wrapper, args: Args, kwargs: Kwargs) -> Any:
    return operations.call(wrapper.__wrapped__, args, kwargs)


@operations.call.rule(functools.partial, Rank.USERS)
def _call_partial(trace: Trace, partial: Any, args: Args, kwargs: Kwargs) -> Any:
    keywords = tracking.opened(trace, partial.keywords) | kwargs
    if sum(arg is _PLACEHOLDER for arg in partial.args) > len(args):
        return partial(*args)  # For Python's own error.
    rest = iter(args)
    filled = [next(rest) if arg is _PLACEHOLDER else arg for arg in partial.args]
    return operations.call(partial.func, (*filled, *rest), keywords)


@operations.call.rule((BuiltinFunctionType, MethodWrapperType), Rank.USERS)
def _call_bound_builtin(trace: Trace, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(method.__self__, ModuleType | type | None):
        return DECLINED
    if (entry := unbound(method)) is None:
        raise Refusal(Reason.IMPURE_CALL, describe(method))
    return operations.call(entry, (method.__self__, *args), kwargs)


@operations.call.rule(object, Rank.USERS - 1)
def _call_object(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if is_users(type(function)) and (method := python_method(trace, function, "__call__")):
        return operations.call(method, args, kwargs)
    if isinstance(function, type) and _has_plain_constructor(trace, function):
        return _construct(trace, function, args, kwargs)
    if id(function) in trace.shadows.unwrapped and not callable(function):
        return operations.call(operations.get_attribute(function, "forward"), args, kwargs)
    return DECLINED


@operations.call.rule((MethodDescriptorType, WrapperDescriptorType), Rank.CONTAINER)
def _native_method(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not args or isinstance(args[0], Choice):
        return DECLINED
    obj, name = args[0], function.__name__
    if name in ("__setattr__", "__delattr__") and adapter_for(obj):
        return attributes.set_object_attribute(trace, *args)
    if name == "__getattribute__" and adapter_for(obj):
        return attributes.object_attribute(trace, *args)
    is_binding = name == "__get__" and isinstance(obj, MethodDescriptorType | WrapperDescriptorType)
    if is_binding or (name == "__init__" and function.__objclass__ is object):
        return function(*args, **kwargs)
    if name == "__init__" and isinstance(obj, BaseException):
        trace.journal.before_write(obj)
        return function(*args, **kwargs)
    if isinstance(obj, list | dict | deque | set) and adapter_for(obj):
        return container_methods.call_method(trace, function, obj, args[1:], kwargs)
    if text.is_text(obj):
        if name == "join" and len(args) == 2:
            args = (obj, tuple(operations.iterate(args[1])))
        gives_text = name in _TEXT_METHODS
        apply = _text_method(function, tuple(kwargs))
        return text.on_host(trace, apply, [*args, *kwargs.values()], str if gives_text else object)
    return DECLINED


@functools.lru_cache(maxsize=256)
def _text_method(function: Callable[..., Any], keywords: tuple[str, ...]) -> Callable[..., Any]:
    """One object for each, so that the text of one trip of a loop is like that of the next."""
    return functools.partial(with_keywords, function, keywords)


def _has_plain_constructor(trace: Trace, cls: Any) -> bool:
    if type(cls).__call__ is not type.__call__ or not isinstance(cls.__new__, BuiltinFunctionType):
        return False
    if issubclass(cls, BaseException):
        return not issubclass(cls, BaseExceptionGroup | OSError)
    return is_users(cls) and cls.__new__ is object.__new__ and cls.__init__ is not object.__init__


def _construct(trace: Trace, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    if hasattr(cls, "__del__"):  # It would run once, when the trace is dropped.
        raise Refusal(Reason.IMPURE_CALL, f"making {cls.__name__}, which has a finalizer,")
    obj = cls.__new__(cls, *args) if issubclass(cls, BaseException) else object.__new__(cls)
    if not adapter_for(obj):
        raise Refusal(Reason.IMPURE_CALL, f"making {describe(obj)}")
    trace.journal.register(obj)
    initializer = lookup(trace, cls.__mro__, "__init__")
    if dataclasses.is_dataclass(cls) and package_of(initializer) == "dataclasses":
        initializer = _with_routed_factories(initializer, cls)
    if (result := operations.call(initializer, (obj, *args), kwargs)) is not None:
        raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return obj


def _with_routed_factories(initializer: FunctionType, cls: Any) -> FunctionType:
    """A field's `default_factory` may be a clock, or a class of the user's."""
    factories = {id(field.default_factory) for field in dataclasses.fields(cls)}
    cells = cells_of(initializer)
    for name, cell in cells.items():
        if callable(value := cell_value(cell)) and id(value) in factories:
            cells[name] = CellType(callee(value))
    return rebuild(initializer, initializer.__code__, cells)
