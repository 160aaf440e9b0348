"""JAX's functions that do something else with a value than with the tracer that stands for it."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import has_kind
from dy2st.ir.jax_compat import Tracer, is_eager, owner_of
from dy2st.runtime.foreign.library import call_library
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.statements.frames import is_outside_transformations
from dy2st.staging.trace import Trace
from dy2st.state.provenance import describe, module_of
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import NumpyScalar


def handler_for(function: Any) -> Callable[..., Any] | None:
    name = (module_of(function), function.__name__) if type(function) is FunctionType else None
    handler = _HANDLERS.get(id(function)) or _HANDLERS.get(name)
    return handler and functools.partial(handler, function)


def _device_get(_: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """A tracer that eager mode has too stays as it is."""
    trees = [*args, *kwargs.values()]
    if len(trees) != 1 or not kwargs.keys() <= {"x"}:
        return DECLINED
    is_direct = trace.has_values(is_eager) and is_outside_transformations(trace)
    on_host = Direct(_on_host, trace, is_direct)
    return operations.call(jax.tree.map, (on_host, *trees), {})


def _on_host(trace: Trace, is_direct: bool, leaf: Any) -> Any:
    is_value = isinstance(leaf, Tracer) and is_direct and trace.is_open(owner_of(leaf))
    if (is_value and has_kind(leaf, "biufcV")) or isinstance(leaf, NumpyScalar):
        return operations.call(np.asarray, (leaf,), {})
    return leaf if isinstance(leaf, StandIn) else jax.device_get(leaf)


def _is_concrete(_: Any, trace: Trace, /, x: Any) -> Any:
    is_ours = isinstance(x, StandIn) or (isinstance(x, Tracer) and trace.is_open(owner_of(x)))
    is_value = is_ours and is_outside_transformations(trace) and trace.has_values()
    return True if is_value else DECLINED


def _reshape(_: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """It calls the method of a NumPy array."""
    shapes = [*args[1:], *kwargs.values()]
    if not (args and isinstance(args[0], NumpyArray) and len(shapes) == 1):
        return DECLINED
    is_plain = kwargs.keys() <= {"shape"}
    return operations.call(np.reshape, (args[0], *shapes), {}) if is_plain else DECLINED


def _of_wide_integers(function: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Eager mode makes floats straight from NumPy's int64, and not from its lower half."""
    place, found = int(function is jnp.full), list[object]()
    if args[place:]:
        _with_wide_integers(args[place], found.append)
    if not found:
        return DECLINED
    result = call_library(trace, function, args, kwargs)
    if not has_kind(result, "fc"):
        return result
    value = _with_wide_integers(args[place], lambda x: operations.call(np.asarray, (x, float), {}))
    given = (*args[:place], value, result.dtype, *args[place + 2 :])
    return call_library(trace, function, given, {k: v for k, v in kwargs.items() if k != "dtype"})


def _with_wide_integers(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return [_with_wide_integers(item, change) for item in value]
    is_integer = isinstance(value, NumpyArray | NumpyScalar) and has_kind(value, "iu")
    return change(value) if is_integer and widths.is_narrowed(value.dtype) else value


def _debugging(function: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Eager mode then looks at the result of each operation."""
    if any(force(value) is not False for value in (*args, *kwargs.values())):
        raise Refusal(Reason.IMPURE_CALL, describe(function))
    return DECLINED


def _check(function: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """A program can hold one only if `checkify` is around it."""
    if is_outside_transformations(trace) and trace.is_direct():
        raise Refusal(Reason.NEEDS_VALUE, describe(function))
    return DECLINED


_HANDLERS: dict[object, Callable[..., Any]] = {
    # These go by name, as JAX warns of the one when it is looked up, and has no home for `throw`.
    ("jax._src.core", "is_concrete"): _is_concrete,
    **{("jax._src.checkify", name): _check for name in ("check", "check_error", "throw")},
    id(jax.device_get): _device_get,
    id(jnp.reshape): _reshape,
    **dict.fromkeys(map(id, (jnp.array, jnp.asarray, jnp.full)), _of_wide_integers),
    **dict.fromkeys(map(id, (jax.debug_nans, jax.debug_infs)), _debugging),
}
