"""`stack`, `concatenate` and `array` of a list that a staged loop filled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.arrays import cast
from dy2st.runtime.foreign import library
from dy2st.runtime.kinds import bounded_lists
from dy2st.runtime.objects import tracking
from dy2st.staging.branches import raise_if
from dy2st.staging.rows import runs_of_rows
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.bounded_arrays import BoundedArray
from dy2st.values.bounded_lists import tail_of
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.scalars import rows_for_library

_STACKS, _CONCATENATIONS = (jnp.stack, np.stack), (jnp.concatenate, np.concatenate)
JOINERS = (*_STACKS, *_CONCATENATIONS, jnp.array, jnp.asarray, np.array, np.asarray)


@operations.call_with.rule(list, Rank.BOUNDED)
def _join(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (args and type(args[0]) is list and any(function is joiner for joiner in JOINERS)):
        return DECLINED
    if tail_of(args[0]) is not None:
        return _grown(trace, function, args, kwargs)
    joined = None if function.__module__ == "numpy" else _rolled(trace, function, args, kwargs)
    return DECLINED if joined is None else joined


def _grown(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a list whose length an array decides."""
    tail, is_flat = bounded_lists.whole(trace, args[0]), function in _CONCATENATIONS
    has_axis, is_numpy = is_flat or function in _STACKS, function.__module__ == "numpy"
    options = dict(zip(["axis" if has_axis else "dtype"], args[1:], strict=False)) | kwargs
    axis, dtype = options.pop("axis", 0) if has_axis else 0, options.pop("dtype", None)
    rank = tail.buffer.ndim - is_flat
    if args[2:] or options or type(axis) is not int or not -rank <= axis < rank:
        raise bounded_lists.refusal()
    is_full = args[0][-1].size_behind is not None
    if has_axis and not is_full:
        raise_if(trace, tail.length == 0, lambda: function([]))
    rows = (
        tail.buffer
        if is_numpy
        else rows_for_library(
            bounded_lists.filled(tail, tail.buffer.dtype.type(0)) if tail.items else tail.buffer,
            tail.items,
        )
    )
    buffer, count, axis = jnp.moveaxis(rows, 0, axis % rank), tail.length, axis % rank
    if is_flat:
        buffer, count = lax.collapse(buffer, axis, axis + 2), count * buffer.shape[axis + 1]
    empty = None if has_axis else np.dtype(dtype or float)
    if is_numpy:
        own = type(np.zeros((), buffer.dtype).item()) if tail.items else buffer.dtype
        return BoundedArray(buffer, count, axis, empty, np.dtype(dtype or own))
    is_weak = tail.buffer.weak_type and has_axis and dtype is None
    buffer = cast(
        buffer, buffer.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype), is_weak
    )
    if is_full:
        return buffer
    is_regular = has_axis or (rank == 1 and buffer.dtype == jax.dtypes.canonicalize_dtype(empty))
    return BoundedArray(buffer, count, axis, None if is_regular else empty)


def _rolled(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For what a rolled loop appended, whose rows are one array already."""
    if not (parts := runs_of_rows(args[0])):
        return None
    joins = function in (jnp.stack, jnp.concatenate)
    options = dict(zip(["axis" if joins else "dtype"], args[1:], strict=False)) | kwargs
    axis = options.pop("axis", 0)
    if len(args) > 2 or type(axis) is not int or set(options) - {"dtype"}:
        return None
    tracking.touch(trace, args[0])
    is_array = (jax.Array,)
    parts = [
        p if isinstance(p, is_array) else library.call_library(trace, jnp.array, (p,), {})
        for p in parts
    ]
    if len({part.shape[1:] for part in parts}) > 1:
        return None
    stacked = jnp.concatenate(parts, **options) if parts[1:] or options else parts[0]
    if stacked.weak_type and not joins:
        stacked = stacked.astype(stacked.dtype)
    rank = stacked.ndim - (function is jnp.concatenate)
    if not -rank <= axis < rank:
        return None
    stacked = jnp.moveaxis(stacked, 0, axis := axis % rank)
    return lax.collapse(stacked, axis, axis + 2) if function is jnp.concatenate else stacked
