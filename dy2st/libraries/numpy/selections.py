"""Forms whose results have sizes that are known only at run time."""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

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


@form(operator.truth)
def _truth(call: Call, a: Array, /) -> Array:
    return a.reshape(()) != 0


@form(np.ndarray.item)
def _item(call: Call, a: Array, /) -> Array:
    return a.reshape(())
