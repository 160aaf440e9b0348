"""A Kalman filter over 500 positions, which skips outliers: tiny products and solves."""

import jax.numpy as jnp
import numpy as np
from jax import lax

GATE = 12.0


def inputs():
    rng = np.random.default_rng(0)
    track = rng.normal(0, 0.05, (500, 2)).cumsum(0).cumsum(0) + rng.normal(0, 0.5, (500, 2))
    track[rng.integers(500, size=20)] += 30
    return jnp.float32(np.eye(4) + np.eye(4, k=2)), jnp.eye(2, 4), jnp.float32(track)


def eager(motion, sensor, track):
    mean, spread, estimates = jnp.zeros(4), jnp.eye(4), []
    for seen in track:
        mean = motion @ mean
        spread = motion @ spread @ motion.T + 0.01 * jnp.eye(4)
        surprise = seen - sensor @ mean
        expected = sensor @ spread @ sensor.T + 0.25 * jnp.eye(2)
        if surprise @ jnp.linalg.solve(expected, surprise) < GATE:
            gain = jnp.linalg.solve(expected, sensor @ spread).T
            mean = mean + gain @ surprise
            spread = spread - gain @ expected @ gain.T
        estimates.append(mean)
    return jnp.stack(estimates)


def by_hand(motion, sensor, track):
    def step(state, seen):
        mean = motion @ state[0]
        spread = motion @ state[1] @ motion.T + 0.01 * jnp.eye(4)
        surprise = seen - sensor @ mean
        expected = sensor @ spread @ sensor.T + 0.25 * jnp.eye(2)
        fits = surprise @ jnp.linalg.solve(expected, surprise) < GATE
        gain = jnp.linalg.solve(expected, sensor @ spread).T * fits
        mean = mean + gain @ surprise
        return (mean, spread - gain @ expected @ gain.T), mean

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), track)[1]
