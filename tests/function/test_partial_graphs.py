import collections
import functools
import logging
import random
import sys
import threading
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.function import pieces
from tests.modes import Box, assert_same, each, falls_back

pytestmark = pytest.mark.filterwarnings("ignore::dy2st.FallbackWarning")

VECTORS = ([9.0, -2.0, 30.0], [-1.0, 4.0, 8.0], [7.0, 5.0, 3.0], [-1.0, -1.0, -1.0])


def lines_run(function, *args):
    """How often each line of this file runs in a call, by its text."""
    counts = collections.Counter()

    def watch(frame, event, _):
        if frame.f_code.co_filename == __file__:
            counts[dy2st.errors.Site(__file__, frame.f_lineno, "").text] += event == "line"
            return watch

    earlier = sys.gettrace()
    sys.settrace(watch)
    try:
        function(*args)
    finally:
        sys.settrace(earlier)
    return counts


def two_loops(x):
    steps = 0
    while x.max() > 1:
        x = x / 2
        steps += 1
    kept = jnp.trim_zeros(x.clip(0))
    kept = jnp.append(kept, 0.01)
    while kept.sum() < 100:
        kept = kept * 3
    return kept, steps


def shrink(x):
    while jnp.abs(x).max() > 1:
        x = x * 0.75
    return x


def test_only_the_refused_line_runs_in_python():
    static, x = dy2st.to_static(two_loops), jnp.array(VECTORS[0])
    with pytest.warns(dy2st.FallbackWarning) as caught:
        kept, steps = static(x)
    assert len(caught) == 1 and type(steps) is int
    assert_same(two_loops(x), (kept, steps))
    ran = lines_run(static, x + 1)
    assert (
        ran["kept = jnp.trim_zeros(x.clip(0))"] == 1
        and not ran["x = x / 2"]
        and not ran["kept = kept * 3"]
    )
    assert static.trace_count == 2
    text = static.explain()
    assert "(steps = 0 ...): compiled, 1 program" in text
    assert "(kept = jnp.trim_zeros(x.clip(0))): Python: jax.numpy.trim_zeros() needs" in text


def test_the_body_of_a_python_loop_and_the_callees_are_compiled():
    class Model:
        def __call__(self, x):
            return jnp.trim_zeros(shrink(x + 1)).sum()

    @dy2st.to_static
    def f(x, model):
        total = 0.0
        for value in x.tolist():
            print(f"{value:.1f}" * int(value > 0) + random.SystemRandom().choice("a"))
            y = jnp.tanh(x * value) + 1
            total = total + y.sum()
        return total + functools.partial(model, x * 9)()

    x = jnp.array(VECTORS[0])
    for scale in (1, 2, 3):
        assert_same(f.__wrapped__(x * scale, Model()), f(x * scale, Model()))
    ran = lines_run(f, x, Model())
    assert not ran["total = total + y.sum()"] and not ran["x = x * 0.75"]
    assert "shrink(): compiled, 1 program" in f.explain()


@falls_back
def test_effects_keep_their_order_and_happen_once(static):
    box = Box(log=[], total=jnp.zeros(3))

    @static
    def f(x):
        print("first", x.sum())
        box.total = shrink(box.total + x)
        box.log.append("before")
        kept = jnp.trim_zeros(x.clip(0))
        print("kept", len(kept))
        while x[0] > 2:
            x = x / 2
            print("trip", x[0])
        if not kept.size:
            raise ValueError(f"nothing of {x.sum():.1f}")
        box.log.append(shrink(x * 2).sum())
        return box.log

    return each(f, *VECTORS), box


@falls_back
def test_jumps_leave_pieces(static):
    @static
    def f(x):
        total = jnp.zeros(())
        for i in range(6):
            total = total + jnp.sin(x * i).sum()
            if total > 1.5:
                continue
            if total < -2:
                break
            if x[0] * i == 14:
                return "seven", i
            total += jnp.trim_zeros(x * (x > i)).size
            if total * 2 + 1 > 30:
                return None
        else:
            total = total * 2 + x.max()
        return total

    return each(f, *VECTORS, [0.0, 0.1, 0.2], [7.0, -0.1, -0.2])


@falls_back
def test_handlers_managers_and_unbound_names(static):
    @static
    def f(x):
        try:
            with jax.named_scope("inner"):
                if x.sum() * 2 > 0:
                    y = shrink(x)
                kept = jnp.trim_zeros(x * (x > 5))
                z = y * 2 + kept[0] + 1
        except UnboundLocalError as error:
            return str(error)
        except IndexError:
            raise KeyError("none kept")
        finally:
            print("done")
        del y
        return z + y if z[0] < 10 else z

    return each(f, *VECTORS, [1.0, 1.0, 1.0], [6.0, 0.0, 0.0])


