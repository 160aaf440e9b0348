"""Asking eager mode: running an operation on made-up values of the right type and shape.

That tells whether an error is the user's own or only due to tracing, and what NumPy's result is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir.jax_compat import Tracer, cast
from dy2st.runtime import free_sizes, numbers
from dy2st.staging.trace import PYTHON, Trace, active
from dy2st.state.adapters import adapter_for
from dy2st.state.stand_ins import Choice, Deferred, NumpyBuffer, NumpyView, Symbol, Tail, force


@contextmanager
def eagerly() -> Iterator[None]:
    reset = active.set(None)
    try:
        with jax.core.eval_context(), np.errstate(all="ignore"):
            yield
    finally:
        active.reset(reset)


def dummy(trace: Trace, value: Any, fill: int = 1, made: dict[int, Any] | None = None) -> Any:
    """What eager mode might have in place of `value`. NumPy data is always a private copy."""
    made = {} if made is None else made
    value = force(value)
    if id(value) in made:
        return made[id(value)]
    if isinstance(value, Tracer):
        return _for_tracer(trace.flavour(value), value, fill)
    if isinstance(value, NumpyBuffer):
        trace.journal.check(value)
        data = value.data
        is_traced = isinstance(data, Tracer)
        made[id(value)] = np.full(_sizes(data), fill, value.dtype) if is_traced else data.copy("K")
        return made[id(value)]
    if isinstance(value, NumpyView):
        indices = dummy(trace, value.indices, 0, made)
        made[id(value)] = value.select(dummy(trace, value.base, fill, made), *indices)
        return made[id(value)]
    if free_sizes.is_free(value):
        return 2
    if isinstance(value, Symbol):
        return value.sample
    if isinstance(value, Deferred):
        return value.kind()
    if isinstance(value, Choice | Tail):
        value.concrete()
    adapter = adapter_for(value)
    if not adapter or isinstance(value, FunctionType):
        return value
    if adapter.mutable:
        made[id(value)] = adapter.create(adapter.layout(value), {})
    parts = {key: dummy(trace, part, fill, made) for key, part in adapter.read(value).items()}
    if not adapter.mutable:
        return adapter.create(adapter.layout(value), parts)
    adapter.write(made[id(value)], parts)
    return made[id(value)]


def _sizes(array: Any) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 2 for size in array.shape)


def _for_tracer(flavour: Any, tracer: Any, fill: int) -> Any:
    if flavour is PYTHON:
        return numbers.kind_of(tracer)(fill)
    if flavour is not None:
        return flavour.type(fill)
    with eagerly():
        if jnp.issubdtype(tracer.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(fill), _sizes(tracer))
        array = jax.device_put(np.full(_sizes(tracer), fill, tracer.dtype))
        return cast(array, tracer.dtype, jax.typeof(tracer).weak_type)


def certain_error(
    trace: Trace, function: Callable[..., Any], args: Any, kwargs: Any
) -> Exception | None:
    """The error that eager mode gives for this call whatever the arrays hold, if there is one."""
    errors = []
    for fill in (0, 1, 2):
        probe, probe_args, probe_kwargs = dummy(trace, (function, args, kwargs), fill)
        try:
            with eagerly():
                probe(*probe_args, **probe_kwargs)
        except Exception as error:
            errors.append(error)
        else:
            return None
    is_steady = len({(type(error), str(error)) for error in errors}) == 1
    return errors[0] if is_steady else None
