"""Deciding how each call is traced: converted, handed to a library, staged or refused."""

import dataclasses
import functools
import math
from collections import deque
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

import jax

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.rewrite.build import cells_of, is_rewritten, rebuild
from dy2st.runtime import (
    attributes,
    builtin_functions,
    cut_arrays,
    derivative_rules,
    free_sizes,
    items,
    joins,
    library,
    numbers,
    numpy_arrays,
    objects,
    probes,
    purity,
    reporting,
    text,
)
from dy2st.staging.trace import Trace, current
from dy2st.staging.trips import apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import cell_value
from dy2st.state.provenance import Wrapper, describe, is_users, module_of, package_of
from dy2st.state.stand_ins import UNBOUND, Choice, Cut, NumpyArray, Symbol, force

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CACHED_FUNCTION = type(functools.cache(len))


def callee(function: Any) -> Any:
    trace = current()
    if trace is None:
        return function
    return lambda *args, **kwargs: call(trace, function, args, kwargs)


def call(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    kind = type(function)
    if kind is FunctionType:
        if is_rewritten(function.__code__):
            objects.opened(trace, function.__kwdefaults__)
            result = function(*args, **kwargs)
            return objects.new(result) if type(result) is GeneratorType else result
        if module_of(function).startswith("dy2st.runtime"):
            return function(*args, **kwargs)
        if is_users(function):
            return call(trace, objects.outside(trace, function, function.__name__), args, kwargs)
    if kind is MethodType:
        return call(trace, function.__func__, (function.__self__, *args), kwargs)
    if isinstance(function, Wrapper):
        return call(trace, function.__wrapped__, args, kwargs)
    if isinstance(function, functools.partial):
        keywords = objects.opened(trace, function.keywords) | kwargs
        return call(trace, function.func, (*function.args, *args), keywords)
    if kind is Choice:
        return objects.for_each_choice(trace, [function], lambda f: call(trace, f, args, kwargs))
    if kind in (BuiltinFunctionType, MethodWrapperType):
        owner = function.__self__
        if not isinstance(owner, ModuleType | type | None):
            return call(trace, _unbound(function), (owner, *args), kwargs)
    method = attributes.python_method(trace, function, "__call__") if is_users(kind) else None
    if method:
        return call(trace, method, args, kwargs)
    if isinstance(function, type) and _has_plain_constructor(trace, function):
        return _construct(trace, function, args, kwargs)
    if (
        kind in (MethodDescriptorType, WrapperDescriptorType)
        and args
        and not isinstance(args[0], Choice)
    ):
        result = _native_method(trace, function, args, kwargs)
        if result is not UNBOUND:
            return result
    return _call_foreign(trace, function, args, kwargs)


def _unbound(method: Any) -> Any:
    """The class's own entry behind a bound built-in method, which `super()` may have found."""
    owner, name = method.__self__, method.__name__
    for cls in type(owner).__mro__:
        entry = vars(cls).get(name)
        if isinstance(entry, MethodDescriptorType | WrapperDescriptorType):
            if entry.__get__(owner) == method:
                return entry
    raise Refusal(Reason.IMPURE_CALL, describe(method))


def _native_method(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    obj, name = args[0], function.__name__
    if name in ("__setattr__", "__delattr__") and adapter_for(obj):
        return attributes.set_object_attribute(trace, *args)
    if name == "__getattribute__" and adapter_for(obj):
        return attributes.object_attribute(trace, *args)
    if name == "__init__" and function.__objclass__ is object:
        return function(*args, **kwargs)
    if name == "__init__" and isinstance(obj, BaseException):
        trace.journal.before_write(obj)
        return function(*args, **kwargs)
    if isinstance(obj, list | dict | deque | set) and adapter_for(obj):
        return items.call_method(trace, function, obj, args[1:], kwargs)
    if text.is_text(obj):
        if name == "join" and len(args) == 2:
            args = (obj, builtin_functions.HANDLERS[tuple](trace, args[1]))
        gives_text = name in purity.TEXT_METHODS
        apply = functools.partial(_with_keywords, function, tuple(kwargs))
        return text.on_host(trace, apply, [*args, *kwargs.values()], str if gives_text else object)
    return UNBOUND


def _with_keywords(function: Any, names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _has_plain_constructor(trace: Trace, cls: Any) -> bool:
    if type(cls).__call__ is not type.__call__ or not isinstance(cls.__new__, BuiltinFunctionType):
        return False
    if issubclass(cls, BaseException):
        return not issubclass(cls, BaseExceptionGroup | OSError)
    return is_users(cls) and cls.__new__ is object.__new__ and cls.__init__ is not object.__init__


def _construct(trace: Trace, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    obj = cls.__new__(cls, *args) if issubclass(cls, BaseException) else object.__new__(cls)
    if not adapter_for(obj):
        raise Refusal(Reason.IMPURE_CALL, f"making {describe(obj)}")
    trace.journal.register(obj)
    initializer = attributes.lookup(trace, cls.__mro__, "__init__")
    if dataclasses.is_dataclass(cls) and package_of(initializer) == "dataclasses":
        initializer = _with_routed_factories(initializer, cls)
    if (result := call(trace, initializer, (obj, *args), kwargs)) is not None:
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


def _call_foreign(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A function whose code is not converted."""
    if id(function) in trace.shadows.unwrapped and not callable(function):
        return call(trace, attributes.get_attribute(trace, function, "forward"), args, kwargs)
    if not callable(function) or isinstance(function, jax.Array | Symbol | NumpyArray):
        return probes.dummy(trace, function)(*args, **kwargs)
    handler = builtin_functions.handler_for(function) or reporting.handler_for(function)
    values = [*args, *kwargs.values()]
    if any(isinstance(value, Choice) for value in values) and function not in (print, setattr):
        call_with = functools.partial(
            _with_keywords, lambda *a, **k: call(trace, function, a, k), tuple(kwargs)
        )
        return objects.for_each_choice(trace, values, call_with)
    if handler and (result := handler(trace, *args, **kwargs)) is not builtin_functions.UNHANDLED:
        return result
    is_outside_cache = type(function) is _CACHED_FUNCTION and not trace.journal.is_known(function)
    if is_outside_cache and is_users(function.__wrapped__) and not kwargs:
        return query(trace, function, args)
    if type(function) is FunctionType and args and hasattr(function, "registry"):
        dispatch, cls = vars(function)["dispatch"], builtin_functions.type_(trace, args[0])
        is_outside = trace.shadows.is_outside(function) and not trace.journal.birth(cls)
        variant = query(trace, dispatch, (cls,)) if is_outside else dispatch(cls)
        return call(trace, variant, args, kwargs)
    if isinstance(function, derivative_rules.KINDS):
        function = derivative_rules.with_standalone_rules(trace, function)
    package = package_of(function)
    if not purity.is_pure(function):
        raise Refusal(Reason.IMPURE_CALL, describe(function))
    is_scalar_code = package in purity.SCALAR_PACKAGES and not isinstance(function, type)
    if (
        is_scalar_code
        and all(map(numbers.is_exact, values))
        and any(isinstance(v, Symbol) for v in values)
    ):
        return apply_exactly(functools.partial(_with_keywords, function, tuple(kwargs)), values)
    if package == "math" and function is not math.prod:
        args = tuple(free_sizes.as_number(trace, arg) for arg in args)
    if package == "math" and any(isinstance(value, Tracer) for value in args):
        if (result := numbers.call_math(trace, function, args, kwargs)) is not None:
            return result
    if package in ("jax", "numpy") and function in joins.JOINERS:
        if (result := joins.join(trace, function, args, kwargs)) is not None:
            return result
    if package in ("numpy", "scipy", "ml_dtypes"):
        return numpy_arrays.call(trace, function, args, kwargs)
    if purity.takes_arrays(function) and any(type(arg) is Cut for arg in args):
        return cut_arrays.call(trace, function, args, kwargs)
    return library.call_library(trace, function, args, kwargs, purity.takes_arrays(function))


def query(trace: Trace, function: Any, args: Args) -> Any:
    """A harmless question to the outside world. Every call asks it again, before it runs."""
    shadows = trace.shadows
    reals, names = [], []
    for value in (function, *args):
        value = value.concrete() if isinstance(value := force(value), Symbol) else value
        if origin := shadows.origins.get(id(value)):
            value, name = origin.real, origin.source.name
        elif id(value) in shadows.atoms:
            name = shadows.atoms[id(value)][1].name
        elif (
            numbers.is_exact(value)
            or callable(value)
            or not (adapter_for(value) or isinstance(value, Tracer))
        ):
            name = shadows.reads.quote(value)
        else:
            raise Refusal(Reason.IMPURE_CALL, describe(function))
        reals.append(value)
        names.append(name)
    with probes.eagerly():
        answer = reals[0](*reals[1:])
    known = shadows.atoms.get(id(args[0])) if args else None
    label = f"{known[1].label}.{args[1]}" if known and function is getattr else describe(function)
    return shadows.of(answer, shadows.reads.define(f"{names[0]}({', '.join(names[1:])})", label))
