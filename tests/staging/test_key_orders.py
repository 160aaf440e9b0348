"""Paths that differ only in the order of a dict's keys share one graph, and each keeps its order."""

import collections
import copy
import dataclasses
import itertools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, traverse_util
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import dy2st
from tests.modes import Box, assert_same, check_agrees, check_compiles, compiles, each, primitives

X = jnp.linspace(0.1, 0.9, 3)


def layers(count):
    return [{"w": jnp.eye(3) + n, "b": X * n, "s": X} for n in range(count)]


def loss(params):
    x = X
    for layer in params:
        x = jnp.sin(x @ layer["w"] + layer["b"])
    return (x**2).sum()


def descend(params):
    return jax.tree.map(lambda w, g: w - 0.01 * g, params, jax.grad(loss)(params))


def in_a_branch(params, trips):
    if trips:
        params = descend(params)
    return loss(params), params


def in_a_while(params, trips):
    while loss(params) > -1 and trips > 0:
        params, trips = descend(params), trips - 1
    return params


def until_a_break(params, trips):
    for step in range(50):
        if step >= trips:
            break
        params = descend(params)
    return params


def with_optax(params, trips):
    optimizer = optax.adam(0.01)
    state = optimizer.init(params)
    for _ in range(trips):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def keeping_the_best(params, trips):
    best, least = params, jnp.inf
    for step in range(50):
        if step <= trips and loss(params) < least:
            best, least = params, loss(params)
        params = descend(params)
    return best


def keeping_the_best_in_a_while(params, trips):
    best, least = params, loss(params)
    while trips > 0:
        params, trips = descend(params), trips - 1
        if loss(params) < least:
            best, least = params, loss(params)
    return best


TRAINING = [
    in_a_branch,
    in_a_while,
    until_a_break,
    with_optax,
    keeping_the_best,
    keeping_the_best_in_a_while,
]


