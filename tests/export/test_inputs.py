"""What a loaded model takes: random keys, numbers that fit, and buffers that are used again."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st import InputSpec
from dy2st.__main__ import main
from tests.export.races import aligned, while_xla_is_busy
from tests.modes import PLATFORM, on_the_cpu


def sample(logits, key):
    token = jax.random.categorical(key, logits)
    while token == 0:
        key, draw = jax.random.split(key)
        token = jax.random.categorical(draw, logits)
    return token, logits * jax.random.uniform(key)


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_a_random_key_is_an_input(round_trip, kind):
    logits, keys = jnp.array([2.0, 0, 0, 0]), [jax.random.key(s, impl=kind) for s in range(4)]
    model = round_trip(sample, logits, keys[0])
    assert model.input_spec[1] == InputSpec([], keys[0].dtype, "key")
    for key in keys:
        for got, expected in zip(model(logits, key), sample(logits, key), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-6)
    slopes = [jax.grad(lambda x, f=f: f(x, keys[1])[1].sum())(logits) for f in (model, sample)]
    np.testing.assert_allclose(*slopes, rtol=1e-6)
    for wrong in (jax.random.key_data(keys[0]), jax.random.key(0, impl="unsafe_rbg"), 3):
        with pytest.raises(TypeError, match="'key' must be a random key of dtype key<"):
            model(logits, wrong)


def test_the_spec_of_a_key():
    spec = InputSpec([None], "key", "keys")
    assert spec.dtype == jax.random.key(0).dtype
    assert spec == pickle.loads(pickle.dumps(spec)) == eval(repr(spec))
    with pytest.raises(TypeError, match="must have dtype uint32, but got key<fry>"):
        InputSpec([], "uint32").check(jax.random.key(0), "x", {})


def test_keys_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    draw, keys = jax.vmap(jax.random.uniform), jax.random.split(jax.random.key(5), 3)
    dy2st.save(lambda keys: draw(keys), "model", [InputSpec([None], "key")], PLATFORM)
    assert json.loads((tmp_path / "model/manifest.json").read_text())["format_version"] == 2
    np.savez("good.npz", keys=jax.random.key_data(keys))
    np.savez("seeds.npz", keys=[1, 2, 3])
    assert main("run model --input good.npz --output out.npy".split()) == 0
    np.testing.assert_array_equal(np.load("out.npy"), draw(keys))
    assert main("run model --input seeds.npz".split()) == 2
    assert "uint32[None, 2], not int64[3]" in capsys.readouterr().err


TOO_LARGE = [
    ("int32", 2**40 + 1, 2**31 - 1),
    ("int32", np.int64(-(2**31) - 1), np.int64(-(2**31))),
    ("int32", np.array([1, 2**40 + 1]), np.array([1, 2**31 - 1])),
    ("uint32", np.array([2**32], np.uint64), np.array([2**32 - 1], np.uint64)),
    ("uint32", -1, 2**32 - 1),
    ("uint8", 256, 255),
    ("float32", 10**5000, 2**100),
    ("float32", np.array([np.inf, 1e39]), np.array([np.inf, 1.5])),
    ("float16", 7e4, 6e4),
    ("complex64", 1e39j, 2j),
]


@pytest.mark.parametrize("dtype, bad, good", TOO_LARGE, ids=range(len(TOO_LARGE)))
def test_a_value_that_does_not_fit_is_refused(round_trip, dtype, bad, good):
    spec = InputSpec([None] * np.ndim(good), dtype, "x")
    model = round_trip(lambda x: x, spec)
    assert model(good).tolist() == np.asarray(good).tolist()
    static = dy2st.to_static(lambda x: x, input_spec=[spec])
    for call in (model, lambda x: model.run({"x": x}), static):
        with pytest.raises(ValueError, match=f"'x' holds .*, which does not fit its dtype {dtype}"):
            call(bad)


@pytest.mark.parametrize("dtype, value", [("int32", 2**40 + 1), ("bfloat16", 1e39)])
def test_a_file_that_does_not_fit_is_refused(tmp_path, capsys, dtype, value):
    dy2st.save(lambda x: x, tmp_path / "model", [InputSpec([1], dtype)], PLATFORM)
    np.save(tmp_path / "x.npy", [value])
    assert main(["run", str(tmp_path / "model"), "--input", str(tmp_path / "x.npy")]) == 2
    assert f"holds {value}, which does not fit its dtype {dtype}" in capsys.readouterr().err


@on_the_cpu  # On a GPU a loop waits for the host, so nothing can keep XLA busy.
def test_a_buffer_may_be_filled_again_once_the_call_has_returned(round_trip):
    model = round_trip(lambda x, late: x + late, InputSpec([4096]), InputSpec([]))
    buffer = aligned(np.ones(4096, np.float32))
    model(buffer, jnp.zeros(())).block_until_ready()

    def call_and_refill(late):
        buffer[:] = 1
        results = [model(buffer, late), *model.run({"x": buffer, "late": late})]
        buffer[:] = 2
        return results

    assert [float(result.max()) for result in while_xla_is_busy(call_and_refill)] == [1, 1]
