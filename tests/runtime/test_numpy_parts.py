"""Only the rows of a large NumPy array that a call reads or writes are moved."""

import jax.numpy as jnp
import numpy as np

import dy2st
from dy2st.ir import jaxprs
from tests.modes import compiles, outcome


class Ring:
    def __init__(self):
        self.rows, self.position = np.arange(40_000.0).reshape(-1, 4), 9_995

    def push(self, row, picks):
        oldest = self.rows[self.position].copy()
        mean = self.rows[picks].mean(0) + self.rows[0, 1]
        self.rows[self.position] += row
        self.rows[-1, np.argmax(row)] = row[0] > 0
        self.position += 1
        return oldest, mean


@compiles
def test_rows_are_read_and_written_as_eagerly(static):
    ring, rng = Ring(), np.random.default_rng(0)
    push = static(ring.push)
    return [outcome(push, rng.normal(size=4), rng.integers(-9, 9, 3)) for _ in range(7)], ring.rows


@compiles
def test_a_row_that_is_read_after_a_write_is_the_new_one(static):
    @static
    def f(rows, x):
        first = rows[3]
        rows[3, 1:] = x
        if x[0] > 0:
            rows[4] = first
        return first.sum(), rows[4, 2]

    rows = Ring().rows
    return [f(rows, jnp.full(3, sign)) for sign in (-1.0, 1.0)], rows


def test_the_whole_array_is_neither_sent_nor_fetched():
    ring = Ring()
    graph = dy2st.to_static(ring.push).jaxpr(np.ones(4), np.arange(3)).jaxpr
    graph, _ = jaxprs.pruned(graph, [True] * len(graph.outvars))
    assert max(var.aval.size for var in (*graph.invars, *graph.outvars)) == 12


@compiles
def test_a_write_to_a_slice_whose_bounds_are_data(static):
    @static
    def f(rows, counts):
        n = counts[0]
        rows[n : 2 * n] = -1
        rows[rows[:, 0] > 39_990] = n

    rows = Ring().rows
    return [f(rows, np.array([n])) for n in (2, 5)], rows
