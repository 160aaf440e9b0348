"""Subscripts, read and written, with NumPy's `IndexError` where JAX would clamp."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.sizes import subscripts
from dy2st.ir.sizes.indices import Masked, Span
from dy2st.ir.sizes.size import is_bounded
from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Call, NoForm, form, require
from dy2st.libraries.numpy.operands import Array, Operand, Traced
from dy2st.libraries.numpy.ufuncs import apply, as_operand

Sizes = tuple[Any, ...]
_ALL = subscripts.WHOLE


@dataclass(frozen=True, eq=False)
class InRange(Traced):
    """A traced integer that is known to lie between `low` and `high`, both included."""

    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Window(Traced):
    """The slice `start : start + length`, which is known to lie within its axis.

    `data` is its start, and `example` a slice of the same length.
    """

    @property
    def length(self) -> int:
        return int(self.example.stop - self.example.start)


@dataclass(frozen=True, eq=False)
class Measured(Traced):
    """A slice or a mask that picks a number of items which is known only at run time."""

    part: Span | Masked


@dataclass(frozen=True, eq=False)
class Part(Traced):
    """The view `base[index]`. A write to it can go straight to the base."""

    base: Traced
    index: Operand


def checked(call: Call, index: Operand, size: Any, axis: int) -> Any:
    """Positions along an axis, counted from its start."""
    if operands.is_constant(index) and isinstance(size, int):
        known = np.asarray(index, np.int64)
        known = np.where(known < 0, known + size, known)
        return known if known.ndim else int(known)
    if isinstance(index, InRange) and isinstance(size, int):
        if -size <= index.low and index.high < size:
            return index.data if index.low >= 0 else _from_start(index.data, size)
    own = call.array(index)
    places = own if own.dtype == np.int32 else own.astype(np.int64)
    if not isinstance(places.size, int) or places.size:
        is_out, flat = ((places < -size) | (places >= size)).ravel(), places.ravel()
        if is_bounded(flat.shape):  # It may be empty, and then has no first item.
            is_out, flat = (
                jnp.append(array, jnp.zeros(1, array.dtype)) for array in (is_out, flat)
            )
        first = flat[is_out.argmax()] if places.ndim else places
        message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
        call.fail_if(is_out, IndexError, message, first, jnp.asarray(size))
    return _from_start(places, size)


def _from_start(places: Array, size: Any) -> Array:
    return jnp.where(places < 0, places + size, places)


def _is_mask(part: Operand) -> bool:
    is_data = not (part is None or part is ... or isinstance(part, slice | Window))
    is_data &= not isinstance(getattr(part, "example", None), slice)
    return is_data and operands.dtype_of(part).kind == "b"


def _width(part: Operand) -> int:
    """How many axes of the array this part of an index stands for."""
    if part is None or part is ...:
        return 0
    return int(np.ndim(operands.example_of(part))) if _is_mask(part) else 1


def axes_of(parts: list[Operand], rank: int) -> list[int]:
    """The first axis that each part of an index stands for."""
    rest = rank - sum(map(_width, parts))
    widths = [rest if part is ... else _width(part) for part in parts]
    return [sum(widths[:place]) for place in range(len(parts))]


def _resolved(call: Call, shape: Sizes, index: Operand) -> list[Any]:
    """The parts of an index, with its integers checked. Traced masks and windows are kept."""
    parts = list(index) if isinstance(index, tuple) else [index]
    resolved = []
    for part, axis in zip(parts, axes_of(parts, len(shape)), strict=True):
        if _is_mask(part):
            part = np.asarray(part) if operands.is_constant(part) else as_operand(call.array(part))
        elif isinstance(part, slice):
            part = _known_slice(part)
        elif _width(part) and not isinstance(part, Window):
            part = checked(call, part, shape[axis], axis)
        resolved.append(part)
    return resolved


def _spelled_out(parts: list[Any], shape: Sizes) -> list[Any]:
    """With a slice for each axis that the index leaves out."""
    rest = [_ALL] * (len(shape) - sum(map(_axes, parts)))
    place = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:place], *rest, *parts[place + 1 :]]


def _axes(part: Any) -> int:
    if isinstance(part, Traced) and not isinstance(part, Window):
        return part.data.ndim
    return part is not None and part is not ...


def _is_basic(part: Any) -> bool:
    if isinstance(part, Array | np.ndarray):
        return part.ndim == 0 and part.dtype != bool
    return isinstance(part, Window) or not isinstance(part, Traced)


@dataclass
class _Block:
    """What a basic index selects: a box of the array, and static slices of that box."""

    starts: list[Any]
    sizes: list[Any]
    within: tuple[Any, ...]

    @classmethod
    def of(cls, shape: Sizes, parts: list[Any]) -> "_Block":
        starts, sizes, within = list[Any](), list[Any](), list[Any]()
        for part in _spelled_out(parts, shape):
            if part is None:
                within.append(None)
                continue
            start, size, inner = _span(part, shape[len(starts)])
            starts.append(start)
            sizes.append(size)
            within.append(inner)
        return cls(starts, sizes, tuple(within))

    @property
    def corner(self) -> list[Array]:
        kinds = [start.dtype for start in self.starts if isinstance(start, Array)]
        dtype = np.result_type(np.int32, *kinds)
        return [jnp.asarray(start, dtype) for start in self.starts]

    @property
    def is_solid(self) -> bool:
        """Whether all of the box is selected, with no axis added."""
        return all(part in (_ALL, 0) for part in self.within)

    def inner(self, call: Call, index: Operand) -> "_Block | None":
        """The block that `index` selects in this one, if that is a block too."""
        if not self.is_solid:
            return None
        axes = [axis for axis, part in enumerate(self.within) if part == _ALL]
        shape = tuple(self.sizes[axis] for axis in axes)
        parts = _resolved(call, shape, index)
        if not all(map(_is_basic, parts)) or not (block := _Block.of(shape, parts)).is_solid:
            return None
        starts, sizes, within = list(self.starts), list(self.sizes), list(self.within)
        for place, axis in enumerate(axes):
            starts[axis] = starts[axis] + block.starts[place]
            sizes[axis], within[axis] = block.sizes[place], block.within[place]
        return _Block(starts, sizes, tuple(within))

    def box(self, array: Array) -> Array:
        if any(isinstance(start, Array) for start in self.starts):
            return lax.dynamic_slice(array, self.corner, self.sizes, allow_negative_indices=False)
        limits = [start + size for start, size in zip(self.starts, self.sizes, strict=True)]
        return lax.slice(array, self.starts, limits)

    def read(self, array: Array) -> Array:
        if self.is_solid:  # JAX's indexing is slow to trace.
            picked = [axis for axis, part in enumerate(self.within) if part != _ALL]
            return lax.squeeze(self.box(array), picked)
        return self.box(array)[self.within]

    def write(self, array: Array, value: Array) -> Array:
        if all(not isinstance(part, slice) or part == _ALL for part in self.within):
            sizes = iter(self.sizes)
            kept = [(part, 1 if part is None else next(sizes)) for part in self.within]
            shape = [size for part, size in kept if part is None or isinstance(part, slice)]
            box = _stretched(value, shape).reshape(self.sizes)
        else:
            box = self.box(array)
            box = box.at[self.within].set(_stretched(value, box[self.within].shape))
        if box.shape == array.shape:
            return box
        return lax.dynamic_update_slice(array, box, self.corner, allow_negative_indices=False)


def _span(part: Any, size: Any) -> tuple[Any, Any, Any]:
    """Where the box starts along one axis, its size, and the index into it."""
    if isinstance(part, Window):
        return part.data, part.length, _ALL
    if not isinstance(part, slice):
        return part, 1, 0
    is_fixed = all(isinstance(n, int | None) for n in (size, part.start, part.stop))
    if part.step not in (None, 1) or not is_fixed:
        return 0, size, part
    start, stop, _ = part.indices(size)
    return start, max(0, stop - start), _ALL


def _stretched(value: Array, shape: Any) -> Array:
    """NumPy drops a value's leading axes of size one."""
    return jnp.broadcast_to(value.reshape(value.shape[max(0, value.ndim - len(shape)) :]), shape)


