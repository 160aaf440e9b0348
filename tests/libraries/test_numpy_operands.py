"""NumPy's arrays and Python's numbers keep their own rules among JAX's libraries."""

import enum
import functools
import itertools
import json
import operator
import re
from fractions import Fraction

import einops
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util
from flax.training import common_utils
from jax import lax
from jax.experimental import checkify
from jaxtyping import Array, Float, Int

from tests.modes import check_compiles, check_falls_back, outcome


class Pair(eqx.Module):
    weight: object
    other: object


class Holder(nnx.Module):
    def __init__(self, array):
        self.array = nnx.data(array)


class Level(enum.IntEnum):
    HIGH = 2


class Metres(float):
    pass


class OfRank(type):
    def __instancecheck__(cls, value):
        return value.ndim == 1


class Vector(metaclass=OfRank):
    pass


@jax.named_scope("doubling")
def doubled(array):
    return array * 2


@functools.cache
def total(pairs):
    return sum(count for _, count in pairs)


def trained_beside_a_number(_, x):
    model = Pair(x, 0.5 if x[0] > 1 else 0.25)
    slopes = eqx.filter_grad(lambda model: (model.weight * model.other).sum())(model)
    return eqx.apply_updates(model, slopes)


def written_through_a_module(big, _):
    Holder(big).array += 1
    return big


def read_after_another_arm_returned_it(big, x):
    state = {"level": big % 7 / 3}
    return lax.cond(x[0] > 1, lambda: state, lambda: {"level": np.sqrt(state["level"])})


def written_through_a_rearranged_view(big, x):
    einops.rearrange(big, "n -> 1 n")[0, 0] += 5
    return big, einops.repeat(x, "n -> n k", k=2), einops.reduce(big, "n ->", "sum")


def through_a_treedef(big, x):
    leaves, treedef = jax.tree.flatten({"big": big, "x": x})
    return treedef.unflatten([leaf * treedef.num_leaves for leaf in leaves])


def fetched_history(_, x):
    history = []
    while x.sum() > 1:
        x = x / 2
        history.append(jax.device_get(x.sum()))
    return history, history[-1] * 2


CASES = {
    "tree_at": lambda big, x: eqx.tree_at(lambda pair: pair.weight, Pair(x, big), x * 2),
    "replace_fn": lambda big, x: eqx.tree_at(lambda p: p.other, Pair(x, big), replace_fn=doubled),
    "partition": lambda big, x: eqx.partition(Pair(x, big), lambda v: eqx.is_inexact_array(v)),
    "filter": lambda _, x: eqx.filter(Pair(x, float(x[0])), eqx.is_array),
    "mapped predicate": lambda big, x: jax.tree.map(eqx.is_array, [big, x, float(x[0])]),
    "mapped class": lambda big, x: jax.tree.map(float, [big[0], x[0]]),
    "mapped function": lambda big, _: jax.tree.map(jax.nn.relu, {"a": big % 9}),
    "mapped partial": lambda big, x: jax.tree.map(functools.partial(jnp.sum, axis=0), [big % 9, x]),
    "filtered": lambda big, _: list(filter(eqx.is_array, [big, 3])),
    "grouped": lambda big, x: [key for key, _ in itertools.groupby([big, 3, x], eqx.is_array)],
    "paths": lambda big, _: traverse_util.path_aware_map(lambda _, v: v, {"a": {"b": big}}),
    "scope": lambda big, _: doubled(big),
    "device_get": lambda big, x: jax.device_get({"x": x, "item": big[0], "number": float(x[0])}),
    "its arithmetic": lambda _, x: jax.device_get(x.astype(int)) * np.int64(2**31),
    "its gradient": lambda _, x: jax.grad(lambda x: (jax.device_get(x) ** 2).sum())(x),
    "shapes": lambda big, x: (
        [isinstance(x, Float[Array, s]) for s in ("n", "n m")]
        + [isinstance(big, Int[np.ndarray, "2"] | None)]
    ),
    "metaclass": lambda big, x: [isinstance(value, Vector) for value in (big, x, x[0])],
    "loss": lambda big, _: optax.l2_loss(big / 3, big / 7),
    "nested key": lambda _, x: x * total((("a", 2), ("b", 3))),
    "replaced by JAX": lambda big, x: eqx.tree_at(
        lambda p: p.other, Pair(x, big), replace_fn=jnp.sign
    ),
    "filtered product": lambda _, x: eqx.filter_grad(jnp.multiply)(x[0], float(x[0])),
    "number under vmap": lambda _, x: eqx.filter_vmap(lambda v: Pair(v, float(x[0])))(x),
    "fetched under jit": lambda _, x: jax.jit(lambda v: jax.device_get(v).at[0].set(7))(x),
    "fetched index": lambda _, x: ["ab"[n := jax.device_get(x.argmax())], x[n:].sum()],
    "shards": lambda big, _: common_utils.shard({"a": big}),
    "scalars": lambda big, _: optax.tree.add([big[0]], [big[0]]),
    "masked einops": lambda big, _: einops.rearrange(big[big > 1], "n -> n 1"),
    "masked test": lambda _, x: isinstance(x[x > 1], nnx.Variable),
    "reshape": lambda big, _: jnp.reshape(big, (1, 2)),
    "floats": lambda big, _: [jnp.array([big, big], "float32"), jnp.array([big[0], 1.5])],
    "full": lambda big, _: jnp.full(2, big[0], dtype="float32"),
    "power": lambda big, x: [(x * 7).astype("uint8") ** n for n in (x[0].astype(int), big[1] + 2)],
    "mixed tree": lambda big, x: optax.tree.scale(3, [big, x]),
    "members": lambda _, x: [Level.HIGH == int(x[0]), Level.HIGH * 2**40 + int(x[0])],
    "member first": lambda _, x: [Level.HIGH * int(x[0]) * 2**40, Metres(0.1) / float(x[0])],
    "getter": lambda big, x: [
        operator.attrgetter("__class__.__name__", "ndim")(v) for v in (big, x)
    ],
    "dir": lambda big, x: [dir(value) for value in (big, x, float(x[0]))],
    "lone term": lambda big, _: [np.signbit(f(big[:1] * -0.0)) for f in (np.sum, np.mean)],
    "treedef": through_a_treedef,
    "history": fetched_history,
    "trained": trained_beside_a_number,
    "module": written_through_a_module,
    "cond": read_after_another_arm_returned_it,
    "einops": written_through_a_rearranged_view,
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_eager_modes_types_and_values(name):
    def scenario(static):
        function = static(CASES[name])
        results = [function(np.array([2**40 + k, 1]), jnp.full(2, float(k))) for k in (1, 2, 3)]
        return results, [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results)]

    check_compiles(scenario)


