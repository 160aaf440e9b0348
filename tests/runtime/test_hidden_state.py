"""Effects and state that belong to a library, and that no object of the user's shows."""

import contextlib
import dataclasses
import decimal
import functools
import operator
import random
import re
import statistics
import types
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.sparse
import scipy.stats
from flax import nnx

import dy2st
from tests.modes import Box, check_agrees, compiles, each, falls_back, outcome, primitives


@compiles
def test_callbacks_do_not_follow_an_exception(static):
    seen = []

    def note(x):
        jax.debug.callback(lambda value: seen.append(float(value)), x, ordered=True)

    @static
    def f(x):
        try:
            if x > 5:
                raise KeyError
            note(x)
        except KeyError:
            note(-x)
        assert x > 0
        if x < 3:
            jax.jit(note)(x * 10)
        rows = []
        for step in range(16):
            note(x + step)
            assert x + step < 20
            rows.append(x + step)
        return jnp.stack(rows)

    results = each(f, 1.0, 9.0, -1.0)
    jax.effects_barrier()
    return [result[:2] for result in results], seen


@compiles
def test_a_check_after_the_users_own_is_not_reached(static):
    @static
    def f(x):
        if x < 0:
            raise ValueError("negative")
        return jnp.sqrt(eqx.error_if(x, x < 0, "unreachable"))

    return each(f, 4.0, -4.0), jax.grad(f)(jnp.array(4.0))


def test_a_lax_loop_does_not_run_on_a_value_that_was_rejected():
    @dy2st.to_static(full_graph=True)
    def f(x):
        if x <= 0:
            raise ValueError("not positive")
        return jax.lax.while_loop(lambda x: x < 9, lambda x: x * 2, x)

    assert "cond" in primitives(f, jnp.array(1.0))  # First, as the call would hang without it.
    assert each(f, 1.0, 0.0) == [16, ("raised", "ValueError", "not positive")]


@compiles
def test_mutable_arrays(static):
    total = jax.new_ref(jnp.zeros(2))

    @static
    def f(x):
        while total[0] < x:
            total[0] += 2
        if x > 5:
            raise ValueError("too large")
        total[1] += 1
        return total[...]

    return each(f, 1.0, 9.0, 2.0), total[...]


@falls_back
def test_a_cache_that_only_some_paths_fill(static):
    @static
    def f(x):
        calls = []

        @functools.cache
        def ticket(name):
            calls.append(name)
            return len(calls)

        if x > 0:
            x = x + ticket("a")
        return x + ticket("b")

    return each(f, 1, -1)


@compiles
def test_a_long_loop_that_changes_a_librarys_object_is_unrolled(static):
    @static
    def f(x):
        log, solver = [], scipy.integrate.RK45(np.multiply, 0, [1.0], 9, max_step=0.1)
        with contextlib.ExitStack() as stack:
            for _ in range(17):
                stack.callback(log.append, "closed")
                x = x + 1
        for _ in range(17):
            solver.step()
            x = x + solver.t
        return x, log

    return each(f, 0.0)


def test_the_callers_decimal_context():
    def scenario(static):
        f = static(lambda x: x + float(decimal.Decimal(1) / 3))
        before = each(f, 0.0)
        with decimal.localcontext(prec=1):
            return before, each(f, 0.0)

    check_agrees(scenario)


@falls_back
def test_print_options(static):
    @static
    def f(x):
        with np.printoptions(precision=2):
            print(x)
            return str(x)

    return each(f, [1 / 3])


@falls_back
def test_floating_point_errors_that_raise(static):
    @static
    def f(x):
        with np.errstate(divide="raise"):
            return 1 / x

    return outcome(f, np.zeros(2, np.float32))


def before_and_after(static, functions, change):
    results = []
    for function in map(static, functions):
        results.append(function(jnp.ones(2)))
        change()
        results.append(function(jnp.ones(2)))
    return results


@compiles
def test_a_schedule_deep_inside_an_optimizer(static):
    settings = Box(rate=0.1)
    schedule = optax.join_schedules([lambda _: settings.rate] * 2, [5])
    inner = optax.chain(optax.clip(9.0), optax.adamw(schedule))
    optimizers = inner, optax.MultiSteps(inner, 1).gradient_transformation()
    steps = [lambda x, o=o: o.update(x, o.init(x), x)[0] for o in optimizers]
    return before_and_after(static, steps, lambda: setattr(settings, "rate", settings.rate * 2))


