"""The operations that make bounded arrays, and the few that need their sizes.

A bounded array is a plain tracer with a `Size` in its shape, so all else is left to JAX.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp

from dy2st.errors import Reason, Refusal
from dy2st.ir.arrays import cast, spec, zeros
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.primitives.bounded import buffer_of, length
from dy2st.ir.sizes import functions, indices, subscripts
from dy2st.ir.sizes.size import is_bounded
from dy2st.runtime.foreign.library import call_library
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.sizes import Rooms, measured_index, noted, sized_range
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import Trace, current
from dy2st.state.provenance import describe
from dy2st.values import operations
from dy2st.values.bounded_lists import BoundedList
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.protocol import Compound, Contents
from dy2st.values.scalars import Exact, FreeSize, Scalar, as_number, with_free_sizes

_ARRAYS = (Tracer, jax.Array)
_BEFORE_ARRAYS = Rank.ARRAY + 1


def _call(trace: Trace, name: str, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """A refusal names what the user wrote, and not `function`."""
    try:
        return call_library(trace, function, args, kwargs)
    except Refusal as refusal:
        refusal.subject = refusal.subject.replace(describe(function), name)
        raise


# The next functions run on examples too, where they do just what the user's code says.


def _read(array: jax.Array, index: tuple[Any, ...]) -> Any:
    return subscripts.read(array, index) if current() else array[indices.as_eager(index)]


def _update(
    array: jax.Array, index: tuple[Any, ...], name: str, /, *args: Any, **options: Any
) -> Any:
    def update(part: jax.Array, rest: Any) -> Any:
        return getattr(part.at[rest], name)(*args, **options)

    if not current():
        return update(array, indices.as_eager(index))
    if name == "get":
        return subscripts.read(array, index, **options)
    return subscripts.write(array, index, update)


def _only_item(convert: str, array: jax.Array) -> Any:
    return array.reshape(()) if current() else getattr(array, convert)()


@operations.get_item.rule(_ARRAYS, _BEFORE_ARRAYS)
def _get_item(trace: Trace, array: jax.Array, index: Any) -> Any:
    if (parts := measured_index(trace, array, index)) is None:
        return DECLINED
    return noted(trace, _call(trace, "indexing", _read, (array, parts), {}), array)


class Places(Compound):
    """`array.at`, or with an index in `indices`, `array.at[index]`."""

    def __init__(self, array: jax.Array, *indices: object) -> None:
        self.array, self.indices = array, indices

    @property
    def eager_type(self) -> type:
        return type(self.array.at[0] if self.indices else self.array.at)

    def layout(self) -> Hashable:
        return len(self.indices)

    def parts(self) -> Contents:
        return dict(enumerate([self.array, *self.indices]))

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(*parts.values())

    def concrete(self) -> Any:
        if self.indices or is_bounded(self.array.shape):
            raise Refusal(Reason.UNSUPPORTED, "this use of `.at` with a size that arrays decide")
        return self.array.at


@operations.get_attribute.rule(_ARRAYS, _BEFORE_ARRAYS)
def _get_attribute(trace: Trace, array: jax.Array, name: str) -> Any:
    if name == "at":
        return Places(array)
    if name in ("nonzero", "repeat") or (
        name in ("searchsorted", "squeeze") and is_bounded(array.shape)
    ):
        function = getattr(jnp, name)
        return Direct(lambda *args, **kwargs: operations.call(function, (array, *args), kwargs))
    if name in ("item", "tolist") and is_bounded(array.shape):
        return Direct(_item if name == "item" else to_list, trace, array)
    return DECLINED


@operations.get_item.rule(Places, Rank.BOUNDED)
def _pick_places(trace: Trace, places: Places, index: Any) -> Any:
    if places.indices:
        return DECLINED
    if (parts := measured_index(trace, places.array, index)) is None:
        return operations.get_item(places.array.at, index)
    return Places(places.array, parts)


@operations.get_attribute.rule(Places, Rank.BOUNDED)
def _method_of_places(trace: Trace, places: Places, name: str) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        if "wrap_negative_indices" in kwargs:
            places.concrete()
        return _call(
            trace, f"`.at[].{name}`", _update, (places.array, *places.indices, name, *args), kwargs
        )

    getattr(places.eager_type, name)
    return Direct(method) if places.indices else DECLINED


@operations.truth.rule(Tracer, _BEFORE_ARRAYS)
def _truth(trace: Trace, array: jax.Array) -> Any:
    if not is_bounded(array.shape):
        return DECLINED
    return operations.truth(
        _call(trace, "taking its one item", _only_item, ("__bool__", array), {})
    )


def _item(trace: Trace, array: jax.Array, *index: object) -> Any:
    if index:
        raise Refusal(Reason.UNSUPPORTED, "`item` with an index, on an array of this size,")
    only = _call(trace, "taking its one item", _only_item, ("item", array), {})
    return operations.call(operations.get_attribute(only, "item"), (), {})


def to_list(trace: Trace, array: jax.Array) -> Any:
    if array.ndim != 1:
        raise Refusal(Reason.UNKNOWN_CONTENTS, "a list of lists")
    item = as_number(zeros(spec((), array.dtype)))
    buffer = cast(buffer_of(array), item.array.dtype, weak=False)
    return tracking.new([BoundedList(buffer, length(array.shape[0]), item.scalar_type)])


@operations.call_with.rule(Tracer | Scalar | Exact | FreeSize, Rank.BOUNDED)
def _call_with(trace: Trace, function: object, args: Args, kwargs: Kwargs) -> Any:
    maker = _arange if function is jnp.arange else _repeat if function is jnp.repeat else None
    return maker(trace, args, kwargs) if maker else DECLINED


def _arange(trace: Trace, args: Args, kwargs: Kwargs) -> Any:
    if set(kwargs) - {"dtype"} or not (found := sized_range(trace, args)):
        return DECLINED
    arrays = [end.dtype for end in args if isinstance(end, Tracer) and not end.weak_type]
    dtype = kwargs.get("dtype") or jnp.result_type(*arrays, int)
    return noted(trace, _call(trace, "jax.numpy.arange()", _counting, (*found, dtype), {}))


def _counting(first: Any, count: Any, step: int, dtype: Any) -> Any:
    return (jnp.arange(count) * step + first).astype(dtype)


def _repeat(trace: Trace, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("a", "repeats", "axis"), args, strict=False)) | kwargs
    repeats, axis = force(given.get("repeats")), given.get("axis")
    repeats = repeats.for_library() if isinstance(repeats, NumpyArray) else repeats
    is_counts = isinstance(repeats, Tracer) and repeats.ndim == 1 and repeats.dtype.kind == "i"
    if not is_counts or set(given) - {"a", "repeats", "axis"} or not isinstance(axis, int | None):
        return DECLINED
    counts = _call(trace, "jax.numpy.repeat()", _counts_for, (given["a"], repeats, axis), {})
    raise_if(trace, (counts < 0).any(), lambda: ValueError("repeats may not be negative"))
    rooms = Rooms(trace)
    total = jax.core.max_dim(trace.sizes.size_of(counts.sum()), 0)
    total = rooms.limited(with_free_sizes(total))
    rooms.check()
    return _call(
        trace, "jax.numpy.repeat()", functions.repeat, (given["a"], counts, total, axis), {}
    )


def _counts_for(array: Any, repeats: jax.Array, axis: int | None) -> jax.Array:
    """One for each item."""
    if not current():
        return jnp.repeat(array, repeats, axis)
    shape = jnp.shape(array)
    return jnp.broadcast_to(repeats, [math.prod(shape) if axis is None else shape[axis]])
