"""A loop that appends on known trips keeps only the rows of those trips."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.ir import jaxprs
from tests.modes import check_compiles, compiles, outcome, primitives

STEPS = 120


def step(u):
    return 0.9 * u + 0.1 * (u * u).mean() / (1 + u * u)


def frames(u):
    kept = []
    for n in range(STEPS):
        u = step(u)
        if n % 40 == 0:
            kept.append(u)
    return kept


def log_of_records(u):
    log = ["start"]
    for n in range(STEPS):
        u = step(u)
        if (n + 1) % 30 == 0:
            print(n)
            log.append({"step": n, "state": u, "phase": "late"})
    return log


def two_lists(u):
    steps, kept, sums = [], [], []
    for n in range(STEPS):
        u = step(u)
        sums.append(u.max())
        if n in (3, 50, STEPS - 1):
            steps.append(n)
            kept += [u, 2 * u]
    return steps, kept, sums


def nested_tests(u):
    kept = []
    for n in range(STEPS):
        u = step(u)
        if n % 20 == 0:
            if n > 50:
                kept.append(u)
            kept.append(-u)
    return kept


def also_by_the_data(u):
    kept = []
    for n in range(STEPS):
        u = step(u)
        if n % 20 == 0:
            if u.sum() > 1:
                kept.append(u)
    return kept


def in_each_epoch(u):
    kept = []
    for _ in range(20):
        for n in range(STEPS):
            u = step(u)
            if n % 70 == 1:
                kept.append(u)
    return kept


def may_raise(u):
    kept = []
    for n in range(STEPS):
        u = step(u)
        if u.sum() < -1:
            raise ValueError("negative")
        if n % 40 == 0:
            kept.append(u)
    return kept


@pytest.mark.parametrize("xp, size", [(jnp, 4), (jnp, 1024), (np, 1024)])
@pytest.mark.parametrize(
    "function",
    [frames, log_of_records, two_lists, nested_tests, also_by_the_data, in_each_epoch, may_raise],
)
def test_the_list_is_eager_modes(function, xp, size):
    def scenario(static):
        compiled = static(function)
        return [outcome(compiled, xp.linspace(low, 1, size)) for low in (0.0, 0.5, -9.0)]

    check_compiles(scenario)


@pytest.mark.parametrize("function", [frames, log_of_records, nested_tests])
def test_no_array_has_a_row_for_each_trip(function):
    graph = dy2st.to_static(function).jaxpr(u := jnp.ones(1024)).jaxpr
    sizes = [jaxprs.size_of(var) for e in jaxprs.equations(graph) for var in e.outvars]
    assert max(sizes) <= 12 * u.size


@pytest.mark.parametrize("size", [4, 1024])
def test_under_the_callers_transformations(size):
    def scenario(static):
        stacked, u = static(lambda u: jnp.stack(frames(u))), jnp.linspace(0, 1, size)
        slopes = jax.grad(lambda u: (stacked(u) ** 2).sum())(u)
        return slopes, jax.jit(static(frames))(u), jax.vmap(stacked)(jnp.stack([u, -u]))

    check_compiles(scenario)


def test_a_period_that_changes_between_calls():
    def every(u, period):
        kept = []
        for n in range(STEPS):
            u = step(u)
            if n % period == 0:
                kept.append(u)
        return kept

    def scenario(static):
        compiled = static(every)
        return [compiled(jnp.ones(1024), period) for period in (40, 30, 50, 40)]

    check_compiles(scenario)


def test_a_list_that_loses_its_first_item_gets_no_room_for_all_trips():
    graph = dy2st.to_static(sliding_window).jaxpr(u := jnp.ones(16)).jaxpr
    sizes = [jaxprs.size_of(var) for e in jaxprs.equations(graph) for var in e.outvars]
    assert max(sizes) < STEPS / 1.5 * u.size


@compiles
def test_an_item_can_be_taken_from_a_place_that_an_array_decides(static):
    def take_one(u):
        kept = [u[0] * n for n in range(STEPS) if n % 20 == 1]
        return kept.pop(int(u[1]) % 3), kept

    return [*map(static(take_one), jnp.arange(6.0).reshape(3, 2))]


@compiles
def test_a_long_list_of_known_length_is_returned_under_the_callers_jit(static):
    def run(u):
        for n in range(2 * STEPS):
            u = step(u)
            if n % 2 == 0:
                yield {"u": u}

    return jax.jit(static(lambda u: list(run(u))))(jnp.ones(3))


def by_name(u):
    kept = {}
    for n in range(STEPS):
        u = step(u)
        if n % 40 == 7 or n == STEPS - 1:
            kept[f"frame {n}"] = u
    return kept


def by_number_until_flat(u):
    kept = {}
    for n in range(STEPS):
        u = step(u)
        if n % 30:
            u = u * 1.01
        else:
            kept[n] = u
            if abs(u).max() < 0.01:
                break
    return kept, n


def means_of_stretches(u):
    recent, means = [], []
    for n in range(STEPS):
        u = step(u)
        recent.append(u[0])
        if n % 40 == 39:
            means.append(sum(recent) / len(recent))
            recent = []
    return means


def sliding_window(u):
    recent = []
    for _ in range(STEPS):
        u = step(u)
        recent.append(2 * u)
        if len(recent) > 5:
            recent.pop(0)
    return recent


def generated(u):
    def run(u):
        for n in range(STEPS):
            u = step(u)
            if n % 40 == 0:
                yield u

    return list(run(u)), tuple(run(-u))


@pytest.mark.parametrize("xp", [jnp, np])
@pytest.mark.parametrize(
    "function", [by_name, by_number_until_flat, means_of_stretches, sliding_window, generated]
)
def test_other_ways_to_keep_some_frames_leave_the_loop_rolled(function, xp):
    inputs = [xp.linspace(low, 1, 16) for low in (0.0, 0.5, -9.0)]
    check_compiles(lambda static: [*map(static(function), inputs)])
    assert primitives(dy2st.to_static(function), inputs[0]).count("div") < STEPS / 2
