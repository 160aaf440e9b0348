import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dy2st
from tests.training.tiny import EVEN, LOSS, Linear, X, Y, assert_same_state, initial, prepared


class FlaxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.w = nnx.Param(initial(4, 3))
        self.rows = 0

    def __call__(self, x):
        self.rows = len(x)  # NNX only allows this under the transformation that owns the module.
        return self.drop(self.norm(x)) @ self.w[...]


@pytest.fixture(scope="module")
def trained_by_flax():
    network = FlaxNet()
    optimizer = nnx.Optimizer(network, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(network, optimizer, x, y):
        optimizer.update(network, nnx.grad(lambda n: LOSS(n(x), y).mean())(network))

    for rows in (slice(8), slice(8, 16)):
        step(network, optimizer, X[rows], Y[rows])
    return dy2st.Model(network).state_dict()


def test_nnx_with_batch_norm_and_dropout_trains_as_in_flax(mode, trained_by_flax):
    network = FlaxNet()
    network.eval()
    model = prepared(network)
    model.fit(EVEN, batch_size=8, shuffle=False, verbose=0)
    assert_same_state(model, trained_by_flax, atol=1e-6)
    assert len(model.parameters()) == 3 and network.rows == 8
    first, second = (model.predict_batch(X[:8])[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert_same_state(model, trained_by_flax, atol=1e-6)
    network.train()
    np.testing.assert_array_equal(model.predict_batch(X[:8])[0], first)
    network.w[...], network.rows = jnp.zeros((4, 3)), 0  # It is the user's to change again.
    assert not model.predict_batch(X[:8])[0].any()


def test_nnx_transforms_inside_the_network_work_and_round_no_weights(mode):
    class Rematerialized(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(4, 3, kernel_init=lambda *_: initial(4, 3), rngs=nnx.Rngs(0))

        def __call__(self, x):
            return nnx.remat(lambda linear, x: linear(x))(self.linear, x)

    only_the_bias = optax.masked(optax.set_to_zero(), {"linear.kernel": True, "linear.bias": False})
    model = prepared(Rematerialized(), only_the_bias, precision="mixed_bfloat16")
    model.train_batch(X[:8], Y[:8])
    model.predict_batch(X[:8])
    assert model.state_dict()["linear.bias"].all()
    np.testing.assert_array_equal(model.state_dict()["linear.kernel"], initial(4, 3))


def test_an_equinox_module_for_one_example_can_be_wrapped_in_filter_vmap():
    layer = eqx.nn.Linear(4, 3, key=jax.random.key(0))
    (logits,) = dy2st.Model(eqx.filter_vmap(layer)).predict_batch(X[:8])
    np.testing.assert_allclose(logits, X[:8] @ np.array(layer.weight).T + layer.bias, atol=1e-6)


class EquinoxNet(eqx.Module):
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    w: jax.Array

    def __call__(self, x, state, *, key):
        x, state = jax.vmap(self.norm, (0, None), (0, None), axis_name="batch")(x, state)
        return self.drop(x, key=key) @ self.w, state


def test_equinox_gets_its_key_state_and_mode():
    network = EquinoxNet(
        eqx.nn.BatchNorm(4, "batch", mode="batch"), eqx.nn.Dropout(0.25), initial(4, 3)
    )
    static, eager = prepared(network), prepared(network)
    before = static.state_dict()
    static.fit(EVEN, batch_size=8, verbose=0)
    with dy2st.enable_to_static_guard(False):
        eager.fit(EVEN, batch_size=8, verbose=0)
        assert not eager.network.drop.inference
        assert eager.eval_batch(X[:8], Y[:8]) == eager.eval_batch(X[:8], Y[:8])
        assert eager.network.drop.inference
    assert_same_state(static, eager, atol=1e-5)
    assert len(static.parameters()) == 3 < len(before)
    assert all((array != before[name]).any() for name, array in static.state_dict().items())
    np.testing.assert_array_equal(network.w, before["w"])


def test_weights_are_found_wherever_a_plain_object_keeps_them(mode):
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        scale: jax.Array

    class Slotted:
        __slots__ = ("shift",)

    class Nest:
        def __init__(self):
            self.pairs = [(np.ones((4, 4)), "relu")]
            self.frozen, self.slotted = Frozen(initial(4)), Slotted()
            self.slotted.shift = initial(4)
            self.head = self.same_head = dy2st.to_static(Linear())
            self.order = np.arange(4)[::-1]
            self.last = None

        def __call__(self, x):
            self.last = x[:, self.order] @ self.pairs[0][0] * self.frozen.scale + self.slotted.shift
            return self.head(self.last) + self.same_head(x)

    model = prepared(Nest())
    before = model.state_dict()
    assert list(before) == ["pairs.0.0", "frozen.scale", "slotted.shift", "head.w", "head.b"]
    model.train_batch(X[:8], Y[:8])
    assert all((array != before[name]).any() for name, array in model.state_dict().items())
    assert not isinstance(model.network.last, jax.core.Tracer)
    assert model.network.last.shape == (8, 4)


def test_modes_are_switched_by_method_and_by_keyword():
    class Switched(Linear):
        def train(self):
            self.factor = 1.0

        def eval(self):
            self.factor = 2.0

        def forward(self, x, training=None):
            return super().forward(x) * self.factor + (0 if training else 1)

    model = prepared(Switched(), optax.sgd(0.0), loss=lambda outputs, labels: outputs.mean())
    plain = float(Linear().forward(X[:8]).mean())
    assert model.train_batch(X[:8], Y[:8]) == pytest.approx(plain, abs=1e-6)
    assert model.eval_batch(X[:8], Y[:8]) == pytest.approx(2 * plain + 1, abs=1e-6)


def test_an_undeclared_running_mean_is_not_trained_and_is_named(mode):
    class Centred(Linear):
        def __init__(self):
            super().__init__()
            self.mean = jnp.ones(4)

        def forward(self, x):
            self.mean = (self.mean + x.mean(0)) / 2
            return super().forward(x - self.mean)

    model = prepared(Centred())
    with pytest.warns(UserWarning, match="assigns to mean.*buffers"):
        model.train_batch(X[:8], Y[:8])
    np.testing.assert_allclose(model.network.mean, (1 + X[:8].mean(0)) / 2, atol=1e-6)


def test_a_replaced_layer_is_not_silently_left_untrained():
    class Outer:
        def __init__(self):
            self.head = Linear()

        def forward(self, x):
            return self.head.forward(x)

    model = prepared(Outer())
    model.network.head = Linear(5)
    with pytest.raises(RuntimeError, match=r"'head.w'.*prepare\(\) again"):
        model.train_batch(X[:8], Y[:8])
    model.prepare(optax.sgd(0.1), LOSS)
    model.train_batch(X[:8], Y[:8])
    assert not np.allclose(model.network.head.w, Linear(5).w)
