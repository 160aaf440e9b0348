"""Idioms that people use in models, each against eager mode."""

import abc
import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from tests.modes import Box, check_compiles, compiles, each, falls_back, primitives

V = jnp.array([3.0, -1.0, 2.0])
REGISTRY = {"relu": jax.nn.relu, "half": lambda v: v / 2 if v.sum() > 0 else v}


@compiles
def test_updating_a_dict_while_going_through_it(static):
    @static
    def f(params):
        for name, value in params.items():
            if value.sum() < 0:
                params[name] = -value
        return max(params, key=lambda k: params[k].sum()), sorted(params), sum(params.values())

    params = {"b": -V, "a": V * 2, "c": V}
    return f(params), params


@compiles
def test_functools_itertools_and_operator(static):
    @static
    def f(x):
        layers = [REGISTRY[name] for name in "relu half".split()]
        y = functools.reduce(lambda v, g: g(v), layers, x)
        running = list(itertools.accumulate(y, operator.add))
        pairs = [a * b for a, b in itertools.pairwise(running)]
        flat = list(itertools.chain.from_iterable(zip(*[(a, -a) for a in pairs])))
        report = functools.partial(print, "y", sep=":")
        report(f"{y[0]:.1f}")
        return flat, list(map(abs, x)), heapq.nsmallest(2, [4, 1, 3]), math.prod(x.shape)

    return f(V), f(-V)


@compiles
def test_decorator_class_and_lambda_defined_inside(static):
    @static
    def f(x):
        def counted(g):
            @functools.wraps(g)
            def wrapper(*args, **kwargs):
                wrapper.calls += 1
                return g(*args, **kwargs)

            wrapper.calls = 0
            return wrapper

        class Acc:
            scale = 2

            def __init__(self):
                self.total = 0.0

            @counted
            def add(self, v, *, sign=1):
                if v > 0:
                    self.total += sign * v * self.scale

        acc = Acc()
        for v in x:
            acc.add(v, sign=-1)
        return acc.total, Acc.add.calls, Acc.add.__name__

    return f(V), f(-V)


@compiles
def test_abstract_bases_namedtuples_and_frozen_dataclasses(static):
    class State(typing.NamedTuple):
        x: jax.Array
        n: int = 0

        def step(self):
            return self._replace(x=self.x / 2, n=self.n + 1)

    @dataclasses.dataclass(frozen=True)
    class Config:
        limit: float = 1.0
        history: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            object.__setattr__(self, "double", self.limit * 2)

    class Solver(abc.ABC):
        def __new__(cls, *args):
            return super().__new__(cls)

        @abc.abstractmethod
        def done(self, state): ...

        def solve(self, state):
            while not self.done(state):
                state = state.step()
            return state

    class Small(Solver):
        def __init__(self, config):
            self.config = config

        def done(self, state):
            return state.x.max() < self.config.double

    f = static(lambda x, limit: Small(Config(limit)).solve(State(x))._asdict())
    return [f(V * 9, limit) for limit in (1.0, 0.1, 0.3, 50.0)]


@compiles
def test_copies_are_independent(static):
    box = Box(layers=[{"w": V}], data=np.ones(2, np.float32))

    @static
    def f(x):
        twin, shallow = copy.deepcopy(box), copy.copy(box)
        if x > 0:
            twin.layers[0]["w"] *= 2
            twin.data[0] = 5
            shallow.layers[0]["w"] += 1
        return twin, shallow.layers is box.layers

    return each(f, 1.0, -1.0), box


@compiles
def test_numpy_inputs_to_jax_code(static):
    @static
    def f(batch, w):
        batch = jax.tree.map(jnp.asarray, batch) | jax.tree.map(lambda a: a * 2, {"z": batch["x"]})
        y = batch["z"] @ w + w[batch["y"]].sum()
        return y if y.mean() > 0 else -y, jnp.zeros(int(np.prod(w.shape)))

    batch = {"x": np.ones((2, 3), np.float32), "y": np.array([0, 2], np.int32)}
    return f(batch, V), f(batch, -V)


@compiles
def test_mutable_defaults_and_keyword_dicts(static):
    def remember(x, seen=[], **options):
        seen.append(x)
        if x > 0:
            options["gain"] = options["gain"] * 2
        return options["gain"] * len(seen)

    return each(static(lambda x: remember(x, **{"gain": x})), 1.0, -1.0, 2.0)


@compiles
def test_counter_and_chainmap(static):
    counts, defaults = collections.Counter(), collections.ChainMap({"a": 1.0}, {"b": 2.0})

    @static
    def f(x):
        counts["calls"] += 1
        counts.update(["x", "x"])
        return x * defaults["b"] + defaults.get("c", 0)

    first = f(V)
    defaults["b"] = 5.0
    return first, f(V), dict(counts)


@compiles
def test_indexing_python_containers_by_arrays(static):
    names, rates = {0: "zero", 1: "one"}, (0.5, 0.25)

    @static
    def f(k):
        buckets = [jnp.zeros(()), jnp.zeros(())]
        buckets[k] += rates[k]
        print(names[int(k)], "ab"[k])
        return buckets

    return each(f, 0, 1, -1, 2)


@compiles
def test_conditional_expressions_in_comprehensions_and_arguments(static):
    @static
    def f(x, table):
        clipped = {k: v if v < x else x for k, v in table.items() if k != "skip"}
        grid = [[i * x if i > j else j for j in range(3)] for i in range(20)]
        total = sum(v for row in grid for v in row)
        return clipped, total, (best := max(clipped.values())) and best * 2

    return [f(jnp.array(v), {"a": V[0], "skip": None, "b": V[1]}) for v in (0.0, 5.0)]


