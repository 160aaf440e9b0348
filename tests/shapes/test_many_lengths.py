import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.state import lengths
from tests.modes import Box, assert_same, outcome

LENGTHS = (3, 4, 5, 9, 16, 2, 1, 0, 7)


def ramp(length, *rest):
    return jax.device_put(
        np.sin(np.arange(length * np.prod(rest), dtype=np.float32)).reshape(length, *rest)
    )


def programs(function, calls, **options):
    """How many it takes to give eager mode's outcome for each of the calls."""
    static = dy2st.to_static(function, full_graph=True, **options)
    for args in calls:
        want, got = outcome(function, *args), outcome(static, *args)
        assert_same(want, got)
        assert list(map(type, jax.tree.leaves(got))) == list(map(type, jax.tree.leaves(want)))
    return static.trace_count


def test_lengths_share_a_program():
    def centre(x, y):
        return (x - x.sum(0)) * y[:, None] / (len(x) + 1) ** 0.5, x.shape, f"{len(y)} rows"

    assert programs(centre, [(ramp(n, 2), ramp(n)) for n in LENGTHS]) == 5


def test_numpy_inputs_share_one_too():
    assert programs(lambda x: x[::-1] * 2, [(np.arange(n, dtype=float),) for n in range(3, 9)]) == 3


def test_a_test_on_the_length_is_guarded():
    def by_length(x):
        return x.sum() if x.shape[0] == 9 else [x[1:], "long" if len(x) > 6 else "short"]

    assert programs(by_length, [(ramp(n),) for n in (2, 3, 4, 5, 6, 7, 8, 9, 10)]) == 5


def test_lengths_that_come_apart_raise():
    calls = [(ramp(a), ramp(b)) for a, b in [(2, 2), (3, 3), (4, 4), (5, 4), (6, 1), (6, 6)]]
    programs(jnp.add, calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.abs(jnp.fft.fft(x)),
        lambda x: [0] * len(x),
        lambda x: list(x),
        lambda x: jnp.linalg.norm(x, len(x) / 2),
    ],
)
def test_what_needs_a_fixed_length_gets_one(function):
    assert programs(function, [(ramp(n),) for n in range(2, 7)]) == 5


def test_input_spec_bounds_a_free_axis_sooner():
    calls = [(ramp(n, 2),) for n in (3, 4, 5)]
    assert programs(jnp.cumsum, calls, input_spec=[dy2st.InputSpec([None, 2])]) == 2


def test_a_length_that_comes_often_gets_its_own_program(monkeypatch):
    monkeypatch.setattr(lengths, "_HOT_CALLS", 5)
    static = dy2st.to_static(jnp.sum)
    for n in [2, 3, 4, *[5] * 10, 6, 5]:
        assert static(jnp.ones(n)) == n
    assert static.trace_count == 4
    assert "is bounded by 16: its length keeps changing" in static.explain()
    assert "has a length that comes often" in static.explain()


def test_gradients_and_transformations_of_a_bounded_program():
    def loss(w, x):
        return jnp.log(x * x * w).mean()

    static = dy2st.to_static(loss, full_graph=True)
    for n in range(3, 7):
        x, both = ramp(n) + 2, (0, 1)
        assert_same(jax.grad(loss, both)(2.0, x), jax.grad(static, both)(2.0, x))
    assert_same(loss(2.0, x), jax.jit(static)(2.0, x))


def test_a_python_position_does_not_retrace():
    def step(cache, new):
        cache.rows = cache.rows.at[cache.used : cache.used + 2].set(new)
        cache.used += 2
        return cache.rows[: cache.used].mean(), cache.rows[: cache.used], jnp.arange(cache.used)

    static = dy2st.to_static(step, full_graph=True)
    caches = [Box(rows=jnp.zeros(12), used=0) for _ in range(2)]
    for value in range(6):
        new = jnp.full(2, value, float)
        assert_same(step(caches[0], new), static(caches[1], new))
    assert static.trace_count == 2
    assert_same(step(caches[0], new), static(caches[1], new))  # Past the end.
