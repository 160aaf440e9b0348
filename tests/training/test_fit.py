import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dy2st
from tests.training.tiny import (
    EVEN,
    LOSS,
    Carrying,
    Linear,
    Noisy,
    X,
    Y,
    assert_same_state,
    equations,
    initial,
    prepared,
)


def test_fit_is_the_loop_one_would_write_with_a_short_last_batch(mode):
    network, optimizer = Linear(), optax.sgd(0.1, momentum=0.9)
    weights, losses, hits = (network.w, network.b), [], []
    state = optimizer.init(weights)

    @jax.jit
    def step(weights, state, x, y):
        gradients = jax.grad(lambda w: LOSS(x @ w[0] + w[1], y).mean())(weights)
        updates, state = optimizer.update(gradients, state)
        logits = x @ weights[0] + weights[1]
        return optax.apply_updates(weights, updates), state, LOSS(logits, y), logits.argmax(1) == y

    for start in range(0, 20, 8):
        weights, state, loss, hit = step(weights, state, X[start : start + 8], Y[start : start + 8])
        losses, hits = [*losses, *loss.tolist()], [*hits, *hit.tolist()]

    model = prepared(network)
    history = model.fit((X, Y), (X, Y), batch_size=8, shuffle=False, verbose=0)
    assert_same_state(model, {"w": weights[0], "b": weights[1]}, atol=1e-6)
    assert [id(p) for p in model.parameters()] == [id(network.w), id(network.b)]
    logits = X @ np.asarray(network.w) + np.asarray(network.b)
    assert history == {
        "loss": [pytest.approx(np.mean(losses))],
        "acc": [np.mean(hits)],
        "eval_loss": [pytest.approx(float(LOSS(logits, Y).mean()))],
        "eval_acc": [np.mean(logits.argmax(1) == Y)],
    }
    assert model.explain().count("2 programs") == (2 if mode else 0)


def test_steps_per_loop_gives_the_same_result(mode):
    single, looped = prepared(Noisy()), prepared(Noisy())
    options = {"batch_size": 4, "epochs": 2, "verbose": 0}  # Loops of 3 and 2 steps.
    with dy2st.enable_to_static_guard(False):
        want = single.fit((X, Y), **options)
    got = looped.fit((X, Y), steps_per_loop=3, **options)
    assert got == {name: pytest.approx(values, abs=1e-6) for name, values in want.items()}
    assert_same_state(looped, single, atol=1e-6)
    assert looped.network.steps == 10
    assert ("staged as while_loop" in looped.explain()) == mode
    looped.prepare()  # The counter must not turn into one of the network's arrays.
    assert_same_state(looped, single, atol=1e-6)


def test_control_flow_in_the_network_is_staged_and_differentiated():
    class Halving(Linear):
        def forward(self, x):
            h = super().forward(x)
            while jnp.abs(h).max() > 1:
                h = h / 2
            if h.mean() > 0:
                return h * 3
            return h

    static, eager = prepared(Halving()), prepared(Halving())
    static.fit(EVEN, batch_size=8, epochs=3, verbose=0)
    with dy2st.enable_to_static_guard(False):
        eager.fit(EVEN, batch_size=8, epochs=3, verbose=0)
    assert_same_state(static, eager, atol=1e-5)
    assert "while" in {e.primitive.name for e in equations(static.jaxpr(X[:8], Y[:8]))}


def test_what_cannot_be_compiled_trains_in_python_and_says_so():
    class Filtering(Linear):
        def forward(self, x):
            return super().forward(x - jnp.trim_zeros(x.ravel().clip(0)).mean())

    fallen, eager = prepared(Filtering()), prepared(Filtering())
    with pytest.warns(dy2st.FallbackWarning):
        fallen.train_batch(X[:8], Y[:8])
    with dy2st.enable_to_static_guard(False):
        eager.train_batch(X[:8], Y[:8])
    assert_same_state(fallen, eager)
    assert not np.allclose(fallen.network.w, Linear().w)


def test_several_inputs_outputs_and_labels():
    class Fork:
        def __init__(self):
            self.heads = {"class": initial(4, 3), "size": initial(4, 1)}

        def __call__(self, a, b):
            return (a + b) @ self.heads["class"], (a - b) @ self.heads["size"]

    def loss(outputs, labels):
        return LOSS(outputs[0], labels[0]) + ((outputs[1] - labels[1]) ** 2).sum(1)

    a, b, digits, sizes = X[:16], X[4:], Y[:16], X[:16, :1]
    model = prepared(Fork(), specs=False, loss=loss)
    before = model.eval_batch([a[:8], b[:8]], [digits[:8], sizes[:8]])
    assert model.train_batch([a[:8], b[:8]], [digits[:8], sizes[:8]]) == pytest.approx(before)
    flat = model.evaluate((a, b, digits, sizes), 8, verbose=0)
    assert flat == model.evaluate(([a, b], [digits, sizes]), 8, verbose=0)
    outputs = model.predict((a, b), 8, stack_outputs=True, verbose=0)
    assert [output.shape for output in outputs] == [(16, 3), (16, 1)]
    assert flat["loss"] == pytest.approx(float(loss(outputs, (digits, sizes)).mean()))
    assert flat["acc"] == np.mean(outputs[0].argmax(1) == digits)
    by_batch = model.predict((a, b, digits, sizes), 8, verbose=0)
    np.testing.assert_array_equal(by_batch[1][1], outputs[1][8:])
    np.testing.assert_array_equal(model.test_batch([a[:8], b[:8]])[0], outputs[0][:8])


