"""Taking a list's items apart into columns of arrays, and putting one item together again.

`[(x, "up"), (y, "down")]` has a column of arrays and one of *options*: values that no array holds,
such as text or the caller's own objects, for which the column holds a tag.

A column holds a copy of what an item had in it. So an item that can change is frozen once it is
taken apart, and so is one that is put together: a write to either would be lost on the other.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import widths
from dy2st.ir.arrays import cast, spec
from dy2st.staging.array_types import type_of
from dy2st.staging.plans import Computed, Forced
from dy2st.staging.scan_rows import ScanRow
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.journal import SPOILED, Snapshot
from dy2st.values.bounded_lists import (
    ENTRIES,
    BoundedList,
    BoundedOptions,
    BoundedRecords,
    RecordType,
)
from dy2st.values.bounds import SMALL
from dy2st.values.choices import Choice
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyBuffer, NumpyView
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import NumpyScalar, ScalarType, as_index, standing_for

_MAX_DEPTH = 8
_TAG = spec((), np.int32, weak=True), ScalarType(int, SMALL._replace(low=0))


class _Record(NamedTuple):
    """A tuple, dict, list or object, with its parts taken apart in turn."""

    kind: RecordType
    parts: list[Any]


class _Option(NamedTuple):
    """One of `by_tag`'s values."""

    tag: Forced
    by_tag: dict[int, object]


class Parting:
    """Takes items apart as they are in `state`. The result suits `columns_of`, or is None."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.mutable = trace, list[object]()

    def of(self, item: Any, state: Snapshot | None = None, depth: int = 0) -> Any:
        if isinstance(item := force(item), BoundedList):
            return None if depth else item
        if type_of(item) is not None:
            return item
        if isinstance(item, NumpyBuffer | NumpyView):
            return self._numpy(item, state)
        if self._is_option(item) or isinstance(item, Choice):
            return self._option(item)
        adapter = adapter_for(item)
        if not adapter or isinstance(item, StandIn | FunctionType | set) or depth > _MAX_DEPTH:
            return None
        self.trace.key_orders.need(item)
        contents = self.trace.journal.read(item, state)
        parts = [self.of(part, state, depth + 1) for part in contents.values()]
        if (
            not parts
            or SPOILED in contents
            or ENTRIES in contents
            or any(part is None for part in parts)
        ):
            return None
        self.mutable += [item] if adapter.mutable else []
        return _Record(
            RecordType(type(item), adapter.create, adapter.layout(item), (*contents,)), parts
        )

    def freeze(self) -> None:
        for item in self.mutable:
            self.trace.journal.freeze(item)

    def _is_option(self, item: object) -> bool:
        if isinstance(item, StandIn | jax.Array | CellType) or item is UNBOUND:
            return False
        is_outside = id(item) in self.trace.shadows.origins
        is_atom = not adapter_for(item) and not self.trace.journal.birth(item)
        return is_outside or is_atom or (type(item) is tuple and not item)

    def _option(self, item: object) -> _Option | None:
        options = item.options if isinstance(item, Choice) else [item]
        if not all(map(self._is_option, options)):
            return None
        tags = [self.trace.journal.tag_of(option) for option in options]
        tag = Computed(_looked_up, (tags, item.tag)) if isinstance(item, Choice) else tags[0]
        return _Option(Forced(*_TAG, tag), dict(zip(tags, options, strict=True)))

    def _numpy(self, array: NumpyBuffer | NumpyView, state: Snapshot | None) -> Any:
        base = array.base if isinstance(array, NumpyView) else array
        contents = self.trace.journal.read(base, state)
        if type(base) is not NumpyBuffer or base.order or SPOILED in contents:
            return None
        data = contents["data"]
        shape = data.shape
        if isinstance(array, NumpyView):
            if (index := _row_index(array)) is None:
                return None
            data, shape = Computed(_row_of, (data, index)), shape[1:]
        if not array.dtype.isnative:
            return None
        self.mutable.append(base)
        column = Forced(spec(shape, array.dtype), ScalarType(array.dtype.type), data)
        return column if shape else _Record(RecordType(np.ndarray, _no_axes, None, (0,)), [column])


def _no_axes(_: None, parts: Mapping[int, Any]) -> object:
    """A NumPy array of one scalar, which a column by itself would stand for."""
    item = parts[0]
    return NumpyBuffer(item.array, item.dtype) if isinstance(item, NumpyScalar) else np.array(item)


def _looked_up(tags: list[int], position: jax.Array) -> jax.Array:
    return jnp.asarray(tags, np.int32)[position]


def _row_index(view: NumpyView) -> object:
    index = view.indices[0] if view.select is operator.getitem else None
    kind = None if isinstance(index, tuple) else type_of(index)
    return index if kind is not None and not kind.shape and kind.dtype.kind in "iu" else None


def _row_of(data: Any, index: object) -> Any:
    data = cast(data, data.dtype, weak=False)
    return widths.compute_as(
        [data.dtype], lax.dynamic_index_in_dim, data, as_index(index), 0, False
    )


Rebuild = Callable[[Sequence[BoundedList]], BoundedList]


def columns_of(items: Sequence[Any]) -> tuple[Rebuild, list[list[Any]]] | None:
    """If parted items and tails are records of one type, or options: their parts by column, and
    how to make a tail from one for each column."""
    if all(isinstance(item, _Option | BoundedOptions) for item in items):
        by_tag = {tag: option for item in items for tag, option in item.by_tag.items()}
        tags = [item.tag if type(item) is _Option else item.columns[0] for item in items]
        return lambda columns: BoundedOptions(by_tag, columns), [tags]
    if not all(type(item) in (_Record, BoundedRecords) for item in items):
        return None
    kind = items[0].kind
    if any(item.kind != kind for item in items):
        return None
    rows = [item.parts if type(item) is _Record else item.columns for item in items]
    return lambda columns: BoundedRecords(kind, columns), [*map(list, zip(*rows, strict=True))]


def mapped(tail: BoundedList, change: Callable[[BoundedList], BoundedList]) -> BoundedList:
    """The same change to each column."""
    if not isinstance(tail, BoundedRecords):
        return change(tail)
    return tail.with_columns([mapped(column, change) for column in tail.columns])


def arrays_in(tail: BoundedList) -> list[BoundedList]:
    """Its columns of arrays, at any depth."""
    if not isinstance(tail, BoundedRecords):
        return [tail]
    return [inner for column in tail.columns for inner in arrays_in(column)]


def end_to_end(tail: BoundedList, trips: int, stacked: Mapping[int, jax.Array]) -> BoundedList:
    """One tail of those that a `scan` made. It has `stacked` each array of a trip's own `tail`."""

    def of_all_trips(array: Any) -> Any:
        if id(array) in stacked:
            return stacked[id(array)]
        return widths.compute_as([array.dtype], jnp.broadcast_to, array, (trips, *array.shape))

    def joined(column: BoundedList) -> BoundedList:
        buffers, lengths = of_all_trips(column.buffer), of_all_trips(column.length)
        is_item = (jnp.arange(buffers.shape[1]) < lengths[:, None]).ravel()
        [places] = jnp.nonzero(is_item, size=len(is_item))
        items = widths.compute_as([buffers.dtype], lambda: lax.collapse(buffers, 0, 2)[places])
        buffer = cast(items, buffers.dtype, column.buffer.weak_type)
        return BoundedList(buffer, is_item.sum(dtype=np.int32), column.items)

    return mapped(tail, joined)


