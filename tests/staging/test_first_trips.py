"""A loop's first trip stands before it only where it is unlike the others."""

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


def until_still(rows):
    x, trips = {"row": rows[5]}, 0
    while True:
        new = jnp.tanh(x["row"]) / 2
        trips += 1
        if jnp.abs(new - x["row"]).max() < 1e-3:
            return x, trips
        x = {"row": new}


def while_it_changes(rows):
    x, change = rows[5], float("inf")
    while change > 1e-3:
        new = jnp.tanh(x) / 2
        x, change = new, jnp.abs(new - x).max()
    return x, change


def up_to_a_limit(rows):
    x, trips = rows[5], 0
    while trips < 4:
        x = jnp.tanh(x) / 2
        trips += 1
        if x[0] < 0:
            break
    return x, trips


def for_a_time(rows):
    time, states = 0.0, [rows[5]]
    x = rows[5]
    while time < 1:
        x, time = jnp.tanh(x) + time, time + 1 / 64
        states.append(x)
    return states, time


@pytest.mark.parametrize("function", [until_still, while_it_changes, up_to_a_limit, for_a_time])
def test_a_while_that_python_enters_is_compiled_once(function):
    check_compiles(on_each(function))
    assert primitives(dy2st.to_static(function), jnp.array(ROWS)).count("tanh") == 1


def first_sets_a_mode(rows):
    x, axis = rows[5], None
    while True:
        x, axis = x / 2, 0
        if abs(x.sum()) < 0.01:
            break
    return rows.sum(axis), x


def indexes_a_list(rows):
    steps, x, i = [jnp.tanh, jnp.negative, jnp.exp], rows[5], 0
    while i < 3:
        x = steps[i](x)
        i += 1
        if x[0] > 0.9:
            break
    return x


def counts_otherwise_at_first(rows):
    i, states = 0, []
    while i < 40:
        i += 2 if states else 1
        states.append(rows[0] * i)
    return states


def writes_to_the_result(rows):
    start = state = [rows[5]]
    while True:
        state = [state[0] / 2]
        if abs(state[0][0]) < 0.01:
            break
    state.append(1)
    return start, state


@pytest.mark.parametrize(
    "function", [first_sets_a_mode, indexes_a_list, counts_otherwise_at_first, writes_to_the_result]
)
def test_a_first_trip_that_python_needs_is_still_made(function):
    check_compiles(on_each(function))


def added_up(rows):
    total, loss, count = 0, 0.0, 0
    for row in rows:
        total += jnp.tanh(row)
        loss = loss - (row * total).sum()
        count += row[0] > 0.5
    return total, loss, count


def test_a_total_that_starts_at_zero_needs_no_first_trip():
    check_compiles(lambda static: [static(added_up)(xp.asarray(ROWS)) for xp in (jnp, np)])
    assert primitives(dy2st.to_static(added_up), jnp.asarray(ROWS)).count("tanh") == 1


def asks_before_it_adds(rows):
    total, kinds = 0, 0
    for row in rows:
        kinds += isinstance(total, int)
        total += row
    return total, kinds


def is_asked_through_a_closure(rows):
    total, is_number = 0, lambda: isinstance(total, int)
    for row in rows:
        total += row * (2 if is_number() else 1)
    return total


class Term:
    def __init__(self, value):
        self.value = value

    def __radd__(self, other):
        return self.value + 5 if isinstance(other, int) else other + self.value


def is_asked_by_its_term(rows):
    total = 0
    for row in rows:
        total += Term(row)
    return total


def fails_before_it_adds(rows):
    total = 0
    try:
        for row in rows:
            assert row[0] > 0
            total += row
    except AssertionError:
        pass
    return total


@pytest.mark.parametrize(
    "function",
    [asks_before_it_adds, is_asked_through_a_closure, is_asked_by_its_term, fails_before_it_adds],
)
def test_a_total_whose_start_can_be_seen_keeps_it(function):
    check_compiles(lambda static: static(function)(jnp.asarray(ROWS)))
