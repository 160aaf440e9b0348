"""A recurrent net's gradient written out by hand, with its states in a dict by time."""

import jax.numpy as jnp
import numpy as np
from jax import lax


def inputs():
    rng = np.random.default_rng(0)
    return jnp.float32(rng.normal(0, 0.1, (16, 16))), jnp.float32(rng.normal(size=(100, 16)))


def eager(weights, xs):
    states = {-1: jnp.zeros(len(weights))}
    for t in range(len(xs)):
        states[t] = jnp.tanh(weights @ states[t - 1] + xs[t])
    gradient, later = jnp.zeros_like(weights), jnp.zeros(len(weights))
    for t in reversed(range(len(xs))):
        slope = (1 - states[t] ** 2) * (later + states[t])
        gradient, later = gradient + jnp.outer(slope, states[t - 1]), weights.T @ slope
    return gradient


def by_hand(weights, xs):
    def forward(before, x):
        state = jnp.tanh(weights @ before + x)
        return state, (before, state)

    def backward(carry, states):
        (gradient, later), (before, state) = carry, states
        slope = (1 - state**2) * (later + state)
        return (gradient + jnp.outer(slope, before), weights.T @ slope), None

    zeros = jnp.zeros(len(weights))
    _, states = lax.scan(forward, zeros, xs)
    return lax.scan(backward, (jnp.zeros_like(weights), zeros), states, reverse=True)[0][0]
