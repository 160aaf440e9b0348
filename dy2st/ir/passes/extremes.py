"""`max`, `any`, `argmax` and their like, in forms that fill the CPU's vector registers.

    x.max(0)        maximum(x[:16], x[16:32], ...).max(0)
    x.argmax()      where(x == x.max(), arange(len(x)), len(x)).min()

XLA itself fills them only in a plain reduction along the last axis. These reductions give one
result in any order, unlike a sum.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from dy2st.ir.jaxprs import Atom, Equation, size_of
from dy2st.ir.passes.kernels import MAX_REDUCED
from dy2st.ir.primitives.fence import stored
from dy2st.ir.rewriting import Builder

_Reduction = tuple[Callable[[Any, Any], Any], Callable[[Any, list[int]], Any]]
"""On two arrays, and along axes."""
_MAX, _MIN = (lax.max, lax.reduce_max), (lax.min, lax.reduce_min)
_PLAIN: dict[str, _Reduction] = {
    "reduce_max": _MAX,
    "reduce_min": _MIN,
    "reduce_and": (lax.bitwise_and, lax.reduce_and),
    "reduce_or": (lax.bitwise_or, lax.reduce_or),
}
_PLACES: dict[str, _Reduction] = {"argmax": _MAX, "argmin": _MIN}
_DTYPES = frozenset(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))
_SHORTEST, _SHORTEST_SEARCHED, _LANES, _MOST_SLICES = 64, 8, 16, 16


def _reduced(reduction: _Reduction, x: Any, axis: int) -> Any:
    """The last slice may overlap the one before it."""
    (combine, reduce), length = reduction, x.shape[axis]
    if axis == x.ndim - 1 or length < _SHORTEST:
        return reduce(x, [axis])
    width = max(_LANES, math.ceil(length / _MOST_SLICES))
    starts = [*range(0, length - width, width), length - width]
    slices = (lax.slice_in_dim(x, start, start + width, axis=axis) for start in starts)
    return reduce(stored(functools.reduce(combine, slices)), [axis])


def _extreme(reduction: _Reduction, first: int, last: int, x: Any) -> list[Any]:
    return [_reduced(reduction, lax.collapse(stored(x), first, last + 1), first)]


def _first_place(reduction: _Reduction, axis: int, x: Any) -> list[Any]:
    """A NaN counts as the extreme."""
    x = stored(x)
    is_extreme = (x == lax.expand_dims(_reduced(reduction, x, axis), [axis])) | (x != x)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    places = lax.select(is_extreme, places, lax.full_like(places, x.shape[axis] - 1))
    return [_reduced(_MIN, places, axis)]


def as_extreme_in_lanes(builder: Builder, equation: Equation) -> list[Atom] | None:
    name = equation.primitive.name
    if name not in _PLAIN and name not in _PLACES:
        return None
    [array], [result], axes = equation.invars, equation.outvars, equation.params["axes"]
    shortest = _SHORTEST
    if name in _PLACES:  # XLA unrolls a search of up to 16 items, and makes many such at once.
        shortest = _SHORTEST_SEARCHED if size_of(result) < _SHORTEST else _LANES + 1
    is_long = (
        0 < shortest * size_of(result) <= size_of(array) and _SHORTEST <= size_of(array) < 2**31
    )
    if not is_long or array.aval.dtype not in _DTYPES:
        return None
    first, last = min(axes), max(axes)
    if name in _PLACES and result.aval.dtype.itemsize >= 4:
        return builder.replace(equation, functools.partial(_first_place, _PLACES[name], first))
    is_across_rows = last - first < len(axes) and last < array.aval.ndim - 1
    if name in _PLAIN and size_of(array) <= MAX_REDUCED and is_across_rows:
        return builder.replace(equation, functools.partial(_extreme, _PLAIN[name], first, last))
    return None
