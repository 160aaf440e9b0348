import numpy as np
import pytest

import dy2st
from tests.modes import compiles, outcome, primitives

X = np.array([3.0, -1.0, 4.0, -1.5, 5.0, 9.0, -2.0, 6.0])


def above(function):
    """The outcomes for selections of some, two, one and no items."""
    return [outcome(function, X.copy(), np.array(limit)) for limit in (0.0, 5.5, 8.0, 99.0)]


@compiles
def test_selections(static):
    @static
    def pick(x, limit):
        kept, grid = x[x > limit], x.reshape(2, 4)
        labels = (x > limit) + (x > 3) * 2
        found = (
            np.where(x > limit),
            np.argwhere(grid > limit),
            np.unique(labels, return_counts=True),
        )
        sizes = np.zeros(len(kept)), np.arange(kept.size) * 2, np.sqrt(len(kept))
        others = grid[:, x[4:] > limit], np.repeat(x, labels), kept.tolist()
        return np.sort(kept)[::-1].cumsum(), np.append(kept, 1.0).std(), found, sizes, others

    return above(pick)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@compiles
def test_order_statistics(static):
    middle = static(lambda x, limit: (np.median(k := x[x > limit]), np.searchsorted(np.sort(k), 6)))
    return above(middle), above(static(lambda x, limit: np.percentile(x[x > limit], [30, 50])))


@compiles
def test_a_loop_in_sorted_order(static):
    @static
    def digits(x, limit):
        kept, total = x[x > limit], 0.0
        for place in np.argsort(kept):
            total = total * 10 + kept[place]
        return float(total)

    return above(digits)


@compiles
def test_errors_are_numpys(static):
    functions = [
        lambda x, limit: x[x > limit].max(),
        lambda x, limit: x[x > limit][1],
        lambda x, limit: x[x > limit] + x[x < 0],
        lambda x, limit: x[x > limit] @ x[:2],
        lambda x, limit: x[x > limit].reshape(-1, 2),
        lambda x, limit: 1 if x[x > limit] else 2,
        lambda x, limit: x[x > limit].item(),
    ]
    return [above(static(function)) for function in functions]


@compiles
def test_writes_and_views(static):
    @static
    def change(x, limit):
        count = (x > limit).sum()
        head = x[:count]
        x[x > limit] = np.sqrt(x[x > limit])
        head[::2] += 100
        x[count : count + 2] = [7, 8]
        kept = x[x > 5]
        kept[1:] -= kept[:-1]
        return x, head, kept

    results = above(change)
    return results, [np.shares_memory(x, head) for x, head, _ in results]


@compiles
def test_a_mask_that_does_not_fit_its_values(static):
    @static
    def assign(x, limit):
        x[x > limit] = x[:2]
        return x

    return above(assign)


@compiles
def test_an_array_grows_in_a_loop(static):
    @static
    def doubled(x):
        seen = np.empty(0)
        while x[0] < 100:
            x = x * 2
            seen = np.append(seen, x[:2])
        return seen

    return doubled(X), doubled(X * 50)


def cholesky(a):
    a = a.copy()
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
        a[i, i + 1 :] = 0
    return a


def test_slices_by_loop_indices_keep_the_loops_rolled():
    matrix, static = np.eye(40) + 0.01, dy2st.to_static(cholesky, full_graph=True)
    np.testing.assert_allclose(static(matrix), np.linalg.cholesky(matrix), rtol=1e-12)
    assert "unrolled" not in static.explain()
    assert len(primitives(static, matrix.astype(np.float32))) < 500
