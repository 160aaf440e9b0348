"""Telling whether JAX takes an object apart by code that dy2st neither knows nor converts."""

import functools
import traceback
from typing import Any

import jax

from dy2st.runtime.objects import probes
from dy2st.state.libraries import Library
from dy2st.state.provenance import USERS, library_in, library_of


def has_own_flatten(cls: type) -> bool:
    is_node = _is_unknown(library_of(cls)) and jax.tree_util.is_tree_node(cls)
    return is_node and _may_run_unknown_code(cls)


def _is_unknown(library: Library) -> bool:
    return library is USERS or library.is_watched


@functools.lru_cache(maxsize=256)
def _may_run_unknown_code(cls: type) -> bool:
    """JAX does not say how a class was registered, but an empty instance shows who trips on it."""
    if any(one.takes_arrays and not one.is_watched for one in map(library_of, cls.__mro__)):
        return False  # That library has registered it.
    if hasattr(cls, "__del__"):
        return True
    try:
        with probes.eagerly():
            blank: Any = (tuple if issubclass(cls, tuple) else object).__new__(cls)
            return jax.tree_util.flatten_one_level(blank)[1] is not cls  # As for a named tuple.
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = (library_in(str(frame.f_globals.get("__name__"))) for frame in frames)
        return not isinstance(error, AttributeError) or any(map(_is_unknown, owners))
