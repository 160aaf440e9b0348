"""Padding a call's inputs to their room, and cutting its results to their true sizes.

On the CPU NumPy does both, where XLA would compile an operation for each length.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import ConversionError, Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.jax_compat import Tracer, runs_now


def can_pad(array: object) -> bool:
    if type(array) is np.ndarray:
        return bool(array.flags.c_contiguous)
    if not (isinstance(array, jax.Array) and _is_plain(array)):
        return False
    return runs_now() if isinstance(array, Tracer) else len(array.devices()) == 1


def _is_plain(array: jax.Array) -> bool:
    return not jnp.issubdtype(array.dtype, jax.dtypes.extended) and not array.weak_type


def _is_on_host(array: Any) -> bool:
    if isinstance(array, Tracer) or not _is_plain(array) or array.committed:
        return False
    return all(device.platform == "cpu" for device in array.devices())


def padded(array: Any, rooms: tuple[int, ...]) -> Any:
    """With zeros after its items."""
    if type(array) is not np.ndarray and array.shape == rooms:
        return array
    if type(array) is not np.ndarray and not _is_on_host(array):
        return jnp.pad(array, [(0, room - n) for n, room in zip(array.shape, rooms, strict=True)])
    buffer = np.zeros(rooms, array.dtype)
    buffer[tuple(map(slice, array.shape))] = np.asarray(array)
    return buffer if type(array) is np.ndarray else jax.device_put(buffer)


def trimmed(buffer: Any, *sizes: Any) -> Any:
    """A size is None for an axis that has no padding."""
    if any(isinstance(size, Tracer) for size in sizes) and not runs_now():
        raise ConversionError(str(Refusal(Reason.UNCUT_LIST, "an array")))
    part = tuple(slice(None if size is None else max(int(np.asarray(size)), 0)) for size in sizes)
    if isinstance(buffer, np.ndarray):
        return buffer[part]
    if widths.is_narrowed(buffer.dtype):
        return np.asarray(buffer)[part]
    return jax.device_put(np.asarray(buffer)[part].copy()) if _is_on_host(buffer) else buffer[part]
