"""Inner loops that are begun for many outer trips at once, against the undecorated function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dy2st.ir.passes import head_start
from dy2st.ir.passes.head_start import lanes
from tests.modes import check_compiles, on_the_cpu, outcome

pytestmark = on_the_cpu
SIZE = 75  # Two sets of lanes, and part of a third.


@pytest.fixture
def plans(monkeypatch):
    plans, add = [], head_start._with_head_start

    def watched(builder, equation, plan):
        plans.append(plan)
        return add(builder, equation, plan)

    monkeypatch.setattr(head_start, "_with_head_start", watched)
    monkeypatch.setattr(head_start, "_FEWEST_TRIPS", SIZE)
    return plans


def check(function, *inputs):
    def scenario(static):
        decorated = static(function)
        return [outcome(decorated, value.copy()) for value in inputs]

    check_compiles(scenario)


def numbers(seed):
    return np.random.default_rng(seed).integers(1, 60, SIZE)


def collatz(ns):
    total = 0
    for n in ns:
        steps = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        total += steps
    return total


def counted(ns):
    out = np.zeros(len(ns))
    for i in reversed(range(len(ns))):
        x = 0.5
        for k in range(3, ns[i], 2):
            x = x / 2 + k
        out[i] = x
    return out


def returning_early(ns):
    def escape(c):
        if c.real < -0.5:
            return -1
        z = 0j
        for n in range(30):
            z = z * z + c
            if abs(z) > 2:
                return n
        return 30

    return [escape(n / 32 - 1 + 0.625j) for n in ns]


def searching(ns):
    table, found = np.arange(0, 100, 3), np.zeros(len(ns), int)
    for i in range(len(ns)):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if table[middle] < ns[i] else (low, middle)
        found[i] = low
    return found


def raising_and_printing(ns):
    out = np.zeros(len(ns))
    for i in range(len(ns)):
        x = float(ns[i])
        while x > 1:
            x = x / 2 - 1 / (x - 2.5 * (i - 45))
        print(i, x > 0)
        out[i] = x
    return out


def with_a_flag(ns):
    """Its lanes begin with the flag as it then is, which is wrong for half of them."""
    out, is_odd = np.zeros(len(ns), int), False
    for i in range(len(ns)):
        n, steps = ns[i] + 10 * is_odd, 0
        while n > 0:
            n, steps = n - 3, steps + 1
        out[i], is_odd = steps, bool(steps % 2)
    return out


def in_place(ns):
    for i in range(len(ns)):
        n = ns[i]
        while n > 5:
            n = n - 4
        ns[i] = n
    return ns


def along_paths(ns):
    shocks, ends = np.outer(ns, np.arange(20) % 3 - 0.75) / 100, np.zeros(len(ns))
    for path in range(len(ns)):
        price = 1.0
        for t in range(20):
            price = price * np.exp(shocks[path, t])
            if price > 3:
                break
        ends[path] = price
    return ends


def some_rows(ns):
    out = np.zeros((3, len(ns)))
    for row in range(3):
        for i in range(ns[row] + 10):
            point = np.array([1.0, row]) * ns[i]
            while (point * point).sum() > 1:
                point = point / 2
            out[row, i] = point[0]
    return out


def walking(ns):
    key, out = jax.random.key(0), jnp.zeros(len(ns), int)
    for i in range(len(ns)):
        own, x, steps = jax.random.fold_in(key, ns[i]), jnp.zeros(()), jnp.zeros((), int)
        while abs(x) < 2:
            own, used = jax.random.split(own)
            x, steps = x + jax.random.normal(used), steps + 1
        out = out.at[i].set(steps)
    return out


@pytest.mark.parametrize(
    ("function", "as_array"),
    [
        (collatz, np.asarray),
        (collatz, jnp.asarray),
        (counted, np.asarray),
        (returning_early, jnp.asarray),
        (searching, np.asarray),
        (raising_and_printing, np.asarray),
        (with_a_flag, np.asarray),
        (in_place, np.asarray),
        (along_paths, np.asarray),
        (some_rows, np.asarray),
        (walking, jnp.asarray),
    ],
)
def test_lanes_give_what_each_trip_would(plans, function, as_array):
    check(function, *(as_array(numbers(seed)) for seed in range(3)), as_array(np.full(SIZE, 20)))
    assert plans


def test_runs_that_python_never_begins_may_be_endless(plans):
    def until_one(ns):
        total = 0
        for n in ns:
            steps = 0
            if n != 7:
                while n != 1:
                    n, steps = n - 2, steps + 1
            total += steps
            if steps == 50:
                break
        return total

    ns = 2 * numbers(0) % 80 + 1
    ns[20], ns[21:] = 101, 0
    check(until_one, ns)
    assert plans


def test_lanes_past_a_break_are_soon_given_up(plans, monkeypatch):
    def until_one(ns):
        total = 0
        for n in ns:
            steps = 0
            while n != 1:
                n, steps = n - 2, steps + 1
            total += steps
            if steps == 0:
                break
        return total

    made, step_together = [], lanes._step_together

    def watched(*args):
        results = step_together(*args)
        count = jax.ShapeDtypeStruct((), results[0].dtype)
        noted = jax.pure_callback(lambda n: made.append(int(n)) or n, count, results[0])
        return [noted.astype(results[0].dtype), *results[1:]]

    monkeypatch.setattr(lanes, "_step_together", watched)
    check(until_one, np.array([9] * 20 + [1] + [0] * (SIZE - 21)))
    assert 0 < max(made) < 100


def test_a_mutable_array_in_the_outer_loop(plans):
    def with_a_ref(ns):
        total = jnp.zeros((), int)
        for i in range(len(ns)):
            total += collatz([ns[i]]) + jax.freeze(jax.new_ref(ns[i]))
        return total

    check(with_a_ref, jnp.asarray(numbers(0)))
    assert not plans


def test_long_runs_are_finished_one_by_one(plans, monkeypatch):
    monkeypatch.setattr(lanes, "_MOST_STEPS", 5)
    check(counted, numbers(0), np.where(np.arange(SIZE) % 30, 4, 500))
    assert plans


def test_a_lane_that_rounds_otherwise_is_not_used(plans, monkeypatch):
    """The lanes are made to start from other floats, as fused arithmetic might give them."""

    def halvings(xs):
        out = np.zeros(len(xs))
        for i in range(len(xs)):
            x = xs[i] * 1.5 + 1
            for _ in range(40):
                if x < 1:
                    break
                x = x / 2
            out[i] = x
        return out

    begin = lanes._begin

    def disturbed(plan, count, first, inputs):
        moved = [x + 0.25 if x.shape and x.dtype == np.float64 else x for x in inputs]
        return begin(plan, count, first, moved)

    monkeypatch.setattr(lanes, "_begin", disturbed)
    check(halvings, numbers(0) / 1.0)
    assert plans


def test_few_trips_are_not_worth_the_compilation(plans):
    check(collatz, numbers(0)[:-1])
    assert not plans


def dividing(ns):
    count = 0
    for n in ns:
        divisor = 2
        while divisor < n and n % divisor:
            divisor += 1
        count += divisor == n
    return count


def scanning(ns):
    out = np.zeros(len(ns), int)
    for i in range(len(ns)):
        j = i
        while j < len(ns) and ns[j] <= ns[i]:
            j += 1
        out[i] = j
    return out


def from_the_last(ns):
    for i in range(1, len(ns)):
        n = ns[i - 1] + 20
        while n > 5:
            n = n - 4
        ns[i] = n
    return ns


def following_on(ns):
    x = 0
    for n in ns:
        x = x + n
        while x > 10:
            x = x // 2
    return x


@pytest.mark.parametrize("function", [dividing, scanning, from_the_last, following_on])
def test_loops_that_would_not_gain_or_need_the_trip_before_are_left(plans, function):
    check(function, numbers(0))
    assert not plans
