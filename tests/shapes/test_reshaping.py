"""Loops that change an array's shape under a condition, or keep slicing a NumPy array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import check_agrees, check_compiles, outcome

WAVE = np.sin(np.arange(40) ** 2 * 0.37) * 2
INPUTS = WAVE, -WAVE[::-1], -np.abs(WAVE) - 1


def records(x):
    kept = x[:1]
    for item in x[1:]:
        if item > kept[-1] - 1:
            kept = jnp.concatenate([kept, item[None]])
    return kept


def records_of_a_list(x):
    kept = x[:1]
    for item in list(x[:9]):
        if item > 0:
            kept = jnp.append(kept, item)
    return kept


def runs(x):
    run, longest = x[:0], 0
    for item in x:
        if item < 0:
            run = x[:0]
            continue
        run = jnp.append(run, item)
        longest = max(longest, len(run))
    return run, longest


def from_none(x):
    rows = None
    for row in x.reshape(-1, 2):
        if row[0] > 0:
            rows = row[None] if rows is None else jnp.concatenate([rows, row[None]])
    return rows


def slope_of_records(x):
    return jax.grad(lambda x: jnp.tanh(records(x)).mean())(x)


def pareto_front(x):
    front = np.empty((0, 2))
    for point in x.reshape(-1, 2):
        if not (front >= point).all(axis=1).any():
            front = np.vstack([front[~(point >= front).all(axis=1)], point])
    return front


def queue(x):
    waiting = x * 2
    while len(waiting) > 1 and waiting.sum() > -3:
        waiting = waiting[1:]
        waiting[0] -= 1
    return waiting


def window(x):
    recent, total = np.zeros((0, 2)), 0.0
    for row in x.reshape(-1, 2):
        if row[0] > 0:
            recent = np.r_[recent, row[None]]
        if len(recent) > 5:
            recent = recent[1:]
        total += recent.sum()
    return recent, total


def rest_of_the_input(x):
    while len(x) > 1 and x[0] < 1.9:
        x = x[1:]
    return x.sum(), len(x)


@pytest.mark.parametrize(
    "function", [records, records_of_a_list, runs, from_none, slope_of_records]
)
def test_jax_arrays(function):
    check_compiles(lambda static: [*map(static(function), map(jnp.asarray, INPUTS))])


@pytest.mark.parametrize("function", [pareto_front, queue, window, rest_of_the_input])
def test_numpy_arrays(function):
    check_compiles(lambda static: [*map(static(function), map(np.copy, INPUTS))])


@pytest.mark.parametrize(("function", "x"), [(records, jnp.asarray(WAVE)), (window, WAVE)])
def test_the_loop_is_rolled(function, x):
    static = dy2st.to_static(function, full_graph=True)
    static(x)
    assert "loop rolled" in static.explain()
    assert "loop unrolled" not in static.explain()


def test_a_few_shapes_stay_constants():
    def spectrum(x):
        kept = x[:2]
        for item in x[:4]:
            if item > 0:
                kept = jnp.append(kept, item)
        return jnp.abs(jnp.fft.fft(kept))

    check_compiles(lambda static: [*map(static(spectrum), map(jnp.asarray, INPUTS))])


def writes_through_the_view(x):
    rest = x
    while len(rest) > 1 and rest[0] < 1.9:
        rest = rest[1:]
        rest[0] += 0.5
    return rest.sum()


def writes_to_the_base(x):
    whole = rest = x * 2
    while len(rest) > 1 and rest[0] < 3:
        rest = rest[1:]
    whole[-1] = 100
    return rest.sum()


def writes_to_the_base_in_the_loop(x):
    whole = x * 2
    rest, first, second, third, total = whole, *(np.zeros(40) for _ in range(3)), 0.0
    while len(rest) > 30 and total < 1e9:
        total = total + third.sum() + rest[0]
        third, second, first, rest = second, first, rest, rest[1:]
        second[-1] += 1
    return total


def hands_out_both(x):
    whole = rest = x * 2
    while len(rest) > 1 and rest[0] < 3:
        rest = rest[1:]
    return whole, rest


def hands_out_a_view_of_the_input(x):
    while len(x) > 1 and x[0] < 1.9:
        x = x[1:]
    return None, x


@pytest.mark.parametrize(
    "function", [writes_through_the_view, writes_to_the_base, writes_to_the_base_in_the_loop]
)
def test_a_write_reaches_all_that_overlaps(function):
    def program(static):
        x = WAVE.copy()
        return outcome(static(function), x), x

    check_agrees(program)


@pytest.mark.parametrize("function", [hands_out_both, hands_out_a_view_of_the_input])
def test_a_result_still_overlaps_its_base(function):
    def program(static):
        x = WAVE.copy()
        whole, rest = static(function)(x)
        rest[-1] = 100
        return x, whole, rest

    check_agrees(program)
