"""Functions that cannot be one program, against eager mode."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import dy2st
from benchmarks.timing import Row, fastest, micros

_LEAST_SECONDS = 100e-6


def two_loops(x: jax.Array) -> jax.Array:
    while jnp.abs(x).max() > 1:
        x = x * 0.99
    x = jnp.trim_zeros(x.clip(0))
    while x.sum() < 1e4:
        x = x * 1.01 + 0.001
    return x


def trimming(x: jax.Array) -> jax.Array:
    return jnp.trim_zeros(x.clip(0)) * 2


def changing_shapes(x: jax.Array) -> jax.Array:
    kept = jnp.trim_zeros(x.clip(0))
    return jnp.tanh(kept * 2 + 1).sum()


def growing_rank(x: jax.Array) -> jax.Array:
    x = jnp.abs(x[:1]) / 100
    while x.sum() < 100:
        x = jnp.stack([x, x * 2])
    return x


def root_finding(x: jax.Array) -> jax.Array:
    target = float(jnp.sum(x))
    for shift in range(5):
        x = x * scipy.optimize.brentq(lambda t, s=shift: math.sinh(t) - target - s, -20, 20)
    return x


def python_loop(x: jax.Array) -> Any:
    total = 0.0
    for value in np.asarray(x).tolist() * 30:
        if value > 0:
            total += value * (time.time() > 0)
        total += 1
    return total


def noisy_steps(x: jax.Array) -> jax.Array:
    for _ in range(10):
        scale = float(time.time() > 0)
        x = jnp.sin(x * scale)
    return x


def _fibonacci(decorate: Callable[..., Any]) -> Any:
    @decorate
    def fibonacci(n: jax.Array) -> jax.Array:
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    return fibonacci


def _times(static: Any, eager: Any, inputs: list[jax.Array]) -> list[float]:
    for x in inputs * 2:
        np.testing.assert_allclose(static(x), eager(x), rtol=1e-3)

    def rotating(function: Any) -> Callable[[], Any]:
        stream = itertools.cycle(inputs)
        return lambda: function(next(stream))

    return fastest(rotating(static), rotating(eager), repeats=len(inputs))


def rows() -> Iterator[Row]:
    inputs = [jnp.arange(1.0, 41.0) - 2 * shift for shift in range(20)]
    cases = trimming, changing_shapes, growing_rank, root_finding, python_loop, noisy_steps
    with warnings.catch_warnings(action="ignore", category=dy2st.FallbackWarning):
        times = {f.__name__: _times(dy2st.to_static(f), f, inputs) for f in cases}
        recursive = _fibonacci(dy2st.to_static), _fibonacci(lambda function: function)
        times["recursion"] = _times(*recursive, [jnp.array(7)])
        ours, eager = _times(dy2st.to_static(two_loops), two_loops, inputs[5:8])
    yield Row("Two loops around a refused line", "eager", ours / eager, 0.1, micros(ours, eager))
    for name, (ours, eager) in times.items():
        limit = 1.2 if eager >= _LEAST_SECONDS else None
        measure = f"Fallback, {name.replace('_', ' ')}"
        yield Row(measure, "eager", ours / eager, limit, micros(ours, eager))
