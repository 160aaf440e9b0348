"""Equivalent forms of a graph that XLA runs faster inside loops."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from dy2st.ir import widths
from dy2st.ir.jax_compat import Graph, equations, select

_MAX_CHEAP_ELEMENTS, _MAX_CHEAP_EQUATIONS = 1024, 96
_CHEAP = frozenset(
    """abs add and broadcast_in_dim ceil clamp concatenate convert_element_type copy div
    dynamic_slice dynamic_update_slice eq floor ge gt integer_pow is_finite jit le lt max min mul ne
    neg not or reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape round
    select_n shift_left shift_right_arithmetic shift_right_logical sign slice sqrt square squeeze
    stop_gradient sub xor""".split()
)
_UPDATES: dict[Any, Any] = {
    primitives.scatter_p: lambda old, new: new,
    primitives.scatter_add_p: jnp.add,
}


def is_cheap(graph: Graph) -> bool:
    """Whether to just compute it and select, which XLA can fuse, rather than to branch."""
    elements = 0
    for count, equation in enumerate(equations(graph.jaxpr)):
        sizes = [math.prod(var.aval.shape) for var in (*equation.outvars, *equation.invars[:1])]
        if equation.primitive.name not in _CHEAP or not all(type(size) is int for size in sizes):
            return False
        if equation.primitive.name != "jit":
            elements += sizes[0] if "slice" in equation.primitive.name else max(sizes)
        if elements > _MAX_CHEAP_ELEMENTS or count > _MAX_CHEAP_EQUATIONS:
            return False
    return True


def masked(graph: Graph, is_taken: Any) -> Graph:
    """The graph with no gradient unless `is_taken`, so that it cannot contribute a NaN."""

    def mask(value: Any) -> Any:
        is_float = isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.inexact)
        return select(is_taken(), value, lax.stop_gradient(value)) if is_float else value

    return Graph(graph.jaxpr, [mask(value) for value in graph.constants])


def as_bit_operation(symbol: str, left: Any, right: Any) -> Callable[[Any, int], Any] | None:
    """`%` or `//` by a power of two. XLA does not see through JAX's rounding toward -inf."""
    is_integer = isinstance(left, jax.core.Tracer) and jnp.issubdtype(left.dtype, jnp.integer)
    if not (symbol in ("%", "//") and is_integer and type(right) is int):
        return None
    if not 0 < right <= jnp.iinfo(left.dtype).max or right & (right - 1):
        return None
    return (lambda x, n: x & (n - 1)) if symbol == "%" else lambda x, n: x >> (n.bit_length() - 1)


def without_point_scatters(graph: Graph) -> Graph:
    """Turn `x.at[i].set(v)` into `dynamic_update_slice`.

    On the CPU, one scatter keeps XLA from compiling a small loop into a single kernel.
    """
    if not any(map(_is_point_scatter, graph.jaxpr.eqns)):
        return graph
    replaced = [_as_update(e) if _is_point_scatter(e) else e for e in graph.jaxpr.eqns]
    return Graph(graph.jaxpr.replace(eqns=replaced), graph.constants)


def _is_point_scatter(equation: Any) -> bool:
    if equation.primitive not in _UPDATES:
        return False
    operand, indices, _ = (var.aval for var in equation.invars)
    numbers = equation.params["dimension_numbers"]
    is_plain = (
        all(type(size) is int and size for size in operand.shape) and operand.dtype.kind in "biuf"
    )
    is_whole = not any(operand.sharding.spec) and not numbers.operand_batching_dims
    return bool(indices.ndim == 1 and indices.dtype.kind == "i" and is_plain and is_whole)


def _as_update(equation: Any) -> Any:
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    update = _updater(equation.primitive, numbers, mode == lax.GatherScatterMode.CLIP)
    types = [var.aval for var in equation.invars]
    with widths.wide() if any(widths.is_wide(t.dtype) for t in types) else nullcontext():
        [call] = jax.make_jaxpr(update)(*types).eqns
    if call.outvars[0].aval != equation.outvars[0].aval:
        return equation
    return equation.replace(primitive=call.primitive, params=call.params)


@functools.lru_cache(maxsize=64)
def _updater(primitive: Any, numbers: Any, clips: bool) -> Any:
    def update_slice(operand: Any, indices: Any, values: Any) -> Any:
        values = lax.expand_dims(values, numbers.inserted_window_dims)
        starts, fits = [jnp.zeros((), indices.dtype)] * operand.ndim, True
        for position, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            start = starts[axis] = lax.index_in_dim(indices, position, keepdims=False)
            fits &= (start >= 0) & (start <= operand.shape[axis] - values.shape[axis])
        old = lax.dynamic_slice(operand, starts, values.shape, allow_negative_indices=False)
        new = _UPDATES[primitive](old, values)
        new = new if clips else jnp.where(fits, new, old)
        return lax.dynamic_update_slice(operand, new, starts, allow_negative_indices=False)

    return jax.jit(update_slice)
