"""A small loop with one costly arm is a kernel on its other trips, and does the same."""

import numpy as np
import pytest

import dy2st
from dy2st.ir import jaxprs
from dy2st.ir.passes import Use, finished
from tests.modes import check_compiles, on_the_cpu, outcome

STEPS, SIZE = 600, 5000


def advance(u):
    return 0.99 * u + 0.01 * np.roll(u, 1)


def prints(u):
    for step in range(STEPS):
        u = advance(u)
        if step % 100 == 0 or step == STEPS - 1:
            print(step, f"{u.max():.6f}")
    return u


def converges(u):
    firsts = []
    for step in range(STEPS):
        u = advance(u)
        firsts.append(u[0])
        if step % 50 == 49 and u.max() < 1.5:
            break
    return u, step, firsts


def keeps_rows(u):
    firsts = []
    for step in range(STEPS):
        if step % 250 != 0:
            u = advance(u)
        else:
            u = np.sort(u)
        firsts.append(u[0])
    return np.array(firsts)


def follows_a_carry(u):
    level = u[0]
    for _ in range(STEPS):
        if level > 1:
            u, level = u / u.max(), level - 1
        u, level = advance(u), level + 0.013
    return u, level


def raises(u):
    for step in range(STEPS):
        u[:] = advance(u)
        if step % 100 == 99 and u.max() < 1.5:
            raise ValueError(f"flat at {step}")


def until_flat(u):
    step = 0
    while u[0] - u[1] > -0.5 and step < STEPS:
        u, step = advance(u), step + 1
        if step % 100 == 0:
            print(step, f"{u.max():.6f}")
    return u, step


FUNCTIONS = [until_flat, prints, converges, keeps_rows, follows_a_carry, raises]


def start(scale):
    return scale * np.random.default_rng(0).random(SIZE)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_agrees(function):
    def scenario(static):
        compiled, inputs = static(function), [*map(start, (1.0, 1.7, 9.0))]
        return [outcome(compiled, u) for u in inputs], inputs

    check_compiles(scenario)


@on_the_cpu
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_other_trips_are_a_kernel(function):
    static = dy2st.to_static(function, full_graph=True)
    outcome(static, start(1.0))
    direct = finished(static._cache.entries[0].graph.jaxpr, Use.RUN_ON_CPU)
    calls = [e for e in jaxprs.equations(direct) if "xla_metadata_call" in e.primitive.name]
    inner = [e for call in calls for body in jaxprs.inner_jaxprs(call) for e in body.eqns]
    assert "while" in [equation.primitive.name for equation in inner]
