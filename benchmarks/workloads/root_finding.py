"""An equation solved by bisection for each of many targets."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TOLERANCE = 1e-4


def inputs():
    return (jnp.float32(np.random.default_rng(0).uniform(1, 50, 1000)),)


def overshoots(x, target):
    return x * jnp.exp(x / 4) > target


def root(target):
    low, high = 0.0, 10.0
    while high - low > TOLERANCE:
        middle = (low + high) / 2
        if overshoots(middle, target):
            high = middle
        else:
            low = middle
    return low


def eager(targets):
    return jnp.array([root(target) for target in targets])


def by_hand(targets):
    def solve(target):
        def halve(ends):
            low, high = ends
            middle = (low + high) / 2
            is_over = overshoots(middle, target)
            return jnp.where(is_over, low, middle), jnp.where(is_over, middle, high)

        start = jnp.float32(0), jnp.float32(10)
        return lax.while_loop(lambda ends: ends[1] - ends[0] > TOLERANCE, halve, start)[0]

    return jax.vmap(solve)(targets)
