"""Python's and NumPy's values as the arrays that a saved program takes and gives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.host.numbers import plain
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.values.numpy_arrays import NumpyBuffer, NumpyView
from dy2st.values.plain import NUMBERS
from dy2st.values.scalars import Exact, FreeSize, Scalar, ScalarType, python_type, staged


def type_of(value: object) -> type | None:
    """The eager type of a Python number or NumPy scalar, or of a stand-in for one."""
    kind = value.eager_type if isinstance(value, Scalar | FreeSize | Exact) else type(plain(value))
    return kind if kind in (bool, *NUMBERS) or issubclass(kind, np.number | np.bool_) else None


def array_of(value: Any, kind: type) -> jax.Array | None:
    """A number in the dtype that holds any of its `kind`. None for an `int` that is too large."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return None
    number = staged(value)
    array = number if isinstance(number, jax.Array) else exact(np.asarray(plain(number), kind))
    return cast(array, np.dtype(kind), weak=False)  # type: ignore[no-any-return]


def standing_for(kind: type, array: jax.Array) -> Scalar:
    return ScalarType(kind).of(array)


def exact(data: jax.Array | np.ndarray[Any, Any] | np.generic) -> jax.Array:
    """A NumPy value as a result of the program, in its own dtype."""
    if isinstance(data, jax.Array):
        return data
    return widths.compute_as([np.asarray(data).dtype], jnp.asarray, data)


def host_value(array: jax.Array) -> NumpyBuffer | Scalar:
    """What a 64-bit input stands for."""
    if array.shape:
        return NumpyBuffer(array, array.dtype)
    kind = array.dtype.type if array.dtype == np.uint64 else python_type(array.dtype)
    return standing_for(kind, array)


def buffer_of(view: NumpyView) -> NumpyBuffer:
    return NumpyBuffer(view.data, view.dtype)
