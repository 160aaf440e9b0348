"""Refusing the tests on free sizes that could not be staged.

Rewritten code stages its tests (`runtime.free_sizes`). Code that is traced as it is, such as a
function under `jax.jit`, reaches JAX's symbolic size itself, which answers `size == 1` with False
and is always true. While a model is traced, those methods look at who is asking.
"""

import contextlib
import dis
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal, Site, current_site
from dy2st.runtime import free_sizes, library
from dy2st.state.provenance import is_users

# These act for the user's code on values that it has handed to a built-in or a container.
_DELEGATES = ("dy2st.runtime.items", "dy2st.runtime.objects")
_ALWAYS_OPEN = ("__hash__", "__format__")


def _is_users(frame: FrameType) -> bool:
    return is_users(ModuleType(str(frame.f_globals.get("__name__"))))


def _decides(frame: FrameType, method: str) -> bool:
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("jax."):
        return False
    is_call = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("CALL", "PRECALL"))
    if method == "__hash__" and module not in _DELEGATES:
        return not is_call and _is_users(frame)  # A call of `jax.jit` hashes static arguments.
    return module in _DELEGATES or frame.f_code is library._invoke.__code__ or _is_users(frame)


def _is_open(size: Any, other: Any = 0) -> bool:
    """Whether the two may or may not be equal."""
    if free_sizes.is_free(other) or type(other) is int:
        return free_sizes.equality(size, other) is None
    return isinstance(other, int | float | np.number | np.ndarray | jax.Array)


def _watched(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def watched(size: Any, *other: Any) -> Any:
        frame = sys._getframe(1)
        if _decides(frame, method) and (method in _ALWAYS_OPEN or _is_open(size, *other)):
            here = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
            subject = f"this use of the free size {size}, which cannot be staged here,"
            raise Refusal(Reason.NEEDS_VALUE, subject, here if _is_users(frame) else current_site())
        return original(size, *other)

    return watched


@contextlib.contextmanager
def refusing_silent_tests() -> Iterator[None]:
    """The caller holds the tracing lock."""
    cls = type(jax.export.symbolic_shape("size")[0])
    methods = ("__eq__", "__ne__", "__bool__", "__hash__", "__format__")
    own = {name: vars(cls)[name] for name in methods if name in vars(cls)}
    originals = {name: getattr(cls, name, lambda _: True) for name in methods}
    originals["__ne__"] = lambda size, other: not originals["__eq__"](size, other)
    for name, original in originals.items():
        setattr(cls, name, _watched(name, original))
    try:
        yield
    finally:
        for name in methods:
            setattr(cls, name, own[name]) if name in own else delattr(cls, name)
