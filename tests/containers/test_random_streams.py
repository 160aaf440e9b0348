"""Draws give the numbers that eager mode gives, and leave each stream where it leaves it."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.host.streams import engine_of
from dy2st.ir import widths
from dy2st.libraries.streams.samplers import samplers_of, several
from tests.modes import Box, check_agrees, check_compiles, compiles, each, primitives

STREAMS = {
    "generator": lambda: np.random.default_rng(5),
    "legacy": lambda: np.random.RandomState(5),
    "python": lambda: random.Random(5),
}
BASICS = {
    "generator": ("random", "standard_normal", "integers"),
    "legacy": ("rand", "randn", "randint"),
    "python": ("random", "gauss", "randrange"),
}
EXACT = {"rtol": 1e-13, "atol": 0}


def position(stream):
    return [part.tolist() for part in engine_of(stream).read(stream)[:2]]


@pytest.mark.parametrize("kind", STREAMS)
def test_the_graphs_follow_the_stream_through_its_rare_paths(kind):
    stream, count = STREAMS[kind](), 20_001  # A normal deviate lies in the tail once in 4,000.
    engine, samplers = engine_of(stream), samplers_of(engine_of(stream))
    double, normal, below = (getattr(stream, name) for name in BASICS[kind])
    cases = [(samplers.double, double, ()), (samplers.normal, normal, ())]
    cases += [(samplers.below, below, (bound,)) for bound in (1, 5, 8, 2**31 + 1, 2**32 - 1)]
    for sampler, method, args in cases:
        with widths.wide(), jax.default_device(jax.devices("cpu")[0]):  # A GPU takes minutes.
            state, got = several(sampler, (count,), engine.read(stream), *map(np.uint64, args))
        np.testing.assert_allclose(got, [method(*args) for _ in range(count)], **EXACT)
        assert [part.tolist() for part in state[:2]] == position(stream)


def numpy_draws(rng, x):
    order = np.arange(5)
    rng.shuffle(order)
    return [
        rng.random(),
        rng.normal(float(x), 2.0),
        rng.uniform(-1, x, 3),
        rng.standard_normal((2, 2)),
        rng.choice(7),
        rng.choice(np.arange(4.0), 2, replace=False),
        rng.choice(2, p=np.array([float(x), 8 - float(x)]) / 8),
        rng.poisson(x),
        order,
    ]


def python_draws(rng, x):
    order = [1.5, 2.5, 3.5]
    rng.shuffle(order)
    return [
        rng.random(),
        rng.gauss(float(x), 2.0),
        rng.uniform(-1, float(x)),
        rng.randint(0, int(x)),
        rng.choice(["up", "down"]),
        rng.sample(range(9), 2),
        rng.choices([3, 4], [1, float(x)], k=2),
        rng.expovariate(float(x)),
        order,
    ]


@pytest.mark.parametrize("kind", STREAMS)
def test_draws_before_and_inside_a_branch(kind):
    draws = python_draws if kind == "python" else numpy_draws

    def scenario(static):
        rng = STREAMS[kind]()

        @static
        def f(x):
            first = draws(rng, x)
            return first, draws(rng, x) if x > 2 else None, rng.random()

        return each(f, 3.0, 1.0, 4.0), position(rng), getattr(f, "trace_count", 1)

    check_compiles(scenario, **EXACT)


@pytest.mark.parametrize("kind", [*STREAMS, "philox"])
def test_a_loop_whose_draws_decide_what_is_drawn(kind):
    def scenario(static):
        rng = STREAMS.get(kind, lambda: np.random.Generator(np.random.Philox(5)))()
        names = BASICS.get(kind, BASICS["generator"])
        double, normal, below = (getattr(rng, name) for name in names)

        def walk(limit):
            place, steps = 0.0, 0
            while abs(place) < limit:
                place += normal() if double() < 0.7 else float(below(3) - 1)
                steps += 1
            return place, steps

        if hasattr(walk := static(walk), "jaxpr") and kind in STREAMS:
            assert "dy2st_host_function" not in primitives(walk, jnp.array(1.0))
        return each(walk, 20.0, 0.0, 30.0), position(rng)

    check_compiles(scenario, rtol=1e-10)


@compiles
def test_the_global_streams_and_their_seeds(static):
    @static
    def f(x, seed):
        if seed:
            np.random.seed(seed)
            random.seed(seed)
        return x + np.random.rand() + np.random.randn(2) + random.random(), np.random.randint(9)

    return [f(jnp.ones(2), seed) for seed in (1, 0, 0, 2, 3)], random.random(), np.random.rand()


@compiles
def test_a_stream_that_is_made_inside(static):
    @static
    def f(x, seed):
        rng, twin = np.random.default_rng(seed), np.random.default_rng(seed)
        for _ in range(20):
            x = x + rng.normal()
        return x + twin.random(), rng

    results = [f(jnp.ones(2), seed) for seed in (1, 1, 2, 3, 4)]
    return [(x, rng.random()) for x, rng in results], getattr(f, "trace_count", 2)


@compiles
def test_an_exception_keeps_the_draws_before_it(static):
    rng = np.random.default_rng(0)

    @static
    def f(x):
        x = x + rng.random()
        if x < -10:
            raise KeyError("far out")
        try:
            if x < 0:
                raise ValueError("negative")
            return x + rng.random(3000).sum()
        except ValueError:
            return x * rng.random()

    return each(f, 1.0, -5.0, -20.0, 2.0), position(rng)


@compiles
def test_a_call_that_starts_again_draws_once(static):
    rng = random.Random(0)

    @static
    def f(x):
        seen = [rng.random()]
        while x > len(seen):
            seen.append(rng.random())
        return sum(seen)

    return each(f, 3, 100, [5]), position(rng)


def test_a_bad_parameter_gives_the_streams_own_error():
    def scenario(static):
        rng = np.random.default_rng(0)
        f = static(lambda x: rng.random() + rng.normal(0, x) + rng.poisson(x - 1))
        return each(f, 2.0, -1.0, 0.5, 3.0), position(rng)

    check_agrees(scenario)


@compiles
def test_streams_that_are_shared_on_some_calls(static):
    f = static(lambda a, b, x: x + a.random() - 2 * b.rng.random())
    one, other = np.random.default_rng(0), np.random.default_rng(1)
    pairs = [(one, other), (one, one), (other, one), (one, np.random.Generator(one.bit_generator))]
    return [f(a, Box(rng=b), jnp.ones(())) for a, b in pairs], position(one), position(other)


def test_where_python_would_draw_only_once_a_draw_is_refused_by_name(tmp_path):
    rng = np.random.default_rng(0)
    f = dy2st.to_static(lambda x: x + rng.normal(), full_graph=True)
    f(jnp.ones(2))
    inner = dy2st.to_static(lambda x: jax.jit(f)(x), full_graph=True)
    before = position(rng)
    for call in (jax.jit(f), inner, lambda x: dy2st.save(f, tmp_path / "model", [x])):
        with pytest.raises(dy2st.ConversionError, match=r"Generator\.normal\(\)"):
            call(jnp.ones(2))
    assert position(rng) == before


@pytest.mark.parametrize("start", [np.zeros(2), np.float64(1)])
def test_a_metropolis_chain_is_one_loop(start):
    def scenario(static):
        rng = np.random.default_rng(1)

        @static
        def chain(x):
            samples, thinned, accepted = [], [], 0
            for step in range(200):
                y = x + rng.normal(0, 0.5, np.shape(x) or None)
                gain = np.sum(x * x - y * y)
                if gain > 0 or rng.uniform() < math.exp(gain):
                    x, accepted = y, accepted + 1
                samples.append(x)
                if step >= 100 and step % 10 == 0:
                    thinned.append(gain)
            return np.array(samples), np.mean(thinned), accepted

        assert not hasattr(chain, "jaxpr") or primitives(chain, start).count("exp") < 10
        return chain(start), chain(start + 1), position(rng)

    check_compiles(scenario, rtol=1e-9)
