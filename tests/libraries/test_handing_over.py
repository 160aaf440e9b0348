"""Numbers, NumPy arrays and objects stay what they are on their way through a library."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import dy2st
from tests.modes import check_compiles, compiles, falls_back

THIRDS = np.array([1 / 3, 2 / 3])
SOURCE = """
import jax, jax.numpy as jnp

stack = []

class Normal:
    def __init__(self, scale):
        self.log, self.scale, self.array = jax.lax.log(scale), scale, jnp.asarray(scale)
    def rescale(self, scale):
        self.scale = scale

def logged(x, scale):
    jax.debug.print("scaled")
    return jax.lax.mul(x, x), scale

def call(f, x):
    return f(x)

def call_for_array(f, x):
    return jnp.asarray(f(x))

def count_calls(obj, x):
    return x * (obj.calls if isinstance(obj.calls, int) else -1)

def with_context(f, x):
    stack.append({})
    try:
        return f(x)
    finally:
        stack.pop()

def depth(x):
    stack[-1]["seen"] = x
    return x * len(stack)

def first(obj):
    return obj.part[0]
"""


def described(*values):
    return [(isinstance(value, jax.Array), f"{value}") for value in values]


def test_a_number_that_a_package_keeps_is_still_a_number(install):
    def scenario(static):
        package = install(SOURCE)

        def f(x):
            normal = package.Normal(float(x) / 3)
            first = normal.scale
            normal.rescale(float(x) / 7)
            return first, normal.array, normal.scale

        return described(*static(f)(jnp.array(1.0)))

    check_compiles(scenario)


def test_a_package_that_hands_a_number_back_prints_once(install):
    def scenario(static):
        package = install(SOURCE)
        result = static(lambda x: package.logged(x, float(x) / 3))(jnp.array(1.0))
        jax.effects_barrier()
        return described(*result)

    check_compiles(scenario)


def test_what_a_callback_returns_is_converted_only_if_the_package_does_so(install):
    def scenario(static):
        package = install(SOURCE)
        f = static(
            lambda x: [g(lambda x: x / 3, x) for g in (package.call, package.call_for_array)]
        )
        return described(*f(THIRDS))

    check_compiles(scenario)


@compiles
def test_numpy_arrays_pass_through_layers_and_variables(static):
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x, self.param("w", linen.initializers.ones, (2,)) / 3

    def f(x):
        handed = eqx.nn.Identity()(x), jax.block_until_ready(x), jnp.asarray(x)
        return *Layer().apply({"params": {"w": x}}, x), nnx.Param(x)[...], nnx.Param(x) * 2, *handed

    return described(*static(f)(THIRDS))


class Statistics(nnx.Module):
    def __init__(self):
        self.mean = nnx.Variable(THIRDS.copy())


@compiles
def test_a_numpy_array_in_a_flax_variable_stays_one(static):
    @static
    def f(model, x):
        nnx.update(model, jax.tree.map(lambda mean: mean / 7, nnx.state(model)))
        nnx.clone(model).mean[...] += x
        return -model.mean

    model = Statistics()
    return [f(model, THIRDS) for _ in range(3)], model.mean.get_value()


@falls_back
def test_numpy_on_a_flax_variable_leaves_it_as_it_was(static):
    model = Statistics()
    return static(lambda model: np.sum(model.mean))(model), model.mean.get_value()


class Counter:
    def __init__(self):
        self.calls = 0

    def scaled(self, x):
        return x * self.calls


def test_a_counter_behind_a_bound_method_is_not_fixed(install):
    package, counter = install(SOURCE), Counter()

    @dy2st.to_static(full_graph=True)
    def f(x):
        counter.calls += 1
        return package.call(counter.scaled, x)

    assert [f(jnp.array(2)) for _ in range(5)] == [2, 4, 6, 8, 10]
    assert f.trace_count == 2


def test_a_counter_that_a_package_reads_is_a_real_number(install):
    package, counter = install(SOURCE), Counter()
    f = dy2st.to_static(lambda x: package.count_calls(counter, x), full_graph=True)
    assert [f(jnp.array(2)) for counter.calls in range(3)] == [0, 2, 4]


def test_retracing_under_full_graph_warns_once(install, monkeypatch):
    monkeypatch.setattr(dy2st.function.retracing, "MAX_BUILDS_IN_A_ROW", 3)
    package = install(SOURCE)
    f = dy2st.to_static(lambda x, rate: package.call(jnp.sin, rate) * x, full_graph=True)
    with pytest.warns(UserWarning, match="nearly every call, because rate") as caught:
        for rate in range(7):
            f(jnp.array(1.0), rate + 0.5)
    assert len(caught) == 1 and f.trace_count == 7


def test_a_stack_of_contexts_is_first_met_in_a_rolled_loop(install):
    package = install(SOURCE)

    @dy2st.to_static(full_graph=True)
    def f(x):
        for _ in range(20):
            x = x + package.with_context(lambda x: package.depth(x), x)
        return x

    assert f(jnp.array(1.0)) == 2**20 and not package.stack
    assert "unrolled" not in f.explain()


def test_an_object_of_a_package_holds_one_of_two_values(install):
    def scenario(static):
        package = install(SOURCE)

        def f(x):
            normal = package.Normal(1.0)
            normal.part = (x, "one") if x > 0 else [-2 * x]
            return package.first(normal), normal.part

        f = static(f)
        return f(jnp.array(1.0)), f(jnp.array(-1.0))

    check_compiles(scenario)


def test_a_refusal_names_no_class_of_a_stand_in(install):
    source = "import jax, sys\nclass First:\n    def __init__(self, x):\n"
    package = install(source + "        sys._getframe()\n        self.x = x[0]\n")
    with pytest.raises(dy2st.ConversionError, match="a value that arrays decide"):
        dy2st.to_static(lambda x: package.First(f"{x}"), full_graph=True)(jnp.array(1.0))


@compiles
def test_a_host_copy_of_the_argument_stays_numpys_beside_a_gradient(static):
    @static
    def f(x):
        copy = jax.device_get(x)
        return jax.grad(lambda x: ((x**2).sum(), copy), has_aux=True)(x)

    return f(jnp.arange(3.0)), f(jnp.ones(3))
