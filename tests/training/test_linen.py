import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

import dy2st
from dy2st.training import storage
from tests.training.tiny import EVEN, LOSS, X, Y, assert_same_state, prepared


class Net(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(5, use_bias=False)(x))
        self.sow("losses", "size", abs(x).mean())
        x = nn.Dropout(self.rate, deterministic=not train)(x)
        return nn.Dense(3)(x / 2 if abs(x).max() > 2 else x)


def variables():
    return Net().init(jax.random.key(3), X, False)


@pytest.fixture(scope="module")
def trained_by_hand():
    state, optimizer = variables(), optax.sgd(0.1, momentum=0.9)
    momentum = optimizer.init(state["params"])
    for rows in (slice(8), slice(8, 16)):

        def loss(params, rows=rows, state=state):
            y, new = Net().apply(state | {"params": params}, X[rows], True, mutable="batch_stats")
            return LOSS(y, Y[rows]).mean(), new

        gradients, new = jax.grad(loss, has_aux=True)(state["params"])
        updates, momentum = optimizer.update(gradients, momentum)
        state |= new | {"params": optax.apply_updates(state["params"], updates)}
    return state


def test_a_bound_module_trains_as_by_hand(mode, trained_by_hand, tmp_path):
    model = prepared(Net().bind(variables()))
    model.fit(EVEN, batch_size=8, shuffle=False, verbose=0)
    got, want = (
        traverse_util.flatten_dict(v, sep=".") for v in (model.network.variables, trained_by_hand)
    )
    assert_same_state(got, want, atol=1e-5)
    assert len(model.parameters()) == 5 and "params.Dense_0.kernel" in model.state_dict()
    expected = Net().apply(trained_by_hand, X, False)
    np.testing.assert_allclose(model.predict_batch(X)[0], expected, atol=1e-5)
    model.save(tmp_path, training=False)
    np.testing.assert_allclose(dy2st.load(tmp_path)(X), expected, atol=1e-5)


def test_an_unbound_module_is_initialized_from_the_specs():
    static, eager = prepared(Net(0.5), optax.sgd(0.0)), prepared(Net(0.5), optax.sgd(0.0))
    losses = [static.train_batch(X[:8], Y[:8]) for _ in range(2)]
    with dy2st.enable_to_static_guard(False):
        assert [eager.train_batch(X[:8], Y[:8]) for _ in range(2)] == pytest.approx(losses, 1e-5)
    assert losses[0] != losses[1]  # Each step has its own dropout.
    with pytest.raises(ValueError, match=r"module\.bind\(variables\), or give Model input specs"):
        dy2st.Model(Net())


def test_setup_frozen_variables_and_a_mode_that_is_a_field(mode):
    class Scaled(nn.Module):
        training: bool

        def setup(self):
            self.dense = nn.Dense(3)

        def __call__(self, x):
            return self.dense(x) * (1 if self.training else 2)

    first = nn.FrozenDict(Scaled(True).init(jax.random.key(0), X))
    plain = float(Scaled(True).apply(first, X).mean())
    model = prepared(Scaled(False).bind(first), loss=lambda outputs, _: outputs.mean())
    assert model.eval_batch(X, Y) == pytest.approx(2 * plain, 1e-5)
    assert model.train_batch(X, Y) == pytest.approx(plain, 1e-5)
    assert model.network(X).mean() < 2 * plain


def test_the_names_of_release_0_1_still_load(tmp_path):
    first, second = prepared(nn.Dense(3)), prepared(nn.Dense(3))
    with dy2st.enable_to_static_guard(False):
        first.train_batch(X, Y)
        first.save(tmp_path)
        arrays, facts = storage.read(tmp_path)
        old = {n.replace("params.", "_parent_ref._variables.params."): a for n, a in arrays.items()}
        storage.write(tmp_path, old, facts)
        second.load(tmp_path)
        for model in (first, second):
            model.train_batch(X, Y)
    assert_same_state(first, second)
