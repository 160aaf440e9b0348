"""A loop over many like layers is traced once, and is unrolled wherever that could be seen."""

import collections
import copy
import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dy2st
from tests.modes import assert_same, check_agrees, check_compiles, on_the_cpu, outcome, primitives

pytestmark = on_the_cpu
COUNT = 18
Pair = collections.namedtuple("Pair", "w b")


def weights(seed, width=4):
    rng = np.random.default_rng(seed)
    w, b = rng.normal(size=(width, width)) / width**0.5, rng.normal(size=width)
    return jnp.asarray(w, jnp.float32), jnp.asarray(b, jnp.float32)


def batch(seed, width=4, rows=3):
    return jnp.asarray(np.random.default_rng(seed).normal(size=(rows, width)), jnp.float32)


class Dense:
    gain = 1.0

    def __init__(self, seed, width=4):
        self.w, self.b = weights(seed, width)

    def __call__(self, x):
        return self.gain * jnp.tanh(x @ self.w + self.b)


class Block:
    def __init__(self, seed, width=4):
        self.inner, self.name, self.scale = Dense(seed, width), f"block{seed}", 1 / (seed + 1)
        self.skips, self.calls, self.log = seed % 3 == 0, 0, []
        self.unread = None if seed % 2 else jnp.ones(seed + 1)
        self.inner.owner = self

    @property
    def doubled(self):
        return 2 * self.inner.b

    def __call__(self, x):
        y = self.inner(x) * self.scale
        return x + (y if self.skips else y * self.doubled)  # Each layer shows in the result.


class Model:
    def __init__(self, make=Block):
        self.layers = [make(seed) for seed in range(COUNT)]
        self.table = {f"layer{at}": layer for at, layer in enumerate(self.layers)}
        vars(self).update(self.table)
        self.last = None


def each_layer(model, x):
    for layer in model.layers:
        x = layer(x)
    return x


def by_index(model, x):
    for i in range(1, len(model.layers) + 1):
        x = model.layers[-i](x)
    return x


def by_key(model, x):
    for i in range(COUNT):
        x = model.table[f"layer{i}"](x)
    return x


def by_name(model, x):
    for i in range(2 * COUNT):
        x = getattr(model, f"layer{i // 2}")(x)
    return x


def with_numbers(model, x):
    states = []
    for i, layer in enumerate(reversed(model.layers)):
        x = layer(x) + i
        states.append(x / (x.max() - x.min() + jnp.abs(x).sum()))
    return states


def with_an_early_exit(model, x):
    for depth, layer in enumerate(model.layers):
        x = layer(x)
        if x.sum() > 3:
            return x, depth
    return x, -1


def first_read_in_a_branch(model, x):
    for layer in model.layers:
        if x.sum() > 0:
            x = x - layer.inner.b
        x = layer(x)
    return x


def side_by_side(model, x):
    return sum(layer(x) for layer in model.layers)


def neighbours(model, x):
    for one, other in zip(model.layers, model.layers[1:], strict=False):
        x = one(x) + other.inner.b
    return x


def in_an_outer_loop(model, x):
    for _ in range(20):
        x = each_layer(model, x)
    return x


def after_a_change(model, x):
    model.layers[4].inner.b = x[0]
    return each_layer(model, x)


def with_a_default(model, x):
    for layer in model.layers:
        x = layer(x) * getattr(layer, "extra", 1.0)
    return x


def naming_each(model, x):
    for layer in model.layers:
        x = layer(x)
        print(layer.name, x.shape)
    return x


ROLLED = [
    each_layer,
    by_index,
    by_key,
    by_name,
    with_numbers,
    with_an_early_exit,
    first_read_in_a_branch,
    side_by_side,
    neighbours,
    in_an_outer_loop,
    after_a_change,
    with_a_default,
    naming_each,
]


def state_of(model):
    return [(layer.calls, layer.log, layer.inner.b, layer.scale) for layer in model.layers]


def one_call(function):
    def scenario(static):
        model = Model()
        return outcome(static(function), model, batch(0)), state_of(model)

    return scenario


def three_calls(function):
    def scenario(static):
        model, run = Model(), static(function)
        results = [outcome(run, model, batch(0))]
        model.layers[7].inner.w = weights(99)[0]
        results.append(outcome(run, model, batch(1)))
        model.layers[9].scale, model.layers[11].extra, model.layers[5].inner.gain = 3.0, 2.0, 0.5
        return [*results, outcome(run, model, batch(2)), state_of(model)]

    return scenario


def products_in(function, *args):
    return list(primitives(dy2st.to_static(function, full_graph=True), *args)).count("dot_general")


@pytest.mark.parametrize("function", ROLLED)
def test_the_layers_are_traced_once(function):
    check_compiles(three_calls(function), rtol=1e-4, atol=1e-4)
    assert products_in(function, Model(), batch(0)) <= 4


def counting(model, layer, x):
    layer.calls += 1


def logging(model, layer, x):
    layer.log.append(x.sum())


def changing_a_later_one(model, layer, x):
    model.layers[9].inner.b = x[0]


