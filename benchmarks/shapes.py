"""Inputs of many lengths against `jax.jit`, and masked losses against their `where` forms."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import dy2st
from benchmarks.timing import Row, fastest, micros

_WIDTH, _LAYERS, _IGNORED = 64, 2, -100


class Encoder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def each(make: Callable[[], nnx.Module]) -> Any:
            return nnx.List([make() for _ in range(_LAYERS)])

        self.attentions = each(lambda: nnx.MultiHeadAttention(4, _WIDTH, decode=False, rngs=rngs))
        self.norms = each(lambda: nnx.LayerNorm(_WIDTH, rngs=rngs))
        self.mixers = each(lambda: nnx.Linear(_WIDTH, _WIDTH, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        for attention, norm, mixer in zip(self.attentions, self.norms, self.mixers, strict=True):
            x = norm(x + attention(x))
            x = x + jax.nn.gelu(mixer(x))
        return x.mean(0)


def _many_lengths() -> Iterator[Row]:
    draw, encoder = np.random.default_rng(0), Encoder(nnx.Rngs(0))
    lengths = draw.choice(np.arange(3, 241), 60, replace=False)
    inputs = [jax.device_put(draw.normal(size=(n, _WIDTH)).astype(np.float32)) for n in lengths]
    static, jitted = dy2st.to_static(encoder, full_graph=True), jax.jit(Encoder.__call__)
    times, results = [], []
    for function in (static, lambda x: jitted(encoder, x)):
        jax.clear_caches()
        start = time.perf_counter()
        results.append(jax.block_until_ready([function(x) for x in inputs]))
        times.append(time.perf_counter() - start)
    np.testing.assert_allclose(*results, atol=1e-4)
    yield Row("Encoder at 60 lengths, programs", "", static.trace_count, 10)
    detail = f"{times[0]:.1f} / {times[1]:.1f} s"
    yield Row(
        "Encoder at 60 lengths, with compiling", "jax.jit", times[0] / times[1], 1 / 3, detail
    )


def squared_error(errors: jax.Array, labels: jax.Array) -> jax.Array:
    return (errors[labels != _IGNORED] ** 2).mean()


def squared_error_by_hand(errors: jax.Array, labels: jax.Array) -> jax.Array:
    mask = labels != _IGNORED
    return jnp.where(mask[:, None], errors**2, 0).sum() / (mask.sum() * errors.shape[1])


def cross_entropy(logits: jax.Array, labels: jax.Array) -> Any:
    mask = labels != _IGNORED
    return optax.softmax_cross_entropy_with_integer_labels(logits[mask], labels[mask]).mean()


def cross_entropy_by_hand(logits: jax.Array, labels: jax.Array) -> Any:
    mask = labels != _IGNORED
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(mask, labels, 0))
    return jnp.where(mask, losses, 0).sum() / mask.sum()


def _masked_losses() -> Iterator[Row]:
    draw = np.random.default_rng(0)
    logits = jnp.asarray(draw.normal(size=(4096, 256)), jnp.float32)
    labels = jnp.asarray(np.where(draw.random(4096) < 0.3, _IGNORED, draw.integers(0, 256, 4096)))
    pairs = (squared_error, squared_error_by_hand), (cross_entropy, cross_entropy_by_hand)
    for masked, by_hand in pairs:
        for suffix, wrap in (("", lambda f: f), (", gradient", jax.grad)):
            ours, theirs = dy2st.to_static(wrap(masked), full_graph=True), jax.jit(wrap(by_hand))
            np.testing.assert_allclose(ours(logits, labels), theirs(logits, labels), 1e-4, 1e-7)
            a, b = fastest(*(functools.partial(f, logits, labels) for f in (ours, theirs)))
            name = f"Masked {masked.__name__.replace('_', ' ')}{suffix}"
            yield Row(name, "by hand", a / b, 1.2, micros(a, b))


def rows() -> Iterator[Row]:
    yield from _masked_losses()
    yield from _many_lengths()
