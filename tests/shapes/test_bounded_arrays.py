import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dy2st
from tests.modes import Box, compiles, each, outcome, primitives

X = jnp.array([3.0, -1.0, 4.0, -1.5, 5.0, 9.0, -2.0, 6.0])
LIMITS = (0.0, 5.5, 8.0, 99.0)


def above(function):
    """The outcomes for selections of some, two, one and no items."""
    return [outcome(function, X, jnp.array(limit)) for limit in LIMITS]


def whole(function):
    return dy2st.to_static(function, full_graph=True)


@compiles
def test_python_sees_the_true_size(static):
    @static
    def describe(x, limit):
        kept = x[x > limit]
        print(f"{len(kept)} left: {kept}", kept.shape)
        label = 0 if kept.shape == (1,) else 1 if kept.size else 2
        return label, kept.sum() / max(len(kept), 1), kept.tolist(), kept.shape

    return above(describe)


@compiles
def test_errors_have_the_true_sizes_in_their_text(static):
    add = static(lambda x, limit: x[x > limit] + x[x < 0])
    dot = static(lambda x, limit: x[x > limit] @ x[:2])
    fold = static(lambda x, limit: x[x > limit].reshape(2, 1))
    pairs = static(lambda x, limit: x[x > limit].reshape(-1, 2))
    scan = static(lambda x, limit: jax.lax.map(jnp.stack, (x[x > limit], x[x < -1])))
    return [above(f) for f in (add, dot, fold, pairs, scan)]


@compiles
def test_one_item_has_a_truth_and_a_value(static):
    truth = static(lambda x, limit: 1.0 if x[x > limit] else 2.0)
    return above(truth), above(static(lambda x, limit: x[x > limit].item()))


@compiles
def test_slices_clamp_and_count_from_the_end(static):
    @static
    def parts(x, a, b):
        return x[a:b], x[b:a:-1], x[a::2], x.at[a:b].add(1.0), x[a : a + 2].sum()

    return [parts(X, jnp.array(a), jnp.array(b)) for a, b in [(1, 5), (-3, 99), (6, 2), (-99, -1)]]


@compiles
def test_writes_through_a_mask(static):
    @static
    def change(x, limit):
        mask, grid = x > limit, x.reshape(2, 4)
        ranks = x.at[mask].set(jnp.arange(mask.sum(), dtype=x.dtype))
        return ranks, x.at[mask].multiply(x[mask]), grid.at[:, mask[:4]].add(1), grid[1, mask[4:]]

    return above(change)


@compiles
def test_functions_whose_size_depends_on_values(static):
    @static
    def found(x, limit):
        labels = (x > limit).astype(int) + (x > 3)
        grid = x.reshape(2, 4) > limit
        uniques = jnp.unique(labels, True, True, True)
        return uniques, jnp.argwhere(grid), grid.nonzero(), x.repeat(labels)

    return above(found)


@compiles
def test_a_number_as_a_shape_gets_more_room(static):
    made = static(lambda n: (jnp.zeros((n, 2)), jnp.full(3, n), jnp.arange(1000, 1000 + n)))
    return each(made, 3, 0, 200)


@compiles
def test_a_loop_over_a_selection(static):
    @static
    def digits(x, limit):
        total = 0.0
        for place, value in enumerate(x[x > limit]):
            total += value * 2**place
        return total

    return above(digits)


@compiles
def test_paths_bring_selections_together(static):
    @static
    def either(x, limit):
        kept = x[x > limit]
        if len(kept) > 1:
            kept, twice = kept[1:], kept[1:] * 2
        else:
            kept, twice = x[:3], x[3:6]
        return kept + twice

    return above(either)


@compiles
def test_a_size_from_one_arm_is_worked_out_again_in_the_other(static):
    @static
    def either(x, limit):
        count = (x > limit).sum()
        return x[: count % 3].sum() if limit > 6 else x[: count % 3].prod()

    return above(either)


@compiles
def test_state_keeps_the_true_size(static):
    box = Box(seen=jnp.zeros(0))

    @static
    def remember(x, limit):
        box.seen = jnp.concatenate([box.seen, x[x > limit]])

    return above(remember), box.seen


@compiles
def test_an_array_outgrows_its_first_room(static):
    @static
    def halves(x):
        trail = x[None]
        while trail[-1] > 1:
            trail = jnp.append(trail, trail[-1] * 0.9)
        return trail

    return each(halves, 0.5, 3.0, 1e5)


@compiles
def test_a_window_slides_over_a_growing_array(static):
    @static
    def recent(x):
        window = jnp.zeros(0)
        while x > 1:
            x = x / 2
            window = jnp.append(window, x)[-3:]
        return window

    return each(recent, 0.5, 3.0, 1e3)


