"""What is done otherwise where JAX's default device is a GPU, which these tests pretend it is."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.ir import direct, jaxprs
from dy2st.ir.passes import Use, finished
from tests.generated import ragged_nests
from tests.modes import assert_same


@pytest.fixture(autouse=True)
def pretend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def running_maximum(a):
    for i in range(1, len(a)):
        for j in range(a.shape[1]):
            if a[i, j] < a[i - 1, j]:
                a[i, j] = a[i - 1, j]
    return a[-1, :3].sum()


def smoothing(a):
    for _ in range(20):
        a[1:-1] = (a[:-2] + a[2:]) / 2
    return a[1, 1]


@pytest.mark.parametrize(
    "function, size, is_moved",
    [
        (running_maximum, 300, True),
        (smoothing, 20, True),
        (smoothing, 600, False),
        (lambda a: a @ a, 8, True),
        (lambda a: a @ a, 600, False),
        (lambda a: jnp.tanh(a), 8, False),
    ],
)
def test_small_numpy_work_stays_on_the_cpu(monkeypatch, function, size, is_moved):
    devices, run = [], direct._on_device
    monkeypatch.setattr(direct, "_on_device", lambda *a: (devices.append(a[0]), run(*a))[1])
    static = dy2st.to_static(function, full_graph=True)
    for seed in range(2):
        ours, theirs = (np.random.default_rng(seed).normal(size=(size, size)) for _ in range(2))
        assert_same((function(theirs), theirs), (static(ours), ours))
    assert devices == jax.devices("cpu")[:1] * 2 * is_moved
    assert static.trace_count == 1


def test_a_program_for_the_cpu_also_serves_a_callers_jit():
    static, a = dy2st.to_static(lambda a: np.sort(a) * 2, full_graph=True), np.float32([3, 1, 2])
    assert [static(a).tolist(), jax.jit(lambda: static(a))().tolist()] == [[2, 4, 6]] * 2


def equations_to_run(function, *args):
    static = dy2st.to_static(function, full_graph=True)
    assert_same(function(*args), static(*args), rtol=1e-4, atol=1e-4)
    [jaxpr] = static._cache.jaxprs()
    return list(jaxprs.equations(finished(jaxpr, Use.RUN_ON_GPU)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: jnp.stack([jnp.tanh(w @ row) for row in x]),
        lambda x, w: (x[x[:, 0] > 0.98] @ w).sum(),
    ],
)
def test_a_product_that_is_made_larger_keeps_its_precision(function):
    x, w = jnp.cos(jnp.arange(640.0)).reshape(40, 16), jnp.eye(16) / 3
    products = [e for e in equations_to_run(function, x, w) if e.primitive.name == "dot_general"]
    assert [e.params["precision"] for e in products] == [(jax.lax.Precision.HIGHEST,) * 2]


def test_no_window_starts_out_of_range(monkeypatch):
    def dropped(x, i):
        return x.at[4, 0].set(1.0).at[i, 1].add(2.0)

    args, starts = (jnp.arange(12.0).reshape(4, 3), jnp.array(9)), []
    update = jax.lax.dynamic_update_slice_p

    def recording(array, window, *at):
        starts.append([int(start) for start in at])
        return impl(array, window, *at)

    static, impl = dy2st.to_static(dropped, full_graph=True), update.impl
    assert_same(dropped(*args), static(*args))
    monkeypatch.setattr(update, "impl", recording)
    jaxprs.run(finished(static._cache.jaxprs()[0], Use.RUN_ON_GPU), *args)
    assert starts == [[3, 0], [3, 1]]


def loops_left(function, *inputs):
    """Checks a call on each input, and gives the counts of loops and of branches."""
    static = dy2st.to_static(function, full_graph=True)
    for value in inputs:
        assert_same(function(value), static(value))
    [jaxpr] = static._cache.jaxprs()
    names = [e.primitive.name for e in jaxprs.equations(finished(jaxpr, Use.RUN_ON_GPU))]
    return names.count("while") + names.count("scan"), names.count("cond")


def steps_to_one(n):
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


def each_until_done(ns):
    return jnp.array([steps_to_one(n + 1) for n in ns])


def endless_where_not_taken(ns):
    return jnp.array([steps_to_one(n) if n > 0 else -1 for n in ns])


def endless_once_ended(ns):
    def countdown(n):
        total = n
        while n > 0:
            total, n = total + steps_to_one(n), n - 3
        return total

    return jnp.array([countdown(n) for n in ns])


def up_to_its_own_index(ns):
    out = jnp.zeros(len(ns), int)
    for i in range(len(ns)):
        total = ns[0]
        for j in range(i):
            total = total * 3 % 101 + ns[i - j]
        out = out.at[i].set(total)
    return out


def bisecting_in_64_bits(ns):
    def root(n):
        low, high = 0.0, 8.0
        for _ in range(30):
            middle = (low + high) / 2
            if middle * middle == int(n):
                return middle
            low, high = (low, middle) if middle * middle > int(n) else (middle, high)
        return low

    return jnp.array([root(n) - 2 for n in ns])


@pytest.mark.parametrize(
    "function, loops",
    [
        (each_until_done, 1),
        (endless_where_not_taken, 1),
        (endless_once_ended, 2),
        (up_to_its_own_index, 1),
        (bisecting_in_64_bits, 1),
    ],
)
def test_inner_loops_that_end_at_other_times_run_together(function, loops):
    inputs = [jnp.arange(20) * 7 % 11, jnp.zeros(20, int), 19 - jnp.arange(20)]
    assert loops_left(function, *inputs) == (loops, 0)


def test_an_inner_loop_that_starts_from_the_trip_before_stays_in_its_loop():
    def chained(ns):
        last = ns[0]
        for n in ns:
            last = jnp.asarray(steps_to_one(last + n + 1))
        return last

    assert loops_left(chained, jnp.arange(20), jnp.ones(20, int))[0] == 2


@pytest.mark.parametrize("seed", [2, 8, 10, 11, 19, 30])
def test_generated_ragged_nests(seed):
    assert not ragged_nests.difference(seed)


@pytest.mark.parametrize("size, branches", [(5000, 0), (2**20, 1)])
def test_a_larger_arm_costs_less_than_a_branch(size, branches):
    def damped(x):
        if x[0] > 0:
            x = jnp.tanh(x) * 2
        return x

    assert loops_left(damped, jnp.ones(size), -jnp.ones(size)) == (0, branches)


@pytest.mark.parametrize("special", [3.0, 0.0, np.nan, np.inf])
def test_tiny_solves_in_a_loop_are_arithmetic_but_for_cholesky(special):
    def solving(a):
        x, factor = a[0], a
        for _ in range(20):
            x, factor = jnp.linalg.solve(a, x + 1), jnp.linalg.cholesky(a + x[0] * 0)
        return jnp.where(jnp.isfinite(x), x, np.nan), factor

    a = jnp.array([[2.0, 1, 0], [1, 4, 0], [0, 0, special]])
    names = {equation.primitive.name for equation in equations_to_run(solving, a)}
    assert "cholesky" in names and not names & {"lu", "triangular_solve"}


def test_a_call_waits_for_an_error_that_a_library_may_raise(monkeypatch):
    waits, wait = [], jax.block_until_ready
    monkeypatch.setattr(jax, "block_until_ready", lambda x: waits.append(x) or wait(x))
    checked = eqx.filter_jit(lambda x: eqx.error_if(x, x < 0, "negative"))
    for function, count in [(lambda x: x + 1, 0), (lambda x: checked(x), 1)]:
        static = dy2st.to_static(function, full_graph=True)
        static(jnp.array(1.0))
        waits.clear()
        static(jnp.array(2.0))
        assert len(waits) == count


def test_trips_that_tracing_unrolled_are_rolled_again():
    def by_time(xs):
        states = {-1: xs[0]}
        for t in range(len(xs)):
            states[t] = jnp.tanh(states[t - 1] / 2 + xs[t])
        return states[len(xs) - 1]

    assert loops_left(by_time, jnp.ones((100, 3)), jnp.zeros((100, 3))) == (1, 0)
