"""Objects that are one in eager mode are one for the caller, whichever path made them so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, check_compiles, compiles, primitives

MAKERS = {
    "dict": lambda value: {"value": value, "inner": [value]},
    "object": lambda value: Box(value=value),
    "array": lambda value: np.zeros(2) + np.asarray(value),
}
of_each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def sharing(objects):
    """For each object, the first place at which it stands."""
    return [next(n for n, other in enumerate(objects) if other is obj) for obj in objects]


def check_sharing(function, *inputs):
    def scenario(static):
        decorated = static(function)
        results = [decorated(jnp.array(value)) for value in inputs]
        patterns = [sharing(result) for result in results]
        assert any(pattern != patterns[0] for pattern in patterns)
        return results, patterns

    check_compiles(scenario)


@of_each_kind
def test_a_branch_keeps_one_of_two(make):
    def choose(x):
        first, second = make(x), make(x + 1)
        return first, second, (first if x > 0 else second)

    check_sharing(choose, 1.0, -1.0)


@of_each_kind
def test_an_arm_makes_one_object_or_two(make):
    def pair(x):
        if x > 0:
            first = second = make(x)
        else:
            first, second = make(x), make(x)
        return first, second

    check_sharing(pair, 1.0, -1.0)


@of_each_kind
@pytest.mark.parametrize("is_counted", [True, False])
def test_the_best_so_far_may_be_the_last(make, is_counted):
    def search(last):
        start = best = state = make(last * 0)
        for step in range(20 if is_counted else last * 0 + 20):
            state = make(last + step)
            if step <= last:
                best = state
        return start, best, state

    check_sharing(search, -1, 18, 19)


@of_each_kind
def test_appended_objects_repeat(make):
    def record(period):
        best, history = make(period), []
        for step in range(20):
            if step % period == 1:
                best = make(period + step)
            history.append(best)
        return [*history, best]

    check_sharing(record, 1, 3, 7)


def test_trips_of_a_deep_nest_are_told_apart():
    def nest(wanted):
        kept = state = [wanted]
        two = wanted * 0 + 2
        for a in range(two):
            for b in range(two):
                for c in range(two):
                    for d in range(two):
                        state = [wanted]
                        if 8 * a + 4 * b + 2 * c + d == wanted:
                            kept = state
        return kept, state

    check_sharing(nest, 7, 11, 13, 14, 15)


@compiles
def test_an_option_that_is_not_chosen_stands_for_nothing(static):
    @static
    def search(last):
        found, state = None, {"inner": [last]}
        for step in range(last * 0 + 4):
            state = {"inner": [last + step]}
            found = state if step <= last else None
        return found, state

    results = [search(jnp.array(last)) for last in (1, 3)]
    return results, [sharing(result) for result in results]


@compiles
def test_stored_objects_stay_one_for_later_writes(static):
    @static
    def step(model, loss):
        model.params = {"w": model.params["w"] + 1}
        if loss < model.least:
            model.best, model.least = model.params, loss

    model = Box(params={"w": jnp.zeros(2)}, best={"w": jnp.ones(2)}, least=jnp.array(9.0))
    seen = []
    for loss in (3.0, 4.0, 2.0, 1.0, 5.0):
        step(model, jnp.array(loss))
        model.params["w"] = model.params["w"] * 2
        seen.append(model.best["w"])
    return seen


def _keep_or_replace(x, gives_both):
    best = state = {"x": x}
    for _ in range(20):
        state = {"x": jnp.cos(state["x"])}
        if state["x"] < best["x"]:
            best = state
    return (best, state) if gives_both else best


def test_only_a_function_that_hands_out_both_pays():
    static = dy2st.to_static(_keep_or_replace, full_graph=True)
    assert "concatenate" in primitives(static, jnp.array(1.0), True)
    assert "concatenate" not in primitives(static, jnp.array(1.0), False)


def test_under_a_callers_transformations():
    static, xs = dy2st.to_static(_keep_or_replace, full_graph=True), jnp.array([0.1, 1.5])
    best, state = jax.jit(jax.vmap(lambda x: static(x, True)))(xs)
    want = [[part["x"] for part in _keep_or_replace(x, True)] for x in xs]
    np.testing.assert_allclose(np.stack([best["x"], state["x"]], 1), want, rtol=1e-5)
    slopes = [jax.grad(lambda x, f=f: f(x, True)[0]["x"])(1.5) for f in (static, _keep_or_replace)]
    np.testing.assert_allclose(*slopes, rtol=1e-5)
