"""`fit` against a hand-written `jax.jit` loop, and the memory per device of a partitioned U-Net.

The two loops take turns, epoch by epoch, and the median ratio is shown. Memory is what XLA plans
for one training step on one device: its arguments, temporaries and results.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import dy2st
from benchmarks.timing import Row, in_pairs
from examples import lenet_mnist, unet3d

LOSS = optax.softmax_cross_entropy_with_integer_labels
BATCH, STEPS, ROUNDS, SIZE = 64, 40, 45, 64
PARTITIONS = [1, 1, 1, 1, 1], [1, 2, 1, 1, 1], [1, 2, 2, 1, 1]


def mlp(width: int) -> Callable[..., Any]:
    def make(rngs: nnx.Rngs) -> Any:
        return nnx.Sequential(
            lambda x: x.reshape(len(x), -1),
            nnx.Linear(784, width, rngs=rngs),
            nnx.relu,
            nnx.Linear(width, 10, rngs=rngs),
        )

    return make


def by_hand(network: Any, images: Any, digits: Any) -> Callable[[], Any]:
    """An epoch with the same loss, accuracy and shuffling, as one would write it in plain JAX."""
    graph, weights = nnx.split(network)
    leaves, structure = jax.tree.flatten(weights)  # A flat list is the fastest to pass.
    optimizer = optax.adam(1e-3)
    state = [leaves, optimizer.init(leaves)]

    @jax.jit
    def step(leaves, optimizer_state, x, y):
        def objective(leaves):
            logits = nnx.merge(graph, structure.unflatten(leaves))(x)
            return LOSS(logits, y).mean(), (logits.argmax(-1) == y).sum()

        results, gradients = jax.value_and_grad(objective, has_aux=True)(leaves)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, leaves)
        return optax.apply_updates(leaves, updates), optimizer_state, results

    def epoch():
        logs = []
        for rows in np.random.default_rng(0).permutation(len(images)).reshape(-1, BATCH):
            *state[:], results = step(*state, images[rows], digits[rows])
            logs.append(results)
        return np.mean(jax.device_get(logs), 0)

    return epoch


def by_fit(network: Any, images: Any, digits: Any, steps_per_loop: int) -> Callable[[], Any]:
    model = dy2st.Model(network, lenet_mnist.INPUTS, lenet_mnist.LABELS)
    model.prepare(optax.adam(1e-3), LOSS, dy2st.Accuracy())
    return lambda: model.fit(
        (images, digits), None, BATCH, steps_per_loop=steps_per_loop, verbose=0
    )


def _speed(name: str, make: Callable[..., Any], limit: float, steps_per_loop: int = 1) -> Row:
    random = np.random.default_rng(0)
    images = random.random((BATCH * STEPS, 28, 28, 1), np.float32)
    digits = random.integers(0, 10, len(images), np.int32)
    hand = by_hand(make(nnx.Rngs(0)), images, digits)
    fit = by_fit(make(nnx.Rngs(0)), images, digits, steps_per_loop)
    ratio, *epochs = in_pairs(fit, hand, ROUNDS)
    detail = " / ".join(f"{epoch / STEPS * 1e3:.2f}" for epoch in epochs) + " ms a step"
    return Row(f"fit, {name}", "a jax.jit loop", ratio, limit, detail)


def _print_memory() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    volume, labels = unet3d.Volumes(1, SIZE, 3)[0]
    for dims in PARTITIONS:
        mesh = jax.sharding.Mesh(jax.devices("cpu")[: np.prod(dims)], "devices")
        model = unet3d.build(SIZE, depth=3, filters=8, classes=3, partition=dims, mesh=mesh)
        plan = model.lower(volume[None], labels[None]).compile().memory_analysis()
        print(plan.argument_size_in_bytes + plan.temp_size_in_bytes + plan.output_size_in_bytes)


def rows() -> Iterator[Row]:
    yield _speed("LeNet", lenet_mnist.LeNet, 1.1)
    yield _speed("MLP of 1024", mlp(1024), 1.1)
    yield _speed("MLP of 16", mlp(16), 1.3)
    yield _speed("MLP of 16, steps_per_loop=20", mlp(16), 1.1, 20)
    # Virtual devices must be asked for before JAX starts.
    whole, *parts = map(int, subprocess.check_output([sys.executable, "-m", __name__]).split())
    for dims, part in zip(PARTITIONS[1:], parts, strict=True):
        detail = f"{part / 2**20:.0f} / {whole / 2**20:.0f} MiB"
        yield Row(f"U-Net memory per device, split {dims}", "one device", part / whole, 1, detail)


if __name__ == "__main__":
    _print_memory()
