"""The guards of many like objects are checked together, and still notice each change."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dy2st
from tests.modes import Box, check_agrees, outcome

X = jnp.linspace(0.1, 0.9, 3)
COUNT = 20


class Doubling(Box):
    scale = property(lambda self: 2.0)


def layers():
    return [
        Box(w=X + n, scale=n / 2, name=f"layer{n}", options={"shift": (n, 1)}, act=jnp.sin)
        for n in range(COUNT)
    ]


def forward(layers, x):
    total = {}
    for layer in layers:
        shift = layer.options["shift"][0] + len(layer.options)
        x = x / 2 + layer.act(layer.w * layer.scale / 8) + shift
        total[layer.name] = x
    return total


def assigning(**attributes):
    return lambda layers, at: vars(layers[at]).update(attributes)


CHANGES = {
    "an array": assigning(w=-X),
    "a NumPy array": assigning(w=np.ones(3, np.float32)),
    "a number for an array": assigning(w=3),
    "a shape": assigning(w=jnp.ones(1)),
    "a number": assigning(scale=0.25),
    "a number's type": assigning(scale=1j),
    "text": assigning(name="other"),
    "a function": assigning(act=jnp.cos),
    "a tuple": assigning(options={"shift": (7, 1)}),
    "a key": lambda layers, at: layers[at].options.update(more=1),
    "a class": lambda layers, at: setattr(layers[at], "__class__", Doubling),
    "an attribute": lambda layers, at: delattr(layers[at], "scale"),
    "sharing": lambda layers, at: layers.__setitem__(at, layers[5]),
    "the length": lambda layers, at: layers.pop(at),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("at", [0, COUNT - 1])
def test_a_change_to_one_of_many_objects_is_noticed(change, at):
    def scenario(static):
        run, model = static(forward), layers()
        before = run(model, X)
        change(model, at)
        return before, outcome(run, model, X)

    check_agrees(scenario, rtol=1e-3, atol=1e-3)


def test_a_change_to_one_of_many_flax_layers_is_noticed():
    def apply(model, x):
        for layer in model:
            x = layer(x)
        return x

    def scenario(static):
        model = nnx.List([nnx.Linear(3, 3, rngs=nnx.Rngs(n)) for n in range(COUNT)])
        run = static(apply)
        results = [run(model, X)]
        model[7].bias[...] = X
        results.append(run(model, X))
        model[-1].kernel.set_metadata(on_get_value=lambda _, value: -value)
        results.append(run(model, X))
        model[3].dot_general = lambda x, *_, **__: x
        return *results, run(model, X)

    check_agrees(scenario, rtol=1e-3, atol=1e-3)


def test_the_checks_do_not_grow_with_the_number_of_objects():
    def lines(count):
        static = dy2st.to_static(lambda boxes: sum(box.w for box in boxes), full_graph=True)
        static([Box(w=X) for _ in range(count)])
        [program] = static._cache.entries
        return len({line for *_, line in program.call.__code__.co_lines()})

    assert lines(COUNT) == lines(30)
