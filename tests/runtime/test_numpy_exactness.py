"""What the sweep cannot see: NumPy values that cross control flow, calls and memory."""

import collections
import copy
import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import dy2st
from dy2st.host.memory_order import order_of, zeros_in_order
from dy2st.ir import widths
from dy2st.libraries.numpy import indexing
from tests.modes import Box, check_agrees, check_compiles, compiles, falls_back, outcome, primitives

STAMPS = 1.7e9 + np.arange(20.0)


def test_64_bits_cross_branches_loops_and_writes():
    def scenario(static):
        box = Box(total=np.float64(0), ids=np.array([2**40, 3]))

        @static
        def f(stamps, n):
            latest = stamps[0]
            for stamp in stamps:
                if stamp - latest > 2.5:
                    latest = stamp
                    box.ids += 1
            gaps = stamps - latest
            while n > 0:
                gaps, n = gaps * 1.000000001, n - 1
            box.total += gaps.sum()
            stamps[-1] += 0.25
            return latest - 1.7e9, gaps, jnp.asarray(gaps) * 2 > 1

        stamps = STAMPS.copy()
        return [f(stamps, jnp.array(n)) for n in (3, 0, 5)], stamps - STAMPS, box

    check_compiles(scenario, rtol=1e-13, atol=0)


def test_64_bits_beside_a_callers_transformations():
    def f(w):
        gaps = np.diff(STAMPS) + np.sort(STAMPS[::-1])[1:] % 2
        return (w * gaps).sum()

    static, w = dy2st.to_static(f, full_graph=True), jnp.ones(19)
    np.testing.assert_array_equal(jax.grad(static)(w), jax.grad(f)(w))
    assert jax.jit(static)(w) == f(w) == jax.vmap(static)(w[None])[0]


def test_partial_graphs_compile_64_bit_code():
    @dy2st.to_static
    def f(stamps):
        total = np.zeros(2)
        for stamp in stamps:
            total[int(stamp) % 2] += stamp
        return total, stamps.tobytes()

    with pytest.warns(dy2st.FallbackWarning):
        total, _ = f(STAMPS)
    assert f.trace_count and total.tolist() == [STAMPS[::2].sum(), STAMPS[1::2].sum()]


@compiles
def test_whole_results_stay_whole(static):
    @static
    def f(n):
        powers = np.log2(2.0**n), np.log10(10.0**n), n * 49 / 49
        return [np.floor(power).astype(int) for power in powers]

    return f(np.arange(1.0, 22.0))


@compiles
def test_views_and_copies_follow_the_memory_order(static):
    @static
    def f(a):
        flat, shifted = a.ravel(), a + 1
        flat[0] = -1
        shifted.reshape(-1)[1] = -2
        a.T[0, 1:][::2] *= 2
        np.asarray(a)[-1, -1] = np.ascontiguousarray(a)[0, 0]
        return shifted

    grid = np.arange(24.0).reshape(4, 6)
    inputs = [grid.copy(), grid.copy("F"), grid.copy()[:, ::2], grid.copy()[:, :3], grid.copy()]
    results = [f(a) for a in inputs]
    return results, [result.strides for result in results], inputs


@pytest.mark.parametrize(
    "index", [np.s_[::2], np.s_[:, ::-1], np.s_[::-1, ::-1], np.s_[1:, :1, 1:]]
)
def test_examples_lie_in_memory_as_their_arrays_do(index):
    array = np.zeros((4, 3, 5))[index].swapaxes(0, 2)
    assert order_of(zeros_in_order(array.shape, array.dtype, order_of(array))) == order_of(array)


@compiles
def test_writes_through_other_views(static):
    @static
    def f(z, x):
        z.real[0], z.imag = x[0], x[:2]
        x.view(np.uint64)[1] += 1
        left, right = np.split(x, 2)
        right += left
        np.flip(x)[:1] = 9
        return outcome(np.diagonal(np.outer(x, x)).fill, 0), x.view(np.int64)[1] % 4

    z, x = np.array([1j, 2]), np.arange(4.0)
    return f(z, x), z, x


@compiles
def test_assigning_a_shape(static):
    @static
    def f(x):
        y, row = x * 2, x[1]
        y.shape, row.shape = -1, (2, 2)
        row[1, 0] = 50
        return y, row

    x = np.arange(8.0).reshape(2, 4)
    return f(x), x


@compiles
def test_naming_a_result_as_if_it_were_a_series(static):
    @static
    def f(x, make):
        y = make(x)
        try:
            y.name = "sine"
        except AttributeError as error:
            return y, str(error)

    return [f(np.arange(3.0), make) for make in (np.sin, np.sum, np.transpose)]


