"""The NumPy operations that need a traced integer as a size, or the size of a bounded array."""

import operator
from typing import Any

import jax
import numpy as np

from dy2st.ir import widths
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.sizes.size import is_bounded
from dy2st.libraries.numpy import selections
from dy2st.runtime.kinds.bounded_arrays import to_list
from dy2st.runtime.kinds.numpy_calls import call
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.sizes import Rooms, as_size, is_traced_integer, sized_range
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import with_free_sizes

_BEFORE_NUMPY = Rank.NUMPY + 2


@operations.call_with.rule((StandIn, Tracer, tuple), _BEFORE_NUMPY)
def _call_with(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is np.where and len(args) == 1 and not kwargs:
        return call(trace, np.nonzero, args, {})
    if function is np.arange and not set(kwargs) - {"dtype"}:
        found = None if any(isinstance(arg, Tracer) for arg in args) else sized_range(trace, args)
        return (
            call(trace, selections.counting, (*found, kwargs.get("dtype")), {})
            if found
            else DECLINED
        )
    if function is np.repeat or function is np.ndarray.repeat:
        return _repeat(trace, args, kwargs)
    if args and isinstance(first := force(args[0]), NumpyArray) and set(kwargs) <= {"axis", "side"}:
        other = next((new for old, new in selections.FOR_BOUNDED.items() if function is old), None)
        if other and not args[3:] and is_bounded(first.data.shape):
            return call(trace, other, args, kwargs)
    if args and any(function is maker for maker in selections.MAKERS):
        return _of_a_shape(trace, function, args, kwargs)
    return DECLINED


def _of_a_shape(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    shape, rooms = force(args[0]), Rooms(trace)
    sizes = [*map(force, shape)] if type(shape) is tuple else [shape]
    if not any(map(is_traced_integer, sizes)):
        return DECLINED
    sizes = [rooms.limited(as_size(trace, size)) for size in sizes]
    rooms.check()
    return call(
        trace, function, (tuple(sizes) if type(shape) is tuple else sizes[0], *args[1:]), kwargs
    )


def _repeat(trace: Trace, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("a", "repeats", "axis"), args, strict=False)) | kwargs
    repeats = force(given.get("repeats"))
    counts = repeats.data if isinstance(repeats, NumpyArray) else None
    is_counts = isinstance(counts, Tracer) and counts.ndim == 1 and counts.dtype.kind == "i"
    if not is_counts or set(given) - {"a", "repeats", "axis"}:
        return DECLINED
    is_negative, total = widths.compute(lambda n: ((n < 0).any(), n.sum()), counts)
    raise_if(trace, is_negative, lambda: np.repeat([0], [-1]))  # type: ignore[arg-type, return-value]
    rooms = Rooms(trace)
    size = rooms.limited(with_free_sizes(jax.core.max_dim(trace.sizes.size_of(total), 0)))
    rooms.check()
    return call(trace, selections.repeating, (given["a"], repeats, size, given.get("axis")), {})


@operations.truth.rule(NumpyArray, _BEFORE_NUMPY)
def _truth(trace: Trace, array: NumpyArray) -> Any:
    if not is_bounded(array.data.shape):
        return DECLINED
    return operations.truth(call(trace, operator.truth, (array,), {}))


@operations.get_attribute.rule(NumpyArray, _BEFORE_NUMPY)
def _get_attribute(trace: Trace, array: NumpyArray, name: str) -> Any:
    if name not in ("item", "tolist") or not is_bounded(array.data.shape):
        return DECLINED
    if name == "tolist":
        return Direct(lambda: to_list(trace, array.data))
    return Direct(lambda *index: call(trace, np.ndarray.item, (array, *index), {}))
