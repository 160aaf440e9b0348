"""Elementary functions of float64 arrays as plain arithmetic, which runs on many items at once.

Each reduces its argument to a short interval, and sums a power series there. A `Pair` keeps the
bits that a rounding would lose, so that a result is within about one unit of the last place.
"""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jax import lax

Array = Any
LARGEST_ANGLE, LARGEST_SIDE = 2.0**20, 2.0**1000
"""The functions here are right up to these magnitudes."""
_EXACT_BITS = 33
"""A number of so many bits times a count of quarter turns needs no rounding."""
_FIRST_ANCHOR, _SECOND_ANCHOR = Fraction(7, 16), Fraction(11, 16)


class Pair(NamedTuple):
    """The sum of two floats, of which the second is much the smaller."""

    high: Array
    low: Array


@functools.cache
def _arctangent(ratio: Fraction, is_hyperbolic: bool = False) -> Fraction:
    """Good to 200 bits, up to a half."""
    step = ratio**2 if is_hyperbolic else -(ratio**2)
    return sum((step**n * ratio / (2 * n + 1) for n in range(100)), Fraction())


def _right_angle() -> Fraction:
    return 2 * (_arctangent(Fraction(1, 2)) + _arctangent(Fraction(1, 3)))


def _in_parts(value: Fraction, *bits: int) -> list[float]:
    """Floats of so many bits each, whose sum is nearly `value`."""
    parts = []
    for count in bits:
        scale = Fraction(2) ** (count - math.frexp(value)[1])
        parts.append(float(round(value * scale) / scale))
        value -= Fraction(parts[-1])
    return parts


@functools.cache
def _arctangent_terms(count: int) -> list[float]:
    """Of `(atan(u) - u) / u**3` in powers of `u**2`, up to the first anchor.

    Its own series needs twice as many. Each higher power is traded for the Chebyshev polynomial of
    that degree, which stays as small as any can on the interval.
    """
    terms = [Fraction((-1) ** (n + 1), 2 * n + 3) for n in range(26)]
    while (degree := len(terms) - 1) >= count:
        chebyshev = [
            Fraction(math.comb(degree + n, 2 * n), degree + n) * (-4 / _FIRST_ANCHOR**2) ** n
            for n in range(degree + 1)
        ]
        share = terms.pop() / chebyshev.pop()
        terms = [term - share * part for term, part in zip(terms, chebyshev, strict=True)]
    return list(map(float, terms))


def _series(z: Array, terms: list[float]) -> Array:
    total = lax.full_like(z, terms[-1])
    for term in terms[-2::-1]:
        total = lax.add(lax.mul(total, z), np.float64(term))
    return total


def _either(test: Array, yes: Any, no: Any) -> Array:
    arms = (lax.full_like(test, x, np.float64) if type(x) is float else x for x in (yes, no))
    return lax.select(test, *arms)


def _difference(large: Array, small: Array) -> Pair:
    high = lax.sub(large, small)
    return Pair(high, lax.sub(lax.sub(large, high), small))


