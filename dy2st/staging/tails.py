"""Lists whose length depends on an array: their last item is then a `Tail`, a buffer and a length.

After branches the buffer is just large enough. In a loop its size is a guess: when it is full, the
program stops with `Overflow`, and the call starts again with a larger one.
"""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from dy2st.errors import ConversionError, Reason, Refusal
from dy2st.graph.jax_compat import ArrayType, cast, spec
from dy2st.staging.exits import Exit, Raised
from dy2st.staging.plans import Computed, Forced
from dy2st.state.stand_ins import Tail

GROWTH = 8
MAX_BYTES = 2**31


class Overflow(ConversionError):
    """Never the user's to catch."""

    def __init__(self, capacity: int) -> None:
        super().__init__(
            f"a list grew past {capacity} items where its buffer cannot be enlarged: under a "
            "caller's jax.jit or vmap, or in a saved model. State a larger max_list_length."
        )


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


def tail_of(values: Any) -> Tail | None:
    is_open = type(values) is list and values and type(values[-1]) is Tail
    return values[-1] if is_open else None


def item_type(tail: Tail) -> ArrayType:
    return spec(tail.buffer.shape[1:], tail.buffer.dtype, tail.buffer.weak_type)


def packed(items: list[Any], kind: ArrayType, capacity: int, flavour: Any, grows: bool) -> Tail:
    """A tail, still to be computed, that holds `items`, the last of which may be a tail."""
    if capacity * math.prod(kind.shape) * kind.dtype.itemsize > MAX_BYTES:
        raise Refusal(Reason.TOO_LARGE, "the memory for a list that keeps growing")
    old = tail_of(items)
    fixed = items[:-1] if old is not None else items
    buffer_type = spec((capacity, *kind.shape), kind.dtype, kind.weak_type)
    if old is not None and not fixed and len(old.buffer) == capacity and item_type(old) == kind:
        return Tail(old.buffer, old.length, flavour, grows)
    pack = functools.partial(_pack, buffer_type)
    buffer = Forced(buffer_type, None, Computed(pack, (getattr(old, "buffer", None), *fixed)))
    count = Computed(operator.add, (old.length, len(fixed))) if old is not None else len(fixed)
    return Tail(buffer, Forced(spec((), np.dtype("int32")), None, count), flavour, grows)


def _pack(buffer_type: ArrayType, rest: Any, *items: Any) -> Any:
    dtype = buffer_type.dtype
    parts = [cast(item, dtype, weak=False)[None] for item in items]
    parts += [] if rest is None else [cast(rest, dtype, weak=False)]
    spare = buffer_type.shape[0] - sum(len(part) for part in parts)
    return jnp.concatenate([*parts, jnp.zeros((spare, *buffer_type.shape[1:]), dtype)])
