"""Which of 0.0 and -0.0 a maximum or a minimum gives.

XLA takes -0.0 for the lesser. On most processors NumPy goes by position, and which position wins
depends on the dtype, the function and the shapes. So NumPy is asked.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.sizes.examples import example_size
from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Axis
from dy2st.libraries.numpy.kernels import KERNELS
from dy2st.libraries.numpy.operands import Array, DType, Operand

EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)
_MOST_ITEMS = 8
"""Of a reduction that is written out. NumPy orders a longer one by its vector registers."""

Shape = tuple[int, ...]


def may_tie(dtype: DType, *values: Operand) -> bool:
    """Whether all of them may hold a float's zero."""
    known = (np.asarray(value, dtype) for value in values if operands.is_constant(value))
    with np.errstate(all="ignore"):
        return operands.kind_of(dtype) == "f" and not any(array.all() for array in known)


def extreme(
    ufunc: np.ufunc, dtype: DType, x: Array, y: Array, like: Callable[..., Any] | None = None
) -> Array:
    """`ufunc(x, y)`. Ties go as they do in `like`, or else in the ufunc, on arrays of `dtype`."""
    shapes = [tuple(map(example_size, array.shape)) for array in (x, y)]
    if not like and ufunc in (np.maximum, np.minimum):  # These go one way at every length.
        shapes = [(), ()]
    plus, minus = (
        np.signbit(
            (like or ufunc)(np.full(shapes[0], zero, dtype), np.full(shapes[1], -zero, dtype))
        )
        for zero in (0.0, -0.0)
    )
    is_mixed = minus.any() and not minus.all()
    if (plus == minus).any() or (is_mixed and minus.shape != jnp.broadcast_arrays(x, y)[0].shape):
        result: Array = KERNELS[ufunc].compute(x, y)
        return result
    if is_mixed:
        return jnp.where(minus, _first_if_tied(ufunc, x, y), _first_if_tied(ufunc, y, x))
    return _first_if_tied(ufunc, x, y) if minus.all() else _first_if_tied(ufunc, y, x)


def _first_if_tied(ufunc: np.ufunc, first: Array, second: Array) -> Array:
    holds = first >= second if ufunc in (np.maximum, np.fmax) else first <= second
    decider = first if ufunc in (np.maximum, np.minimum) else second
    return jnp.where(holds | (decider != decider), first, second)


def short_extreme(ufunc: np.ufunc, a: Array, axis: Axis, keepdims: bool) -> Array | None:
    """`ufunc.reduce(a, axis)` item by item, if there are few and NumPy goes by position."""
    if operands.kind_of(a.dtype) != "f" or not a.ndim:
        return None
    axes = sorted(range(a.ndim) if axis is None else np.atleast_1d(axis).astype(int) % a.ndim)
    sizes = [a.shape[n] for n in axes]
    if not all(type(size) is int for size in sizes) or not 1 < math.prod(sizes) <= _MOST_ITEMS:
        return None
    shape = [size if n in axes else min(example_size(size), 2) for n, size in enumerate(a.shape)]
    places = _strongest_first(ufunc, a.dtype, tuple(shape), tuple(map(int, axes)))
    if not places:
        return None
    terms = [functools.reduce(_item, zip(axes, place, strict=True), a) for place in places]
    result = functools.reduce(functools.partial(_first_if_tied, ufunc), terms)
    return result if keepdims else lax.squeeze(result, axes)


def _item(array: Array, place: tuple[int, int]) -> Array:
    axis, index = place
    return lax.index_in_dim(array, index, int(axis))


@functools.cache
def _strongest_first(ufunc: np.ufunc, dtype: DType, shape: Shape, axes: Shape) -> list[Shape]:
    """The places along `axes`, in the order in which they win ties. Empty if signs decide."""

    def gives_minus(plus: Shape, minus: Shape) -> bool:
        array = np.full(shape, -1 if ufunc in (np.maximum, np.fmax) else 1, dtype)
        items = np.moveaxis(array, axes, range(len(axes)))
        items[plus], items[minus] = 0.0, -0.0
        return bool(np.signbit(ufunc.reduce(array, axes)).all())

    places = [*np.ndindex(*(shape[axis] for axis in axes))]
    if gives_minus(places[0], places[1]) == gives_minus(places[1], places[0]):
        return []
    return sorted(places, key=lambda p: sum(gives_minus(p, q) for q in places if q != p))
