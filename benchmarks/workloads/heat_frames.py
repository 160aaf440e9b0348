"""1,000 steps of the heat equation on a grid, of which every hundredth is kept."""

import jax.numpy as jnp
import numpy as np
from jax import lax

STEPS, PERIOD = 1000, 100


def inputs():
    return (jnp.float32(np.random.default_rng(0).normal(size=(128, 128))),)


def advance(u):
    around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))


def eager(u):
    frames = []
    for step in range(1, STEPS + 1):
        u = advance(u)
        if step % PERIOD == 0:
            frames.append(u)
    return jnp.stack(frames)


def by_hand(u):
    def stretch(u, _):
        u = lax.fori_loop(0, PERIOD, lambda _, u: advance(u), u)
        return u, u

    return lax.scan(stretch, u, length=STEPS // PERIOD)[1]
