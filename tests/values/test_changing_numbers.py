"""What NumPy, `sum` and `**` make of numbers and lengths that change between calls."""

import ctypes
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import assert_same, check_agrees, check_compiles, outcome


def smoothed_counts(x, prior):
    counts = np.full(3, prior)
    for index in range(3):
        if x[index] > 0:
            counts[index] += 1
    return counts / counts.sum()


def walked(x, start):
    place = np.array([start, 0]) + np.full(2, start)
    for _ in range(20):
        place[0] += 1
    return place


def shifted_through_a_view(x, stop):
    times = np.linspace(0, stop, 3)
    later = times[1:]
    later += x[0]
    return times


def words_of(x, number):
    words = f"{number} items".split()
    if x[1] > 0:
        words.append("more")
    return len(words)


@pytest.mark.parametrize("function", [smoothed_counts, walked, shifted_through_a_view, words_of])
def test_what_is_made_of_a_changing_number_can_be_written_to(function):
    x = np.array([1.0, -1.0, 0.0])
    check_compiles(lambda static: [*map(static(function), [x] * 4, [1.0, 2.0, 3.0, 2.0])])


def test_each_call_gets_an_array_of_its_own():
    static = dy2st.to_static(lambda count: np.linspace(0, 1, count), full_graph=True)
    results = [static(count) for count in (2, 3, 3)]
    results[1] *= 10
    assert results[2].tolist() == static(3).tolist() == [0, 0.5, 1]


def by_its_size(x):
    return x * np.prod(x.shape), x.reshape(np.prod(x.shape)), np.prod(x[x > 0].shape)


def precision(x):
    found = x[:, 0] > 200
    hits = sum([flag for flag in found])
    return sum([flag & (row[1] > 0) for flag, row in zip(found, x, strict=True)]) / hits, hits


def mean_of_the_rest(x):
    rest = [x[index, 0] * 1.0 for index in range(3, len(x))]
    return sum(rest) / len(rest)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", [by_its_size, precision, mean_of_the_rest])
def test_types_stay_numpys_once_lengths_change(function):
    def scenario(static):
        compiled = static(function)
        return [outcome(compiled, np.full((n, 2), 100, np.uint8)) for n in (4, 5, 6, 7, 3)]

    check_agrees(scenario)


def test_a_product_of_sizes_is_still_a_size():
    static = dy2st.to_static(lambda x: x.reshape(np.prod(x.shape[:2]), -1), full_graph=True)
    assert [static(jnp.ones((n, 2, 3))).shape[0] for n in range(9, 17)] == [*range(18, 34, 2)]
    assert static.trace_count == 3


def test_a_total_that_nothing_was_added_to_divides_as_pythons():
    def inverse(x):
        total = 0
        for item in x:
            if item > 0:
                total += item
        try:
            return 1 / total
        except ZeroDivisionError:
            return -1.0

    static = dy2st.to_static(inverse)
    assert static(np.ones(4)) == 0.25
    with pytest.warns(dy2st.FallbackWarning, match="divides by zero"):
        assert static(-np.ones(4)) == -1


def test_an_integer_array_has_no_negative_power():
    static, x = dy2st.to_static(lambda x, power: x**power), jnp.array([2, 3, 5])
    with warnings.catch_warnings(action="ignore", category=dy2st.FallbackWarning):
        for power in (2, 3, 4, -1):
            assert_same(outcome(pow, x, power), outcome(static, x, power))
    assert static.trace_count == 2


def test_trying_a_fit_on_whole_numbers_prints_nothing(capfd):
    static = dy2st.to_static(lambda y: np.polyfit(np.arange(len(y)), y, 1)[0])
    np.testing.assert_allclose([static(2.0 * np.arange(n)) for n in (5, 6, 7, 8)], 2)
    ctypes.CDLL(None).fflush(None)  # LAPACK prints through C's own buffer.
    assert capfd.readouterr().out == ""
