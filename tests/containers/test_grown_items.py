"""Lists and deques of records, NumPy arrays and text that a staged loop or branch fills."""

import collections
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, check_falls_back, compiles, each, outcome, primitives


@dataclasses.dataclass
class Step:
    value: object
    note: object


@compiles
def test_dicts_and_dataclasses(static):
    @static
    def halve(x):
        log, trips = [], 0
        while x > 1:
            x, trips = x / 2, trips + 1
            log.append({"trip": trips, "step": Step(x, "big" if x > 4 else None), "pair": [x, 0.5]})
        return log, [entry["step"].value for entry in log], log[-1]["step"].note if log else ""

    return each(halve, 20.0, 0.5, 9.0)


@compiles
def test_numpy_items_keep_their_types_and_widths(static):
    @static
    def walk(rows, limit):
        x, path, kept = rows[0] * 1, [], []
        while x.sum() < limit:
            x = x * 1.5
            path.append((x, x.sum(), np.float16(2), np.int64(2**40)))
        for row in rows:
            if row.sum() > limit:
                kept.append(row)
        return path, kept, np.array([p[0] for p in path])

    rows = np.array([[1 / 3, 0.1], [4.0, 5.0], [2.0, 1e-9]])
    results = [walk(rows, np.float64(limit)) for limit in (1, 3, 0)]
    first = results[0][0][0]
    first[0][0] += 1
    return results, [type(part).__name__ for part in first], (first[0][1] == 0.1 * 1.5).item()


@compiles
def test_the_callers_objects_stay_themselves(static):
    agents = [Box(score=jnp.array(s)) for s in (1.0, -2.0, 3.0)]
    found = static(lambda limit: [agent for agent in agents if agent.score > limit])
    return [[any(a is b for b in found(jnp.array(x))) for a in agents] for x in (0.0, 2.0)]


def changed_after_it_is_appended(x):
    total, log = np.zeros(2), []
    while x > 1:
        x = x / 2
        total += 1
        log.append(total)
    return log


def changed_through_the_list(x):
    log = []
    while x > 1:
        x = x / 2
        log.append({"x": x})
    log[-1]["x"] = -x
    return log


def changed_on_the_next_trip(x):
    entry, log = {"x": x}, []
    while x > 1:
        entry["x"] = x = x / 2
        entry = {"x": x}
        log.append(entry)
    return log


@pytest.mark.parametrize(
    "function", [changed_after_it_is_appended, changed_through_the_list, changed_on_the_next_trip]
)
def test_an_item_that_is_changed_in_place_falls_back(function):
    check_falls_back(lambda static: each(static(function), 9.0, 5.0))


@pytest.mark.parametrize("maxlen", [None, 3])
def test_a_deque_at_both_ends(maxlen):
    def scenario(static):
        @static
        def f(n):
            queue, taken = collections.deque([n], maxlen), []
            while n > 1:
                n = n // 2
                queue.append(n)
                if n % 2:
                    queue.appendleft(-n)
                elif n % 4:
                    taken.append(queue.popleft())
            return queue, taken, queue[-1], sum(queue), 3 in queue

        return [(list(queue), queue.maxlen, *rest) for queue, *rest in each(f, 100, 1, 27)]

    compiles(scenario)()


@compiles
def test_breadth_first_search(static):
    @static
    def hops(links, goal):
        queue, seen = collections.deque([(0, 0)]), [0]
        while queue:
            node, distance = queue.popleft()
            if node == goal:
                return distance
            for other in links[node].tolist():
                if other not in seen:
                    seen.append(other)
                    queue.append((other, distance + 1))
        return None

    links = jnp.array([[1, 2], [3, 0], [3, 4], [5, 5], [4, 4], [5, 5], [6, 6]])
    return [hops(links, jnp.array(goal)) for goal in (5, 2, 6)]


