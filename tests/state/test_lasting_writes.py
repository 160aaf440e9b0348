"""Changes to functions, classes and scanners, which no branch can undo."""

import abc
import functools
import re

import jax
import jax.numpy as jnp
import pytest

from tests.modes import check_falls_back, compiles, each


def renamed(x):
    def inner(): ...

    if x > 0:
        inner.__name__ = "other"
    return inner.__name__


def wrapped(x):
    inner = lambda: None  # noqa: E731
    if x > 0:
        functools.wraps(renamed)(inner)
    return inner.__name__


def described_after_a_break(x):
    def inner(): ...

    for _ in range(1):
        if x < 0:
            break
        inner.__doc__ = "text"
    return inner.__doc__


def registered(x):
    class Shape(abc.ABC): ...  # noqa: B024

    class Circle: ...

    if x > 0:
        Shape.register(Circle)
    return issubclass(Circle, Shape)


def scanned(x):
    scanner = re.compile(".").scanner("abc")
    if x > 0:
        scanner.match()
    return scanner.match().group()


def through_a_cell(x):
    count = 1

    def inner():
        return count

    if x > 0:
        inner.__closure__[0].cell_contents = 2
    return inner(), len(inner.__closure__)


@pytest.mark.parametrize(
    "function", [renamed, wrapped, described_after_a_break, registered, scanned, through_a_cell]
)
def test_one_on_only_some_paths_falls_back(function):
    check_falls_back(lambda static: each(static(function), -1.0, 1.0, -1.0))


@compiles
def test_a_function_of_the_same_branch_or_trip_may_be_changed(static):
    @static
    def f(x):
        for _ in range(20):
            if x > 0:

                @functools.wraps(renamed)
                def inner(step=1):
                    return step

                inner.__defaults__ = (len(inner.__name__),)
                x = x - inner()
        return x

    return each(f, -1.0, 30.0)


@compiles
def test_a_class_that_is_registered_between_calls(static):
    kind = abc.ABCMeta("Kind", (), {})
    f, x = static(lambda value: isinstance(value, kind)), jnp.ones(())
    before = f(1j), f(x)
    kind.register(complex), kind.register(type(x))
    return before, f(1j), f(x)


@compiles
def test_a_librarys_new_function_may_be_named_after_a_return(static):
    @static
    def f(x):
        if x < 0:
            return x
        slope = jax.grad(lambda v: v * v)
        slope.__name__ = "slope"
        return slope(x)

    return each(f, -1.0, 3.0)
