"""A long list or tuple of like items, as something that a rolled loop can go through.

Python numbers are looked up for each trip, and stay exact. Arrays are stacked before the loop.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dy2st.ir import widths
from dy2st.ir.arrays import cast, is_free
from dy2st.ir.jax_compat import Tracer, owner_of
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.indexed import Indexed
from dy2st.staging import rolling
from dy2st.staging.array_types import common_type, type_of
from dy2st.staging.inner_gradients import is_never_differentiated
from dy2st.staging.plans import resolve
from dy2st.staging.rolling import MANY_ITEMS
from dy2st.staging.scan_rows import FEW_ROWS, ScanRow, is_stackable, stack_of, unlike_items
from dy2st.staging.trace import Region, Trace
from dy2st.staging.trips import ExactPerTrip, apply_exactly, int_bounds
from dy2st.state.shadows import Unread
from dy2st.values import operations
from dy2st.values.bounded_lists import tail_of
from dy2st.values.lazy import force, peek
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.scalars import Scalar, ScalarType, as_index, standing_for

_LARGEST_COPIED = 2**14
"""The most elements in an item that is not already a row. Each call stacks them anew."""

Column = Callable[[Any], Any]
"""Gives the item at a position that Python does not know."""


class Listed(Indexed):
    """The items of one such list. It must not change while a loop goes through it."""

    def __init__(self, trace: Trace, values: Sequence[Any], has_arrays: bool) -> None:
        self.has_arrays = has_arrays
        self.trace, self.values, self.count = trace, values, len(values)
        self._since = trace.journal.now()
        self._items = list(values)
        self._column: Column | None = None

    def at(self, position: Any) -> Any:
        if type(position) is int:
            self.check()
            return force(self.values[position])
        self._check_items()
        self.trace.journal.last_read[id(self.values)] = self.trace.journal.now()
        self._column = self._column or _column(self.trace, self._items)
        item = self._column(position)
        self.trace.merges.picked[id(item)] = item
        return item

    def check(self) -> None:
        self.trace.journal.check(self.values)
        loops = (region for region in self.trace.regions() if region.start.time > self._since)
        is_written = any(id(self.values) in region.start.saved for region in loops)
        if len(self.values) != self.count or is_written:
            raise rolling.OneByOne

    def _check_items(self) -> None:
        self.check()
        if not all(peek(a) is peek(b) for a, b in zip(self.values, self._items, strict=True)):
            raise rolling.OneByOne


def _kind(trace: Trace, item: Any) -> object:
    """What all items must share, or None for one that no column can hold."""
    if isinstance(item, ScanRow):
        kind = jax.typeof(item.stacked)
        return _eager_kind(kind.shape[1:], kind, item.scalar_type)
    item = item.real if isinstance(item, Unread) and not hasattr(item, "value") else peek(item)
    if type(item) in (int, float):
        return type(item) if item == item else None
    if type(item) is ExactPerTrip:
        return int if int_bounds(item) else None
    if type(item) is tuple:
        parts = [_kind(trace, part) for part in item]
        return parts if parts and None not in parts else None
    array = item.array if isinstance(item, Scalar) else item
    if not isinstance(array, jax.Array) or any(map(is_free, array.shape)):
        return None
    kind = jax.typeof(array)
    is_at_hand = not isinstance(array, Tracer) or trace.is_open(owner_of(array))
    if not is_at_hand or array.size > _LARGEST_COPIED or not kind.sharding.mesh.empty:
        return None
    return _eager_kind(kind.shape, kind, item.scalar_type if isinstance(item, Scalar) else None)


def _eager_kind(shape: tuple[int, ...], array_type: Any, scalar_type: ScalarType | None) -> object:
    if scalar_type and scalar_type.eager_type in (int, float):
        return scalar_type.eager_type
    return shape, array_type.dtype, array_type.weak_type, scalar_type


def _has_arrays(kind: object) -> bool:
    return any(map(_has_arrays, kind)) if isinstance(kind, list) else isinstance(kind, tuple)


def listed(
    trace: Trace, values: Any, uses_all: bool = False, fewest: int = MANY_ITEMS
) -> Listed | None:
    """Unless the loop `uses_all` the items, stacking could give the others a NaN gradient."""
    if type(values) not in (list, tuple) or len(values) < fewest or not rolling.may_index():
        return None
    first = _kind(trace, values[0])
    if first is None or any(_kind(trace, item) != first for item in values):
        return None
    if _has_arrays(first) and not (uses_all or is_never_differentiated(trace)):
        return None
    if type(values) is list:
        tracking.touch(trace, values)
    rolling.choices().has_indexed = True
    return Listed(trace, values, _has_arrays(first) or any(map(_is_computed, values)))


def _column(trace: Trace, items: Sequence[Any]) -> Column:
    items = [item if isinstance(item, ScanRow) else force(item) for item in items]
    kinds = [_kind(trace, item) for item in items]
    if kinds[0] is None or kinds.count(kinds[0]) < len(kinds):  # Some change between calls.
        raise rolling.OneByOne
    if isinstance(kinds[0], list):
        columns = [_column(trace, parts) for parts in zip(*items, strict=True)]
        return lambda position: tuple(column(position) for column in columns)
    if all(type(item) in (int, float) for item in items):
        numbers = tuple(items)
        return lambda position: (
            apply_exactly(operator.getitem, [numbers, position])
            if isinstance(position, ExactPerTrip)
            else operations.get_item(numbers, position)
        )
    samples = unlike_items(items)
    if None in map(type_of, samples) or not (found := common_type(samples)):
        raise rolling.OneByOne
    (kind, scalar_type), stack = found, stack_of(items, found.array)
    with core.set_current_trace(home_of(trace, stack.args).jax_trace):
        stacked = resolve(stack, {})

    def row(position: Any) -> Any:
        take = lax.dynamic_index_in_dim
        array = widths.compute_as([kind.dtype], take, stacked, as_index(position), 0, False)
        array = cast(array, kind.dtype, kind.weak_type)
        trace.merges.arrays[id(array)] = array
        return standing_for(scalar_type, array)

    return row


def home_of(trace: Trace, values: Sequence[Any]) -> Region:
    """As far out as they can be stacked, so that no loop does it again on each trip."""
    arrays = (value.array if isinstance(value, Scalar) else value for value in values)
    owners = {owner_of(array) for array in arrays if isinstance(array, Tracer)}
    depths = {value.axes[-1].depth + 1 for value in values if isinstance(value, ExactPerTrip)}
    homes = (r for r in trace.regions() if r.jax_trace in owners or r.depth in depths)
    return next(homes, trace.root)


def _is_computed(item: Any) -> bool:
    return isinstance(item, ScanRow | Scalar)


@operations.by_position.rule((list, tuple), Rank.CONTAINER)
def _by_position(trace: Trace, values: Any) -> Any:
    first = values[0] if type(values) is list and values else None
    is_a_vector = isinstance(first, ScanRow) and first.scalar_type  # As `tolist` gives.
    return listed(trace, values, fewest=FEW_ROWS if is_a_vector else MANY_ITEMS) or DECLINED


@operations.get_item.rule((list, tuple), Rank.BOUNDED + 1)
def _item_by_index(trace: Trace, values: Any, index: Any) -> Any:
    """`states[t]` in a rolled loop, if the list was complete before that began."""
    bounds = int_bounds(index) if isinstance(index, ExactPerTrip) else None
    if not bounds or not -len(values) <= bounds[0] <= bounds[1] < len(values):
        return DECLINED
    loop = next(region for region in trace.regions() if region.depth <= index.axes[0].depth + 1)
    is_settled = (
        trace.journal.birth(values) < loop.start.time and id(values) not in loop.start.saved
    )
    low, high = bounds if bounds[0] >= 0 else (0, len(values) - 1)
    items = tuple(values[low : high + 1])
    if not is_settled or not (_has_arrays(_kind(trace, items[0])) or _is_computed(items[-1])):
        return DECLINED
    fewest = FEW_ROWS if isinstance(items[-1], ScanRow) else MANY_ITEMS - len(values) + len(items)
    if tail_of(values) is not None or not (indexed := listed(trace, items, fewest=fewest)):
        return DECLINED
    if type(values) is list:
        tracking.touch(trace, values)
    return indexed.at(operations.binary("-", index, low) if low else index)


@operations.call_with.rule(Tracer, Rank.BOUNDED + 1)
def _split_evenly(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Many equal parts are rows of one array, which are cut out only if they are needed."""
    if (function is not jnp.split and function is not jnp.array_split) or kwargs or len(args) != 2:
        return DECLINED
    array, count = args
    is_fixed = isinstance(array, Tracer) and array.ndim and not any(map(is_free, array.shape))
    if not is_fixed or type(count) is not int or count < MANY_ITEMS or len(array) % count:
        return DECLINED
    if array.weak_type or widths.is_wide(array.dtype) or not array.aval.sharding.mesh.empty:
        return DECLINED
    rows = array.reshape(count, len(array) // count, *array.shape[1:])
    return tracking.new([ScanRow(rows, index, None) for index in range(count)])


@operations.call.rule(type, Rank.BOUNDED + 1)
def _list_of_rows(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is not list or kwargs or len(args) != 1 or not isinstance(args[0], Tracer):
        return DECLINED
    [array] = args
    if not array.ndim or not is_stackable(ScanRow(array, 0, None)) or len(array) < MANY_ITEMS:
        return DECLINED
    return tracking.new([ScanRow(array, index, None) for index in range(len(array))])
