"""Small loops that call the host now and then keep their kernel, and say the same."""

import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tqdm import tqdm

import dy2st
from dy2st.ir import jaxprs
from dy2st.ir.passes import kernels
from tests.modes import PLATFORM, check_compiles, each


def counted(x, n):
    for trip in range(n):
        x = x * 0.9 + trip
        if trip % 7 == 0:
            print(trip, x > 20)
    return x


def endless(x, n):
    trips = 0
    while x < n:
        if trips % 3 == 1:
            print("before", trips)
        x, trips = x + 1.5, trips + 1
        if x > 20:
            print("after", x)
    return x, trips


def broken_off(x, n):
    for trip in range(100):
        x = x + 2
        if x % 3 == 0:
            print(f"{x:.1f}")
        if trip >= n:
            break
    return x, trip


def nested(x, n):
    total = np.zeros(2)
    for outer in range(20):
        for inner in range(n):
            total += inner
            if (outer + inner) % 16 == 0:
                print(outer, inner, total)
    return x + total


def in_arms_with_results(x, n):
    best = 0.0
    for trip in range(n):
        x = (x * 7 + 3) % 31
        if x > best:
            best = x
            print("best", trip, best)
            if x > 25:
                print("high")
                x = x - 1
        elif x < 3:
            x = x + 5
            print("low", x)
        else:
            x = x + 1
    return x, best


@pytest.mark.parametrize("function", [counted, endless, broken_off, nested, in_arms_with_results])
def test_the_prints_are_eagers_and_the_rest_is_a_kernel(function, monkeypatch):
    made, call = [], kernels._call_kernel
    monkeypatch.setattr(kernels, "_call_kernel", lambda *args: made.append(args[0]) or call(*args))
    check_compiles(lambda static: each(static(function), (1.0, 30), (2.0, 0), (0.0, 1), (3.0, 8)))
    loops = [e for kernel in made for e in jaxprs.equations(kernel) if e.primitive.name == "while"]
    assert bool(loops) == (PLATFORM == "cpu")


def shown(file):
    return [int(count) for count in re.findall(r"(\d+)/1000", file.getvalue())]


def test_a_bar_ends_where_its_loop_broke_off():
    @dy2st.to_static(full_graph=True)
    def f(x, file):
        for trip in tqdm(range(1000), file=file):
            if x + trip > 500:
                break
        return trip

    for start in (0, 100, 497):
        assert f(jnp.array(start), file := io.StringIO()) == shown(file)[-1] == 501 - start


def test_a_call_that_starts_again_with_more_room_has_a_bar_and_prints_once(capsys):
    @dy2st.to_static(full_graph=True)
    def f(x, file):
        kept = []
        for trip in tqdm(range(1000), file=file):
            if trip % 400 == 0:
                print(trip)
            while x < trip:
                x = x + 0.5
                kept.append(x)
        return len(kept)

    assert f(jnp.array(0.0), file := io.StringIO()) == 1998
    assert shown(file)[-1] == 1000
    assert capsys.readouterr().out.split() == ["0", "400", "800"]


def test_prints_keep_their_order_with_those_of_other_programs(capsys):
    @jax.jit
    def slowly(x):
        jax.debug.print("{}", jnp.linalg.matrix_power(x, 64)[0, 0], ordered=True)

    static = dy2st.to_static(lambda x: print("static", x), full_graph=True)
    for _ in range(3):
        slowly(jnp.eye(300))
        static(jnp.array(2))
    assert capsys.readouterr().out == "1.0\nstatic 2\n" * 3
