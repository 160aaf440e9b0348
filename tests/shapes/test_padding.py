import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dy2st.ir import jaxprs
from dy2st.ir.graph import Graph
from dy2st.ir.passes import padding
from dy2st.ir.primitives import bounded
from dy2st.ir.sizes.size import new_size

X = np.array([3.0, np.nan, 0.5, np.nan, 2.0], np.float32)
MASK = ~np.isnan(X)


def on_selection(function):
    def traced(x, mask):
        count = bounded.define(new_size(5, least=1), mask.sum())
        return [function(bounded.take_selected(x, mask, count))]

    return padding.padded(Graph.trace(traced, jax.typeof(X), jax.typeof(MASK)))


def test_a_selection_moves_no_data_until_positions_matter():
    def moves(function):
        names = {e.primitive.name for e in jaxprs.equations(on_selection(function).jaxpr)}
        return "gather" in names

    assert not moves(lambda x: jax.nn.softmax(jax.nn.relu(x)).std())
    assert moves(lambda x: x.cumsum().sum())


def test_second_derivatives_do_not_see_the_padding():
    def loss(x):
        matrix = jnp.outer(x, x) + jnp.eye(x.shape[0])
        return jnp.linalg.solve(matrix, jax.nn.softplus(x)).sum()

    graph = on_selection(loss)
    found = jax.jit(jax.hessian(lambda x: graph(x, MASK)[0]))(X)
    expected = np.zeros((5, 5))
    expected[np.ix_(MASK, MASK)] = jax.jit(jax.hessian(loss))(X[MASK])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_primitive_without_a_rule_is_named():
    with pytest.raises(padding.NoRule, match="fft"):
        on_selection(jnp.fft.fft)
