"""Working out how many items each slice and each mask of an index picks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dy2st.ir.jax_compat import Tracer
from dy2st.ir.primitives.bounded import length
from dy2st.ir.sizes import origins
from dy2st.ir.sizes.book import SizeBook
from dy2st.ir.sizes.polynomials import Polynomial, Unknown
from dy2st.ir.sizes.size import Dim, Size, is_known_on_host, new_size, polynomial, room

COMPARES_FORMS = True  # See `Size`.


class Span(NamedTuple):
    """A slice, as the stretch that it covers, all of which is in range, and its step in there."""

    start: Dim
    size: Dim
    step: int

    def example(self) -> slice:
        """The slice itself, once the start and the size are numbers."""
        start, stop = int(self.start), int(self.start + self.size)
        if self.step > 0 or not self.size:
            return slice(start, stop, abs(self.step))
        return slice(stop - 1, start - 1 if start else None, self.step)


class Masked(NamedTuple):
    """A traced mask, and the number of its true items."""

    mask: Any
    size: Dim
    unknown: Unknown | None
    """What `size` is where no case has renamed it. None if the mask has no items."""

    def example(self) -> Any:
        return (np.arange(self.mask.size) < self.size).reshape(self.mask.shape)


def as_eager(index: Any, keeps_starts: bool = False) -> Any:
    """An index whose sizes have become numbers, as NumPy and JAX take it.

    The start that an example makes up might leave no room for the items, and is better dropped.
    """
    if type(index) is not tuple:
        return index
    parts = [p._replace(start=0) if type(p) is Span and not keeps_starts else p for p in index]
    return tuple(part.example() if type(part) in (Span, Masked) else part for part in parts)


def is_mask(part: Any) -> bool:
    return isinstance(part, Array | np.ndarray) and part.dtype == bool and part.ndim > 0


def rank_of(part: Any) -> int:
    """How many axes of the array a part of an index stands for."""
    part = part.mask if type(part) is Masked else part
    if type(part) is list:
        return int(np.ndim(part)) if all(type(item) is bool for item in part[:1]) and part else 1
    if part is None or part is ... or type(part) is bool:
        return 0
    return getattr(part, "ndim", 0) if getattr(part, "dtype", None) == np.dtype(bool) else 1


def with_axes(rank: int, parts: Sequence[Any]) -> list[tuple[Any, int]] | None:
    """Each part with the first axis that it stands for, or None if they do not fit."""
    axis, spare, placed = 0, rank - sum(map(rank_of, parts)), []
    if spare < 0 or sum(part is ... for part in parts) > 1:
        return None
    for part in parts:
        placed.append((part, axis))
        axis += spare if part is ... else rank_of(part)
    return placed


def measured(book: SizeBook, part: Any, size: Dim) -> Any:
    """A `Span` or a `Masked` for this part of an index, if it needs one. `size` is the axis's."""
    if is_mask(part) and isinstance(part, Tracer):
        constant = origins.constant_value(part)
        if constant is not None:
            return constant
        count = book.count_of(part)
        return Masked(part, count, next(iter(_polynomial(count).unknowns), None))
    if type(part) is not slice or part == slice(None):
        return part
    step = 1 if part.step is None else part.step
    ends = [end for end in (part.start, part.stop) if end is not None]
    if not isinstance(step, int | np.integer) or not step or not all(map(polynomial, ends)):
        return part
    if not any(type(dim) is Size for dim in (*ends, size)):
        return part
    return Span(*_span(book, part, bool(step > 0), size), int(step))


def _polynomial(dim: Dim) -> Polynomial:
    value = polynomial(dim)
    assert value
    return value


def _low(dim: Dim) -> float:
    return _polynomial(dim).low


def _span(book: SizeBook, part: slice, is_forward: bool, size: Dim) -> tuple[Dim, Dim]:
    """Where the stretch that a slice covers begins, and its length."""
    first, last = (part.start, part.stop) if is_forward else (part.stop, part.start)
    shift = 0 if is_forward else 1
    ends: list[Dim] = [
        default if end is None else _counted_from_start(end, size, shift)
        for end, default in ((first, 0), (last, size))
    ]
    if any(end is None for end in ends):
        return _span_at_run_time(book, first, last, shift, size)
    start, stop = ends
    width = stop - start
    if type(width) is int and width >= 0 and _holds(start) and _holds(size - stop):
        return start, width
    start, stop = (jax.core.min_dim(jax.core.max_dim(end, 0), size) for end in ends)
    return start, jax.core.max_dim(stop - start, 0)


def _holds(margin: Dim) -> bool:
    """Whether it is at least 0: always, or else on this call if the host can check that."""
    value = _polynomial(margin)
    return value.low >= 0 or (bool(value.unknowns) and is_known_on_host(value) and margin >= 0)


def _counted_from_start(end: Dim, size: Dim, shift: int) -> Dim | None:
    """None if its sign is known only at run time."""
    end = end if jax.export.is_symbolic_dim(end) else int(end)
    if _holds(end):
        return end + shift
    return end + size + shift if _holds(-1 - end) else None


def _span_at_run_time(
    book: SizeBook, first: Dim | None, last: Dim | None, shift: int, size: Dim
) -> tuple[Dim, Dim]:
    def position(end: Dim) -> Array:
        value = length(end)
        return jnp.clip(jnp.where(value < 0, value + length(size), value) + shift, 0, length(size))

    def start() -> Dim:
        return 0 if first is None else book.define(new_size(size), position(first))

    def count() -> Dim:
        most, stop = room(size), length(size) if last is None else position(last)
        if first is not None and last is not None and _low(last - first) >= 0:
            most = jax.core.min_dim(most, room(last - first))
        new = new_size(most, is_gap=type(first) is Size and type(last) is Size)
        return book.define(new, jnp.maximum(stop - length(begin), 0))

    key = tuple(None if dim is None else _polynomial(dim) for dim in (first, shift, size, last))
    begin = book.remembered(("start", *key[:3]), start)
    return begin, book.remembered(("length", *key), count)
