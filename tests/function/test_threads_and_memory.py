import gc
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dy2st
from tests.modes import Box


class Halver(nnx.Module):
    def __init__(self):
        self.limit = nnx.Param(jnp.array(1.0))

    def __call__(self, x):
        while x.max() > self.limit:
            x = x / 2
        return x


def test_eight_threads_on_one_cold_model():
    model, start = nnx.Sequential(Halver()), threading.Barrier(8)
    static = dy2st.to_static(model, full_graph=True)

    def work(index):
        start.wait()
        for turn in range(6):
            with dy2st.enable_to_static_guard(index != 0):
                size = 1 + (index + turn) % 3
                np.testing.assert_array_equal(static(jnp.full(size, 6.0)), [0.75] * size)
            assert not isinstance(model.layers[0].limit[...], jax.core.Tracer)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert static.trace_count == 3


def test_interrupted_trace_leaves_everything_usable(monkeypatch):
    model = nnx.Sequential(Halver())
    static, method = dy2st.to_static(model), vars(Halver)["__call__"]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dy2st.ir.control, "loop", interrupt)
        static(jnp.full(2, 6.0))
    assert vars(Halver)["__call__"] is method and gc.isenabled()
    assert static(jnp.full(2, 6.0)).tolist() == model(jnp.full(2, 6.0)).tolist()


class Model(Box):
    @dy2st.to_static(full_graph=True)
    def forward(self, x):
        assert x.sum() < 100, f"too large: {x}"
        while x.sum() > 1:
            x = x * self.w
            print(end="")
        self.last = x
        return x


def test_dead_models_arrays_and_functions_are_freed():
    model = Model(w=jnp.full(2, 0.5))
    function = dy2st.to_static(lambda x, model=model: model.forward(x))
    model.forward(jnp.ones(2)), function(jnp.ones(2))
    references = [
        weakref.ref(obj) for obj in (model, model.w, function, function._cache.entries[0])
    ]
    del model, function
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_warm_calls_do_not_grow_memory():
    box = Box(total=jnp.array(0.0), calls=0)

    @dy2st.to_static
    def f(x):
        box.total, box.calls = box.total + x, box.calls + 1

    x = jnp.array(1.0)
    for _ in range(10):
        f(x)
    tracemalloc.start()
    for _ in range(100_000):
        f(x)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert box.calls == 100_010 and grown < 100_000


def test_no_tracer_of_a_callers_trace_is_kept():
    f = dy2st.to_static(Halver())
    with jax.checking_leaks():
        assert jax.jit(jax.grad(lambda x: f(x).sum()))(jnp.full(2, 6.0)).tolist() == [0.125] * 2
