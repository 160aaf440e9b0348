"""Python's numbers keep their widths in a saved model, without `jax_enable_x64`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st import ConversionError, InputSpec, LoadError

COUNT = InputSpec([], "int32")


def factorial(n):
    product, chance = 1, 1.0
    for i in range(1, n + 1):
        product, chance = product * i, chance * 1e-9
    return product, chance, product > 100


def test_results_are_exact_python_numbers_and_overflow_is_an_error(round_trip):
    model = round_trip(factorial, COUNT)
    for n in (3, 15, 20):
        assert repr(model(n)) == repr(factorial(n))
    assert model(3)[0].item() == 6 and model(3)[2] is False
    with pytest.raises(ConversionError, match="more than 64 bits"):
        model(21)
    assert jax.jit(model)(5)[0] == 120
    with pytest.raises(Exception, match="overflows the 32 bits"):
        jax.block_until_ready(jax.jit(model)(15))


def test_a_gradient_beside_a_python_float(round_trip):
    def scaled(x):
        size = float(x.sum()) / 3
        return (x * x * size).sum(), size

    model, x = round_trip(scaled, InputSpec([None])), jnp.array([1.0, 3.0])
    assert model(x)[1] == 4 / 3
    slopes = [jax.grad(lambda x, f=f: f(x)[0])(x) for f in (model, dy2st.to_static(scaled))]
    np.testing.assert_allclose(*slopes, rtol=1e-6)


class Meter:
    def __init__(self):
        self.tokens, self.time, self.calls = 2**31 - 2, 1.7e9, 0

    def __call__(self, n):
        self.calls += 1
        self.tokens, self.time = self.tokens * int(n), self.time + 0.001
        return self.tokens, self.time, self.calls


def test_state_is_exact_and_an_overflow_changes_none_of_it(round_trip):
    model, eager = round_trip(Meter(), COUNT, stateful=True), Meter()
    for n in (2, 1000, 3):
        assert model(n) == eager(n)
    with pytest.raises(ConversionError, match="more than 64 bits"):
        model(2**30)
    assert model(1) == eager(1)


def test_a_device_without_float64_is_refused(tmp_path, monkeypatch):
    dy2st.save(factorial, tmp_path, [COUNT], "cpu")
    monkeypatch.setattr("dy2st.ir.widths.has_float64", lambda: False)
    with pytest.raises(LoadError, match="computes in float64"):
        dy2st.load(tmp_path)


def test_a_key_is_a_result(round_trip):
    model, key = round_trip(lambda key: jax.random.split(key), jax.random.key(0)), jax.random.key(4)
    assert (model(key) == jax.random.split(key)).all()