@compiles
def test_a_dict_keyed_by_staged_integers(static):
    @static
    def f(tokens):
        counts, last = collections.defaultdict(int), {(-1, 0): 0.5}
        for index, token in enumerate(tokens.tolist()):
            counts[token] += 1
            last[token, token % 2] = last.get((token - 1, 0), 0.25) + index
        del last[-1, 0]
        commonest = max(counts.items(), key=lambda item: item[1])
        return (
            dict(counts),
            last,
            commonest,
            [key for key in counts],
            sum(last.values()),
            last[2, 0],
        )

    return each(f, [1, 2, 2, 5], [3, 3, 3, 3], [2, 3, 4, 2])


@compiles
def test_a_set_finds_a_cycle(static):
    @static
    def f(x):
        seen, state = set(), int(x)
        while state not in seen:
            seen.add(state)
            state = (state * state + 1) % 101
        seen.discard(state)
        return seen, len(seen), sorted(seen)[:2]

    return each(f, 3, 50)


def test_the_order_of_such_a_set_is_pythons():
    def f(x):
        seen = set()
        for value in x.tolist():
            seen.add(value)
        return list(seen)

    check_falls_back(lambda static: each(static(f), [9, 1, 4]))


@compiles
def test_a_rolled_loop_that_appends_on_some_trips(static):
    @static
    def f(x):
        found, pairs = [], ["start"]
        for index, value in enumerate(x):
            if value > 0:
                found.append(value)
            if value < -5:
                pairs += [(index, value), (-index, value)]
        return len(found), found[3], sum(found), pairs, len([v for v in x if v % 2 == 0])

    return each(f, jnp.arange(40.0) - 9, 5 - jnp.arange(40.0))


@compiles
def test_a_rolled_loop_that_reads_what_some_trips_appended(static):
    @static
    def f(x):
        found, total = [], 0
        for value in x:
            if value > 0:
                found.append(value)
            total += len(found)
        return total

    return each(f, jnp.arange(40.0) - 9)


@compiles
def test_a_counter(static):
    @static
    def count(labels):
        counts = collections.Counter()
        for label in labels:
            counts[int(label)] += 1
        return counts.most_common(2), counts[77], counts

    return [count(jnp.arange(20) ** 2 % modulus) for modulus in (3, 5, 7)]


@compiles
def test_a_key_that_only_some_paths_have_is_set_again(static):
    @static
    def best(x):
        found = {}
        for place, key in enumerate((0, 1, 0)):
            if x[place] > 0:
                found[key] = float(x[place])
        return found

    return [best(jnp.array(x)) for x in ([1.0, 2, 3], [-1.0, 2, 3], [-1.0, -2, -3])]


def _histogram(keys, size):
    counts = [0] * size
    for key in keys:
        counts[key] += 1
    return counts, counts[keys[0]], sum(counts)


@compiles
def test_a_long_list_that_arrays_index(static):
    count = static(_histogram)
    return [outcome(count, np.arange(40) * step - 7, 100) for step in (1, 2, 3)]


def test_such_a_list_takes_no_equations_for_each_item():
    def size(items):
        return len(primitives(dy2st.to_static(lambda k: _histogram(k, items)[1]), np.arange(40)))

    assert size(500) == size(50)


def _best_sums(x):
    best = [0] * len(x)
    for i in range(2, len(x)):
        best[i] = max(best[i - 1], best[i - 2] + int(x[i]))
    return best


@compiles
def test_a_long_list_that_a_loop_fills(static):
    return static(_best_sums)(np.arange(80) % 7)


def test_that_loop_stays_rolled():
    sizes = [len(primitives(dy2st.to_static(_best_sums), np.arange(n))) for n in (80, 800)]
    assert sizes[0] == sizes[1]


@compiles
def test_such_a_list_can_still_do_all_that_a_list_can(static):
    def function(key):
        flags = [False] * 48
        flags[int(key)] = True
        return flags[::2], list(zip(flags, "ab", strict=False))

    return each(static(function), 0, 1, 48)
