"""k-means of 2,000 points, with a loop over the 24 clusters inside one that runs until it settles."""

import jax.numpy as jnp
import numpy as np
from jax import lax

CLUSTERS = 24


def inputs():
    rng = np.random.default_rng(0)
    centres = rng.uniform(-10, 10, (CLUSTERS, 4))
    return (jnp.float32(centres[np.arange(2000) % CLUSTERS] + rng.normal(0, 1.5, (2000, 4))),)


def eager(points):
    centres, moved = points[:CLUSTERS], jnp.inf
    while moved > 1e-3:
        distances = jnp.stack([((points - centre) ** 2).sum(1) for centre in centres])
        nearest, before = distances.argmin(0), centres
        for k in range(CLUSTERS):
            is_member = nearest == k
            if is_member.any():
                centres = centres.at[k].set(is_member @ points / is_member.sum())
        moved = jnp.abs(centres - before).max()
    return centres


def by_hand(points):
    def step(state):
        before = state[0]
        nearest = ((points - before[:, None]) ** 2).sum(2).argmin(0)
        is_member = nearest == jnp.arange(CLUSTERS)[:, None]
        counts = is_member.sum(1, keepdims=True)
        centres = jnp.where(counts > 0, is_member @ points / counts, before)
        return centres, jnp.abs(centres - before).max()

    return lax.while_loop(lambda s: s[1] > 1e-3, step, (points[:CLUSTERS], jnp.float32(jnp.inf)))[0]