@falls_back
def test_assigning_the_shape_of_an_array_that_has_views(static):
    @static
    def f(x):
        y = x * 2
        row = y[0]
        y.shape = -1
        return row, y

    return f(np.ones((2, 2)))


@compiles
def test_sequences_as_operands_and_indices(static):
    @static
    def f(x):
        recent = collections.deque([x[0], x[1]], maxlen=3)
        recent.append(2.5)
        return np.mean(recent), x[range(2)], (1, 2, 3) * x, [x[0], 0, 1] @ x, x - range(3)

    return f(np.array([3.0, 1.0, 2.0]))


def test_a_window_by_a_loop_index_is_one_dynamic_slice():
    def f(x):
        out = np.zeros(len(x))
        for i in range(len(x) - 2):
            out[i : i + 2] += x[i + 1 : i + 3] * 2
        return out

    static = dy2st.to_static(f, full_graph=True)
    np.testing.assert_array_equal(static(STAMPS), f(STAMPS))
    assert primitives(static, STAMPS).count("mul") == 1


def test_a_loop_that_writes_to_an_array_and_rebinds_it_is_rolled():
    def f(x):
        state = np.ones(2)
        for value in x:
            state[0] += value
            state = state * 0.5
        return state

    static = dy2st.to_static(f, full_graph=True)
    np.testing.assert_array_equal(static(STAMPS), f(STAMPS))
    assert primitives(static, STAMPS).count("mul") < 5


@compiles
def test_a_listed_array_that_the_next_trip_writes_to(static):
    @static
    def f(x):
        state, history = np.ones(2), []
        for value in x:
            state[0] += value
            state = state * 0.5
            history.append(state)
        return history

    return f(np.arange(18.0))


@compiles
def test_pythons_reductions_of_a_vector(static):
    @static
    def f(x, small):
        return min(x), max(x[1:]), sum(small), any(x > 1e10), round(x[2] / 7, 2)

    holed = np.where(np.arange(20) % 5, STAMPS, np.nan)
    with np.errstate(over="ignore"):
        return [f(x, np.full(20, 200, np.uint8)) for x in (STAMPS, holed)]


@compiles
def test_host_calls_in_a_loop_with_their_errors(static):
    @static
    def f(m, x):
        total, failures = np.zeros(2), 0
        for value in x:
            try:
                total += scipy.linalg.solve_triangular(m - value, x[:2]) + np.argsort(m[0])
            except np.linalg.LinAlgError:
                failures += 1
        return total, failures, scipy.stats.norm.cdf(x[:2])

    m, x = np.array([[3.0, 3.0], [0.0, 5.0]]), np.arange(20.0)
    return f(m, x), f(m + 0.5, x), outcome(f, m * np.nan, x)


def test_a_host_call_under_vmap():
    f = dy2st.to_static(lambda x: x[np.argsort(x)[0]] + np.i0(x).sum(), full_graph=True)
    rows = jnp.array([[2.0, 1.0], [0.0, 3.0]])
    np.testing.assert_allclose(jax.vmap(f)(rows), [f(row) for row in rows], rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "usual", "unusual"),
    [
        (lambda x: np.bincount(x, minlength=3), [0, 2], [0, 4]),
        (lambda x: np.searchsorted(x, 2), [1, 3, 4], [4, 1, 3]),
        (lambda m: np.linalg.lstsq(m, m[:, 0])[1], [[1, 0], [0, 1], [1, 1]], [[1, 1]] * 3),
    ],
)
def test_data_that_the_program_cannot_serve_goes_to_python(function, usual, unusual):
    usual, unusual = np.array(usual), np.array(unusual)
    static, strict = dy2st.to_static(function), dy2st.to_static(function, full_graph=True)
    np.testing.assert_allclose(strict(usual), function(usual), atol=1e-20)
    with pytest.raises(dy2st.ConversionError, match="this line"):
        strict(unusual)
    with pytest.warns(dy2st.FallbackWarning):
        np.testing.assert_array_equal(static(unusual), function(unusual))


def test_a_host_call_is_not_saved(tmp_path):
    with pytest.raises(dy2st.ConversionError, match="only NumPy can compute"):
        dy2st.save(lambda x: np.argsort(x), tmp_path / "model", input_spec=[jnp.ones(3)])


def test_a_callers_errstate_is_obeyed():
    f = dy2st.to_static(lambda x: 1 / x)
    assert f(np.zeros(1)) == np.inf
    with np.errstate(divide="raise"), warnings.catch_warnings(action="ignore"):
        with pytest.raises(FloatingPointError):
            f(np.zeros(1))


