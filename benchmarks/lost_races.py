"""Jobs that no program can win, with the default options, against the undecorated function."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import dy2st
from benchmarks.timing import Row, fastest, micros

_CALLS_TO_SETTLE = 20


def scaled(x):
    return x * 2 + 1


def integral(end):
    step = end / 2000
    return sum(math.sin(index * step) for index in range(2000)) * step


def smoothed(readings):
    level, levels = 0.0, []
    for reading in readings:
        level = 0.9 * level + 0.1 * reading
        levels.append(level)
    return levels


def sorted_on_the_host(x):
    return np.sort(np.asarray(x))[::2].sum()


def as_a_list(x):
    return (x * 2).tolist()


def _row(function: Callable[[Any], Any], make: Callable[[], Any]) -> Row:
    static = dy2st.to_static(function)
    for _ in range(_CALLS_TO_SETTLE):
        argument = make()
        np.testing.assert_allclose(static(argument), function(argument), 1e-5)
    times = fastest(lambda: static(argument), lambda: function(argument), repeats=32)
    measure = f"Default options, {function.__name__}"
    return Row(measure, "undecorated", times[0] / times[1], None, micros(*times))


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0).random
    yield _row(scaled, lambda: random(3))
    yield _row(integral, random)
    yield _row(smoothed, lambda: random(200).tolist())
    yield _row(sorted_on_the_host, lambda: jnp.asarray(random(10_000)))
    yield _row(as_a_list, lambda: random(1000))
