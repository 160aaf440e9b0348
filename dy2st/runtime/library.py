"""Calling code that is not converted, and telling whose fault its errors are."""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import TRACER_ERRORS
from dy2st.runtime import objects, probes, purity, reporting
from dy2st.runtime.handover import Handover, Place
from dy2st.staging.trace import Trace, active, check_genuine
from dy2st.staging.trips import TripValue
from dy2st.state.call_values import CallValue, Pin
from dy2st.state.provenance import describe, package_of

MAX_OPERATIONS = 200_000
_JITTED = type(jax.jit(abs))


def call_library(
    trace: Trace,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    numeric: bool = True,
) -> Any:
    handover, outer = Handover(trace, numeric), trace.handover
    try:
        handover.sees_sharing = not _is_layer_code(function)
        # Equinox tells Python numbers from arrays.
        handover.stages_numbers = package_of(function) != "equinox"
        target = handover.give(function, Place.LIBRARY_OBJECT)
        given = [handover.give(arg) for arg in args]
        keywords = {name: handover.give(arg) for name, arg in kwargs.items()}
        handover.give_hidden_arguments(function, args)
        trace.operations += handover.has_tracers or numeric
        if trace.operations > MAX_OPERATIONS:
            raise Refusal(Reason.TOO_LARGE, "the number of operations in the unrolled program")
        trace.handover = handover
        try:
            result = _invoke(trace, target, given, keywords)
        finally:
            trace.handover = outer
            handover.take_back()
    except Exception as error:
        raise _explain(handover, error, function, args, kwargs) from None
    if type(result) is str and handover.has_tracers and reporting.is_tracer_text(result):
        raise Refusal(Reason.NEEDS_VALUE, describe(function))
    if id(result) in handover.numbers and numeric:
        result = result & True if result.dtype == bool else result * 1  # Now it is an array.
    return objects.adopt(trace, handover.with_numbers(result))


def _is_layer_code(function: Any) -> bool:
    """A layer or its method computes the same for shared parts as for equal ones."""
    name = function.__qualname__ if type(function) is FunctionType else "Layer.__call__"
    return package_of(function) in ("flax", "equinox") and "." in name and "<locals>" not in name


def _invoke(trace: Trace, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if package_of(function) in ("scipy", "statistics"):
        with purity.without_random_draws(function):
            return function(*args, **kwargs)
    is_jitted = type(function) is _JITTED or type(getattr(function, "jitted_fn", None)) is _JITTED
    if not (is_jitted and trace.shadows.is_outside(function)):
        return function(*args, **kwargs)
    # JAX keeps what it traces here for calls to come, so nothing of this trace may get in.
    reset = active.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        active.reset(reset)


def _explain(
    handover: Handover, error: Exception, function: Any, args: Any, kwargs: Any
) -> BaseException:
    """Tell the user's own error from one that only tracing caused."""
    trace = handover.trace
    if error is handover.callback_error:
        return error  # It comes from a converted callback, which has looked at it already.
    for symbol in handover.symbols:
        if isinstance(symbol, TripValue):
            return symbol.unroll(f"{describe(function)} needs its index as a Python value")
    if labels := {n for s in handover.symbols if isinstance(s, CallValue) for n in s.labels}:
        return Pin(labels)
    if not isinstance(error, TRACER_ERRORS):
        check_genuine(error)
        # A transformation gives tracers to its function in eager mode too.
        is_as_eager = handover.has_callbacks and handover.numeric and not handover.numbers
        if not handover.has_tracers or is_as_eager:
            return error
        if not handover.has_callbacks:
            if certain := probes.certain_error(trace, function, args, kwargs):
                return certain
    name = "indexing" if function is operator.getitem else describe(function)
    refusal = Refusal(Reason.NEEDS_VALUE, name)
    if not isinstance(error, TRACER_ERRORS):
        first_line = str(error).strip().partition("\n")[0]
        refusal = Refusal(
            Reason.LIBRARY_ERROR, f"{name} raised {type(error).__name__}: {first_line}"
        )
    refusal.__context__ = error
    return refusal
