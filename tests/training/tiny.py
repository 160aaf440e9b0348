"""Small networks and data that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dy2st

LOSS = optax.softmax_cross_entropy_with_integer_labels
INPUTS = [dy2st.InputSpec([None, 4], "float32", "x")]
LABELS = [dy2st.InputSpec([None], "int32", "y")]

X = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
Y = X[:, :3].argmax(1).astype(np.int32)
EVEN = X[:16], Y[:16]
"""With batches of 8 it has no short one, which would be compiled apart."""


def initial(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.5, shape), jnp.float32)


class Linear:
    def __init__(self, classes=3):
        self.w, self.b = initial(4, classes), initial(classes)

    def forward(self, x):
        return x @ self.w + self.b


class Noisy(Linear):
    """It has each kind of state: weights, a running mean, a random stream and a Python counter."""

    buffers = ("mean",)

    def __init__(self):
        super().__init__()
        self.mean, self.key, self.steps = jnp.zeros(4), jax.random.key(1), 0
        self.training = True

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.key, key = jax.random.split(self.key)
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            x = x + jax.random.uniform(key, x.shape) / self.steps
        return super().forward(x - self.mean)


class Carrying(Linear):
    """Its forward pass turns a number into an array and adds another, and reads both next time."""

    def __init__(self):
        super().__init__()
        self.level = 0

    def forward(self, x):
        outputs = super().forward(x) + self.level + getattr(self, "peak", 0)
        self.level, self.peak = outputs.mean(0), outputs.max(0)
        return outputs


def prepared(network=None, optimizer=None, specs=True, **options):
    model = dy2st.Model(network or Linear(), *([INPUTS, LABELS] if specs else []))
    options = {"loss": LOSS, "metrics": dy2st.Accuracy()} | options
    model.prepare(optimizer or optax.sgd(0.1, momentum=0.9), **options)
    return model


def assert_same_state(got, want, atol=0.0):
    got, want = (s.state_dict() if isinstance(s, dy2st.Model) else s for s in (got, want))
    assert sorted(got) == sorted(want)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=atol, err_msg=name)


def equations(jaxpr):
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def start_program(name, *args, devices=1):
    """Run a module of `programs` in a new process."""
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-m", f"tests.training.programs.{name}", *map(str, args)],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    """The output of each, once all have succeeded."""
    try:
        outputs = []
        for process in processes:
            outputs.append(process.communicate(timeout=900)[0])
            assert process.returncode == 0, outputs[-1]
        return outputs
    finally:
        for process in processes:
            process.kill()
