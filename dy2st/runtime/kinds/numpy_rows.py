"""The list that a rolled loop filled, as one NumPy array, without cutting its rows apart first."""

import itertools
import operator
from typing import Any

import jax
import numpy as np

from dy2st.ir import widths
from dy2st.libraries.numpy.operands import leaves
from dy2st.runtime.objects import tracking
from dy2st.staging.scan_rows import ScanRow, is_stackable
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.numpy_arrays import NumpyArray, NumpyBuffer, NumpyView
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.scalars import Scalar

_TAKE_LISTS_AS_ARRAYS = frozenset(
    id(getattr(np, name))
    for name in """array asarray asanyarray stack vstack hstack column_stack concatenate sum prod
    mean average median std var min max argmin argmax cumsum diff""".split()
)


@operations.call_with.rule((list, tuple), Rank.NUMPY + 1)
def _as_one_array(trace: Trace, function: object, args: Args, kwargs: Kwargs) -> Any:
    if id(function) not in _TAKE_LISTS_AS_ARRAYS or not args or type(args[0]) not in (list, tuple):
        return DECLINED
    items, rows = (
        args[0],
        [
            _row_behind(trace, item) if isinstance(item, Scalar) else _row_of(item)
            for item in args[0]
        ],
    )
    found = [row for row in rows if row is not None]
    if not found or not (all(map(_is_number, items)) or _are_alike(items)):
        return DECLINED
    if any(row.scalar_type and row.scalar_type.eager_type is int for row in found):
        if args[1:] or "dtype" in kwargs:  # NumPy would check that each Python `int` fits.
            return DECLINED
    tracking.touch(trace, items)
    parts, groups = [], dict[object, list[int]]()
    for place, pair in enumerate(zip(items, rows, strict=True)):
        groups.setdefault(_origin(*pair), []).append(place)
    for group in groups.values():
        run = [(items[place], rows[place]) for place in group]
        for item, _ in run:
            trace.journal.check(item)
            trace.journal.check(item.base if isinstance(item, NumpyView) else item)
        if (first := run[0][1]) is None:
            parts.append(operations.call(np.array, (tuple(item for item, _ in run),), {}))
            continue
        places = [row.index for _, row in run if row is not None]
        data = widths.compute(_taken, first.stacked, places)
        if isinstance(view := run[0][0], NumpyView):
            data = widths.compute(_viewed, data, view)
        buffer = tracking.new(NumpyBuffer(data, data.dtype))
        dtype = first.scalar_type.eager_type if first.scalar_type else data.dtype
        parts.append(operations.call(np.asarray, (buffer, dtype), {}))
    joined = operations.call(np.concatenate, (tuple(parts),), {})
    if (order := [*itertools.chain(*groups.values())]) != sorted(
        order
    ):  # As of two appends a trip.
        data = widths.compute(_taken, joined.data, np.argsort(order).tolist())
        joined = tracking.new(NumpyBuffer(data, joined.dtype))
    return operations.call(function, (joined, *args[1:]), kwargs)


def _row_of(item: object) -> ScanRow | None:
    """The row that it is, or of which it shows some fixed items."""
    item = item.base if isinstance(item, NumpyView) and _is_fixed(item) else item
    row = item.held if isinstance(item, NumpyBuffer) else item
    return row if isinstance(row, ScanRow) else None


def _row_behind(trace: Trace, number: Scalar) -> ScanRow | None:
    """For a number that has been cut out already, as those in tuples are."""
    row = trace.merges.rows.get(id(number.array))
    if not isinstance(row, ScanRow) or not is_stackable(row):
        return None
    return ScanRow(row.stacked, row.index, number.scalar_type)


def _is_fixed(view: NumpyView) -> bool:
    is_plain = type(view.base) is NumpyBuffer and not view.base.order
    are_constant = all(v is None or v is ... or type(v) is int for v in leaves(view.indices))
    only_picks = view.select is operator.getitem
    return is_plain and are_constant and only_picks


def _origin(item: object, row: ScanRow | None) -> object:
    """Equal for items that are cut from one array in one way."""
    if row is None:
        return None
    view = repr(item.indices) if isinstance(item, NumpyView) else ""
    return id(row.stacked), row.scalar_type, view


def _viewed(rows: jax.Array, view: NumpyView) -> Any:
    return jax.vmap(lambda row: view.select(row, *view.indices))(rows)


def _is_number(item: object) -> bool:
    if isinstance(item, ScanRow):
        return item.scalar_type is not None
    return isinstance(item, Scalar | np.number | float) or (type(item) is int and abs(item) < 2**53)


def _are_alike(items: list[object]) -> bool:
    """Whether they are plain arrays of one shape."""
    shapes = set()
    for item in items:
        if not isinstance(item, NumpyArray) or item.eager_type is not np.ndarray:
            return False
        if getattr(item, "order", ()):
            return False
        row = _row_of(item)
        shape = item.data.shape if row is None else row.stacked.shape[1:]
        if row is not None and isinstance(item, NumpyView):
            shape = item.select(np.broadcast_to(0, shape), *item.indices).shape
        shapes.add(shape)
    return len(shapes) == 1


def _taken(rows: jax.Array, places: list[int]) -> jax.Array:
    is_run = places == list(range(places[0], places[-1] + 1))
    return rows[places[0] : places[-1] + 1] if is_run else rows[np.array(places)]
