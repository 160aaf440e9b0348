"""`x[start:stop:step] = number` where the step is not fixed, as a loop over those items."""

from typing import Any

import jax.numpy as jnp

from dy2st.ir.arrays import is_free
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.sizes.book import FAR
from dy2st.runtime.objects.indexed import Indexed
from dy2st.runtime.objects.sizes import is_traced_integer
from dy2st.runtime.statements.loops import for_
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, int_bounds
from dy2st.values import operations
from dy2st.values.bounds import Bounds
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.scalars import Number, NumpyScalar, Scalar, as_index, is_python_number


class _Strided(Indexed):
    """The positions that a slice with a positive step picks along an axis of this length."""

    def __init__(self, start: Any, stop: Any, step: Any, length: int) -> None:
        def clamped(end: Any, default: int) -> Any:
            end = as_index(default if end is None else end)
            return jnp.clip(jnp.where(end < 0, end + length, end), 0, length)

        self.start, self.step = clamped(start, 0), jnp.clip(as_index(step), 1, length)
        span = jnp.maximum(clamped(stop, length) - self.start, 0)
        self.count, self.last = Number(-(-span // self.step), Bounds(0, length)), length - 1

    def at(self, position: Any) -> Any:
        place = jnp.clip(self.start + as_index(position) * self.step, 0, self.last)
        return Number(place, Bounds(0, self.last))


def _may_be_a_step(step: object) -> bool:
    if isinstance(step, ExactPerTrip):
        return (int_bounds(step) or [0])[0] > 0
    return isinstance(step, Scalar) and is_traced_integer(step)


@operations.set_item.rule(NumpyArray, Rank.NUMPY + 1)
def _set_each(trace: Trace, array: Any, index: Any, value: Any) -> Any:
    if type(index) is not slice or not isinstance(array, NumpyArray):
        return DECLINED
    start, stop, step = map(force, (index.start, index.stop, index.step))
    if not _may_be_a_step(step) or not (is_python_number(value) or isinstance(value, NumpyScalar)):
        return DECLINED
    shape = array.data.shape
    are_ends = all(
        end is None or type(end) is int or is_traced_integer(end) for end in (start, stop)
    )
    if not are_ends or not shape or any(map(is_free, shape)) or not 0 < shape[0] < FAR:
        return DECLINED
    if isinstance(step, Scalar):
        redo_in_python_if(trace, as_index(step) < 1, "has a slice whose step is not positive")
    elif not isinstance(array.data, Tracer):
        return DECLINED  # Unrolled, a table of constants stays one.
    operations.set_item(array, slice(0, 0), value)  # NumPy's errors need no item.
    for_(_Strided(start, stop, step, shape[0]), lambda at: operations.set_item(array, at, value))
    return None
