import gzip

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import dy2st
from examples import lenet_mnist, unet3d
from tests.training.tiny import LOSS


@pytest.fixture(scope="module")
def digits():
    return lenet_mnist.load_digits()


def test_lenet_gets_the_same_accuracy_in_static_mode_eager_mode_and_by_hand(digits, full_precision):
    train, test = (tuple(a[rows] for a in digits) for rows in (slice(1280), slice(-640, None)))

    network = lenet_mnist.LeNet(nnx.Rngs(0))
    optimizer = nnx.Optimizer(network, optax.adam(1e-3), wrt=nnx.Param)
    for x, y in zip(*(np.split(array, 20) for array in train), strict=True):
        optimizer.update(network, nnx.grad(lambda n, x, y: LOSS(n(x), y).mean())(network, x, y))
    by_hand = np.concatenate([network(x).argmax(1) for x in np.split(test[0], 10)])
    assert np.mean(by_hand == test[1]) > 0.6

    for static in (True, False):
        model = dy2st.Model(lenet_mnist.LeNet(nnx.Rngs(0)), lenet_mnist.INPUTS, lenet_mnist.LABELS)
        model.prepare(optax.adam(1e-3), LOSS, dy2st.Accuracy())
        with dy2st.enable_to_static_guard(static):
            model.fit(train, batch_size=64, shuffle=False, verbose=0)
            accuracy = model.evaluate(test, 64, verbose=0)["acc"]
            (logits,) = model.predict(test, 64, stack_outputs=True, verbose=0)
        assert accuracy == pytest.approx(np.mean(logits.argmax(1) == test[1]), abs=1.5 / 640)
        assert (logits.argmax(1) != by_hand).sum() <= 4
        assert model.explain().count("1 program") == (3 if static else 0)


def test_the_lenet_example_reaches_95_percent_and_reloads(digits, tmp_path, optimized):
    np.savez(tmp_path / "mnist", x_train=digits[0][..., 0], y_train=digits[1])
    arguments = [f"--data={tmp_path / 'mnist.npz'}", f"--out={tmp_path / 'lenet'}", "--epochs=4"]
    accuracy, reloaded = lenet_mnist.main(arguments)
    assert accuracy >= 0.95
    assert reloaded == pytest.approx(accuracy, abs=0.002)


def test_idx_files_are_read_and_a_cut_one_is_refused(tmp_path):
    images = np.arange(3, dtype=np.uint8).repeat(784) * 100
    header = b"\0\0\x08\x03" + np.array([3, 28, 28], ">u4").tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + images.tobytes()))
    labels = tmp_path / "train-labels-idx1-ubyte"
    labels.write_bytes(b"\0\0\x08\x01\0\0\0\x03\0\x01\x02")
    x, y = lenet_mnist.load_digits(tmp_path)
    assert x.shape == (3, 28, 28, 1) and sorted(y) == [0, 1, 2]
    np.testing.assert_allclose(x[:, 0, 0, 0], y * 100 / 255)
    labels.write_bytes(labels.read_bytes()[:-1])
    with pytest.raises(ValueError, match="should hold 3 values, but has 2"):
        lenet_mnist.load_digits(tmp_path)


def test_the_unet_example_learns_and_saves(tmp_path):
    sizes = "--size 8 --depth 2 --filters 2 --volumes 8 --epochs 3".split()
    losses = unet3d.main([*sizes, f"--save-dir={tmp_path}"])["loss"]
    assert len(losses) == 3 and (np.diff(losses) < 0).all()
    assert len(list(tmp_path.glob("*/checkpoint.json"))) == 2


def test_the_unets_logits_at_64_cubed():
    def logits(volume):
        return unet3d.UNet3D(depth=4, filters=4, classes=5, rngs=nnx.Rngs(0))(volume)

    volume = jax.ShapeDtypeStruct((2, 64, 64, 64, 1), np.float32)
    assert jax.eval_shape(logits, volume).shape == (2, 64, 64, 64, 5)