def test_a_rolled_loop_knows_the_size_that_it_reaches():
    def grow(x):
        for _ in range(40):
            x = jnp.concatenate([x, x[-2:].sum(keepdims=True) / 2])
        return x

    static = whole(grow)
    np.testing.assert_allclose(jax.jit(static)(X), grow(X), rtol=1e-6)
    assert len(primitives(static, X)) < 200


def test_under_jit_and_vmap_only_returning_one_is_refused():
    spread, rows = whole(lambda x: x[x > 0].std()), jnp.stack([X, -X])
    np.testing.assert_allclose(
        jax.jit(jax.vmap(spread))(rows), [r[r > 0].std() for r in rows], 1e-5
    )
    with pytest.raises(dy2st.ConversionError, match="cannot be handed to a caller's"):
        jax.jit(whole(lambda x: x[x > 0]))(X)


def test_fixed_shapes_pay_nothing():
    def windows(x):
        total = 0.0
        for i in range(20):
            total += x[i : i + 2].prod()
        return total

    assert "pad" not in primitives(whole(windows), jnp.ones(30))
    cleared = primitives(whole(lambda x: x.at[x < 0].set(0)), X)
    assert not {"gather", "scatter", "cumsum"} & set(cleared)
    evens = whole(lambda x: x[jnp.arange(8) % 2 == 0].reshape(jnp.array([2, 2])))
    np.testing.assert_array_equal(jax.jit(evens)(X), X[::2].reshape(2, 2))


def test_the_same_mask_twice_needs_no_check():
    loss = whole(lambda x, y: ((x[y != 0] - y[y != 0]) ** 2).mean())
    assert not {"gather", "cond"} & set(primitives(loss, X, X))


def test_a_primitive_with_no_rule_is_refused_by_name():
    def spectrum(x):
        kept = x[x > 0]
        return jnp.abs(jnp.linalg.eigvalsh(jnp.outer(kept, kept))).max()

    with pytest.raises(dy2st.ConversionError, match=r"eigvalsh(.|\n)*`eigh`"):
        whole(spectrum)(X)
    with pytest.warns(dy2st.FallbackWarning):
        np.testing.assert_allclose(dy2st.to_static(spectrum)(X), spectrum(X), rtol=1e-5)


def test_another_generator_is_refused():
    draw = whole(lambda key, x: jax.random.normal(key, x[x > 0].shape))
    with pytest.raises(dy2st.ConversionError, match="random_bits"):
        draw(jax.random.key(0, impl="rbg"), X)


@pytest.mark.skipif(
    "num_streams" not in inspect.signature(jax.random.bits).parameters, reason="needs a newer JAX"
)
@compiles
def test_several_streams_of_one_draw_are_each_as_in_eager_mode(static):
    @static
    def draw(x, limit):
        count = len(x[x > limit])
        key = jax.random.key(3)
        return [jax.random.bits(key, shape, num_streams=4) for shape in [(count, 2), (2, count)]]

    return above(draw)


@compiles
def test_a_layer_draws_once_whatever_is_asked_of_sizes(static):
    rngs = nnx.Rngs(0)
    layer = nnx.MultiHeadAttention(
        1, 2, dropout_rate=0.5, deterministic=False, decode=False, rngs=rngs
    )
    attend = static(lambda x, limit: layer(x.reshape(4, 2)[x[4:] > limit]))
    return above(attend), layer.rngs.count[...]


@compiles
def test_a_gradient_inside_sees_no_padding(static):
    @static
    def slope(x, limit):
        return jax.grad(lambda x: jnp.log(x[x > limit]).cumsum().sum())(x)

    return above(slope)


def test_the_padding_does_not_set_off_debug_nans():
    with jax.debug_nans(True):
        assert whole(lambda x: jnp.sqrt(x[x > 0]))(X).shape == (5,)


def test_explain_names_the_bounded_axis():
    static = whole(lambda x: x[x > 0].sum())
    static(X)
    assert "axis 0 is bounded by 8: an array decides its size" in static.explain()


@compiles
def test_a_gradient_inside_through_a_strided_slice(static):
    slope = static(lambda x, limit: jax.grad(lambda y: (y[::2] ** 2).sum())(x[x > limit]))
    return above(slope)


@compiles
def test_a_derivative_rule_tests_a_length_after_the_trace(static):
    @jax.custom_vjp
    def clipped(x):
        return x

    def backward(_, slope):
        return (slope * 2 if slope.shape[0] > 4 else -slope,)

    clipped.defvjp(lambda x: (x, None), backward)
    loss = static(lambda x, stop: (clipped(x[:stop]) ** 2).sum())
    return [jax.grad(loss)(X, stop) for stop in (2, 3, 6, 4, 7, 1)]


@compiles
def test_a_selection_from_one_item_can_be_reordered(static):
    @static
    def reorder(x, limit):
        kept = x[x > limit]
        return jnp.roll(kept, 1), kept[jnp.argsort(kept)], jnp.array_split(kept, 2)

    return [reorder(X[:1], jnp.array(limit)) for limit in LIMITS]
