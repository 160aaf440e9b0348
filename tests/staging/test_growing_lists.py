import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import (
    Box,
    assert_same,
    check_compiles,
    check_falls_back,
    compiles,
    each,
    falls_back,
)


def countdown(n):
    seen = []
    while n > 0:
        seen.append(n)
        n = n - 1
    return seen


def test_lengths_up_to_ten_thousand_build_a_handful_of_programs():
    f = dy2st.to_static(lambda n: jnp.array(countdown(n)), full_graph=True)
    for n in (1, 64, 65, 0, 700, 10_000, 3):
        assert f(jnp.array(n)).tolist() == list(range(n, 0, -1))
    assert f.trace_count == 4


@compiles
def test_growth_repeats_no_effect(static):
    box = Box(calls=0, history=["start"])

    @static
    def f(n):
        box.calls += 1
        print("begin")
        try:
            while n > 0:
                box.history.append(n * 2)
                if n % 30 == 0:
                    print(int(n))
                n = n - 1
        except Exception:
            print("caught")
        finally:
            print("end")

    each(f, 3, 100, 0)
    return box


@compiles
def test_length_indexing_iteration_and_pop(static):
    @static
    def f(n, k):
        chain = [n]
        while chain[-1] != 1 and len(chain) < 20:
            chain.append(chain[-1] // 2 if chain[-1] % 2 == 0 else 3 * chain[-1] + 1)
        total = 0
        for position, value in enumerate(chain):
            total += position * value
        last = chain.pop()
        print(chain)
        return total, last, chain[k] if chain else -1, chain

    return each(f, (6, 2), (1, 0), (27, -1), (4, 5))


@compiles
def test_appends_under_conditions(static):
    @static
    def f(rows):
        kept, places = [], []
        for i, row in enumerate(rows):
            if row.sum() > 0:
                kept.append(row)
                places += [i]
        return (
            places,
            [row[0] for row in rows if row[0] > 1],
            jnp.concatenate(kept),
            jnp.stack(kept),
        )

    long = [[(-1.0) ** n * n, 0.5] for n in range(40)]
    return each(f, [[1.0, 2.0], [-4.0, 1.0], [3.0, 0.0]], [[-1.0, 0.0]] * 3, long)


@compiles
def test_gradient_flows_through_the_list(static):
    @static
    def halves(x):
        trail = []
        while x > 1:
            x = x / 2
            trail.append(x * x)
        return jnp.stack(trail), trail

    def loss(x):
        stacked, trail = halves(x)
        return stacked.sum() + trail[0]

    return each(jax.grad(loss), 9.0, 3.0)


@compiles
def test_the_callers_own_list_grows_and_is_read(static):
    @static
    def f(tokens, stop):
        while tokens[-1] != stop and len(tokens) < 90:
            tokens.append((tokens[-1] * 3 + tokens[-2]) % 101)
        total = 0
        for token in tokens:
            total += token
        return tokens[0], total, jnp.array(tokens), tokens.pop()

    lists = [[1, jnp.array(2)], [jnp.array(7), jnp.array(5)], [1, jnp.array(3)]]
    return [f(tokens, jnp.array(stop)) for tokens, stop in zip(lists, (17, 5, -1))], lists


@pytest.mark.parametrize(
    "use",
    [
        lambda seen: (
            seen[1:],
            seen[-2:],
            seen[:-1],
            seen[5:2],
            seen[::-1],
            seen[: len(seen) // 2],
        ),
        lambda seen: (["start"] + seen, seen + [0], list(seen), seen.copy()),
        lambda seen: (sum(seen), any(seen), all(seen), 2 in seen, 0 not in seen),
        lambda seen: (max(seen), min(seen), sum([item > 1 for item in seen], 10)),
        lambda seen: (np.array(seen), np.array([int(item) for item in seen])),
        lambda seen: (jnp.array(seen, float), jnp.asarray(seen, dtype=jnp.int8)),
        lambda seen: jnp.stack([jnp.arange(6).reshape(2, 3) * item for item in seen], axis=1),
        lambda seen: jnp.concatenate([jnp.arange(6).reshape(2, 3) * item for item in seen], -1),
        lambda seen: np.stack([jnp.arange(2) * item for item in seen], -1),
    ],
)
def test_other_uses_of_a_grown_list(use):
    check_compiles(lambda static: each(static(lambda n: use(countdown(n))), 0, 1, 4))


@compiles
def test_assigning_to_an_item(static):
    @static
    def f(n, k):
        seen = countdown(n)
        seen[k] = 9
        return seen

    return each(f, (3, -1), (3, 0), (2, 2))


@compiles
def test_tuples_as_items(static):
    Step = collections.namedtuple("Step", "number sizes")

    @static
    def f(x):
        history, work, visits = [], [(x[0], 0)], 0
        while x.max() > 1:
            x = x / 2
            history.append(Step(len(history), (x, x.sum())))
        while work:
            size, depth = work.pop()
            visits += 1
            if size > 1 and depth < 3:
                work += [(size / 2, depth + 1), (size / 3, depth + 1)]
        return history, history[-2:], [step.sizes[1] for step in history], visits

    return each(f, [9.0, 3.0], [0.5, 0.5], [2.0**80, 1.0])


def test_earlier_items_keep_their_types():
    def f(x):
        trail = [2**40 + 1, 0]
        while x > 1:
            trail.append(x := x / 2)
        return trail

    first, second, *rest = dy2st.to_static(f, full_graph=True)(jnp.array(3.0))
    assert (first, type(second), rest) == (2**40 + 1, int, [1.5, 0.75])


@falls_back
def test_an_item_that_would_change_the_type_of_the_others(static):
    return each(static(lambda n: countdown(n.astype("int32")) + [0.5]), 3)


@compiles
def test_sorting_the_stack(static):
    return each(static(lambda n: jnp.sort(jnp.stack(countdown(n)))), 3, 5)


def test_computing_with_an_array_whose_dtype_depends_on_being_empty():
    def scenario(*counts):
        return lambda static: each(static(lambda n: jnp.array(countdown(n)).sum()), *counts)

    check_compiles(scenario(3, 5))
    check_falls_back(scenario(3, 0))


@compiles
def test_stack_times_an_array_as_long_as_the_buffer(static):
    return each(static(lambda n: jnp.stack(countdown(n)) * jnp.ones(64)), 64, 3)


def halvings(x):
    steps = [x]
    while x.max() > 1:
        x = x / 2
        steps.append(x)
    return steps


@pytest.mark.parametrize("join_axis", [0, 1])
def test_reductions_of_the_stack(join_axis):
    def scenario(static):
        @static
        def f(x):
            s = jnp.stack(halvings(x), join_axis)
            names = "sum", "prod", "mean", "var", "std", "max", "min"
            results = [getattr(s, name)(axis) for name in names for axis in (None, 0, -1)]
            return results, jnp.argmax(-s, join_axis), (s > 0).all(), jnp.any(s == 0, axis=1)

        return each(f, [9.0, 3.0], [-1.0, -2.0])

    check_compiles(scenario)


@compiles
def test_elementwise_work_on_the_stack(static):
    @static
    def f(x, n):
        s, counts = jnp.stack(halvings(x)), jnp.stack(countdown(n))
        centred = abs(s - s.mean(0)) * x + jnp.tanh(s) / 2
        return centred.T, s.shape, len(s), s[-1], s[n], counts.astype("int8").max(), 2**counts

    return each(f, ([9.0, 3.0], 2), ([0.5, 0.25], 7), ([1.0, 1.0], 0))


@compiles
def test_reductions_of_an_array_that_may_be_empty(static):
    def floats(n):
        return jnp.array([item.astype(float) / 2 for item in countdown(n)])

    uses = (lambda n: (floats(n).sum(), floats(n).mean() > 0)), lambda n: floats(n).max()
    return [each(static(use), 0, 3) for use in (*uses, lambda n: floats(n)[0])]


@compiles
def test_the_padding_of_a_stack_reaches_no_gradient(static):
    def loss(x, w):
        s = jnp.stack(halvings(x))
        return (w * jnp.log(s)).sum() + (w / s).mean() + jnp.sqrt(s).std() + s.min()

    args = jnp.array([9.0, 3.0]), jnp.array([2.0, 0.5])
    inside = static(lambda *args: jax.grad(loss, (0, 1))(*args))
    return jax.grad(static(loss), (0, 1))(*args), inside(*args)


@compiles
def test_changes_in_the_middle(static):
    @static
    def f(n, at):
        items = countdown(n)
        pairs = [(item, item * 0.5) for item in items]
        items.insert(at, n * 10)
        pairs.insert(0, (n, n * 1.5))
        pairs[-1] = pairs[0]
        items.reverse()
        del items[at]
        return items.pop(at), pairs.pop(0), items, pairs, items.count(2)

    return each(f, (5, 0), (5, -2), (5, 9), (0, 0), (64, 3), (2, 2))


@compiles
def test_queue_and_clear(static):
    @static
    def f(n):
        queue, visited = [n], []
        while queue:
            visited.append(node := queue.pop(0))
            if node > 1:
                queue.extend([node // 2, node // 3])
            if len(visited) == 7:
                visited.clear()
        return visited

    return each(f, 1, 4, 500)


@compiles
def test_extending_by_another_grown_list(static):
    @static
    def f(n, x):
        every = []
        for start in range(n):
            every += countdown(n - start)
        few, more = [v for v in x if v > 0], [v for v in x if v < 0]
        return every, few + more

    return each(f, (0, [1, -2, 3]), (3, [-1, -1, -1]), (20, [0, 0, 0]))


@compiles
def test_a_list_that_grows_by_being_rebuilt(static):
    @static
    def f(n, first):
        chain = first
        while n > 0:
            chain, n = chain + [n], n - 1
        return chain, first

    first = [jnp.array(7)]
    return [f(jnp.array(n), first) for n in (0, 2, 70)], f(jnp.array(0), first)[0] is first


@falls_back
def test_list_that_grows_while_it_is_gone_through(static):
    @static
    def f(n):
        work = countdown(n)
        for item in work:
            if item == 2:
                work.append(item * 0)
        return work

    return each(f, 3)


def padded(n):
    seen, out = countdown(n), jnp.zeros(100, int)
    for position, item in enumerate(seen):
        out = out.at[position].set(item)
    return out, len(seen)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_under_a_transformation_the_error_asks_for_a_bound(transform):
    static = dy2st.to_static(lambda n: padded(n.sum()))
    static(jnp.array(3))  # The program is cached, and still may not be used there.
    with pytest.raises(dy2st.ConversionError, match="max_list_length=1000"):
        transform(static)(jnp.array([3]))


def test_under_jit_a_bound_holds_and_overflow_is_an_error():
    jitted = jax.jit(dy2st.to_static(padded, max_list_length=100))
    for n in (0, 70, 100):
        assert_same(padded(jnp.array(n)), jitted(jnp.array(n)))
    with pytest.raises(Exception, match="grew past 100 items"):
        jax.block_until_ready(jitted(jnp.array(101)))
    with pytest.raises(dy2st.ConversionError, match="uncut-list"):
        jax.jit(dy2st.to_static(countdown, max_list_length=5))(jnp.array(3))


def test_a_bound_does_not_limit_a_plain_call():
    assert len(dy2st.to_static(countdown, max_list_length=2)(jnp.array(9))) == 9


@pytest.mark.parametrize("bound", [0, -1, 2.5, True, "9"])
def test_a_bad_bound_is_named(bound):
    with pytest.raises((TypeError, ValueError), match="max_list_length"):
        dy2st.to_static(countdown, max_list_length=bound)


def test_a_saved_model_cuts_its_lists_and_reports_overflow(tmp_path):
    def f(n):
        seen, halves = countdown(n), ["start"]
        for item in seen:
            halves.append(item / 2)
        return {"stack": jnp.array(seen), "halves": halves, "places": [i for i in range(n)]}

    spec = [dy2st.InputSpec([], "int32", "n")]
    with pytest.raises(dy2st.ConversionError, match="max_list_length"):
        dy2st.save(f, tmp_path, spec)
    dy2st.save(f, tmp_path, spec, max_list_length=20)
    model = dy2st.load(tmp_path)
    for n in map(jnp.int32, (0, 3, 20)):
        assert_same(f(n), model(n))
    assert model.run({"n": 2}, fetch=["stack"])[0].tolist() == [2, 1]
    with pytest.raises(Exception, match="grew past 20 items"):
        model(jnp.int32(21))


def test_growth_past_the_memory_limit_is_an_error(monkeypatch):
    monkeypatch.setattr(dy2st.staging.bounded_lists, "MAX_BYTES", 1000)
    with pytest.raises(dy2st.ConversionError, match="memory for a list"):
        dy2st.to_static(countdown)(jnp.array(100))


def test_a_loop_that_may_stop_early_has_room_for_all_its_trips():
    def descend(x):
        losses = []
        for _ in range(500):
            x = x * 0.98
            losses.append(x * x)
            if len(losses) > 1 and losses[-2] - losses[-1] < 1e-4:
                break
        return len(losses)

    static = dy2st.to_static(descend, full_graph=True)
    assert static(jnp.array(1.0)) == descend(jnp.array(1.0)) > 64
    assert static.trace_count == 1
