import math

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dy2st
from tests.modes import Box, assert_same, compiles, observe


def schedule(box, x, rate):
    box.calls += 1
    return x - rate * 0.99**box.calls * min(1, box.calls / 10) * math.sqrt(rate)


def logged(box, x, rate):
    box.calls += 1
    print(f"step {box.calls}: {rate:.4f}", rate, "%d" % box.calls)
    return jax.tree.map(lambda p: p - rate * p, {"x": x}), jnp.asarray(rate) * box.calls


def periodic(box, x, rate):
    box.calls += 1
    return x * rate if box.calls % 10 == 0 else x + jax.random.normal(jax.random.key(box.calls))


def optimized(box, x, rate):
    box.calls += 1
    optimizer = optax.sgd(rate)
    return optax.apply_updates(x, optimizer.update(x, optimizer.init(x))[0])


def staged(box, x, rate):
    box.calls += 1
    while x.sum() > rate:
        x = x * 0.5
    for i in range(20):
        x = x + rate * x
    return x * np.float32(rate)


def decayed(box, x, rate):
    box.calls += 1
    for i in range(20):
        x = x + rate * 0.5**i
    return x


@pytest.mark.parametrize("function", [schedule, logged, periodic, optimized, staged, decayed])
def test_a_hundred_values_build_at_most_three_programs(function):
    static = dy2st.to_static(function, full_graph=True)

    def scenario(f):
        box = Box(calls=0)
        results = [f(box, jnp.ones(2), 0.1 / (1 + n)) for n in range(100)]
        return results, repr(box.calls)

    assert_same(observe(scenario, function), observe(scenario, static))
    assert static.trace_count <= 3


def test_a_number_that_a_library_needs_stays_a_guard():
    f = dy2st.to_static(lambda x, axis: x.sum(axis=axis) + jnp.zeros(axis + 2), full_graph=True)
    assert [f(jnp.ones((3, 2)), axis).tolist() for axis in (0, 1, 0)] == [[3, 3], [2, 2, 2], [3, 3]]


def test_a_function_that_keeps_retracing_settles_and_warns_once(monkeypatch):
    f = dy2st.to_static(lambda name, x: (name.upper(), x + 1))
    monkeypatch.setattr(dy2st.function.retracing, "clock", lambda: float(f.trace_count))
    with pytest.warns(dy2st.FallbackWarning, match="name has another value") as caught:
        assert [f(f"n{n}", jnp.array(n)) for n in range(40)] == [
            (f"N{n}", n + 1) for n in range(40)
        ]
    assert len(caught) == 1
    assert f.trace_count == dy2st.function.retracing.MAX_BUILDS_IN_A_ROW + 1
    assert dy2st.compare(f, "n0", jnp.array(1)).compiled


def test_a_function_settles_though_each_trace_has_another_cause(monkeypatch):
    f = dy2st.to_static(lambda names, x: ("".join(names), x + 1))
    monkeypatch.setattr(dy2st.function.retracing, "clock", lambda: float(f.trace_count))
    names = ["a"] * 40
    with pytest.warns(dy2st.FallbackWarning, match="nearly every call") as caught:
        for n in range(40):
            names[n] = "b"
            assert f(names, jnp.array(n)) == ("".join(names), n + 1)
    assert len(caught) == 1 and f.trace_count == dy2st.function.retracing.MAX_BUILDS_FOR_ANY_CAUSE


def test_the_cache_is_bounded_and_warns_once_with_the_guard():
    f = dy2st.to_static(lambda name: name.upper(), full_graph=True)
    with pytest.warns(UserWarning, match="name has another value") as caught:
        assert [f(f"n{n}") for n in range(70)] == [f"N{n}" for n in range(70)]
    assert len(caught) == 1
    assert len(f._cache.entries) == dy2st.function.cache.MAX_PROGRAMS


@compiles
def test_numbers_stay_exact_through_a_transformation(static):
    def loss(x, step, settings, *more, **named):
        print(type(step).__name__, step * 10**10, settings["rate"], more, named)
        return x * settings["rate"] * (step * 3000000019 % 7)

    @static
    def f(x, step, rate):
        total = jax.grad(loss)(x, step, {"rate": rate}, rate, again=step)
        for index in range(20):
            total += jax.grad(lambda x, n: x * (n * 100000 * 100000 % 7))(x, index)
        return total

    return [f(jnp.array(1.0), step, step / 3) for step in range(1, 5)]


@compiles
def test_libraries_that_keep_or_filter_numbers(static):
    class Scale(nn.Module):
        step: int

        def __call__(self, x):
            return x * (self.step * 10**10 % 7)

    @static
    def f(x, step, rate):
        gradients = eqx.filter_grad(lambda pair: pair[0] * pair[1])((x, rate))
        _, (kept,) = jax.grad(lambda x: (x, (step,)), has_aux=True)(x)
        return gradients, eqx.is_array(rate), kept * 10**10, Scale(step).apply({}, x)

    return [f(jnp.array(1.0), step, step / 3) for step in range(1, 5)]


def counted(box, x):
    for _ in range(20):
        box.calls += 1
        x = x * 0.5 + 0.9 ** (2 * (box.calls + 1))
    return x


def counted_in_a_nest(box, x):
    for _ in range(20):
        for _ in range(30):
            box.calls = 1 + box.calls
            x = x * 0.5 + box.calls % 7
        box.calls -= 3
    return x


def timed(box, x):
    for _ in range(50):
        box.time += box.calls * 0.001
        box.calls += 1
        x = x * 0.5 + math.sin(box.time)
    return x


def summed(box, x):
    total = 0
    for _ in range(20):
        box.calls += 2
        total += box.calls
        x = x * 0.5 + total
    return x, total


def counted_until(box, x):
    for _ in range(40):
        box.calls += 1
        x = x * 1.5
        if x.sum() > box.calls:
            break
    return x


def counted_aloud(box, x):
    ring = np.arange(200.0)
    for _ in range(20):
        box.calls += 1
        print(f"step {box.calls}", box.calls * 2**40, box.calls / 3)
        x = x + np.float64(2) * box.calls + ring[box.calls] + ring[box.calls : box.calls + 2].sum()
    return x


def counted_in_a_while(box, x):
    trips = 0
    while trips < 40:
        trips, box.calls = trips + 1, box.calls + 1
        x = x * 0.5 + box.calls
    return x


@pytest.mark.parametrize(
    "function",
    [counted, counted_in_a_nest, timed, summed, counted_until, counted_aloud, counted_in_a_while],
)
def test_a_rolled_loop_goes_on_from_the_last_calls_counter(function):
    static = dy2st.to_static(function, full_graph=True)

    def scenario(f):
        box = Box(calls=0, time=0.0)
        return [(f(box, jnp.ones(2)), box.calls, box.time) for _ in range(8)]

    assert_same(observe(scenario, function), observe(scenario, static))
    assert static.trace_count <= 3
    assert "unrolled" not in static.explain()
