"""Python numbers that depend on arrays follow Python's arithmetic, digit for digit."""

import json
import math
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, check_agrees, check_compiles, compiles, each, primitives


@compiles
def test_logarithms_of_powers_are_whole(static):
    f = static(lambda x: (int(math.log2(x)), int(math.log10(x)), int(x) / 49))
    return [f(jnp.array(n)) for n in (8192, 1000, 49)]


def factorial(n):
    product = 1
    for k in range(1, n + 1):
        product *= k
    return product


def test_overflow_is_redone_in_python_with_one_warning():
    f = dy2st.to_static(factorial)
    assert f(jnp.array(20)) == math.factorial(20)
    with pytest.warns(dy2st.FallbackWarning, match=r"more than 64 bits(.|\n)*product \*= k"):
        assert f(jnp.array(25)) == math.factorial(25)
    assert f(jnp.array(5)) == 120 and f.trace_count == 1


def test_a_redone_call_repeats_no_effect():
    def scenario(static):
        log = Box(calls=0, values=[])

        @static
        def f(n):
            log.calls += 1
            print("start")
            try:
                for k in range(n, n + 2):
                    print(k)
                    log.values = factorial(k)
            except Exception:
                print("caught")
            return log.values

        return [f(jnp.array(n)) for n in (3, 20, 4)], log.calls

    check_agrees(scenario)


@jax.enable_x64(False)
def test_overflow_is_an_error_where_python_cannot_take_over():
    with pytest.raises(dy2st.ConversionError, match="more than 64 bits"):
        dy2st.to_static(factorial, full_graph=True)(jnp.array(25))
    jitted = jax.jit(dy2st.to_static(factorial))
    assert jitted(5) == 120
    for n, text in ((25, "more than 64 bits"), (15, "overflows the 32 bits")):
        with pytest.raises(Exception, match=text):
            jax.block_until_ready(jitted(n))
            jax.effects_barrier()


def test_a_counter_needs_no_check():
    @dy2st.to_static(full_graph=True)
    def f(x):
        steps = 1
        while x > 1:
            x, steps = x / steps, steps + 1
        for i in range(steps):
            x = x + i
        return x

    assert len(f.jaxpr(jnp.array(9.0)).jaxpr.outvars) == 1
    assert "callback" not in str(jax.make_jaxpr(f)(9.0))
    assert "while" in primitives(f, jnp.array(9.0))


@compiles
def test_values_that_no_array_holds_stay_apart(static):
    @static
    def f(x, byte):
        big = sys.maxsize if x > 0 else 0.5
        return byte if x > 0 else -1, 1700000001.0 if x > 0 else x, big, math.pi if x > 0 else x

    return [f(jnp.array(x), jnp.array(200, jnp.uint8)) for x in (1.0, -1.0)]


@compiles
def test_grown_lists_keep_all_digits(static):
    @static
    def f(x):
        powers, sums = [1], []
        while len(powers) < x:
            powers.append(powers[-1] * 1000)
            sums.append(0.1 * len(powers))
        return powers, sum(powers), max(sums), sums, jnp.array(sums)

    return f(jnp.array(6)), f(jnp.array(3))


@compiles
def test_a_stored_number_is_read_as_that_number(static):
    meter = Box(tokens=2**31 - 5, mean=0.0, done=False)

    @static
    def count(x):
        meter.tokens += int(x.sum())
        meter.mean = 0.9 * meter.mean + 0.1 * float(x.mean())
        meter.done = meter.tokens > 2**31
        return type(meter.tokens) is int or isinstance(meter.tokens, int)

    seen = [(count(jnp.ones(4, int)), vars(meter).copy(), meter.done is True) for _ in range(8)]
    return seen, getattr(count, "trace_count", 0) <= 3


def test_results_are_numbers_that_still_answer_as_arrays():
    count, mean, flag = dy2st.to_static(lambda x: (int(x[0]), float(x[1]), bool(x[0])))(jnp.ones(2))
    assert isinstance(count, int) and isinstance(mean, float) and flag is True
    assert json.dumps({"a": count, "b": mean}) == '{"a": 1, "b": 1.0}' and "ab"[count] == "b"
    assert (count.item(), count.shape, count.ndim, mean.dtype) == (1, (), 0, jnp.ones(2).dtype)
    assert count.astype(jnp.float32) == 1 and mean.block_until_ready() == 1
    assert type(pickle.loads(pickle.dumps(mean))) is float and f"{mean!r} {count}" == "1.0 1"
    half, halves = np.ones(2, np.float16), jnp.ones(2, jnp.float16)
    weak = [half * mean, mean * half, np.where(half > 0, half, mean), np.clip(half, 0, mean)]
    weak += [
        halves * mean,
        mean * halves,
        jnp.maximum(halves, mean),
        jax.jit(jnp.add)(halves, mean),
    ]
    assert [array.dtype for array in weak] == [np.float16] * len(weak)
    with pytest.raises(AttributeError, match="'int' object has no attribute 'nothing'"):
        count.nothing


@jax.enable_x64(False)
def test_a_device_without_doubles_refuses_visibly(monkeypatch):
    monkeypatch.setattr(dy2st.ir.widths, "has_float64", lambda: False)
    with pytest.warns(dy2st.FallbackWarning, match="64-bit float"):
        assert dy2st.to_static(lambda x: float(x) * 0.1)(jnp.array(3.0)) == 3 * 0.1


@compiles
def test_a_number_that_a_library_hands_back_is_a_number(static):
    @static
    def f(x, rate):
        third = jax.block_until_ready({"third": float(x) / 3})["third"]
        return repr(third), repr(jax.block_until_ready(rate)), jnp.asarray(third), x * rate

    return [f(jnp.array(1.0), rate) for rate in (0.1, 0.2, 0.3)]


def test_an_integer_has_the_range_of_every_way_out_of_a_trip():
    def f(values, limit):
        count = 1
        for step, value in zip([1, 2, 3], values, strict=True):
            if value > 0.5:
                count = (5 if step <= limit else step) % 13 - 4
                continue
            count = (2 * count + 2) % 11
        return count

    def scenario(static):
        function = static(f)
        rows = [[4, 1.5, 0], [0, 1.5, 0], [4, 0, 0]]
        return [function(jnp.array(row, float), jnp.array(-2)) for row in rows]

    check_compiles(scenario)


@pytest.mark.filterwarnings("ignore::dy2st.FallbackWarning")
def test_an_integer_may_overflow_while_an_error_is_handled():
    def f(x):
        if x > 1:
            try:
                raise ValueError(x * 2)
            except ValueError:
                return int(x) * 2**40 * int(x)
        return 0

    check_agrees(lambda static: each(static(f), 8, 0, 2**20))
