import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import compiles, each


def test_text_and_switches(capsys):
    hidden = jnp.arange(4.0, dtype="float32")
    assert dy2st.Print(hidden, "layer", summarize=2) is hidden
    dy2st.Print(hidden, print_tensor_name=False, print_tensor_type=False, print_tensor_shape=False)
    assert capsys.readouterr().out.splitlines() == [
        "layer name=hidden dtype=float32 shape=(4,) data=[0.0 1.0 ...]",
        "data=[0.0 1.0 2.0 3.0]",
    ]
    with pytest.raises(ValueError, match="print_phase"):
        dy2st.Print(hidden, print_phase="sideways")


@pytest.mark.parametrize("phase", ["forward", "backward", "both"])
def test_phases_in_branches_and_loops_match_eager(phase, capsys):
    def loss(x):
        while x < 8:
            x = dy2st.Print(x, "trip", print_phase=phase) * 2
            if x > 5:
                x = dy2st.Print(x, "large", print_phase=phase) + 1
        for _ in range(16):
            x = dy2st.Print(x, "rolled", print_phase=phase) * 1
        return x * 3

    outputs = []
    for run in (jax.grad(loss), jax.grad(dy2st.to_static(loss)), dy2st.to_static(jax.grad(loss))):
        assert run(jnp.array(1.5)) == 24
        jax.effects_barrier()
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] == outputs[2]
    assert outputs[0].count("trip") == {"both": 6}.get(phase, 3)
    assert ("(gradient)" in outputs[0]) == (phase != "forward")


@pytest.mark.parametrize("enabled", [False, True])
def test_first_n_counts_across_calls(enabled, capsys):
    f = dy2st.to_static(lambda x: dy2st.Print(x, f"mode {enabled}", first_n=3) + 1)
    with dy2st.enable_to_static_guard(enabled):
        each(f, 1.0, 2.0, [3.0], 4.0, 5.0)
    assert capsys.readouterr().out.count("mode") == 3


def test_other_transformations_see_an_identity(capsys):
    f = dy2st.to_static(lambda x: dy2st.Print(x, print_phase="backward") ** 2 if x > 0 else x)
    assert jax.jvp(f, (jnp.array(3.0),), (jnp.array(1.0),)) == (9, 6)
    assert capsys.readouterr().out == ""
    np.testing.assert_array_equal(jax.vmap(jax.grad(f))(jnp.array([2.0, -1.0])), [4, 1])
    jax.effects_barrier()
    assert capsys.readouterr().out.count("gradient") == 1


@compiles
def test_tap_is_an_identity(static):
    return each(static(lambda x: dy2st.tap(x * 2, "doubled") + 1), 1.0)
