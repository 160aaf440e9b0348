"""200 steps of gradient descent with a warm-up, clipping, a counter and a dict of statistics."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

STEPS, WARMUP, RATE = 200, 20, 0.05


def inputs():
    rng = np.random.default_rng(0)
    params = {"w1": rng.normal(0, 0.3, (16, 32)), "w2": rng.normal(0, 0.2, (32, 1))}
    xs = rng.normal(size=(8, 32, 16))
    return jax.tree.map(jnp.float32, (params, xs, np.sin(xs.sum(-1, keepdims=True))))


def loss(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["w1"]) @ params["w2"] - y) ** 2)


def norm_of(tree):
    return jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree)))


def eager(params, xs, ys):
    stats = {"clipped": 0, "seen": 0, "epoch": 0}
    smoothed = None
    for step in range(STEPS):
        rate = RATE * min(1, (step + 1) / WARMUP)
        batch = step % len(xs)
        value, grads = jax.value_and_grad(loss)(params, xs[batch], ys[batch])
        size = norm_of(grads)
        if size > 1:
            grads = {name: grad / size for name, grad in grads.items()}
            stats["clipped"] += 1
        params = {name: params[name] - rate * grads[name] for name in params}
        smoothed = value if smoothed is None else 0.9 * smoothed + 0.1 * value
        stats["seen"] += len(xs[batch])
        if batch == len(xs) - 1:
            stats["epoch"] += 1
    return params, smoothed, stats


def by_hand(params, xs, ys):
    def update(step, state):
        params, smoothed, clipped = state
        rate = RATE * jnp.minimum(1, (step + 1) / WARMUP)
        value, grads = jax.value_and_grad(loss)(params, xs[step % len(xs)], ys[step % len(xs)])
        size = norm_of(grads)
        params = jax.tree.map(lambda p, g: p - rate * g / jnp.maximum(size, 1), params, grads)
        smoothed = jnp.where(step == 0, value, 0.9 * smoothed + 0.1 * value)
        return params, smoothed, clipped + (size > 1)

    params, smoothed, clipped = lax.fori_loop(0, STEPS, update, (params, jnp.float32(0), 0))
    stats = {"clipped": clipped, "seen": STEPS * xs.shape[1], "epoch": STEPS // len(xs)}
    return params, smoothed, stats
