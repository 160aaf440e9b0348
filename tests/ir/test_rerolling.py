"""A loop that tracing has to unroll is one loop again before XLA sees it."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.ir import jaxprs
from dy2st.ir.graph import Graph
from dy2st.ir.passes import Use
from dy2st.ir.passes.rerolling import reroll
from tests.modes import assert_same, check_compiles, outcome

TRIPS = 120


def a_tuple_grows(xp, xs):
    x, seen = xs[0], ()
    for _ in range(TRIPS):
        x = xp.sin(x) + 0.1
        seen += (x,)
    return xp.stack(seen, axis=1)


def a_list_is_copied(xp, xs):
    x, seen = xs[0], [xs[1]]
    for step in range(TRIPS):
        x = xp.sin(x) + xs[step] * (step / 7)
        seen = seen + [x]
    return xp.concatenate(seen[::-1]), seen[5], x


def a_list_has_places(xp, xs):
    x, seen = xs[0], [None] * TRIPS
    for step in range(TRIPS):
        x = xp.sin(x + xs[step])
        seen[step : step + 1] = [x]
    return xp.array(seen)


def a_dict_is_keyed_by_the_step(xp, xs):
    states, total = {-2: xs[0], -1: xs[1]}, 0
    for step in range(TRIPS):
        states[step] = xp.sin(states[step - 1]) - states[step - 2] / 2 + xs[step]
    for step in reversed(range(TRIPS)):
        total = total * 0.9 + states[step] * states[step - 1]
    return total, states


def each_trip_branches(xp, xs):
    states = {-1: xs[0]}
    for step in range(TRIPS):
        x = xp.sin(states[step - 1] + xs[step])
        if x.sum() > 0:
            x = -2 * x
        states[step] = x
    return states[TRIPS - 1], states[TRIPS - 2]


def a_trip_may_raise(xp, xs):
    states = {-1: xs[0]}
    for step in range(TRIPS):
        states[step] = xp.sin(states[step - 1]) + xs[step]
        if states[step][0] > 50:
            raise ValueError("too large")
    return states[TRIPS - 1]


LOOPS = [
    a_tuple_grows,
    a_list_is_copied,
    a_list_has_places,
    a_dict_is_keyed_by_the_step,
    each_trip_branches,
    a_trip_may_raise,
]


def sines(jaxpr):
    return sum(equation.primitive.name == "sin" for equation in jaxprs.equations(jaxpr))


@pytest.mark.parametrize("xp", [jnp, np], ids=["jax", "numpy"])
@pytest.mark.parametrize("loop", LOOPS)
def test_an_unrolled_loop_is_rolled_again(loop, xp):
    made = []

    def scenario(static):
        made.append(run := static(lambda xs: loop(xp, xs)))
        inputs = np.random.default_rng(0).normal(size=(3, TRIPS, 3)) * [[[0.1]], [[0.3]], [[100]]]
        return [outcome(run, xp.asarray(xs)) for xs in inputs[: 2 + (loop is a_trip_may_raise)]]

    check_compiles(scenario, rtol=1e-3, atol=1e-3)
    [graph] = made[-1]._cache.jaxprs()
    assert sines(graph) >= TRIPS
    assert sines(reroll(graph)) <= 4


def test_large_operands_are_not_copied_into_a_stack():
    def layers(weights, x):
        for weight in weights:
            x = jnp.sin(x @ weight) * 2 + 1
        return x

    def graph(width):
        return jax.make_jaxpr(layers)([jnp.eye(width)] * 60, jnp.ones(width)).jaxpr

    assert (sines(reroll(graph(4))), sines(reroll(graph(128)))) == (1, 60)


def test_large_results_are_not_queued_for_later_trips():
    def recurrence(before, x):
        for _ in range(80):
            before, x = x, jnp.sin(x) * 2 - before
        return x

    def graph(size):
        return jax.make_jaxpr(recurrence)(jnp.ones(size), jnp.ones(size)).jaxpr

    assert (sines(reroll(graph(8))), sines(reroll(graph(2**16)))) == (1, 80)


def test_keys_and_prints_keep_their_order():
    def function(key):
        keys = {-1: key}
        for step in range(200):
            keys[step] = jax.random.fold_in(jax.random.split(keys[step - 1])[0], step)
            if step == 100:
                print(jax.random.bits(keys[step]))
        return jax.random.key_data(jnp.stack([*keys.values()]))

    check_compiles(lambda static: static(function)(jax.random.key(0)))
    (static := dy2st.to_static(function, full_graph=True))(jax.random.key(0))
    [graph] = static._cache.jaxprs()
    assert sum(e.primitive.name == "random_split" for e in jaxprs.equations(reroll(graph))) <= 6


_STEPS = [
    lambda a, b, t: a + b,
    lambda a, b, t: a - b * t,
    lambda a, b, t: jnp.where(a > t % 5, b, a ^ t),
    lambda a, b, t: jnp.concatenate([a, b])[t % 4 : t % 4 + 3],
    lambda a, b, t: jnp.concatenate([a, b])[t % 2 :: 2],
    lambda a, b, t: a.at[t % 3].set(b[0]),
    lambda a, b, t: jax.lax.cond(a[0] > b[0], lambda: a + 1, lambda: b + t // 50),
]


def _generated(seed):
    """Loops of integer steps whose operands lag, skip and come from earlier loops."""

    def function(xs):
        draw, values = random.Random(seed), [*xs]
        for _ in range(2):
            earlier, count = values.copy(), draw.randrange(60, 90)
            odd_trip = draw.randrange(2 * count)
            body = [
                (draw.choice(_STEPS), draw.randrange(1, 7), draw.choice([-1, 0, 1, 3]))
                for _ in range(draw.randrange(2, 4))
            ]
            for trip in range(count):
                for step, lag, stride in body:
                    other = earlier[trip * stride % len(earlier)]
                    before = values[-lag - (trip == odd_trip)]
                    values.append(step(before, other + values[-1], trip))
        return values[-1], draw.choice(values), jnp.stack(values[:: draw.choice([1, -1, 2, 7])])

    return function


def test_generated_loops_give_the_same_integers():
    xs, rolled = jnp.arange(30, dtype=np.int32).reshape(10, 3), 0
    for seed in range(6):
        function = _generated(seed)
        graph = Graph.trace(function, jax.typeof(xs))
        got = jax.jit(functools.partial(graph, use=Use.RUN_ON_CPU))(xs)
        assert_same([*function(xs)], got)
        rolled += reroll(graph.jaxpr) is not graph.jaxpr
    assert rolled >= 3
