"""A long list of results leaves its program as one array, and reaches the caller as a list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, check_compiles, primitives

STEPS = 70


def history(u, box):
    rows, records, pairs = [], [], []
    for step in range(STEPS):
        u = 0.9 * u + step
        rows.append(u)
        records.append({"step": step, "mean": u.mean(), "first": float(u[0]), "is_high": u[1] > 99})
        pairs.append((int(u[2]), u[0]))
    box.rows = rows[::-2]
    return rows, records, pairs


@pytest.mark.parametrize("xp", [jnp, np])
def test_the_items_are_eager_modes(xp):
    def scenario(static):
        compiled, box = static(history), Box()
        results = [compiled(xp.linspace(low, 1, 3), box) for low in (0.0, 5.0, -7.0)]
        return results, box.rows, box.rows[0] is results[-1][0][-1]

    check_compiles(scenario)


def test_a_numpy_row_has_memory_of_its_own():
    rows, _, _ = dy2st.to_static(history, full_graph=True)(np.ones(3), Box())
    assert all(row.flags.owndata and row.flags.writeable for row in rows)


@pytest.mark.parametrize("xp", [jnp, np])
def test_the_program_does_not_have_a_result_for_each_item(xp):
    graph = dy2st.to_static(history).jaxpr(xp.ones(3), Box())
    assert len(graph.out_avals) < 2 * STEPS


def test_under_the_callers_transformations():
    def losses(u):
        return [(u * step).sum() for step in range(STEPS)]

    def scenario(static):
        u, compiled = jnp.linspace(0, 1, 3), static(losses)
        slopes = jax.grad(lambda u: sum(compiled(u)[::7]))(u)
        return slopes, jax.jit(compiled)(u), jax.vmap(compiled)(jnp.stack([u, -u]))

    check_compiles(scenario)


def test_numbers_from_tuples_become_a_numpy_array_without_being_cut_apart():
    def columns(u):
        pairs = []
        for step in range(STEPS):
            u = 0.9 * u + step
            pairs.append((u[0], float(u[1])))
        firsts, seconds = zip(*pairs, strict=True)
        return np.array(firsts), np.array(seconds), np.array([firsts[0], float(firsts[1]), 1])

    inputs = [np.linspace(low, 1, 3, dtype=np.float32) for low in (0, 5)]
    check_compiles(lambda static: [*map(static(columns), inputs)])
    assert len(primitives(dy2st.to_static(columns), inputs[0])) < 2 * STEPS
