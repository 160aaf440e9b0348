"""Rays that each step towards a ball on a floor, until they hit it or are lost."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIDE, STEPS, NEAR, FAR = 32, 64, 1e-3, 20.0


def inputs():
    across = np.linspace(-1, 1, SIDE)
    rays = np.stack([*np.meshgrid(across, across), np.ones((SIDE, SIDE))], -1).reshape(-1, 3)
    return jnp.float32(rays / np.linalg.norm(rays, axis=1, keepdims=True)), jnp.float32([0, 0, 3])


def distance(point, centre):
    return jnp.minimum(jnp.sqrt(jnp.sum((point - centre) ** 2)) - 1, point[1] + 1)


def eager(rays, centre):
    depths = []
    for ray in rays:
        depth = 0.0
        for _ in range(STEPS):
            gap = distance(depth * ray, centre)
            if gap < NEAR or depth > FAR:
                break
            depth += gap
        depths.append(depth)
    return jnp.array(depths)


def by_hand(rays, centre):
    def march(ray):
        def step(state):
            depth, _, count = state
            gap = distance(depth * ray, centre)
            ends = (gap < NEAR) | (depth > FAR)
            return jnp.where(ends, depth, depth + gap), ends, count + 1

        start = jnp.float32(0), False, 0
        return lax.while_loop(lambda state: ~state[1] & (state[2] < STEPS), step, start)[0]

    return jax.vmap(march)(rays)
