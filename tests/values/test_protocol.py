"""Every kind of value answers for itself, and a new one needs nothing outside its own file."""

import collections.abc
import numbers
from datetime import timedelta

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
import tests.values.durations  # noqa: F401
from tests.modes import Box, check_compiles, compiles, falls_back


@compiles
def test_a_new_kind_crosses_branches_and_loops_and_reaches_the_caller(static):
    log = Box(waited=None)

    @static
    def wait(x):
        total = timedelta(int(x))
        while total.days < 20:
            total += total if x > 2 else timedelta(int(x))
            print(total)
        log.waited = total
        return total, isinstance(total, timedelta), type(total) is timedelta, hasattr(total, "x")

    return [(wait(jnp.array(days)), log.waited) for days in (1, 3, 30)]


@falls_back
def test_what_a_new_kind_has_no_rule_for_is_refused(static):
    return static(lambda x: timedelta(int(x)).seconds + x)(jnp.array(1))


def last_index(x):
    for index in range(20):
        x = x + index
        answers = questions(index)
    return answers


def grown(x):
    items = []
    while len(items) < x.sum():
        items.append(x)
    return items


KINDS = {
    "array": lambda x, a: x * 2,
    "int": lambda x, a: int(x[0]),
    "float": lambda x, a: float(x[0]),
    "bool": lambda x, a: bool(x[0]),
    "complex": lambda x, a: complex(x[0]),
    "numpy array": lambda x, a: a + 1,
    "numpy view": lambda x, a: a.T,
    "numpy scalar": lambda x, a: a[0, 0],
    "text": lambda x, a: f"{x[0]}",
    "choice": lambda x, a: None if x[0] > 1 else x,
    "range": lambda x, a: range(x[0]),
    "bounded list": lambda x, a: grown(x),
}
CLASSES = (int, float, bool, str, range, list, np.ndarray, np.generic, jax.Array, numbers.Number)
CLASSES += (collections.abc.Sequence, collections.abc.Iterable)


def questions(value):
    answers = [isinstance(value, cls) for cls in CLASSES]
    answers += [type(value).__name__, value.__class__.__name__, np.isscalar(value)]
    answers += [str(getattr(value, name, None)) for name in ("shape", "size", "dtype", "ndim")]
    return [*answers, isinstance(value, list | range) or np.ndim(value)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_answers_as_its_eager_value(kind):
    def scenario(static):
        f = static(lambda x, a: questions(KINDS[kind](x, a)))
        return [f(jnp.array([n, 2]), np.ones((2, 3), np.int16)) for n in (1, 2)]

    check_compiles(scenario)


@compiles
def test_exact_values_answer_as_their_eager_values(static):
    f = static(lambda x, rate: (x * rate, questions(rate)))
    return static(last_index)(jnp.ones(2)), [f(jnp.ones(2), rate) for rate in (0.1, 0.2, 0.3)]


def test_a_free_size_answers_as_an_int(tmp_path):
    def f(x):
        return x, questions(len(x))

    dy2st.save(f, tmp_path, [dy2st.InputSpec([None])])
    assert dy2st.load(tmp_path)(jnp.ones(3))[1] == f(jnp.ones(3))[1]
