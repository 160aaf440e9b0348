"""Operations on JAX arrays. Most go to JAX as they are. Here are those that need a value."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast, has_kind
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.foreign import library
from dy2st.runtime.kinds import numbers
from dy2st.runtime.objects import probes
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.indexed import Rows, as_indexed
from dy2st.runtime.objects.logic import as_bool
from dy2st.runtime.statements.frames import is_outside_transformations
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, int_bounds
from dy2st.values import operations
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.scalars import Exact, Scalar, size_as_number, with_free_sizes

_ARRAYS = (Tracer, jax.Array)


@operations.get_attribute.rule(Tracer, Rank.ARRAY)
def _get_attribute(trace: Trace, tracer: jax.Array, name: str) -> Any:
    if name == "__class__":
        return type(probes.example(trace, tracer))
    if name in ("item", "tolist"):
        return numbers.python_values(trace, tracer, name)
    if name == "block_until_ready":
        return Direct(lambda: tracer)
    try:
        return with_free_sizes(getattr(tracer, name))
    except AttributeError:
        getattr(probes.example(trace, tracer), name)  # Raises if eager mode would.
        raise Refusal(Reason.NEEDS_VALUE, f"the attribute .{name}") from None


@operations.truth.rule(Tracer, Rank.ARRAY)
def _truth(trace: Trace, value: jax.Array) -> jax.Array:
    if math.prod(value.shape) != 1:
        bool(probes.example(trace, value))  # Raises the error that eager mode gives.
    value = value.reshape(()) if value.shape else value
    return value if value.dtype == bool else value != 0


@operations.length.rule(Tracer, Rank.ARRAY)
def _length(trace: Trace, value: jax.Array) -> Any:
    return with_free_sizes(value.shape[0]) if value.ndim else len(probes.example(trace, value))


@operations.by_position.rule(_ARRAYS, Rank.ARRAY)
def _by_position(trace: Trace, value: jax.Array) -> Rows | None:
    return Rows(value) if value.ndim else None


@operations.iterate.rule(Tracer | NumpyArray, Rank.ARRAY)
def _iterate(trace: Trace, value: object) -> Iterator[Any]:
    return iter(as_indexed(value) or probes.example(trace, value))


@operations.contains.rule((*_ARRAYS, NumpyArray), Rank.ARRAY)
def _contains(trace: Trace, array: object, item: object) -> Any:
    equal = operations.binary("==", array, item)
    return as_bool(library.call_library(trace, jnp.any, (equal,), {}))


@operations.binary.rule(Tracer, Rank.NUMPY + 2)
def _integer_power(trace: Trace, symbol: str, base: Any, exponent: Any) -> Any:
    """Eager mode reads a lone exponent as a Python integer, which leaves the base its dtype."""
    if symbol not in ("**", "**=") or not (isinstance(base, Tracer) and has_kind(base, "iu")):
        return DECLINED
    exponent = size_as_number(exponent)
    if isinstance(exponent, Exact) and issubclass(exponent.eager_type, int | np.integer):
        if operations.truth(operations.binary("<", exponent, 0)) is not False:
            return operations.binary(symbol, base, exponent.concrete())  # For JAX's own error.
    count = exponent.array if isinstance(exponent, Scalar) else exponent
    is_lone = isinstance(count, Tracer) and has_kind(count, "iu") and not count.shape
    if not (is_lone and is_outside_transformations(trace) and trace.has_values()):
        return DECLINED
    result = library.call_library(trace, operator.pow, (base, exponent), {})
    is_negative = widths.compute_as([count.dtype], operator.lt, count, 0)
    redo_in_python_if(trace, is_negative, "raises an integer array to a negative power")
    return cast(result, base.dtype, jax.typeof(base).weak_type)


@operations.get_item.rule(_ARRAYS, Rank.ARRAY)
def _get_item(trace: Trace, array: Any, index: Any) -> Any:
    first = index[0] if type(index) is tuple and len(index) == 1 else index
    if isinstance(first, ExactPerTrip) and array.ndim:
        bounds = int_bounds(first)
        if bounds and bounds[0] >= 0 and bounds[1] < array.shape[0]:
            take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
            return library.call_library(trace, take, (array, first, 0, False), {})
    return library.call_library(trace, operator.getitem, (array, index), {})
