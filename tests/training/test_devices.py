"""Each program is checked by one test, or parallel workers would each start it."""

import socket

import numpy as np
import pytest

import dy2st
from tests.training.programs.volumes import DATA, OPTIONS, VOLUMES, make, results
from tests.training.tiny import assert_same_state, finish, start_program


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    """The trained model, its results, and a folder whose `run` holds its first epoch."""
    model, folder = make(), tmp_path_factory.mktemp("devices")
    model.fit(DATA, save_dir=folder / "run", **OPTIONS | {"epochs": 1})
    return model, results(model, model.fit(DATA, resume=True, **OPTIONS)), folder


def test_eight_devices_train_and_save_as_one_does(one_device):
    trained, want, folder = one_device
    finish(start_program("eight_devices", folder, devices=8))
    for name in ("data parallel", "spatial, resumed from one device"):
        assert_same_state(dict(np.load(folder / f"{name}.npz")), want, atol=1e-4)

    model = make()
    loss = model.train_batch(DATA[0][:4], DATA[1][:4])
    assert np.load(folder / "eager loss.npy") == pytest.approx(loss, abs=1e-5)
    kernel = np.load(folder / "eager kernel.npy")
    np.testing.assert_allclose(kernel, model.network.kernel, atol=1e-5)

    model.load(folder / "run")
    assert len(model.history["loss"]) == 2
    assert_same_state(model, trained, atol=1e-4)
    logits = dy2st.load(folder / "inference")(VOLUMES[:4])
    np.testing.assert_allclose(logits, np.load(folder / "logits.npy"), atol=1e-4)

    unet_losses = np.load(folder / "unet.npy")
    assert len(unet_losses) == 3 and (np.diff(unet_losses) < 0).all()
    assert len(list(folder.glob("unet/*/checkpoint.json"))) == 2


def test_two_processes_train_predict_and_save_as_one_does(one_device, tmp_path):
    trained, want, _ = one_device
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(start_program("two_processes", tmp_path, port, rank, devices=2) for rank in (0, 1)))

    (logits,) = trained.predict(VOLUMES[:7], 4, stack_outputs=True, verbose=0)
    for rank in (0, 1):
        for name in ("arrays", "sampler with pad=True", "sampler with pad=False"):
            assert_same_state(dict(np.load(tmp_path / f"{name} {rank}.npz")), want, atol=1e-4)
        np.testing.assert_allclose(np.load(tmp_path / f"logits {rank}.npy"), logits, atol=1e-4)
    model = make()
    model.load(tmp_path / "run")
    assert_same_state(model, trained, atol=1e-4)
