"""A convolution written as four short loops: over 12 x 12 pixels and a 3 x 3 window."""

import jax.numpy as jnp
import numpy as np
from jax import lax


def inputs():
    rng = np.random.default_rng(0)
    return jnp.float32(rng.normal(size=(14, 14, 16))), jnp.float32(rng.normal(size=(3, 3, 16, 16)))


def eager(image, weights):
    height, width = image.shape[0] - 2, image.shape[1] - 2
    result = jnp.zeros((height, width, weights.shape[-1]))
    for row in range(height):
        for column in range(width):
            total = 0
            for down in range(3):
                for right in range(3):
                    total = total + image[row + down, column + right] @ weights[down, right]
            result = result.at[row, column].set(jnp.maximum(total, 0))
    return result


def by_hand(image, weights):
    layout = "NHWC", "HWIO", "NHWC"
    result = lax.conv_general_dilated(image[None], weights, (1, 1), "VALID", None, None, layout)
    return jnp.maximum(result[0], 0)
