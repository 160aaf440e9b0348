"""Python's standard library. A module that is not named here is taken to be impure."""

import sys
from typing import Any

from dy2st.state.libraries import Library, PureLibrary


class _Module(PureLibrary):
    """Modules that are pure but for the names in `impure`. `traits` are fields of `Library`."""

    is_steady = False

    def __init__(self, packages: str, impure: str = "", **traits: Any) -> None:
        self.packages, self.impure = packages.split(), impure.split()
        vars(self).update(traits)


class _Records(_Module):
    """Modules whose objects are just their attributes."""

    has_inert_bases = True

    def is_plain(self, cls: type) -> bool:
        return True


class _Rest(Library):
    """Clocks, files, threads and all else."""

    packages = tuple(sys.stdlib_module_names)
    is_steady = False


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
        "_functools heapq _heapq itertools numbers _sre reprlib string textwrap _typing unicodedata"
    ),
    _Module("typing_extensions", is_steady=True),
    _Module("abc", has_inert_bases=True),
    _Module("typing", has_inert_bases=True, has_inert_objects=True),
    _Module("re dataclasses", has_inert_objects=True),
    _Module("contextlib", "redirect_stdout redirect_stderr chdir", has_inert_bases=True),
    _Module("functools decimal", has_stateful_objects=True),
    _Module("statistics", may_draw=True),
    _Module("json", "dump load"),
    _Records("collections"),
    _Records("types", has_inert_objects=True),
    _Records("argparse", "parse_args parse_known_args", has_stateful_objects=True),
)
