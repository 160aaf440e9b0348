"""A call is right whatever came before it, and whatever the caller does after it."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, check_agrees, check_compiles, compiles, falls_back, outcome

KINDS = {
    "bool": [True, False],
    "int": [0, 3],
    "float": [0.0, 0.5],
    "numpy scalar": [np.float32(0), np.float32(2)],
    "numpy array": [np.zeros(2, np.float32), np.ones(2, np.float32)],
    "jax scalar": [jnp.array(0), jnp.array(2)],
    "jax array": [jnp.zeros(2), jnp.ones(2)],
    "none": [None, None],
    "text": ["a", "b"],
    "list": [[1.0], [2.0, 3.0]],
}


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("calls", [1, 2], ids=["fixed", "changing"])
def test_any_kind_of_argument_may_follow_any_other(first, calls):
    def scale(x, by):
        return x if isinstance(by, str | list | None) else x * by

    def scenario(static):
        seen = []
        for second in KINDS.values():
            f = static(scale)
            values = [*KINDS[first][:calls], *second, KINDS[first][0]]
            seen.append([outcome(f, jnp.ones(2), value) for value in values])
        return seen

    check_compiles(scenario)


def aligned_zeros(size):
    """XLA reads such an array where it lies."""
    raw = np.zeros(size + 16, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][:size]


def after_a_long_wait(batch, delay):
    """Reads `batch` only after a loop that outlasts the call by far."""
    position = jax.lax.fori_loop(0, 200_000, lambda _, d: jnp.cos(d), delay)
    return jnp.asarray(batch)[position.sum().astype(int)]


@pytest.mark.parametrize("size", [256, 2**16])
@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_numpy_input_is_not_read_after_the_call(size, is_attribute):
    holder, results = Box(buffer=aligned_zeros(size)), []
    step = dy2st.to_static(
        lambda batch, delay: after_a_long_wait(holder.buffer if is_attribute else batch, delay),
        full_graph=True,
    )
    for value in (1, 2, 3):
        holder.buffer[:] = value
        results.append(step(None if is_attribute else holder.buffer, jnp.zeros(64)))
    holder.buffer[:] = -1
    assert results == [1, 2, 3]


def test_a_pullback_keeps_the_numpy_input_of_its_call():
    buffer = aligned_zeros(256) + 2
    _, pull = jax.vjp(lambda x: dy2st.to_static(lambda b, x: (x * b).sum())(buffer, x), 1.0)
    buffer[:] = 0
    assert pull(1.0) == (512,)


@compiles
def test_a_while_loop_may_have_a_changing_bound(static):
    @static
    def relax(x, steps):
        done = 0
        while done < steps:
            x, done = 0.5 * x + done, done + 1
        return x, done

    return [relax(jnp.zeros(2), steps) for steps in (20, 30, 0, 17, 30)]


@pytest.mark.parametrize("name", ["Row", "ScanRow", "Choice", "Number", "Unread"])
def test_a_class_may_be_named_as_one_of_dy2sts(name):
    def scenario(static):
        thing = type(name, (), {})()

        @static
        def f(x):
            for attempt in (lambda: thing.scale, lambda: thing[0], lambda: len(thing)):
                try:
                    attempt()
                except (AttributeError, TypeError) as error:
                    print(error)
            return x + 1

        return f(jnp.array(2.0))

    check_compiles(scenario)


@compiles
def test_text_may_mention_tracers(static):
    @static
    def f(x):
        print("Tracer(dye)", "JitTracer<float32[]>", "Traced<x>".upper())
        return x + 1

    return f(jnp.array(1.0))


@falls_back
def test_text_that_unconverted_code_built_from_a_tracer_is_refused(static):
    show = dy2st.not_to_static(lambda x: f"got {x}")
    return static(lambda x: (x + 1, show(x)))(jnp.array(1.0))


def test_a_finalizer_runs_once_and_when_its_object_is_dropped():
    def scenario(static):
        closed = []

        class Model:
            def __init__(self):
                self.w = jnp.ones(3)

            def __del__(self):
                closed.append(len(closed))

        forward, model = static(lambda m, x: m.w * x if x > 0 else jax.tree.map(abs, m.w)), Model()
        results, alive = [forward(model, jnp.array(x)) for x in (2.0, -1.0)], weakref.ref(model)
        gc.collect()
        while_alive = list(closed)
        del model
        gc.collect()
        temporary = static(lambda x: Model().w * x)
        results += [temporary(jnp.array(x)) for x in (1.0, 2.0)]
        gc.collect()
        return results, while_alive, alive() is None, closed

    check_agrees(scenario)