@falls_back
def test_closures_globals_and_classes(static):
    class Base:
        def scale(self):
            return 2.0

    calls = 0

    class Model(Base):
        __offset = 1.0

        @static
        def __call__(self, x, *rest, factor: float = 3.0):
            nonlocal calls
            global LAST
            import math

            def bump():
                nonlocal x
                x = x + math.pi

            y: jax.Array = shrink(x) * super().scale() + self.__offset
            bump()
            kept = y[[*map(lambda v: bool(v > 1), x)].count(True) :].tolist() + [super().scale()]
            bump()
            calls, LAST = calls + 1, shrink(x * factor) + sum(kept)
            return bump.__qualname__, [x * k for k in kept], rest

    return each(Model(), *VECTORS), calls, LAST


def test_gradients_pass_through_the_pieces():
    def f(x):
        trail = [shrink(x) * 2 + 1]
        kept = jnp.trim_zeros(trail[0])
        trail.append(shrink(kept**2 + 3) * x[0])
        return trail[1].sum() + trail[0].prod()

    static = dy2st.to_static(f)
    for x in map(jnp.array, VECTORS[:3]):
        assert_same(jax.grad(f)(x), jax.grad(static)(x))
    assert static.trace_count >= 2


@pytest.mark.parametrize("has_loop", [False, True])
def test_a_piece_whose_shapes_keep_changing_stops_being_compiled(has_loop, caplog):
    def f(x):
        kept = jnp.full([1] * jnp.trim_zeros((x + 1).clip(0)).size, 3.0)  # No room fits a new rank.
        return shrink(kept) if has_loop else jnp.tanh(kept * 2 + 1).sum()

    static, inputs = dy2st.to_static(f), [jnp.arange(12.0) - n for n in range(12)]
    for x in inputs:
        assert_same(f(x), static(x))
    assert static.trace_count == (pieces.MAX_BUILDS_WITH_LOOP if has_loop else pieces.MAX_BUILDS)
    with caplog.at_level(logging.INFO, "dy2st"):
        for x in inputs:
            static(x)
    assert not caplog.records


def test_python_arithmetic_and_64_bit_numpy_stay_exact():
    @dy2st.to_static
    def f(x):
        values = np.array(jnp.trim_zeros(abs(x)).tolist()) / 3
        for _ in range(40):
            values = values * 1.000000001 + 1e-12
        y = shrink(x)
        return values, y, 10**30 + len(x.tolist())

    x = jnp.array(VECTORS[0])
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.simplefilter("ignore", dy2st.FallbackWarning)
        assert_same(f.__wrapped__(x), f(x), rtol=1e-6, atol=0)
        assert f(x)[0].tolist() == f.__wrapped__(x)[0].tolist()
    assert f.trace_count == 1


def test_a_function_with_nothing_to_compile_ends_as_the_original():
    @dy2st.to_static
    def f(n):
        total = 0
        for i in range(n):
            total += random.SystemRandom().randrange(1, 2)
            total += i
        return total, sys_frame().f_code

    def sys_frame():
        return sys._getframe(1)

    assert f(10)[0] == 55 and f(10)[1] is f.__wrapped__.__code__ and not f.trace_count


def test_each_refused_line_is_warned_of_once():
    @dy2st.to_static
    def f(x):
        a = jnp.trim_zeros(x.clip(0))
        b = shrink(x * 2)
        return a, b * random.SystemRandom().random()

    with warnings.catch_warnings(record=True, action="always") as caught:
        each(f, *VECTORS)
    first = f.__wrapped__.__code__.co_firstlineno
    assert [warning.lineno - first for warning in caught] == [2, 4]


def test_an_error_in_a_piece_points_at_its_line():
    @dy2st.to_static
    def f(x):
        kept = jnp.trim_zeros(x.clip(0))
        if shrink(kept).sum() > 0:
            raise ValueError(kept.size)

    with pytest.raises(ValueError, match="3") as caught:
        f(jnp.array(VECTORS[0]))
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("f", "raise ValueError(kept.size)")
    assert caught.value.__context__ is None


def test_threads_split_one_function_together():
    static, results = dy2st.to_static(two_loops), {}

    def work(n):
        results[n] = static(jnp.array(VECTORS[n % 3]))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(each(two_loops, *VECTORS[:3]) * 2, [results[n] for n in range(6)])


@falls_back
def test_python_goes_on_with_the_very_objects_that_a_piece_chose(static):
    @static
    def f(x, given):
        own = [shrink(x)]
        first = given if x[0] > 0 else [x * 2]
        second = own if x[1] > 0 else [x * 3]
        first.append(jnp.trim_zeros(x.clip(0))), second.append(None)
        return given, own

    return [f(jnp.array(x), [jnp.ones(3)]) for x in VECTORS]
