"""300 Euler steps of the Lorenz system, each from the last item of a list that grows."""

import jax.numpy as jnp
from jax import lax

STEPS = 300


def inputs():
    return (jnp.array([0.1, -0.1, 0.6]),)


def step(state):
    x, y, z = state
    return state + 0.005 * jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def eager(start):
    states = [start]
    for _ in range(STEPS):
        states.append(step(states[-1]))
    return jnp.stack(states)


def by_hand(start):
    _, later = lax.scan(lambda state, _: (step(state),) * 2, start, length=STEPS)
    return jnp.concatenate([start[None], later])
