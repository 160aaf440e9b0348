import dataclasses
import enum

import jax
import jax.numpy as jnp

import dy2st
from tests.modes import Box, compiles, each, falls_back, primitives


def test_array_branch_is_one_cond_and_python_branch_is_none():
    @dy2st.to_static
    def f(x, flag):
        if flag:
            x = x + 1
        if x.sum() > 0:
            return jnp.tanh(x @ x)
        return jnp.exp(x @ x)

    assert primitives(f, jnp.ones((9, 9)), True).count("cond") == 1


@compiles
def test_values_that_cannot_be_one_array(static):
    class Mode(enum.Enum):
        UP = 1
        DOWN = 2

    @static
    def f(x):
        found = x if x > 1 else None
        label = "big" if x > 5 else "small"
        mode = Mode.UP if x > 0 else Mode.DOWN
        act = jnp.tanh if x > 2 else (lambda v: v * 3)
        y = act(x) + (found if found is not None else -1) + mode.value + len(label)
        return y, found, label.upper(), mode.name, x[None] if x > 3 else x

    return each(f, -1.0, 1.5, 2.5, 4.0, 7.0)


@compiles
def test_write_through_a_chosen_object(static):
    a, b = Box(hits=jnp.array(0), log={"last": 0.0}), Box(hits=jnp.array(10), log={"last": 0.0})

    @static
    def f(x):
        target = a if x > 0 else b
        target.hits += 1
        target.log["last"] = x
        return a.hits - b.hits, target is a

    return each(f, 1.0, -2.0, 3.0), a, b


@compiles
def test_attribute_and_key_made_on_one_path(static):
    box, stats = Box(), {"n": jnp.array(0)}

    @static
    def f(x):
        stats["n"] += 1
        if x > 0:
            box.seen = x
            stats["positive"] = x
        return hasattr(box, "seen"), getattr(box, "seen", -1.0), "positive" in stats

    return [(each(f, value), dict(vars(box)), dict(stats)) for value in (-1.0, 2.0, -3.0, 4.0)]


@compiles
def test_objects_made_in_branches_keep_their_sharing(static):
    @dataclasses.dataclass
    class Pair:
        left: object
        right: object

    @static
    def f(x):
        if x > 0:
            cell = [x]
            pair = Pair(cell, cell)
        else:
            cell = [-x * 2]
            pair = Pair(cell, cell)
        pair.left[0] += 1
        return pair.right[0], pair, pair.left is pair.right

    return each(f, 1.0, -2.0)


@falls_back
def test_write_to_what_may_be_the_callers_list(static):
    @static
    def f(x, given):
        chosen = given if x > 0 else [x]
        chosen[0] = chosen[0] + 1
        return chosen[0]

    given = [jnp.array(5.0)]
    return [f(jnp.array(v), given) for v in (1.0, -1.0)], given


@compiles
def test_closure_made_in_a_branch(static):
    @static
    def f(x):
        def scaled(by):
            return lambda v: v * by

        g = scaled(x * 2) if x > 0 else scaled(x - 1)
        return g(3.0)

    return each(f, 1.0, -1.0)


@compiles
def test_python_value_stays_exact_on_the_path_that_goes_on(static):
    @static
    def f(x):
        size = 2
        if x[0] > 0:
            size = 3
            return x[:size].sum()
        return x[:size].sum()

    return each(f, [1.0, 2.0, 4.0], [-1.0, 2.0, 4.0])


@compiles
def test_numbers_that_depend_on_arrays_keep_python_arithmetic(static):
    @static
    def f(x):
        n, flag = int(x), bool(x > 0)
        return flag + flag, ~n, -flag, n // 2, n % 3, 2**n, 7 / n, isinstance(n, int), [5, 6, 7][n]

    return each(f, 2.5, -1.0, 0.0, 3.0)


@compiles
def test_truth_of_a_vector_is_the_eager_error(static):
    @static
    def f(x):
        return x if x > 0 else -x

    return each(f, [1.0, 2.0])


@compiles
def test_many_guard_clauses(static):
    @static
    def f(x):
        for limit in [float(n) for n in range(40)]:
            if x < limit:
                return x * limit
        return x

    return each(f, -1.0, 10.5, 33.5, 99.0)


@compiles
def test_match_with_arrays_inside_patterns(static):
    @static
    def f(a, b):
        match {"pair": (a, b)}:
            case {"pair": (0, other)} | {"pair": (other, 0)}:
                return other * 10
            case {"pair": [x, y]} if x > y:
                return x - y
            case {**rest}:
                return rest["pair"][0] + 100

    return each(f, (0, 4), (3, 0), (5, 2), (2, 5))


@compiles
def test_random_keys_cross_branches_and_loops(static):
    @static
    def f(x, key):
        while x < 5:
            if x > 2:
                key = jax.random.fold_in(key, 1)
            key, sub = jax.random.split(key)
            x = x + jax.random.uniform(sub)
        return x

    return f(jnp.array(0.0), jax.random.key(0))


def test_small_branches_are_selects_unless_a_long_loop_is_unrolled_around_them():
    @dy2st.to_static(full_graph=True)
    def f(x, items):
        for item in items:
            x = x - item if x > 0 else x + 2 * item
        return x

    x, items = jnp.array(1), dict.fromkeys(range(40))
    assert "cond" not in primitives(f, x, range(4))
    assert primitives(f, x, items).count("cond") == 40
    assert f(x, items) == f.__wrapped__(x, items)
