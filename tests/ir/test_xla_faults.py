"""Programs to which `jax.jit` gives other values than eager mode does, with JAX 0.10."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dy2st
from tests.modes import check_compiles, primitives

TENS = jnp.arange(9) * 10
POINTS = np.random.default_rng(0).normal(size=(40_000, 3))
ONE_NAN = np.where(np.arange(90_000) == 35_000, np.nan, 1.0).reshape(300, 300)


def pooled_after_a_crop(x):
    cropped = lax.pad(x, 0, [(0, 0, 1), (-1, 0, 0)])
    return lax.reduce_window(cropped, 0, lax.add, (1, 2), (1, 1), ((0, 0), (1, 0)))


def row_maxima(x):
    maxima = jnp.zeros(len(x))
    for i in range(len(x)):
        maxima = maxima.at[i].set(jnp.tanh(x[i]).max())
    return maxima


def lengths(points, turn):
    return ((turn @ points.T) ** 2).sum(0)


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda x, by, i: jnp.roll(x, by)[i], (TENS, jnp.array(4), jnp.array(12))),
        (lambda x, at, i: lax.dynamic_slice(x, [at], [4])[i], (TENS, jnp.array(8), jnp.array(0))),
        (lambda x, at: jax.jit(lambda y: y[at])(jnp.roll(x, at)), (TENS, jnp.array(11))),
        (pooled_after_a_crop, (jnp.array([[669, -763]]),)),
        (lambda x: (jnp.log(jnp.exp(x)), jnp.sqrt(x * x)), (jnp.array([89.0, -200.0, 1e30]),)),
        (lambda x: (x.max(), x.min(0), x.argmin(), np.maximum(x, 0).sum()), (ONE_NAN,)),
        (lambda x: (jnp.maximum(x.sum(1), 0), (jax.nn.relu(x) ** 2).mean()), (jnp.array(ONE_NAN),)),
        (row_maxima, (jnp.array(ONE_NAN),)),
        (lengths, (POINTS, np.eye(3) * 2)),
        (lengths, (jnp.array(POINTS), jnp.eye(3) * 2)),
    ],
)
def test_they_give_eager_modes_values(function, args):
    check_compiles(lambda static: static(function)(*args))


def shifted(x, axis=1):
    return np.exp(x - x.max(axis, keepdims=True))


@pytest.mark.parametrize(
    "function, sums",
    [
        (lambda x: (e := shifted(x)) / e.sum(1, keepdims=True), 1),
        (lambda x: np.log(shifted(x, 0).sum(0)), 1),
        (shifted, None),
        (lambda x: (e := shifted(x)) / e.sum(0, keepdims=True), None),
        (lambda x: (e := shifted(x)) / e.sum(1), None),
        (lambda x: np.exp(x - x.max(1)).sum(1), None),
    ],
)
def test_a_softmax_needs_no_search_for_nans(function, sums):
    check_compiles(lambda static: static(function)(ONE_NAN))
    if sums:
        assert primitives(dy2st.to_static(function), ONE_NAN).count("reduce_sum") == sums


def test_keeping_nans_leaves_gradients_as_they_are():
    def loss(x):
        return (jnp.maximum(x, 0) ** 2).mean() + x.max() + jnp.minimum(x, 0.5).min(0).sum()

    check_compiles(lambda static: jax.grad(static(loss))(jnp.array(POINTS[:2000]).round(1)))


@pytest.mark.parametrize("make", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_wrap_and_casts_round_beside_a_long_reduction(make, dtype):
    def measures(a, b, x):
        errors = [abs(x.astype(kind) - x).mean() for kind in (a.dtype, np.float32)]
        errors.append(abs(jnp.asarray(x).astype(jnp.bfloat16) - jnp.asarray(x)).mean())
        means = ((a - b) ** 2).mean(), (a // 10 * 10).mean(), (-a).mean(), a.astype(np.int8).mean()
        return *errors, *means, (a + b).max(0), a.sum(0, dtype=a.dtype)

    rng = np.random.default_rng(0)
    args = *rng.integers(0, 256, (2, 80, 80)).astype(dtype), rng.uniform(0, 120, (80, 80))
    check_compiles(lambda static: static(measures)(*map(make, args)))


@pytest.mark.parametrize("matrix", [[[1, 2], [3, 6]], [[1, 5], [3, 15]], [[1, 2], [3, 7]]])
def test_a_small_singular_matrix_is_found_in_a_loop(matrix):
    def solved(matrices):
        x, failures = np.ones(2), 0
        for one in matrices:
            try:
                x = np.tanh(np.linalg.solve(one, x))
            except np.linalg.LinAlgError:
                failures += 1
        return x, failures

    check_compiles(lambda static: static(solved)(np.array([matrix] * 20, float)))
