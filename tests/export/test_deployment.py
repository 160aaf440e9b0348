"""Models that are saved here and run by a process that has never seen their source."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import dy2st
from dy2st import InputSpec
from dy2st.export.upgrading import upgrade
from tests.export.test_ageing import age

RUN = """
    import sys
    for name in ("flax", "equinox", "optax", "orbax"):
        sys.modules[name] = None  # Importing it now fails.
    import numpy as np, dy2st
    model, inputs = dy2st.load("model"), np.load("inputs.npz")
    np.savez("outputs.npz", **{{key: {call} for key, x in inputs.items()}})
"""


class LeNet(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(1, 6, (3, 3), rngs=rngs)
        self.second = nnx.Conv(6, 16, (5, 5), padding="VALID", rngs=rngs)
        sizes = [(400, 120), (120, 84), (84, 10)]
        self.dense = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in sizes])

    def __call__(self, x):
        for convolution in (self.first, self.second):
            x = nnx.max_pool(nnx.relu(convolution(x)), (2, 2), (2, 2))
        x = x.reshape(len(x), -1)
        for layer in self.dense:
            x = layer(x)
        return nnx.softmax(x)


class Dense:
    def __init__(self, layers):
        self.layers = [(jnp.asarray(w), jnp.asarray(b)) for w, b in layers]

    def forward(self, x):
        for index, (w, b) in enumerate(self.layers):
            x = dy2st.tap(x @ w + b, f"fc{index}")
            x = jax.nn.relu(x)
        return x


def test_lenet_matches_eager_at_any_batch(tmp_path, new_process, full_precision):
    net, random = LeNet(nnx.Rngs(0)), np.random.default_rng(0)
    dy2st.save(net, tmp_path / "model", [InputSpec([None, 28, 28, 1])])
    inputs = {f"batch{n}": random.random((n, 28, 28, 1), np.float32) for n in (1, 64)}
    np.savez(tmp_path / "inputs.npz", **inputs)
    done = new_process(RUN.format(call="model(x)"))
    assert done.returncode == 0, done.stderr
    outputs = np.load(tmp_path / "outputs.npz")
    for key, x in inputs.items():
        np.testing.assert_allclose(outputs[key], net(jnp.asarray(x)), rtol=1e-5, atol=1e-6)

    manifest = json.loads((tmp_path / "model" / "manifest.json").read_text())
    weights = load_file(tmp_path / "model" / manifest["files"]["weights"]["name"])
    np.testing.assert_array_equal(weights["first.kernel"], net.first.kernel[...])
    assert manifest["files"]["program"]["bytes"] < manifest["files"]["weights"]["bytes"] / 4
    program = (tmp_path / "model" / manifest["files"]["program"]["name"]).read_bytes()
    assert jax.export.deserialize(bytearray(program)).platforms == ("cpu", "cuda", "tpu")
    assert Path(__file__).name.encode() not in program


@pytest.mark.parametrize(
    "batch, widths, inner", [(4, [30, 15], 0), (8, [64, 64, 48, 48, 32, 32, 10], 3)]
)
def test_an_inner_layer_is_fetched_by_name(
    tmp_path, new_process, full_precision, batch, widths, inner
):
    random = np.random.default_rng(1)
    layers = [
        (random.normal(size=(m, n)) / np.sqrt(m), random.normal(size=n))
        for m, n in zip(widths, widths[1:], strict=False)
    ]
    dy2st.save(Dense(layers), tmp_path / "model", [InputSpec([batch, widths[0]], name="A")])
    expected = x = random.normal(size=(batch, widths[0]))
    np.savez(tmp_path / "inputs.npz", x=x)
    done = new_process(RUN.format(call=f"model.run({{'A': x}}, ['fc{inner}'])[0]"))
    assert done.returncode == 0, done.stderr
    for index, (w, b) in enumerate(layers[: inner + 1]):
        expected = (np.maximum(expected, 0) if index else expected) @ w + b
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npz")["x"], expected, atol=1e-4)


def test_format_1_still_loads():
    """Never save this folder again. It was made from:

    def forward(self, x):  # w = arange(6).reshape(3, 2) / 4
        if x.max() > 100:
            raise ValueError(f"too large: {x.max():.1f}")
        hidden = tap(x @ self.w, "hidden")
        halvings = 0
        while abs(hidden).max() > 1:
            hidden, halvings = hidden / 2, halvings + 1
        return {"y": hidden, "info": (halvings, "v1")}
    """
    model = dy2st.load(Path(__file__).parent / "format1")
    x, w = np.array([[1, 2, 3], [0, 1, 0]], np.float32), np.arange(6).reshape(3, 2) / 4
    result = model(x)
    np.testing.assert_allclose(result["y"], x @ w / 8)
    assert result["info"] == (3, "v1")
    np.testing.assert_allclose(model.run({"x": x[:1]}, ["hidden"])[0], x[:1] @ w)
    gradient = jax.grad(lambda x: model(x)["y"].sum())(x)
    np.testing.assert_allclose(gradient, np.tile(w.sum(1) / 8, (2, 1)))
    with pytest.raises(ValueError, match=r"too large: 300\.0"):
        model(x * 100)


@pytest.mark.parametrize("upgraded", [False, True])
def test_format_2_still_loads(tmp_path, upgraded):
    """Never save this folder again. It was made with `stateful=True` from:

    def forward(self, x, key):  # level = None, count = 2**40, w = np.arange(3) / 3
        self.count += 1
        if x.max() > 100:
            raise ValueError(f"too large at call {self.count}")
        self.level = x if self.level is None else tap(self.level + x, "sum") / 2
        return {"level": self.level, "count": self.count, "key": jax.random.fold_in(key, 1),
                "wide": self.w * int(x[0]), "pairs": jnp.outer(x[x > 1], x[x > 2])}
    """
    folder = shutil.copytree(Path(__file__).parent / "format2", tmp_path / "model")
    if upgraded:
        age(folder)
        assert upgrade(folder).startswith("Rewrote")
    model, x, key = dy2st.load(folder), np.float32([1, 2, 3]), jax.random.key(7)
    first = model(x, key)
    assert first["count"] == 2**40 + 1 and first["key"] == jax.random.fold_in(key, 1)
    assert first["wide"].tolist() == [0, 1 / 3, 2 / 3] and first["pairs"].tolist() == [[6], [9]]
    with pytest.raises(ValueError, match=f"too large at call {2**40 + 2}"):
        model(x * 100, key)
    total, count = model.run({"x": 3 * x, "key": key}, ["sum", "count"])
    assert total.tolist() == [4, 8, 12] and count == 2**40 + 3
    assert model(0 * x, key)["level"].tolist() == [1, 2, 3]
    model.reset()
    assert model(x, key)["count"] == 2**40 + 1
