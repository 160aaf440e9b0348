"""A loss that returns `(loss, extras)`."""

import numpy as np
import optax
import pytest

from tests.training.tiny import LOSS, Linear, X, Y, assert_same_state, prepared


def loss(outputs, labels):
    errors, size = LOSS(outputs, labels), (outputs**2).mean()
    return errors + size, {"error": errors, "sizes": {"square": size}, "one": 1}


@pytest.mark.parametrize("steps", [1, 2])
def test_extras_are_logged_as_means_over_all_examples(mode, steps):
    model = prepared(optimizer=optax.sgd(0.0), loss=loss)
    logs = model.fit((X, Y), (X, Y), batch_size=8, steps_per_loop=steps, verbose=0)
    outputs = Linear().forward(X)
    for name, mean in {
        "error": LOSS(outputs, Y).mean(),
        "sizes.square": (outputs**2).mean(),
    }.items():
        np.testing.assert_allclose(logs[name] + logs[f"eval_{name}"], mean, rtol=1e-5)
    assert logs["one"] == [1] and logs["loss"] > logs["error"]


def test_they_do_not_change_the_step():
    with_extras, plain = prepared(loss=loss), prepared(loss=lambda *pair: loss(*pair)[0])
    assert with_extras.train_batch(X, Y) == pytest.approx(plain.train_batch(X, Y))
    assert_same_state(with_extras, plain, atol=1e-7)


@pytest.mark.parametrize(
    "extras, error, text",
    [
        ({"acc": 1}, ValueError, "a metric and the loss both report 'acc'"),
        ({"loss": 1}, ValueError, "named 'loss'"),
        ({"note": "high"}, TypeError, "'note' must be a number or an array"),
        (1.0, TypeError, "a dict of extras"),
    ],
)
def test_bad_extras_are_named(extras, error, text):
    with pytest.raises(error, match=text):
        prepared(loss=lambda outputs, _: (outputs.sum(), extras)).evaluate((X, Y), 20, verbose=0)