def changing_one_for_a_moment(model, layer, x):
    kept, model.layers[9].scale = model.layers[9].scale, 5.0
    y = layer(x)
    model.layers[9].scale = kept
    return y


def growing_a_later_list(model, layer, x):
    model.layers[9].log.append(1)
    return len(layer.log)


def replacing_a_later_one(model, layer, x):
    model.layers[9] = model.layers[2]


def through_its_dict(model, layer, x):
    vars(layer)["calls"] = 7


def keeping_it(model, layer, x):
    model.last = layer


def keeping_a_part(model, layer, x):
    model.last = [layer.inner.__call__]


def reading_what_differs(model, layer, x):
    return 0 if layer.unread is None else layer.unread.sum()


UNROLLED = [
    counting,
    logging,
    changing_a_later_one,
    changing_one_for_a_moment,
    growing_a_later_list,
    replacing_a_later_one,
    through_its_dict,
    keeping_it,
    keeping_a_part,
    reading_what_differs,
    lambda model, layer, x: layer is model.layers[-1],
    lambda model, layer, x: layer.inner.w is model.layers[3].inner.w,
    lambda model, layer, x: layer != model.layer3,
    lambda model, layer, x: layer in model.layers[:4],
    lambda model, layer, x: [layer] == [model.layer3],
    lambda model, layer, x: model.layers.index(layer),
    lambda model, layer, x: {model.layer3: 2.0}.get(layer, 0.0),
    lambda model, layer, x: len({layer, model.layer3}),
    lambda model, layer, x: id(layer.inner) == id(model.layer3.inner),
    lambda model, layer, x: copy.copy(layer.inner).b,
]


@pytest.mark.parametrize("extra", UNROLLED)
def test_what_needs_the_layer_itself_gets_it(extra):
    def forward(model, x):
        for layer in model.layers:
            x = layer(x)
            if (more := extra(model, layer, x)) is not None:
                x = x + more
        return x, model.last is model.layers[-1]

    check_compiles(one_call(forward), rtol=1e-4, atol=1e-4)


def test_the_last_layer_is_there_after_the_loop():
    def forward(model, x):
        seen = []
        for layer in model.layers:
            x = layer(x)
            seen.append(layer.inner)
        layer.calls += 1
        seen[2].b = x[0]
        return x

    check_compiles(one_call(forward), rtol=1e-4, atol=1e-4)


def test_a_layer_is_shown_as_itself(capsys):
    def forward(model, x):
        for layer in model.layers:
            x = layer(x)
            print(layer, f"{layer.inner}")
        return x

    model = Model()
    forward(model, batch(0))
    want = capsys.readouterr().out
    dy2st.to_static(forward, full_graph=True)(model, batch(0))
    assert capsys.readouterr().out == want


def test_a_gradient_that_is_taken_later_is_right():
    def scenario(static):
        model, run = Model(), static(lambda model, x: each_layer(model, x).sum())
        return run(model, batch(0)), jax.grad(functools.partial(run, model))(batch(0))

    check_compiles(scenario)


def test_a_method_under_jit_gets_each_layer_itself():
    class Jitted(Dense):
        @functools.partial(jax.jit, static_argnums=0)
        def __call__(self, x):
            return jnp.tanh(x @ self.w)

    check_agrees(lambda static: static(each_layer)(Model(Jitted), batch(0)))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: jax.Array
    b: jax.Array


KINDS = {
    "tuple": (lambda w, b: (w, b), lambda layer, x: x @ layer[0] + layer[1]),
    "named": (Pair, lambda layer, x: x @ layer.w + layer.b),
    "dict": (lambda w, b: {"w": w, "b": b}, lambda layer, x: (lambda w, b: x @ w + b)(**layer)),
    "slots": (Frozen, lambda layer, x: x @ layer.w + layer.b),
    "array": (lambda w, b: w, lambda layer, x: x @ layer),
    "method": (lambda w, b: Dense(int(abs(b[0]) * 1e3), len(b)).__call__, lambda f, x: f(x)),
}


@pytest.mark.parametrize("width", [4, 70])
@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_layer_is_rolled(kind, width):
    make, apply = KINDS[kind]

    def forward(layers, x):
        for layer in layers:
            x = jnp.tanh(apply(layer, x))
            if x.sum() > 0:
                x = -x
        return x

    static = dy2st.to_static(forward, full_graph=True)
    for first in (0, 50):
        args = [make(*weights(first + at, width)) for at in range(COUNT)], batch(first, width)
        assert_same(forward(*args), static(*args), rtol=1e-3, atol=1e-3)
    assert products_in(forward, *args) == 1


