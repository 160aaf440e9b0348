"""Items of lists that are the rows of one array, and are cut out of it only if they are needed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import widths
from dy2st.ir.arrays import cast, spec
from dy2st.ir.jax_compat import current_jax_trace
from dy2st.ir.jaxprs import ArrayType
from dy2st.staging.plans import Computed, Forced
from dy2st.staging.trace import Trace, current
from dy2st.values.lazy import Lazy, force
from dy2st.values.plain import NUMBERS
from dy2st.values.scalars import ScalarType, rows_for_library, standing_for

_FEWEST_GATHERED = 16
FEW_ROWS = 12
"""From this many, rows are kept together. The shortest rolled loop leaves about so many."""


class ScanRow(Lazy):
    """`stacked[index]`, such as what one trip of a rolled loop appended."""

    __slots__ = ("home", "index", "scalar_type", "stacked")

    def __init__(self, stacked: jax.Array, index: int, scalar_type: ScalarType | None) -> None:
        self.stacked, self.index, self.scalar_type = stacked, index, scalar_type
        self.home = current_jax_trace()

    def compute(self) -> Any:
        with core.set_current_trace(self.home):  # The row is kept, so it must outlive any branch.
            row = _row(self.stacked, self.index)
        if trace := current():
            trace.merges.rows[id(row)] = self
            if self.scalar_type is None and id(self.stacked) in trace.merges.arrays:
                trace.merges.arrays[id(row)] = row
        return standing_for(self.scalar_type, row)

    def still_to_cut(self) -> Forced:
        kind = jax.typeof(self.stacked)
        value = Computed(_row, (self.stacked, self.index))
        return Forced(spec(kind.shape[1:], kind.dtype, kind.weak_type), self.scalar_type, value)


def _row(stacked: jax.Array, index: int) -> Any:
    return widths.compute_as([stacked.dtype], lax.index_in_dim, stacked, index, 0, False)


def is_stackable(item: object) -> bool:
    """Whether it is a row of an array with a fixed shape, on one device."""
    if type(item) is not ScanRow:
        return False
    kind = jax.typeof(item.stacked)
    is_plain = isinstance(kind.dtype, np.dtype) and kind.sharding.mesh.empty
    return is_plain and all(type(size) is int for size in kind.shape)


def runs_of_rows(trace: Trace, items: Sequence[Any]) -> list[Any] | None:
    """If `items` holds rows, arrays that concatenate to its stack: one per run of rows."""
    items = [trace.merges.rows.get(id(item), item) for item in items]
    if not any(isinstance(item, ScanRow) for item in items):
        return None
    return runs_of(items, lambda item: [item], rows_for_library)


def runs_of(
    items: Sequence[Any], of_item: Callable[[Any], Any], of_rows: Callable[[Any, Any], Any]
) -> list[Any]:
    """`of_rows` is given each run of rows with its scalar type, and `of_item` any other item."""
    parts: list[Any] = []
    start = 0
    while start < len(items):
        first, end = items[start], start + 1
        if not isinstance(first, ScanRow):
            parts.append(of_item(force(first)))
        elif (end := _end_of_interleaved(items, start)) > start:
            run = widths.compute_as([first.stacked.dtype], _gathered, items[start:end])
            parts.append(of_rows(run, first.scalar_type))
        else:
            end = start + 1
            step = -1 if end < len(items) and _follows(items[end], first, -1) else 1
            while end < len(items) and _follows(items[end], items[end - 1], step):
                end += 1
            low = min(first.index, items[end - 1].index)
            run = widths.compute_as(
                [first.stacked.dtype], _every, first.stacked, low, end - start, step
            )
            parts.append(of_rows(run, first.scalar_type))
        start = end
    return parts


def _end_of_interleaved(items: Sequence[Any], start: int) -> int:
    """Where like rows of several arrays end, as two appends a trip leave them. Else `start`."""

    def kind(item: Any) -> object:
        if not isinstance(item, ScanRow):
            return None
        array_type = jax.typeof(item.stacked)
        return array_type.update(shape=array_type.shape[1:]), item.scalar_type

    first, end = kind(items[start]), start + 1
    if end == len(items) or getattr(items[end], "stacked", None) is items[start].stacked:
        return start
    while end < len(items) and kind(items[end]) == first:
        end += 1
    return end if end - start >= _FEWEST_GATHERED else start


def _gathered(rows: Sequence[ScanRow]) -> jax.Array:
    sources = {id(row.stacked): row.stacked for row in rows}
    firsts = dict(
        zip(sources, itertools.accumulate(map(len, sources.values()), initial=0), strict=False)
    )
    places = np.array([firsts[id(row.stacked)] + row.index for row in rows], np.int32)
    return lax.concatenate([*sources.values()], 0)[places]


def _every(rows: jax.Array, start: int, count: int, step: int) -> jax.Array:
    return rows[start : start + count][::step]


def _follows(item: Any, row: ScanRow, step: int) -> bool:
    return (
        isinstance(item, ScanRow) and item.stacked is row.stacked and item.index == row.index + step
    )


def unlike_items(items: Sequence[Any]) -> list[Any]:
    """The items, but with one of a row's type for all rows of an array. None is cut out."""
    rows = {(id(i.stacked), i.scalar_type): i for i in items if isinstance(i, ScanRow)}
    others = [force(item) for item in items if not isinstance(item, ScanRow)]
    return [*others, *(row.still_to_cut() for row in rows.values())]


def stack_of(items: Sequence[Any], row_type: ArrayType) -> Computed:
    """How to make one array of like items, in a few operations for each run of rows."""
    items = [item if isinstance(item, ScanRow) else force(item) for item in items]
    numbers = [item for item in items if type(item) in NUMBERS]
    table, counted = np.array(numbers, row_type.dtype), itertools.count()
    sources: dict[int, Any] = {}
    places = []
    for item in items:
        source, index = item, None
        if isinstance(item, ScanRow):
            source, index = item.stacked, item.index
        elif type(item) in NUMBERS:
            source, index = table, next(counted)
        sources[id(source)] = source
        places.append((id(source), index))
    return Computed(functools.partial(_stack, row_type, [*sources], places), (*sources.values(),))


def _stack(kind: ArrayType, keys: list[int], places: list[tuple[int, Any]], *given: Any) -> Any:
    arrays = {key: cast(array, kind.dtype, False) for key, array in zip(keys, given, strict=True)}
    items = [arrays[key] if at is None else ScanRow(arrays[key], at, None) for key, at in places]

    def joined() -> jax.Array:
        return lax.concatenate(runs_of(items, lambda item: item[None], lambda run, _: run), 0)

    return cast(widths.compute_as([kind.dtype], joined), kind.dtype, kind.weak_type)
