"""Lists whose length depends on an array: their last item is then a `BoundedList`.

After branches the buffer is just large enough. In a loop its size is a guess: when it is full, the
program stops with `Overflow`, and the call starts again with a larger one.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast, is_free, spec
from dy2st.ir.jaxprs import ArrayType
from dy2st.ir.sizes.size import is_bounded
from dy2st.staging.array_types import CommonType, common_type, is_key, scalar_type_of, type_of
from dy2st.staging.columns import Parting, columns_of, mapped
from dy2st.staging.exits import Exit, Raised, Restart
from dy2st.staging.plans import Computed, Forced, resolve
from dy2st.staging.trace import Trace
from dy2st.state.adapters.base import Attribute
from dy2st.state.journal import Snapshot
from dy2st.values.bounded_lists import ENTRIES, BoundedList, tail_of
from dy2st.values.choices import may_be_missing
from dy2st.values.plain import NUMBERS, UNBOUND
from dy2st.values.protocol import Contents
from dy2st.values.scalars import ScalarType

GROWTH = 8
MAX_BYTES = 2**31
_SPARE_ELEMENTS = 2**18


class Overflow(Restart):
    """A list is out of room. The function's cache makes the call again with more."""

    def __init__(self, capacity: int) -> None:
        super().__init__(
            f"a list grew past {capacity} items where its buffer cannot be enlarged: under a "
            "caller's jax.jit or vmap, or in a saved model. State a larger max_list_length."
        )
        self.capacity = capacity


def checked_bound(max_list_length: Any) -> int | None:
    if max_list_length is None:
        return None
    if isinstance(max_list_length, bool) or not isinstance(max_list_length, int | np.integer):
        raise TypeError(f"max_list_length must be an integer, not {max_list_length!r}")
    if max_list_length < 1:
        raise ValueError(f"max_list_length must be at least 1, not {max_list_length}")
    return int(max_list_length)


def unbounded(exits: list[Exit]) -> Refusal | None:
    """What to say of a program that can overflow, where it cannot be run again."""
    for exit in exits:
        if isinstance(exit.kind, Raised) and exit.kind.type is Overflow:
            return Refusal(Reason.UNBOUNDED_LIST, "a list", (exit.kind.traceback or [None])[-1])
    return None


def item_type(tail: BoundedList) -> ArrayType:
    return spec(tail.buffer.shape[1:], tail.buffer.dtype, tail.buffer.weak_type)


def type_of_rows(
    items: Sequence[Any], may_promote: bool = False, in_loop: bool = False
) -> CommonType | None:
    """The type of one buffer for these items and tails.

    Unless `may_promote`, only a lone Python number, such as the 0 among floats, changes its kind.
    """
    rows = [Forced(item_type(v), v.items) if type(v) is BoundedList else v for v in items]
    types = [type_of(row) for row in rows]
    if any(t is None or t.shape != types[0].shape or is_key(t) for t in types):
        return None
    are_numpy = {bool(scalar_type_of(row)) for row in rows}
    if types[0].shape and len(are_numpy) > 1:
        return None
    if is_bounded(types[0].shape) or (found := common_type(rows, in_loop)) is None:
        return None
    dtype = found.array.dtype

    def is_kept(row: object, own: ArrayType) -> bool:
        is_weak = own.weak_type or bool((kind := scalar_type_of(row)) and kind.is_python)
        is_alike = own.dtype == dtype or (is_weak and own.dtype.kind == dtype.kind)
        return bool(is_alike or type(row) in NUMBERS)

    return found if may_promote or all(map(is_kept, rows, types)) else None


