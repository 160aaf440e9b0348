"""Versions of the `jax.numpy` functions whose result has a size that depends on values, or that
need a size as a Python integer. Each takes a `SizeBook` and then the original's arguments.

One that raises `NotImplementedError` does not cover those arguments.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dy2st.ir.primitives.bounded import buffer_of, length, resize, take_selected
from dy2st.ir.sizes import origins, subscripts
from dy2st.ir.sizes.book import SizeBook
from dy2st.ir.sizes.indices import measured
from dy2st.ir.sizes.size import Dim, is_bounded, is_zero, polynomial, room

COMPARES_FORMS = True  # See `Size`.


def _covers(condition: bool) -> None:
    if not condition:
        raise NotImplementedError


def _equal(size: Dim, other: Dim) -> bool:
    difference = polynomial(size - other)
    return bool(difference and is_zero(difference))


def _flat(array: Any) -> Array:
    array = jnp.asarray(array)
    return lax.reshape(array, (math.prod(array.shape),))


def nonzero(book: SizeBook, a: Any) -> tuple[Array, ...]:
    a = jnp.asarray(a)
    _covers(a.ndim > 0)
    mask = a if a.dtype == bool else a != 0
    if (constant := origins.constant_value(mask)) is not None:
        return tuple(map(jnp.asarray, np.nonzero(constant)))
    return subscripts.nonzero(mask, book.count_of(mask))


def flatnonzero(book: SizeBook, a: Any) -> Array:
    return nonzero(book, _flat(a))[0]


def argwhere(book: SizeBook, a: Any) -> Array:
    return jnp.stack(nonzero(book, a), axis=1)


def compress(book: SizeBook, condition: Any, a: Any, axis: int | None = None) -> Array:
    a, condition = _flat(a) if axis is None else jnp.asarray(a), jnp.asarray(condition, bool)
    axis = range(a.ndim)[axis or 0]
    _covers(condition.shape == (a.shape[axis],))
    return subscripts.read(a, (*[slice(None)] * axis, measured(book, condition, 0)))


def extract(book: SizeBook, condition: Any, arr: Any) -> Array:
    return compress(book, _flat(condition), arr)


def unique(
    book: SizeBook,
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Array | tuple[Array, ...]:
    ar = jnp.asarray(ar)
    _covers(ar.dtype.kind != "c" and 0 not in ar.shape)
    items = _flat(ar) if axis is None else jnp.moveaxis(ar, axis, 0)
    rows = lax.reshape(items, (items.shape[0], math.prod(items.shape[1:])))
    _covers(not is_bounded(rows.shape[1:]))
    places = lax.iota(int, rows.shape[0])
    *columns, order = lax.sort([*jnp.unstack(rows, axis=1), places], num_keys=rows.shape[1])
    rows = jnp.stack(columns, axis=1)
    earlier = resize(jnp.roll(buffer_of(rows), 1, axis=0), rows.shape)
    differs = (rows != earlier) & ~(jnp.isnan(rows) & jnp.isnan(earlier) & equal_nan)
    is_first = (places == 0) | differs.any(axis=1)
    count = book.count_of(is_first)
    values = lax.reshape(take_selected(rows, is_first, count), (count, *items.shape[1:]))
    results = [values if axis is None else jnp.moveaxis(values, 0, axis)]
    groups = jnp.cumsum(is_first, dtype=int) - 1
    if return_index:
        results.append(take_selected(order, is_first, count))
    if return_inverse:
        inverse = lax.sort_key_val(order, groups)[1]
        results.append(lax.reshape(inverse, ar.shape) if axis is None else inverse)
    if return_counts:
        results.append(resize(jnp.zeros(room(count), int).at[groups].add(1), [count]))
    return tuple(results) if results[1:] else results[0]


def repeat(a: Any, repeats: Array, total: Dim, axis: int | None) -> Array:
    """`total` is the sum of `repeats`, which has an entry for each item."""
    a = _flat(a) if axis is None else jnp.asarray(a)
    ends = jnp.cumsum(repeats)
    sources = jnp.cumsum(jnp.zeros(room(total), int).at[ends].add(1, mode="drop"))
    rows = lax.pad(
        buffer_of(jnp.moveaxis(a, axis or 0, 0)),
        jnp.zeros((), a.dtype),
        [(0, 1, 0)] + [(0, 0, 0)] * (a.ndim - 1),
    )
    shape = [size for at, size in enumerate(a.shape) if at != range(a.ndim)[axis or 0]]
    return jnp.moveaxis(
        resize(jnp.take(rows, sources, 0, mode="clip"), (total, *shape)), 0, axis or 0
    )


def squeeze(book: SizeBook, a: Any, axis: None = None) -> Array:
    _covers(axis is None)
    a = jnp.asarray(a)
    axes = [at for at, size in enumerate(a.shape) if _equal(size, 1)]
    return lax.squeeze(resize(a, [1 if at in axes else n for at, n in enumerate(a.shape)]), axes)


def roll(book: SizeBook, a: Any, shift: Any, axis: int | None = None) -> Array:
    _covers(np.ndim(shift) == 0 and isinstance(axis, int | None))
    items = _flat(a) if axis is None else jnp.asarray(a)
    size = items.shape[axis or 0]
    places = (lax.iota(np.int32, size) - shift) % jnp.maximum(length(size), 1)
    return lax.reshape(jnp.take(items, places, axis or 0, mode="clip"), np.shape(a))


def searchsorted(
    book: SizeBook, a: Any, v: Any, side: str = "left", *, method: str = "scan"
) -> Array:
    a = jnp.asarray(a)
    _covers(a.ndim == 1 and a.dtype.kind in "iuf")
    last = np.nan if a.dtype.kind == "f" else np.iinfo(a.dtype).max
    is_item = lax.iota(np.int32, room(a.shape[0])) < length(a.shape[0])
    whole = jnp.where(is_item, buffer_of(a), np.asarray(last, a.dtype))
    found = jnp.searchsorted(whole, v, side, method=method)
    return jnp.minimum(found, length(a.shape[0]).astype(found.dtype))


def _sliding(x: Any, y: Any, mode: str, precision: Any, flips: bool) -> Array:
    x, y = jnp.asarray(x), jnp.asarray(y)
    _covers(x.ndim == y.ndim == 1 and mode in ("full", "same", "valid"))
    dtype = jnp.result_type(x, y, float)
    _covers(dtype.kind == "f")
    if not (x.shape[0] >= 1 and y.shape[0] >= 1):
        raise ValueError("an input is empty")
    is_swapped = x.shape[0] < y.shape[0]
    x, y = (y, x) if is_swapped else (x, y)
    spare = y.shape[0] - 1
    before = {"full": spare, "same": y.shape[0] // 2, "valid": 0}[mode]
    margins = [(before, spare - before if mode == "same" else before, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), margins)
    left, right = (z.astype(dtype)[None, None] for z in (x, jnp.flip(y) if flips else y))
    result = lax.conv_general_dilated(left, right, (1,), "VALID", precision=precision)[0, 0]
    return jnp.flip(result) if is_swapped and not flips else result


def convolve(book: SizeBook, a: Any, v: Any, mode: str = "full", *, precision: Any = None) -> Array:
    return _sliding(a, v, mode, precision, flips=True)


def correlate(
    book: SizeBook, a: Any, v: Any, mode: str = "valid", *, precision: Any = None
) -> Array:
    return _sliding(a, v, mode, precision, flips=False)


def linspace(book: SizeBook, start: Any, stop: Any, num: Dim = 50, endpoint: bool = True) -> Array:
    _covers(np.ndim(start) == np.ndim(stop) == 0 and polynomial(num) is not None)
    if not num >= 0:
        raise ValueError("the number of samples is negative")
    dtype = jax.eval_shape(lambda: jnp.linspace(start, stop, 2)).dtype
    share = lax.iota(dtype, num) / jnp.maximum(length(num) - endpoint, 1).astype(dtype)
    return jnp.asarray(start, dtype) * (1 - share) + jnp.asarray(stop, dtype) * share


def interp(book: SizeBook, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Array:
    """Each `x` is given to the original with just the two points around it."""
    x, xp, fp = map(jnp.asarray, (x, xp, fp))
    _covers(xp.ndim == fp.ndim == 1 and not (np.ndim(left) or np.ndim(right)))
    _covers(x.dtype.kind != "c" and xp.dtype.kind != "c" and xp.shape == fp.shape)
    if not xp.shape[0] >= 1:
        raise IndexError("there are no points")
    dtype, last = jnp.result_type(x, xp, float), length(xp.shape[0]) - 1
    after = searchsorted(book, lax.stop_gradient(xp.astype(dtype)), x.astype(dtype), "right")
    after = jnp.minimum(jnp.maximum(_flat(after), 1), last)
    pairs = jnp.stack([jnp.maximum(after - 1, 0), after], axis=1)
    around = (jnp.take(buffer_of(points), pairs, mode="clip") for points in (xp, fp))
    each = functools.partial(jnp.interp, left=left, right=right)
    return lax.reshape(jax.vmap(each)(_flat(x), *around), x.shape)


def diagflat(book: SizeBook, v: Any, k: int = 0) -> Array:
    return jnp.diag(_flat(v), k)


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    jnp.argwhere: argwhere,
    jnp.compress: compress,
    jnp.convolve: convolve,
    jnp.correlate: correlate,
    jnp.diagflat: diagflat,
    jnp.extract: extract,
    jnp.flatnonzero: flatnonzero,
    jnp.interp: interp,
    jnp.linspace: linspace,
    jnp.nonzero: nonzero,
    jnp.roll: roll,
    jnp.searchsorted: searchsorted,
    jnp.squeeze: squeeze,
    jnp.unique: unique,
    jnp.where: nonzero,
}
