"""Objects of Python, NumPy and JAX that a trace cannot simply copy or stand in for."""

import collections
import enum
import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from tests.modes import compiles, each, falls_back


@falls_back
def test_registering_with_an_outside_singledispatch_function(static):
    kind = functools.singledispatch(lambda value: "other")

    def f(x):
        kind.register(int, lambda value: "int")
        return kind(1)

    return each(static(f), 1.0, 1.0)


@compiles
def test_a_class_that_a_call_makes_is_of_the_users_module(static):
    def f(x):
        classes = collections.namedtuple("P", "a"), enum.Enum("E", "a"), type("T", (), {})
        return [cls.__module__ for cls in classes]

    return each(static(f), 1.0)


@compiles
def test_a_partial_and_a_count_show_as_they_are(static):
    def f(x):
        partial = functools.partial(max, 1)
        return repr(partial), partial.func is max, repr(itertools.count(2, 3))

    return each(static(f), 1.0)


@falls_back
def test_a_polynomial_sees_a_write_to_its_coefficients(static):
    def f(x):
        coefficients = np.array([1.0, 2.0])
        polynomial = np.poly1d(coefficients)
        coefficients[0] = 5.0
        return x * polynomial(1.0)

    return each(static(f), 1.0)


@falls_back
def test_returning_a_reference_that_was_made_inside(static):
    return static(lambda x: jax.new_ref(x))(jnp.ones(2))[...]


@falls_back
def test_advancing_flat(static):
    def f(x):
        try:
            return x + next(np.arange(1.0, 3.0).flat)
        except TypeError:
            return None

    return each(static(f), 1.0)


@falls_back
def test_writing_to_broadcast_arrays_in_a_branch(static):
    def f(x):
        row = np.zeros(2)
        stretched, _ = np.broadcast_arrays(row, np.ones((2, 2)))
        if x > 0:
            stretched[0, 0] = 1.0
        return row

    warnings.filterwarnings("ignore", "Numpy has detected")
    return each(static(f), 1.0, -1.0)