def even_out(
    trace: Trace,
    obj: Any,
    lists: list[list[Any]],
    in_loop: bool,
    states: Sequence[Snapshot],
    trips: int = 0,
    is_by_index: bool = False,
) -> list[list[Any]] | None:
    """Give the versions of a list one length, by moving the items that they differ in to a tail.

    If that costs little memory, the tail has room for what so many `trips` would append.
    """
    if len(set(map(len, lists))) == 1 and all(tail_of(items) is None for items in lists):
        return None
    shared = min(len(items) - (tail_of(items) is not None) for items in lists)
    # A list that is all tail is the fastest to index, but an outside one is best left unread.
    starts = [shared] if trace.shadows.is_outside(obj) else [0, shared]
    starts = starts[::-1] if is_by_index else starts  # Then the loop sees a mere append.
    most: Any = getattr(obj, "maxlen", None)
    is_window = in_loop and most is not None and most <= trace.options.capacity
    for start in starts if most is None else [0]:
        parting = Parting(trace)
        pairs = zip(lists, states, strict=True)
        rests = [[parting.of(item, state) for item in items[start:]] for items, state in pairs]
        room = most if is_window else _room_for(trips, rests) if trips else 0
        if tails := _tails(trace, rests, in_loop and not is_window, start == shared, room):
            parting.freeze()
            return [[*items[:start], tail] for items, tail in zip(lists, tails, strict=True)]
    return None


def _room_for(trips: int, rests: list[list[Any]]) -> int:
    if any(tail_of(rest) is not None for rest in rests):
        return 0
    lengths, rows = [*map(len, rests)], max(rests, key=len)
    room = min(lengths) + trips * (max(lengths) - min(lengths))
    return room if room * _elements_in(rows[-1:]) <= _SPARE_ELEMENTS else 0


def _elements_in(rows: list[Any]) -> float:
    if found := columns_of(rows):
        return sum(map(_elements_in, found[1]))
    shapes = [kind.shape if (kind := type_of(row)) else None for row in rows]
    are_fixed = all(shape is not None and all(type(n) is int for n in shape) for shape in shapes)
    return max((math.prod(shape or ()) for shape in shapes), default=0) if are_fixed else math.inf


def as_tables(
    trace: Trace, versions: Mapping[Exit, Contents], in_loop: bool
) -> dict[Exit, Contents] | None:
    """The same for a dict or a set, which on some paths has keys that depend on arrays."""
    parting, rests = Parting(trace), []
    for exit, contents in versions.items():
        pairs = [(k, _if_there(v)) for k, v in contents.items() if type(k) is not Attribute]
        items = [contents[ENTRIES]] if ENTRIES in contents else pairs
        rests.append([parting.of(item, exit.state) for item in items])
    if not (tails := _tails(trace, rests, in_loop, may_mix=True)):
        return None
    parting.freeze()
    tables: dict[Exit, Contents] = {}
    for (exit, contents), tail in zip(versions.items(), tails, strict=True):
        attributes: Contents = {k: v for k, v in contents.items() if type(k) is Attribute}
        values = [value for key, value in contents.items() if key not in attributes]
        if any(map(may_be_missing, values)):
            tail = mapped(tail, functools.partial(_without_gaps, values))
        tables[exit] = {ENTRIES: tail, **attributes}
    return tables


def _if_there(value: Any) -> object:
    if not may_be_missing(value) or len(value.options) > 2:
        return value
    return next(option for option in value.options if option is not UNBOUND)


def _without_gaps(values: list[Any], column: BoundedList) -> BoundedList:
    """A column, still to be computed, of the `values` that turn out to be there."""

    def is_there(value: Any) -> object:
        if not may_be_missing(value):
            return True
        return Computed(operator.ne, (value.tag, int(value.options[1] is UNBOUND)))

    def closed_up(buffer: jax.Array, *flags: Any) -> Any:
        [places] = jnp.nonzero(jnp.array(flags), size=len(buffer))
        return widths.compute_as([buffer.dtype], operator.getitem, buffer, places)

    flags = tuple(map(is_there, values))
    buffer = Forced(column.buffer.type, None, Computed(closed_up, (column.buffer.value, *flags)))
    length = Forced(column.length.type, None, Computed(lambda *f: jnp.array(f).sum(), flags))
    return BoundedList(buffer, length, column.items, column.grows)


