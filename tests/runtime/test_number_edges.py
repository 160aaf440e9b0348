"""Each staged operator and `math` function against Python's own, at the edges of their ranges."""

import itertools
import math
import operator
import sys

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