@pytest.mark.parametrize("train", TRAINING)
def test_a_training_loop_gives_each_paths_order(train):
    def scenario(static):
        run, params = static(train), layers(2)
        return [run(params, jnp.array(trips)) for trips in (0, 2, 0, 1)], params

    check_compiles(scenario, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("train", TRAINING)
def test_the_graph_is_that_of_sorted_dicts(train):
    static = dy2st.to_static(train, full_graph=True)
    both = layers(4), jax.tree.map(jnp.asarray, layers(4))
    unsorted, in_order = (primitives(static, params, jnp.array(2)).count("sin") for params in both)
    assert unsorted == in_order <= 4 * 6


def test_the_callers_own_dicts_come_back_if_no_trip_replaced_them():
    params = layers(2)
    assert dy2st.to_static(keeping_the_best, full_graph=True)(params, jnp.array(0)) is params


def _stored(d):
    d["a"] = X
    return d


def _moved(d):
    d["w"] = d.pop("w")
    return d


def _deleted(d):
    del d["s"]
    return d


def _printed(d):
    print({"inner": d})


def _matched(d):
    match d:
        case {"s": _, **rest}:
            return rest


def _appended(d):
    seen = []
    for _ in range(20):
        seen.append(d)
        d = {**d} if X.sum() > 9 else jax.tree.map(jnp.sin, d)
    return seen


def _first(d):
    return next(iter(d))


class Bag(Box):
    pass


Pair = collections.namedtuple("Pair", "inner")
for _cls in (Bag, Pair):
    jax.tree_util.register_pytree_node(_cls, lambda bag: ([*bag.inner.values()], None), print)


USES = {
    "list": list,
    "values": lambda d: jnp.stack([*d.values()]),
    "items": lambda d: [*d.items()],
    "reversed": lambda d: [*reversed(d)],
    "copy": lambda d: d.copy(),
    "dict": dict,
    "spread": lambda d: {**d},
    "keywords": lambda d: (lambda **names: [*names])(**d),
    "or": lambda d: {"z": X} | d,
    "deepcopy": copy.deepcopy,
    "OrderedDict": collections.OrderedDict,
    "fromkeys": dict.fromkeys,
    "chain": lambda d: [*itertools.chain(d)],
    "zip": lambda d: [*zip(d, range(3), strict=True)],
    "unpack": lambda d: (lambda a, b, c: a)(*d),
    "popitem": lambda d: d.popitem(),
    "join": "".join,
    "text": lambda d: f"{d}",
    "json": lambda d: json.dumps(dict.fromkeys(d.keys())),
    "leaf": lambda d: jax.tree.map(_first, [d], is_leaf=lambda v: type(v) is dict),
    "argument": lambda d: jax.grad(lambda x, d: (x * d[_first(d)]).sum())(X, d),
    "closure": lambda d: jax.vmap(lambda x: x * d[_first(d)])(X),
    "own flatten": lambda d: jax.tree.leaves([d, Bag(inner=d)]),
    "a tuple's own flatten": lambda d: jax.tree.leaves(Pair(d)),
    "frozen": lambda d: [*FrozenDict(d)],
    "flattened": traverse_util.flatten_dict,
    "in an object": lambda d: Box(inner=d),
    **{use.__name__: use for use in (_stored, _moved, _deleted, _printed, _matched, _appended)},
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_whatever_looks_at_the_order_sees_the_true_one(use):
    def function(trips):
        d = {"s": X, "w": X + 1, "b": X + 2}
        if trips:
            d = jax.tree.map(jnp.negative, d)
        return use(d)

    check_agrees(lambda static: each(static(function), 0, 1))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("orders", [("swb", "bsw", "wsb"), ("bsw", "swb")], ids=" ".join)
def test_whatever_looks_at_the_order_of_a_callers_dict_sees_that_of_each_call(use, orders):
    def function(d):
        return jax.tree.map(jnp.negative, d), use(d)

    def scenario(static):
        run = static(function)
        return [run({key: X + ord(key) for key in order}) for order in orders]

    check_agrees(scenario)


@pytest.mark.parametrize("train", TRAINING)
def test_a_training_loop_follows_the_order_of_each_calls_dicts(train):
    def scenario(static):
        run, first = static(train), layers(1)
        second = [{key: layer[key] for key in "swb"} for layer in first]
        return [run(params, jnp.array(trips)) for params in (first, second) for trips in (0, 1)]

    check_compiles(scenario, rtol=1e-3, atol=1e-4)


def many_steps(params):
    for _ in range(20):
        params = descend(params)
    return params


def optax_step(params):
    optimizer = optax.sgd(0.1)
    updates, _ = optimizer.update(jax.grad(loss)(params), optimizer.init(params), params)
    return optax.apply_updates(params, updates)


@pytest.mark.parametrize("step", [descend, many_steps, optax_step])
def test_a_step_takes_the_sorted_dicts_that_it_returns_without_another_trace(step):
    check_compiles(lambda static: (run := static(step))(run(layers(2))), rtol=1e-3, atol=1e-4)
    run = dy2st.to_static(step, full_graph=True)
    run(run(run(layers(2))))
    assert run.trace_count == 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    params: list


@pytest.mark.parametrize("holder", [Registered, collections.namedtuple("Named", "params")])
def test_a_record_that_jax_takes_apart_itself_needs_no_order(holder):
    run = dy2st.to_static(lambda state: jax.tree.map(jnp.sin, state), full_graph=True)
    run(run(holder(layers(2))))
    assert run.trace_count == 1


@compiles
def test_reading_and_replacing_items_needs_no_order(static):
    def function(trips):
        d = {"w": X, "b": X + 1}
        for _ in range(trips):
            d["w"] = d["w"] + len(d) + ("b" in d) + bool(d) + d.get("c", 2)
            d = jax.tree.map(jnp.sin, d)
        return d

    return each(static(function), 0, 3)


@compiles
def test_dicts_that_swap_or_are_stored_keep_their_orders(static):
    model = Box(params={"w": X, "b": X})

    def function(trips):
        a, b = {2: X, 1: X, 3: X}, {3: -X, 1: -X, 2: -X}
        for _ in range(trips):
            a, b = b, a
            model.params = jax.tree.map(jnp.sin, model.params)
        return a, b

    run = static(function)
    return [(run(jnp.array(trips)), [*model.params]) for trips in (0, 1, 2)]


@compiles
def test_a_rolled_loop_still_runs_under_a_callers_jit(static):
    def function(x):
        a, b = {"w": x, "b": x}, {"b": -x, "w": -x}
        for _ in range(41):
            a, b = b, a
            a["w"] = jnp.sin(a["w"])
        return a

    run = static(function)
    return run(X), jax.jit(run)(X), run(X)


@pytest.mark.parametrize("train", [in_a_branch, in_a_while])
def test_under_a_callers_jit_dicts_come_back_as_from_a_cond(train):
    static = dy2st.to_static(train, full_graph=True)
    run = jax.jit(lambda trips: static(layers(2), trips))
    for trips in (0, 2):
        want = jax.tree.map(jnp.asarray, train(layers(2), trips))
        assert_same(want, run(trips), rtol=1e-3, atol=1e-4)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.LayerNorm()(nn.Dense(3)(x)))


class Curious(nn.Module):
    @nn.compact
    def __call__(self, x):
        pair = self.param("pair", lambda _: {"w": x, "b": -x})
        return next(iter(self.variables["params"]["pair"].values())) + 2 * [*pair.values()][1]


def test_a_linen_module_that_looks_at_its_variables_sees_their_order():
    def function(trips):
        params = {"params": {"pair": {"w": X, "b": X + 1}}}
        if trips:
            params = jax.tree.map(jnp.negative, params)
        return Curious().apply(params, X)

    check_agrees(lambda static: each(static(function), 0, 1))


@compiles
def test_a_linen_model_trains_in_a_while(static):
    model = Net()
    params = model.init(jax.random.key(0), X)
    start = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.01))

    def error(params):
        return (model.apply(params, X) ** 2).sum()

    def train(state, tolerance):
        while error(state.params) > tolerance:
            state = state.apply_gradients(grads=jax.grad(error)(state.params))
        return state.params

    run = static(train)
    return [run(start, jnp.array(tolerance)) for tolerance in (1e3, 1e-3)]