def as_tail(
    trace: Trace, items: Sequence[Any], may_mix: bool = False, freezes: bool = True
) -> BoundedList | None:
    """Some items, and maybe a tail after them, as one tail."""
    parting = Parting(trace)
    if not (items and (tails := _tails(trace, [[*map(parting.of, items)]], False, may_mix))):
        return None
    if freezes:
        parting.freeze()

    def computed(column: BoundedList) -> BoundedList:
        buffer, length = map(computed_now, (column.buffer, column.length))
        return BoundedList(buffer, length, column.items, column.grows)

    return mapped(tails[0], computed)


def computed_now(value: Any) -> Any:
    if not isinstance(value, Forced):
        return value
    return cast(resolve(value.value, {}), value.type.dtype, value.type.weak_type)


def _tails(
    trace: Trace, rests: list[list[Any]], grows: bool, may_mix: bool, room: int = 0
) -> list[Any] | None:
    """A tail for each. Only if `may_mix` do Python numbers among arrays become arrays."""
    every = [item for rest in rests for item in rest]
    if found := columns_of(every):
        rebuild, made = found[0], []
        for column in map(iter, found[1]):
            parts = [[next(column) for _ in rest] for rest in rests]
            made.append(_tails(trace, parts, grows, may_mix, room))
        if not all(made):
            return None
        return [rebuild(columns) for columns in zip(*made, strict=True)]
    if (found_type := type_of_rows(every, in_loop=grows)) is None:
        return None
    are_numbers = {bool((t := scalar_type_of(item)) and t.is_python) for item in every}
    if not may_mix and (len(are_numbers) > 1 or len(_python_types(every)) > 1):
        return None
    grows = grows or any(type(item) is BoundedList and item.grows for item in every)
    sizes = [sum(len(v.buffer) if type(v) is BoundedList else 1 for v in rest) for rest in rests]
    capacity = max(*sizes, room, trace.options.capacity if grows else 1)
    row_type, stands_for = found_type
    return [_packed(rest, row_type, capacity, stands_for, grows) for rest in rests]


def _python_types(items: Sequence[Any]) -> set[type]:
    return {kind.eager_type for item in items if (kind := scalar_type_of(item)) and kind.is_python}


def _packed(
    items: list[Any], kind: ArrayType, capacity: int, stands_for: ScalarType | None, grows: bool
) -> BoundedList:
    """A tail, still to be computed, that holds `items`, the last of which may be a tail."""
    fixed_sizes = [size for size in kind.shape if not is_free(size)]
    if capacity * math.prod(fixed_sizes) * kind.dtype.itemsize > MAX_BYTES:
        raise Refusal(Reason.TOO_LARGE, "the memory for a list that keeps growing")
    old = tail_of(items)
    fixed = [v.value if type(v) is Forced else v for v in items if v is not old]
    buffer_type = spec((capacity, *kind.shape), kind.dtype, kind.weak_type)
    if old is not None and not fixed and len(old.buffer) == capacity and item_type(old) == kind:
        return BoundedList(old.buffer, old.length, stands_for, grows)
    pack = functools.partial(_pack, buffer_type)
    buffer = Forced(buffer_type, None, Computed(pack, (getattr(old, "buffer", None), *fixed)))
    count = Computed(operator.add, (old.length, len(fixed))) if old is not None else len(fixed)
    return BoundedList(buffer, Forced(spec((), np.dtype("int32")), None, count), stands_for, grows)


def _pack(buffer_type: ArrayType, rest: Any, *items: Any) -> Any:
    dtype = buffer_type.dtype

    def pack() -> jax.Array:
        parts = []
        for is_staged, run in itertools.groupby(items, lambda item: isinstance(item, jax.Array)):
            if is_staged:
                parts += [cast(item, dtype, weak=False)[None] for item in run]
            else:
                parts.append(cast(np.array([*run], dtype), dtype, weak=False))
        parts += [] if rest is None else [cast(rest, dtype, weak=False)]
        spare = buffer_type.shape[0] - sum(len(part) for part in parts)
        return jnp.concatenate([*parts, jnp.zeros((spare, *buffer_type.shape[1:]), dtype)])

    return widths.compute_as([dtype], pack)
