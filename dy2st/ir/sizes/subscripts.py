"""Reading and writing at an index whose slices and masks have been measured (see `indices`).

Its spans and integers first cut a window out of the array. What is left of the index is then
applied to that window by JAX, which so decides on shapes, types and errors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dy2st.ir.arrays import cast
from dy2st.ir.primitives.bounded import LENGTH, length, put_selected, resize, take_selected
from dy2st.ir.sizes.indices import Masked, Span, with_axes
from dy2st.ir.sizes.size import Dim, Size, as_dim, polynomial

Index = tuple[Any, ...]
Update = Callable[[Array, Index], Array]
"""Gives an array like the one it is given, changed at an index that JAX understands."""

COMPARES_FORMS = True  # See `Size`.
WHOLE = slice(None)


def read(array: Array, index: Index, is_in_range: bool = False, /, **options: Any) -> Array:
    """`array.at[index].get(**options)`. `is_in_range` if the caller has checked its integers."""
    window = _Window.of(array, index, not options, is_in_range)
    part = window.read(array)
    if selection := _Selection.of(part, window.rest):
        return selection.read(part)
    rest = _without_masks(part, window.rest)
    is_basic = all(item is WHOLE or (type(item) is int and item == 0) for item in rest)
    if is_basic and not options and len(rest) <= part.ndim:
        dropped = [axis for axis, item in enumerate(rest) if item is not WHOLE]
        if all(part.shape[axis] == 1 for axis in dropped):
            return lax.squeeze(part, dropped)
    part = _with_an_item(part, rest) if is_in_range else part
    items: Array = part.at[rest].get(**options) if options else part[rest]
    return items


def write(array: Array, index: Index, update: Update, is_in_range: bool = False) -> Array:
    window = _Window.of(array, index, is_in_range, is_in_range)
    part = window.read(array)
    if selection := _Selection.of(part, window.rest):
        part = selection.write(part, update(selection.read(part), (...,)))
    else:
        part = update(part, _without_masks(part, window.rest))
    written: Array = cast(window.write(array, part), array.dtype, jax.typeof(array).weak_type)
    return written


def nonzero(mask: Array, count: Dim) -> tuple[Array, ...]:
    flat = lax.reshape(mask, (math.prod(mask.shape),))
    grids = (lax.broadcasted_iota(int, mask.shape, axis) for axis in range(mask.ndim))
    return tuple(take_selected(lax.reshape(grid, flat.shape), flat, count) for grid in grids)


def read_box(array: Array, corner: Sequence[Any], sizes: Sequence[Dim]) -> Array:
    """`lax.dynamic_slice`, for a box that is known to lie within the array."""
    return lax.dynamic_slice(_roomy(array, sizes), corner, sizes, allow_negative_indices=False)


def write_box(array: Array, corner: Sequence[Any], box: Array) -> Array:
    roomy = _roomy(array, box.shape)
    written = lax.dynamic_update_slice(roomy, box, corner, allow_negative_indices=False)
    return resize(written, array.shape)


def _roomy(array: Array, sizes: Sequence[Dim]) -> Array:
    """JAX wants proof that the box fits."""

    def with_room(have: Dim, size: Dim) -> Dim:
        is_bounded = Size in (type(have), type(size))
        spare = polynomial(have - size) if is_bounded else None
        return have + size if spare and spare.low < 0 else have

    return resize(array, [*map(with_room, array.shape, sizes)])


@dataclass
class _Window:
    """A box in an array, and the index that picks from the box what the whole index would."""

    starts: list[Any]
    sizes: list[Dim]
    rest: Index
    steps: dict[int, int] = field(default_factory=dict)
    """By axis, those other than 1."""

    @staticmethod
    def of(array: Array, index: Index, clamps: bool, is_in_range: bool) -> "_Window":
        window, rest = _Window([0] * array.ndim, list(array.shape), index), []
        has_mask = any(type(part) is Masked for part in index)
        for part, axis in with_axes(array.ndim, index) or ():
            if type(part) is Span:
                window.starts[axis], window.sizes[axis] = part.start, part.size
                window.steps |= {} if part.step == 1 else {axis: part.step}
                part = WHOLE
            elif _is_integer(part) and (is_in_range or array.shape[axis] >= 1):
                part = window._narrow_to_item(axis, part, clamps)
            elif type(part) is slice and has_mask:  # The mask may then be all that is left.
                part = window._narrow_to_slice(axis, part)
            is_whole = type(part) is slice and part in (WHOLE, slice(None, None, 1))
            rest.append(WHOLE if is_whole else part)
        window.rest = tuple(rest) or index
        return window

    def _narrow_to_item(self, axis: int, part: Any, clamps: bool) -> Any:
        size = self.sizes[axis]
        if isinstance(part, int | np.integer) and type(size) is int:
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

    def _narrow_to_slice(self, axis: int, part: slice) -> slice:
        size, ends = self.sizes[axis], (part.start, part.stop)
        is_fixed = type(size) is int and all(type(end) in (int, NoneType) for end in ends)
        if not is_fixed or part.step is not None:
            return part
        places = range(size)[part]
        self.starts[axis], self.sizes[axis] = places.start, len(places)
        return WHOLE

    def _corner(self) -> list[Any]:
        return [np.int32(x) if isinstance(x, int | np.integer) else length(x) for x in self.starts]

    def _box(self, array: Array) -> Array:
        is_whole = tuple(self.sizes) == array.shape
        return array if is_whole else read_box(array, self._corner(), self.sizes)

    def _turned(self, box: Array) -> Array:
        backward = [axis for axis, step in self.steps.items() if step < 0]
        return lax.rev(box, backward) if backward else box

    def read(self, array: Array) -> Array:
        part = self._turned(self._box(array))
        for axis, step in self.steps.items():
            part = _strided(part, axis, abs(step)) if abs(step) > 1 else part
        return part

    def write(self, array: Array, part: Array) -> Array:
        if gaps := {axis: abs(step) for axis, step in self.steps.items() if abs(step) > 1}:
            widths = [(0, 0, gaps.get(axis, 1) - 1) for axis in range(part.ndim)]
            part = resize(lax.pad(part, jnp.zeros((), part.dtype), widths), self.sizes)
            old = self._turned(self._box(array))
            for axis, step in gaps.items():
                part = lax.select(
                    lax.broadcasted_iota(LENGTH, part.shape, axis) % step == 0, part, old
                )
        part = self._turned(part)
        return part if part.shape == array.shape else write_box(array, self._corner(), part)


def _strided(array: Array, axis: int, step: int) -> Array:
    """JAX's derivative of a slice needs proof that it has an item, so it gets a spare one."""
    size: Dim = array.shape[axis]
    if type(size) is not Size:
        return lax.slice_in_dim(array, 0, None, step, axis)
    before, count, after = array.shape[:axis], (size + step - 1) // step, array.shape[axis + 1 :]
    longer = resize(array, (*before, count * step + 1, *after))
    return resize(lax.slice_in_dim(longer, 0, None, step, axis), (*before, count, *after))


