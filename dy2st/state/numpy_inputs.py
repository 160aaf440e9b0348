"""The stand-in for a NumPy array of the caller's, and the guards that it rests on."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from dy2st.host.expressions import Aspect, Code, Source, calling
from dy2st.host.memory_order import in_native_order, order_of
from dy2st.ir import widths
from dy2st.state.provenance import describe
from dy2st.state.reads import Reads
from dy2st.values.numpy_arrays import NumpyBuffer, UntrackedArray


def numpy_shadow(
    real: NDArray[Any], source: Source, reads: Reads, new_input: Callable[[Source, Any], Any]
) -> NumpyBuffer | UntrackedArray:
    reads.guard_type(source, type(real))
    if type(real) is not np.ndarray:
        return UntrackedArray(type(real), f"{source.label}, {describe(real)},")
    is_number = real.dtype.kind in "biufc" or jnp.issubdtype(real.dtype, np.floating)
    if not is_number or real.dtype.type in (np.longdouble, np.clongdouble):
        reads.guard(Code("{}.dtype == {}", source, real.dtype), source.label, Aspect.TYPE)
        return UntrackedArray(np.ndarray, f"{source.label}, an array of {real.dtype},")
    for code in _guards(real, source):
        reads.guard(code, source.label, Aspect.SHAPE)
    if not real.dtype.isnative:
        source = reads.define(calling(in_native_order, source), source.label)
    with widths.wide():
        return NumpyBuffer.like(real, new_input(source, in_native_order(real)))


def _guards(real: NDArray[Any], source: Source) -> list[Code]:
    """That an array is writable is checked only if it is written to."""
    guards = [Code("{}.dtype == {}", source, real.dtype)]
    if order := order_of(real):
        guards.append(Code("{}({}) == {}", order_of, source, order))
    else:
        guards.append(Code("{}.flags.c_contiguous", source))
    return guards if real.flags.writeable else [*guards, Code("not {}.flags.writeable", source)]
