"""Gradients of graphs that drop a value with an infinite slope, against Python's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from dy2st.ir import control, jaxprs, passes, paths
from dy2st.ir.arrays import spec
from dy2st.ir.graph import Graph
from tests.modes import check_compiles


class Python:
    """The control flow of `Staged`, run as it is written."""

    def choose(test, a, b):
        return a if test else b

    def branch(test, then, orelse):
        return then() if test else orelse()

    def loop(trip, carries, count, stops=False):
        rows = []
        for _ in range(count):
            again, carries, row = trip(carries)
            rows += row
            if stops and not again:
                break
        return carries, rows


class Staged:
    choose = paths.choose

    def branch(test, then, orelse):
        return control.switch(test, [orelse, then])

    def loop(trip, carries, count, stops=False):
        def body(index, going, first_run, carries):
            again, carries, row = trip(carries)
            return again if stops else True, carries, row

        results = control.loop(body, carries, spec((), np.int32), count)
        stacked = results[len(carries) :]
        rows = [jax.lax.index_in_dim(s, i, 0, False) for s in stacked for i in range(count)]
        return results[: len(carries)], rows


def clip(flow, x):
    n = jnp.linalg.norm(x)
    return flow.branch(n > 1, lambda: [x / n], lambda: [x])[0].sum()


def costly_arms(flow, x):
    root, square = flow.branch(x[0] < 9, lambda: [jnp.sqrt(x), jnp.sin(x) ** 2], lambda: [x, x])
    return flow.choose(x[1] > 1, root, square).sum()


def smallest(flow, x):
    big = 1 / x[0]
    return flow.choose(big < 10, big, x[1] ** 3)


def last_trip(flow, x):
    return flow.loop(lambda c: (True, [c[0] + 1, jnp.sqrt(c[0])], []), [x, x], 5)[0][1].sum()


def first_trips(flow, x):
    """The last trip divides by zero, for a next one that does not come."""

    def trip(carries):
        total, left, scale = carries
        return left[0] > 1, [total + scale * x, left - 1, x / (left - 1)], []

    return flow.loop(trip, [x, jnp.full(2, 3.0), x], 9, stops=True)[0][0].sum()


def last_row(flow, x):
    rows = flow.loop(lambda c: (True, [c[0] + 1], [jnp.log(c[0])]), [x], 4)[1]
    return rows[-1].sum() + rows[2][0]


def only_some_trips(flow, x):
    root = jnp.sqrt(x)

    def trip(carries):
        return (
            True,
            flow.branch(x[0] > 1, lambda: [carries[0] * root], lambda: [carries[0] + x]),
            [],
        )

    return flow.loop(trip, [x], 3)[0][0].sum()


PROGRAMS = [clip, costly_arms, smallest, last_trip, first_trips, last_row, only_some_trips]
POINTS = np.array([[0, 0], [3, 4]], np.float32)


def staged(program):
    graph = Graph.trace(lambda x: [program(Staged, x)], spec((2,), np.float32))
    return lambda x: graph(x)[0]


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_are_pythons(program):
    expected = np.array([jax.grad(lambda x: program(Python, x))(x) for x in POINTS])
    function = staged(program)
    assert np.isfinite(expected).all()
    by_row = jax.jit(jax.grad(function))
    of_batch = jax.jit(jax.grad(lambda xs: jax.vmap(jax.checkpoint(function))(xs).sum()))
    for actual in [by_row(x) for x in POINTS], jax.vmap(by_row)(POINTS), of_batch(POINTS):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "program, outer", [(clip, jax.jacrev), (last_trip, jax.jacrev), (first_trips, jax.jacfwd)]
)
def test_second_derivatives_are_whole(program, outer):
    expected = jax.hessian(lambda x: program(Python, x))(POINTS[1])
    actual = jax.jit(outer(jax.grad(staged(program))))(POINTS[1])
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_a_mixed_derivative_passes_the_gates_that_the_first_left():
    def program(flow, a, b):
        return flow.loop(lambda c: (True, [c[0] * jnp.sqrt(b)], []), [a], 3)[0][0]

    graph = Graph.trace(lambda a, b: [program(Staged, a, b)], *[spec((), np.float32)] * 2)
    slope = jax.grad(jax.grad(lambda a, b: graph(a, b)[0]), 1)(np.float32(2), np.float32(4))
    assert slope == pytest.approx(3)


def test_a_nan_that_python_has_stays():
    def program(flow, x):
        guarded = jnp.where(x[0] > 0, jnp.sqrt(x[0]), 0.0)
        return flow.choose(x[1] < 1, guarded, jnp.log(x[1]))

    expected = jax.grad(lambda x: program(Python, x))(POINTS[0])
    assert np.isnan(expected[0])
    np.testing.assert_array_equal(jax.grad(staged(program))(POINTS[0]), expected)


def test_finite_slopes_get_no_gates():
    graph = Graph.trace(lambda x: [jnp.exp(paths.choose(x > 0, x + 1, -x))], spec((), np.float32))
    names = {e.primitive.name for e in jaxprs.equations(passes.finished(graph.jaxpr))}
    assert not any(name.startswith("dy2st") for name in names)


@pytest.mark.parametrize("wrap", [jax.grad, jax.value_and_grad, jax.jacrev, nnx.grad])
def test_a_gradient_function_that_was_made_outside(wrap):
    def clipped(x, limit=1):
        n = jnp.linalg.norm(x)
        if n > limit:
            x = x / n
        return x.sum()

    gradient = wrap(clipped)
    check_compiles(lambda static: [static(gradient)(jnp.full(2, value)) for value in (0.0, 3.0)])