def _known_slice(part: slice) -> slice:
    part = operands.with_sizes(part)
    require(operands.is_constant(part))
    bounds = (part.start, part.stop, part.step)
    return slice(*(int(n) if isinstance(n, np.integer | np.ndarray) else n for n in bounds))


def _for_jax(parts: list[Any]) -> tuple[Any, ...]:
    require(not any(isinstance(part, Traced) for part in parts))
    return tuple(parts)


def _involves_sizes(array: Array, index: Operand) -> bool:
    traced = [leaf for leaf in operands.leaves(index) if isinstance(leaf, Traced)]
    is_open = any(isinstance(leaf, Measured) or is_bounded(leaf.data.shape) for leaf in traced)
    return is_open or is_bounded(array.shape)


def _measured(call: Call, shape: Sizes, index: Operand) -> tuple[Any, ...]:
    """The index as `subscripts` takes it, with its integers checked."""
    parts, measured = list(index) if isinstance(index, tuple) else [index], list[Any]()
    for part, axis in zip(parts, axes_of(parts, len(shape)), strict=True):
        if isinstance(part, Measured | Window):
            part = part.part if isinstance(part, Measured) else Span(part.data, part.length, 1)
        elif isinstance(part, slice) or _is_mask(part):
            part = _known_slice(part) if isinstance(part, slice) else _known_mask(part)
        elif part is not None and part is not ...:
            part = checked(call, part, shape[axis], axis)
        measured.append(part)
    return tuple(measured)


