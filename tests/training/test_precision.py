import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dy2st
from dy2st.training import precision
from tests.training.tiny import EVEN, X, Y, assert_same_state, equations, prepared


class ConvNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(1, 2, (3,), kernel_init=nnx.initializers.ones, rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.second = nnx.Conv(2, 3, (3,), kernel_init=nnx.initializers.ones, rngs=rngs)

    def __call__(self, x):
        return self.second(self.norm(self.first(x[..., None]))).mean(1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_convolutions_have_16_bits_and_weights_and_loss_32(dtype):
    def loss(outputs, labels):
        assert outputs.dtype == jnp.float32
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)

    model = prepared(ConvNet(), loss=loss, precision=f"mixed_{dtype}")
    convolutions = [
        e for e in equations(model.jaxpr(X[:8], Y[:8])) if e.primitive.name.startswith("conv_")
    ]
    assert len(convolutions) == 5  # Two forward and three backward.
    assert {str(v.aval.dtype) for e in convolutions for v in (*e.invars, *e.outvars)} == {dtype}
    losses = model.fit(EVEN, batch_size=8, epochs=5, verbose=0)["loss"]
    assert losses[-1] < losses[0]
    assert model.predict_batch(X[:8])[0].dtype == np.float32
    assert {array.dtype for array in model.state_dict().values()} == {np.dtype("float32")}
    assert model.network.first.dtype is None


def test_loss_scaling_keeps_gradients_that_float16_would_lose(mode):
    def faint(outputs, labels):
        return outputs.sum() * 1e-9

    scaled = prepared(None, optax.sgd(1e8), loss=faint, precision="mixed_float16")
    before = scaled.state_dict()
    scaled.train_batch(X[:8], Y[:8])
    np.testing.assert_allclose(before["b"] - scaled.network.b, 0.8, rtol=0.01)


@pytest.mark.filterwarnings("error")
def test_an_overflow_skips_the_step_and_the_scale_is_saved(tmp_path):
    def steep(outputs, labels):
        return outputs.sum()  # The bias's gradient is 8, which overflows at a scale of 2**13.

    def make():
        return prepared(None, optax.sgd(0.01), loss=steep, precision="mixed_float16")

    model, resumed = make(), make()
    before = model.state_dict()
    for _ in range(3):
        model.train_batch(X[:8] / 8, Y[:8])
    assert_same_state(model, before)
    model.save(tmp_path)
    resumed.load(tmp_path)
    resumed.train_batch(X[:8] / 8, Y[:8])
    np.testing.assert_allclose(before["b"] - resumed.network.b, 0.08, rtol=0.01)


def test_the_scale_grows_after_many_good_steps():
    scale = {"factor": jnp.float32(4), "good_steps": jnp.int32(precision.GROWTH_INTERVAL - 2)}
    factors = []
    for overflowed in (False, False, False, True, True, True, True):
        scale = precision.next_scale(scale, overflowed)
        factors.append(float(scale["factor"]))
    assert factors == [4, 8, 8, 4, 2, 1, 1]


def test_a_mixed_precision_model_is_saved_for_inference(tmp_path):
    model = prepared(precision="mixed_bfloat16")
    model.save(tmp_path / "net", training=False)
    np.testing.assert_array_equal(
        dy2st.load(tmp_path / "net")(X[:8]), model.predict_batch(X[:8])[0]
    )
