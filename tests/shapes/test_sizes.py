import contextlib
import inspect
import itertools
import operator
import random

import jax
import jax.example_libraries.stax
import jax.experimental.ode
import jax.flatten_util
import pytest

from dy2st.ir.sizes import cases
from dy2st.ir.sizes.polynomials import Unknown
from dy2st.ir.sizes.size import Size, Undecided, as_dim, new_size, polynomial, room

STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    jax.core.max_dim,
    jax.core.min_dim,
    lambda a, _: a // 3,
    lambda a, _: a % 2,
]


def value(dim, known):
    return polynomial(dim).original.evaluate(known.get)


def test_random_expressions_have_their_values_and_keep_their_bounds():
    a, b = Unknown(0, 6), Unknown(-2, 3)
    points = list(itertools.product(range(7), range(-2, 4)))
    for seed in range(150):
        draw = random.Random(seed)
        terms = [(as_dim(a), [x for x, _ in points]), (as_dim(b), [y for _, y in points])]
        terms += [(k, [k] * len(points)) for k in (1, 4)]
        for _ in range(4):
            step, (left, xs), (right, ys) = draw.choice(STEPS), *draw.choices(terms, k=2)
            size, expected = step(left, right), list(map(step, xs, ys))
            assert [value(size, {a: x, b: y}) for x, y in points] == expected
            assert polynomial(size).low <= min(expected) <= max(expected) <= polynomial(size).high
            terms.append((size, expected))


def test_equal_sizes_look_the_same():
    n = new_size(9)
    assert n - n.min(1) == (n - 1).max(0)
    assert (n * 4) // 2 == n + n
    assert n.min(9) == n
    assert (room(n.min(3)), room(9 - n), room(n * n)) == (3, 9, 81)


@pytest.mark.parametrize("test", [bool, lambda n: n == 1, lambda n: n != 4, lambda n: n > 2])
def test_a_test_that_the_range_leaves_open_is_not_answered(test):
    with pytest.raises(Undecided):
        test(new_size(9))


def test_a_size_that_the_host_knows_answers_and_notes_it():
    unknown = Unknown(0, 9, sample=5)
    assert as_dim(unknown) > 2
    assert as_dim(unknown) != 7
    holding = [
        n
        for n in range(10)
        if all((p.evaluate({unknown: n}.get) >= 0) is was for p, was in unknown.assumed)
    ]
    assert holding == [3, 4, 5, 6, 8, 9]


@pytest.mark.parametrize(
    "test",
    [
        lambda n, m: n >= 1,
        lambda n, m: 4 * n == 8,
        lambda n, m: n == m,
        lambda n, m: n < m + 2,
        lambda n, m: jax.core.max_dim(n - 1, 0) == 0,
    ],
)
def test_cases_cover_each_value_once_and_settle_the_question(test):
    n, m = new_size(5), new_size(4)
    [a], [b] = n.polynomial.unknowns, m.polynomial.unknowns
    with pytest.raises(Undecided) as asked:
        test(n, m)
    found = cases.split(asked.value.question, [n, m])
    for x, y in itertools.product(range(6), range(5)):
        known = {a: x, b: y}
        [case] = [c for c in found if c.low <= value(Size(c.subject - c.base), known) <= c.high]
        renamed = case.renamed(n), case.renamed(m)
        assert [value(size, known) for size in renamed] == [x, y]
        assert test(*renamed) is test(x, y)


@pytest.mark.parametrize(
    ("function", "acts"),
    [
        (jax.numpy.sum, True),
        (jax.nn.softmax, True),
        (jax.nn.one_hot, True),
        (jax.ops.segment_sum, True),
        (jax.scipy.special.entr, True),
        (jax.image.resize, True),
        (jax.scipy.interpolate.RegularGridInterpolator.__call__, True),
        (jax.example_libraries.stax.Dense, True),
        (jax.experimental.ode.odeint, True),
        (jax.flatten_util.ravel_pytree, True),
        (jax.lax.slice, False),
        (jax.random.uniform, False),
        (jax.vmap, False),
    ],
)
def test_jax_keeps_the_code_that_acts_on_sizes_where_it_is_expected(function, acts):
    module = inspect.unwrap(function).__globals__["__name__"]
    compare = eval("lambda size: size == 2", {"__name__": module})
    with pytest.raises(Undecided) if acts else contextlib.nullcontext():
        assert not compare(new_size(5))
