"""What can be done with a list whose length depends on an array. All else is refused."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.graph.jax_compat import cast
from dy2st.runtime import numbers
from dy2st.staging.branches import raise_if
from dy2st.staging.merge import flavour_of, promoted, type_of
from dy2st.staging.tails import Overflow, item_type
from dy2st.staging.trace import Trace
from dy2st.state.stand_ins import Cut, Tail


def _refuse() -> Refusal:
    return Refusal(Reason.UNKNOWN_CONTENTS, "a list")


def _replace_tail(trace: Trace, values: list[Any], tail: Tail) -> None:
    trace.journal.before_write(values)
    trace.operations += 1
    values[-1] = tail


def append(trace: Trace, values: list[Any], item: Any) -> None:
    tail, given = values[-1], type_of(item)
    if given is None or given.shape != tail.buffer.shape[1:] or given.dtype.kind not in "biufcV":
        raise _refuse()
    dtype, weak = promoted([item_type(tail), given])
    buffer, capacity = cast(tail.buffer, dtype, weak=False), len(tail.buffer)
    if tail.grows:
        raise_if(trace, tail.length >= capacity, lambda: Overflow(capacity))
    else:
        buffer = jnp.concatenate([buffer, jnp.zeros_like(buffer[:1])])
    row = cast(numbers.staged(item), dtype, weak=False)
    buffer = cast(lax.dynamic_update_index_in_dim(buffer, row, tail.length, 0), dtype, weak)
    flavour = tail.flavour if flavour_of(trace, item) is tail.flavour else None
    _replace_tail(trace, values, Tail(buffer, tail.length + 1, flavour, tail.grows))


def length(trace: Trace, values: list[Any]) -> Any:
    trace.journal.check(values)
    trace.shadows.guard_keys(values)
    return numbers.as_number(trace, values[-1].length + (len(values) - 1), int)


def whole(trace: Trace, values: list[Any]) -> Tail:
    """The tail of a list that has no other items."""
    trace.journal.check(values)
    trace.shadows.guard_keys(values)
    if len(values) > 1:
        raise _refuse()
    return values[0]  # type: ignore[no-any-return]


def row(trace: Trace, tail: Tail, position: Any) -> Any:
    kind = item_type(tail)
    found = lax.dynamic_index_in_dim(tail.buffer, position, keepdims=False)
    return trace.with_flavour(cast(found, kind.dtype, kind.weak_type), tail.flavour)


def get_item(trace: Trace, values: list[Any], index: Any) -> Any:
    tail, kind = whole(trace, values), type_of(index)
    if kind is None or kind.shape or kind.dtype.kind not in "iu":
        raise _refuse()
    index = numbers.staged(index)
    is_outside = (index >= tail.length) | (index < -tail.length)
    raise_if(trace, is_outside, lambda: IndexError("list index out of range"))
    return row(trace, tail, jnp.where(index < 0, index + tail.length, index))


def pop(trace: Trace, values: list[Any]) -> Any:
    tail = whole(trace, values)
    raise_if(trace, tail.length == 0, lambda: IndexError("pop from empty list"))
    _replace_tail(trace, values, Tail(tail.buffer, tail.length - 1, tail.flavour, tail.grows))
    return row(trace, tail, tail.length - 1)


def joined(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cut:
    """`jnp.stack`, `concatenate`, `array` or `asarray`, which can then only be handed out."""
    tail = whole(trace, args[0])
    is_flat = function is jnp.concatenate
    if args[1:] or kwargs or (is_flat and tail.buffer.ndim < 2):
        raise _refuse()
    if function in (jnp.stack, jnp.concatenate):
        raise_if(trace, tail.length == 0, lambda: function([]))
    if not is_flat:
        is_weak = tail.buffer.weak_type and function is jnp.stack
        return Cut(cast(tail.buffer, tail.buffer.dtype, is_weak), tail.length)
    return Cut(lax.collapse(tail.buffer, 0, 2), tail.length * tail.buffer.shape[1])
