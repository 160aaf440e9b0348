"""Equinox, whose modules are frozen dataclasses."""

import sys
from types import FunctionType

from dy2st.state.libraries import ArrayLibrary
from dy2st.state.provenance import is_method_or_object, module_of

_SORTING = tuple(f"equinox._{name}" for name in "ad filters tree update vmap_pmap".split())


class Equinox(ArrayLibrary):
    """Its filters take a Python number for part of the structure, and an array for data."""

    packages = ("equinox",)
    impure = ("tree_pprint", "tree_serialise_leaves", "tree_deserialise_leaves")
    tells_numbers_from_arrays = sees_only_trees = keeps_books = True

    def is_layer_code(self, function: object) -> bool:
        return is_method_or_object(function)

    def computes(self, function: object) -> bool:
        return super().computes(function) and getattr(function, "__name__", "") != "tree_at"

    def calls_on_items(self, function: object, place: int | str) -> bool:
        return getattr(function, "__name__", "") == "tree_at" and place in (3, "replace_fn")

    def hands_through(self, function: object) -> bool:
        return module_of(function).startswith(("equinox.nn", *_SORTING))

    def sorts_leaves(self, function: object) -> bool:
        return module_of(function) in _SORTING

    def is_transparent(self, hook: FunctionType) -> bool:
        return True  # It only wraps bound methods.

    def error_behind(self, failure: Exception) -> Exception | None:
        last = getattr(sys.modules.get("equinox._jit"), "last_error_info", None)
        if not last or "_EquinoxRuntimeError: " not in str(failure):
            return None
        return runtime_error(last[0], "")


def runtime_error(message: str, stack: str) -> Exception:
    """What `error_if` raises in eager mode."""
    template = getattr(sys.modules["equinox._jit"], "_on_error_msg", "{stack}{msg}")
    cls: type[Exception] = sys.modules["equinox"].EquinoxRuntimeError
    return cls(template.format(msg=message, stack=stack))
