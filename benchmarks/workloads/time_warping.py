"""Dynamic time warping of two series of 40 values: a table filled one cell at a time."""

import jax.numpy as jnp
import numpy as np
from jax import lax


def inputs():
    rng = np.random.default_rng(0)
    return tuple(jnp.float32(rng.normal(size=40).cumsum()) for _ in range(2))


def eager(a, b):
    table = jnp.full((len(a) + 1, len(b) + 1), jnp.inf).at[0, 0].set(0)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cheapest = min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
            table = table.at[i, j].set(abs(a[i - 1] - b[j - 1]) + cheapest)
    return table[-1, -1]


def by_hand(a, b):
    def next_row(above, value):
        def next_cell(left, column):
            cost, up, diagonal = column
            cell = cost + jnp.minimum(jnp.minimum(up, left), diagonal)
            return cell, cell

        _, row = lax.scan(next_cell, jnp.float32(jnp.inf), (abs(value - b), above[1:], above[:-1]))
        return jnp.concatenate([jnp.full(1, jnp.inf), row]), None

    first = jnp.full(len(b) + 1, jnp.inf, jnp.float32).at[0].set(0)
    return lax.scan(next_row, first, a)[0][-1]
