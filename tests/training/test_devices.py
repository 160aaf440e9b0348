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


@pytest.fixture(scope="module")
def eight_devices(one_device):
    finish(start_program("eight_devices", one_device[2], devices=8))
    return one_device[2]


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(start_program("two_processes", folder, port, rank, devices=2) for rank in (0, 1)))
    return folder


@pytest.mark.parametrize("name", ["data parallel", "spatial, resumed from one device"])
def test_a_mesh_gives_one_devices_weights_and_history(one_device, eight_devices, name):
    assert_same_state(dict(np.load(eight_devices / f"{name}.npz")), one_device[1], atol=1e-4)


def test_eager_mode_runs_on_a_mesh_too(eight_devices):
    model = make()
    loss = model.train_batch(DATA[0][:4], DATA[1][:4])
    assert np.load(eight_devices / "eager loss.npy") == pytest.approx(loss, abs=1e-5)
    kernel = np.load(eight_devices / "eager kernel.npy")
    np.testing.assert_allclose(kernel, model.network.kernel, atol=1e-5)


def test_what_a_mesh_saves_loads_on_one_device(one_device, eight_devices):
    model = make()
    model.load(eight_devices / "run")
    assert len(model.history["loss"]) == 2
    assert_same_state(model, one_device[0], atol=1e-4)
    logits = dy2st.load(eight_devices / "inference")(VOLUMES[:4])
    np.testing.assert_allclose(logits, np.load(eight_devices / "logits.npy"), atol=1e-4)


def test_the_partitioned_unet_learns(eight_devices):
    losses = np.load(eight_devices / "unet.npy")
    assert len(losses) == 3 and (np.diff(losses) < 0).all()
    assert len(list(eight_devices.glob("unet/*/checkpoint.json"))) == 2


@pytest.mark.parametrize("name", ["arrays", "sampler with pad=True", "sampler with pad=False"])
def test_two_processes_give_one_devices_weights_and_history(one_device, two_processes, name):
    for rank in (0, 1):
        got = dict(np.load(two_processes / f"{name} {rank}.npz"))
        assert_same_state(got, one_device[1], atol=1e-4)


def test_two_processes_predict_uneven_shares_and_save_for_one(one_device, two_processes):
    (want,) = one_device[0].predict(VOLUMES[:7], 4, stack_outputs=True, verbose=0)
    for rank in (0, 1):
        np.testing.assert_allclose(np.load(two_processes / f"logits {rank}.npy"), want, atol=1e-4)
    model = make()
    model.load(two_processes / "run")
    assert_same_state(model, one_device[0], atol=1e-4)
