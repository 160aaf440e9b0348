"""Trigonometric functions and logarithms of long arrays, which the CPU computes by series."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.ir import jaxprs, passes
from tests.modes import on_the_cpu

pytestmark = on_the_cpu
SIZE, RANDOM = 2**14, np.random.default_rng(0)
ULPS = {"sin": 1, "cos": 1, "tan": 1, "atan": 1, "atan2": 1.5, "asin": 2.5, "acos": 2.5}
EDGES = [0.0, 1e-30, 0.5, 1.0, 2.0, math.pi / 2, math.pi, np.nan]


def compiled(name):
    function = getattr(np, name)
    return dy2st.to_static(lambda *operands: function(*operands), full_graph=True)


def draws(name):
    if name in ("asin", "acos"):
        return [RANDOM.uniform(-1, 1, SIZE), np.tanh(RANDOM.normal(size=SIZE) * 5)]
    near_zeros = RANDOM.integers(-600_000, 600_000, SIZE) * (math.pi / 2)
    spread = RANDOM.normal(size=SIZE) * 10 ** RANDOM.uniform(-12, 5, SIZE)
    return [RANDOM.uniform(-7, 7, SIZE), near_zeros, spread, spread * 1e20]


@pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 60, reason="needs a wider float to compare with"
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ULPS)
def test_the_error_is_as_small_as_the_manual_says(name, dtype):
    static, exact = compiled(name), getattr(np, name)
    for draw in draws(name):
        operands = [RANDOM.permutation(draw).astype(dtype) for _ in range(exact.nin)]
        want, got = exact(*(x.astype(np.longdouble) for x in operands)), static(*operands)
        is_huge = abs(draw).max() > 2**20  # Then it is XLA's own function.
        limit = 2.5 if is_huge else ULPS[name] if dtype == np.float64 else 0.51
        assert got.dtype == dtype
        assert np.max(abs(got - want) / np.spacing(abs(want).astype(dtype))) <= limit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ULPS)
def test_zeros_infinities_and_nans_are_numpys(name, dtype):
    static, function = compiled(name), getattr(np, name)
    for edges in (EDGES, [*EDGES, np.inf, np.finfo(dtype).max]):
        cases = itertools.product([*edges, *np.negative(edges)], repeat=function.nin)
        operands = [np.resize(np.array(x, dtype), SIZE) for x in zip(*cases, strict=True)]
        with np.errstate(all="ignore"):
            want, got = function(*operands), static(*operands)
        finfo, is_number = np.finfo(dtype), ~np.isnan(want)
        np.testing.assert_allclose(got, want, rtol=3 * finfo.eps, atol=finfo.tiny)
        assert np.array_equal(np.signbit(got[is_number]), np.signbit(want[is_number]))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="needs a wider float")
def test_a_logarithm_is_within_one_unit():
    static = compiled("log")
    for x in (RANDOM.uniform(0.4, 3, SIZE), np.exp(RANDOM.uniform(-700, 700, SIZE))):
        want = np.log(x.astype(np.longdouble))
        assert np.max(abs(static(x) - want) / np.spacing(abs(want).astype(float))) <= 1
    edges = np.resize([0.0, -0.0, 1, np.e, np.inf, -np.inf, -1, np.nan], SIZE)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(static(edges), np.log(edges))


def test_the_values_that_programs_test_for_are_exact():
    turns, ones = np.resize([0, 0.5, 1, 1.5, 2], SIZE) * np.pi, np.ones(SIZE)
    assert np.array_equal(compiled("sin")(turns), [*map(math.sin, turns)])
    assert np.array_equal(compiled("cos")(turns), [*map(math.cos, turns)])
    assert set(compiled("atan2")(ones, ones)) == set(compiled("atan")(ones)) == {np.pi / 4}
    assert set(compiled("acos")(-ones)) == set(2 * compiled("asin")(ones)) == {np.pi}


def swing(angles, scale):
    for _ in range(20):
        angles = angles + jnp.sin(angles) * jnp.arctan2(scale, angles) * 0.01
    return angles, jnp.cos(jnp.arange(SIZE) * 0.5)


def test_in_a_loop_and_beside_a_long_sum_the_types_are_jaxs():
    def summed(angles):
        return *swing(angles, 2.0), jnp.tile(angles, 100).sum()

    angles = jnp.linspace(-3, 4, 5000)
    for got, want in zip(dy2st.to_static(summed)(angles), summed(angles), strict=True):
        assert jax.typeof(got) == jax.typeof(want)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "size, use, count",
    [(2000, passes.Use.RUN_ON_CPU, 3), (8, passes.Use.RUN_ON_CPU, 1), (2000, passes.Use.RUN, 0)],
)
def test_only_long_arrays_on_the_cpu_take_a_series(size, use, count):
    static = dy2st.to_static(swing, full_graph=True)
    static(jnp.ones(size), jnp.ones(1))
    finished = passes.finished(static._cache.jaxprs()[0], use)
    assert [e.primitive.name for e in jaxprs.equations(finished)].count("dy2st_by_series") == count
