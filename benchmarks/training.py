"""`fit` against a hand-written `jax.jit` loop, and the memory per device of a partitioned U-Net.

    python benchmarks/training.py            # both
    python benchmarks/training.py speed      # or memory

The two loops take turns, epoch by epoch, and the median ratio is shown. Memory is what XLA plans
for one training step on one device: its arguments, temporaries and results.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import dy2st  # noqa: E402
from examples import lenet_mnist, unet3d  # noqa: E402

LOSS = optax.softmax_cross_entropy_with_integer_labels
BATCH, STEPS = 64, 40


def mlp(width):
    def make(rngs):
        return nnx.Sequential(
            lambda x: x.reshape(len(x), -1),
            nnx.Linear(784, width, rngs=rngs),
            nnx.relu,
            nnx.Linear(width, 10, rngs=rngs),
        )

    return make


def by_hand(network, images, digits):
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


def by_fit(network, images, digits, steps_per_loop):
    model = dy2st.Model(network, lenet_mnist.INPUTS, lenet_mnist.LABELS)
    model.prepare(optax.adam(1e-3), LOSS, dy2st.Accuracy())
    return lambda: model.fit(
        (images, digits), None, BATCH, steps_per_loop=steps_per_loop, verbose=0
    )


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def speed(rounds):
    random = np.random.default_rng(0)
    images = random.random((BATCH * STEPS, 28, 28, 1), np.float32)
    digits = random.integers(0, 10, len(images), np.int32)
    print(
        f"{'network':<10}{'steps_per_loop':>15}{'jax.jit ms':>12}{'fit ms':>9}{'ratio':>8}  range"
    )
    cases = [("LeNet", lenet_mnist.LeNet, 1), ("MLP 1024", mlp(1024), 1)]
    for name, make, loop in [*cases, ("MLP 16", mlp(16), 1), ("MLP 16", mlp(16), 20)]:
        hand = by_hand(make(nnx.Rngs(0)), images, digits)
        fit = by_fit(make(nnx.Rngs(0)), images, digits, loop)
        times = [(seconds(hand), seconds(fit)) for _ in range(rounds + 2)][2:]
        ratios = [ours / theirs for theirs, ours in times]
        theirs, ours = (statistics.median(t) / STEPS * 1e3 for t in zip(*times, strict=True))
        print(
            f"{name:<10}{loop:>15}{theirs:>12.2f}{ours:>9.2f}{statistics.median(ratios):>8.2f}"
            f"  {min(ratios):.2f} to {max(ratios):.2f}"
        )


def memory(size):
    jax.config.update("jax_num_cpu_devices", 8)
    volume, labels = unet3d.Volumes(1, size, 3)[0]
    print(f"U-Net in bfloat16, one volume of {size}^3\n{'input_partition_dims':<22}MiB a device")
    for dims in ([1, 1, 1, 1, 1], [1, 2, 1, 1, 1], [1, 2, 2, 1, 1], [1, 2, 2, 2, 1]):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[: np.prod(dims)], "devices")
        model = unet3d.build(size, depth=3, filters=8, classes=3, partition=dims, mesh=mesh)
        plan = model.lower(volume[None], labels[None]).compile().memory_analysis()
        total = plan.argument_size_in_bytes + plan.temp_size_in_bytes + plan.output_size_in_bytes
        print(f"{dims!s:<22}{total / 2**20:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["speed", "memory"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--size", type=int, default=64)
    options = parser.parse_args()
    if options.part == "memory":
        return memory(options.size)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    speed(options.rounds)
    if options.part is None:  # Virtual devices must be asked for before JAX starts.
        sys.stdout.flush()
        subprocess.run([sys.executable, __file__, "memory", f"--size={options.size}"], check=True)


if __name__ == "__main__":
    main()
