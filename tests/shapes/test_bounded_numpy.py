import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.ir.sizes.size import Size
from tests.modes import check_agrees, check_compiles, compiles, outcome, primitives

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
def test_one_selection_indexes_another(static):
    def by_height(x, limit):
        places = np.where(x > limit)[0]
        if places.size and places[0] == 0:
            places = places[1:]
        return places[np.argsort(x[places])][::-1]

    functions = [
        by_height,
        lambda x, limit: x[x > limit][np.where(x > 5.5)[0] // 4 - 2],
        lambda x, limit: x.reshape(2, 4)[:, x[4:] > limit][:, np.where(x > limit + 1)[0] // 7],
    ]
    return [above(static(function)) for function in functions]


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


ONLY_SOME_SIZES = {
    "fixed shape": lambda s: s.reshape(15, 2).sum(0),
    "multiple": lambda s: s.reshape(-1, 15).sum(0),
    "constant operand": lambda s: s[:30] @ np.ones(30) + (s[:3] * [1, 2, 3]).sum(),
    "far index": lambda s: s[25] + s[25:].max(),
    "broadcast": lambda s: np.broadcast_to(s, (2, 30)).sum(),
}
REFUSED_FOR_THEIR_SIZES = {
    "late slice": lambda s: s[20:40].reshape(10, 2).sum(0),
    "two or three": lambda s: np.cross(s[27:], s[:3]),
}


@pytest.mark.parametrize("name", ONLY_SOME_SIZES | REFUSED_FOR_THEIR_SIZES)
def test_what_small_examples_fail_at_can_succeed(name):
    use = (ONLY_SOME_SIZES | REFUSED_FOR_THEIR_SIZES)[name]

    def scenario(static):
        picked = static(lambda s, limit: use(s[s < limit]) if limit >= 0 else 0.0)
        return [outcome(picked, np.arange(50.0), np.array(limit)) for limit in (45, 30, 2, 26)]

    (check_compiles if name in ONLY_SOME_SIZES else check_agrees)(scenario)


@compiles
def test_a_mask_of_no_axes(static):
    @static
    def wrapped(angle):
        angle = np.asarray(angle * 2)
        angle[angle < 0] += 360
        return angle, angle[np.asarray(angle > 90)]

    return [wrapped(np.float64(angle)) for angle in (-5, 5, 50)]


@compiles
def test_the_host_gets_the_true_items(static):
    @static
    def analyse(x, limit):
        kept = x[x > limit]
        return np.insert(kept, 0, 7), np.histogram(kept, 3)[0], np.roll(kept, 2), np.gradient(kept)

    return above(analyse)


def test_a_length_that_breaks_the_pattern_is_left_to_python():
    def smooth(x, limit):
        return np.convolve(x[x > limit], np.ones(3), "same")

    static = dy2st.to_static(smooth)
    np.testing.assert_array_equal(static(X, np.array(0.0)), smooth(X, 0.0))
    with pytest.warns(dy2st.FallbackWarning, match="unforeseen"):
        np.testing.assert_array_equal(static(X, np.array(8.0)), smooth(X, 8.0))


@pytest.mark.parametrize("kind", [np.array, jnp.array])
def test_pythons_reductions(kind):
    def scenario(static):
        reduce = static(
            lambda x, limit: (max(x[x > limit]), sum(x[x > 0]), min(x[x < 9], default=1))
        )
        return [outcome(reduce, kind(X), kind(limit)) for limit in (0.0, 8.0, 99.0)]

    check_compiles(scenario)


@compiles
def test_a_view_whose_shape_has_a_size_in_it(static):
    @static
    def tiled(x, limit):
        kept = x[x > limit]
        pairs = np.reshape(np.repeat(kept, 2), (len(kept), 2))
        pairs[:, 0] += 1
        return pairs, np.broadcast_to(x[:2], pairs.shape), pairs.sum()

    return above(tiled)


def test_a_size_that_jax_has_cached_from_another_trace_makes_no_case(monkeypatch):
    # JAX's caches compare keys whose hashes collide, which otherwise happens by chance.
    [free] = jax.export.symbolic_shape("n")
    cached = [jax.core.ShapedArray((free,), np.dtype(kind)) for kind in ("f8", "i8", "i4", "?")]
    monkeypatch.setattr(Size, "__hash__", lambda size: hash(cached[0].shape[0]))

    def scenario(static):
        def assign(x, limit):
            x[x > limit] = x[:2]
            return x

        return [above(static(assign)) for _ in range(2)]

    check_compiles(scenario)