def row(trace: Trace, tail: BoundedList, position: Any) -> Any:
    if not isinstance(tail, BoundedRecords):
        if type(position) is int:
            array = force(ScanRow(tail.buffer, position, None))
        else:
            take = lax.dynamic_index_in_dim
            array = widths.compute_as([tail.buffer.dtype], take, tail.buffer, position, 0, False)
        item = as_item(trace, tail, array)
    elif isinstance(tail, BoundedOptions):
        tags, options = zip(*sorted(tail.by_tag.items()), strict=True)
        tag = row(trace, tail.columns[0], position).array
        return (
            Choice(jnp.sum(tag > jnp.asarray(tags), dtype=np.int32), options)
            if tags[1:]
            else options[0]
        )
    else:
        kind, parts = tail.kind, [row(trace, column, position) for column in tail.columns]
        item = kind.create(kind.layout, dict(zip(kind.keys, parts, strict=True)))
    if (adapter := adapter_for(item)) and adapter.mutable:
        trace.journal.register(item)
        trace.journal.register_copy(item)
        trace.journal.freeze(item)
        trace.journal.taken_out.add(id(item))
    return item


def as_item(trace: Trace, tail: BoundedList, array: jax.Array) -> Any:
    if tail.items and array.shape:
        trace.journal.register(item := NumpyBuffer(array, array.dtype))
        return item
    return standing_for(tail.items, cast(array, array.dtype, tail.buffer.weak_type))
