"""Taking the items of a sequence at positions that the program computes."""

from collections import deque
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.runtime.kinds import bounded_lists
from dy2st.staging.bounded_lists import as_tail
from dy2st.staging.columns import mapped, row
from dy2st.staging.scan_rows import ScanRow
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.bounded_lists import BoundedList, tail_of
from dy2st.values.scalars import as_count

_MAX_UNLIKE = 32
"""Each pick among items that share no type is a branch with an arm for each of them."""


def picked(trace: Trace, items: Any, positions: jax.Array) -> list[Any]:
    """The positions must be in range."""
    count, tail = len(positions), None
    if tail_of(items) is not None:
        tail = bounded_lists.whole(trace, items, may_promote=False)
    elif type(items) in (list, tuple, deque):
        items = tuple(operations.iterate(items))
        if (tail := as_tail(trace, items)) is None and len(items) > _MAX_UNLIKE:
            raise Refusal(Reason.UNKNOWN_CONTENTS, "a long list of unlike items")
    if tail is None:
        return [operations.get_item(items, as_count(position)) for position in positions]
    tail = gathered(tail, positions)
    if type(tail) is BoundedList and tail.buffer.ndim == 1 and not tail.buffer.weak_type:
        return [ScanRow(tail.buffer, index, tail.items) for index in range(count)]
    return [row(trace, tail, index) for index in range(count)]


def gathered(tail: BoundedList, positions: jax.Array) -> BoundedList:
    """The tail with the rows at `positions` for its buffer."""

    def take(column: BoundedList) -> BoundedList:
        dtype, weak = column.buffer.dtype, column.buffer.weak_type
        buffer = widths.compute_as(
            [dtype], lambda: jnp.take(column.buffer, positions, 0, mode="clip")
        )
        return BoundedList(cast(buffer, dtype, weak), column.length, column.items, column.grows)

    return mapped(tail, take)
