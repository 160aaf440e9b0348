"""Programs to which `jax.jit` gives other values than eager mode does, with JAX 0.10."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.modes import check_compiles

TENS = jnp.arange(9) * 10
POINTS = np.random.default_rng(0).normal(size=(40_000, 3))


def pooled_after_a_crop(x):
    cropped = lax.pad(x, 0, [(0, 0, 1), (-1, 0, 0)])
    return lax.reduce_window(cropped, 0, lax.add, (1, 2), (1, 1), ((0, 0), (1, 0)))


def lengths(points, turn):
    return ((turn @ points.T) ** 2).sum(0)


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda x, by, i: jnp.roll(x, by)[i], (TENS, jnp.array(4), jnp.array(12))),
        (lambda x, at, i: lax.dynamic_slice(x, [at], [4])[i], (TENS, jnp.array(8), jnp.array(0))),
        (lambda x, at: jax.jit(lambda y: y[at])(jnp.roll(x, at)), (TENS, jnp.array(11))),
        (pooled_after_a_crop, (jnp.array([[669, -763]]),)),
        (lambda x: (jnp.log(jnp.exp(x)), jnp.sqrt(x * x)), (jnp.array([89.0, -200.0, 1e30]),)),
        (lengths, (POINTS, np.eye(3) * 2)),
        (lengths, (jnp.array(POINTS), jnp.eye(3) * 2)),
    ],
)
def test_they_give_eager_modes_values(function, args):
    check_compiles(lambda static: static(function)(*args))
