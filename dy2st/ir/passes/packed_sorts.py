"""A sort by one key, as a sort of integers that hold the key above the item's place.

On the CPU, XLA sorts one array of integers several times as fast as anything else, for which it
calls a function to compare each pair. A 64-bit float has to give up its last bits, and an integer
its first. So that result is checked, and if those bits mattered the sort is made as it was written.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import widths
from dy2st.ir.jaxprs import Atom, Equation, size_of
from dy2st.ir.primitives.fence import stored
from dy2st.ir.rewriting import Builder

_SHORTEST = 32
_KEYS = frozenset(map(np.dtype, ("int32", "int64", "float32", "float64")))


def _ranks(keys: Any) -> Any:
    """Integers in the order of JAX's sort, to which zeros are equal and NaNs equal and last."""
    if keys.dtype.kind == "i":
        return keys
    bits = lax.bitcast_convert_type(keys, f"i{keys.dtype.itemsize}")
    largest = lax.full_like(bits, np.iinfo(bits.dtype).max)
    ranks = lax.select(bits < 0, bits ^ largest, bits)
    return lax.select(keys != keys, largest, lax.select(keys == 0, lax.full_like(bits, 0), ranks))


def _order(keys: Any, axis: int) -> Any:
    ranks, bits = _ranks(keys).astype(np.int64), (keys.shape[axis] - 1).bit_length()
    high = (ranks >> bits if keys.dtype == np.float64 else ranks) << bits
    packed = high | lax.broadcasted_iota(np.int64, keys.shape, axis)
    return (lax.sort(packed, axis) & (2**bits - 1)).astype(np.int32)


def _sorted(axis: int, keys: Any, *others: Any) -> list[Any]:
    arrays = stored(keys), *others
    order = widths.compute(_order, arrays[0], axis)
    results = [jnp.take_along_axis(x, order, axis, "promise_in_bounds") for x in arrays]
    if keys.dtype.itemsize == 4:
        return results
    ranks = jnp.moveaxis(_ranks(results[0]), axis, 0)
    is_in_order = (ranks[:-1] <= ranks[1:]).all()
    return list(lax.cond(is_in_order, lambda: results, lambda: [*lax.sort(arrays, axis)]))


def as_packed_sort(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not lax.sort_p or equation.params["num_keys"] != 1:
        return None
    keys, axis = equation.invars[0], equation.params["dimension"]
    if keys.aval.dtype not in _KEYS or not 0 < size_of(keys) < 2**31:
        return None
    is_fast = len(equation.invars) == 1 and keys.aval.dtype.kind == "i"
    is_stable = len(equation.invars) == 1 or equation.params["is_stable"]
    if is_fast or not is_stable or keys.aval.shape[axis] < _SHORTEST:
        return None
    return builder.replace(equation, functools.partial(_sorted, axis))
