"""The longest common subsequence of two series of 30 tokens, in a list of lists."""

import jax.numpy as jnp
import numpy as np
from jax import lax


def inputs():
    return tuple(jnp.int32(np.random.default_rng(0).integers(0, 4, (2, 30))))


def eager(a, b):
    table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                table[i][j] = table[i - 1][j - 1] + 1
            else:
                table[i][j] = max(table[i - 1][j], table[i][j - 1])
    return table[-1][-1]


def by_hand(a, b):
    def next_row(above, token):
        def next_cell(left, column):
            other, up, diagonal = column
            cell = jnp.where(token == other, diagonal + 1, jnp.maximum(up, left))
            return cell, cell

        _, row = lax.scan(next_cell, jnp.int32(0), (b, above[1:], above[:-1]))
        return jnp.concatenate([above[:1], row]), None

    return lax.scan(next_row, jnp.zeros(len(b) + 1, jnp.int32), a)[0][-1]
