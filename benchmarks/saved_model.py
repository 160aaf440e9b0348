"""What a loaded model's warm call costs beside the static function's."""

import tempfile
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import dy2st
from benchmarks.timing import Row, fastest, micros

_LIMIT = 1.2


class Dense:
    def __init__(self, layers: int, width: int, checks: bool) -> None:
        keys = jax.random.split(jax.random.key(0), layers)
        self.weights = [jax.random.normal(key, (width, width)) / width**0.5 for key in keys]
        self.checks = checks

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.checks:
            assert x.max() < 100, f"too large: {x.max()}"
        for index, weight in enumerate(self.weights):
            x = dy2st.tap(jnp.tanh(x @ weight), f"layer{index}")
        return x


def _row(name: str, layers: int, width: int, batch: int, checks: bool = False) -> Row:
    net, x = Dense(layers, width, checks), jnp.ones((batch, width))
    static = dy2st.to_static(net, full_graph=True)
    with tempfile.TemporaryDirectory() as folder:
        dy2st.save(net, folder, [dy2st.InputSpec([None, width])], platforms="cpu")
        loaded = dy2st.load(folder)
    assert jnp.allclose(loaded(x), static(x), atol=1e-5)
    ours, theirs = fastest(lambda: loaded(x), lambda: static(x), repeats=10)
    measure = f"Loaded model, {name}"
    return Row(measure, "static function", ours / theirs, _LIMIT, micros(ours, theirs))


def rows() -> Iterator[Row]:
    yield _row("1 layer of 8", 1, 8, 1)
    yield _row("1 layer of 8, with an assert", 1, 8, 1, checks=True)
    yield _row("50 layers of 8", 50, 8, 1)
    yield _row("6 layers of 256, batch 64", 6, 256, 64)
