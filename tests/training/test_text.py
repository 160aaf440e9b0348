"""A text classifier whose batches are as long as their longest text."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import dy2st
from tests.training.tiny import LOSS, assert_same_state

WORDS, WIDTH = 12, 8


class Classifier(nnx.Module):
    """Its mean counts every position, so padding that leaked would change the weights."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.out = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, words):
        x = self.embed(words)
        scores = jnp.where(words[:, None] > 0, x @ x.mT, -1e9)
        return self.out((jax.nn.softmax(scores) @ x + x).mean(1))


def batches(lengths):
    random = np.random.default_rng(0)
    for length in lengths:
        words = random.integers(1, WORDS, (4, length), np.int32)
        words[0, length // 2 + 1 :] = 0
        yield words, (words[:, 0] % 2)


def trained(data):
    model = dy2st.Model(Classifier(), dy2st.InputSpec([None, None], "int32", "words"))
    model.prepare(optax.sgd(0.3, momentum=0.9), LOSS, dy2st.Accuracy())
    return model, model.fit(data, verbose=0)


def test_both_modes_reach_the_same_weights(full_precision):
    data = list(batches([3, 7, 5, 7, 3, 5]))
    static, history = trained(data)
    with dy2st.enable_to_static_guard(False):
        eager, expected = trained(data)
    assert_same_state(static, eager, atol=1e-5)
    np.testing.assert_allclose(
        history["loss"] + history["acc"], expected["loss"] + expected["acc"], 1e-5
    )
    assert "bounded" in static.explain()


def test_many_lengths_build_few_programs():
    model, _ = trained(batches(np.random.default_rng(1).permutation(range(3, 43))))
    assert model._engine.steps.train.trace_count <= 6
