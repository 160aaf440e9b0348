"""The classes and helpers that generated programs use. To dy2st they are user code."""

import collections
import time
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx


class Failure(ValueError):
    pass


class Box:
    def __init__(self, count, total):
        self.count, self.total, self.mode = count, total, 1

    def bump(self, amount):
        self.count = (self.count + amount) % 11
        return self.count

    @property
    def level(self):
        if self.total > 2:
            return 2
        return self.mode


class World:
    """What the statements of `surroundings` work on. It lasts from call to call."""

    GAINS = (0.5, 2, np.float32(0.25), np.float64(1.5), np.array(0.75), jnp.float32)

    def __init__(self):
        self.big, self.fine, self.done = 2**31 - 3, 0.1, False
        self.pixels = np.array([200, 100, 255], np.uint8)
        self.stamps = 1.7e9 + np.array([0.5, 0.0, 2.0])
        self.random, self.recent = np.random.default_rng(0), collections.deque([1], maxlen=3)
        self.clip = optax.clip(1.0)
        self.layer = nnx.Linear(3, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    def prepare(self, call):
        self.series = jnp.asarray(np.arange(call.length) * 3 % 7 * 0.5 - call.x, float)
        self.gain = gain(1.25) if callable(gain := self.GAINS[call.gain]) else gain
        if call.refill:
            self.pixels[:] = self.pixels[::-1] // 2 + call.k
            self.stamps -= call.x

    def seen(self):
        state = {name: getattr(self, name) for name in ("big", "fine", "done")}
        state |= {"pixels": self.pixels.copy(), "stamps": self.stamps.copy()}
        return state | {"random": self.random.bit_generator.state, "recent": list(self.recent)}


def in_python(value):
    """No trace gets past the clock."""
    if value > 2:
        value = value * 2 - 1
    value = value + (time.monotonic() > 0)
    return value * 3 % 5 + 1


class Guard:
    """Marks a box on the way in and out, and swallows one kind of exception."""

    def __init__(self, box, swallows=()):
        self.box, self.swallows = box, swallows

    def __enter__(self):
        self.box.count += 1
        return self.box.count

    def __exit__(self, kind, error, traceback):
        self.box.total += 0.25 if kind is None else 0.5
        return kind is not None and issubclass(kind, self.swallows)


@contextmanager
def shifted(box, amount):
    box.count += amount
    try:
        yield box.count
    finally:
        box.count -= 1


@contextmanager
def forgiving(box):
    try:
        yield 1
    except ValueError:
        box.count += 2
