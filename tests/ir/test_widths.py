"""64-bit values in a 32-bit process, checked against the same code with `jax_enable_x64` on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

from dy2st.ir import widths
from dy2st.ir.arrays import cast, select, spec, zeros
from dy2st.ir.boundary import keeping_widths
from dy2st.ir.graph import Graph
from dy2st.ir.primitives.host_call import call_on_host
from dy2st.ir.primitives.reversible_while import while_loop

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([0.3, 1.7, 0.9], np.float32)
BIG = 2**40 + 1


def widened(x):
    return cast(x, np.float64, False)


def residue(wide):
    """What 32 bits would have lost, scaled up so that 32 bits can show it."""
    lost = widths.compute(lambda: (wide - wide.astype(np.float32)) * 1e7 + wide)
    return cast(lost, np.float32, False)


def through(function):
    return lambda x: residue(widths.compute(lambda w: function(w / 3).sum(), widened(x)))


def solve(w):
    return jnp.linalg.solve(jnp.outer(w, w) + jnp.eye(3), w) + jnp.linalg.det(jnp.diag(w))


def library(w):
    picked = jnp.sort(w)[jnp.argmax(w)] + w.at[jnp.argmin(w)].mul(0.1, unique_indices=True)
    whole = (w * BIG).astype(np.int64).cumsum() % 7
    return jnp.cumprod(w) ** w + picked + whole + jnp.abs(jnp.fft.fft(w)) + jnp.logaddexp(w, 0.1)


@jax.custom_jvp
def users_rule(x):
    return jnp.sin(x)


@users_rule.defjvp
def _(primals, tangents):
    return users_rule(primals[0]), tangents[0] * jnp.cos(primals[0]) * jnp.ones(3)


def trip(x, w):
    return users_rule(x), widths.compute(lambda: w / 3 + widened(x).sum())


def scanned(x):
    (x, w), rows = lax.scan(lambda c, _: (trip(*c), c[1]), (x, zeros(spec((), float))), length=3)
    return x.sum() + residue(w) + residue(widths.compute(jnp.sum, rows))


def branched(x):
    w = widened(x[0])
    return residue(lax.cond(x[0] > 0.5, lambda: trip(x, w)[1], lambda: select(x[1] > 0, w, w)))


def looped(x):
    def body(carry, _):
        return [widths.compute(lambda: carry[0] + BIG), *trip(*carry[1:])]

    start = [cast(0, np.int64, False), x, widened(x[0])]
    _, x, w = while_loop(lambda c: widths.compute(lambda: c[0] <= 2 * BIG), body, start)
    return x.sum() + residue(w)


def rows_of(x):
    return np.stack([x, x * 2])


TRANSFORMS = {
    "eager": lambda f: f(X),
    "jit": lambda f: jax.jit(f)(X),
    "jvp": lambda f: jax.jit(lambda x: jax.jvp(f, (x,), (x,)))(X),
    "vmap of grad of checkpoint": lambda f: jax.jit(jax.vmap(jax.grad(jax.checkpoint(f))))(
        rows_of(X)
    ),
    "grad of vmap of jit": lambda f: jax.jit(jax.grad(lambda x: jax.vmap(jax.jit(f))(x).sum()))(
        rows_of(X)
    ),
    "export": lambda f: export.export(jax.jit(jax.vmap(f)))(
        jax.ShapeDtypeStruct(export.symbolic_shape("n, 3"), np.float32)
    ).call(rows_of(X)),
}


def reference(function, transform):
    """With the process at 64 bits nothing is sealed, but the user's rule must ask for 32."""
    with jax.enable_x64(True), pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "users_rule", jnp.sin)
        return transform(lambda x: function(x))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(
    "function",
    [through(solve), through(library), scanned, branched, looped],
    ids="solve library scanned branched looped".split(),
)
def test_a_graph_keeps_its_widths(function, transform):
    graph = Graph.trace(lambda x: [function(x)], spec((3,), np.float32))
    actual = transform(lambda x: graph(x)[0])
    np.testing.assert_allclose(actual, reference(function, transform), rtol=2e-5)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype("float32")}


def test_computing_under_the_users_own_transformation():
    transform = TRANSFORMS["grad of vmap of jit"]
    function = through(library)
    np.testing.assert_allclose(transform(function), reference(function, transform), rtol=2e-5)


def test_second_derivative():
    graph = Graph.trace(lambda x: [scanned(x)], spec((3,), np.float32))

    def transform(f):
        return jax.jit(jax.hessian(f))(X)

    actual = transform(lambda x: graph(x)[0])
    np.testing.assert_allclose(actual, reference(scanned, transform), rtol=2e-5)


def test_inputs_constants_and_outputs_cross_the_boundary():
    def function(n, a):
        table = np.array([0.1, 1e300])
        return [*widths.compute(lambda: (n + BIG, a + table)), cast(0.1, np.float64, False)]

    types = spec((), np.int64, weak=True), spec((2,), np.float64)
    graph = Graph.trace(function, *types)
    assert widths.has_wide_values(graph.jaxpr)
    jitted, a = keeping_widths(jax.jit(graph), graph, types), np.array([0.2, 1e299])
    for n in (BIG, -BIG * 5):
        for results in jitted(n, a), jax.jit(lambda n=n: jitted(n, a))(), graph(n, a):
            values = [np.asarray(x).tolist() for x in results]
            assert values == [n + BIG, [0.2 + 0.1, 1e299 + 1e300], 0.1]


def test_a_callback_finds_the_users_width():
    seen, types = [], [spec((), np.int64, weak=True)]

    def function(n):
        call_on_host(lambda n: seen.append((int(n), jnp.zeros(()).dtype)), True, [n])
        return []

    graph = Graph.trace(function, *types)
    keeping_widths(jax.jit(graph), graph, types)(BIG)
    jax.effects_barrier()
    assert seen == [(BIG, np.float32)]


def test_a_narrow_graph_is_left_alone():
    graph = Graph.trace(lambda x: [jnp.sin(x)], spec((), np.float32))
    assert not widths.has_wide_values(graph.jaxpr)
    assert widths.sealed(graph.jaxpr) is graph.jaxpr


def test_the_host_gets_all_the_bits():
    seen, values = (
        [],
        [np.array(BIG), np.array([0.1, 1e300]), np.array([[0.1 + 0.2j]]), np.zeros(0)],
    )

    def function(mask):
        arrays = [cast(value, value.dtype, False) for value in values]
        call_on_host(lambda *arrays: seen.append(arrays), mask, arrays)
        return []

    jax.jit(jax.vmap(Graph.trace(function, spec((), bool))))(np.array([True, False]))
    jax.effects_barrier()
    [arrays] = seen
    for actual, expected in zip(arrays, values, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
