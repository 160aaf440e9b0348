"""Updates that move an array's own items, which XLA's fusion on the CPU can get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dy2st
from tests.generated import moves
from tests.modes import compiles, primitives

FLAT = jnp.arange(1.0, 202.0)


def reverse_a_row(flat):
    x = jnp.sort(flat).reshape(-1, 3)
    return x.at[0].set(x[0][::-1])


def shift(x):
    x = x.reshape(-1, 1, 1) + 1
    return lax.dynamic_update_slice(x, x[:-1], (1, 0, 0)).reshape(1, -1, 1)


@jax.jit
def put_first(x, row):
    return x.at[0].set(row)


def through_a_call(flat):
    x = jnp.sort(flat).reshape(-1, 3)
    return put_first(x, x[0][::-1])


@compiles
def test_each_item_is_read_before_it_is_overwritten(static):
    return [static(function)(FLAT) for function in (reverse_a_row, shift, through_a_call)]


@compiles
def test_under_the_callers_transformations(static):
    f = static(reverse_a_row)
    weights = FLAT.reshape(-1, 3)
    return jax.grad(lambda x: (f(x) ** 2 * weights).sum())(FLAT), jax.vmap(f)(FLAT[None])


@pytest.mark.parametrize("batch", [1, None])
def test_in_a_saved_model(tmp_path, batch):
    def model(x):
        return reverse_a_row(x.sum(0))

    spec = dy2st.InputSpec([batch, len(FLAT)])
    dy2st.save(dy2st.to_static(model), tmp_path / "model", input_spec=[spec])
    np.testing.assert_array_equal(dy2st.load(tmp_path / "model")(FLAT[None]), model(FLAT[None]))


@pytest.mark.parametrize("seed", [26, 58, 84, 106])
def test_drawn_programs_that_xla_would_get_wrong(seed):
    assert not moves.difference(seed)


def test_an_update_from_elsewhere_or_from_its_own_place_needs_no_fence():
    @dy2st.to_static
    def f(x, y, i):
        return x.at[i].set(y[i][::-1]).at[i + 1].add(y[0]).at[0, 0].set(x[1, 1])

    assert "dy2st_fence" not in primitives(f, jnp.ones((4, 3)), jnp.ones((4, 3)), jnp.array(1))
