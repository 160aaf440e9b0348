"""Long or costly loops stay rolled whatever the details, and rolling them changes nothing."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dy2st
from tests.modes import check_agrees, check_compiles, compiles, outcome, primitives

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


def idles_while_a_window_fills(x):
    window, buys = collections.deque(maxlen=6), 0
    for step in range(60):
        window.append(x[step % 3] + step % 7)
        if len(window) < 6:
            continue
        if window[-1] < sum(window) / 6 - 0.1:
            buys += 1
    return buys, step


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
        idles_while_a_window_fills,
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


def prepends(x, kept):
    for step in range(100):
        x = jnp.sin(x) + 0.1
        kept.insert(0, x)
        kept.insert(0, -x * step)
    return jnp.stack(kept)


def both_ends(x, kept):
    for _ in range(40):
        kept.insert(0, x := jnp.sin(x) + 0.1)
        kept.append(-x)


def prepends_in_a_nest(x, kept):
    for outer in range(17):
        for _ in range(18):
            kept.insert(0, x := jnp.sin(x) + outer)


def prepends_in_arms(x, kept):
    for _ in range(40):
        x = jnp.sin(3 * x) + 0.1
        if x[0] > 0.5:
            kept.insert(0, x)
        else:
            kept.append(-x)


def prepends_and_reads(x, kept):
    for _ in range(40):
        kept.insert(0, x := jnp.sin(x) + (kept[0] if kept else 0))


@pytest.mark.parametrize(
    "function", [prepends, both_ends, prepends_in_a_nest, prepends_in_arms, prepends_and_reads]
)
@pytest.mark.parametrize("count", [0, 2])
def test_items_put_in_front_keep_their_order(function, count):
    def on_its_own_list(x):
        function(x, kept := [x] * count)
        return jnp.stack(kept)

    def scenario(static):
        step, kept = static(function), [X * n for n in range(count)]
        return step(X, kept), step(X / 2, kept), kept, static(on_its_own_list)(X)

    check_agrees(scenario, rtol=1e-3, atol=1e-3)


def test_items_put_in_front_are_rows_of_one_scan():
    names = primitives(dy2st.to_static(lambda x: prepends(x, []), full_graph=True), X)
    assert names.count("scan") == names.count("sin") == 1 and "while" not in names


def test_an_index_that_a_closure_reads_costs_no_trip_of_its_own():
    def function(x):
        for i in range(40):
            x = jnp.sin(sum(x[j] * i for j in range(3)) + x) / 99
            last = lambda: i  # noqa: B023, E731
        return x, last(), i

    check_compiles(lambda static: static(function)(X))

    def without_last(x):
        for i in range(40):
            x = jnp.arctan(sum(x[j] * i for j in range(3)) + x)
        return x

    assert primitives(dy2st.to_static(without_last, full_graph=True), X).count("atan") == 1


@pytest.mark.parametrize("xp", [np, jnp])
def test_several_appends_a_trip_are_joined_at_once(xp):
    def function(x):
        kept = [x]
        for step in range(150):
            x = xp.sin(x) + 0.1
            kept += [x, -x * step, x * x]
        return xp.array(kept), xp.concatenate(kept[::-2])

    x = xp.asarray(X)
    check_compiles(lambda static: static(function)(x))
    assert size(dy2st.to_static(function, full_graph=True), x) < 200


def ramp(step):
    return min(1, (step + 1) / 20)


@pytest.mark.parametrize(
    "use, loops",
    [
        (lambda x, step: x + 0.1 * ramp(step), 1),
        (lambda x, step: x + math.sqrt(ramp(step)) + int(-ramp(step) * 3), 1),
        (lambda x, step: x + ramp(step) * 2**60 % 7, 2),
        (lambda x, step: x + isinstance(ramp(step), int), 2),
        (lambda x, step: x + (jnp.int8(100) * ramp(step) * 2), 2),
        (lambda x, step: x + len(f"{ramp(step)}"), 1),
        (lambda x, step: x + (np.int8(3) * ramp(step)).dtype.num, 2),
    ],
)
def test_a_number_that_changes_its_type_cuts_a_loop_only_where_that_shows(use, loops):
    def function(x):
        rates = []
        for step in range(60):
            x = jnp.sin(use(x, step))
            rates.append(ramp(step))
        return x, rates

    check_compiles(lambda static: static(function)(X), rtol=1e-3, atol=1e-4)
    assert primitives(dy2st.to_static(function, full_graph=True), X).count("scan") == loops


@pytest.mark.parametrize("index", [slice(1, None), (..., slice(None, None, -2)), 1, (0, None)])
def test_views_of_each_trips_array_are_joined_at_once(index):
    def function(a):
        rows = [a[index]]
        for _ in range(200):
            a = np.cos(a) + a[0]
            rows.append(a[index])
        rows[7][...] = 5
        return np.array(rows), np.stack(rows[::-3], axis=-1)[0].copy()

    a = np.arange(12.0).reshape(3, 4) / 99
    check_compiles(lambda static: static(function)(a))
    assert size(dy2st.to_static(function, full_graph=True), a) < 150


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


def test_nor_into_a_gradient_that_the_function_itself_takes():
    def loss(x, scale, log):
        n, halvings = jnp.linalg.norm(x), 0
        log["calls"] += 1
        if x[0] > 50:
            raise ValueError("too large")
        while n > 1:
            x, n, halvings = x / n, n / 2, halvings + 1
        print("halved", halvings)
        return x.sum() * scale, (halvings, scale)

    def step(x, log):
        slope, (halvings, scale) = jax.grad(loss, has_aux=True)(x, 3, log)
        return slope, halvings * 2**40, [0] * scale

    def scenario(static):
        function, log = static(step), {"calls": 0}
        found = [outcome(function, jnp.array(x), log) for x in ([0.0, 0], [3.0, 4], [99.0, 0])]
        assert jnp.isfinite(found[0][0]).all()
        return found, log

    check_compiles(scenario)


def test_nor_into_that_of_a_model_with_state():
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.norm = nnx.Param(jnp.zeros(3)), nnx.BatchNorm(3, rngs=nnx.Rngs(0))

        def __call__(self, x):
            w, size = self.w[...], jnp.linalg.norm(self.w[...])
            return (self.norm(x) ** 3 * (w / size if size > 1 else w)).sum()

    def step(net, x):
        return nnx.grad(lambda net, x: net(x))(net, x=x)["w"][...]

    def scenario(static):
        net = Net()
        slope = static(step)(net, jnp.arange(9.0).reshape(3, 3) ** 2)
        assert jnp.isfinite(slope).all()
        return slope, net.norm.mean[...]

    check_compiles(scenario)


def _digit_sums(x):
    for i in range(len(x)):
        rest, total = i, 0
        while rest:
            rest, total = rest // 10, total + rest % 10
        x = x.at[i].add(total)
    return x, total


@compiles
def test_a_while_that_follows_the_index(static):
    return static(_digit_sums)(jnp.zeros(120))


def test_such_a_while_leaves_the_loop_around_it_rolled():
    sizes = [len(primitives(dy2st.to_static(_digit_sums), jnp.zeros(n))) for n in (200, 900)]
    assert sizes[0] == sizes[1]


@compiles
def test_such_a_while_is_unrolled_if_python_needs_its_values(static):
    def function(x):
        for i in range(40):
            name = "a"
            while len(name) < i % 3:
                name += "b"
            x = x + {"a": 1, "ab": 2}[name]
        return x

    return static(function)(jnp.zeros(2))


@pytest.mark.parametrize("warm_up", [1, 30])
@pytest.mark.parametrize(("every", "count"), [(2, 41), (4, 200), (7, 103)])
def test_a_value_that_is_dropped_every_few_trips(every, count, warm_up):
    def accumulate(x):
        total, updates, seen = None, 0, []
        for step in range(1, count + 1):
            change = jnp.sin(x + step) * min(1, step / warm_up)
            total = change if total is None else total + change
            seen.append(change[0])
            if step % every:
                continue
            x, total, updates = x - total / 99, None, updates + 1
        return x, total, updates, step, jnp.stack(seen)

    check_compiles(lambda static: [*map(static(accumulate), [X, -X])], rtol=1e-3, atol=1e-3)
    assert primitives(dy2st.to_static(accumulate), X).count("sin") <= 4 * every + 4
