"""Linen's layers take their names and variables from the module whose method is running."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from tests.modes import compiles, falls_back

X = jnp.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]], jnp.float32)  # As Linen's statistics are.


def applied(static, forward, **options):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return forward(self, x)

    variables = Net().init(jax.random.key(0), X)
    f = static(lambda variables, x: Net().apply(variables, x, **options))
    return [jax.tree.leaves(f(variables, x)) for x in (X, -X)]


@compiles
def test_each_trip_of_a_long_loop_makes_its_own_layer(static):
    def forward(_, x):
        for _ in range(17):
            x = jnp.tanh(nn.Dense(3)(x)) + x
        return x

    return applied(static, forward)


@compiles
def test_statistics_change_in_a_branch_and_in_a_rolled_loop(static):
    def forward(_, x):
        norm = nn.BatchNorm(use_running_average=False)
        x = norm(x) + x.sum()
        if x.sum() > 0:
            x = norm(x * 2)
        for _ in range(16):
            x = norm(x + 1)
        return x

    return applied(static, forward, mutable=["batch_stats"])


@falls_back
def test_a_name_that_depends_on_the_path(static):
    def forward(module, x):
        if x.sum() > 0 or module.is_initializing():
            x = nn.Dense(3)(x)
        return nn.Dense(3)(x)

    return applied(static, forward)


@falls_back
def test_a_count_of_random_keys_that_depends_on_an_array(static):
    def forward(module, x):
        drop = nn.Dropout(0.5, deterministic=module.is_initializing())
        x = drop(x)
        while x.sum() < 30:
            x = drop(x) + 3
        return x

    return applied(static, forward, rngs={"dropout": jax.random.key(1)})


@falls_back
def test_a_static_function_that_makes_a_layer_for_its_caller(static):
    block = static(lambda x: nn.Dense(3)(x) * 2)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return block(block(x))

    return [Net().apply(Net().init(jax.random.key(seed), X), X) for seed in range(2)]


@compiles
def test_layers_are_first_called_in_a_while_loop(static):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(nn.BatchNorm(use_running_average=False)(x))

    def forward(_, x):
        block = Block()
        while x.max() > 1.2:
            x = x / 2 + jnp.tanh(block(x)) / 9
        return nn.Dense(2)(x)

    return applied(static, forward, mutable=["batch_stats"])
