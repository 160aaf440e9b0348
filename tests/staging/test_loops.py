import collections
import itertools
import math

import jax.numpy as jnp
import pytest

import dy2st
from tests.modes import Box, compiles, each, falls_back, primitives


def rnn(xs):
    h, outputs = jnp.zeros(2), []
    for x in xs:
        h = jnp.tanh(h + x)
        outputs.append(h)
    return jnp.stack(outputs)


def accumulate(xs):
    total, count, rate = 0.0, 0, 1.0
    for i in range(len(xs)):
        total += xs[i].sum() * rate
        count += 2
        rate *= 0.99
    return total / count


def windows(xs):
    return jnp.stack(
        [xs[i : i + 3].sum() * (1.0 if i % 2 else 0.5) for i in range(len(xs) - 2)], -1
    )


def counted_while(xs):
    i, h = 0, xs[0]
    while i < len(xs):
        h = h * 0.5 + xs[i]
        i += 1
    return h * i


def checked(xs):
    h, outputs = jnp.zeros(2), []
    for t, x in enumerate(xs):
        assert jnp.isfinite(x).all(), f"bad input at {t}"
        h = jnp.tanh(h + x)
        outputs.append(h)
    return jnp.stack(outputs)


@pytest.mark.parametrize("function", [rnn, accumulate, windows, counted_while, checked])
def test_graph_does_not_grow_with_the_trip_count(function):
    static = dy2st.to_static(function, full_graph=True)
    short, long = (jnp.linspace(0, 1, 2 * n).reshape(n, 2) for n in (50, 500))
    assert len(primitives(static, long)) == len(primitives(static, short))
    dy2st.assert_equivalent(static, short)


def test_nested_loops_are_not_traced_exponentially(tmp_path, load_module):
    def operations(depth):
        lines = ["def f(x):"]
        for level in range(depth):
            pad = " " * (level + 1)
            lines += [f"{pad}n{level} = 0", f"{pad}while x > n{level}:", f"{pad} n{level} += 1"]
        lines += [" " * (depth + 1) + "x = x - 1", " return x"]
        tracing = dy2st.function.tracing
        run = tracing.Tracing(
            tracing.Invocation(load_module("\n".join(lines)).f, (jnp.array(3),), {})
        )
        run.run(lambda exits: ([], None))
        return run.trace.budget.operations

    assert operations(12) < 6 * operations(6)


@compiles
def test_rolled_loop_leaves_exact_python_values(static):
    box = Box(steps=0)

    @static
    def f(x):
        big, names, kept = 1, [], 0
        for i in range(40):
            x = x * 0.5 + i
            big *= 3
            box.steps += 1
            names.append(f"step {i}")
            if i % 3 == 0:
                kept += 1
        return x, big, i, kept, names[-1], [type(v).__name__ for v in (big, i, kept, box.steps)]

    return f(jnp.ones(2)), f(jnp.ones(2)), box.steps, type(box.steps).__name__


@compiles
def test_first_trip_unlike_the_others(static):
    @static
    def f(xs):
        state, seen, weight = None, [], 0
        for t, x in enumerate(xs):
            state = x if state is None else state * 0.5 + x
            seen.append((weight, state))
            weight += 0.25
            if t > 0:
                state = state / t
        return state, seen[0], seen[-1], jnp.stack([s for _, s in seen])

    return each(f, [float(n) for n in range(30)])


@compiles
def test_rolled_appends_of_records_and_their_uses(static):
    @static
    def f(xs):
        rows, pairs = [xs[0]], []
        for x in reversed(xs):
            rows.append(x * 2)
            pairs.append({"x": x, "square": x * x})
        pairs[3]["x"] = 0.0
        back = jnp.concatenate(rows[::-1])
        return back, jnp.stack(rows, axis=1), jnp.array(rows[2:9]), pairs[3], sum(rows), rows

    return f(jnp.arange(40.0).reshape(20, 2))


