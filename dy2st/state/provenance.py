"""Whose code a function or class is: the user's, which is rewritten, or a library's."""

import functools
import sys
import sysconfig
import weakref
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import jax

from dy2st.state import unlisted
from dy2st.state.libraries import BY_PACKAGE, OWN_PACKAGE, Library
from dy2st.state.naming import public_name
from dy2st.values.protocol import StandIn

USERS = Library()
USERS.is_steady = False
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_kept_functions: weakref.WeakSet[Any] = weakref.WeakSet()


class Wrapper:
    """A base for dy2st's own decorators, which a trace sees through to `__wrapped__`."""

    __slots__ = ("__weakref__",)
    __wrapped__: Any


class Detour(Wrapper):
    """One that a trace puts around a function for its own ends. The caller gets the function."""

    __slots__ = ()


def not_to_static(fn: Any) -> Any:
    """Have traces run `fn` as it is, without rewriting it. Returns `fn`."""
    inner = getattr(fn, "__func__", fn)
    if not isinstance(inner, FunctionType):
        raise TypeError(f"not_to_static needs a function or method, not {type(fn).__name__}")
    _kept_functions.add(inner)
    return fn


def ignore_module(modules: ModuleType | Iterable[ModuleType]) -> None:
    """Do what `not_to_static` does for all functions of these modules and their submodules."""
    given = [modules] if isinstance(modules, ModuleType | str) else list(modules)
    for module in given:
        if not isinstance(module, ModuleType):
            raise TypeError(f"ignore_module needs modules, not {type(module).__name__}")
    unlisted.ignored_modules.update(module.__name__ for module in given)


def is_kept(function: FunctionType) -> bool:
    name = module_of(function) + "."
    return function in _kept_functions or any(
        name.startswith(m + ".") for m in unlisted.ignored_modules
    )


def module_of(thing: Any) -> str:
    """Where a function, class or callable object was defined."""
    if isinstance(thing, FunctionType):
        if thing.__code__.co_qualname.startswith("__create_fn__"):
            return "dataclasses"
        # Not `__module__`, which `functools.wraps` copies from the wrapped function.
        name = str(thing.__globals__.get("__name__"))
        return "collections" if name.startswith("namedtuple_") else name
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, type):
        return str(thing.__module__)
    if type(thing).__module__ == "nanobind":  # Such as a method of JAX's `PyTreeDef`.
        return getattr(thing, "__module__", None) or "nanobind"
    owner = getattr(thing, "__objclass__", None)
    if isinstance(thing, BuiltinFunctionType) and not isinstance(thing.__self__, ModuleType | None):
        owner = thing.__self__ if isinstance(thing.__self__, type) else type(thing.__self__)
    elif isinstance(thing, BuiltinFunctionType):
        return thing.__module__ or "builtins"
    return str((owner or type(thing)).__module__)


def package_of(thing: Any) -> str:
    return _package(module_of(thing))


@functools.cache
def _package(module: str) -> str:
    """A subpackage that sets `__dy2st_converts__` stands alone, and so is the user's code."""
    parent = module.rpartition(".")[0]
    is_marked = "__dy2st_converts__" in getattr(sys.modules.get(module), "__dict__", ())
    return _package(parent) if parent and not is_marked else module


def library_of(thing: Any) -> Library:
    """The record of the library that defined it. For the user's code it says no to everything."""
    return library_in(module_of(thing))


def library_in(module: str) -> Library:
    package = _package(module)
    if _hides_standard_module(package):
        return USERS
    if listed := BY_PACKAGE.get(package):
        return USERS if listed.can_be_rewritten and unlisted.is_rewritten(package) else listed
    return unlisted.record_for(package) or USERS


def may_be_library(package: str) -> bool:
    """Whether its code runs as it is in some traces, whatever this one does with it."""
    return package != OWN_PACKAGE and (package in BY_PACKAGE or unlisted.is_one(package))


def is_users(thing: Any) -> bool:
    library = library_of(thing)
    return library is USERS or (type(thing) is FunctionType and library.converts(thing))


def is_steady_library(namespace: dict[str, Any]) -> bool:
    """For a module's globals: whether they are a listed library's, and not the user's to change."""
    package = str(namespace.get("__name__")).partition(".")[0]
    return package in BY_PACKAGE and BY_PACKAGE[package].is_steady


@functools.cache
def _hides_standard_module(package: str) -> bool:
    """Whether it is a file of the user's, with a name such as `code` or `types`."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if package not in sys.stdlib_module_names or file is None:
        return False
    return bool(file.endswith(".py") and not file.startswith(_STANDARD_LIBRARY))


def is_method_or_object(function: object) -> bool:
    """Whether what is called is anything but a module's function or a closure."""
    if type(function) is not FunctionType:
        return True
    return "." in function.__qualname__ and "<locals>" not in function.__qualname__


def is_boxed(value: object) -> bool:
    """Whether a library's object holds a NumPy array or a number, whose own rules then apply."""
    classes = () if isinstance(value, jax.Array) else type(value).__mro__[:-1]
    return any(library_of(cls).wraps_stand_in(value) for cls in classes)


def describe(thing: Any) -> str:
    """A name for messages. It never runs the user's `__repr__`."""
    if isinstance(thing, jax.Array | jax.core.Tracer):
        return "an array"
    if not callable(thing) or type(getattr(thing, "__name__", None)) is not str:
        name = (thing.eager_type if isinstance(thing, StandIn) else type(thing)).__name__
        return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"
    module = str(getattr(thing, "__module__", None) or module_of(thing))
    return (library_of(thing).public_name(thing) or public_name(thing, module)) + "()"