def _turned(x: Array, is_rough: bool) -> tuple[Array, Pair, Pair]:
    """The nearest count of quarter turns, and the sine and cosine of what is left over."""
    quarter = _right_angle()
    turns = lax.floor(x * float(1 / quarter) + 0.5)
    first, second, third, last = _in_parts(quarter, *[_EXACT_BITS] * 3, 53)
    coarse = _difference(x - turns * first, turns * second)
    fine = _difference(coarse.high, turns * third)
    rest, low = fine.high, (coarse.low + fine.low) - turns * last
    z, count = rest * rest, 6 if is_rough else 8
    odd, even = ([(-1) ** (n // 2) / math.factorial(n) for n in range(k, 20, 2)] for k in (3, 4))
    head = _difference(lax.full_like(z, 1), z * 0.5)
    sine = Pair(rest, rest * (z * _series(z, odd[:count])) + low * head.high)
    return turns, sine, Pair(head.high, head.low + (z * z * _series(z, even[:count]) - rest * low))


def _has_bit(turns: Array, bit: int) -> Array:
    scaled = turns * (0.5 / bit)
    return scaled - lax.floor(scaled) >= 0.5


def sine(x: Array, is_rough: bool, shift: int = 0) -> Array:
    """`shift` is in quarter turns. If it `is_rough`, the result is for rounding to float32."""
    turns, *pairs = _turned(x, is_rough)
    turns = turns + shift if shift else turns
    value = _either(_has_bit(turns, 1), *(pair.high + pair.low for pair in pairs[::-1]))
    return _either(_has_bit(turns, 2), -value, value)


def tangent(x: Array, is_rough: bool) -> Array:
    turns, *pairs = _turned(x, is_rough)
    is_odd = _has_bit(turns, 1)
    above, below = (
        _difference(_either(is_odd, b.high, a.high), -_either(is_odd, b.low, a.low))
        for a, b in (pairs, pairs[::-1])
    )
    value = above.high / below.high
    if not is_rough:  # Products of halves are exact, so they show what the quotient is off by.
        value, half = (lax.reduce_precision(part, 11, 25) for part in (value, below.high))
        rest = (above.high - value * half) - value * (below.high - half)
        value += (rest + (above.low - value * below.low)) / below.high
    return _either(is_odd, -value, value)


def _constant(test: Array, value: Fraction, others: Pair) -> Pair:
    high, low = _in_parts(value, 53, 53)
    return Pair(_either(test, high, others.high), _either(test, low, others.low))


def _is_negative(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int64) < 0


def angle_of(y: Array, x: Array, is_rough: bool) -> Array:
    """`arctan2`. The slope is measured from the nearest of 0, 1/2 and 1."""
    right, nothing = _right_angle(), Pair(0.0, 0.0)
    is_steep, is_left = lax.abs(y) > lax.abs(x), _is_negative(x)
    small, large = (_either(is_steep, lax.abs(a), lax.abs(b)) for a, b in ((x, y), (y, x)))
    is_past = [small > large * float(anchor) for anchor in (_FIRST_ANCHOR, _SECOND_ANCHOR)]
    slope = _either(is_past[1], 1.0, _either(is_past[0], 0.5, 0.0))
    start = _constant(
        is_past[1], right / 2, _constant(is_past[0], _arctangent(Fraction(1, 2)), nothing)
    )
    u = (small - slope * large) / _either(large == 0, 1.0, large + slope * small)
    rest = u + (u * (u * u) * _series(u * u, _arctangent_terms(8 if is_rough else 12)) + start.low)
    axis = _constant(is_steep, right, _constant(is_left, 2 * right, nothing))
    sign = _either(is_steep == is_left, 1.0, -1.0)
    high, low = _difference(axis.high, -sign * start.high)
    value = high + (sign * rest + (low + axis.low))
    return _either(_is_negative(y), -value, value)


def other_side(x: Array) -> Array:
    """Of a right triangle whose longest side is 1."""
    return lax.sqrt((1 - x) * (1 + x))


def logarithm(x: Array, is_rough: bool) -> Array:
    """With `x = 2**power * (1 + f)`, the rest is twice the `arctanh` of `f / (2 + f)`."""
    bits, lowest = lax.bitcast_convert_type(x, np.int64), np.sqrt(0.5).view(np.int64)
    whole = (bits - lowest) >> 52
    f = lax.bitcast_convert_type(bits - (whole << 52), np.float64) - 1
    power, s, half_square = whole.astype(np.int32).astype(np.float64), f / (2 + f), f * f * 0.5
    rest = s * s * _series(s * s, [2 / (2 * n + 3) for n in range(6 if is_rough else 10)])
    high, low = _in_parts(2 * _arctangent(Fraction(1, 3), is_hyperbolic=True), _EXACT_BITS, 53)
    value = power * high + (f - (half_square - (s * (half_square + rest) + power * low)))
    edge = _either(x == 0, -math.inf, _either(x > 0, x, math.nan))
    return _either((x > 0) & (x < math.inf), value, edge)
