"""Installed packages that are written for JAX, and of which dy2st has no record.

`jax.jit` runs such a package as it is, so a trace tries that first, and watches what it does. If
that is refused, the function is traced again with the package rewritten, like the user's code.
"""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import BuiltinFunctionType, ModuleType

from dy2st.errors import is_installed
from dy2st.state.libraries import OWN_PACKAGE, ArrayLibrary


class Unlisted(ArrayLibrary):
    """The record that stands for such a package. It is trusted only because it is watched."""

    is_watched = tells_numbers_from_arrays = True
    is_steady = has_inert_objects = False

    def __init__(self, package: str) -> None:
        self.packages = (package,)

    def is_pure(self, function: object) -> bool:
        return not isinstance(function, BuiltinFunctionType)  # What C does cannot be watched.


@dataclass
class Attempt:
    """How one trace treats these packages."""

    rewritten: set[str] = field(default_factory=set)
    met: set[str] = field(default_factory=set)
    """Those that it has taken as they are."""
    keeps_checks: bool = False
    """Whether they may be told that a tracer is none. See `runtime/foreign/value_checks.py`."""
    has_pretended: bool = False


attempt: ContextVar[Attempt | None] = ContextVar("dy2st_attempt", default=None)
ignored_modules: set[str] = set()
"""What `ignore_module` was given. A whole package counts as installed."""
_records: dict[str, Unlisted] = {}
_declined: dict[str, tuple[int, int]] = {}


def is_one(package: str) -> bool:
    if package not in _records:
        loaded = len(sys.modules), len(ignored_modules)  # A back end may be imported late.
        if _declined.get(package) == loaded or not _is_written_for_jax(package):
            _declined[package] = loaded
            return False
        _records[package] = Unlisted(package)
    return True


def is_rewritten(package: str) -> bool:
    current = attempt.get()
    return current is not None and package in current.rewritten


def record_for(package: str) -> Unlisted | None:
    if not is_one(package):
        return None
    if current := attempt.get():
        if package in current.rewritten:
            return None
        current.met.add(package)
    return _records[package]


def _is_written_for_jax(package: str) -> bool:
    """A package that imports dy2st is an application of the user's, wherever it lies."""
    names = getattr(sys.modules.get(package), "__dict__", {})
    place = names.get("__file__") or next(iter(names.get("__path__", ())), "")
    if package == "__main__" or not (is_installed(place) or package in ignored_modules):
        return False
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    used = {name for m in modules for name in imported_by(getattr(m, "__dict__", {}))}
    return "jax" in used and OWN_PACKAGE not in used


def imported_by(namespace: dict[str, object]) -> Iterator[str]:
    """The packages from which a module's globals come."""
    for value in list(namespace.values()):
        if issubclass(type(value), ModuleType):
            name = object.__getattribute__(value, "__dict__").get("__name__")
        else:
            name = None
            with contextlib.suppress(Exception):  # A stub for a missing package may raise anything.
                name = value.__module__ if callable(value) else None
            yield type(value).__module__.partition(".")[0] if callable(value) else ""
        if type(name) is str:
            yield name.partition(".")[0]
