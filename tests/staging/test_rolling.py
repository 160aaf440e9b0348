"""Long or costly loops stay rolled whatever the details, and rolling them changes nothing."""

import math

import jax
import jax.numpy as jnp
import pytest

from tests.modes import check_compiles

X = jnp.linspace(0.1, 0.9, 3)


def warm_up(x):
    for step in range(200):
        x = jnp.sin(x) + min(1, (step + 1) / 20)
    return x, step


def stops_during_or_after_warm_up(x):
    for step in range(100):
        x = x + min(1, step / 20) + 0.5
        if x[1] > 9:
            break
    else:
        x = -x
    return x, step


def fails_on_the_first_trip_alone(x):
    rows = []
    for i in range(100):
        x = jnp.cos(x) + (math.log(i) if i else 0.0)
        rows.append(x * max(i - 50.5, 0))
    return jnp.stack(rows)


def flag_and_table(x):
    scale, counts = 1.0, {"even": 0, "odd": 0}
    for i in range(100):
        x = jnp.sin(x) * scale + jnp.cos(x)
        if i % 7 == 3:
            scale = float(x[0] > 0) + 0.5
        counts["odd"] += i % 2
    return x, scale, counts


def accumulates(x):
    total = None
    for i in range(1, 101):
        total = jnp.sin(x) if total is None else total + jnp.sin(x)
        if i % 4 == 0:
            x, total = x - 0.1 * total, None
    return x


def nest_of_short_loops(x):
    for a in range(3):
        for b in range(5):
            for c, item in enumerate(x):
                for d in range(8):
                    x = jnp.sin(x + a * item) * 0.5 + jnp.cos(b + c * d + x) * 0.25
    return x


def size(static, *args):
    return str(static.jaxpr(*args)).count(" = ")


@pytest.mark.parametrize(
    "function",
    [
        warm_up,
        stops_during_or_after_warm_up,
        fails_on_the_first_trip_alone,
        flag_and_table,
        accumulates,
        nest_of_short_loops,
    ],
)
def test_it_is_rolled(function):
    def scenario(static):
        made.append(static(function))
        return [made[-1](x) for x in (X, X * 14, X - 30, X - 900)]

    made = []
    check_compiles(scenario, rtol=1e-3, atol=1e-4)
    assert size(made[-1], X) < (900 if function is nest_of_short_loops else 250)


def test_it_is_unrolled_after_all_if_a_python_value_is_needed():
    def function(x):
        names = "ab"
        for i in range(60):
            x = jnp.sin(x) * 2 + jnp.cos(x)
            if i % 7 == 3:
                names = names[1:] + names[0]
                count = i
        return {names: jnp.zeros(count) + x[0]}

    check_compiles(lambda static: static(function)(X), rtol=1e-3)


def test_a_short_loop_may_end_a_recursion_by_its_index():
    def function(x, depth=4):
        for _ in range(20):
            x = jnp.sin(x) + 0.1
        for index in range(4):
            for _ in range(15):
                x = jnp.sin(x) + jnp.cos(x) * 0.1
            if index == depth - 1 and depth > 2:
                x = function(x, index)
        return x

    check_compiles(lambda static: static(function)(X))


def test_an_unused_slope_puts_no_nan_into_a_gradient():
    def clipped(x):
        n = jnp.linalg.norm(x)
        if n > 1:
            x = x / n
        return x.sum()

    def returns_early(x):
        logs = jnp.log(x)
        for i in range(2):
            if x[i] > 1:
                return logs.sum()
        return min(1 / x[0], 10.0) + max(jnp.sqrt(x[0]), x[1] + 1)

    def last_item(x):
        roots = []
        for _ in range(20):
            roots.append(jnp.sqrt(x))
            x = x + 1
        return roots[-1].sum()

    def scenario(static):
        slopes = [jax.grad(static(f)) for f in (clipped, returns_early, last_item)]
        found = [slope(jnp.array(x)) for slope in slopes for x in ([0.0, 0.0], [3.0, 4.0])]
        assert jnp.isfinite(jnp.array(found)).all()
        return found

    check_compiles(scenario)