@jax.enable_x64(False)
def test_a_device_without_doubles_is_refused(monkeypatch):
    monkeypatch.setattr(widths, "has_float64", lambda: False)
    f = dy2st.to_static(lambda x: np.sqrt(x), full_graph=True)
    assert f(np.float32([4])) == 2
    with pytest.raises(dy2st.ConversionError, match="64-bit float"):
        f(np.float64([4]))


def test_the_last_of_several_values_for_one_place_is_chosen():
    key, items = (jnp.array([2, 0, 2, 0, 1]),), jnp.arange(5.0)
    assert indexing.last_of_each(jnp.zeros(3), key, items).tolist() == [2, 3, 2, 3, 4]


@compiles
def test_an_array_of_objects_that_is_only_replaced(static):
    box = Box(last=np.array([None]))

    @static
    def f(x):
        if x[0] > 0:
            box.last = x * 2
        return box.last is None

    return [(f(np.array([v])), box.last.tolist()) for v in (-1.0, 1.0)]


@falls_back
def test_an_array_of_text_that_is_read(static):
    names = np.array(["a", "b"])
    f = static(lambda x: (str(names[0]), x + 1))
    first = f(np.ones(1))
    names[0] = "c"
    return first, f(np.ones(1))


class Reading(np.ndarray):
    def __new__(cls, values, unit="m"):
        reading = np.asarray(values).view(cls)
        reading.unit = unit
        return reading

    def __array_finalize__(self, parent):
        self.unit = getattr(parent, "unit", None)

    @property
    def first(self):
        return self[0]

    def __matmul__(self, other):
        return Reading(self * other, self.unit + "2")


class Pair(np.ndarray):
    def __new__(cls, values):
        return super().__new__(cls, (2,), float, values)

    def sum(self, *args, **kwargs):
        return -1.0


@compiles
def test_a_simple_subclass(static):
    @static
    def f(x):
        r = Reading(x, "cm")
        r *= 2
        if r.first > 3:
            r = r[::-1] + 1
        pair = Pair(x[:2])
        pair[0] = 7
        made = r, r @ r, copy.copy(r), np.array(r), r.max(), pair
        return made, isinstance(r, Reading), hasattr(r, "missing"), pair.sum()

    inputs = [np.arange(3.0), np.arange(3.0) + 2]
    results = [f(x) for x in inputs]
    kinds = [[(type(v).__name__, getattr(v, "unit", "")) for v in made] for made, *_ in results]
    return results, kinds, inputs


@falls_back
def test_numpy_calling_a_subclasss_own_method(static):
    return static(lambda x: np.sum(Pair(x)))(np.ones(2))


@compiles
def test_functions_that_call_back(static):
    calls = []

    def span(row):
        calls.append(1)
        return row.max() - row.min()

    floor_at_zero = np.vectorize(lambda t, low: t if t > low else low)

    @static
    def f(m):
        return (
            np.apply_along_axis(span, 1, m),
            np.apply_along_axis(np.cumsum, 0, m),
            floor_at_zero(m, 0),
            np.fromfunction(lambda i, j: i + j * m[0, 0], (2, 2)),
            np.fromiter((t * 2 for t in m[0]), int),
        )

    return f(np.sin(np.arange(1.0, 41.0)).reshape(20, 2) * 9), len(calls)


@compiles
def test_going_through_an_array_item_by_item(static):
    @static
    def f(m, k):
        m.flat[::3] += 1
        pairs = [(place, value) for place, value in np.ndenumerate(m)]
        total = sum(m[place] for place in np.ndindex(2, 2))
        return pairs, total, list(m.flat), m.flat[k[0]], len(m.flat), m[np.ix_(k, [1])]

    m = np.arange(4.0).reshape(2, 2).T
    return f(m, np.array([1, 0])), m


@compiles
def test_views_of_several_operands(static):
    @static
    def f(m, v):
        np.einsum("ii->i", m)[:] = v
        np.atleast_2d(m, v)[1][0, 0] = 5
        return np.broadcast_arrays(m, v, 2), np.result_type(v, 1j)

    m, v = np.ones((2, 2)), np.float32([2, 3])
    return f(m, v), m, v


@compiles
def test_eigenvalues_are_real_if_they_can_be(static):
    f = static(lambda m: (np.linalg.eig(m), abs(np.linalg.eigvals(m)).max()))
    return f(np.array([[2.0, 1.0], [1.0, 3.0]])), f(np.array([[0.0, 1.0], [-1.0, 0.0]]))


@falls_back
def test_a_question_about_memory(static):
    return static(lambda m: np.shares_memory(m, m[0]))(np.ones((2, 2)))


@falls_back
def test_a_callable_object_of_numpys(static):
    line = np.poly1d([1.0, 2.0])
    f = static(lambda x: line(x))
    first = f(np.ones(2))
    line[0] = 7
    return first, f(np.ones(2))


