"""Something outside the arguments changes between two calls."""

import abc
import copy
import dataclasses
import datetime
import decimal
import functools
import gc
import inspect
import math
import os
import sys
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
import scipy.stats
from flax import nnx

import dy2st
from tests.modes import (
    Box,
    check_agrees,
    check_compiles,
    check_falls_back,
    compiles,
    falls_back,
    outcome,
)

X = jnp.array([1.0, 2.0, 3.0])


@compiles
def test_a_named_axis_of_two_sizes(static):
    center = jax.vmap(static(lambda x: x - jax.lax.pmean(x, "rows")), axis_name="rows")
    return [center(jnp.arange(float(size))) for size in (4, 3, 4)]


@compiles
def test_settings_that_dy2st_has_never_heard_of(static):
    setting = jax.make_user_context(1.0)
    noise = static(lambda x: x + jax.random.normal(jax.random.key(0), (3,)))
    plain = static(jax.jit(lambda x: x * setting.value))
    results = [noise(X), plain(X)]
    with jax.default_prng_impl("rbg"), setting(2.0):
        results += [noise(X), plain(X)]
    return [*results, noise(X), plain(X)]


@compiles
def test_debug_nans_stops_at_the_operation_that_eager_mode_stops_at(static):
    @static
    def masked_log(x):
        if x < -5:
            raise ValueError("far too small")
        return jnp.nan_to_num(jnp.log(x))

    results = [masked_log(jnp.array(-1.0))]
    with jax.debug_nans(True):
        results += [outcome(masked_log, jnp.array(x))[1] for x in (-1.0, -9.0)]
    return [*results, masked_log(jnp.array(-1.0))]


@compiles
def test_printing_under_a_transfer_guard(static):
    show = static(lambda x: print(x) or x + x)
    show(X)
    with jax.transfer_guard_host_to_device("disallow"):
        return show(X)