def _options(state):
    return [*state["kernel"].get_metadata()]


def test_flaxs_variables_stay_alike_when_a_map_reorders_their_options():
    def function(weights):
        for _ in range(30):
            weights = jax.tree.map(jnp.sin, weights)
        return weights

    def scenario(static):
        result = static(function)(weights)
        return jax.tree.leaves(result), _options(result)

    weights = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    check_compiles(scenario)
    assert primitives(dy2st.to_static(function, full_graph=True), weights).count("sin") == 2


@compiles
def test_the_first_trip_sees_flaxs_options_in_their_original_order(static):
    def function(x):
        weights, total = {"kernel": nnx.Param(x, z=1, a=2)}, jnp.zeros(())
        for _ in range(100):
            total = total + next(iter(weights["kernel"].get_metadata().values()))
            weights = jax.tree.map(jnp.sin, weights)
        return total

    return static(function)(X)


@compiles
def test_a_loop_of_no_trips_leaves_flaxs_options_in_their_order(static):
    def function(x, trips):
        weights = {"kernel": nnx.Param(x, z=1, a=2)}
        for _ in range(trips):
            weights = jax.tree.map(jnp.sin, weights)
        return weights

    run = static(function)
    return [_options(run(X, jnp.array(trips))) for trips in (0, 2, 0)]


def _copied_into(state):
    state["kernel"].copy_from(jax.tree.map(jnp.sin, state)["kernel"] if X[0] > 9 else state["bias"])
    return state


FLAX_COPIES = {
    "replace": lambda state: {"kernel": state["kernel"].replace(X)},
    "clone": nnx.clone,
    "copy_from": _copied_into,
    "graphdef": lambda state: nnx.merge(nnx.graphdef(state), nnx.to_pure_dict(nnx.state(state))),
}


@pytest.mark.parametrize("copied", FLAX_COPIES.values(), ids=FLAX_COPIES)
def test_flaxs_copies_of_options_have_their_order(copied):
    def function(trips):
        state = {"kernel": nnx.Param(X, z=1, a=2), "bias": nnx.Param(X, a=2, z=1)}
        if trips:
            state = jax.tree.map(jnp.sin, state)
        return copied(state)

    check_agrees(lambda static: list(map(_options, each(static(function), 0, 1))))
