"""Dicts of weights trained with Optax until the loss is small, keeping the best so far."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

STEPS, GOOD_ENOUGH = 200, 0.05
OPTIMIZER = optax.sgd(0.05, momentum=0.9)


def inputs():
    rng = np.random.default_rng(0)
    params = [
        {"w": jnp.float32(rng.normal(0, 0.3, (rows, columns))), "b": jnp.zeros(columns)}
        for rows, columns in [(8, 32), (32, 32), (32, 1)]
    ]
    xs = rng.normal(size=(64, 8))
    return params, jnp.float32(xs), jnp.float32(np.tanh(xs.sum(-1, keepdims=True)))


def loss(params, x, y):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.mean((x - y) ** 2)


def eager(params, xs, ys):
    state, best, least = OPTIMIZER.init(params), params, jnp.inf
    for _ in range(STEPS):
        value, grads = jax.value_and_grad(loss)(params, xs, ys)
        if value < least:
            best, least = params, value
        if value < GOOD_ENOUGH:
            break
        updates, state = OPTIMIZER.update(grads, state)
        params = optax.apply_updates(params, updates)
    return best, least


def by_hand(params, xs, ys):
    def step(carry):
        count, least, best, params, state = carry
        value, grads = jax.value_and_grad(loss)(params, xs, ys)
        best = jax.tree.map(lambda new, old: jnp.where(value < least, new, old), params, best)
        updates, state = OPTIMIZER.update(grads, state)
        params = optax.apply_updates(params, updates)
        return count + 1, jnp.minimum(value, least), best, params, state

    start = 0, jnp.float32(jnp.inf), params, params, OPTIMIZER.init(params)
    _, least, best, _, _ = lax.while_loop(
        lambda carry: (carry[0] < STEPS) & (carry[1] >= GOOD_ENOUGH), step, start
    )
    return best, least
