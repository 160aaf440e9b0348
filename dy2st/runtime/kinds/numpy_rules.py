"""Operators, attributes and calls on NumPy's arrays and scalars."""

from typing import Any

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.runtime.kinds import numbers, numpy_arrays
from dy2st.runtime.objects import probes, text
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.indexed import Rows
from dy2st.staging.trace import Trace
from dy2st.state.provenance import package_of
from dy2st.values import operations
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import (
    DECLINED,
    OPERATORS,
    UNARY_OPERATORS,
    Args,
    Kwargs,
    Rank,
    not_in_place,
)
from dy2st.values.scalars import NumpyScalar, with_free_sizes

_STAND_INS = NumpyArray | NumpyScalar


@operations.call_with.rule(object, Rank.NUMPY)
def _call(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    is_numpys = package_of(function) in ("numpy", "scipy", "ml_dtypes")
    return numpy_arrays.call(trace, function, args, kwargs) if is_numpys else DECLINED


@operations.unary.rule(_STAND_INS | np.generic | np.ndarray, Rank.NUMPY)
def _unary(trace: Trace, symbol: str, value: object) -> Any:
    return numpy_arrays.call(trace, UNARY_OPERATORS[symbol], (value,), {}, UNARY_OPERATORS[symbol])


@operations.truth.rule(NumpyArray, Rank.NUMPY)
def _truth(trace: Trace, array: NumpyArray) -> Any:
    return operations.truth(array.data)


@operations.length.rule(NumpyArray, Rank.NUMPY)
def _length(trace: Trace, array: NumpyArray) -> Any:
    data = array.data
    return with_free_sizes(data.shape[0]) if data.ndim else len(probes.example(trace, array))


@operations.by_position.rule(NumpyArray, Rank.NUMPY)
def _by_position(trace: Trace, array: NumpyArray) -> Rows | None:
    return Rows(array) if array.data.ndim else None


@operations.set_attribute.rule(NumpyArray, Rank.NUMPY)
def _set_attribute(trace: Trace, array: NumpyArray, name: str, value: object) -> None:
    raise Refusal(Reason.OPAQUE_OBJECT, f"a NumPy array, whose .{name} is assigned,")


@operations.binary.rule(_STAND_INS | np.ndarray, Rank.NUMPY)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if text.is_text(left):
        return DECLINED
    function, plain = OPERATORS[symbol], OPERATORS[not_in_place(symbol)]
    result = numpy_arrays.call(trace, plain, (left, right), {}, plain)
    if function is plain or not isinstance(left, NumpyArray):
        return result
    probe, other = probes.example(trace, (left, right))
    with probes.eagerly():
        if function(probe, other) is not probe:
            return result
    operations.set_item(left, ..., result)
    return left


@operations.get_attribute.rule(_STAND_INS, Rank.NUMPY)
def _get_attribute(trace: Trace, array: Any, name: str) -> Any:
    is_array = isinstance(array, NumpyArray)
    if name in ("item", "tolist"):
        return numbers.python_values(trace, array, name)
    if name in ("shape", "ndim", "size"):
        return with_free_sizes(getattr(numpy_arrays.data_of(array), name))
    if name in ("dtype", "itemsize", "nbytes", "__class__"):
        return getattr(probes.example(trace, array), name)
    if name in ("T", "real", "imag"):
        return numpy_arrays.call(
            trace, np.transpose if name == "T" else getattr(np, name), (array,), {}
        )
    if name == "fill" and is_array:
        return Direct(operations.set_item, array, ...)
    if name == "sort" and is_array:
        return Direct(
            lambda *a, **k: operations.set_item(
                array, ..., numpy_arrays.call(trace, np.sort, (array, *a), k)
            )
        )
    if not callable(getattr(probes.example(trace, array), name)) or name in (
        "resize",
        "setflags",
        "tofile",
        "dump",
    ):
        raise Refusal(Reason.UNSUPPORTED, f"the attribute .{name} of a NumPy array")
    method = getattr(np.ndarray if is_array else np.generic, name)
    return Direct(lambda *a, **k: numpy_arrays.call(trace, method, (array, *a), k))
