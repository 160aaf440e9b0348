"""Each pass changes the graph as it says, and nothing that the graph computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dy2st
from dy2st.ir import control, jaxprs, passes, widths
from dy2st.ir.arrays import cast, spec
from dy2st.ir.graph import Graph
from dy2st.ir.passes.library_effects import mark
from dy2st.ir.primitives.loop import Loop, loop_p
from tests.modes import compiles

INDEX = spec((), np.int32, weak=True)


def graph_of(function, *args):
    return Graph.trace(function, *map(jax.typeof, args))


def names(graph):
    return [e.primitive.name for e in jaxprs.equations(passes.finished(graph.jaxpr))]


def assert_same(function, *args):
    """Gives the names of the primitives that are left."""
    graph = graph_of(function, *args)
    for actual, expected in zip(jax.jit(graph)(*args), function(*args), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return names(graph)


def halving(x, limit, count, enters=True, rows=False):
    def trip(index, going, first_run, carries):
        half = carries[0] / 2 + index * 0.0
        return True if limit is None else half > limit, [half], [half] * rows

    return control.loop(trip, [x], INDEX, count, enters)


@pytest.mark.parametrize(
    "limit, count, enters, expected, operation",
    [
        (None, 3, True, 8, "scan"),
        (20, 3, True, 16, "while"),
        (1, 3, True, 8, "while"),
        (5, None, True, 4, "while"),
        (None, np.int32(2), True, 16, "scan"),
        (None, np.int32(0), True, 64, "scan"),
        (None, 3, False, 64, "while"),
    ],
)
def test_a_loop_is_a_node_until_it_is_lowered(limit, count, enters, expected, operation):
    graph = graph_of(lambda x: halving(x, limit, count, enters), np.float32(0))
    assert graph.jaxpr.eqns[-1].primitive is loop_p
    assert operation in names(graph)
    assert jax.value_and_grad(lambda x: graph(x)[0])(np.float32(64)) == (expected, expected / 64)


@compiles
def test_a_mutable_array_made_in_a_rolled_loop(static):
    @static
    def halvings(ns):
        total = 0
        for i in range(len(ns)):
            ref, n = jax.new_ref(ns[i]), ns[i]
            while n > 1:
                n = n // 2
            ref[...] += n
            total += ref[...]
        return total

    return [halvings(jnp.arange(20) + start) for start in (0, 5)]


def test_a_loop_with_rows_keeps_its_carry_once_it_has_stopped():
    last, rows = halving(jnp.float32(64), 20, 4, rows=True)
    assert (last, rows[:2].tolist(), rows.shape) == (16, [32, 16], (4,))


def test_a_loop_lowers_itself_under_a_transformation():
    slopes = jax.vmap(jax.grad(lambda x: halving(x, 5, None)[0]))(jnp.array([8.0, 64.0]))
    assert slopes.tolist() == [1 / 2, 1 / 16]


def test_a_loop_with_a_wide_index_and_carry():
    def trip(index, going, first_run, carries):
        return True, [widths.compute(lambda: carries[0] + index * 2**40)], []

    def total(count):
        return control.loop(trip, [cast(0, np.int64, False)], spec((), np.int64), count)[0]

    assert np.asarray(jax.jit(jax.vmap(total))(jnp.array([3, 5]))).tolist() == [3 << 40, 10 << 40]


def test_carries_that_nothing_needs_are_dropped():
    def function(x):
        def trip(index, going, first_run, carries):
            a, b, c = carries
            return True, [b, b + 1, jnp.exp(c)], []

        return control.loop(trip, [x, x, x], INDEX, 5)[:1]

    graph = graph_of(function, np.float32(1))
    node = jaxprs.without_dead_code(graph.jaxpr).eqns[-1]
    assert len(Loop.of(node.invars, node.params).carries) == 2
    assert "exp" not in names(graph) and graph(np.float32(1)) == [5]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_powers_of_two_become_bit_operations(dtype):
    x = jnp.asarray(np.arange(-9, 9).astype(dtype))
    assert not {"rem", "div"} & {*assert_same(lambda x: [x % 4, x // 8, x // 1], x)}
    assert "rem" in assert_same(lambda x: [x % 6], x)


def test_the_users_own_remainder_is_left_alone():
    @jax.jit
    def remainder(x, y):
        return lax.rem(x, y)

    assert "rem" in assert_same(lambda x: [remainder(x, 4)], jnp.arange(-5, 5))


@pytest.mark.parametrize("index", [1, -1, 7, -7])
def test_point_scatters_become_slices(index):
    def function(x, i):
        return [x.at[i].set(9.0), x.at[i, 1].add(2.0), x.at[i].set(1.0, mode="clip")]

    left = assert_same(function, jnp.ones((3, 2)), jnp.int32(index))
    assert not any("scatter" in name for name in left)


def test_cheap_arms_are_selected_and_keep_their_gradient():
    def function(x):
        return control.switch(x > 0, [lambda: [-x], lambda: [jnp.sqrt(x)]])

    graph = graph_of(function, np.float32(0))
    assert "cond" not in names(graph)
    assert [jax.grad(lambda x: graph(x)[0])(np.float32(x)) for x in (-1, 0, 4)] == [-1, -1, 0.25]


def test_costly_arms_and_long_chains_stay_branches():
    def costly(x):
        return control.switch(x.sum() > 0, [lambda: [x], lambda: [x @ x]])

    def chain(x):
        for _ in range(40):
            [x] = control.switch(x > 0, [lambda x=x: [x + 3], lambda x=x: [x - 2]])
        return [x]

    assert "cond" in names(graph_of(costly, jnp.ones((2, 2))))
    assert "cond" in names(graph_of(chain, jnp.int32(1)))


def test_a_librarys_effect_follows_its_mark():
    seen = []

    def function(x):
        mark(x > 0)
        jax.debug.callback(lambda x: seen.append(int(x)), x)
        mark(None)
        jax.debug.callback(lambda x: seen.append(int(x) * 10), x)
        return []

    jitted = jax.jit(graph_of(function, np.int32(0)))
    jitted(np.int32(-1)), jitted(np.int32(2)), jax.effects_barrier()
    assert sorted(seen) == [-10, 2, 20]


def test_a_profile_names_the_users_line():
    def halved(x):
        return jnp.tanh(x) / 2

    text = jax.jit(dy2st.to_static(halved)).lower(1.0).as_text(debug_info=True)
    assert "test_passes.py" in text and "runtime/foreign" not in text
