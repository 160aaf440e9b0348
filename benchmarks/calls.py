"""What a call costs beside the program that it runs."""

import itertools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import dy2st
from benchmarks.timing import Row, fastest, micros

X = jnp.ones(4)
_REPEATS = 20


class Layer:
    def __init__(self) -> None:
        self.w, self.b = jnp.ones(4), jnp.zeros(4)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.w + self.b


class Plain:
    def __init__(self, arrays: int) -> None:
        self.layers = [Layer() for _ in range(arrays // 2)]

    @dy2st.to_static(full_graph=True)
    def forward(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = layer(x)
        return x

    @dy2st.to_static(full_graph=True)
    def first_layer(self, x: jax.Array) -> jax.Array:
        return self.layers[0](x)


class NnxLayer(nnx.Module):
    def __init__(self) -> None:
        self.w, self.b = nnx.Param(jnp.ones(4)), nnx.Param(jnp.zeros(4))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.w[...] + self.b[...]


class NnxModel(nnx.Module):
    def __init__(self, layers: list[nnx.Module]) -> None:
        self.layers = nnx.List(layers)

    @dy2st.to_static(full_graph=True)
    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = layer(x)
        return x


@jax.jit
def _scale_all(layers: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = x * layer["w"] + layer["b"]
    return x


@jax.jit
def _multiply_all(layers: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = x @ layer["w"] + layer["b"]
    return x


def _ratio(measure: str, baseline: str, limit: float, ours: Any, theirs: Any) -> Row:
    ours(), theirs()
    times = fastest(ours, theirs, repeats=_REPEATS)
    return Row(measure, baseline, times[0] / times[1], limit, micros(*times))


def _plain(arrays: int, limit: float) -> Row:
    model = Plain(arrays)
    tree = [{"w": layer.w, "b": layer.b} for layer in model.layers]
    calls = (lambda: model.forward(X)), (lambda: _scale_all(tree, X))
    return _ratio(f"Call, plain model, {arrays} arrays", "jax.jit on a pytree", limit, *calls)


def _nnx(arrays: int, limit: float) -> Row:
    model = NnxModel([NnxLayer() for _ in range(arrays // 2)])
    tree = [{"w": layer.w[...], "b": layer.b[...]} for layer in model.layers]
    calls = (lambda: model(X)), (lambda: _scale_all(tree, X))
    return _ratio(f"Call, NNX model, {arrays} arrays", "jax.jit on a pytree", limit, *calls)


def _linear_layers(arrays: int) -> tuple[NnxModel, list[dict[str, jax.Array]]]:
    model = NnxModel([nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(arrays // 2)])
    return model, [{"w": layer.kernel[...], "b": layer.bias[...]} for layer in model.layers]


def _nnx_linear(arrays: int, limit: float) -> Row:
    """Flax's own layers have settings, all of which are guarded."""
    model, tree = _linear_layers(arrays)
    calls = (lambda: model(X)), (lambda: _multiply_all(tree, X))
    return _ratio(f"Call, nnx.Linear layers, {arrays} arrays", "jax.jit on a pytree", limit, *calls)


def _nnx_linear_changing(arrays: int) -> Row:
    """With a new array on each call, as in training, no stack of them can be kept."""
    model, tree = _linear_layers(arrays)
    bias, values = model.layers[0].bias, itertools.cycle([jnp.zeros(4), jnp.ones(4)])

    def ours() -> jax.Array:
        bias.set_raw_value(next(values))
        return model(X)

    measure = f"Call, nnx.Linear layers, {arrays} arrays that change"
    return _ratio(measure, "jax.jit on a pytree", 1.4, ours, lambda: _multiply_all(tree, X))


def _training_step() -> Row:
    def step(model: Any, optimizer: Any, x: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def runner(function: Any) -> Any:
        rngs, x = nnx.Rngs(0), jnp.ones((8, 16))
        hidden = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        model = nnx.Sequential(*hidden, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(16, 1, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        return lambda: function(model, optimizer, x)

    calls = runner(dy2st.to_static(step, full_graph=True)), runner(nnx.jit(step))
    return _ratio("NNX training step", "nnx.jit", 1 / 3, *calls)


def _translation_off() -> Iterator[Row]:
    class Model:
        def plain(self, x: Any) -> Any:
            return x

        static = dy2st.to_static(plain)

    model, function, static = Model(), Model.plain, Model.static
    pairs = {
        "function": ((lambda: static(model, X)), (lambda: function(model, X))),
        "method": ((lambda: model.static(X)), (lambda: model.plain(X))),
    }
    with dy2st.enable_to_static_guard(False):
        for kind, calls in pairs.items():
            ours, theirs = fastest(*calls, repeats=2000)
            yield Row(f"Translation off, {kind}: µs more", "undecorated", (ours - theirs) * 1e6, 1)


def _import() -> Row:
    code = (
        "from time import perf_counter as now\n"
        "a = now(); import jax; b = now(); import dy2st; print(b - a, now() - b)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(5)]
    theirs, ours = (min(map(float, column)) for column in zip(*runs, strict=True))
    return Row("import dy2st", "import jax", ours / theirs, 0.15, f"{ours * 1e3:.0f} ms")


def rows() -> Iterator[Row]:
    yield from map(_plain, (4, 100, 1000), (1.5, 1.2, 1.2))
    yield from map(_nnx, (4, 100, 1000), (2, 1.6, 1.6))
    yield from map(_nnx_linear, (4, 100, 1000), (2, 1.4, 1.4))
    yield from map(_nnx_linear_changing, (100, 1000))
    large, small = Plain(1000), Plain(4)
    calls = (lambda: large.first_layer(X)), (lambda: small.first_layer(X))
    yield _ratio("Call that reads 2 of 1000 arrays", "2 of 4 arrays", 1.2, *calls)
    yield _training_step()
    yield from _translation_off()
    yield _import()
