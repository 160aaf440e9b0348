"""NumPy's extremes choose between 0.0 and -0.0 by position, which `==` cannot see."""

import numpy as np
import pytest

from tests.modes import check_compiles

POOL = [0.0, -0.0, 0.0, -0.0, 0.0, -0.0, -1, 1, np.nan]


def check_signs(function, dtype, *shapes):
    def scenario(static):
        compiled, rng, seen = static(function), np.random.default_rng(0), []
        for pool in (POOL, POOL[:2], POOL[:7], POOL[:-1]) * 3:
            results = compiled(*(rng.choice(pool, shape).astype(dtype) for shape in shapes))
            seen += [(result, np.signbit(result) & (result == 0)) for result in results]
        return seen

    check_compiles(scenario)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("length", [1, 67])
def test_item_by_item(dtype, length):
    def extremes(x, y):
        pairs = (x, y), (x, 0), (0, x), (x, -0.0), (x[0], y[0])
        ufuncs = np.maximum, np.minimum, np.fmax, np.fmin
        return [ufunc(*pair) for ufunc in ufuncs for pair in pairs]

    check_signs(extremes, dtype, length, length)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_clip_with_each_form_of_bound(dtype):
    def clipped(x, y):
        bounds = (0, 1), (-1, -0.0), (0, None), (None, 0), (y, 1), (-1, y), (y[0, 0], 1), (0, y[0])
        return [np.clip(x, low, high) for low, high in bounds]

    check_signs(clipped, dtype, (3, 9), (3, 9))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_short_reductions_and_running_extremes(dtype):
    def reduced(x, y):
        short = [f(x, axis) for f in (np.max, np.min) for axis in (0, 1, -1, (1, 2))]
        others = np.nanmax(y), np.nanmin(y), y.max(initial=0), y[:2].min(keepdims=True)
        return [*short, *others, np.maximum.accumulate(x.ravel()), np.minimum.accumulate(x, 1)]

    check_signs(reduced, dtype, (3, 2, 4), 7)
