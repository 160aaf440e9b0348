"""Under a gradient, what each trip reads by its index is a row of the scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.ir import jaxprs, passes
from tests.modes import assert_same

X = jnp.asarray(np.random.default_rng(0).uniform(0.1, 1, (40, 20, 3)), np.float32)


def recurrence(read):
    def loss(x):
        state = jnp.float32(0)
        for t in range(20):
            state = jnp.tanh(state + (read(x, t) ** 2).mean() * (t + 1) / 99)
        return state

    return loss


def reads_in_loops(function):
    static = dy2st.to_static(function, full_graph=True)
    for x in (X, X[::-1]):
        want = jax.value_and_grad(function)(x)
        assert_same(want, jax.value_and_grad(static)(x), atol=1e-7, rtol=1e-4)
        inner = dy2st.to_static(jax.value_and_grad(function), full_graph=True)
        assert_same(want, inner(x), atol=1e-7, rtol=1e-4)
    scans = [
        e for e in passes.finished(static._cache.jaxprs()[0]).eqns if "scan" in str(e.primitive)
    ]
    body = [e for scan in scans for e in jaxprs.equations(scan.params["jaxpr"].jaxpr)]
    assert body
    return sum(e.primitive.name == "dynamic_slice" and e.invars[0].aval == X.aval for e in body)


@pytest.mark.parametrize(
    "read, left",
    [
        (lambda x, t: x[t], 0),
        (lambda x, t: x[:, t], 0),
        (lambda x, t: x[t + 3, 1] * x[t + 2, 4], 0),
        (lambda x, t: x[25 - t], 0),
        (lambda x, t: x[2 * t : 2 * t + 2], 0),
        (lambda x, t: x[38 - 2 * t : 40 - 2 * t] * jnp.arange(2)[:, None, None], 0),
        (lambda x, t: x[t] + x.mean(), 0),
        (lambda x, t: x[t] + x[t, t], 1),
        (lambda x, t: x[t - 1], 1),
        (lambda x, t: x[t + 30], 1),
        (lambda x, t: x[t : t + 2], 1),
    ],
)
def test_only_windows_that_follow_one_another_are_rows(read, left):
    assert reads_in_loops(recurrence(read)) == left


def test_rows_may_be_batched():
    loss, both = recurrence(lambda x, t: x[:, t] * x[t + 1, :1]), jnp.stack([X, X / 2])
    static = dy2st.to_static(loss, full_graph=True)
    assert_same(jax.vmap(jax.grad(loss))(both), jax.vmap(jax.grad(static))(both), atol=1e-7)


def test_a_nest_reads_rows_of_rows():
    def loss(x):
        state = jnp.float32(0)
        for i in range(16):
            for j in range(16):
                state = jnp.tanh(state + x[i, j].sum() / 999)
        return state

    assert reads_in_loops(loss) == 0


def test_a_row_that_the_result_drops_puts_no_nan_into_the_gradient():
    def loss(x):
        for t in range(40):
            last = jnp.sqrt(x[t]).sum()
        return last

    x = X.at[:39].set(0)
    assert_same(jax.grad(loss)(x), jax.grad(dy2st.to_static(loss, full_graph=True))(x))


@pytest.mark.parametrize("count", [0, 13, 40])
def test_a_branch_stores_no_copy_of_its_weights_for_each_trip(count):
    def loss(w, count):
        state = jnp.ones(20)
        for t in range(40):
            if t < count:  # Past the count, the root is NaN.
                state = jnp.tanh(w @ state + jnp.sqrt(count - t - 0.5 + w[0, 0] / 9))
        return state.sum()

    args, static = (X[:20, :, 0] / 9, jnp.array(count)), dy2st.to_static(loss, full_graph=True)
    assert_same(jax.grad(loss)(*args), jax.grad(static)(*args), atol=1e-7, rtol=1e-3)
    whole = jax.make_jaxpr(jax.grad(static))(*args).jaxpr
    sizes = [jaxprs.size_of(var) for e in jaxprs.equations(whole) for var in e.outvars]
    assert max(sizes) < 40 * 20 * 20