@compiles
def test_a_layer_that_was_wrapped_outside(static):
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    wrappers = jax.vmap(layer), jax.vmap(layer.__call__), nnx.vmap(layer)

    def change():
        layer.bias[...] += 1

    return before_and_after(static, [lambda x, w=w: w(x[None]) for w in wrappers], change)


def test_outside_values_that_only_a_library_reads():
    def scenario(static):
        class Settings:
            scale = 1

        module, weights = types.ModuleType("settings"), np.ones(2, np.float32)
        module.scale, records = 1, np.zeros(1, [("a", "f")])
        sparse, record = scipy.sparse.csr_array(np.eye(2)), records[0]
        scaled, dot = (
            np.vectorize(lambda v: v * module.scale),
            operator.methodcaller("dot", weights),
        )
        describe = functools.singledispatch(lambda _: 1)

        def change():
            Settings.scale = module.scale = scale = module.scale + 1
            weights[0] = records["a"] = sparse.data[0] = scale
            describe.register(int, lambda _: scale)

        functions = [
            lambda x: x * operator.attrgetter("scale")(Settings()),
            lambda x: x * operator.attrgetter("scale")(module),
            lambda x: x * (sparse @ np.ones(2)),
            lambda x: x * scaled(2.0),
            lambda x: x * record["a"],
            lambda x: x * describe(2),
            lambda x: dot(x),
        ]
        return before_and_after(static, functions, change)

    check_agrees(scenario)


@compiles
def test_reading_jaxs_settings(static):
    f = static(lambda x: x + jax.config.jax_debug_nans)
    before = each(f, 1)
    with jax.debug_nans(True):
        return before, each(f, 1)


@falls_back
def test_numpys_clock(static):
    return static(lambda x: x + bool(np.datetime64("now") > np.datetime64("2000")))(jnp.ones(1))


@compiles
def test_a_dataclass_with_a_random_default(static):
    @dataclasses.dataclass
    class Sample:
        noise: float = dataclasses.field(default_factory=random.random)

    random.seed(0)
    return each(static(lambda x: x + Sample().noise), 1.0, 1.0)


@compiles
def test_a_dataclass_whose_default_is_the_users_object(static):
    settings = Box(scale=1)

    class Part:
        def __init__(self):
            self.scale = settings.scale

    @dataclasses.dataclass
    class Whole:
        part: Part = dataclasses.field(default_factory=Part)
        items: list = dataclasses.field(default_factory=list)
        noise: float = dataclasses.field(default_factory=random.random)

    def f(x):
        return x * Whole(noise=0.0).part.scale

    return before_and_after(static, [f], lambda: setattr(settings, "scale", 2))


@falls_back
def test_a_random_draw_inside_a_library(static):
    random.seed(0)
    return each(static(lambda x: x + statistics.NormalDist().samples(1)[0]), 1.0, 1.0)


@compiles
def test_a_changing_number_in_a_derivative_rule(static):
    settings, gradients = Box(scale=1.0), []
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * settings.scale,))
    f = static(lambda x: scaled(x) * 2)
    for settings.scale in (1.0, 2.0, 3.0):
        gradients.append(jax.grad(f)(jnp.array(1.0)))
    return gradients


def scaled(x: float, by: "int" = 2) -> float:
    return x * by


@compiles
def test_a_function_keeps_its_annotations(static):
    @static
    def look(x):
        def inner(a: int):
            """Documented."""

        wrapper = functools.wraps(scaled)(lambda: None)
        return typing.get_type_hints(scaled), wrapper.__annotations__, scaled.__closure__, inner

    *seen, inner = look(jnp.ones(2))
    return seen, inner.__annotations__, inner.__doc__


@compiles
def test_closures_that_differ_only_in_their_descriptions(static):
    def named(name, text):
        def metric(x):
            return x.sum()

        metric.__name__, metric.__doc__ = name, text
        return metric

    report = static(lambda metric, x: {metric.__name__: metric(x), "about": metric.__doc__})
    return [report(named(*pair), jnp.ones(2)) for pair in ("ab", "cb", "cd")]


