"""Loops over lists, `map`, `itertools` and generators are rolled, and that changes nothing."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import (
    Box,
    assert_same,
    check_agrees,
    check_compiles,
    check_falls_back,
    outcome,
    primitives,
)

INPUTS = [np.random.default_rng(seed).normal(size=(40, 3)).astype("f4") for seed in range(2)]
TIMES = [k / 40 for k in range(40)]


def mapped(x):
    return jnp.stack(list(map(lambda a, b: jnp.tanh(a) * b, x, range(50))))


def sums_and_products(x):
    rows = [jnp.cos(v) for v in x]
    return sum(x), sum(rows, 1.5), sum(map(jnp.square, x)), math.prod(1 + v / 9 for v in x)


def extremes(x):
    nearest = min(range(len(x)), key=lambda i: x[i] @ x[i])
    return nearest, max(x, key=lambda v: v[0]), max(v @ v for v in x)


def folded(x):
    step = lambda total, v: total * 0.5 + v  # noqa: E731
    running = jnp.stack(list(itertools.accumulate(x, step)))
    return functools.reduce(step, x), functools.reduce(step, x, 1), running


def pairs(x):
    total = 0.0
    for a, b in itertools.pairwise(x):
        total += a @ b
    for i, j in itertools.combinations(range(10), 2):
        total += x[i] @ x[j] * (j - i)
    for a, b in itertools.permutations(x[:7], 2):
        total += a[0] * b[1]
    return total, i, j


def grids(x):
    for i, j in np.ndindex(x.shape):
        x = x.at[i, j].add(i - j)
    for i, j, k in itertools.product(range(2, 22, 2), range(3), range(3)):
        x = x.at[i, j].add(x[k, j] / 9)
    return x


def numbers(x):
    for t, (gain, k) in zip(TIMES, [(t * t, round(t * 2)) for t in TIMES], strict=True):
        x = x + t * jnp.sin(x[k]) * gain
    return x, t


def there_and_back(x):
    states, h = [], x[0]
    for v in x:
        h = jnp.tanh(h + v)
        states.append((h, v * 2))
    for state, v in reversed(states):
        h = h * state + v
    halves = [v / 2 for v in x]
    for t in reversed(range(len(x))):
        h = jnp.tanh(h + halves[t - 1])
    return h


def split(x):
    h = x[0]
    for step, batch in enumerate(jnp.split(jnp.tile(x, (2, 1)), 40)):
        h = jnp.tanh(h + batch.mean(0) * step)
    return h


def batches(x, size=1):
    for start in range(0, len(x), size):
        yield x[start : start + size], start


class Loader:
    def __init__(self, x):
        self.x, self.served = x, 0

    def __iter__(self):
        for row in self.x:
            self.served += 1
            if row[0] > -1:
                yield row


def generated(x):
    h, loader = x[0], Loader(x)
    for step, (batch, start) in enumerate(batches(x), 1):
        change = batch.mean(0) / step
        if change[0] > 0.1:
            continue
        h = jnp.tanh(h + change + start)
    for row in loader:
        h = h * 0.5 + row
    return h, step, loader.served, sum(batch.sum() for batch, _ in batches(x, 2))


def breaks_out(x):
    h = x[0]
    for step, (batch, _) in enumerate(batches(x)):
        h = h + abs(batch[0])
        if h.sum() > 60 * x[0, 0]:
            break
    else:
        step = -1
    return h, step


def iterates(x):
    while True:
        yield x
        x = jnp.cos(x)


def returns_from_an_endless_one(x):
    for guess in iterates(x):
        gap = abs(guess - jnp.cos(guess)).max()
        if gap < 1e-3:
            return guess
        if gap > 9:
            break
    return -x


def sieve(x):
    flags, marks = np.full(900, bool(x[0, 0] < 9)), np.zeros((50, 2)) * float(x[0, 0])
    for i in range(2, 31):
        if flags[i]:
            flags[i * i :: i] = False
        marks[-3 * i : 70 - 2 * i : i] = float(x[i, 0])
    return flags, marks


LEFT_EARLY = [breaks_out, returns_from_an_endless_one]
ROLLED = [mapped, sums_and_products, extremes, folded, pairs, grids, numbers, there_and_back]


@pytest.mark.parametrize("function", [*ROLLED, *LEFT_EARLY, split, generated, sieve])
def test_it_is_rolled(function, monkeypatch):
    finished, sizes = dy2st.ir.passes.finished, []

    def watched(jaxpr, *use):
        sizes.append(len(list(dy2st.ir.jaxprs.equations(dy2st.ir.jaxprs.without_dead_code(jaxpr)))))
        return finished(jaxpr, *use)

    monkeypatch.setattr(dy2st.ir.passes, "finished", watched)
    check_compiles(lambda static: [*map(static(function), map(jnp.asarray, INPUTS))], rtol=1e-4)
    assert max(sizes) < 300


def grows(x):
    todo = [*range(40)]
    for k in todo:
        x = x.at[k % 40].add(1)
        if k == 39:
            todo.append(40)
    return x, len(todo)


def grows_in_a_wrapper(x):
    todo, total = [v for v in x], 0
    for k, v in enumerate(todo):
        total = total + v
        if k == 39:
            todo.append(v * 2)
    return total, k


def changes_a_later_item(x):
    rows = [v for v in x]
    for v in rows:
        rows[-1] = rows[-1] + v
    for t in range(1, 40):
        rows[0] = jnp.tanh(rows[t - 1] + rows[0])
    return rows[0], rows[-1]


def asks_for_identity(x):
    points, total = [(v[0], v[1]) for v in x[:32]], 0
    for p in points:
        total = total + (p[0] if p is points[3] else p[1])
    for i in range(40):
        total = total + (x[i, 0] if i is len(x[0]) else 1)
    return total


def needs_python_values(x):
    best = min(range(40), key=lambda i: abs(TIMES[i] - 0.5))
    return x[:best], x[: sum(map(int, [1.5] * 39))], [*itertools.accumulate(range(40))][-1]


def makes_one_item_too_many(x):
    made = []
    pairs = zip(map(lambda v: made.append(1) or v, x), range(35), strict=False)
    return sum(v * k for v, k in pairs), len(made)


def ends_a_map(x):
    def first_few(i):
        return x[i] * next(iter([2] * (i < 5)))

    return list(map(first_few, range(40)))


def goes_on_with_an_iterator(x):
    rows, total = map(jnp.sin, x), 0
    for k, v in zip(range(3), rows, strict=False):
        total = total + v * k
    source = batches(x)
    for batch, start in source:
        total = total + batch[0] * (start == 0 and next(source)[1])
    return total, next(rows), next(source, None)


def leaves_a_generator(x):
    for batch, start in batches(x):
        if batch.sum() > 2:
            return start
    return -1


def leaves_when_python_knows(x):
    def numbered():
        for i in itertools.count():
            if i > 30:
                return "dropped"
            yield i

    for step, guess in enumerate(iterates(x)):  # noqa: B007
        if step == 20:
            break
    for batch, start in batches(x):  # noqa: B007
        if start == 25:
            break
    for i in numbered():
        for j in numbered():
            if j > i:
                break
            if i == 3:
                return x[:step], guess, x[:start], batch, x[:j]


def takes_a_step_from_an_array(x):
    found = []
    for row in x[:4]:
        marks = np.zeros(12, np.uint8)
        marks[1 :: int(row[0] > 0) + 2] = 7
        found.append(marks)
    try:
        marks[20 :: int(row[0] > 0) + 2] = 300
    except OverflowError:
        return found


def searches_an_iterator(x):
    rest, log = iter("abcde"), []
    numbers = (log.append(i) or i for i in itertools.count())
    is_there = x[2, 0] in (v[0] for v in x[:5])
    return all(c in rest for c in "ac"), [*rest], 3 in numbers, log, is_there


def makes_a_table_of_constants(x):
    is_prime = np.arange(40) > 1
    for i in range(2, 40):
        is_prime[2 * i :: i] = False
    return x.reshape(int(is_prime.sum()), -1)


def raises_in_a_generator(x):
    box = Box(total=0.0)
    try:
        for batch, start in batches(x):
            box.total += batch.sum()
            if box.total > 3:
                raise KeyError(start)
    except KeyError:
        return box.total
    return -box.total


def prints_in_order(x):
    def noisy():
        for i in range(20):
            print("make", i)
            yield x[i]
        print("done")

    for v in noisy():
        print("use", v[0] > 0)


def skips_a_row_paired_with_itself(x):
    pairs = itertools.product(x[:7], repeat=2)
    return sum(1 / jnp.linalg.norm(p - q) for p, q in pairs if p is not q)


def has_a_key_that_reads_the_generator(x):
    box = Box()

    def epochs():
        for epoch in range(20):
            box.loss = x[epoch, 0]
            yield epoch

    return min(epochs(), key=lambda _: box.loss), max((e for e in epochs()), key=lambda _: box.loss)


def adds_up_one_buffer(x):
    w = np.zeros(2)

    def step(_):
        return np.add(w, 0.05, out=w)

    steps = (step(i) for i in range(4))
    return sum(steps), sum(map(step, range(40))), math.prod(step(i) for i in range(20))


def pops_from_a_set(x):
    todo, taken = set(range(1, 30)), []
    for _ in range(5):
        taken.append(todo.pop())
    while todo:
        taken.append(todo.pop())
    return taken


def shares_an_iterator_with_a_wrapper(x):
    items, source, total = map(abs, x), batches(x), 0
    rest, extra = itertools.chain(items), itertools.islice(source, 2)
    for v in items:
        total = total + v * next(rest)
    for _, start in source:
        total = total + start * next(extra, (0, 2))[1]
    return total


def stops_in_a_generator(x):
    def rows():
        for i in range(40):
            if i == 20:
                raise StopIteration
            yield x[i]

    try:
        for _ in rows():
            pass
    except RuntimeError as error:
        return str(error)


def asks_for_types(x):
    made = map(abs, x), itertools.product(range(8), range(8)), enumerate(x), reversed(range(3))
    return [(type(one).__name__, isinstance(one, map)) for one in made]


def assigns_in_a_lambda(x):
    last = -1.0
    return (lambda a: ([(last := v * 2) for v in a], last))(x[:3])[1], last


def writes_to_a_memoryview(x):
    view = memoryview(raw := bytearray(1))
    for _ in range(5):
        view[0] += 1
    return raw[0]


@pytest.mark.parametrize(
    "function",
    [
        skips_a_row_paired_with_itself,
        has_a_key_that_reads_the_generator,
        adds_up_one_buffer,
        pops_from_a_set,
        shares_an_iterator_with_a_wrapper,
        stops_in_a_generator,
        asks_for_types,
        assigns_in_a_lambda,
        writes_to_a_memoryview,
        grows,
        grows_in_a_wrapper,
        changes_a_later_item,
        asks_for_identity,
        needs_python_values,
        makes_one_item_too_many,
        ends_a_map,
        goes_on_with_an_iterator,
        leaves_a_generator,
        searches_an_iterator,
        makes_a_table_of_constants,
        leaves_when_python_knows,
        takes_a_step_from_an_array,
        raises_in_a_generator,
        prints_in_order,
    ],
)
def test_it_keeps_its_meaning(function):
    check_compiles(lambda static: [*map(static(function), map(jnp.asarray, INPUTS))], rtol=1e-4)


def leaves_out_the_best_row(x):
    points = [*x[:4]]
    best = max(points, key=lambda p: p[0])
    return len([p for p in points if p is not best])


def leaves_out_the_best_tuple(x):
    items = [(i, i * 0.5) for i in range(40)]
    best = max(items, key=lambda item: x[item[0], 0])
    return sum(item[1] for item in items if item is not best)


def lets_an_array_end_a_map(x):
    def until_large(v):
        if v[0] > 0.5:
            raise StopIteration
        return v

    return list(map(until_large, x)), list(map(until_large, x[:12]))


def writes_through_nditer(x):
    for item in np.nditer(a := np.zeros(3), op_flags=["readwrite"]):
        item[...] = 2
    return a


def writes_through_frombuffer(x):
    np.frombuffer(raw := bytearray(3), np.uint8)[0] = 1
    return bytes(raw)


@pytest.mark.parametrize(
    "function",
    [
        leaves_out_the_best_row,
        leaves_out_the_best_tuple,
        lets_an_array_end_a_map,
        writes_through_nditer,
        writes_through_frombuffer,
    ],
)
def test_what_python_must_do(function):
    check_falls_back(lambda static: [*map(static(function), map(jnp.asarray, INPUTS))])


@pytest.mark.parametrize("function", [extremes, pairs, numbers, generated])
def test_on_numpy_arrays(function):
    check_agrees(lambda static: [*map(static(function), INPUTS)], rtol=1e-4)


def test_a_generators_own_stop_iteration():
    def empty(x):
        for v in x:
            yield v * next(iter(()))

    def f(x):
        for v in empty(x):
            x = x + v

    check_agrees(lambda static: outcome(static(f), jnp.ones(40)))


@pytest.mark.parametrize("step", [3, 50, 2**40, 0, -2])
def test_any_step_of_a_slice(step):
    def f(marks, steps):
        marks[-7 : 9 : steps[0]] = 1
        return marks

    check_agrees(lambda static: outcome(static(f), np.zeros(12), np.array([step])))


@pytest.mark.parametrize(
    "function", [lambda s: [*s], lambda s: s.pop(), lambda s: s.add(2) or [*s]]
)
def test_the_order_of_a_set_that_has_lost_members(function):
    def scenario(static):
        members = set(range(10))
        for member in (0, 2, 3, 4, 5, 6, 7):
            members.discard(member)
        return static(function)(members), [*members]

    check_agrees(scenario)


def test_the_callers_list_may_change_between_calls():
    def scenario(static):
        f = static(lambda x, gains: functools.reduce(lambda h, g: jnp.sin(h) * g, gains, x))
        lists = [TIMES, TIMES[::-1], [*map(jnp.float32, TIMES)], [1, *TIMES]]
        return [f(jnp.ones(2), gains) for gains in lists]

    check_compiles(scenario)


def test_an_item_that_is_passed_over_gives_no_nan():
    def loss(x):
        total = 0.0
        for v, root in zip(x, [jnp.sqrt(v) for v in x], strict=True):
            if v > 0:
                total += root
        return total

    def scenario(static):
        x, f = jnp.arange(32.0), static(loss)
        return f(x), jax.grad(f)(x), static(jax.grad(loss))(x)

    check_compiles(scenario)


def test_a_sum_of_a_list_is_rolled_under_grad():
    gradient = jax.grad(lambda w, x: sum([jnp.sin(v @ w) for v in x]))
    check_compiles(lambda static: static(gradient)(jnp.ones(3), jnp.asarray(INPUTS[0])), rtol=1e-4)
    assert len(primitives(dy2st.to_static(gradient), jnp.ones(3), jnp.ones((400, 3)))) < 200


def test_each_trip_appends_an_iterator_of_its_own():
    def collect(x, sizes):
        kept = []
        for i in range(100):
            x = x + i
            kept.append(reversed(sizes))
        return x, [list(iterator) for iterator in kept[:3]]

    check_compiles(lambda static: static(collect)(jnp.ones(2), [1, 2]))


def test_equal_ranges_stay_apart_after_a_branch():
    def start(x):
        span = range(0, 0) if x > 0 else range(3, 3)
        return span.start

    check_agrees(lambda static: [static(start)(jnp.array(x)) for x in (1, -1)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int64, bool])
def test_a_loop_over_tolist_is_rolled_and_its_items_are_pythons(dtype):
    def rising(x):
        items = x.tolist()
        return [(a, b * 300) for a, b in zip(items, items[1:], strict=False) if a < b], items[-1]

    static, sizes = dy2st.to_static(rising, full_graph=True), []
    for length in (20, 60):
        x = (np.arange(length) * 7 % 5).astype(dtype)
        assert_same(rising(x), static(x))
        sizes.append(len(primitives(dy2st.to_static(rising, full_graph=True), x)))
    assert sizes[1] < 1.2 * sizes[0]
