"""The two common sources of random bits, on the states that `host/streams.py` describes.

Each function takes a state and gives the next one with a value. All need JAX's 64 bits.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

State = tuple[jax.Array, ...]
Drawn = tuple[State, jax.Array]

_LOW = np.uint64(2**32 - 1)
_PCG_FACTOR = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)
_HAS_HALF, _STEP, _HIGH, _HALF = 1, 2, 4, 7
"""Where PCG64's state has the flag of a spare half word, its increment, its value and the half."""
_MAX_ATTEMPTS = 1000
"""At least every second one succeeds. But on a path that is not taken, the state may be zeros."""
_WORDS, _REACH = 624, 397


def until(attempt: Callable[[State], Any], state: State, value: Any, is_done: Any = False) -> Drawn:
    """Repeat `attempt`, which gives a state, a value and whether to accept that."""

    def step(carry: Any) -> Any:
        state, value, is_good = attempt(carry[0])
        return state, value, jnp.where(is_good, 0, carry[2] - 1)

    start = state, value, jnp.where(is_done, 0, np.int32(_MAX_ATTEMPTS))
    state, value, _ = lax.while_loop(lambda carry: carry[2] > 0, step, start)
    return state, value


def _high_product(a: jax.Array, b: np.uint64) -> Any:
    """The upper 64 bits of a 128-bit product."""
    a1, a0, b1, b0 = a >> 32, a & _LOW, b >> np.uint64(32), b & _LOW
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & _LOW)) >> 32)


def _with(words: jax.Array, changes: dict[int, jax.Array]) -> State:
    places = jnp.arange(len(words))
    for place, word in changes.items():
        words = jnp.where(places == place, word, words)
    return (words,)


def pcg_word(state: State) -> Drawn:
    [words] = state
    high, low = words[_HIGH], words[_HIGH + 1]
    high = high * _PCG_FACTOR[1] + low * _PCG_FACTOR[0] + _high_product(low, _PCG_FACTOR[1])
    low = low * _PCG_FACTOR[1] + words[_STEP + 1]
    high = high + words[_STEP] + (low < words[_STEP + 1])
    mixed, turn = high ^ low, high >> 58
    return _with(words, {_HIGH: high, _HIGH + 1: low}), mixed >> turn | mixed << (-turn & 63)


def pcg_half(state: State) -> Drawn:
    """32 bits. The other half of a word waits for the next such draw."""
    [old], ([new], word) = state, pcg_word(state)
    has_half = old[_HAS_HALF] != 0
    [used] = _with(old, {_HAS_HALF: jnp.uint64(0)})
    [fresh] = _with(new, {_HAS_HALF: jnp.uint64(1), _HALF: word >> 32})
    return (jnp.where(has_half, used, fresh),), jnp.where(has_half, old[_HALF], word & _LOW)


def pcg_double(state: State) -> Drawn:
    state, word = pcg_word(state)
    return state, (word >> 11).astype(np.float64) * 2.0**-53


def _twisted(words: jax.Array) -> jax.Array:
    def renew(place: jax.Array, words: jax.Array) -> Any:
        own, after, far = (_at(words, lax.rem(place + gap, _WORDS)) for gap in (0, 1, _REACH))
        joined = own & np.uint32(0x80000000) | after & np.uint32(0x7FFFFFFF)
        word = far ^ joined >> 1 ^ (joined & 1) * np.uint32(0x9908B0DF)
        return lax.dynamic_update_index_in_dim(words, word, place, 0)

    return lax.fori_loop(0, _WORDS, renew, words)  # type: ignore[no-any-return]


def _at(words: jax.Array, place: jax.Array) -> Any:
    return lax.dynamic_index_in_dim(words, place, keepdims=False, allow_negative_indices=False)


def twister_word(state: State) -> Drawn:
    """The Mersenne Twister's next 32 bits."""
    words, place, spare = state
    words, place = lax.while_loop(  # Unlike a branch, this does not copy the words.
        lambda c: c[1] >= _WORDS, lambda c: (_twisted(c[0]), c[1] - _WORDS), (words, place)
    )
    word = _at(words, place)
    word ^= word >> 11
    word ^= word << 7 & np.uint32(0x9D2C5680)
    word ^= word << 15 & np.uint32(0xEFC60000)
    return (words, place + 1, spare), (word ^ word >> 18).astype(np.uint64)


def twister_doubles(state: State, count: int) -> Drawn:
    state, words = lax.scan(lambda state, _: twister_word(state), state, length=2 * count)
    return state, (words[::2] >> 5 << 26 | words[1::2] >> 6).astype(np.float64) * 2.0**-53