class Attention(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.norm = nnx.LayerNorm(4, rngs=rngs)
        self.mix = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

    def __call__(self, x):
        return x + self.mix(self.norm(x))


class Stack(nnx.Module):
    def __init__(self, make):
        self.layers = nnx.List(map(make, range(COUNT)))


@pytest.mark.parametrize("function", [each_layer, by_index, with_numbers])
def test_a_list_of_nnx_layers_is_rolled(function):
    model = Stack(Attention)
    static = dy2st.to_static(function, full_graph=True)
    for seed in range(2):
        model.layers[5].norm.scale[...] += seed
        assert_same(function(model, batch(seed)), static(model, batch(seed)), rtol=1e-3, atol=1e-3)
    assert products_in(function, model, batch(0)) <= 12


def test_nnx_layers_that_change_keep_their_state():
    def scenario(static):
        model = Stack(lambda seed: nnx.BatchNorm(4, rngs=nnx.Rngs(seed)))
        run = static(each_layer)
        return run(model, batch(0)), run(model, batch(1)), [n.mean[...] for n in model.layers]

    check_compiles(scenario, rtol=1e-3, atol=1e-3)


def test_equinox_layers_under_vmap_are_rolled():
    def forward(layers, x):
        for layer in layers:
            x = jnp.tanh(jax.vmap(layer)(x))
        return x

    layers = [eqx.nn.Linear(4, 4, key=jax.random.key(seed)) for seed in range(COUNT)]
    check_compiles(lambda static: static(forward)(layers, batch(0)))
    assert products_in(forward, layers, batch(0)) == 1


@pytest.mark.parametrize(
    "keep, use",
    [
        (lambda layer: jax.checkpoint(layer["f"]), lambda kept, layer: kept(batch(0))),
        (lambda layer: jax.jit(layer["f"]), lambda kept, layer: kept(batch(0))),
        (lambda layer: layer.keys(), lambda kept, layer: (layer.update(z=1), list(kept))),
        (lambda layer: reversed(layer["sizes"]), lambda kept, layer: list(kept)),
        (lambda layer: layer["f"].w, lambda kept, layer: kept is layer["f"].w),
        (lambda layer: layer["span"].start, lambda kept, layer: kept),
        (lambda layer: [*layer["table"]][0], lambda kept, layer: type(kept).__name__),
    ],
)
def test_what_is_kept_of_a_layer_is_that_layers(keep, use):
    def forward(layers, x):
        kept = []
        for layer in layers:
            x = layer["f"](x)
            x = x / (x.max() - x.min() + jnp.abs(x).sum())
            kept.append(keep(layer))
        return x, use(kept[3], layers[3]), use(kept[4], layers[4])

    def make(at):
        table = {1.0 if at else 1: at}
        return {"f": Dense(at), "sizes": [1, 2], "span": range(at, at), "table": table}

    check_compiles(lambda static: static(forward)([*map(make, range(COUNT))], batch(0)))


def one_row(model, x):
    for layer in model.layers:
        x = x + layer.w[3]
    return x


def one_expert(model, x):
    for at, layer in enumerate(model.layers):
        if x.argmax() == at:
            x = layer(x)
    return x


def scaled(model, x):
    return [layer.b * x[0] for layer in model.layers]


@pytest.mark.parametrize("function", [one_row, one_expert, in_an_outer_loop, scaled])
def test_weights_are_not_copied_for_little_work(function):
    static = dy2st.to_static(function, full_graph=True)
    static(Model(functools.partial(Dense, width=100)), batch(0, 100, 1))
    assert "loop unrolled" in static.explain()


@pytest.mark.parametrize("rows, products", [(1, COUNT), (32, 1)])
def test_large_weights_are_copied_only_for_a_batch(rows, products):
    model = Model(functools.partial(Dense, width=200))
    assert products_in(each_layer, model, batch(0, 200, rows)) == products


@pytest.mark.parametrize(
    "change, read",
    [
        (lambda layer: layer["log"].append(1.0), lambda layer: len(layer["log"])),
        (lambda layer: layer["seen"].__setitem__("k", 1), lambda layer: "k" in layer["seen"]),
    ],
)
def test_what_arrays_have_put_into_a_layer_is_that_layers(change, read):
    def forward(arrays, x):
        layers, total = [{"b": b, "log": [], "seen": {}} for b in arrays], 0
        for layer in iter(layers):
            if layer["b"][0] > x[0]:
                change(layer)
        for layer in layers:
            total = total + layer["b"] * read(layer)
        return total

    arrays = [weights(seed)[1] for seed in range(COUNT)]
    check_compiles(lambda static: static(forward)(arrays, jnp.zeros(4)))


def test_stacks_that_are_kept_between_calls_follow_their_arrays():
    def scenario(static):
        @static
        def forward(layers, x):
            for layer in layers:
                x = layer(x)
            return x

        layers, others = ([Dense(seed + n) for n in range(40)] for seed in (0, 50))
        seen = [forward(model, batch(0)) for model in (layers, layers, others, layers)]
        layers[31].b = layers[31].b + 1
        seen += [forward(layers, batch(1)), forward(layers, batch(2))]
        layers[7].w.delete()
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            forward(layers, batch(2))
        layers[7].w = layers[8].w.astype(jnp.bfloat16)
        seen.append(forward(layers, batch(2)))
        for step in range(20):
            others[step].b = others[step].b * 2
            seen.append(forward(others, batch(2)))
        others[3].w, others[3].b = jnp.ones((4, 1)), jnp.ones(4)
        return *seen, forward(others, batch(2))

    check_compiles(scenario)
