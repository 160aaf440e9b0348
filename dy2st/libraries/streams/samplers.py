"""The three draws that most others are made of, by the method that each kind of stream uses.

NumPy may change its methods from one release to the next. So a kind has these only while it gives
the numbers that it gave when they were written.
"""

import functools
import math
import random
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.host.streams import NO_SPARE, Engine, GeneratorEngine, LegacyEngine, PythonEngine
from dy2st.libraries.numpy.operands import rounded
from dy2st.libraries.streams.bits import (
    Drawn,
    State,
    pcg_double,
    pcg_half,
    pcg_word,
    twister_doubles,
    twister_word,
    until,
)

MAX_BELOW = 2**32 - 1
_LAYERS, _DIGITS = 256, 52


class Samplers(NamedTuple):
    """A float in [0, 1), a standard normal deviate, and an integer below a bound."""

    double: Callable[[State], Drawn]
    normal: Callable[[State], Drawn]
    below: Callable[[State, jax.Array], Drawn]


def _by_multiplying(state: State, bound: jax.Array) -> Drawn:
    """Lemire's method."""

    def attempt(state: State) -> Any:
        state, half = pcg_half(state)
        product = half * bound
        return state, product >> 32, product & MAX_BELOW >= lax.rem(2**32 - bound, bound)

    return until(attempt, state, jnp.uint64(0), bound == 1)


def _by_masking(state: State, bound: jax.Array) -> Drawn:
    def attempt(state: State) -> Any:
        state, word = twister_word(state)
        word &= np.uint64(2**64 - 1) >> lax.clz(bound - 1)
        return state, word, word < bound

    return until(attempt, state, jnp.uint64(0), bound == 1)


def _by_shifting(state: State, bound: jax.Array) -> Drawn:
    def attempt(state: State) -> Any:
        state, word = twister_word(state)
        word >>= lax.clz(bound) - 32
        return state, word, word < bound

    return until(attempt, state, jnp.uint64(0))


def _twister_double(state: State) -> Drawn:
    state, [double] = twister_doubles(state, 1)
    return state, double


def _in_pairs(pair: Callable[[jax.Array, jax.Array], Any], state: State) -> Drawn:
    """`pair` makes two deviates of two doubles, and says whether they count."""

    def attempt(state: State) -> Any:
        (words, place, _), doubles = twister_doubles(state, 2)
        first, second, is_good = pair(*doubles)
        return (words, place, second.view(np.uint64)), first, is_good

    words, place, spare = state
    empty = jnp.uint64(NO_SPARE)
    return until(attempt, (words, place, empty), spare.view(np.float64), spare != empty)


def _polar(u: jax.Array, v: jax.Array) -> Any:
    x, y = 2 * u - 1, 2 * v - 1
    square = rounded(x * x) + rounded(y * y)
    factor = jnp.sqrt(rounded(-2 * jnp.log(square)) / square)
    return factor * y, factor * x, (square < 1) & (square != 0)


def _box_muller(u: jax.Array, v: jax.Array) -> Any:
    angle, radius = rounded(u) * math.tau, jnp.sqrt(-2 * jnp.log(1 - v))
    return jnp.cos(angle) * radius, jnp.sin(angle) * radius, jnp.asarray(True)


@functools.cache
def _layer_widths() -> np.ndarray[Any, Any]:
    """Those of NumPy's ziggurat, read off its answers to words that pick each layer in turn."""
    bits = np.random.SFC64(0)
    stream, state, widths = np.random.Generator(bits), bits.state, []
    for layer in range(_LAYERS):
        # Its next word is the sum of all but the third. The one after is 1, so the point is kept.
        state["state"]["state"] = np.array([1 << 9 | layer, 0, 0, 0], np.uint64)
        bits.state = state
        widths.append(stream.standard_normal() * 2.0**_DIGITS)
    return np.array(widths)


def _ziggurat(state: State) -> Drawn:
    widths = _layer_widths()
    edge, heights = widths[-1], np.array([1, *np.exp(-(widths[1:] ** 2) / 2)])
    columns = [widths, [edge, 0, *widths[1:-1]], heights, np.roll(heights, 1)]
    layers = jnp.asarray(np.array(columns).T)

    def in_the_tail(state: State) -> Any:
        state, u = pcg_double(state)
        state, v = pcg_double(state)
        x, y = rounded(-(1 / edge) * jnp.log1p(-u)), -jnp.log1p(-v)
        return state, edge + x, y + y > x * x

    def attempt(state: State) -> Any:
        state, word = pcg_word(state)
        layer = word & _LAYERS - 1
        width, inner, floor, ceiling = lax.dynamic_index_in_dim(layers, layer, keepdims=False)
        x = rounded((word >> 9 & 2**_DIGITS - 1).astype(np.float64) * 2.0**-_DIGITS) * width
        is_inside, is_tail = x < inner, (layer == 0) & (x >= inner)
        after, u = pcg_double(state)
        is_under = (ceiling - floor) * u + floor < jnp.exp(-0.5 * x * x)
        state = (jnp.where(is_inside | is_tail, state[0], after[0]),)
        state, x = until(in_the_tail, state, x, ~is_tail)
        is_negative = jnp.where(is_tail, word >> 17, word >> 8) & 1 == 1
        return state, jnp.where(is_negative, -x, x), is_inside | is_tail | is_under

    return until(attempt, state, jnp.float64(0))


def _fingerprint(double: Any, normal: Any, below: Any) -> int:
    numbers = [(double(), normal(), below(bound)) for bound in range(1, 2**32, 2**23)]
    return zlib.crc32(np.array(numbers, "<f4").tobytes())


@functools.cache
def samplers_of(engine: Engine) -> Samplers | None:
    if isinstance(engine, PythonEngine):
        python = random.Random(0)
        found = _fingerprint(python.random, python.gauss, python.randrange) == 0x061B2C4A
        samplers = _twister_double, functools.partial(_in_pairs, _box_muller), _by_shifting
    elif isinstance(engine, LegacyEngine):
        old = np.random.RandomState(0)
        found = _fingerprint(old.rand, old.randn, old.randint) == 0xC327948A
        samplers = _twister_double, functools.partial(_in_pairs, _polar), _by_masking
    elif isinstance(engine, GeneratorEngine) and engine.bits is np.random.PCG64:
        new = np.random.Generator(np.random.PCG64(0))
        found = _fingerprint(new.random, new.standard_normal, new.integers) == 0xD0B44588
        samplers = pcg_double, _ziggurat, _by_multiplying  # type: ignore[assignment]
    else:
        return None
    return Samplers(*samplers) if found else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def several(sampler: Callable[..., Drawn], shape: tuple[int, ...], state: State, *args: Any) -> Any:
    def draw(state: State, *args: Any) -> Drawn:
        if not shape:
            return sampler(state, *args)
        state, values = lax.scan(lambda s, _: sampler(s, *args), state, length=math.prod(shape))
        return state, values.reshape(shape)

    # The passes take a loop inside a derivative rule for one that ends on any input, as these do.
    with_rule = jax.custom_jvp(draw)
    with_rule.defjvp(functools.partial(jax.jvp, draw))
    return with_rule(state, *args)
