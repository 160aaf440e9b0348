"""Each staged operator and `math` function against Python's own, at the edges of their ranges."""

import itertools
import math
import operator
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import assert_same, outcome

INTEGERS = [0, 1, -1, 2, 7, -7, 63, 1250, 2**31 - 1, -(2**31), 2**53 + 1, 2**62, -(2**63)]
FLOATS = [0.0, -0.0, 0.1, -2.5, 2.675, 49.0, 1e-300, 2.0**53, 1e300, math.inf, -math.inf, math.nan]
SUBNORMAL = sys.float_info.min  # XLA flushes what is smaller to zero.
OPERATORS = "add sub mul truediv floordiv mod pow lt eq".split()
BITWISE = "lshift rshift and_ or_ xor".split()


def check_against_python(function, *columns):
    """All combinations go through one program, whose operands are 64-bit NumPy scalars."""
    static = dy2st.to_static(lambda *arrays: function(*[a.item() for a in arrays]))
    for numbers in itertools.product(*columns):
        if function in (operator.pow, operator.lshift) and type(numbers[1]) is int:
            if numbers[1] > 1250 and type(numbers[0]) is int:
                continue  # Python would take for ever.
        want, got = outcome(function, *numbers), outcome(static, *map(np.array, numbers))
        assert_same(want, got, f"{function.__name__}{numbers}", rtol=1e-14, atol=SUBNORMAL)
        assert type(want) is not float or want != 0 or str(got) == str(want), numbers
    assert static.trace_count == 1 or want[:2] == ("raised", "TypeError")


@pytest.mark.filterwarnings("ignore::dy2st.FallbackWarning")
@pytest.mark.parametrize("name", OPERATORS + BITWISE)
def test_operators_give_pythons_values_and_errors(name):
    kinds = [INTEGERS] if name in BITWISE else [INTEGERS, FLOATS]
    for left, right in itertools.product(kinds, repeat=2):
        check_against_python(getattr(operator, name), left, right)


@pytest.mark.filterwarnings("ignore::dy2st.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [int, abs, round, operator.neg, math.floor, math.ceil, math.sqrt, math.log, math.log2]
    + [
        math.isqrt,
        hex,
        lambda v: math.gcd(v, 1250),
        lambda v: complex(v, 2),
        lambda v: math.prod([v, 3]),
    ]
    + [math.exp, math.sinh, math.acos, math.atanh, math.lgamma, math.tanh, math.log1p]
    + [lambda v: round(v, 2), lambda v: round(v, -2), lambda v: v**2, lambda v: math.pow(v, -0.5)],
)
def test_functions_give_pythons_values_and_errors(function):
    check_against_python(function, FLOATS)
    check_against_python(function, INTEGERS)


@pytest.mark.parametrize("which", [min, max])
@pytest.mark.parametrize("make", [np.array, jnp.array])
@pytest.mark.parametrize("select", [lambda x: x, lambda x: x[x != 7]], ids=["fixed", "bounded"])
@pytest.mark.parametrize("repeats", [1, 40])
def test_min_and_max_of_an_array_give_the_item_that_python_keeps(which, make, select, repeats):
    static = dy2st.to_static(lambda x: which(select(x)), full_graph=True)
    for items in itertools.product([0.0, -0.0, 1.0, -math.inf, math.nan], repeat=3):
        x = make(np.repeat(items, repeats))
        want, got = which(select(x)), static(x)
        assert (type(got), got.dtype, str(got)) == (type(want), want.dtype, str(want)), items
    assert static.trace_count == 1


@pytest.mark.parametrize("which", [min, max])
def test_the_gradient_of_min_and_max_goes_to_the_first_of_equal_items(which):
    static, x = dy2st.to_static(lambda x: which(x), full_graph=True), jnp.arange(1.0, 41.0) % 3
    assert_same(jax.grad(lambda x: which(x))(x), jax.grad(static)(x))
