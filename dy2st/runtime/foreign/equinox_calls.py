"""Equinox's run-time errors and enumerations, which act otherwise on tracers than on values.

On a tracer `error_if` raises from a callback, which XLA drops with an unused result and which no
handler can catch, and the message of an enumeration's item is "traced".
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.errors import Reason, Refusal, current_site
from dy2st.libraries.equinox import runtime_error
from dy2st.runtime.foreign.library import call_library
from dy2st.runtime.objects import text
from dy2st.runtime.statements.frames import is_outside_transformations
from dy2st.staging.branches import raise_if
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.state.provenance import describe, module_of
from dy2st.state.walk import reachable
from dy2st.values import operations
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED
from dy2st.values.scalars import is_python_number


def handler_for(function: Any) -> Callable[..., Any] | None:
    if module_of(function) not in ("equinox._errors", "equinox._enum"):
        return None
    handler = _HANDLERS.get(getattr(function, "__qualname__", ""))
    return handler and functools.partial(_if_on_values, handler, function)


def _if_on_values(handler: Any, function: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Under a transformation inside the function, eager mode has tracers too."""
    try:
        inspect.signature(handler).bind(trace, function, *args, **kwargs)
    except TypeError:
        return DECLINED
    is_eager = is_outside_transformations(trace)
    return handler(trace, function, *args, **kwargs) if is_eager else DECLINED


def _error_if(
    trace: Trace, _: Any, x: Any, pred: Any, msg: Any, *, on_error: str = "default"
) -> Any:
    return _branched_error_if(trace, None, x, pred, 0, (msg,), on_error=on_error)


def _items_error_if(trace: Trace, _: Any, self: Any, token: Any, pred: Any) -> Any:
    index, cls = (operations.get_attribute(self, name) for name in ("_value", "_enumeration"))
    return _branched_error_if(trace, None, token, pred, index, tuple(cls._index_to_message))


def _branched_error_if(
    trace: Trace, _: Any, x: Any, pred: Any, index: Any, msgs: Any, *, on_error: str = "default"
) -> Any:
    errors = sys.modules["equinox._errors"]
    mode = errors.EQX_ON_ERROR if on_error == "default" else on_error
    # Under a caller's `jit` or `vmap`, Equinox's own way is the eager one.
    if mode != "raise" or type(pred) is bool or not trace.has_values():
        return DECLINED
    if is_python_number(pred):  # Equinox takes it for a constant, and has another error for those.
        make = errors.EquinoxTracetimeError if type(index) is int else None
    else:
        make = functools.partial(runtime_error, stack=f"{current_site() or ''}\n")
    messages = list(operations.iterate(msgs))
    if not make or any(type(message) is not str for message in messages):
        return DECLINED
    result = call_library(trace, errors.error_if, (x, False, ""), {})
    if not any(isinstance(part, jax.Array | NumpyArray) for part in reachable([result])):
        return DECLINED
    fails = call_library(trace, jnp.any, (pred,), {})
    if type(index) is int:
        raise_if(trace, fails, functools.partial(make, messages[index]))
        return result
    which = call_library(trace, jnp.max, (index,), {})
    for number, message in enumerate(messages):
        raise_if(trace, fails & (which == number), functools.partial(make, message))
    redo_in_python_if(trace, fails, "asks Equinox for a message that it does not have")
    return result


def _message(trace: Trace, _: Any, cls: Any, item: Any) -> Any:
    return text.on_host(trace, operator.getitem, [cls, item]) if isinstance(item, cls) else DECLINED


def _is_traced(trace: Trace, function: Any, self: Any) -> Any:
    if isinstance(operations.get_attribute(self, "_value"), jax.core.Tracer):
        raise Refusal(Reason.NEEDS_VALUE, describe(function))
    return False


_HANDLERS: dict[str, Callable[..., Any]] = {
    "error_if": _error_if,
    "branched_error_if": _branched_error_if,
    "EnumerationItem.error_if": _items_error_if,
    "EnumerationItem.is_traced": _is_traced,
    "_EnumerationMeta.__getitem__": _message,
}