def test_a_loss_needs_no_labels_and_may_look_at_the_weights(mode):
    network = Linear()
    model = dy2st.Model(network)
    model.prepare(optax.sgd(0.25), lambda outputs, labels: (network.w**2).sum())
    model.fit(X[:8], batch_size=8, verbose=0)
    np.testing.assert_allclose(network.w, Linear().w / 2)
    assert model.eval_batch(X[:8]) == model.train_batch(X[:8])
    np.testing.assert_allclose(network.w, Linear().w / 4)


def test_predict_and_summary_need_no_prepare(capsys):
    model = dy2st.Model(Noisy())
    (logits,) = model.predict_batch(X[:8])
    np.testing.assert_allclose(logits, Linear().forward(X[:8]), atol=1e-6)
    assert model.summary() == {"total_params": 20, "trainable_params": 15}
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["w", "[4,", "3]", "float32", "yes", "12"] in rows
    assert ["mean", "[4]", "float32", "no", "4"] in rows


def test_verbose(capsys):
    model, shown = prepared(), []
    for verbose in (0, 1, 2):
        model.fit(EVEN, batch_size=8, verbose=verbose)
        shown.append(capsys.readouterr().err)
    assert shown[0] == ""
    assert "2/2" in shown[1] and "acc=" in shown[1]
    assert shown[2].startswith("epoch 1/1: loss=") and shown[2].count("\n") == 1


def test_a_non_finite_loss_is_reported_and_changes_nothing(mode):
    bad = X[:16].copy()
    bad[9] = np.nan
    model, clean = prepared(), prepared()
    with pytest.warns(RuntimeWarning, match="non-finite.*epoch 1, first at batch 2"):
        history = model.fit((bad, Y[:16]), batch_size=8, shuffle=False, verbose=0)
    assert np.isnan(history["loss"][0])
    with pytest.warns(RuntimeWarning, match="non-finite"):
        model.train_batch(bad[8:], Y[:8])
    with pytest.warns(RuntimeWarning, match="non-finite"):
        model.evaluate((bad, Y[:16]), 8, verbose=0)
    model.train_batch(X[:8], Y[:8])
    with dy2st.enable_to_static_guard(False):
        clean.train_batch(X[:8], Y[:8])
        clean.train_batch(X[:8], Y[:8])
    assert_same_state(model, clean, atol=1e-6)


@pytest.mark.parametrize("where", ["in the forward pass", "amid the writes"])
def test_ctrl_c_leaves_a_model_that_can_go_on(where):
    class Interrupted(Noisy):
        armed = True

        def forward(self, x):
            outputs = super().forward(x)
            if where == "in the forward pass":
                self.interrupt()
            return outputs

        def interrupt(self):
            if self.steps == 4 and Interrupted.armed:
                Interrupted.armed = False
                raise KeyboardInterrupt

    network, options = Interrupted(), {"batch_size": 4, "epochs": 2, "verbose": 0}
    model, unbroken = prepared(network), prepared(Noisy())
    if where == "amid the writes":
        write = model._engine.network.write
        model._engine.network.write = lambda arrays: (
            write(arrays),
            "mean" in arrays and network.interrupt(),
        )
    with dy2st.enable_to_static_guard(False):
        with pytest.raises(KeyboardInterrupt):
            model.fit((X, Y), **options)
        assert network.steps == 3
        assert model.fit((X, Y), resume=True, **options) == unbroken.fit((X, Y), **options)
    assert_same_state(model, unbroken)


def test_ctrl_c_leaves_no_tracer_in_an_attribute_that_the_step_set():
    def interrupted(outputs, labels):
        raise KeyboardInterrupt

    model = prepared(Carrying(), loss=interrupted)
    with dy2st.enable_to_static_guard(False):
        with pytest.raises(KeyboardInterrupt):
            model.train_batch(X[:8], Y[:8])
        np.testing.assert_array_equal(model.predict_batch(X[:8])[0], Linear().forward(X[:8]))


@pytest.mark.parametrize("slope, fails", [(np.nan, True), (-np.inf, True), (3e38, False)])
def test_one_bad_value_in_a_large_gradient_is_found(slope, fails, recwarn):
    class Wide:
        def __init__(self):
            self.w = jnp.zeros((100, 50))

        def __call__(self, x):
            sloped = jax.custom_vjp(lambda w: w.sum())
            sloped.defvjp(lambda w: (w.sum(), None), lambda *_: (slopes,))
            return x.sum() + sloped(self.w)

    slopes = jnp.full((100, 50), 1.0 if fails else slope).at[57, 3].set(slope)
    model = prepared(Wide(), optax.sgd(1e-9), loss=lambda outputs, _: outputs, metrics=None)
    model.train_batch(X, Y)
    assert any("non-finite" in str(warning.message) for warning in recwarn) == fails
    assert model.state_dict()["w"].any() != fails


def test_no_step_is_given_memory_that_the_caller_may_fill_again(monkeypatch):
    """XLA may read a NumPy argument in place, after the call has returned."""
    model, given = prepared(), []
    for name in ("train", "evaluate", "predict"):
        step = getattr(model._engine.steps, name)

        def spy(*args, step=step):
            given.extend(jax.tree.leaves(args))
            return step(*args)

        monkeypatch.setattr(model._engine.steps, name, spy)
    for data in ((X, Y), [(X, Y)], list(zip(X, Y, strict=True))):
        model.fit(data, data, batch_size=20, shuffle=False, verbose=0)
    model.train_batch(X, Y)
    model.predict_batch(X)
    assert len(given) == 15
    assert not any(np.shares_memory(array, own) for array in given for own in (X, Y))
