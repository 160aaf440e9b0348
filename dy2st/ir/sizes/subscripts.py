"""Indexing with traced masks, and with slices whose bounds are sizes.

The slices and integers of an index first cut a window out of the array. What is left of the index
is then applied to that window by JAX, which so decides on shapes, types and errors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dy2st.ir.jax_compat import Tracer, cast
from dy2st.ir.primitives.bounded import LENGTH, length, put_selected, resize, take_selected
from dy2st.ir.sizes import origins
from dy2st.ir.sizes.book import SizeBook
from dy2st.ir.sizes.polynomials import Polynomial
from dy2st.ir.sizes.size import Dim, Size, is_known_on_host, new_size, polynomial, room

Update = Callable[[Array, tuple[Any, ...]], Array]
"""Gives an array like the one it is given, changed at an index that JAX understands."""

_WHOLE = slice(None)


def is_mask(part: Any) -> bool:
    return isinstance(part, Array | np.ndarray) and part.dtype == bool and part.ndim > 0


def needs_sizes(array: Array, index: Any) -> bool:
    """Whether it is an index for this module, rather than for JAX."""
    parts = index if type(index) is tuple else (index,)
    bounds = [end for part in parts if type(part) is slice for end in (part.start, part.stop)]
    has_mask = any(is_mask(part) and isinstance(part, Tracer) for part in parts)
    return has_mask or any(type(size) is Size for size in (*bounds, *array.shape))


def read(book: SizeBook, array: Array, index: Any, **options: Any) -> Array:
    """`array.at[index].get(**options)`."""
    window = _Window.of(book, array, index, clamps=not options)
    part = window.read(array)
    if selection := _Selection.of(book, part, window.rest):
        return selection.read(part)
    rest = _without_masks(book, part, window.rest)
    is_basic = all(item is _WHOLE or (type(item) is int and item == 0) for item in rest)
    if is_basic and not options and len(rest) <= part.ndim:
        dropped = [axis for axis, item in enumerate(rest) if item is not _WHOLE]
        if all(part.shape[axis] == 1 for axis in dropped):
            return lax.squeeze(part, dropped)
    items: Array = part.at[rest].get(**options) if options else part[rest]
    return items


def write(book: SizeBook, array: Array, index: Any, update: Update) -> Array:
    window = _Window.of(book, array, index, clamps=False)
    part = window.read(array)
    if selection := _Selection.of(book, part, window.rest):
        part = selection.write(part, update(selection.read(part), (...,)))
    else:
        part = update(part, _without_masks(book, part, window.rest))
    written: Array = cast(window.write(array, part), array.dtype, jax.typeof(array).weak_type)
    return written


def nonzero(book: SizeBook, mask: Array) -> tuple[Array, ...]:
    flat, count = mask.ravel(), book.count_of(mask)
    grids = (lax.broadcasted_iota(int, mask.shape, axis) for axis in range(mask.ndim))
    return tuple(take_selected(grid.ravel(), flat, count) for grid in grids)


def _rank(part: Any) -> int:
    """How many axes of the array a part of an index stands for."""
    if part is None or part is ... or np.ndim(part) == 0 and _dtype_kind(part) == "b":
        return 0
    return part.ndim if is_mask(part) else 1


def _dtype_kind(part: Any) -> str:
    return "b" if type(part) is bool else getattr(getattr(part, "dtype", None), "kind", "")


def _with_axes(rank: int, parts: tuple[Any, ...]) -> list[tuple[Any, int]]:
    """Each part with the first axis that it stands for."""
    axis, spare, placed = 0, rank - sum(map(_rank, parts)), []
    for part in parts:
        placed.append((part, axis))
        axis += spare if part is ... else _rank(part)
    return placed


@dataclass
class _Window:
    """A box in an array, and the index that picks from the box what the whole index would."""

    starts: list[Any]
    sizes: list[Dim]
    rest: tuple[Any, ...]

    @staticmethod
    def of(book: SizeBook, array: Array, index: Any, clamps: bool) -> "_Window":
        parts = tuple(map(_folded, index if type(index) is tuple else (index,)))
        window = _Window([0] * array.ndim, list(array.shape), parts)
        if sum(map(_rank, parts)) > array.ndim or sum(part is ... for part in parts) > 1:
            return window  # JAX will say what is wrong.
        rest = []
        for part, axis in _with_axes(array.ndim, parts):
            if type(part) is slice:
                part = window._narrow_to_slice(book, axis, part)
            elif _is_integer(part):
                part = window._narrow_to_item(axis, part, clamps)
            rest.append(part)
        window.rest = tuple(rest)
        return window

    def _narrow_to_slice(self, book: SizeBook, axis: int, part: slice) -> slice:
        step = 1 if part.step is None else part.step
        ends = [end for end in (part.start, part.stop) if end is not None]
        if not isinstance(step, int | np.integer) or not step or not all(map(polynomial, ends)):
            return part
        start, self.sizes[axis] = _span(book, part, bool(step > 0), self.sizes[axis])
        self.starts[axis] = length(start) if type(start) is Size else start
        return _WHOLE if step == 1 else slice(None, None, step)

    def _narrow_to_item(self, axis: int, part: Any, clamps: bool) -> Any:
        size = self.sizes[axis]
        if not size >= 1:
            return part
        if type(part) is int and type(size) is int:
            if not -size <= part < size:
                return part
            self.starts[axis], self.sizes[axis] = part % size, 1
            return 0
        position = jnp.asarray(part)
        if position.dtype != LENGTH:
            position = jnp.clip(position.astype(int), -(2**30), 2**30).astype(LENGTH)
        position = jnp.where(position < 0, position + length(size), position)
        self.starts[axis], self.sizes[axis] = position, 1
        # An index that is out of range stays so, for JAX to drop or fill.
        return 0 if clamps else ((position < 0) | (position >= length(size))).astype(LENGTH)

    def _is_whole(self, array: Array) -> bool:
        return tuple(self.sizes) == array.shape

    def _roomy(self, array: Array) -> Array:
        """JAX wants proof that the window fits."""
        pairs = zip(array.shape, self.sizes, strict=True)
        return resize(array, [n if _low(n - size) >= 0 else n + size for n, size in pairs])

    def _corner(self) -> list[Any]:
        return [np.int32(x) if isinstance(x, int | np.integer) else length(x) for x in self.starts]

    def read(self, array: Array) -> Array:
        if self._is_whole(array):
            return array
        array = self._roomy(array)
        return lax.dynamic_slice(array, self._corner(), self.sizes, allow_negative_indices=False)

    def write(self, array: Array, part: Array) -> Array:
        if self._is_whole(array):
            return part
        roomy, corner = self._roomy(array), self._corner()
        written = lax.dynamic_update_slice(roomy, part, corner, allow_negative_indices=False)
        return resize(written, array.shape)


def _folded(part: Any) -> Any:
    """A mask that is computed from constants gives a fixed shape."""
    constant = origins.constant_value(part) if is_mask(part) else None
    return part if constant is None else constant


def _is_integer(part: Any) -> bool:
    is_array = isinstance(part, Array | np.generic) and not part.shape and _dtype_kind(part) == "i"
    return is_array or type(part) in (int, Size)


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
        return book.define(new_size(most), jnp.maximum(stop - length(begin), 0))

    key = tuple(None if dim is None else _polynomial(dim) for dim in (first, shift, size, last))
    begin = book.remembered(("start", *key[:3]), start)
    return begin, book.remembered(("length", *key), count)


def _check_mask(array: Array, mask: Array, axis: int, place: int) -> None:
    expected = array.shape[axis : axis + mask.ndim]
    if not all(own in (size, 0) for own, size in zip(mask.shape, expected, strict=False)):
        raise IndexError(f"the mask at place {place} has the shape {mask.shape}, not {expected}")


@dataclass
class _Selection:
    """An index that is one traced mask among whole axes. Its items need not be moved."""

    mask: Array
    axis: int
    count: Dim

    @staticmethod
    def of(book: SizeBook, array: Array, parts: tuple[Any, ...]) -> "_Selection | None":
        placed = _with_axes(array.ndim, parts)
        others = [(p, axis) for p, axis in placed if not (p is ... or p is _WHOLE)]
        if len(others) != 1 or not (is_mask(others[0][0]) and isinstance(others[0][0], Tracer)):
            return None
        [(mask, axis)] = others
        if mask.shape != array.shape[axis : axis + mask.ndim] or 0 in mask.shape:
            return None
        return _Selection(mask, axis, book.count_of(mask))

    def _flat(self, array: Array) -> Array:
        before, after = array.shape[: self.axis], array.shape[self.axis + self.mask.ndim :]
        return lax.reshape(array, (*before, math.prod(self.mask.shape), *after))

    def _vector(self) -> Array:
        return lax.reshape(self.mask, (math.prod(self.mask.shape),))

    def read(self, array: Array) -> Array:
        return take_selected(self._flat(array), self._vector(), self.count, self.axis)

    def write(self, array: Array, items: Array) -> Array:
        spread = lax.reshape(put_selected(items, self._vector(), self.axis), array.shape)
        axes = range(self.axis, self.axis + self.mask.ndim)
        return lax.select(lax.broadcast_in_dim(self.mask, array.shape, axes), spread, array)


def _without_masks(book: SizeBook, array: Array, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the positions of its true items in place of each traced mask."""
    plain: list[Any] = []
    for place, (part, axis) in enumerate(_with_axes(array.ndim, parts)):
        if is_mask(part) and isinstance(part, Tracer):
            _check_mask(array, part, axis, place)
            plain += nonzero(book, part)
        else:
            plain.append(part)
    return tuple(plain)
