"""Keeping a running program away from the caller's NumPy arrays.

A call may return before its program has run, and XLA reads a NumPy input where it lies. So a caller
that refills its buffer for the next batch would change the results of earlier calls. An input is
therefore copied, or else lent to a program for which the call waits.
"""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dy2st.ir.jax_compat import is_eager
from dy2st.ir.passes.lent_inputs import LINE, Lent, memory_size

_WORTH_ALIGNING, _WORTH_LENDING = 2**15, 2**19  # Bytes.


def private_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A large one is aligned as XLA needs it, which then does not copy it a second time.

    None is needed if the owner of the memory says that it is never written to again.
    """
    if hasattr(type(array.base), "__dy2st_is_final__"):
        return array
    if array.nbytes < _WORTH_ALIGNING:
        return array.copy()
    copy = _aligned(array.size, array.dtype).reshape(array.shape)
    np.copyto(copy, array)
    return copy


def _aligned(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = np.empty(size * dtype.itemsize + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + size * dtype.itemsize].view(dtype)


def is_worth_lending(array: NDArray[Any]) -> bool:
    """Places in it must also fit 32 bits."""
    is_plain = array.flags.c_contiguous and array.dtype.kind in "biufc"
    return is_plain and array.nbytes >= _WORTH_LENDING and array.size < 2**31 - LINE


def lend(array: NDArray[Any]) -> Lent | NDArray[Any]:
    """Under a caller's transformation nothing waits for the program, so there it gets a copy."""
    if not is_eager():
        return private_copy(array)
    address, size = array.ctypes.data, memory_size(array.size, array.dtype)
    start, misfit = divmod(address % LINE, array.itemsize)
    first = address - address % LINE
    # XLA may copy all of the memory, and what lies on a further page might not be there.
    ends = address + array.nbytes - 1, first + size * array.itemsize - 1
    is_safe = ends[0] // mmap.PAGESIZE == ends[1] // mmap.PAGESIZE
    if is_safe and not misfit and array.flags.c_contiguous:
        return Lent(np.asarray(_Lines(array, first, size)), np.int32(start))
    memory = _aligned(size, array.dtype)
    memory[: array.size] = array.reshape(-1)
    return Lent(memory, np.int32(0))


class _Lines:
    """The memory around an array, which it keeps alive."""

    def __init__(self, owner: NDArray[Any], address: int, size: int) -> None:
        self.owner = owner
        layout = {"shape": (size,), "typestr": owner.dtype.str}
        self.__array_interface__ = {"version": 3, "data": (address, True), **layout}
