"""Calling code that is not converted, and telling whose fault its errors are."""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import TRACER_ERRORS
from dy2st.runtime.foreign import purity
from dy2st.runtime.foreign.handover import Handover, Holder
from dy2st.runtime.foreign.tracer_text import shows_a_tracer
from dy2st.runtime.objects import probes, tracking
from dy2st.staging.raised import check_genuine
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip
from dy2st.state.call_values import ExactPerCall, Pin
from dy2st.state.provenance import describe, package_of
from dy2st.values.operations import active

MAX_OPERATIONS = 200_000
_JITTED = type(jax.jit(abs))


def call_library(
    trace: Trace,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    numeric: bool = True,
) -> Any:
    handover, outer = Handover(trace, numeric), trace.calls.handover
    try:
        handover.sees_sharing = not _is_layer_code(function)
        # Equinox tells Python numbers from arrays.
        handover.stages_numbers = package_of(function) != "equinox"
        target = handover.give(function, Holder.LIBRARY_OBJECT)
        given = [handover.give(arg) for arg in args]
        keywords = {name: handover.give(arg) for name, arg in kwargs.items()}
        handover.give_hidden_arguments(function, args)
        given = [handover.routed(arg) for arg in given]
        trace.budget.operations += handover.has_tracers or numeric
        if trace.budget.operations > MAX_OPERATIONS:
            raise Refusal(Reason.TOO_LARGE, "the number of operations in the unrolled program")
        trace.calls.handover = handover
        try:
            result = invoke(trace, target, given, keywords)
        finally:
            trace.calls.handover = outer
            handover.take_back()
    except Exception as error:
        explained = _explain(handover, error, function, args, kwargs)
        if error is not handover.callback_error:
            trace.errors.from_libraries[id(explained)] = explained
        raise explained from None
    if handover.has_tracers and shows_a_tracer(trace, result):
        raise Refusal(Reason.NEEDS_VALUE, describe(function))
    return tracking.adopt(trace, handover.with_numbers(result))


def _is_layer_code(function: Any) -> bool:
    """A layer or its method computes the same for shared parts as for equal ones."""
    name = function.__qualname__ if type(function) is FunctionType else "Layer.__call__"
    return package_of(function) in ("flax", "equinox") and "." in name and "<locals>" not in name


def invoke(trace: Trace, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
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
        if isinstance(symbol, ExactPerTrip):
            return symbol.unroll(f"{describe(function)} needs its index as a Python value")
    if labels := {n for s in handover.symbols if isinstance(s, ExactPerCall) for n in s.labels}:
        return Pin(labels)
    if not isinstance(error, TRACER_ERRORS):
        check_genuine(error)
        # A transformation gives tracers to its function in eager mode too.
        is_as_eager = handover.has_callbacks and handover.numeric and not handover.has_numbers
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
