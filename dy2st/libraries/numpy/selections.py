"""Forms whose results have sizes that are known only at run time."""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dy2st.ir.sizes import functions
from dy2st.ir.sizes.book import SizeBook
from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Call, form, require, require_kinds
from dy2st.libraries.numpy.operands import Array, Operand
from dy2st.values.operations import active

MAKERS = (np.zeros, np.ones, np.empty, np.full, np.eye, np.identity)
"""The functions whose first argument is a shape or a size."""


def _book() -> SizeBook:
    book: SizeBook = active.get().sizes
    return book


def _register(find: Callable[..., Any], *originals: Any) -> None:
    @form(*originals)
    def _positions(call: Call, a: Array, /) -> Any:
        return find(_book(), a)


_register(functions.nonzero, np.nonzero, np.ndarray.nonzero)
_register(functions.flatnonzero, np.flatnonzero)
_register(functions.argwhere, np.argwhere)


@form(np.compress)
def _compress(call: Call, condition: Array, a: Array, axis: int | None = None) -> Array:
    return functions.compress(_book(), condition, a, axis)


@form(np.extract)
def _extract(call: Call, condition: Array, arr: Array) -> Array:
    return functions.extract(_book(), condition, arr)


@form(np.unique)
def _unique(
    call: Call,
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    require_kinds("biuf" if axis is None or ar.ndim == 1 else "biu", ar)
    return functions.unique(_book(), ar, return_index, return_inverse, return_counts, axis)


def _sizes(shape: Operand) -> Any:
    sizes = operands.with_sizes(shape)
    require(operands.is_constant(sizes))
    return sizes


@form(np.zeros, np.empty)
def _zeros(call: Call, shape: Operand, dtype: DTypeLike | None = None) -> Array:
    return jnp.zeros(_sizes(shape), call.dtype)


@form(np.ones)
def _ones(call: Call, shape: Operand, dtype: DTypeLike | None = None) -> Array:
    return jnp.ones(_sizes(shape), call.dtype)


@form(np.eye, np.identity)
def _eye(call: Call, n: Operand, /, *, dtype: DTypeLike | None = None) -> Array:
    return jnp.eye(_sizes(n), dtype=call.dtype)


def counting(first: int, count: int, step: int, dtype: DTypeLike | None) -> Any:
    """`np.arange`, by its number of items."""
    return np.arange(first, first + count * step, step, dtype=dtype)


@form(counting)
def _counting(
    call: Call, first: Operand, count: Operand, step: int, dtype: DTypeLike | None
) -> Array:
    return jnp.arange(_sizes(count), dtype=np.int64) * step + call.array(first, np.dtype(np.int64))


def repeating(a: Any, repeats: Any, total: int, axis: int | None) -> Any:
    """`np.repeat`, which is also told the sum of `repeats`."""
    return np.repeat(a, repeats, axis)


@form(repeating)
def _repeating(call: Call, a: Array, repeats: Array, total: Operand, axis: int | None) -> Array:
    require(repeats.shape == ((a.size,) if axis is None else (a.shape[axis],)))
    return functions.repeat(a, repeats, _sizes(total), axis)


def quantile(a: Any, q: Any, axis: int | None = None) -> Any:
    return np.quantile(a, q, axis)


def percentile(a: Any, q: Any, axis: int | None = None) -> Any:
    return np.percentile(a, q, axis)


def median(a: Any, axis: int | None = None) -> Any:
    return np.median(a, axis)


def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    return np.searchsorted(a, v, side)


def argsort(a: Any, axis: int = -1) -> Any:
    return np.argsort(a, axis)


def roll(a: Any, shift: Any, axis: int | None = None) -> Any:
    return np.roll(a, shift, axis)


FOR_BOUNDED: dict[Any, Callable[..., Any]] = {
    np.quantile: quantile,
    np.percentile: percentile,
    np.median: median,
    np.argsort: argsort,
    np.ndarray.argsort: argsort,
    np.roll: roll,
    np.searchsorted: searchsorted,
}
"""Other names for functions whose usual forms need the length of their first argument."""


@form(quantile)
def _quantile(call: Call, a: Array, q: ArrayLike, axis: int | None = None) -> Array:
    require_kinds("iuf", a)
    require(a.size and np.asarray(q).dtype.kind == "f")
    wide = a.astype(np.float64)
    return jnp.quantile(wide, np.asarray(q, np.float64), axis)


@form(percentile)
def _percentile(call: Call, a: Array, q: ArrayLike, axis: int | None = None) -> Array:
    return _quantile(call, a, np.true_divide(q, 100), axis)


@form(median)
def _median(call: Call, a: Array, axis: int | None = None) -> Array:
    require_kinds("biuf", a)
    if not a.size:
        return jnp.full(np.shape(call.expected), np.nan)
    rows = jnp.sort(a.ravel() if axis is None else jnp.moveaxis(a, axis, 0), 0).astype(np.float64)
    count = jnp.asarray(rows.shape[0])
    low, high = rows[(count - 1) // 2], rows[count // 2]
    return jnp.where(jnp.isnan(rows[-1]), np.nan, jnp.where(count % 2, low, (low + high) / 2))


@form(argsort)
def _argsort(call: Call, a: Array, axis: int = -1) -> Array:
    """NumPy's order for ties depends on the processor."""
    require_kinds("biuf", a)
    require(axis is not None)
    ranked = jnp.moveaxis(jnp.sort(a, axis), axis, 0)
    call.give_up_if(~(ranked[:-1] < ranked[1:]), "takes an unstable argsort of equal items")
    return jnp.argsort(a, axis)


@form(searchsorted)
def _searchsorted(call: Call, a: Array, v: Array, side: str = "left") -> Array:
    common = np.promote_types(a.dtype, v.dtype)
    require(common.kind in "iuf")
    call.give_up_if(~((a[:-1] <= a[1:]) | (a[1:] != a[1:])), "searches an array that is not sorted")
    return functions.searchsorted(_book(), a.astype(common), v.astype(common), side)


@form(roll)
def _roll(call: Call, a: Array, shift: Array, axis: int | None = None) -> Array:
    require_kinds("i", shift)
    return functions.roll(_book(), a, shift, axis)


@form(operator.truth)
def _truth(call: Call, a: Array, /) -> Array:
    return a.reshape(()) != 0


@form(np.ndarray.item)
def _item(call: Call, a: Array, /) -> Array:
    return a.reshape(())
