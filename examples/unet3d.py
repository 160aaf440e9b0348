"""Train a 3-D U-Net to segment generated volumes, in bfloat16, with checkpoints.

    python examples/unet3d.py
    JAX_NUM_CPU_DEVICES=4 python examples/unet3d.py --partition 1 2 1 1 1

The second splits each volume in two along its depth, and the batch over the remaining devices.
Run again with `--resume` to go on from the newest checkpoint.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import dy2st


class Block(nnx.Module):
    """Twice a convolution, batch normalization and ReLU."""

    def __init__(self, inputs, filters, rngs):
        self.convs = nnx.List(
            nnx.Conv(n, filters, (3, 3, 3), use_bias=False, rngs=rngs) for n in (inputs, filters)
        )
        self.norms = nnx.List(nnx.BatchNorm(filters, momentum=0.9, rngs=rngs) for _ in range(2))

    def __call__(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
        return x


class UNet3D(nnx.Module):
    """`depth` levels, each with half the size and twice the filters of the one above."""

    def __init__(self, depth=3, filters=8, classes=3, channels=1, *, rngs):
        widths = [filters * 2**level for level in range(depth)]
        self.encoder = nnx.List(
            Block(n, width, rngs) for n, width in zip([channels, *widths], widths, strict=False)
        )
        self.decoder = nnx.List(Block(3 * width, width, rngs) for width in reversed(widths[:-1]))
        self.head = nnx.Conv(filters, classes, (1, 1, 1), rngs=rngs)

    def __call__(self, volume):
        x, skips = volume, []
        for level, block in enumerate(self.encoder):
            if level:
                skips.append(x)
                x = halved(x)
            x = block(x)
        for block in self.decoder:
            for axis in (1, 2, 3):
                x = jnp.repeat(x, 2, axis)
            x = block(jnp.concatenate([skips.pop(), x], -1))
        return self.head(x)


def halved(x):
    """Max pooling over 2x2x2. As a reshape, it needs nothing from a neighbouring device."""
    batch, depth, height, width, channels = x.shape
    return x.reshape(batch, depth // 2, 2, height // 2, 2, width // 2, 2, channels).max((2, 4, 6))


def dice_and_cross_entropy(logits, labels):
    """One value for each volume."""
    space = (1, 2, 3)
    truth, guess = jax.nn.one_hot(labels, logits.shape[-1]), jax.nn.softmax(logits)
    dice = (2 * (truth * guess).sum(space) + 1) / ((truth + guess).sum(space) + 1)
    return 1 - dice.mean(-1) + optax.softmax_cross_entropy(logits, truth).mean(space)


class Dice(dy2st.Metric):
    """The overlap of predicted and true voxels over the whole data set, averaged over classes."""

    def totals(self, logits, labels):
        classes, voxels = logits.shape[-1], (0, 1, 2, 3)
        truth = jax.nn.one_hot(labels, classes, dtype=int)
        guess = jax.nn.one_hot(logits.argmax(-1), classes, dtype=int)
        return {"both": (truth * guess).sum(voxels), "either": (truth + guess).sum(voxels)}

    def result(self, totals):
        present = totals["either"] > 0
        return np.mean(2 * totals["both"][present] / totals["either"][present])


class Volumes:
    """Noisy volumes, with one ball of its own brightness for each class but the background."""

    def __init__(self, count, size, classes, seed=0):
        self.count, self.size, self.classes, self.seed = count, size, classes, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        random = np.random.default_rng([self.seed, index])
        grid = np.stack(np.indices([self.size] * 3), -1) / self.size
        labels = np.zeros(grid.shape[:-1], np.int32)
        for label in range(1, self.classes):
            centre, radius = random.uniform(0.2, 0.8, 3), random.uniform(0.2, 0.35)
            labels[np.linalg.norm(grid - centre, axis=-1) < radius] = label
        volume = labels + random.normal(0, 0.5, labels.shape)
        return volume[..., None].astype(np.float32), labels


def build(size, depth, filters, classes, partition=None, mesh=None):
    if size % 2 ** (depth - 1):
        raise ValueError(f"a size of {size} cannot be halved {depth - 1} times")
    model = dy2st.Model(
        UNet3D(depth, filters, classes, rngs=nnx.Rngs(0)),
        [dy2st.InputSpec([None, size, size, size, 1], "float32", "volume")],
        [dy2st.InputSpec([None, size, size, size], "int32", "labels")],
    )
    model.prepare(
        optax.adam(1e-2), dice_and_cross_entropy, Dice(), "mixed_bfloat16", mesh, partition
    )
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = dict(size=16, depth=3, filters=8, classes=3, volumes=32, batch_size=4, epochs=5)
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--partition", type=int, nargs=5, help="input_partition_dims")
    parser.add_argument("--save-dir", type=Path, default=Path("saved/unet3d"))
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args(argv)

    size, classes = options.size, options.classes
    try:
        model = build(size, options.depth, options.filters, classes, options.partition)
    except ValueError as error:
        parser.error(str(error))
    history = model.fit(
        Volumes(options.volumes, size, classes),
        Volumes(options.batch_size, size, classes, seed=1),
        batch_size=options.batch_size,
        epochs=options.epochs,
        resume=options.resume,
        callbacks=dy2st.ModelCheckpoint(options.save_dir, keep=2),
    )
    print("loss by epoch:", *(f"{loss:.3f}" for loss in history["loss"]))
    print(f"Dice on held-out volumes: {history['eval_dice'][-1]:.3f}")
    return history


if __name__ == "__main__":
    main()
