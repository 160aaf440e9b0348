"""`stack`, `concatenate` and `array` of a list that a staged loop filled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.jax_compat import cast
from dy2st.runtime import growing_lists, library, objects
from dy2st.staging.branches import raise_if
from dy2st.staging.rows import stretches
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import PYTHON, Trace
from dy2st.state.stand_ins import Cut

_STACKS, _CONCATENATIONS = (jnp.stack, np.stack), (jnp.concatenate, np.concatenate)
JOINERS = (*_STACKS, *_CONCATENATIONS, jnp.array, jnp.asarray, np.array, np.asarray)


def join(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply one of `JOINERS`, or return None for a list that any library can take."""
    if not args or type(args[0]) is not list:
        return None
    if tail_of(args[0]) is not None:
        return _grown(trace, function, args, kwargs)
    return None if function.__module__ == "numpy" else _rolled(trace, function, args, kwargs)


def _grown(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a list whose length an array decides."""
    tail, is_flat = growing_lists.whole(trace, args[0]), function in _CONCATENATIONS
    has_axis, is_numpy = is_flat or function in _STACKS, function.__module__ == "numpy"
    options = dict(zip(["axis" if has_axis else "dtype"], args[1:], strict=False)) | kwargs
    axis, dtype = options.pop("axis", 0) if has_axis else 0, options.pop("dtype", None)
    rank = tail.buffer.ndim - is_flat
    if args[2:] or options or type(axis) is not int or not -rank <= axis < rank:
        raise growing_lists.refusal()
    is_full = trace.size_behind(args[0][-1].length) is not None
    if has_axis and not is_full:
        raise_if(trace, tail.length == 0, lambda: function([]))
    buffer, count, axis = jnp.moveaxis(tail.buffer, 0, axis % rank), tail.length, axis % rank
    if is_flat:
        buffer, count = lax.collapse(buffer, axis, axis + 2), count * buffer.shape[axis + 1]
    empty = None if has_axis else np.dtype(dtype or float)
    if is_numpy:
        own = type(np.zeros((), buffer.dtype).item()) if tail.flavour is PYTHON else buffer.dtype
        return Cut(buffer, count, axis, empty, np.dtype(dtype or own))
    is_weak = tail.buffer.weak_type and has_axis and dtype is None
    buffer = cast(
        buffer, buffer.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype), is_weak
    )
    if is_full:
        return buffer
    is_regular = has_axis or (rank == 1 and buffer.dtype == jax.dtypes.canonicalize_dtype(empty))
    return Cut(buffer, count, axis, None if is_regular else empty)


def _rolled(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For what a rolled loop appended, whose rows are one array already."""
    if not (parts := stretches(args[0])):
        return None
    joins = function in (jnp.stack, jnp.concatenate)
    options = dict(zip(["axis" if joins else "dtype"], args[1:], strict=False)) | kwargs
    axis = options.pop("axis", 0)
    if len(args) > 2 or type(axis) is not int or set(options) - {"dtype"}:
        return None
    objects.touch(trace, args[0])
    is_array = (jax.Array,)
    parts = [
        p if isinstance(p, is_array) else library.call_library(trace, jnp.array, (p,), {})
        for p in parts
    ]
    if len({part.shape[1:] for part in parts}) > 1:
        return None
    stacked = jnp.concatenate(parts, **options) if parts[1:] or options else parts[0]
    if stacked.weak_type and trace.flavour(stacked) is not PYTHON and not joins:
        stacked = stacked.astype(stacked.dtype)
    rank = stacked.ndim - (function is jnp.concatenate)
    if not -rank <= axis < rank:
        return None
    stacked = jnp.moveaxis(stacked, 0, axis := axis % rank)
    return lax.collapse(stacked, axis, axis + 2) if function is jnp.concatenate else stacked
