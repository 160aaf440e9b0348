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

from dy2st.ir.arrays import cast
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.sizes.examples import usually
from dy2st.staging.trace import Trace
from dy2st.state.provenance import library_of
from dy2st.state.walk import copied, parts_of
from dy2st.values.numpy_arrays import example_shape
from dy2st.values.operations import active
from dy2st.values.protocol import Contents, StandIn


@contextmanager
def eagerly() -> Iterator[None]:
    reset = active.set(None)
    try:
        with jax.core.eval_context(), np.errstate(all="ignore"):
            yield
    finally:
        active.reset(reset)


class _Examples:
    """Implements `Examples`. What is one object in the trace is one among the examples."""

    def __init__(self, trace: Trace, fill: int, made: dict[int, Any]) -> None:
        self.trace, self.fill, self._made = trace, fill, made

    def of(self, value: object, fill: int | None = None) -> Any:
        if fill is not None:
            return _Examples(self.trace, fill, self._made).of(value)
        return copied(value, self._leaf, _opened, self.trace.journal.register_copy, self._made)

    def _leaf(self, value: object) -> object:
        if isinstance(value, Tracer):
            return _for_tracer(value, self.fill)
        if not isinstance(value, StandIn):
            return value
        self.trace.journal.check(value)
        made = value.example(self)
        return self._made.setdefault(id(value), made) if isinstance(made, np.ndarray) else made


def _opened(value: object) -> Contents | None:
    return None if isinstance(value, StandIn | FunctionType) else parts_of(value)


def example(trace: Trace, value: object, fill: int = 1, made: dict[int, Any] | None = None) -> Any:
    """What eager mode might have in place of `value`. NumPy data is always a private copy."""
    return _Examples(trace, fill, {} if made is None else made).of(value)


def _for_tracer(tracer: jax.Array, fill: int) -> Any:
    with eagerly():
        if jnp.issubdtype(tracer.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(fill), example_shape(tracer))
        array = jax.device_put(np.full(example_shape(tracer), fill, tracer.dtype))
        return cast(array, tracer.dtype, jax.typeof(tracer).weak_type)


def certain_error(
    trace: Trace, function: Callable[..., Any], args: Any, kwargs: Any
) -> Exception | None:
    """The error that eager mode gives for this call whatever the arrays hold, if there is one."""
    if library_of(function).is_watched:  # It may work on what it holds, past any copy.
        return None
    errors = []
    for fill in (1, 2, 0):  # On zeros LAPACK may complain on the terminal.
        with usually(fill):
            probe, probe_args, probe_kwargs = example(trace, (function, args, kwargs), fill)
        try:
            with eagerly():
                probe(*probe_args, **probe_kwargs)
        except Exception as error:
            errors.append(error)
        else:
            return None
    is_steady = len({(type(error), str(error)) for error in errors}) == 1
    return errors[0] if is_steady else None
