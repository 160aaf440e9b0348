"""A reduction of a large array along short axes, as arithmetic on its slices.

    ((points - centre) ** 2).sum(-1)        squares[..., 0] + squares[..., 1] + squares[..., 2]

On the CPU a reduction works along its own axis, which here is shorter than a vector register.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from dy2st.ir.jaxprs import Atom, Equation, product_sizes, size_of
from dy2st.ir.passes.terms import Terms
from dy2st.ir.rewriting import Builder, everywhere

_LONGEST_AXIS, _MOST_TERMS = 8, 32
_FEWEST_RESULTS = 128
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_DTYPES = frozenset(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))


def _combined(operation: Callable[[Any, Any], Any], axes: Sequence[int], *terms: Any) -> list[Any]:
    total = functools.reduce(operation, terms)
    if operation is lax.add and total.dtype.kind == "f":  # A sum starts at +0, so is never -0.
        zero = lax.full_like(total, 0)
        total = lax.select(lax.eq(total, zero), zero, total)
    return [lax.squeeze(total, axes)]


def _reduction(builder: Builder, equation: Equation) -> list[Atom] | None:
    [array], axes = equation.invars, equation.params["axes"]
    sizes = [array.aval.shape[axis] for axis in axes]
    if not _are_short(sizes):
        return None
    parts = Terms(builder, equation)
    terms = [parts.at(array, dict(zip(axes, place, strict=True))) for place in np.ndindex(*sizes)]
    combine = functools.partial(_combined, _OPERATIONS[equation.primitive.name], axes)
    return builder.replace(equation, combine, terms)


def _inner_products(equation: Equation, left: Any, right: Any) -> list[Any]:
    batch, _, _, shared = product_sizes(equation)
    sides = zip((left, right), *equation.params["dimension_numbers"], strict=True)
    left, right = (
        x.transpose([*dict.fromkeys((*batched, *summed, *range(x.ndim)))]).reshape(batch, shared)
        for x, summed, batched in sides
    )
    [sums] = _combined(lax.add, [1], *lax.split(lax.mul(left, right), [1] * shared, 1))
    return [sums.reshape(equation.outvars[0].aval.shape)]


def _are_short(sizes: Sequence[Any]) -> bool:
    are_short = all(type(size) is int and 0 < size <= _LONGEST_AXIS for size in sizes)
    return are_short and 1 < math.prod(sizes) <= _MOST_TERMS


def _as_slices(builder: Builder, equation: Equation) -> list[Atom] | None:
    name = equation.primitive.name
    if name not in _OPERATIONS and name != "dot_general":
        return None
    [result] = equation.outvars
    is_plain = all(atom.aval.dtype == result.aval.dtype for atom in equation.invars)
    is_large = _FEWEST_RESULTS <= size_of(result) < math.inf
    if not (is_plain and is_large and result.aval.dtype in _DTYPES):
        return None
    if name in _OPERATIONS:
        return _reduction(builder, equation)
    _, rows, columns, shared = product_sizes(equation)
    if rows == columns == 1 and _are_short([shared]) and result.aval.dtype.kind == "f":
        return builder.replace(equation, functools.partial(_inner_products, equation))
    return None


unroll_short_reductions = everywhere(_as_slices)