@compiles
def test_index_branch_does_not_promote(static):
    @static
    def f(x):
        out = []
        for i in range(20):
            y = x.astype(jnp.int32) if i < 10 else x
            out.append(y // 2)
        return out

    return each(f, 5.5)


@compiles
def test_triangular_loops(static):
    @static
    def f(x):
        total = jnp.zeros(())
        for i in range(20):
            for j in range(i, 20):
                total += x[i] * x[j] * (j - i) + math.sqrt(j)
            for k in range(i):
                total -= x[k]
        return total, j, k

    return f(jnp.arange(20.0))


@compiles
def test_prints_in_a_rolled_loop(static):
    @static
    def f(x):
        for i in range(20):
            x = x + 1
            print("tick", end=" ")
            if i % 7 == 0:
                print(i, i / 3, f"{x:.1f}", [i])
        return x

    return each(f, 0.0)


@compiles
def test_count_and_break_with_else(static):
    @static
    def f(x):
        for n in itertools.count(1):
            for i in range(30):
                if x * i > 40:
                    break
            else:
                x = x * 2
                continue
            break
        return n, i, x

    return each(f, 0.25, 5.0)


@compiles
def test_break_in_else_leaves_the_outer_loop(static):
    @static
    def f(x):
        rounds = 0
        while x < 100:
            rounds += 1
            for _ in range(3):
                x = x * 2
                if x > 20:
                    break
            else:
                break
        return x, rounds

    return each(f, 1.0, 6.0, 200.0)


@compiles
def test_python_while_that_indexes_a_shape_and_may_break(static):
    @static
    def f(x):
        i, total = 1, 0.0
        while i < 4:
            total += x[:i].sum()
            if total > 5:
                break
            i += 1
        return total, i

    return each(f, [1.0, 1.0, 1.0], [9.0, 1.0, 1.0], [0.0, 0.0, 1.0])


@compiles
def test_loop_state_in_objects_and_deques(static):
    @static
    def f(x):
        state, window, best = Box(x=x, n=0), collections.deque([x, x], maxlen=2), None
        while state.x < 50:
            state.x, state.n = state.x + sum(window), state.n + 1
            window.append(state.x)
            if state.x % 2 == 1:
                best = state.n
        return state, list(window), best

    return each(f, 1, 2, 60)


@compiles
def test_scalar_start_becomes_a_vector(static):
    @static
    def f(xs, n):
        total = 0
        for i in range(n):
            total = total + xs[i]
        return total

    return each(f, ([[1.0, 2.0], [3.0, 4.0]], 2), ([[1.0, 2.0], [3.0, 4.0]], 0))


@compiles
def test_unbound_after_a_loop_without_trips(static):
    @static
    def f(n):
        for i in range(n):
            last = i * 2
        return last

    return each(f, 3, 0)


@falls_back
def test_iterator_used_after_an_array_stopped_it(static):
    @static
    def f(x):
        values = iter([1.0, 2.0, 3.0])
        for value in values:
            if x < value:
                break
        return sum(values)

    return each(f, 0.5, 1.5, 9.0)


@falls_back
def test_iterator_used_after_a_generator_over_it_was_stopped(static):
    @static
    def f(x):
        values = iter([1.0, 2.0, 3.0])
        return any(x < value for value in values), sum(values)

    return each(f, 0.5, 1.5, 9.0)


@compiles
def test_endless_generator_stopped_by_an_array(static):
    def doubles():
        value = 1.0
        while True:
            yield value
            value += 1

    @static
    def f(x):
        for value in doubles():
            if value > x:
                return value

    return each(f, 2.5, 0.0, 900.0)


@compiles
def test_builtins_use_up_a_generator_whose_length_an_array_decides(static):
    @static
    def f(n):
        is_prime = all(print(d) or n % d for d in range(2, n))
        pairs = sum(i * j for i in range(n) if i % 2 for j in range(i))
        nested = any(sum(k for k in range(i)) == 6 for i in range(n))
        return is_prime, pairs, nested, max(i % 4 for i in range(n)), list(-i for i in range(n))

    return each(f, 0, 4, 7, 9)


@compiles
def test_a_generator_given_to_a_function_that_only_has_a_builtins_name(static):
    @static
    def f(x, sum=next):
        return sum(print(i) or x * i for i in range(1, 4))

    return each(f, 2.0)
