"""Noticing a branch or loop under a `grad` that the traced function itself takes.

JAX differentiates each operation as it is traced, so by then it is too late to keep an unused value
from putting NaN into the gradient. The trace starts again, and this time each function that is
differentiated is made into a graph first: see `runtime/foreign/gradients.py`.
"""

import enum
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

import jax.numpy as jnp

from dy2st.errors import Escape, Refusal
from dy2st.ir.jax_compat import below_autodiff, current_jax_trace, is_eager
from dy2st.staging.plans import Slot
from dy2st.staging.trace import Trace

T = TypeVar("T")


class _Mode(enum.Enum):
    """Whether a differentiated function is watched for a branch, or is recorded whole."""

    WATCH = enum.auto()
    RECORD = enum.auto()
    NEITHER = enum.auto()


class _StartAgain(Escape):
    """Caught by `recording_if_needed`."""


_mode = ContextVar("dy2st_inner_gradients", default=_Mode.NEITHER)


def is_recorded() -> bool:
    return _mode.get() is _Mode.RECORD


def is_differentiating() -> bool:
    return below_autodiff(current_jax_trace()) is not current_jax_trace()


def is_never_differentiated(trace: Trace) -> bool:
    """Whether no derivative is taken of the code being traced. Later calls are held to that."""
    is_inside = _mode.get() is not _Mode.WATCH or is_differentiating()
    if is_inside or trace.options.is_for_saving or any(f.foreign for f in trace.calls.frames):
        return False
    return trace.is_direct("whether the call is transformed", is_eager)


def before_choosing(slots: Iterable[Slot], rows: Iterable[Any] = ()) -> None:
    """Call where paths meet, and where a loop stacks `rows`, of which only some may be used."""
    if _mode.get() is _Mode.WATCH and is_differentiating():
        arrays = [*(slot.type for slot in slots), *rows]
        if any(jnp.issubdtype(array.dtype, jnp.inexact) for array in arrays):
            raise _StartAgain


def expect_a_loop() -> None:
    """Call before differentiating a function that has a `while`, to start again the sooner."""
    if _mode.get() is _Mode.WATCH:
        raise _StartAgain


def recording_if_needed(trace_once: Callable[[], T]) -> T:
    """A function that cannot be made into a graph of its own is differentiated as it comes."""
    try:
        return _in_mode(_Mode.WATCH, trace_once)
    except _StartAgain:
        pass
    try:
        return _in_mode(_Mode.RECORD, trace_once)
    except Refusal:
        pass
    return _in_mode(_Mode.NEITHER, trace_once)


def _in_mode(mode: _Mode, trace_once: Callable[[], T]) -> T:
    reset = _mode.set(mode)
    try:
        return trace_once()
    finally:
        _mode.reset(reset)