def _known_mask(part: Operand) -> Any:
    require(operands.is_constant(part))
    return np.asarray(part)


def _assigned(value: Array, array: Array, key: tuple[Any, ...]) -> Array:
    items = _stretched(value, jax.eval_shape(lambda: subscripts.read(array, key)).shape)
    if all(part is ... or part is _ALL or (type(part) is int and not part) for part in key):
        return lax.reshape(items, array.shape)
    require(jax.default_backend() == "cpu" or all(map(_is_basic, key)))  # See `last_of_each`.
    return array.at[key].set(items)


@form(operator.getitem)
def get_item(call: Call, array: Array, index: Operand, /) -> Array:
    if _involves_sizes(array, index):
        return subscripts.read(array, _measured(call, array.shape, index), True)
    parts = _resolved(call, array.shape, index)
    if all(map(_is_basic, parts)):
        return _Block.of(array.shape, parts).read(array)
    return array[_for_jax(parts)]


def with_item(call: Call, array: Array, index: Operand, value: Operand) -> Array:
    """`array` after `array[index] = value`."""
    if _involves_sizes(array, index):
        update = functools.partial(_assigned, call.item(value, array.dtype))
        return subscripts.write(array, _measured(call, array.shape, index), update, True)
    parts = _resolved(call, array.shape, index)
    if all(map(_is_basic, parts)):
        return _Block.of(array.shape, parts).write(array, call.item(value, array.dtype))
    items = call.array(value, array.dtype)
    if any(isinstance(part, Traced) for part in parts):
        return _through_mask(array, parts, items)
    key = tuple(parts)
    items = _stretched(items, jax.eval_shape(lambda: array[key]).shape)
    if jax.default_backend() != "cpu":
        items = last_of_each(array, key, items)
    return array.at[key].set(items)


def last_of_each(array: Array, key: tuple[Any, ...], items: Array) -> Array:
    """Of several values for one place NumPy keeps the last, but a parallel scatter keeps any."""
    turns = jnp.arange(items.size).reshape(items.shape)
    return items.ravel()[jnp.zeros(array.shape, turns.dtype).at[key].max(turns)[key]]


