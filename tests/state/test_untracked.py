"""Writes that no journal sees: to arrays with no stand-in, and inside NumPy's and SciPy's objects."""

import functools
import math
import types
import warnings

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats

import dy2st
from tests.modes import Box, assert_same, check_compiles, outcome

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
RECORD = [("time", "f8"), ("count", "i4")]
INPUTS = [[1.0, -2, 3, -4], [200.0, 2, -3, 4], [-1.0, 2, 3, 4, 5], [7.0, 1, 1, 1, 1, -1]]


def assign(holder, index, value):
    holder[index] = value


def add_in_place(matrix):
    matrix += 1


MEMORIES = {
    "text": (lambda: np.full(2, "hold"), lambda a: assign(a, 0, "sell"), np.ndarray.tolist),
    "any length": (lambda: np.array(["a"], "T"), lambda a: a.fill("b" * 40), np.ndarray.tolist),
    "objects": (lambda: np.zeros(2, object), lambda a: assign(a, 0, a[0] + 1), lambda a: a[0]),
    "record": (lambda: np.zeros(2, RECORD), lambda a: assign(a, 0, (3, 4)), np.ndarray.tolist),
    "field": (lambda: np.zeros(2, RECORD), lambda a: assign(a["time"], 0, 5), np.ndarray.tolist),
    "dates": (lambda: np.array([2, 1], "m8[s]"), np.ndarray.sort, np.ndarray.tolist),
    "mask": (lambda: np.ma.array([1.0, 2]), lambda a: assign(a, 0, np.ma.masked), np.ma.sum),
    "matrix": (lambda: np.matrix([[1.0, 2]]), add_in_place, lambda a: float(a.sum())),
    "its view": (lambda: np.matrix([[1.0]]), lambda a: assign(a.A, 0, 9), lambda a: float(a.sum())),
    "fill": (lambda: np.ma.masked_all(2), lambda a: np.ma.set_fill_value(a, 3), np.ma.filled),
    "ragged": (
        lambda: np.array([np.zeros(2), np.zeros(3)], object),
        lambda rows: assign(rows[0], 0, 7),
        lambda rows: rows[0] * 1,
    ),
    "lists": (
        lambda: np.char.split(np.array(["a b", "c"])),
        lambda words: words[0].append("d"),
        lambda words: len(words[0]),
    ),
    "solution": (
        lambda: scipy.optimize.lsq_linear(np.eye(2), [1.0, -1.0]),
        lambda found: assign(found.x, 1, 0),
        lambda found: found.x * 1,
    ),
    "polynomial": (lambda: np.poly1d([1.0, 2]), lambda p: assign(p, 4, 7), lambda p: p(1.0)),
    "bounds": (
        lambda: scipy.optimize.Bounds(np.zeros(2), np.ones(2)),
        lambda bounds: assign(bounds.ub, 0, 5),
        lambda bounds: bounds.ub * 1,
    ),
    "sparse": (
        lambda: scipy.sparse.csr_array(np.eye(2)),
        lambda matrix: assign(matrix.data, 0, 5),
        lambda matrix: matrix.toarray(),
    ),
}


def at_once(make, write, read, x):
    memory = make()
    write(memory)
    return read(memory)


def in_a_branch(make, write, read, x):
    memory = make()
    if x[0] > 100:
        write(memory)
    return read(memory)


def in_a_long_loop(make, write, read, x):
    memory = make()
    for _ in range(21):
        write(memory)
        x = x * 0.5
    return read(memory)


def before_a_handler(make, write, read, x):
    memory = make()
    try:
        if x[0] > 100:
            raise ValueError
        write(memory)
    except ValueError:
        pass
    return read(memory)


def agrees(function):
    static = dy2st.to_static(function)
    with warnings.catch_warnings(action="ignore", category=dy2st.FallbackWarning):
        for values in INPUTS:
            assert_same(outcome(function, np.array(values)), outcome(static, np.array(values)))


@pytest.mark.parametrize("place", [at_once, in_a_branch, in_a_long_loop, before_a_handler])
@pytest.mark.parametrize("kind", MEMORIES)
def test_a_write_happens_where_it_does_in_eager_mode(kind, place):
    agrees(functools.partial(place, *MEMORIES[kind]))


def filled_in_before_any_branch(x):
    names = np.full(2, "a")
    names[1] = "b"
    if x[0] > 0:
        own = np.ma.array([1.0, 2.0])
        own[0] = np.ma.masked
        x = x * own.filled().min() * len(names[1])
    return x


