"""Variables of a loop that a closure mentions: carried only if a trip needs the old value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import check_agrees, check_compiles, outcome, primitives

ROWS = np.linspace(0, 1, 120, dtype=np.float32).reshape(40, 3)


def scheduled(rows):
    params = {"w": rows[0]}
    for step in range(40):
        rate = 0.1 / (1 + step)
        params = jax.tree.map(lambda p, g: p - rate * jnp.tanh(g), params, {"w": rows[step]})  # noqa: B023
    return params, (lambda: rate)()


def nested(rows):
    return jnp.stack([sum(i * jnp.tanh(x) for x in [row]) for i, row in enumerate(rows)])


def per_layer(rows):
    layers = [rows[0]]
    for step, row in enumerate(rows):
        count = step % 3
        layers = [layer + count * jnp.tanh(row) for layer in layers]
    return layers, count


def missed_and_caught(rows):
    total = rows[0]
    for i in range(40):
        try:
            total = total + (lambda: previous)()  # noqa: B023
        except NameError:
            total = total + 100
        previous = i
    return total


def read_on_later_trips(rows):
    total, read = rows[0], lambda: previous
    for i in range(40):
        if i > 0:
            total = total + read()
        previous = 2 * i
    return total


def read_once_a_flag_is_set(rows):
    total, is_set = rows[0], False
    for i in range(40):
        if is_set:
            total = total + sum([previous for _ in range(2)])  # noqa: F821
        previous, is_set = i, rows[i, 0] > 0.3  # noqa: F841
    return total


def read_by_unconverted_code(rows):
    def read():
        return locals().get("previous", -50) if rows is not None else previous

    total = rows[0]
    for i in range(40):
        total = total + read()
        previous = i
    return total


def set_on_some_trips(rows):
    for i in range(40):
        if rows[i, 0] < 0.5:
            latest = i
    return (lambda: latest)()


def left_before_it_is_set(rows):
    for i in range(40):
        if rows[i, 0] > 0.5:
            break
        latest = 2 * i
    return (lambda: latest)()


def raised_before_it_is_set(rows):
    try:
        for i in range(40):
            if rows[i, 0] > 0.5:
                raise KeyError
            latest = 2 * i
    except KeyError:
        pass
    return (lambda: latest)()


def on_each(function):
    def scenario(static):
        decorated = static(function)
        return [outcome(decorated, jnp.array(ROWS) + shift) for shift in (0, -2, 2)]

    return scenario


@pytest.mark.parametrize("function", [scheduled, nested, per_layer])
def test_no_trip_stands_before_the_loop(function):
    check_compiles(on_each(function))
    assert primitives(dy2st.to_static(function), jnp.array(ROWS)).count("tanh") == 1


@pytest.mark.parametrize(
    "function",
    [
        missed_and_caught,
        read_on_later_trips,
        read_once_a_flag_is_set,
        read_by_unconverted_code,
        set_on_some_trips,
        left_before_it_is_set,
        raised_before_it_is_set,
    ],
)
def test_an_old_value_that_is_needed_is_carried(function):
    check_agrees(on_each(function))
