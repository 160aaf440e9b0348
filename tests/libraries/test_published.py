"""Published packages that dy2st has no record of."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import compiles, falls_back

os.environ["KERAS_BACKEND"] = "jax"
X = jnp.sin(jnp.arange(6.0)).reshape(2, 3)


def test_diffrax_with_a_field_that_branches():
    diffrax = pytest.importorskip("diffrax")

    def field(t, y, rate):
        return -rate if y > 0.5 else 0.0 * y

    @dy2st.to_static(full_graph=True)
    def solve(rate):
        term = diffrax.ODETerm(field)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, rate).ys[0]

    # Two steps of a quarter bring it under a half.
    np.testing.assert_allclose(jax.value_and_grad(solve)(jnp.array(1.25)), (0.375, -0.5))


@compiles
def test_optimistix_and_its_gradient(static):
    optimistix = pytest.importorskip("optimistix")
    solver = optimistix.Newton(1e-5, 1e-5)

    def root(a):
        return optimistix.root_find(lambda y, a: y**3 - a, solver, jnp.array(1.0), a).value

    return static(jax.value_and_grad(root))(jnp.array(8.0))


def applied(static, model):
    haiku = pytest.importorskip("haiku")
    net = haiku.transform(lambda x: model(haiku, x).sum())
    params = net.init(jax.random.key(0), X)
    f = static(jax.value_and_grad(lambda params, x: net.apply(params, jax.random.key(1), x)))
    return f(params, X), f(params, -X)


@compiles
def test_haiku_names_its_layers_and_draws_keys_by_the_path_taken(static):
    def model(haiku, x):
        if x.sum() > 0:
            x = haiku.Linear(3)(x + jax.random.normal(haiku.next_rng_key()))
        else:
            x = haiku.Linear(3)(-x) * 2
        return haiku.Linear(2)(x) * jax.random.normal(haiku.next_rng_key())

    return applied(static, model)


@falls_back
def test_a_haiku_name_that_depends_on_the_path(static):
    return applied(static, lambda hk, x: hk.Linear(3)(hk.Linear(3)(x) if x.sum() > 0 else x))


@compiles
def test_keras_statistics_weights_and_gradient(static):
    keras = pytest.importorskip("keras")
    dense = keras.layers.Dense(2, kernel_initializer="ones")
    net = keras.Sequential([keras.Input([3]), keras.layers.BatchNormalization(), dense])
    f = static(lambda x: net(x, training=True) if x.sum() > 0 else net(x))
    results = [f(X), f(-X)]
    dense.kernel.assign(X.T)
    results += [f(X), jax.grad(static(lambda x: net(x).sum()))(X)]
    return results, [variable.value for variable in net.variables]