def from_a_matrix_that_is_dropped(x):
    grid = np.asarray(np.matrix([[1.0, 2.0]]))
    if x[0] > 0:
        grid[0, 0] = x[1]
    return grid


def read_from_an_object(x):
    first, second = np.poly1d([1.0, 2.0]), np.poly1d([3.0, 4.0])
    return first.coeffs if x[0] > 0 else second.coeffs


def as_attributes_and_keys(x):
    result = scipy.optimize.OptimizeResult(steps=3)
    result.steps, result.least = 4, x.min()
    return dict(result)


@pytest.mark.parametrize(
    "function",
    [
        filled_in_before_any_branch,
        from_a_matrix_that_is_dropped,
        read_from_an_object,
        as_attributes_and_keys,
    ],
)
def test_what_is_safe_compiles_whole(function):
    check_compiles(lambda static: [*map(static(function), map(np.array, INPUTS))])


def written_after_it_was_used(x):
    curve = np.polynomial.Polynomial([1.0, 2.0])
    scaled = curve.coef * x[0]
    curve.coef[0] = 5
    return scaled, curve(1.0)


def chosen_matrix(x):
    first = np.matrix([[1.0, 2], [3, 4]])
    chosen = first if x[0] > 0 else first.T
    return (chosen * chosen).tolist()


def long_count(x):
    count = np.longdouble(0)
    for item in x:
        count = count + 1 if item > 0 else count
    return float(count)


def attribute_of_one_path(x):
    box = Box(a=1.0)
    if x[0] > 100:
        box.b = 2.0
    return len(vars(box)), sum(box.__dict__.values()), "b" in dir(box)


def attributes_in_two_orders(x):
    box = Box()
    if x[0] > 0:
        box.a, box.b = 1, 2
    else:
        box.b, box.a = 2, 1
    return [*vars(box)]


def default_of_one_path(x):
    def inner(value=1):
        return value

    if x[0] > 100:
        inner.__defaults__ = (2,)
    return inner()


def cached_after_a_write(x):
    @functools.cache
    def first():
        return float(x[0])

    x[0] = 77
    return first() + (first() if x[1] > 0 else 0)


def first_negative(x):
    first = math.inf
    for index, item in enumerate(x):
        first = min(first, index) if item < 0 else first
    return (x[first], [*range(first)]) if first < math.inf else None


def shifted(x):
    return (0.5 if x[0] > 100 else 3) << 1


def never_set(x):
    found = False
    for item in x:
        if item > 100:
            found = item > 300
    return found is False


def kept_by_a_distribution(x):
    mean = np.zeros(2)
    frozen = scipy.stats.norm(mean)
    mean += x[0]
    return frozen.mean()


def one_record(x):
    records = np.zeros(2, RECORD)
    first = records[0]
    records["time"][0] = 5
    return first["time"]


def keys_taken_earlier(x):
    table = {"a": 1, "b": 2}
    keys, shown = table.keys(), types.MappingProxyType(table)
    if x[0] < 0:
        del table["b"]
    return "b" in keys, len(shown), sorted(keys)


def counted_in_a_list(x):
    return f"{np.sum([item > 2 for item in x])} of {np.prod([int(v) for v in x if v > 0])}"


@pytest.mark.parametrize(
    "function",
    [
        kept_by_a_distribution,
        one_record,
        keys_taken_earlier,
        counted_in_a_list,
        written_after_it_was_used,
        chosen_matrix,
        long_count,
        attribute_of_one_path,
        attributes_in_two_orders,
        default_of_one_path,
        cached_after_a_write,
        first_negative,
        shifted,
        never_set,
    ],
)
def test_what_a_path_leaves_is_what_eager_mode_has(function):
    agrees(function)


def test_an_error_that_only_the_program_has_is_reported():
    static = dy2st.to_static(first_negative)
    with pytest.warns(dy2st.FallbackWarning, match="raises IndexError"):
        assert static(np.array([1.0, -2.0])) == (-2, [0])


def test_the_callers_scipy_object_is_changed_once():
    def widen(density, x):
        density.set_bandwidth(density.factor * 2)
        return x

    density = scipy.stats.gaussian_kde([0, 1, 2, 4.0])
    before = density.factor
    with pytest.warns(dy2st.FallbackWarning):
        dy2st.to_static(widen)(density, np.ones(2))
    assert density.factor == 2 * before


def test_text_follows_numpys_print_options():
    static = dy2st.to_static(lambda x: np.array2string(np.ones(1) / 3), full_graph=True)
    assert static(np.ones(1)) == "[0.33333333]"
    with np.printoptions(precision=2):
        assert static(np.ones(1)) == "[0.33]"
