"""examples/generate.py against eager mode and against a hand-written `lax.while_loop`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import dy2st
from benchmarks.timing import Row, seconds
from examples import generate

_PROMPT = [464, 1266, 835, 284, 2193, 546, 262, 995, 318]
_TOKENS, _ROUNDS = 64, 7
_LAYERS = ("norm1", "norm2", "qkv", "out", "up", "down")


def parameters(model: generate.GPT2) -> dict[str, Any]:
    blocks = [
        {name: (getattr(block, name).weight, getattr(block, name).bias) for name in _LAYERS}
        for block in model.blocks
    ]
    norm = model.norm.weight, model.norm.bias
    return {"embed": model.embeddings, "places": model.places, "blocks": blocks, "norm": norm}


def by_hand(model: generate.GPT2, limit: int, params: Any, prompt: jax.Array) -> Any:
    """Greedy decoding. Returns a buffer and how much of it is filled."""
    heads, context = model.blocks[0].heads, model.context
    size = model.blocks[0].width // heads

    def norm(x: Any, weight: Any, bias: Any) -> Any:
        x = x - x.mean(-1, keepdims=True)
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + model.norm.epsilon) * weight + bias

    def dense(x: Any, weight: Any, bias: Any) -> Any:
        return x @ weight + bias

    def forward(tokens: Any, start: Any, caches: list[Any]) -> tuple[Any, list[Any]]:
        positions, updated = start + jnp.arange(len(tokens)), []
        x = params["embed"][tokens] + params["places"][positions]
        for p, (keys, values) in zip(params["blocks"], caches, strict=True):
            qkv = dense(norm(x, *p["norm1"]), *p["qkv"]).reshape(-1, 3, heads, size)
            keys = lax.dynamic_update_slice_in_dim(keys, qkv[:, 1], start, 0)
            values = lax.dynamic_update_slice_in_dim(values, qkv[:, 2], start, 0)
            scores = jnp.einsum("qhd,khd->hqk", qkv[:, 0], keys) / size**0.5
            scores = jnp.where(jnp.arange(context) <= positions[:, None], scores, -jnp.inf)
            mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values)
            x = x + dense(mixed.reshape(x.shape), *p["out"])
            x = x + dense(jax.nn.gelu(dense(norm(x, *p["norm2"]), *p["up"])), *p["down"])
            updated.append((keys, values))
        return (params["embed"] @ norm(x[-1], *params["norm"])).argmax(), updated

    def step(carry: Any) -> Any:
        count, token, out, caches = carry
        token, caches = forward(token[None], len(prompt) + count - 1, caches)
        return count + 1, token, out.at[count].set(token), caches

    empty = jnp.zeros((context, heads, size))
    first, caches = forward(prompt, 0, [(empty, empty)] * len(model.blocks))
    start = 1, first, jnp.zeros(limit, first.dtype).at[0].set(first), caches
    end = lax.while_loop(lambda c: (c[0] < limit) & (c[1] != model.end_of_text), step, start)
    return end[2], end[0]


def rows() -> Iterator[Row]:
    model = generate.read_model(generate.find_folder(generate.DEFAULT_MODEL))
    prompt = jnp.array(_PROMPT)
    jitted, params = jax.jit(functools.partial(by_hand, model, _TOKENS)), parameters(model)

    def static() -> Any:
        return model.generate(prompt, _TOKENS, 0.0, 0).tolist()

    def eager() -> Any:
        with dy2st.enable_to_static_guard(False):
            return static()

    def hand() -> Any:
        out, count = jitted(params, prompt)
        return out.tolist()[: int(count)]

    tokens = eager()
    assert static() == tokens == hand()
    times = [[seconds(run) for run in (static, hand, eager)] for _ in range(_ROUNDS)]
    ours, theirs, python = map(min, zip(*times, strict=True))
    for baseline, time, limit in (("hand-written lax", theirs, 1.1), ("eager", python, None)):
        detail = f"{len(tokens) / ours:.1f} / {len(tokens) / time:.1f} tokens a second"
        yield Row("GPT-2 generation", baseline, ours / time, limit, detail)
