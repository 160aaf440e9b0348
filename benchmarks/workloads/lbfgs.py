"""L-BFGS on a logistic regression, with its last five steps in a deque and a line search."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MEMORY, MAX_STEPS, TOLERANCE = 5, 100, 1e-3


def inputs():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(100, 20)) * rng.uniform(0.5, 3, 20)
    labels = np.sign(features @ rng.normal(size=20) + rng.normal(0, 3, 100))
    return jnp.float32(features * labels[:, None]), jnp.zeros(20)


def objective(w, data):
    return jnp.mean(jax.nn.softplus(-data @ w)) + 0.01 * w @ w


def eager(data, w):
    history = collections.deque(maxlen=MEMORY)
    value, grad = jax.value_and_grad(objective)(w, data)
    for _ in range(MAX_STEPS):
        if jnp.abs(grad).max() < TOLERANCE:
            break
        direction, weights = -grad, []
        for s, y in reversed(history):
            weights.append(s @ direction / (s @ y))
            direction = direction - weights[-1] * y
        for (s, y), weight in zip(history, reversed(weights)):
            direction = direction + (weight - y @ direction / (s @ y)) * s
        length = 1.0
        while objective(w + length * direction, data) > value + 1e-4 * length * (grad @ direction):
            length /= 2
        value, new_grad = jax.value_and_grad(objective)(w + length * direction, data)
        history.append((length * direction, new_grad - grad))
        w, grad = w + length * direction, new_grad
    return value


def by_hand(data, w):
    def step(state):
        count, w, value, grad, steps, changes = state
        # The rows of zeros that the history starts with leave the direction as it is.
        curvatures = jnp.where(jnp.arange(MEMORY) >= MEMORY - count, (steps * changes).sum(1), 1)

        def backwards(direction, row):
            s, y, curvature = row
            weight = s @ direction / curvature
            return direction - weight * y, weight

        def forwards(direction, row):
            s, y, curvature, weight = row
            return direction + (weight - y @ direction / curvature) * s, None

        direction, weights = lax.scan(backwards, -grad, (steps, changes, curvatures), reverse=True)
        direction, _ = lax.scan(forwards, direction, (steps, changes, curvatures, weights))

        def is_too_long(length):
            bound = value + 1e-4 * length * (grad @ direction)
            return objective(w + length * direction, data) > bound

        move = lax.while_loop(is_too_long, lambda length: length / 2, jnp.float32(1)) * direction
        new_value, new_grad = jax.value_and_grad(objective)(w + move, data)
        steps = jnp.concatenate([steps[1:], move[None]])
        changes = jnp.concatenate([changes[1:], (new_grad - grad)[None]])
        return count + 1, w + move, new_value, new_grad, steps, changes

    def goes_on(state):
        return (state[0] < MAX_STEPS) & (jnp.abs(state[3]).max() >= TOLERANCE)

    empty = jnp.zeros((MEMORY, len(w)))
    start = 0, w, *jax.value_and_grad(objective)(w, data), empty, empty
    return lax.while_loop(goes_on, step, start)[2]
