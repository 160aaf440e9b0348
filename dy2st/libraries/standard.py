"""Python's standard library. A module that is not named here is taken to be impure."""

import datetime
import inspect
import io
import os
import sys
import time
from types import BuiltinFunctionType
from typing import Any

from dy2st.state.libraries import Library, PureLibrary

_CALLED: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys("dropwhile filter filterfalse reduce starmap takewhile".split(), (0,)),
    "accumulate": (1, "func"),
    "groupby": (1, "key"),
}
"""Where these functions take the function that they call on items."""


class _Module(PureLibrary):
    """Modules that are pure but for the names in `impure`. `traits` are fields of `Library`."""

    is_steady, is_standard = False, True

    def __init__(self, packages: str, impure: str = "", **traits: Any) -> None:
        self.packages, self.impure = packages.split(), impure.split()
        vars(self).update(traits)

    def calls_on_items(self, function: object, place: int | str) -> bool:
        return place in _CALLED.get(getattr(function, "__name__", ""), ())


class _Records(_Module):
    """Modules whose objects are just their attributes."""

    has_inert_bases = True

    def is_plain(self, cls: type) -> bool:
        return True


class _Listed(Library):
    """Modules with a few `pure` functions and `questions`. `Class.` is all its methods."""

    is_steady, is_standard, has_inert_objects = False, True, True

    def __init__(self, packages: str, pure: str, questions: str = "") -> None:
        self.packages, self._pure, self._questions = (
            packages.split(),
            pure.split(),
            questions.split(),
        )

    def is_pure(self, function: object) -> bool:
        name = getattr(function, "__qualname__", "")
        return name in self._pure or name.partition(".")[0] + "." in self._pure

    def is_question(self, function: object) -> bool:
        return getattr(function, "__qualname__", "") in self._questions

    def is_plain(self, cls: type) -> bool:
        return cls is inspect.BoundArguments


class _Rest(Library):
    """Clocks, files, threads and all else."""

    packages = tuple(sys.stdlib_module_names)
    is_steady, is_standard = False, True

    def is_pure(self, function: object) -> bool:
        return function is os.fspath

    def is_question(self, function: object) -> bool:
        return function in (os.getenv, os.getcwd, os.cpu_count)

    def is_housekeeping(self, module: str) -> bool:
        return module.startswith(("importlib", "_frozen_importlib", "linecache", "traceback"))


RECORDS = (
    _Rest(),  # First, so that the others take their modules from it.
    _Module(
        "builtins",
        "open input eval exec compile globals locals breakpoint help id __import__",
        takes_numbers=True,
        has_inert_bases=True,
    ),
    _Module("math cmath operator _operator", takes_numbers=True),
    _Module(
        "_abc bisect _bisect _collections _collections_abc copy copyreg _decimal enum fractions "
        "_functools heapq _heapq itertools numbers reprlib string textwrap _typing unicodedata"
    ),
    _Module("typing_extensions", is_steady=True),
    _Module("abc", has_inert_bases=True),
    _Module("typing", has_inert_bases=True, has_inert_objects=True),
    _Module("re dataclasses", has_inert_objects=True),
    _Module("contextlib", "redirect_stdout redirect_stderr chdir", has_inert_bases=True),
    _Module("functools decimal _sre", "setcontext", has_stateful_objects=True),
    _Module("statistics", may_reach_outside=True),
    _Module(
        "datetime _datetime",  # These read the clock, the local time zone or the locale.
        "now utcnow today timestamp fromtimestamp astimezone strftime strptime __format__",
    ),
    _Module("json", "dump load", goes_by_types=True),
    _Listed(
        "inspect",
        "Signature. Parameter. BoundArguments. cleandoc",
        "signature getfullargspec unwrap getmro getdoc getmodule",
    ),
    _Listed(
        "posixpath ntpath genericpath",
        "join split splitext splitdrive basename dirname normpath normcase isabs commonpath "
        "commonprefix",
        "exists lexists isfile isdir islink getsize abspath realpath relpath expanduser expandvars",
    ),
    _Listed("pathlib", "Path PurePath PurePath.", "Path.exists Path.is_file Path.is_dir"),
    _Records("collections"),
    _Records("types", has_inert_objects=True),
    _Records("argparse", "parse_args parse_known_args", has_stateful_objects=True),
)

_SYSTEM = vars(sys.modules[os.name])
_OUTSIDE_FUNCTIONS: set[Any] = {
    *(f for f in (*vars(time).values(), *_SYSTEM.values()) if type(f) is BuiltinFunctionType),
    *(open, print, input),
} - {os.fspath, os.getpid, _SYSTEM.get("_path_normpath"), _SYSTEM.get("_path_splitroot_ex")}
_CLOCKS, _NETWORK = (
    ("now", "utcnow", "today"),
    ("connect", "send", "sendall", "recv", "getaddrinfo"),
)
_FILES = ("read", "readline", "readlines", "readinto", "write", "writelines")
OUTSIDE_NAMES = frozenset(
    [*(f.__name__ for f in _OUTSIDE_FUNCTIONS), *_CLOCKS, *_NETWORK, *_FILES, "fork_exec"]
)
"""For a quick look, before `reaches_outside` is asked."""


def reaches_outside(function: BuiltinFunctionType) -> bool:
    """Whether a function that is written in C uses a clock, a file, a socket or a process."""
    owner, name = function.__self__, function.__name__
    if name in _CLOCKS:
        return isinstance(owner, type) and issubclass(owner, datetime.date)
    if isinstance(owner, io.IOBase):
        is_buffer = isinstance(owner, io.StringIO | io.BytesIO)
        return name in _FILES and (not is_buffer or owner is sys.stdout or owner is sys.stderr)
    homes = {function.__module__, *(cls.__module__ for cls in type(owner).__mro__)}
    return function in _OUTSIDE_FUNCTIONS or bool(homes & {"_socket", "_posixsubprocess"})
