"""The names by which messages speak of functions and objects: those that a user would write."""

import sys
from types import BuiltinMethodType, MethodType, ModuleType

from dy2st.state.libraries import BY_PACKAGE


def public_name(thing: object, module: str) -> str:
    """`numpy.linalg.inv` for a function that was defined in `numpy.linalg._linalg`."""
    name = str(getattr(thing, "__name__", ""))
    package, owner = module.partition(".")[0].lstrip("_"), _owner(thing)
    if module in ("builtins", "__main__") and owner is None:
        return name
    homes = [module] if _offers(module, name, thing) else _homes(name, thing)
    if owner is not None and not homes:  # `random.random` is a method, but has a home.
        return f"{public_name(owner, owner.__module__)}.{name}"
    if package not in BY_PACKAGE and "<locals>" in str(getattr(thing, "__qualname__", "")):
        return name
    home = min(homes, key=lambda home: (not home.startswith(package), len(home)), default=package)
    return f"{home}.{name}"


def _owner(thing: object) -> type | None:
    """The class of which it is a method."""
    if isinstance(thing, BuiltinMethodType | MethodType):
        holder = thing.__self__
        if not isinstance(holder, ModuleType | None):
            return holder if isinstance(holder, type) else type(holder)
    if isinstance(cls := getattr(thing, "__objclass__", None), type):
        return cls
    outer = str(getattr(thing, "__qualname__", "")).rpartition(".")[0]
    found = getattr(thing, "__globals__", {}).get(outer)
    return found if isinstance(found, type) else None


def _homes(name: str, thing: object) -> list[str]:
    modules = [module for module in list(sys.modules) if module.partition(".")[0] in BY_PACKAGE]
    return [module for module in modules if _offers(module, name, thing)]


def _offers(module: str, name: str, thing: object) -> bool:
    is_public = not module.startswith("_") and "._" not in module and module not in _BEHIND_OS
    return is_public and getattr(sys.modules.get(module), "__dict__", {}).get(name) is thing


_BEHIND_OS = ("posix", "nt", "posixpath", "ntpath", "genericpath")
