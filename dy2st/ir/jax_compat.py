"""The corners of JAX that differ between versions or lie at the edge of its public API."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

Tracer = jax.core.Tracer
JaxTrace = Any

TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.UnexpectedTracerError,
    core.InconclusiveDimensionOperation,
)

with jax.core.eval_context():
    _EAGER = core.find_top_trace(())


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """For dy2st's own operations. Stricter rules that the user has set are for the user's code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def current_jax_trace() -> JaxTrace:
    return core.find_top_trace(())


def is_eager() -> bool:
    return core.find_top_trace(()) is _EAGER


def owner_of(tracer: Any) -> JaxTrace:
    return tracer._trace


def below_autodiff(jax_trace: JaxTrace) -> JaxTrace:
    """Skip `grad` and `jvp`, under which booleans and integers stay values of the trace below."""
    while type(jax_trace).__name__ in ("JVPTrace", "LinearizeTrace"):
        jax_trace = jax_trace.parent_trace
    return jax_trace


def runs_now() -> bool:
    """Whether operations give values at once: outside `jit` and `vmap`, but maybe under `grad`."""
    return below_autodiff(current_jax_trace()) is _EAGER
