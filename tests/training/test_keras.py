import os

import numpy as np
import optax
import pytest

import dy2st
from tests.training.tiny import EVEN, X, Y, assert_same_state, prepared

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
layers = keras.layers


def network():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input([4]),
            layers.Dense(6, trainable=False),
            layers.BatchNormalization(),
            layers.Dropout(0.25, seed=1),
            layers.Dense(3, kernel_regularizer="l2", kernel_constraint="non_neg"),
        ]
    )


def cross_entropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture(scope="module")
def trained_by_keras():
    model = network()
    model.compile(keras.optimizers.SGD(0.1), cross_entropy(), metrics=["accuracy"])
    return model, model.fit(*EVEN, batch_size=8, shuffle=False, verbose=0).history


def test_it_trains_as_in_keras(mode, trained_by_keras, tmp_path):
    (theirs, logs), ours = trained_by_keras, network()
    accuracy = {"accuracy": keras.metrics.sparse_categorical_accuracy}
    model = prepared(ours, optax.sgd(0.1), loss=cross_entropy(), metrics=accuracy)
    history = model.fit(EVEN, batch_size=8, shuffle=False, verbose=0)
    assert history == {name: pytest.approx(values, 1e-5) for name, values in logs.items()}
    for got, want in zip(ours.variables, theirs.variables, strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-5, err_msg=got.path)
    assert len(model.parameters()) == 4
    np.testing.assert_allclose(model.predict_batch(X)[0], theirs(X), atol=1e-5)
    model.save(tmp_path / "checkpoint")
    other = prepared(network(), optax.sgd(0.1))
    other.load(tmp_path / "checkpoint")
    assert_same_state(other, model)
    model.save(tmp_path / "net", training=False)
    np.testing.assert_allclose(dy2st.load(tmp_path / "net")(X), theirs(X), atol=1e-5)


def test_named_inputs_are_matched_by_name():
    inputs = {"b": keras.Input([4], name="b"), "a": keras.Input([4], name="a")}
    net = keras.Model(inputs, layers.Dense(3)(inputs["a"] - 2 * inputs["b"]))
    model = dy2st.Model(net, [dy2st.InputSpec([None, 4], name=name) for name in "ba"])
    expected = net({"b": X, "a": X + 1})
    np.testing.assert_allclose(model.predict_batch([X, X + 1])[0], expected, atol=1e-5)


class Halving(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, kernel_initializer=keras.initializers.GlorotNormal(0))

    def call(self, x):
        return self.dense(x / 2 if abs(x).max() > 2 else x)


def test_a_subclass_is_built_from_the_specs_and_may_branch():
    static, eager = prepared(Halving()), prepared(Halving())
    for x in (X, X / 9):
        static.train_batch(x, Y)
        with dy2st.enable_to_static_guard(False):
            eager.train_batch(x, Y)
    assert_same_state(static, eager, atol=1e-6)


def test_what_would_not_do_what_it_says_is_refused():
    with pytest.raises(ValueError, match="no weights yet"):
        dy2st.Model(Halving())
    with pytest.raises(ValueError, match=r"set_global_policy\('mixed_bfloat16'\)"):
        prepared(network(), precision="mixed_bfloat16")
    with pytest.raises(TypeError, match="keeps its own state"):
        prepared(network(), metrics=keras.metrics.Accuracy())