def debugged(x):
    with jax.debug_nans(True):
        return jnp.log(-x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Fraction(2) == int(x),
        lambda x: json.dumps(float(x), default=lambda _: None),
        lambda x: jax.grad(lambda y: lax.fori_loop(0, int(x), lambda _, y: y * 2, y))(x),
        lambda x: checkify.check(x > 0, "not positive"),
        debugged,
        lambda x: Pair(x, np.asarray(x, float)) == Pair(x, np.asarray(x, float) + 1e-12),
        lambda x: repr(re.IGNORECASE | int(x)),
        lambda x: eqx.tree_pformat(np.asarray(x, float)),
    ],
)
def test_what_needs_the_value_is_left_to_python(function):
    check_falls_back(lambda static: outcome(static(function), jnp.array(2.0)))


def test_a_description_of_a_module_tells_of_its_numpy_arrays():
    pair = Pair(jnp.ones(2), {"table": np.ones(2)})
    check_falls_back(lambda static: static(lambda pair: eqx.tree_pformat(pair))(pair))


@pytest.mark.filterwarnings("ignore:jax.core.is_concrete")
def test_an_array_is_concrete_but_under_a_transformation():
    if not hasattr(jax.core, "is_concrete"):
        pytest.skip("this JAX has removed it")

    def f(x):
        return jax.core.is_concrete(x + 1), jax.jit(lambda y: jax.core.is_concrete(y + 1))(x)

    check_compiles(lambda static: (static(f)(jnp.ones(2)), jax.jit(static(f))(jnp.ones(2))))


def test_a_subclass_of_float_may_change_between_calls():
    def scenario(static):
        f = static(lambda x, length: length * float(x))
        return [f(jnp.array(3.0), Metres(length)) for length in (0.1, 0.7, 0.1)]

    check_compiles(scenario)


def test_an_index_past_the_end_of_a_fetched_array_raises():
    def scenario(static):
        fetch = static(lambda x, i: jax.device_get(x)[int(i)])
        return [outcome(fetch, jnp.ones(3), jnp.array(i)) for i in (1, 5)]

    check_compiles(scenario)


def test_a_constructor_that_checks_a_numpy_array_and_a_shared_constraint(install):
    source = """
import jax, jax.numpy as jnp

class Above:
    def __init__(self):
        self.bound = 0.0
    def __eq__(self, other):
        return isinstance(other, Above)

positive = Above.only = Above()

class Gamma:
    def __init__(self, rate, support):
        is_valid = (rate > support.bound).all()
        if not isinstance(is_valid, jax.core.Tracer) and not is_valid:
            raise ValueError("not positive")
        self.rate, self.is_usual = rate, support is positive
    def mean(self):
        return jnp.reciprocal(self.rate) * self.is_usual
"""

    def scenario(static):
        package = install(source)
        mean = static(lambda rate, support: package.Gamma(rate, support).mean())
        return [mean(np.full(2, rate), package.positive) for rate in (2.0, 4.0)]

    check_compiles(scenario)
