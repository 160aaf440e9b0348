"""From the columns that a program gives back to the items of a list."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dy2st.host.conversions import numpy_scalars


def numpy_arrays(buffer: jax.Array, length: jax.Array, dtype: np.dtype[Any]) -> list[object]:
    return [np.array(row) for row in numpy_scalars(buffer, length, dtype)]


def records(
    create: Callable[..., object], layout: object, keys: Sequence[Hashable], *columns: list[object]
) -> list[object]:
    rows = zip(*columns, strict=True)
    return [create(layout, dict(zip(keys, row, strict=True))) for row in rows]


def options(tags: Iterable[int], by_tag: Mapping[int, object]) -> list[object]:
    return [by_tag[tag] for tag in tags]


def with_entries(table: Any, pairs: list[tuple[object, object]]) -> object:
    # Not the pairs themselves, which a `Counter` would count.
    table.update([key for key, _ in pairs] if isinstance(table, set) else dict(pairs))
    return table


def refill(sequence: Any, items: Iterable[object]) -> None:
    """For a list or a deque."""
    sequence.clear()
    sequence.extend(items)


class Extension:
    """Lets a program append to a deque as it stores any variable."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def _store(self, items: list[object]) -> None:
        self.target.extend(items)

    cell_contents = property(fset=_store)
