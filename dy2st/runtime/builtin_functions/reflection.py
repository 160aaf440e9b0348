"""The built-in functions that look at types and attributes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import (
    attributes,
    free_sizes,
    iteration,
    objects,
    probes,
)
from dy2st.runtime.builtin_functions.registry import UNHANDLED, handles
from dy2st.staging.branches import land
from dy2st.staging.exits import RETURN, Jump, Raised
from dy2st.staging.trace import Trace
from dy2st.state.stand_ins import (
    UNBOUND,
    Cut,
    Deferred,
    NumpyArray,
    Symbol,
)


@handles(type)
def type_(trace: Trace, value: Any, /) -> Any:
    if isinstance(value, NumpyArray):
        return np.ndarray
    if isinstance(value, iteration.Indexed):
        return range
    is_stand_in = isinstance(value, Tracer | Symbol | Deferred | Cut) or free_sizes.is_free(value)
    return type(probes.dummy(trace, value) if is_stand_in else value)


@handles(isinstance)
def _isinstance(trace: Trace, value: Any, kinds: Any, /) -> bool:
    if isinstance(value, Tracer) and trace.flavour(value) is None and kinds is jax.Array:
        return True
    if isinstance(value, NumpyArray | iteration.Indexed):
        return isinstance(np.zeros(0) if isinstance(value, NumpyArray) else range(0), kinds)
    is_stand_in = isinstance(value, Tracer | Symbol | Deferred | Cut) or free_sizes.is_free(value)
    return isinstance(probes.dummy(trace, value) if is_stand_in else value, kinds)


@handles(callable)
def _callable(trace: Trace, value: Any, /) -> bool:
    return callable(value)


@handles(super, slice)
def _plain_call(function: Any, trace: Trace, /, *args: Any) -> Any:
    return function(*args) if args else UNHANDLED


@handles(getattr)
def _getattr(trace: Trace, obj: Any, name: Any, default: Any = UNBOUND, /) -> Any:
    get = functools.partial(attributes.get_attribute, trace, obj, _name(name))
    return get() if default is UNBOUND else _or_default(trace, get, default)


@handles(hasattr)
def _hasattr(trace: Trace, obj: Any, name: Any, /) -> Any:
    return _or_default(
        trace, lambda: (attributes.get_attribute(trace, obj, _name(name)), True)[1], False
    )


def _name(name: Any) -> str:
    name = objects.key(name)
    if not isinstance(name, str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    return name


def _or_default(trace: Trace, get: Callable[[], Any], default: Any) -> Any:
    def attempt() -> Jump:
        start = trace.journal.now()
        try:
            value = get()
        except AttributeError:
            value = default
        for exit in trace.parked_since(start):
            if isinstance(exit.kind, Raised) and issubclass(exit.kind.type, AttributeError):
                exit.kind, exit.value = RETURN, default
        return Jump(RETURN, value)

    jump = land(trace, attempt, RETURN)
    return jump.value if jump else None


@handles(setattr, delattr)
def _setattr(function: Any, trace: Trace, obj: Any, name: Any, value: Any = UNBOUND, /) -> Any:
    if (value is UNBOUND) is not (function is delattr):
        return UNHANDLED
    return attributes.set_attribute(trace, obj, _name(name), value)


@handles(vars)
def _vars(trace: Trace, obj: Any, /) -> Any:
    return (
        attributes.get_attribute(trace, obj, "__dict__") if hasattr(obj, "__dict__") else vars(obj)
    )
