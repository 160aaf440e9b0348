"""`stack`, `concatenate` and `array` of a list that a staged loop filled."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.ir.primitives.bounded import resize
from dy2st.runtime.foreign import library, purity
from dy2st.runtime.kinds import bounded_lists, bounded_numpy  # noqa: F401
from dy2st.runtime.objects import tracking
from dy2st.staging.branches import raise_if
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.scan_rows import runs_of_rows
from dy2st.staging.trace import Trace
from dy2st.state.provenance import package_of
from dy2st.values import operations
from dy2st.values.bounded_lists import tail_of
from dy2st.values.choices import Choice
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.operations import DECLINED, FIRST_TWO, Args, Kwargs, Rank
from dy2st.values.scalars import rows_for_library

_STACKS, _CONCATENATIONS = (jnp.stack, np.stack), (jnp.concatenate, np.concatenate)
JOINERS = (*_STACKS, *_CONCATENATIONS, jnp.array, jnp.asarray, np.array, np.asarray)


@operations.call_with.rule((list, tuple), Rank.BOUNDED)
def _join(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (args and type(args[0]) in (list, tuple) and any(function is f for f in JOINERS)):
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
    rows, most = tail.buffer, tail.buffer.shape[0]
    if tail.items and not is_numpy:
        rows = rows_for_library(bounded_lists.filled(tail, rows.dtype.type(0)), tail.items)
    count = most if is_full else jax.core.min_dim(trace.sizes.size_of(tail.length, (0, most)), most)
    buffer, axis = widths.compute_as([rows.dtype], jnp.moveaxis, rows, 0, axis % rank), axis % rank
    if is_flat:
        buffer, count = lax.collapse(buffer, axis, axis + 2), count * buffer.shape[axis + 1]
    empty = None if has_axis else np.dtype(dtype or float)
    if is_numpy:
        own = tail.items.eager_type if tail.items else buffer.dtype
        dtype, is_weak = np.dtype(dtype or own), False
    else:
        is_weak = tail.buffer.weak_type and has_axis and dtype is None
        dtype = buffer.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    buffer = cast(buffer, dtype, is_weak)
    if not is_full:
        buffer = resize(buffer, (*buffer.shape[:axis], count, *buffer.shape[axis + 1 :]))

    joined = tracking.new(NumpyBuffer(buffer, dtype)) if is_numpy else buffer
    usual = empty if is_numpy or empty is None else jax.dtypes.canonicalize_dtype(empty)
    if is_full or usual is None or (rank == 1 and dtype == usual):
        return joined
    nothing = operations.call(function, (tracking.new([]), *args[1:]), kwargs)
    return JoinedOrEmpty((tail.length == 0).astype(np.int32), (joined, nothing))


class JoinedOrEmpty(Choice):
    """`array(items)`, which has another dtype or rank if there are no items.

    Computing with both and merging the results would promote the dtype of the usual one.
    """


def _unless_empty(operation: Callable[..., Any]) -> Callable[..., Any]:
    def rule(trace: Trace, *operands: Any) -> Any:
        def usual(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(usual, value))
            if not isinstance(value, JoinedOrEmpty):
                return value
            redo_in_python_if(trace, value.tag == 1, "computes with the array of an empty list")
            return value.options[0]

        return operation(*map(usual, operands))

    return rule


for _operation in (operations.get_attribute, operations.binary, operations.unary):
    _operation.rule(JoinedOrEmpty, Rank.CHOICE + 1)(_unless_empty(_operation))
operations.get_item.rule(JoinedOrEmpty, Rank.CHOICE + 1, FIRST_TWO)(
    _unless_empty(operations.get_item)
)


@operations.call.rule(JoinedOrEmpty, Rank.OBJECT + 1, operator.itemgetter(1))
def _for_a_library(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (purity.takes_arrays(function) or package_of(function) in ("numpy", "scipy")):
        return DECLINED
    return _unless_empty(operations.call)(trace, function, args, kwargs)


def _rolled(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For what a rolled loop appended, whose rows are one array already."""
    if not (parts := runs_of_rows(trace, args[0])):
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
