"""Refusing the tests on free sizes that could not be staged.

Rewritten code sees a `FreeSize`, and stages its tests. Code that is traced as it is, such as a
function under `jax.jit`, reaches JAX's symbolic size itself, which answers `size == 1` with False
and is always true. While a model is traced, those methods look at who is asking.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal, Site, current_site
from dy2st.ir.arrays import is_free
from dy2st.runtime.foreign import library
from dy2st.runtime.kinds import free_sizes
from dy2st.staging.trace import Trace
from dy2st.state.provenance import is_users

_SIZE: Any = type(jax.export.symbolic_shape("size")[0])
_JITTED = type(jax.jit(abs))
_ALWAYS_OPEN = ("__hash__", "__format__", "__str__")
_METHODS = ("__eq__", "__ne__", "__bool__", *_ALWAYS_OPEN)
_HELPERS = sys.stdlib_module_names | {"numpy"}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users(frame: FrameType) -> bool:
    return is_users(ModuleType(_module(frame)))


def _asker(frame: FrameType) -> FrameType:
    """NumPy and the standard library ask for whoever called them."""
    while frame.f_back and _module(frame).partition(".")[0] in _HELPERS:
        frame = frame.f_back
    return frame


def _acts_for_user(frame: FrameType) -> bool:
    if frame.f_code is library.invoke.__code__:
        return type(frame.f_locals["function"]) is not _JITTED  # It hashes static arguments.
    return _is_users(frame)


def _is_open(size: Any, other: Any = 0) -> bool:
    """Whether the two may or may not be equal."""
    if is_free(other) or type(other) is int:
        return free_sizes.equality(size, other) is None
    return isinstance(other, int | float | np.number | np.ndarray | jax.Array)


def _watched(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    saving_thread = threading.get_ident()

    def watched(size: Any, *other: Any) -> Any:
        if threading.get_ident() != saving_thread:
            return original(size, *other)
        frame = _asker(sys._getframe(1))
        if _acts_for_user(frame) and (method in _ALWAYS_OPEN or _is_open(size, *other)):
            here = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
            subject = f"this use of the free size {size}"
            raise Refusal(Reason.NEEDS_VALUE, subject, here if _is_users(frame) else current_site())
        return original(size, *other)

    return watched


@contextlib.contextmanager
def refusing_silent_tests() -> Iterator[None]:
    """The caller holds the tracing lock."""
    own = {name: vars(_SIZE)[name] for name in _METHODS if name in vars(_SIZE)}
    originals: dict[str, Any] = {name: getattr(_SIZE, name, lambda _: True) for name in _METHODS}
    originals["__ne__"] = lambda size, other: not originals["__eq__"](size, other)
    for name, original in originals.items():
        setattr(_SIZE, name, _watched(name, original))
    try:
        yield
    finally:
        for name in _METHODS:
            setattr(_SIZE, name, own[name]) if name in own else delattr(_SIZE, name)


def check_errors_are_real(trace: Trace) -> None:
    """Refuse if an exception that the trace met may be due to a size being free.

    Else the model would be saved with it, or with the path of a handler that caught it.
    """
    for error, kind in trace.errors.tracebacks.values():
        if id(error) in trace.errors.from_libraries:
            text = next((arg for arg in error.args if type(arg) is str), "")
            name = type(error).__name__
            subject = f"this line raised {name} (with each free size as 2): {text.rstrip('.')}"
            site = kind.traceback[-1] if kind.traceback else None
            raise Refusal(Reason.LIBRARY_ERROR, subject, site)
