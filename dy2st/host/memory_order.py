"""How a NumPy array lies in memory.

XLA knows nothing of this, but it decides whether `ravel` and `reshape` give a view or a copy, and
NumPy passes it on from operands to results.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Stride(NamedTuple):
    """The place of one axis, apart from its size."""

    axis: int
    direction: int
    """1 or -1, or 0 for an axis that repeats one item."""
    has_gap: bool
    """Whether a step along it skips more than the faster axes take up."""


Order = tuple[Stride, ...]
"""From the fastest axis to the slowest. It is empty for a C-contiguous array."""


def order_of(array: NDArray[Any]) -> Order:
    if array.flags.c_contiguous:
        return ()
    axes = [axis for axis in reversed(range(array.ndim)) if array.shape[axis] != 1]
    order, packed = [], array.itemsize
    for axis in sorted(axes, key=lambda axis: abs(array.strides[axis])):
        step = array.strides[axis]
        order.append(Stride(axis, (step > 0) - (step < 0), abs(step) not in (0, packed)))
        packed = abs(step) * array.shape[axis] or packed
    return tuple(order)


def in_native_order(array: NDArray[Any]) -> NDArray[Any]:
    """With its bytes in the machine's order, which is all that XLA takes."""
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def zeros_in_order(shape: tuple[int, ...], dtype: np.dtype[Any], order: Order) -> NDArray[Any]:
    """Even a large one costs nothing until it is written to."""
    if not order or 0 in shape:
        return np.zeros(shape, dtype)
    strides, start, span = [dtype.itemsize] * len(shape), 0, dtype.itemsize
    for axis, direction, has_gap in order:
        step = span + has_gap * dtype.itemsize
        strides[axis] = direction * step
        start += (direction < 0) * step * (shape[axis] - 1)
        span = step * shape[axis] if direction else span
    return np.ndarray(shape, dtype, np.zeros(span, np.uint8), start, strides)


def in_order(array: Any, order: Order) -> Any:
    """A result with its axes in this order. Under a caller's `jit` it is a tracer, and stays."""
    if not isinstance(array, np.ndarray):
        return array
    slow_first = [stride.axis for stride in reversed(order)]
    axes = [axis for axis in range(array.ndim) if axis not in slow_first] + slow_first
    template = np.empty([array.shape[axis] for axis in axes], array.dtype)
    ordered = template.transpose(np.argsort(axes)).copy("K")
    ordered[...] = array
    return ordered
