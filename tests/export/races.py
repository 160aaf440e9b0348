"""Makes it certain that XLA reads a call's inputs only after the caller has gone on."""

import jax
import jax.numpy as jnp
import numpy as np


def aligned(array):
    """A copy that XLA can use in place."""
    room = np.zeros(array.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@jax.jit
def _slow_zero(trips):
    x = jnp.zeros((256, 256), np.float32)
    return jax.lax.fori_loop(0, trips, lambda _, x: x @ x, x + trips * 0.0).sum() + (x @ x).sum()


def while_xla_is_busy(action):
    """`action(zero)`, from a try in which `zero` was still being computed when it returned."""
    for trips in (4**power for power in range(3, 8)):
        zero = _slow_zero(trips)
        result = action(zero)
        if not zero.is_ready():
            return result
    raise AssertionError("the action waits for the device")
