"""Giving a library an outside NumPy array as it is, where it needs the values.

`jnp.split(x, model.cuts)` compiles under `jax.jit`, which takes the array for a constant. A trace
first makes it an input. If the call fails so, the program is held to the array's values instead.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dy2st.host.expressions import Aspect, Code
from dy2st.staging.merge import same_contents
from dy2st.staging.trace import Trace
from dy2st.values.numpy_arrays import NumpyBuffer

_MAX_BYTES = 1 << 16


def can_be_constant(trace: Trace, value: object) -> bool:
    """Not an argument itself, whose values would take a compilation for each call."""
    origin = trace.shadows.origins.get(id(value))
    if origin is None or type(value) is not NumpyBuffer or type(origin.real) is not np.ndarray:
        return False
    is_argument = origin.source.code.template in ("args[{}]", "kwargs[{}]")
    is_small = origin.real.nbytes <= _MAX_BYTES
    return is_small and not is_argument and same_contents(value.parts(), origin.initial)


def as_constant(trace: Trace, value: object) -> NDArray[Any]:
    origin = trace.shadows.origins[id(value)]
    source, copy = origin.source, np.array(origin.real)
    code = Code("{0}.shape == {1} and {0}.tobytes() == {2}", source, copy.shape, copy.tobytes())
    trace.shadows.reads.guard(code, source.label, Aspect.VALUE)
    copy.flags.writeable = False
    return copy