def _through_mask(array: Array, parts: list[Any], items: Array) -> Array:
    """One value for all that a traced mask selects, so that their number does not matter."""
    parts = _spelled_out(parts, array.shape)
    masks = [i for i, part in enumerate(parts) if not _is_basic(part)]
    require(len(masks) == 1 and isinstance(parts[masks[0]], Traced))
    place, mask = masks[0], parts[masks[0]].data
    before, after = parts[:place], parts[place + 1 :]
    later_axes = sum(part is None or isinstance(part, slice | Window) for part in after)
    has_integers = any(isinstance(part, int | Array) for part in parts)
    if items.size != 1 and (has_integers or items.ndim > later_axes):
        raise NoForm
    block = _Block.of(array.shape, [*before, *[_ALL] * mask.ndim, *after])
    fill = items.reshape(()) if items.size == 1 else items
    chosen = mask.reshape(mask.shape + (1,) * later_axes)
    return block.write(array, jnp.where(chosen, fill, block.read(array)))


@form(operator.setitem, writes=True)
def _set_item(call: Call, array: Operand, index: Operand, value: Operand, /) -> None:
    if isinstance(array, Part) and not _involves_sizes(array.data, index):
        base, block = _place_of(array)
        if block := block and block.inner(call, index):
            call.writes.append((base, block.write(base.data, call.item(value, base.data.dtype))))
            return
    call.writes.append((array, with_item(call, call.array(array), index, value)))


def _place_of(array: Traced) -> tuple[Traced, _Block | None]:
    """The array that a view of views leads to, and where the view lies in it."""
    if not isinstance(array, Part):
        return array, _Block.of(array.data.shape, [])
    base, block = _place_of(array.base)
    if _involves_sizes(array.base.data, array.index):
        return base, None
    return base, block and block.inner(Call(None), array.index)  # It was checked when it was made.


@form(np.ndarray.fill, writes=True)
def _fill(call: Call, array: Operand, value: Operand, /) -> None:
    _set_item(call, array, ..., value)


@form(np.fill_diagonal, writes=True)
def _fill_diagonal(call: Call, a: Operand, val: Operand) -> None:
    array = call.array(a)
    require(array.ndim == 2 and np.ndim(operands.example_of(val)) == 0)
    is_diagonal = jnp.eye(array.shape[0], array.shape[1], dtype=bool)
    call.writes.append((a, jnp.where(is_diagonal, call.array(val, array.dtype), array)))


@form(np.ufunc.at, writes=True)
def _at(call: Call, ufunc: np.ufunc, a: Operand, indices: Operand, b: Array, /) -> None:
    array = call.array(a)
    require(np.can_cast(b.dtype, array.dtype) and array.dtype.kind in "iuf")
    require(ufunc in (np.add, np.subtract, np.multiply, np.maximum, np.minimum))
    places = array.at[_for_jax(_resolved(call, array.shape, indices))]
    update = getattr(places, ufunc.__name__.removesuffix("imum"))
    call.writes.append((a, update(b.astype(array.dtype))))


@form(np.take, np.ndarray.take)
def _take(call: Call, a: Array, indices: Operand, axis: int | None = None) -> Array:
    require(operands.dtype_of(indices).kind in "iu" and a.ndim and a.size)
    a, axis = (a.ravel(), 0) if axis is None else (a, axis % a.ndim)
    return get_item(call, a, (*[_ALL] * axis, indices))


@form(np.take_along_axis)
def _take_along_axis(call: Call, arr: Array, indices: Operand, axis: int = -1) -> Array:
    require(axis is not None and np.size(call.expected))
    places = checked(call, indices, arr.shape[axis], axis % arr.ndim)
    return jnp.take_along_axis(arr, jnp.asarray(places), axis, mode="clip")


@form(operator.contains)
def _contains(call: Call, array: Array, item: Operand, /) -> Array:
    matches: Array = apply(call, np.equal, array, item)
    return matches.any()
