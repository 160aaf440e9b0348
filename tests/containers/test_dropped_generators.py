"""A generator that is dropped cleans up when it would in eager mode, or the call falls back."""

import contextlib
import itertools

import jax.numpy as jnp
import pytest

from tests.modes import Box, check_agrees, check_compiles, check_falls_back, compiles

X = jnp.array([1.0, 2.0, 3.0])


def rows(state, x):
    state.scale = 10
    try:
        for row in x:
            yield row
            print("resumed")
    finally:
        state.scale = 1
        print("closed")


def in_an_expression(state, x):
    return next(rows(state, x)) * state.scale


def left_by_break(state, x):
    for index, row in enumerate(rows(state, x)):
        total = row * state.scale
        if index == 1:
            break
    return total * state.scale


def left_by_zip(state, x):
    return sum(w * row for w, row in zip([1, 2, 3], rows(state, x), strict=False)) * state.scale


def left_by_islice(state, x):
    return sum(itertools.islice(rows(state, x), 2)) * state.scale


def held_until_the_return(state, x):
    def first():
        items = rows(state, x)
        return next(items) * state.scale

    return first() * state.scale


def held_until_it_is_replaced(state, x):
    items = rows(state, x)
    total = next(items) * state.scale
    items = None
    return total * state.scale


def through_another_generator(state, x):
    def doubled():
        for row in rows(state, x):
            yield 2 * row

    return next(doubled()) * state.scale


def in_a_branch(state, x):
    if x[0] > 0:
        return next(rows(state, x)) * state.scale
    return x[1]


def in_a_staged_loop(state, x):
    while x.sum() < 20:
        x = x + 1 + abs(next(rows(state, x))) * state.scale
    return x


def left_where_an_array_says(state, x):
    for row in rows(state, x):
        if row > 1:
            break
    return row * state.scale


def kept(state, x):
    holder = [rows(state, x)]
    return next(holder[0]) * state.scale


def kept_by_a_closure(state, x):
    def reader():
        items = rows(state, x)
        next(items)
        return lambda: next(items)

    read = reader()
    return state.scale * read()


def scenario(function):
    def run(static):
        state, compiled = Box(scale=0), static(function)
        return [compiled(state, x) for x in (X, X + 1, X - 1.5)], state

    return run


@pytest.mark.parametrize(
    "function",
    [
        in_an_expression,
        left_by_break,
        left_by_zip,
        left_by_islice,
        held_until_the_return,
        held_until_it_is_replaced,
        through_another_generator,
        in_a_branch,
        in_a_staged_loop,
    ],
)
def test_the_cleanup_runs_on_time(function):
    check_compiles(scenario(function))


@pytest.mark.parametrize("function", [left_where_an_array_says, kept])
def test_a_cleanup_whose_moment_is_not_known_falls_back(function):
    check_falls_back(scenario(function))


def test_a_generator_that_a_closure_holds_stays_open():
    check_agrees(scenario(kept_by_a_closure))


@compiles
def test_a_with_statement_in_a_dropped_generator(static):
    model = Box(training=True)

    @contextlib.contextmanager
    def evaluating():
        model.training = False
        try:
            yield
        finally:
            model.training = True

    def predictions(x):
        with evaluating():
            yield from x

    return static(lambda x: (next(predictions(x)), model.training))(X), model
