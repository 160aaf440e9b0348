"""Whose code a function or class is: the user's, which is rewritten, or a library's."""

import functools
import sys
import sysconfig
import weakref
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

ARRAY_LIBRARIES = frozenset(
    "jax jaxlib flax equinox optax chex einops jaxtyping ml_dtypes opt_einsum treescope".split()
)
FRAMEWORKS = ARRAY_LIBRARIES | frozenset(
    "dy2st numpy scipy pandas sklearn matplotlib tqdm torch tensorflow orbax absl rich "
    "pytest _pytest IPython typing_extensions".split()
)

# Converted like the user's code, so that taking one layer from a container reads no other.
_FLAX_ACCESSORS = frozenset(
    "List.__getitem__ List.__iter__ List.__len__ List._get_elem Dict.__getitem__".split()
)

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ignored_modules: set[str] = set()
_kept_functions: weakref.WeakSet[Any] = weakref.WeakSet()


class Wrapper:
    """A base for dy2st's own decorators, which a trace sees through to `__wrapped__`."""

    __slots__ = ("__weakref__",)
    __wrapped__: Any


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
    _ignored_modules.update(module.__name__ for module in given)


def is_kept(function: FunctionType) -> bool:
    name = module_of(function) + "."
    return function in _kept_functions or any(name.startswith(m + ".") for m in _ignored_modules)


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
    owner = getattr(thing, "__objclass__", None)
    if isinstance(thing, BuiltinFunctionType) and not isinstance(thing.__self__, ModuleType | None):
        owner = thing.__self__ if isinstance(thing.__self__, type) else type(thing.__self__)
    elif isinstance(thing, BuiltinFunctionType):
        return thing.__module__ or "builtins"
    return str((owner or type(thing)).__module__)


def package_of(thing: Any) -> str:
    module = module_of(thing)
    # The trainer is written on the public names, and is converted like any user's code.
    return "training" if module.startswith("dy2st.training") else module.partition(".")[0]


def is_users(thing: Any) -> bool:
    package = package_of(thing)
    if package == "flax" and type(thing) is FunctionType:
        return thing.__code__.co_qualname in _FLAX_ACCESSORS
    return package not in FRAMEWORKS and not _is_standard(package)


@functools.cache
def _is_standard(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(_STANDARD_LIBRARY) or not file.endswith(".py")


def describe(thing: Any) -> str:
    """A name for messages. It never runs the user's `__repr__`."""
    if not callable(thing) or not hasattr(thing, "__name__"):
        name = type(thing).__name__
        return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"
    module = str(getattr(thing, "__module__", None) or module_of(thing))
    package = module.partition(".")[0].lstrip("_")
    return f"{thing.__name__}()" if package == "builtins" else f"{package}.{thing.__name__}()"
