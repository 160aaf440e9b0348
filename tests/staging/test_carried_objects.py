"""A rolled loop that keeps or appends the objects that it carries, which stay the same objects."""

import collections
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import dy2st
from tests.modes import Box, check_agrees, check_compiles, compiles, outcome, primitives

X = jnp.linspace(0.1, 0.9, 3)
TRIPS = 16


class Dicts:
    def make(value):
        return {"x": value, "a": value}

    def get(state):
        return state["x"]

    def put(state, value):
        state["x"] = value


class Nested:
    def make(value):
        return Box(inner=[value])

    def get(state):
        return state.inner[0]

    def put(state, value):
        state.inner[0] = value


class Arrays:
    def make(value):
        return np.array(value)

    def get(state):
        return state * 1

    def put(state, value):
        state[:] = value


def before(kind, state, items):
    for _ in range(TRIPS):
        items.append(state)
        state = kind.make(np.sin(kind.get(state)))
    return state


def after(kind, state, items):
    for _ in range(TRIPS):
        state = kind.make(np.sin(kind.get(state)))
        items.append(state)
    return state


def both(kind, state, items):
    for _ in range(TRIPS):
        items.append(state)
        state = kind.make(np.sin(kind.get(state)))
        items.append(state)
    return state


def a_trip_later(kind, state, items):
    last = kind.make(kind.get(state) + 1)
    for _ in range(TRIPS):
        last, state = state, kind.make(np.sin(kind.get(state) + kind.get(last)))
        items.append(state)
    return last


def written_on_the_next_trip(kind, state, items):
    for _ in range(TRIPS):
        kind.put(state, kind.get(state) + 1)
        state = kind.make(np.sin(kind.get(state)))
        items.append(state)
    return state


def written_two_trips_later(kind, state, items):
    last = kind.make(kind.get(state) + 1)
    for _ in range(TRIPS):
        kind.put(last, kind.get(last) + 1)
        last, state = state, kind.make(np.sin(kind.get(state)))
        items.append(state)
    return last


def written_and_appended(kind, state, items):
    for _ in range(TRIPS):
        kind.put(state, kind.get(state) + 1)
        items.append(state)
        state = kind.make(np.sin(kind.get(state)))
    return state


def kept_or_replaced(kind, state, items):
    for trip in range(TRIPS):
        proposal = kind.make(np.sin(kind.get(state) + trip))
        if kind.get(proposal)[0] > 0.5:
            state = proposal
        items.append(state)
    return state


def appended_and_maybe_replaced(kind, state, items):
    for trip in range(TRIPS):
        items.append(state)
        proposal = kind.make(np.sin(kind.get(state) + trip))
        state = proposal if kind.get(proposal)[0] > 0.5 else state
    return state


CERTAIN = [before, after, both, a_trip_later]
LOOPS = [
    *CERTAIN,
    written_on_the_next_trip,
    written_two_trips_later,
    written_and_appended,
    kept_or_replaced,
    appended_and_maybe_replaced,
]
TARGETS = ["nothing", "first", "last", 1, -1]


def writing_afterwards(loop, kind, target):
    def function(first):
        items = []
        last = loop(kind, first, items)
        if target != "nothing":
            written = (
                items[target] if type(target) is int else {"first": first, "last": last}[target]
            )
            kind.put(written, kind.get(written) * 0)
        return [kind.get(state) for state in (first, last, *items)]

    return function


@pytest.mark.parametrize(
    ("loop", "kind"),
    [*itertools.product(LOOPS, [Dicts, Arrays]), *itertools.product(CERTAIN, [Nested])],
)
def test_a_write_after_the_loop_reaches_each_name_for_the_object(loop, kind):
    def scenario(static):
        functions = [writing_afterwards(loop, kind, target) for target in TARGETS]
        return [static(function)(kind.make(np.array([0.1, 0.2]))) for function in functions]

    check_agrees(scenario)


@pytest.mark.parametrize("loop", CERTAIN)
def test_such_a_write_leaves_the_loop_rolled(loop):
    static = dy2st.to_static(writing_afterwards(loop, Dicts, -1), full_graph=True)
    assert primitives(static, Dicts.make(np.ones(2))).count("sin") == 1


@pytest.mark.parametrize(("loop", "kind"), [*itertools.product(LOOPS, [Dicts, Arrays])])
def test_the_callers_own_object_comes_back_in_the_list(loop, kind):
    def function(first):
        loop(kind, first, items := [])
        return items

    def scenario(static):
        first = kind.make(np.array([0.1, 0.2]))
        return [item is first for item in static(function)(first)]

    check_agrees(scenario)