@compiles
def test_in_place_operators_on_aliases(static):
    @static
    def f(x):
        a = b = [x]
        c = d = x
        t = u = (x,)
        a += [x * 2]
        c += 1
        t += (x,)
        a *= 2
        table = {"k": x}
        other = table
        table |= {"j": c}
        return b, d, u, other

    return f(V[0])


@compiles
def test_imports_inside(static):
    @static
    def f(x):
        import math as m

        from tests.runtime.test_everyday_code import REGISTRY as table

        return table["half"](x) * m.pi

    old = REGISTRY["half"]
    first = f(V)
    REGISTRY["half"] = jnp.exp
    second = f(V)
    REGISTRY["half"] = old
    return first, second


@compiles
def test_generator_methods_and_yield_from(static):
    class Tree(Box):
        def leaves(self):
            yield self.value if self.value > 0 else -self.value
            for child in self.children:
                yield from child.leaves()

    leaf = Tree(value=V[1], children=())
    tree = Tree(value=V[0], children=[leaf, Tree(value=V[2], children=[leaf])])

    @static
    def f(x):
        first, *rest = tree.leaves()
        return first * x, rest, next((v for v in rest), None), any(v > x for v in tree.leaves())

    return each(f, 1.0, 9.0)


@compiles
def test_long_loop_with_index_branches_keys_and_attribute_state(static):
    box = Box(h=jnp.zeros(3), cache=jnp.zeros((40, 3)), t=0)

    @static
    def f(key):
        loss = 0.0
        for t in range(40):
            box.h = jnp.tanh(box.h + jax.random.normal(jax.random.fold_in(key, t), (3,)))
            box.cache = box.cache.at[t].add(box.h).at[t + 39, 0].set(1.0).at[-t].add(2.0)
            if t > 0 and t % 4 == 0:
                loss += box.h.sum() / t
            elif t in (1, 2):
                continue
            box.t += 1
        return loss

    return f(jax.random.key(0)), f(jax.random.key(1)), box, isinstance(box.t, int)


@compiles
def test_half_precision_and_unsigned_values_meet_python_numbers(static):
    @static
    def f(x, n):
        scale = 1
        while n < 200:
            n, scale = n * 2, scale * 0.5
            x = x * scale
        return x, n, x + (1 if n > 220 else 0.5)

    return f(V.astype(jnp.bfloat16), jnp.uint8(7))


@compiles
def test_optional_state_that_is_made_on_the_first_call(static):
    class Ema(Box):
        def __call__(self, x):
            if not hasattr(self, "mean"):
                self.mean = x
            elif self.best is None or x > self.best:
                self.best = x
            self.mean = 0.5 * self.mean + 0.5 * x
            return self.mean, self.best

    return each(static(Ema(best=None)), 1.0, 3.0, 2.0, 5.0)


@compiles
def test_returned_closure_keeps_working(static):
    @static
    def f(x):
        total = x * 2

        def add(v):
            nonlocal total
            total = total + v if v > 0 else total
            return total

        return add

    return each(f(V[0]), 1.0, -1.0, 2.0)


@compiles
def test_sorting_by_array_values(static):
    return static(lambda x: sorted(x))(V)


@compiles
def test_data_dependent_slice(static):
    return each(static(lambda n: V[:n]), 1, 2)


@falls_back
def test_array_subclass_that_changes_in_place(static):
    table = np.ma.masked_array([1.0, 2.0])
    f = static(lambda x: x * float(table.sum()))
    first = f(V)
    table[0] = 9
    return first, f(V)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "bool", "float32"])
def test_division_by_a_power_of_two(dtype):
    def f(x):
        arrays = [(x % n, x // n) for n in (1, 2, 6, 64, -2)[: 5 if x.dtype.kind != "u" else 4]]
        weak = jnp.asarray(-7) if x[0] else jnp.asarray(9)
        return arrays, int(x[0]) % 4, int(x[0]) // 4, (weak % 2 + x, weak // 2 + x)

    x = jnp.array([-127, -128, -5, -1, 0, 1, 127]).astype(dtype)
    check_compiles(lambda static: static(f)(x[2:] if dtype != "uint32" else x[4:]))
    check_compiles(lambda static: static(lambda x: (x % 8, x // 8))(x))
    is_integer = "int" in dtype
    assert ("rem" in primitives(dy2st.to_static(lambda x: x % 8), x)) != is_integer


@pytest.mark.parametrize("make", [np.array, jnp.array])
def test_an_option_that_is_off_rules_out_its_arm(make):
    def f(x, verbose=False):
        if x.sum() > 0 and verbose:
            input()
        if not (x.sum() > 0 or not verbose):
            input()
        return x * 2

    check_compiles(lambda static: [static(f)(make([v, 1.0])) for v in (1.0, -3.0)])


def test_a_numpy_scalar_is_compared_with_none_or_text_without_the_host():
    def f(x, low=None, method="auto"):
        return [x[0] == low, low != x[0], x[1] == method, x[1] != method]

    static = dy2st.to_static(f, full_graph=True)
    for x in (np.array([0.0, np.nan]), np.array([1, 2]), np.array([True, False])):
        assert [(type(v), v) for v in static(x)] == [(type(v), v) for v in f(x)]
    assert "on the host" not in static.explain()