@compiles
def test_descriptors_that_only_set_or_only_delete(static):
    class OnlySets:
        def __set__(self, obj, value):
            vars(obj)["scale"] = value * 2

    class NeverSets:
        def __get__(self, obj, owner):
            return 5

        def __delete__(self, obj):
            pass

    class Layer:
        scale, shift = OnlySets(), NeverSets()

    layer = Layer()
    layer.scale, vars(layer)["shift"] = 3, 0
    return static(lambda x: x * layer.scale + layer.shift)(jnp.ones(2))


@compiles
def test_a_compiled_pattern(static):
    layer = re.compile(r"w(\d+)")
    return static(lambda x, name: x * int(layer.match(name).group(1)))(jnp.ones(2), "w3")


@pytest.mark.parametrize("options", [{}, {"rng": None}])
def test_scipys_own_draws_are_not_frozen(options):
    def sketch(x):
        return scipy.linalg.clarkson_woodruff_transform(np.eye(40), 9, **options) @ x

    with pytest.warns(dy2st.FallbackWarning):
        static = dy2st.to_static(sketch)
        assert len({static(np.arange(40.0)).tobytes() for _ in range(3)}) == 3


@falls_back
def test_a_refused_scipy_call_draws_only_once(static):
    def f(x):
        scipy.stats.goodness_of_fit(scipy.stats.norm, x, n_mc_samples=9)
        return np.random.rand()

    np.random.seed(0)
    return static(f)(np.arange(8.0))


@compiles
def test_a_change_to_a_scipy_object(static):
    f = static(lambda x, table: x * table(1.5))
    spline = scipy.interpolate.CubicSpline(np.arange(4.0), np.arange(4.0))
    density = scipy.stats.gaussian_kde(np.arange(4.0))
    before = f(jnp.ones(1), spline), f(jnp.ones(1), density)
    spline.c[:] += 1
    density.set_bandwidth(0.1)
    return before, f(jnp.ones(1), spline), f(jnp.ones(1), density)


@compiles
def test_stored_methods_follow_their_owners(static):
    matrix, items = np.eye(2), [1]
    box = Box(matrix=matrix, apply=matrix.dot, total=matrix.sum, size=items.__len__)

    @static
    def step(box, x):
        box.matrix *= 2
        return box.apply(x) + box.total() + box.size()

    first = step(box, np.ones(2))
    items.append(2)
    return first, step(box, np.ones(2))


@compiles
def test_a_special_method_that_a_class_gains(static):
    class Plain:
        pass

    f = static(lambda x, obj: x * (2 if obj else 3) * getattr(obj, "scale", 1))
    results = [f(jnp.ones(2), Plain())]
    Plain.__len__ = lambda _: 0
    results.append(f(jnp.ones(2), Plain()))
    Plain.__getattr__ = lambda _, name: 9
    return results, f(jnp.ones(2), Plain())


@compiles
def test_equal_values_that_can_be_told_apart(static):
    f = static(lambda x, span, steps: x * int(span.astype(int)) + steps.stop)
    minute, seconds = np.timedelta64(1, "m"), np.timedelta64(60, "s")
    pairs = (minute, range(0, 3, 2)), (seconds, range(0, 3, 2)), (seconds, range(0, 4, 2))
    return [f(jnp.ones(1), *pair) for pair in pairs]


@falls_back
def test_a_class_that_is_assigned_in_a_branch(static):
    class Idle:
        pass

    class Running:
        pass

    @static
    def f(x):
        state = Idle()
        if x > 0:
            state.__class__ = Running
        return type(state).__name__

    return each(f, -1, 1)


def test_a_jitted_function_has_its_effect_once_in_a_loop():
    def f(x, traces):
        step = jax.jit(lambda v: (traces.append(1), v + 1)[1])
        for _ in range(20):
            x = step(x)
        return x, len(traces)

    check_agrees(lambda static: static(f)(jnp.ones(2), []))


@compiles
def test_a_change_to_a_wide_array_in_a_librarys_closure(static):
    mask = np.ones(2)
    f, scale = static(lambda x, scale: scale.update(x, ())[0]), optax.scale(mask)
    before = f(jnp.ones(2), scale).block_until_ready()
    mask[0] = 0
    return before, f(jnp.ones(2), scale), mask * jnp.ones(2)


@falls_back
def test_an_arrays_method_that_is_returned(static):
    return static(lambda x: np.outer(x, x).dot)(np.ones(2))(np.ones(2))
