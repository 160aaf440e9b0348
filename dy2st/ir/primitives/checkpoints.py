"""Visit the states of a loop in reverse order, in a fixed amount of memory.

The forward run records the state before each of its first `SLOTS` trips. A loop that ends within
those needs no replay. A longer one is replayed from its first state on the binomial schedule of
Griewank and Walther's Revolve, which repeats each trip at most twice up to 800 trips, three times
up to 11,000 and four times up to 120,000.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dy2st.ir.primitives.linear_map import Arrays

SLOTS = 40

T = TypeVar("T")


class WhileLoop(Protocol):
    """A function with the signature of `lax.while_loop`."""

    def __call__(self, cond: Callable[[T], Array], body: Callable[[T], T], init: T, /) -> T: ...


def allocate(state: Arrays) -> Arrays:
    """Return a tape: `SLOTS` copies of `state`, stacked along a new first axis."""
    return {name: lax.broadcast(value, (SLOTS,)) for name, value in state.items()}


def record(tape: Arrays, slot: Array, state: Arrays) -> Arrays:
    """Return `tape` with `state` in `slot`, or in the last slot if `slot` is past the end."""
    return {name: _write(stack, slot, state[name]) for name, stack in tape.items()}


def repeat(while_loop: WhileLoop, times: Array, step: Callable[[T], T], init: T) -> T:
    """Apply `step` to `init` the given number of times."""
    _, result = while_loop(
        lambda carry: carry[0] > 0, lambda carry: (carry[0] - 1, step(carry[1])), (times, init)
    )
    return result


def fold_backwards(
    while_loop: WhileLoop,
    trips: Array,
    tape: Arrays,
    advance: Callable[[Arrays], Arrays],
    visit: Callable[[Arrays, T], T],
    init: T,
) -> T:
    """Fold `visit` over the states from which a loop's trips began, the last one first.

    `tape` holds the state before trip `i` in slot `i`, as `record` leaves it, and `advance` makes
    one trip. All looping is done by `while_loop`, so the result is as differentiable as that is.
    """

    def refill(stack: _Stack, remaining: Array) -> _Stack:
        """Push checkpoints until the top one is the next state to visit."""

        def push(stack: _Stack) -> _Stack:
            start = _read(stack.positions, stack.top)
            stride = _stride(remaining - start, SLOTS - 1 - stack.top)
            state = repeat(while_loop, stride, advance, _state(stack.tape, stack.top))
            top = stack.top + 1
            positions = _write(stack.positions, top, start + stride)
            return _Stack(top, positions, record(stack.tape, top, state))

        return while_loop(lambda s: _read(s.positions, s.top) < remaining - 1, push, stack)

    def refill_and_drain(carry: tuple[_Stack, Array, T]) -> tuple[_Stack, Array, T]:
        stack, remaining, total = carry
        stack = refill(stack, remaining)

        # The checkpoints of consecutive trips are popped by a loop of their own, which does not
        # carry the tape. For a short loop it is the only one that does any work.
        slots = np.arange(SLOTS, dtype=np.int32)
        consecutive = stack.positions - slots == remaining - 1 - stack.top
        count = jnp.sum(consecutive & (slots <= stack.top), dtype=np.int32)
        bottom = stack.top - count

        def pop(carry: tuple[Array, T]) -> tuple[Array, T]:
            top, total = carry
            return top - 1, visit(_state(stack.tape, top), total)

        _, total = while_loop(lambda carry: carry[0] > bottom, pop, (stack.top, total))
        return stack._replace(top=bottom), remaining - count, total

    top = jnp.where(trips <= SLOTS, trips - 1, 0)
    stack = _Stack(top, jnp.arange(SLOTS, dtype=np.int32), tape)
    return while_loop(lambda carry: carry[1] > 0, refill_and_drain, (stack, trips, init))[2]


class _Stack(NamedTuple):
    """Checkpoints: slot `i`, up to `top`, holds the state after `positions[i]` trips."""

    top: Array
    positions: Array
    tape: Arrays


def _reach_table() -> np.ndarray:
    """Tabulate how many trips can be reversed, by free slots and by replays of each trip."""
    limit = np.iinfo(np.int32).max
    replays = 0
    while math.comb(SLOTS - 1 + replays, replays) < limit:
        replays += 1
    rows = [[min(math.comb(s + r, r), limit) for r in range(replays + 1)] for s in range(SLOTS)]
    return np.array(rows, np.int32)


_REACH = _reach_table()


def _stride(length: Array, free: Array) -> Array:
    """Return how far to go before the next checkpoint, with `length` trips left to reverse."""
    table = jnp.asarray(_REACH)
    reach = _read(table, free)
    replays = jnp.sum(reach < length, dtype=np.int32)
    # Far enough that one slot fewer suffices for the trips beyond, and that no trip before is
    # left with fewer replays than it could usefully have.
    beyond = _read(_read(table, free - 1), replays)
    stride = jnp.maximum(length - beyond, _read(reach, replays - 2))
    # Under vmap, a row that needs no checkpoint gets here too, and must not run past its end.
    return jnp.minimum(stride, length - 1)


def _state(tape: Arrays, slot: Array) -> Arrays:
    return {name: _read(stack, slot) for name, stack in tape.items()}


def _read(stack: Array, index: Array) -> Array:
    """Return `stack[index]`, with the index clamped at both ends."""
    item: Array = lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)
    return item


def _write(stack: Array, index: Array, value: Array) -> Array:
    """Return `stack` with `value` at `index`, which is clamped at both ends."""
    stack = lax.dynamic_update_index_in_dim(stack, value, index, 0, allow_negative_indices=False)
    return stack
