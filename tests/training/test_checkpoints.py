import json
import shutil
import signal
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import dy2st
from tests.training.programs import killed
from tests.training.tiny import (
    EVEN,
    LOSS,
    Carrying,
    Linear,
    Noisy,
    X,
    Y,
    assert_same_state,
    finish,
    prepared,
    start_program,
)

FORMAT_1 = Path(__file__).parent / "format_1"
"""`prepared(Noisy())` after the first 3 steps of `fit((X, Y), batch_size=4, shuffle=False)`."""


@pytest.fixture(autouse=True)
def eager_by_default():
    with dy2st.enable_to_static_guard(False):
        yield


@pytest.mark.parametrize("static_first", [True, False])
def test_a_checkpoint_of_one_mode_goes_on_in_the_other(tmp_path, static_first):
    first, second, unbroken = (prepared(Noisy()) for _ in range(3))
    options = {"batch_size": 4, "verbose": 0}
    with dy2st.enable_to_static_guard(static_first):
        first.fit((X, Y), epochs=1, save_dir=tmp_path, **options)
    with dy2st.enable_to_static_guard(not static_first):
        got = second.fit((X, Y), epochs=2, save_dir=tmp_path, resume=True, **options)
    want = unbroken.fit((X, Y), epochs=2, **options)
    assert_same_state(second, unbroken, atol=1e-6)
    assert got == {name: pytest.approx(values) for name, values in want.items()}


def test_a_run_killed_between_steps_and_while_saving_resumes_to_the_same_weights(tmp_path):
    (output,) = finish(start_program("killed", tmp_path))
    for moment, kept in [("step", [1]), ("arrays", [1, 2]), ("manifest", [2, 3])]:
        assert f"{moment}: exit code {-signal.SIGKILL}, checkpoints {kept}" in output
    with dy2st.enable_to_static_guard(True):
        resumed = killed.train(tmp_path)
    unbroken = killed.train(None)
    assert_same_state(resumed, unbroken, atol=1e-6)
    assert resumed.history == {k: pytest.approx(v) for k, v in unbroken.history.items()}
    assert len(list(tmp_path.iterdir())) == len(list(tmp_path.glob("*/arrays-*"))) == 2


def test_loading_winds_a_counter_back_to_its_start(tmp_path):
    model = prepared(Noisy())
    model.save(tmp_path)
    model.train_batch(X[:4], Y[:4])
    model.load(tmp_path)
    assert model.network.steps == 0


def test_state_that_the_forward_pass_creates_is_saved(tmp_path):
    first, second = prepared(Carrying()), prepared(Carrying())
    first.train_batch(X[:4], Y[:4])
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.train_batch(X[:4], Y[:4]) == first.train_batch(X[:4], Y[:4])


def test_an_early_save_in_the_runs_folder_does_not_hide_its_progress(tmp_path):
    model = prepared()
    model.save(tmp_path)
    want = model.fit(EVEN, batch_size=4, save_dir=tmp_path, verbose=0)
    assert prepared().fit(EVEN, epochs=0, save_dir=tmp_path, resume=True, verbose=0) == want


def test_a_save_that_fails_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    model = prepared()
    model.save(tmp_path)
    before = model.state_dict()
    model.train_batch(X[:8], Y[:8])

    def full(descriptor):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr("os.fsync", full)
        model.save(tmp_path)
    model.load(tmp_path)
    assert_same_state(model, before)


def test_format_1_still_loads_and_resumes_within_its_epoch():
    old, new, options = prepared(Noisy()), prepared(Noisy()), {"shuffle": False, "verbose": 0}
    old.load(FORMAT_1)
    assert old.network.steps == 3
    with pytest.raises(ValueError, match="same batch_size: it was 4, and is now 8"):
        old.fit((X, Y), batch_size=8, resume=True, **options)
    got = old.fit((X, Y), batch_size=4, resume=True, **options)
    want = new.fit((X, Y), batch_size=4, **options)
    assert_same_state(old, new, atol=1e-5)
    assert got == {name: pytest.approx(values, abs=1e-5) for name, values in want.items()}


def test_loading_before_prepare_keeps_the_optimizer_state():
    early, late = dy2st.Model(Noisy()), prepared(Noisy())
    early.load(FORMAT_1)
    early.prepare(optax.sgd(0.1, momentum=0.9), LOSS)
    late.load(FORMAT_1)
    for model in (early, late):
        model.train_batch(X[:4], Y[:4])
    assert_same_state(early, late)


def test_another_network_or_optimizer_is_refused_and_nothing_changes():
    wider = Noisy()
    wider.w = Linear(5).w
    cases = [
        (prepared(), "another network: it has 'mean'"),
        (prepared(wider), r"another network: 'w' is float32\[4, 3\] in it, and float32\[4, 5\]"),
        (prepared(Noisy(), optax.adam(0.1)), "another optimizer.*reset_optimizer=True"),
    ]
    for model, text in cases:
        before = model.state_dict()
        with pytest.raises(dy2st.LoadError, match=text):
            model.load(FORMAT_1)
        assert_same_state(model, before)
    model.load(FORMAT_1, reset_optimizer=True)
    assert not np.allclose(model.network.w, before["w"])


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_damage_to_any_file_is_found(tmp_path, damage):
    model, folder = prepared(Noisy()), shutil.copytree(FORMAT_1, tmp_path / "copy")
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 3
    for path in files:
        data = path.read_bytes()
        middle = data.index(b"epoch") if path.name == "checkpoint.json" else len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        path.write_bytes(flipped if damage == "flip" else data[:middle])
        if damage == "remove":
            path.unlink()
        with pytest.raises(dy2st.LoadError, match=path.name):
            model.load(folder)
        path.write_bytes(data)
    assert_same_state(model, prepared(Noisy()))


def test_a_missing_folder_and_a_newer_format_are_named(tmp_path):
    with pytest.raises(dy2st.LoadError, match="does not exist"):
        prepared().load(tmp_path / "nothing")
    (tmp_path / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(dy2st.LoadError, match="has format 2"):
        prepared().load(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("specs, name", [(True, "x"), (False, "x0")])
def test_the_inference_folder_holds_the_evaluation_mode(tmp_path, specs, name):
    model = prepared(Noisy(), specs=specs)
    model.fit(EVEN, batch_size=4, verbose=0)
    model.save(tmp_path / "net", training=False)
    loaded = dy2st.load(tmp_path / "net")
    assert loaded.input_names == [name]
    np.testing.assert_allclose(loaded(X), model.predict_batch(X)[0], atol=1e-6)


def test_a_released_checkpoint_of_a_bound_linen_module_opens():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.BatchNorm(use_running_average=True)(nn.Dense(3)(x)))

    x, net = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32), Net()
    model = dy2st.Model(net.bind(net.init(jax.random.key(1), x)))
    model.prepare(optax.adam(0.1), lambda outputs, labels: ((outputs - labels) ** 2).mean())
    model.load(Path(__file__).with_name("format_1_linen"))
    outputs = np.ravel(model.predict_batch(x))[:3]
    np.testing.assert_allclose(outputs, [0.09577487, 0.50245166, -0.05957958], rtol=1e-5)
    assert model._engine.steps.optimizer_state[0].count == 4