def metropolis(state, key):
    def energy(state):
        return (state["mean"] ** 2).sum() + jnp.sin(state["log_scale"])

    samples = []
    for _ in range(100):
        key, move, coin = jax.random.split(key, 3)
        proposal = jax.tree.map(lambda v: v + jax.random.normal(move, v.shape), state)
        if jnp.log(jax.random.uniform(coin)) < energy(state) - energy(proposal):
            state = proposal
        samples.append(state)
    return jax.tree.map(lambda *rows: jnp.stack(rows), *samples), samples[:3]


def with_a_target_network(weights, key):
    target = weights
    for step in range(100):
        weights = jax.tree.map(lambda w, t: jnp.sin(w) + t / 2, weights, target)
        if step % 25 == 0:
            target = weights
    return weights, target


def with_a_window(weights, key):
    window = collections.deque(maxlen=5)
    for _ in range(100):
        weights = {**weights, "log_scale": jnp.sin(weights["log_scale"] + 1)}
        window.append(weights)
    return jax.tree.map(lambda *rows: sum(rows), *window)


@pytest.mark.parametrize(
    ("function", "sines"), [(metropolis, 2), (with_a_target_network, 2), (with_a_window, 7)]
)
def test_these_loops_over_trees_are_rolled(function, sines):
    args = {"mean": X, "log_scale": X[0]}, jax.random.key(0)
    check_compiles(lambda static: static(function)(*args), rtol=1e-4, atol=1e-4)
    assert primitives(dy2st.to_static(function, full_graph=True), *args).count("sin") <= sines


def test_a_variable_that_a_lambda_captures_costs_no_peeled_trip():
    def function(tree):
        for _ in range(100):
            scale = jnp.sin(tree["x"]).sum()
            tree = jax.tree.map(lambda leaf: leaf * scale, tree)  # noqa: B023
        return tree, scale

    check_compiles(lambda static: static(function)({"x": X}))
    assert primitives(dy2st.to_static(function, full_graph=True), {"x": X}).count("sin") == 1


@pytest.mark.parametrize("first_read", [0, 1])
def test_a_variable_from_the_trip_before_is_unbound_only_on_the_first(first_read):
    def function(x):
        def earlier():
            return last

        for trip in range(50):
            if trip >= first_read:
                x = x + earlier()
            last = jnp.sin(x)
        return x

    check_compiles(lambda static: outcome(static(function), X), rtol=1e-4)


def test_the_rows_of_appended_trees_are_stacked_without_being_cut_apart():
    static = dy2st.to_static(lambda *args: metropolis(*args)[0], full_graph=True)
    assert len(primitives(static, {"mean": X, "log_scale": X[0]}, jax.random.key(0))) < 300


def test_a_list_that_each_trip_reads_and_appends_to_has_room_for_all():
    def function(x):
        history = [x]
        for _ in range(1000):
            history.append(history[-1] * 0.99)
        return jnp.stack(history)

    def scenario(static):
        history = (run := static(function))(X)
        assert getattr(run, "trace_count", 1) == 1
        return history

    check_compiles(scenario)


def train_state():
    model = nn.Sequential([nn.Dense(2), jnp.sin])
    params = model.init(jax.random.key(0), X)
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))


def train_step(state):
    grads = jax.grad(lambda params: state.apply_fn(params, X).sum())(state.params)
    return state.apply_gradients(grads=grads)


def train(state):
    for _ in range(100):
        state = train_step(state)
    return state


@pytest.mark.parametrize("function", [train_step, train])
def test_a_train_states_count_stays_a_python_number_and_needs_two_programs(function):
    def scenario(static):
        run, state = static(function), train_state()
        for _ in range(4):
            state = run(state)
        assert getattr(run, "trace_count", 0) <= 2
        return isinstance(state.step, int), state.step, state.params

    check_compiles(scenario, rtol=1e-3, atol=1e-4)


def test_a_count_in_an_object_that_each_trip_replaces_costs_no_peeled_trip():
    assert primitives(dy2st.to_static(train, full_graph=True), train_state()).count("cos") == 1


@compiles
def test_a_number_that_only_the_first_trip_changes_stays_a_python_value(static):
    def function(x):
        state = {"x": x, "width": 1}
        for _ in range(100):
            state = {"x": jnp.sin(state["x"]) + x[: state["width"]].sum(), "width": 2}
        return state["x"].reshape(-1, 3 * state["width"] // 2)

    return static(function)(X)