def test_printing_without_a_cpu_back_end_says_so(monkeypatch):
    def no_cpu(*, backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", no_cpu)
    with pytest.raises(dy2st.ConversionError, match="add cpu to JAX_PLATFORMS"):
        dy2st.to_static(lambda x: print(x), full_graph=True)(X)


@compiles
def test_data_in_an_optimizers_closure(static):
    labels, boundaries = {"a": "train", "b": "frozen"}, {0: 0.5}
    rate = optax.piecewise_constant_schedule(0.1, boundaries)
    tx = optax.multi_transform({"train": optax.sgd(rate), "frozen": optax.set_to_zero()}, labels)
    params = {"a": X, "b": X}
    state, update = tx.init(params), static(lambda p, s: tx.update(p, s)[0])
    results = [update(params, state)]
    labels["b"] = "train"
    results.append(update(params, state))
    boundaries[0] = 3.0
    return [*results, update(params, state)]


@falls_back
def test_closure_data_that_the_function_itself_changes(static):
    boundaries = {0: 0.5}
    rate = optax.piecewise_constant_schedule(0.1, boundaries)

    @static
    def f(x):
        boundaries[0] *= 2
        return x * rate(1)

    return f(X), f(X)


@compiles
def test_an_attribute_that_was_absent(static):
    local = threading.local()
    f = static(lambda x: x * getattr(local, "scale", 1))
    before = f(X)
    local.scale = 3
    return before, f(X)


@compiles
def test_equal_values_that_are_not_the_same(static):
    noon = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
    east = noon.astimezone(datetime.timezone(datetime.timedelta(hours=5)))
    shown = static(lambda value, x: (x + 1, str(value)))
    keys = static(lambda table, x: (x + 1, [str(key) for key in table]))
    values = [noon, east, decimal.Decimal("1.0"), decimal.Decimal("1.00")]
    tables = [{1: 0}, {1.0: 0}, {True: 0}, {(1,): 0}, {(1.0,): 0}, {1}, {1.0}]
    return [shown(value, X) for value in values], [keys(table, X) for table in tables]


@compiles
def test_a_late_register_on_an_abstract_class(static):
    class Scaled(abc.ABC):  # noqa: B024
        pass

    class Thing:
        pass

    f = static(lambda thing, x: x * 2 if isinstance(thing, Scaled) else x)
    before = f(Thing(), X)
    Scaled.register(Thing)
    return before, f(Thing(), X)


@compiles
def test_a_cache_is_asked_on_each_call_and_keeps_no_tracer(static):
    config = {"scale": 1}

    @functools.lru_cache
    def table(size):
        return jnp.ones(size) * config["scale"]

    f = static(lambda x: x * table(size=3) if x[0] > 0 else x)
    before = f(X)
    config["scale"] = 4
    table.cache_clear()
    return before, f(X), table(size=3)


def test_a_cached_function_with_effects_does_not_run_for_an_arm_not_taken():
    def scenario(static):
        built = []
        table = functools.cache(lambda size: built.append(size) or size)
        return static(lambda x: x * table(2) if x[0] < 0 else x)(X), built

    check_falls_back(scenario)


@pytest.mark.parametrize("kind", ["jax", "scipy"])
def test_a_file_is_read_on_each_call(tmp_path, kind):
    path = str(tmp_path / ("data.npy" if kind == "jax" else "data.npz"))

    def scenario(static):
        @static
        def f(x):
            return x * (jnp.load(path) if kind == "jax" else scipy.sparse.load_npz(path).sum())

        results = []
        for scale in (2.0, 5.0):
            if kind == "jax":
                np.save(path, np.float32(scale))
            else:
                scipy.sparse.save_npz(path, scipy.sparse.csr_array([[scale]]))
            results.append(f(X))
        return results

    check_falls_back(scenario)


@falls_back
def test_a_sample_is_fresh_on_each_call(static):
    noisy = static(lambda x: x + scipy.stats.Normal().sample(3))
    return bool((noisy(X) != noisy(X)).any())


def test_a_linen_interceptor_around_a_later_call():
    def scenario(static):
        layer, seen = nn.Dense(2), []
        params = layer.init(jax.random.key(0), X)
        predict = static(lambda params, x: layer.apply(params, x))

        def record(method, args, kwargs, context):
            seen.append(context.method_name)
            return method(*args, **kwargs)

        plain = predict(params, X)
        with nn.intercept_methods(record):
            return plain, predict(params, X), predict(params, X), seen

    check_falls_back(scenario)


def test_hijax_variables():
    def scenario(static):
        with nnx.var_defaults(hijax=True):
            variable = nnx.Variable(X)
            f = static(lambda variable, x: variable[...] * x)
            return f(variable, X), f(variable, X * 2)

    check_agrees(scenario)


def test_a_release_of_flax_outside_the_tested_range(monkeypatch):
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    monkeypatch.setattr(flax, "__version__", "0.10.6")
    with pytest.raises(dy2st.ConversionError, match=r"flax 0\.10\.6, which is outside .*flax>=0"):
        dy2st.to_static(lambda x: layer(x), full_graph=True)(X)
    assert dy2st.to_static(lambda x: x + 1, full_graph=True)(X)[0] == 2


@pytest.mark.skipif(sys.version_info < (3, 14), reason="functools.Placeholder is new in 3.14")
def test_a_placeholder_in_a_partial():
    minus = functools.partial(lambda a, b, c: a - b * c, functools.Placeholder, 2.0)
    check_compiles(lambda static: static(lambda x: minus(x, x[0]))(X))


def test_helpers_of_the_standard_library(tmp_path):
    A, B = typing.TypeVar("A"), typing.TypeVar("B")
    Function, flag = Callable[[A], B], tmp_path / "flag"

    def scenario(static):
        def scale(x, by: int = 2):
            return x * by

        layers, name = [Box(w=X)] * 2 + [Box(w=X)], str(flag)
        flag.unlink(missing_ok=True)

        @static
        def f(x):
            signature = inspect.signature(scale)
            x = scale(**signature.bind(x, by=3).arguments)
            x = typing.cast(Function[A, B], jnp.tanh)(x)
            for layer in {id(layer): layer for layer in layers}.values():
                x = x + layer.w
            facts = inspect.isclass(float), inspect.isbuiltin(len), inspect.isfunction(scale)
            texts = os.path.splitext(os.path.join("a", "b.c")), (Path("a") / "b.c").suffix
            return x, facts, texts, os.path.exists(name), signature.parameters["by"].annotation

        before = f(X)
        flag.touch()
        layers[1] = Box(w=-X)
        return before, f(X)

    check_compiles(scenario)


@compiles
def test_an_id_finds_what_was_filed_under_it_outside(static):
    first, second = Box(), Box()
    scales = {id(first): 2.0}
    f = static(lambda box, x: x * scales.get(id(box), 1.0))
    return f(first, X), f(second, X)


@pytest.mark.parametrize("route", ["copy", "replace", "new"])
def test_a_finalizer_runs_for_each_object_however_it_is_made(route):
    def scenario(static):
        closed = []

        @dataclasses.dataclass
        class Handle:
            def __del__(self):
                closed.append(1)

        kept = Handle()

        @static
        def f(x):
            copy.copy(kept) if route == "copy" else None
            dataclasses.replace(kept) if route == "replace" else None
            object.__new__(Handle) if route == "new" else None
            return x + 1

        f(X), f(X), gc.collect()
        return len(closed)

    check_falls_back(scenario)


def test_an_assert_under_vmap_is_one_check_for_all_rows():
    @dy2st.to_static(full_graph=True)
    def root(x):
        assert x >= 0, f"{x} is negative"
        return jnp.sqrt(x)

    rows = jax.jit(jax.vmap(root))
    assert "while" not in rows.lower(X).as_text()
    np.testing.assert_allclose(rows(X), np.sqrt(X))
    with pytest.raises(Exception, match=r"-2\.0 is negative"):
        rows(X * jnp.array([1, -1, -1])).block_until_ready()
        jax.effects_barrier()


@compiles
def test_a_numpy_array_whose_values_jax_needs(static):
    model = Box(cuts=np.array([1, 2]))
    f = static(lambda x: jnp.split(x, model.cuts))
    before = f(X)
    model.cuts[0] = 0
    return before, f(X)


@compiles
def test_a_schedule_that_casts_its_own_setting(static):
    rate = optax.cosine_decay_schedule(0.1, 10)
    f = static(lambda step: rate(step))
    return f(jnp.array(1)), f(jnp.array(5))


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize(
    "module, name, stand_in",
    [
        (jnp, "sin", jnp.cos),
        (jnp.linalg, "norm", lambda x: x.sum()),
        (np, "sqrt", np.square),
        (math, "pi", 3.0),
        (optax, "l2_loss", lambda x: -x),
    ],
)
def test_a_name_in_a_library_is_patched(module, name, stand_in, is_patched_first):
    def mixed(x):
        return jnp.sin(x) * jnp.linalg.norm(x) + float(np.sqrt(2.0)) * math.pi + optax.l2_loss(x)

    def scenario(static):
        function = static(mixed)
        results = [] if is_patched_first else [function(X)]
        with mock.patch.object(module, name, stand_in):
            results.append(function(X))
        return [*results, function(X)]

    check_compiles(scenario)


@compiles
def test_what_a_patch_closes_over_changes(static):
    box, function = Box(scale=2.0), static(lambda x: jnp.sinh(x))
    with mock.patch.object(jnp, "sinh", lambda x: x * box.scale):
        first = function(X)
        box.scale = 5.0
        return first, function(X)
