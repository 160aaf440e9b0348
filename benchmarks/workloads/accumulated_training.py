"""An NNX model trained with accumulated gradients, an average of its weights and early stopping."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

EVERY, EPOCHS, PATIENCE, RATE = 4, 30, 2, 0.2


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.out = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x):
        return self.out(jnp.tanh(self.hidden(x)))


STRUCTURE, WEIGHTS = nnx.split(Net(nnx.Rngs(0)))


def inputs():
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(13, 16, 8))
    ys = np.tanh(xs.sum(-1, keepdims=True)) + rng.normal(0, 0.1, (13, 16, 1))
    return WEIGHTS, jnp.float32(xs), jnp.float32(ys)


def loss(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def eager(weights, xs, ys):
    model, average = nnx.merge(STRUCTURE, weights, copy=True), weights
    best, waited, total = jnp.inf, 0, None
    for epoch in range(EPOCHS):
        for batch in range(1, len(xs)):
            grads = nnx.grad(loss)(model, xs[batch], ys[batch])
            total = grads if total is None else jax.tree.map(jnp.add, total, grads)
            if batch % EVERY == 0:
                state = jax.tree.map(lambda w, g: w - RATE * g / EVERY, nnx.state(model), total)
                nnx.update(model, state)
                average = jax.tree.map(lambda a, w: 0.8 * a + 0.2 * w, average, state)
                total = None
        held_out = loss(nnx.merge(STRUCTURE, average), xs[0], ys[0])
        if held_out < best - 1e-3:
            best, waited = held_out, 0
        else:
            waited += 1
            if waited >= PATIENCE:
                break
    return best, epoch + 1


def by_hand(weights, xs, ys):
    def loss_of(weights, x, y):
        return loss(nnx.merge(STRUCTURE, weights), x, y)

    def update(state, group):
        weights, average = state

        def add(total, batch):
            return jax.tree.map(jnp.add, total, jax.grad(loss_of)(weights, *batch)), None

        total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, weights), group)
        weights = jax.tree.map(lambda w, g: w - RATE * g / EVERY, weights, total)
        return (weights, jax.tree.map(lambda a, w: 0.8 * a + 0.2 * w, average, weights)), None

    def epoch(state):
        count, best, waited, both = state
        groups = [data[1:].reshape(-1, EVERY, *data.shape[1:]) for data in (xs, ys)]
        both, _ = lax.scan(update, both, groups)
        held_out = loss_of(both[1], xs[0], ys[0])
        is_better = held_out < best - 1e-3
        return (
            count + 1,
            jnp.where(is_better, held_out, best),
            jnp.where(is_better, 0, waited + 1),
            both,
        )

    start = 0, jnp.float32(jnp.inf), 0, (weights, weights)
    count, best, _, _ = lax.while_loop(lambda s: (s[0] < EPOCHS) & (s[2] < PATIENCE), epoch, start)
    return best, count