@compiles
def test_made_up_pivots_stay_in_range(static):
    f = static(lambda m, v: scipy.linalg.lu_solve(scipy.linalg.lu_factor(m), v))
    return f(np.array([[1.0, 2.0], [3.0, 1.0]]), np.ones(2))


@compiles
def test_a_constant_given_as_out_in_a_branch(static):
    @static
    def f(x):
        total = np.zeros(2)
        if x > 0:
            np.sum(np.ones((3, 2)), 0, None, total)
        return total

    return f(np.array(1.0)), f(np.array(-1.0))


@compiles
def test_an_instance_from_outside(static):
    @static
    def f(reading):
        reading[0] += 1
        return reading * 2, reading.unit, reading

    readings = [Reading([1.0, 2.0], unit) for unit in ("m", "m", "cm")]
    results = [f(reading) for reading in readings]
    return results, [result[0].unit for result in results], results[0][2] is readings[0]


@falls_back
def test_a_write_through_windows_that_overlap(static):
    def f(image):
        patches = np.lib.stride_tricks.sliding_window_view(image, (2, 2), writeable=True)
        patches[0, 0] = 0
        return image.sum()

    return static(f)(np.arange(9.0).reshape(3, 3))


def test_the_order_of_a_result_that_may_be_empty():
    def f(mask):
        places = np.argwhere(mask > 0)
        places.ravel()[:] = 0  # It is in Fortran's order, so this is a copy.
        return places.sum()

    check_agrees(lambda static: static(f)(np.ones((2, 3))))


def test_only_pythons_own_bool_is_an_index():
    def scenario(static):
        as_it_is, as_bool = static(lambda x: [1, 2][x[0] > 0]), static(lambda x: [1, 2][bool(x[0])])
        return [outcome(f, x) for f in (as_it_is, as_bool) for x in (np.ones(2), jnp.ones(2))]

    check_agrees(scenario)


@pytest.mark.parametrize("xp", [np, jnp])
def test_adding_zero_makes_a_negative_zero_positive(xp):
    def f(x):
        return xp.signbit(xp.round(x) + 0.0), xp.signbit(xp.zeros(2) + x * 0)

    check_compiles(lambda static: static(f)(xp.array([-0.2, -3.0])))


@pytest.mark.parametrize("xp", [np, jnp])
def test_adding_a_complex_zero_decides_the_side_of_a_branch_cut(xp):
    check_compiles(lambda static: static(lambda z: xp.angle(-z + 0j))(xp.array([4 + 0j, 9 + 0j])))


def test_a_line_with_two_errors_of_one_type_leaves_its_loop_rolled():
    def bells(values):
        return [math.exp(-(math.log(value) ** 2)) for value in values]

    def overflowing(x):
        return math.exp(float(x) ** 2)

    values, static = np.linspace(40, 60, 16), dy2st.to_static(bells, full_graph=True)
    np.testing.assert_allclose(static(values), bells(values))
    assert "unrolled" not in static.explain()
    inputs = np.array([2.0, 40.0, 1e200])
    check_compiles(lambda static: [*map(functools.partial(outcome, static(overflowing)), inputs)])


@compiles
def test_adding_zero_keeps_the_gradient(static):
    return jax.grad(static(lambda x: (0.0 + x).sum()))(jnp.zeros(2))


def test_a_loop_that_comes_again_forgets_the_arrays_of_its_last_run():
    def climbs(x):
        up, down, last = np.zeros(x.size), np.zeros(x.size), np.full(x.size, np.nan)
        level, count = None if x.size else np.nan, 1
        for i in range(1, x.size):
            last[i] = x[i - 1]
            up[i] = up[i - 1] + x[i] - last[i]
            down[i] = down[i - 1] - x[i] + last[i]
            if up[i] < 0:
                up[i] = 0
            count += 1
        return up, down, level

    def f(x, ends):
        for k in range(ends.size):
            climbs(x[: ends[k]][::-1])

    check_agrees(lambda static: static(f)(np.sin(np.arange(24.0)), np.array([2, 9, 9, 15])))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_real_scalar_stays_real_beside_a_complex_one():
    def least_eigenvalue(m):
        least = np.sort(np.linalg.eigvals(m))[0]
        return least, np.sqrt(least)

    def turned(m):
        z = m[0, 1]
        while abs(z) > 1:
            z = z * 0.5j
        return z, np.sqrt(z)

    matrices = [np.array(m) for m in ([[0.0, -1], [-1, 0]], [[0.0, 4], [-1, 0]], np.eye(2))]
    for function in (least_eigenvalue, turned):
        check_compiles(lambda static: [*map(static(function), matrices)])
