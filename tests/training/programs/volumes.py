"""A convolutional network with control flow, for the tests on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dy2st
from tests.training.tiny import LOSS, initial

VOLUMES = np.random.default_rng(0).normal(size=(11, 4, 4, 4, 1)).astype(np.float32)
DATA = VOLUMES, (VOLUMES[..., 0] > 0).astype(np.int32)
OPTIONS = {"batch_size": 4, "epochs": 2, "verbose": 0}


class Segmenter:
    buffers = ("mean",)

    def __init__(self):
        self.kernel, self.mean, self.training = initial(3, 3, 3, 1, 2), jnp.zeros(2), True

    def forward(self, x):
        layout = ("NDHWC", "DHWIO", "NDHWC")
        h = jax.lax.conv_general_dilated(x, self.kernel, (1, 1, 1), "SAME", None, None, layout)
        if self.training:  # Padding a batch would change this.
            self.mean = h.mean((0, 1, 2, 3))
        h = h - self.mean
        while jnp.abs(h).max() > 4:
            h = h / 2
        return h if h[..., 0].max() > 2.5 else 2 * h


def make(**options):
    model = dy2st.Model(Segmenter(), dy2st.InputSpec([None, 4, 4, 4, 1], "float32", "volume"))
    model.prepare(optax.sgd(0.1, momentum=0.9), LOSS, dy2st.Accuracy(), **options)
    return model


def results(model, history):
    return model.state_dict() | {name: np.array(values) for name, values in history.items()}
