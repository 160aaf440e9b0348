"""Strings built from values that are known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.foreign import library
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.lookups import python_method
from dy2st.staging.effects import frozen
from dy2st.staging.trace import Trace, current
from dy2st.staging.trips import apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import is_users
from dy2st.state.walk import reachable
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.deferred import Deferred
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, Scalar, is_exact

_CONVERSIONS: dict[str, Callable[[Any], str]] = {"r": repr, "s": str, "a": ascii}


def is_text(value: Any) -> bool:
    value = value.sample if isinstance(value, Exact) else value
    return isinstance(value, str) or (isinstance(value, Deferred) and value.kind is str)


def text(*parts: Any) -> Any:
    """An f-string."""
    trace = current()
    return on_host(trace, join, parts) if trace else "".join(parts)


def join(*parts: str) -> str:
    return "".join(parts)


def field(value: Any, conversion: str, spec: Any) -> Any:
    """One `{value!conversion:spec}` of an f-string."""
    trace = current()
    if trace is None:
        return format(_CONVERSIONS[conversion](value) if conversion else value, spec)
    value = show(trace, _CONVERSIONS[conversion], value) if conversion else value
    return show(trace, format, value, spec)


def show(trace: Trace, function: Callable[..., str], value: Any, *spec: Any) -> Any:
    """`str`, `repr`, `ascii` or `format`, through the user's own method if there is one."""
    names = {format: ("__format__", "__str__"), str: ("__str__",)}.get(function, ())
    for name in (*names, "__repr__") if is_users(type(value)) and function is not ascii else ():
        method = python_method(trace, value, name)
        if method and is_users(method.__func__):
            args = (*spec, "")[:1] if name == "__format__" else ()
            if args or not any(spec):
                return operations.call(method, args, {})
        if getattr(type(value), name) is not getattr(object, name):
            break
    return on_host(trace, function, [value, *spec])


def on_host(
    trace: Trace, function: Callable[..., Any], args: Sequence[Any], kind: type = str
) -> Any:
    """Apply a pure function now if its arguments are known, and else when the program has run."""
    if all(map(is_exact, args)):
        return tracking.adopt(trace, apply_exactly(function, args))  # `split` gives a list.
    result = deferred(trace, function, args, kind)
    if not _is_unknown(trace, result.args):
        return library.call_library(trace, function, tuple(args), {}, numeric=False)
    if kind is not str:
        raise Refusal(Reason.NEEDS_VALUE, "looking into text built from arrays")
    has_options = any(isinstance(part, Choice) for part in reachable(result.args))
    if not has_options and all(
        not adapter_for(arg) or type(arg) is tuple or isinstance(arg, NumpyBuffer | Scalar)
        for arg in args
    ):
        if error := probes.certain_error(trace, function, tuple(args), {}):
            raise error
    return result


def deferred(
    trace: Trace, function: Callable[..., Any], args: Sequence[Any], kind: type = str
) -> Deferred:
    return Deferred(function, [frozen(trace, arg) for arg in args], kind)


def _is_unknown(trace: Trace, values: Sequence[object]) -> bool:
    origins = trace.shadows.origins
    return any(isinstance(v, Tracer | StandIn) or id(v) in origins for v in reachable(values))
