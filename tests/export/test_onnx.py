import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dy2st
from dy2st import ConversionError, InputSpec

ROWS = [InputSpec([None, 3])]

needs_extra = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["jax2onnx", "onnxruntime"])),
    reason="needs the onnx extra",
)


def run(file, **feed):
    session = pytest.importorskip("onnxruntime").InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.dense = nnx.Conv(1, 2, (3, 3), rngs=rngs), nnx.Linear(12, 4, rngs=rngs)

    def __call__(self, image):
        x = nnx.max_pool(nnx.relu(self.conv(image)), (2, 2), (2, 2))
        x, halvings = dy2st.tap(self.dense(x.reshape(len(x), -1)), "logits"), 0
        while abs(x).max() > 0.1:
            x, halvings = x / 2, halvings + 1
        return {"y": -x if len(x) == 1 else x, "halvings": halvings, "same": image}


@needs_extra
def test_onnxruntime_matches_eager(tmp_path):
    net, cumsum = Net(nnx.Rngs(0)), jnp.cumsum
    with pytest.warns(UserWarning, match=r"taps \['logits'\] are left out"):
        dy2st.save(net, tmp_path, [InputSpec([None, 4, 6, 1])], format="onnx")
    assert jnp.cumsum is cumsum
    for batch in (1, 5):
        image = np.random.default_rng(batch).normal(size=(batch, 4, 6, 1)).astype(np.float32)
        got, expected = run(tmp_path / "model.onnx", image=image), net(jnp.asarray(image))
        assert list(got) == list(expected)
        for name in got:
            np.testing.assert_allclose(got[name], expected[name], rtol=1e-4, atol=1e-6)
    with pytest.raises(dy2st.LoadError, match="ONNX runtime"):
        dy2st.load(tmp_path)


@needs_extra
def test_calls_inside_branches_and_loops(tmp_path):
    table = jnp.arange(3.0)
    shifted = jax.jit(lambda x: jnp.where(x > 0, x, table))

    def net(x):
        while x.max() > 1:
            x = jax.nn.relu(x - 1)
        for _ in range(20):
            x = jnp.clip(x, -0.5, 9) * 1.01
        return jax.checkpoint(shifted)(x) if x.sum() > 0 else jax.nn.softplus(x)

    dy2st.save(net, tmp_path, ROWS, format="onnx")
    for x in (np.float32([[3.5, -1, 0.5]]), -np.ones((2, 3), np.float32)):
        got = run(tmp_path / "model.onnx", x=x)["output"]
        np.testing.assert_allclose(got, net(jnp.asarray(x)), rtol=1e-5)


@needs_extra
def test_64_bit_values(tmp_path):
    specs = [InputSpec([2], "float64"), InputSpec([2], "int64")]
    dy2st.save(lambda x, ids: (x / 3, ids + 1), tmp_path, specs, format="onnx")
    third, more = run(tmp_path / "model.onnx", x=np.ones(2), ids=np.array([2**40, 1])).values()
    assert third.tolist() == [1 / 3] * 2 and more.tolist() == [2**40 + 1, 2]


@needs_extra
def test_a_python_float_beside_float32_is_narrowed_visibly(tmp_path):
    def net(x):
        scale = float(x.sum()) / 7
        while x.max() * scale > 1:
            scale *= 0.3
        return x * scale

    with pytest.warns(UserWarning, match="only 32 bits in this ONNX file"):
        dy2st.save(net, tmp_path, ROWS, format="onnx")
    x = np.float32([[1, 2, 5]])
    got = run(tmp_path / "model.onnx", x=x)["output"]
    np.testing.assert_allclose(got, net(jnp.asarray(x)), rtol=1e-5)


@needs_extra
def test_only_its_own_file_is_replaced(tmp_path):
    file = tmp_path / "net.onnx"
    for factor in (2, 3):
        dy2st.save(lambda x, factor=factor: x * factor, file, ROWS, format="onnx")
    assert run(file, x=np.ones((1, 3), np.float32))["output"].tolist() == [[3, 3, 3]]
    file.write_text("mine")
    for path in (file, tmp_path):
        with pytest.raises(FileExistsError):
            dy2st.save(jnp.sin, path, ROWS, format="onnx")
    assert file.read_text() == "mine"


def checked(x):
    if x.min() < 0:
        raise ValueError("negative")
    return x


@pytest.mark.parametrize(
    "function, text",
    [
        (checked, "cannot express assert or raise.* ValueError at test_onnx.py"),
        (lambda x: x if x.sum() > 0 else x[0], "cannot express the output 'output'"),
        (lambda x: {"x": x + 1}, r"one name: \['x'\]"),
        pytest.param(
            lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x.sum()),
            "the operation 'pure_callback'",
            marks=needs_extra,
        ),
    ],
)
def test_what_onnx_cannot_express_is_named(tmp_path, function, text):
    with pytest.raises(ConversionError, match=text):
        dy2st.save(function, tmp_path / "model", ROWS, format="onnx")
    assert not list(tmp_path.iterdir())


@needs_extra
def test_a_wrong_conversion_is_refused(tmp_path, monkeypatch):
    def mistranslate(graph):
        next(node for node in graph.node if node.op_type == "Sin").op_type = "Cos"

    monkeypatch.setattr("dy2st.export.onnx_graph.lower_pooling_rank", mistranslate)
    with pytest.raises(ConversionError, match="differs from JAX's"):
        dy2st.save(jnp.sin, tmp_path, ROWS, format="onnx")


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="pip install jax2onnx onnxruntime"):
        dy2st.save(jnp.sin, tmp_path, ROWS, format="onnx")