def _count(masked: Masked) -> Dim:
    return as_dim(masked.unknown) if masked.unknown else 0


def _with_an_item(array: Array, index: Index) -> Array:
    """JAX cannot gather along an empty axis, even where it turns out to gather nothing."""
    for part, axis in with_axes(array.ndim, index) or ():
        is_gathered = isinstance(part, Array) and part.dtype.kind in "iu"
        size: Dim = array.shape[axis] if is_gathered else 1
        if type(size) is Size:
            array = _roomy(array, [int(other == axis) for other in range(array.ndim)])
        elif type(size) is int and not size:
            widths = [(0, int(other == axis), 0) for other in range(array.ndim)]
            array = lax.pad(array, jnp.zeros((), array.dtype), widths)
    return array


def _is_integer(part: Any) -> bool:
    is_array = isinstance(part, Array | np.generic) and not part.shape and part.dtype.kind == "i"
    return is_array or type(part) in (int, Size)


@dataclass
class _Selection:
    """An index that is one traced mask among whole axes. Its items need not be moved."""

    mask: Array
    axis: int
    count: Dim
    size: Dim
    """What the count is called in the case being traced."""

    @staticmethod
    def of(array: Array, index: Index) -> "_Selection | None":
        placed = with_axes(array.ndim, index) or ()
        others = [(part, axis) for part, axis in placed if not (part is ... or part is WHOLE)]
        if len(others) != 1 or type(others[0][0]) is not Masked:
            return None
        [(masked, axis)] = others
        mask = masked.mask
        if mask.shape != array.shape[axis : axis + mask.ndim] or 0 in mask.shape:
            return None
        return _Selection(mask, axis, _count(masked), masked.size)

    def _with_size(self, array: Array, size: Dim, rank: int = 1) -> tuple[Dim, ...]:
        return *array.shape[: self.axis], size, *array.shape[self.axis + rank :]

    def _vector(self) -> Array:
        return lax.reshape(self.mask, (math.prod(self.mask.shape),))

    def read(self, array: Array) -> Array:
        flat = lax.reshape(
            array, self._with_size(array, math.prod(self.mask.shape), self.mask.ndim)
        )
        items = take_selected(flat, self._vector(), self.count, self.axis)
        return resize(items, self._with_size(items, self.size))

    def write(self, array: Array, items: Array) -> Array:
        items = resize(items, self._with_size(items, self.count))
        spread = lax.reshape(put_selected(items, self._vector(), self.axis), array.shape)
        axes = range(self.axis, self.axis + self.mask.ndim)
        return lax.select(lax.broadcast_in_dim(self.mask, array.shape, axes), spread, array)


def _without_masks(array: Array, index: Index) -> Index:
    """With the positions of its true items in place of each traced mask."""
    plain: list[Any] = []
    for part, axis in with_axes(array.ndim, index) or [(part, 0) for part in index]:
        if type(part) is not Masked:
            plain.append(part)
            continue
        expected = array.shape[axis : axis + part.mask.ndim]
        if not all(own in (size, 0) for own, size in zip(part.mask.shape, expected, strict=False)):
            raise IndexError(f"a mask has the shape {part.mask.shape}, and not {expected}")
        plain += [resize(places, [part.size]) for places in nonzero(part.mask, _count(part))]
    return tuple(plain)
