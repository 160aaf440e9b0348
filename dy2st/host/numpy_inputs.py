"""Keeping a running program away from the caller's NumPy arrays.

A call returns before its program has run, and XLA reads a NumPy input where it lies. So a caller
that refills its buffer for the next batch would change the results of earlier calls.
"""

from typing import Any

import numpy as np

_ALIGNMENT = 64
_WORTH_ALIGNING = 2**15  # Bytes.


def private_copy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A large one is aligned as XLA needs it, which then does not copy it a second time.

    None is needed if the owner of the memory says that it is never written to again.
    """
    if hasattr(type(array.base), "__dy2st_is_final__"):
        return array
    if array.nbytes < _WORTH_ALIGNING:
        return array.copy()
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy: np.ndarray[Any, Any] = (
        memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    )
    np.copyto(copy, array)
    return copy
