"""The corners of JAX that differ between versions or lie at the edge of its public API."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.jaxprs import ArrayType as ArrayType
from dy2st.ir.jaxprs import equations as equations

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


def is_free(value: Any) -> bool:
    """Whether it is a size that a saved model leaves free."""
    return type(value).__module__.startswith("jax.") and jax.export.is_symbolic_dim(value)


def size_as_array(size: Any) -> Any:
    # JAX folds arithmetic on sizes once they are known, and dies on `6 // 0` in a path not taken.
    return jax.lax.optimization_barrier(jnp.asarray(size))


def cast(value: Any, dtype: Any, weak: bool) -> Any:
    """Convert to exactly this type. No function of `jax.numpy` or `lax` can make a value weak."""
    if is_free(value):
        value = size_as_array(value)
    elif not isinstance(value, jax.Array):
        value = widths.compute_as([dtype], jnp.asarray, np.asarray(value).astype(dtype))
    have = jax.typeof(value)
    if have.dtype == dtype and have.weak_type == weak:
        return value
    convert = functools.partial(
        core.primitives.convert_element_type_p.bind,
        new_dtype=np.dtype(dtype),
        weak_type=weak,
        sharding=None,
    )
    return widths.compute_as([have.dtype, dtype], convert, value)


def select(test: Any, if_true: Any, if_false: Any) -> Any:
    """Between two arrays of one type, whose weakness it keeps."""
    chosen = widths.compute_as([if_true.dtype], jax.lax.select, test, if_true, if_false)
    return cast(chosen, if_true.dtype, jax.typeof(if_true).weak_type)


def zeros(array_type: ArrayType) -> Any:
    dtype = array_type.dtype
    plain = widths.compute_as([dtype], jnp.zeros, array_type.shape, dtype)
    return cast(plain, dtype, array_type.weak_type)


def spec(shape: Sequence[Any], dtype: Any, weak: bool = False) -> ArrayType:
    """Unlike a `ShapeDtypeStruct`, it is not narrowed when it is traced."""
    dtype = dtype if jnp.issubdtype(dtype, jax.dtypes.extended) else np.dtype(dtype)
    return jax.core.ShapedArray(tuple(shape), dtype, weak_type=weak)


@dataclass(eq=False)
class Graph:
    """A traced function, to be replayed wherever it is needed without running its Python again."""

    jaxpr: jaxprs.Jaxpr
    constants: list[Any]
    """The values that it closes over. They are the first inputs of `jaxpr`."""

    @classmethod
    def trace(cls, function: Callable[..., list[Any]], *types: ArrayType) -> "Graph":
        return cls(*jaxprs.record(function, types, own=True))

    def __call__(self, *inputs: Any) -> list[Any]:
        return widths.run(self.jaxpr, *self.constants, *inputs)
