"""Subscripts of NumPy's arrays and scalars."""

import operator
from typing import Any

import numpy as np

from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.kinds.numpy_calls import call
from dy2st.runtime.objects import probes
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.lazy import force, same
from dy2st.values.numpy_arrays import NumpyArray, NumpyView
from dy2st.values.operations import (
    DECLINED,
    Rank,
)
from dy2st.values.plain import UNBOUND
from dy2st.values.scalars import NumpyScalar

_STAND_INS = NumpyArray | NumpyScalar


@operations.get_item.rule(_STAND_INS | np.ndarray, Rank.NUMPY)
def _get_item(trace: Trace, array: Any, index: Any) -> Any:
    if not isinstance(array, _STAND_INS | np.ndarray):
        return DECLINED
    return call(trace, operator.getitem, _with_an_axis(trace, array, index), {})


def _with_an_axis(trace: Trace, array: Any, index: Any) -> tuple[Any, Any]:
    """A mask of no axes picks once or never, as a mask of one item does along a new axis."""
    mask = force(index)
    data = mask.array if isinstance(mask, NumpyScalar) else None
    data = mask.data if isinstance(mask, NumpyArray) and mask.dtype == bool else data
    if not isinstance(data, Tracer) or data.shape or data.dtype != bool:
        return array, index
    array, mask = (call(trace, operator.getitem, (value, None), {}) for value in (array, mask))
    return array, mask


@operations.get_item.rule((type(np.r_), type(np.c_)), Rank.NUMPY)
def _concatenation(trace: Trace, joiner: Any, key: Any) -> Any:
    is_joiner = joiner is np.r_ or joiner is np.c_
    return call(trace, type(joiner).__getitem__, (joiner, key), {}) if is_joiner else DECLINED


@operations.set_item.rule(NumpyArray, Rank.NUMPY)
def _set_item(trace: Trace, array: Any, index: Any, value: Any) -> Any:
    if value is UNBOUND or not isinstance(array, NumpyArray):
        return DECLINED
    if isinstance(value, NumpyView) and value.base is array and value.indices:
        if same(value.indices[0], index) and probes.example(trace, array, 0).flags.writeable:
            return None  # The last step of `array[index] += other`.
    return call(trace, operator.setitem, (*_with_an_axis(trace, array, index), value), {})
