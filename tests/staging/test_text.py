"""Text that is built from arrays, where it crosses a branch or a loop."""

import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, check_agrees, check_compiles, outcome

MAKERS = [jnp.array, lambda value: np.array(value)[()]]


def raising(x, n):
    if x > 1:
        raise ValueError(f"{n}")
    if x < 1:
        raise ValueError(f"{x}")


def logged_while(x, n):
    log = []
    while x < 4:
        log.append(f"{n}" if x > 1 else f"{x}")
        x = x + 1
    return log


def logged_by_arm(x, n):
    log = []
    for _ in range(20):
        if x > 3:
            log.append(f"{n}")
        elif x > 1:
            log.append(f"{x}")
        x = x + 0.25
    return log


def logged_each_trip(x, n):
    log = [f"{n}"]
    for _ in range(20):
        log.append(f"{n}" if x > 3 else f"{x}")
        x = x + 0.25
    return log


def carried(x, n):
    last = f"{n}"
    while x < 1:
        last, x = f"{x}", x + 1
    return last


def picked(x, n):
    return [f"{n}", f"{x}"][(x > 1) * 1]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: f"{n}" if x > 1 else f"{x}",
        lambda x, n: f"{int(n)}" if x > 1 else f"{float(x)}",
        lambda x, n: f"{x > 0}" if x > 1 else f"{n}",
        lambda x, n: "%s %s" % (x, 0) if x > 1 else "%s %s" % (x, 0.5),
        lambda x, n: "%r" % ([n],) if x > 1 else "%r" % ([x],),
        lambda x, n: "{} {}".format(x, 0) if x > 1 else "{} {}".format(x, 0.5),
        raising,
        carried,
    ],
)
def test_what_is_in_the_text_keeps_its_type(function, make):
    check_compiles(lambda static: [outcome(static(function), make(x), make(3)) for x in (2.0, 0.5)])


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("function", [logged_while, logged_by_arm, logged_each_trip, picked])
def test_so_it_does_in_a_list(function, make):
    check_agrees(lambda static: [static(function)(make(x), make(3)) for x in (2.0, 0.5)])


@pytest.mark.parametrize(
    "describe",
    [
        lambda step, x: "at {:.2f}".format(x),
        lambda step, x: "at {x:.2f}".format(x=x).upper(),
        lambda step, x: " ".join(["at", str(x)]),
        lambda step, x: f"step {step}, rate {step / 7:.2f}: {x:.2f}",
    ],
)
@pytest.mark.parametrize("limit", [0.5, None])
def test_a_loop_that_keeps_its_latest_message_is_rolled(describe, limit):
    def f(state, xs):
        for step, x in enumerate(xs):
            if limit is None or x > limit:
                state.message = describe(step, x)

    static = dy2st.to_static(f, full_graph=True)
    for xs in (np.linspace(1, 0, 300), np.zeros(300), np.linspace(0, 1, 300)):
        ours, eager = Box(message=None), Box(message=None)
        static(ours, xs), f(eager, xs)
        assert ours.message == eager.message
    assert "unrolled" not in static.explain()


def on_some_trips(xs, make):
    log = []
    for x in xs:
        if x > 0:
            log.append(make(x))
    return log


def in_each_row(xs, make):
    rows = []
    for x in xs:
        row = []
        if x > 0:
            row.append(make(x))
        rows.append(row)
    return rows


def in_a_dict_of_each_row(xs, make):
    rows = []
    for x in xs:
        row = {}
        if x > 0:
            row["a"], row["b"] = 1, [make(x)]
        rows.append((row, row.get("b", [])))
    return rows


def after_reading_back(xs, make):
    log = [xs[0]]
    for x in xs:
        log.append(log[-1] + x)
        if x > 8:
            log.append(make(x))
    return log


@pytest.mark.parametrize("use", [lambda log: log, len, str])
@pytest.mark.parametrize("make", [lambda x: f"{x:.1f}", lambda x: {x.dtype}, lambda x: [[], x]])
@pytest.mark.parametrize(
    "function", [on_some_trips, in_each_row, in_a_dict_of_each_row, after_reading_back]
)
def test_a_rolled_loop_adds_what_no_buffer_holds_on_some_trips(function, make, use):
    def scenario(static):
        f = static(lambda xs: use(function(xs, make)))
        return [f(jnp.arange(20.0) - shift) for shift in (10, 30)]

    check_agrees(scenario)
