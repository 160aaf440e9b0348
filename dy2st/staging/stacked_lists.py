"""Long lists whose items cross a branch or a loop together, as the rows of one array.

That pays if they are rows already, as what an inner loop appended is: `previous = current`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dy2st.ir.arrays import has_kind, is_free
from dy2st.staging.array_types import CommonType, common_type, scalar_type_of, type_of
from dy2st.staging.exits import Exit
from dy2st.staging.inner_gradients import is_never_differentiated
from dy2st.staging.plans import Computed
from dy2st.staging.scan_rows import FEW_ROWS, is_stackable, stack_of, unlike_items
from dy2st.staging.trace import Trace
from dy2st.values.lazy import same
from dy2st.values.protocol import Contents


class Stack(NamedTuple):
    """The items of one list that are stacked, along each exit."""

    keys: list[Any]
    row: CommonType
    arrays: dict[Exit, Computed]
    is_promoted: bool
    """Whether a loop's trips leave items of another type than it starts with."""


def stack_across(
    trace: Trace, versions: Mapping[Exit, Contents], keys: list[Any], in_loop: bool
) -> Stack | None:
    """`versions` are the list's contents, and all have these `keys`."""
    if len(keys) < FEW_ROWS:
        return None
    first, *others = versions.values()
    made = [contents for exit, contents in versions.items() if exit.region or not in_loop]
    keys = [
        key
        for key in keys
        if all(is_stackable(contents[key]) for contents in made)
        and not (others and all(same(first[key], contents[key]) for contents in others))
    ]
    if len(keys) < FEW_ROWS or not made:
        return None
    lists = {exit: [contents[key] for key in keys] for exit, contents in versions.items()}
    samples = [unlike_items(items) for items in lists.values()]
    kinds = [set(map(_kind, items)) for items in samples]
    if any(len(kind) > 1 or None in kind for kind in kinds):
        return None
    values = [value for items in samples for value in items]
    is_one_shape = len({type_of(value).shape for value in values}) == 1
    if not (is_one_shape and (row := common_type(values, in_loop))):
        return None
    if not row.scalar and has_kind(row.array, "fc") and not is_never_differentiated(trace):
        return None  # An item that is never used could put NaN into a gradient.
    arrays = {exit: stack_of(items, row.array) for exit, items in lists.items()}
    return Stack(keys, row, arrays, len(set.union(*kinds)) > 1)


def _kind(value: Any) -> object:
    array, scalar = type_of(value), scalar_type_of(value)
    if array is None or any(map(is_free, array.shape)) or not array.sharding.mesh.empty:
        return None
    return scalar.eager_type if scalar else (array.dtype, array.weak_type)
