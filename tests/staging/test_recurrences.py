"""A loop that fills a list and reads it back is one `scan`, and gives what Python gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import check_agrees, check_compiles, outcome, primitives


def signal(length, seed=0, xp=jnp):
    return xp.asarray(np.random.default_rng(seed).uniform(0.1, 1, length).astype(np.float32))


def from_the_last(x):
    states = [x[0]]
    for value in x:
        states.append(jnp.sin(states[-1]) + value)
    return jnp.stack(states)


def by_index(x):
    terms = [x[0], x[1]]
    for n in range(2, len(x)):
        terms.append(x[n] * terms[n - 1] - terms[n - 2] / len(terms) + terms[0])
    return jnp.stack(terms)


def from_a_window(x):
    values = list(x[:4])
    for value in x:
        values.append(jnp.array(values[-4:]).mean() + value)
    return jnp.array(values)


def two_each_trip(x):
    values = [x[0], x[1], x[2]]
    for value in x:
        values.append(values[-3] * value)
        values.append(values[-1] - values[-2])
    return jnp.stack(values)


def starts_empty(x):
    totals = []
    for value in x:
        totals.append(totals[-1] + value if totals else value)
    return jnp.stack(totals)


def backwards_into_placeholders(x):
    returns = [None] * len(x)
    returns[-1] = x[-1]
    for t in reversed(range(len(x) - 1)):
        if x[t] > 0.5:
            returns[t] = x[t] + 0.9 * returns[t + 1]
        else:
            returns[t] = x[t]
    return jnp.stack(returns)


def of_records(x):
    path = [{"at": x[0], "speed": x[1]}]
    for push in x:
        last = path[-1]
        path.append({"at": last["at"] + last["speed"], "speed": last["speed"] * push})
    return path[-1], path[7]


def in_place(x):
    values = list(x)
    for i in range(1, len(x) - 1):
        values[i] = (values[i - 1] + values[i] + values[i + 1]) / 3
    return jnp.stack(values)


def row_by_row(x):
    previous = list(range(len(x) + 1))
    for i, a in enumerate(x):
        current = [i + 1]
        for j, b in enumerate(x[::-1]):
            cost = 0 if abs(a - b) < 0.1 else 1
            current.append(min(previous[j + 1] + 1, current[j] + 1, previous[j] + cost))
        previous = current
    return previous[-1]


def in_a_table(x):
    table = [[np.inf] * (len(x) + 1) for _ in range(len(x) + 1)]
    table[0][0] = 0.0
    for i in range(1, len(x) + 1):
        for j in range(1, len(x) + 1):
            best = min(table[i - 1][j], table[i][j - 1], table[i - 1][j - 1])
            table[i][j] = abs(x[i - 1] - x[-j]) + best
    return table[-1][-1], table[3][0]


def step_by_step(x):
    heat = list(x)
    for _ in range(20):
        new = heat[:]
        for i in range(1, len(x) - 1):
            new[i] = (heat[i - 1] + heat[i + 1]) / 2
        heat = new
    return jnp.stack(heat)


FIXED_SIZE = [from_the_last, by_index, from_a_window, two_each_trip, starts_empty]
FIXED_SIZE += [backwards_into_placeholders, in_place, row_by_row, in_a_table, step_by_step]


@pytest.mark.parametrize("function", [*FIXED_SIZE, of_records])
def test_it_gives_eagers_values(function):
    check_compiles(lambda static: [*map(static(function), (signal(40), signal(40, 1)))])


@pytest.mark.parametrize("function", FIXED_SIZE)
def test_its_graph_does_not_grow_with_the_list(function):
    short, long = (primitives(dy2st.to_static(function), signal(n)) for n in (70, 140))
    assert short == long
    assert "scan" in long


@pytest.mark.parametrize("function", [from_the_last, by_index, backwards_into_placeholders])
def test_gradients(function):
    check_compiles(lambda static: jax.grad(lambda x: static(function)(x).sum())(signal(40)))


def unused_from_some_trip_on(x):
    values = [x[0]]
    for n in range(1, len(x)):
        values.append(jnp.sqrt(values[n - 1] * (n < 20)))
    return values[5]


def unused_but_carried(x):
    values = list(x)
    for _ in range(20):
        values = [jnp.sqrt(value) for value in values]
    return values[5]


@pytest.mark.parametrize("function", [unused_from_some_trip_on, unused_but_carried])
def test_an_unused_item_gives_no_nan(function):
    check_compiles(lambda static: jax.grad(static(function))(signal(40).at[30].set(0)))


def at_half_the_index(x):
    values = [x[0]]
    for n in range(1, len(x)):
        values.append(values[n // 2] + x[n])
    return values


def ahead_of_its_own_iterator(x):
    values = list(x)
    for n, value in enumerate(values):
        values[(n + 1) % len(x)] = value * 0.5 + x[n]
    return values


def only_on_some_trips(x):
    values = list(x)
    for n in range(1, len(x)):
        if x[n] > 0.5:
            values[n] = values[n - 1] * 2
    return values


def changes_what_it_reads(x):
    path = [{"at": x[0]}]
    for value in x:
        path[-1]["at"] += 1
        path.append({"at": path[-1]["at"] * value})
    return path


def keeps_what_it_had_at_an_exception(x):
    values = [x[0]] * len(x)
    try:
        for n in range(1, len(x)):
            if x[n] > 0.9:
                raise ValueError
            values[n] = values[n - 1] + x[n]
    except ValueError:
        pass
    return values


def past_the_end(x):
    values = [x[0]] * (len(x) - 5)
    for n in range(1, len(x)):
        values[n] = values[n - 1] + x[n]
    return values


def one_row_many_times(x):
    table = [[x[0]] * 17] * 17
    for i in range(1, 17):
        for j in range(1, 17):
            table[i][j] = table[i - 1][j] + x[j]
    return table


def holds_on_to_a_row(x):
    table = [[x[0]] * 17 for _ in range(17)]
    held = table[5]
    for i in range(1, 17):
        row = table[i]
        for j in range(1, 17):
            row[j] = table[i - 1][j] + x[j]
    held[0] = row[1] = x[3]
    return table, held


def stops_early(x):
    values = [x[0]]
    for value in x:
        values.append(values[-1] + value)
        if values[-1] > 9:
            break
    return values


@pytest.mark.parametrize(
    "function",
    [
        at_half_the_index,
        ahead_of_its_own_iterator,
        only_on_some_trips,
        keeps_what_it_had_at_an_exception,
        past_the_end,
        one_row_many_times,
        holds_on_to_a_row,
        stops_early,
    ],
)
def test_other_uses_of_a_list_keep_their_meaning(function):
    check_compiles(lambda static: outcome(static(function), signal(34)))


def test_a_write_to_an_earlier_item_reaches_the_list():
    check_agrees(lambda static: static(changes_what_it_reads)(signal(34)))


def test_numpy_arrays_keep_their_identities():
    def trajectory(start, rates):
        states = [start]
        for rate in rates:
            states.append(states[-1] * rate)
        return states

    def scenario(static):
        start = np.ones(2)
        states = static(trajectory)(start, signal(40, xp=np))
        states[3] += 1
        return states, states[0] is start

    check_agrees(scenario)


def test_the_rows_of_a_table_that_grows():
    def table_of(x):
        table = [list(x)]
        for value in x[:17]:
            table.append([item * value for item in table[-1]])
        return table[9], table[-1][3]

    check_compiles(lambda static: static(table_of)(signal(33)))
