"""Operators, attributes and built-in functions on NumPy's arrays and scalars."""

import operator
import warnings
from types import BuiltinFunctionType
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.memory_order import order_of
from dy2st.ir import widths
from dy2st.ir.jax_compat import Tracer
from dy2st.libraries.numpy.views import Selector
from dy2st.runtime.kinds import numbers, numpy_composites, numpy_rows  # noqa: F401 (they add rules)
from dy2st.runtime.kinds.numpy_calls import call
from dy2st.runtime.kinds.numpy_operands import store
from dy2st.runtime.objects import probes, text
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.indexed import Rows
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace
from dy2st.state.provenance import package_of
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray, NumpyBuffer, NumpyView, is_plain_array
from dy2st.values.operations import (
    DECLINED,
    DIVISIONS,
    OPERATORS,
    UNARY_OPERATORS,
    Args,
    Kwargs,
    Rank,
    not_in_place,
)
from dy2st.values.plain import UNBOUND
from dy2st.values.scalars import (
    Exact,
    NumpyScalar,
    Scalar,
    as_number,
    is_exact,
    is_python_number,
    staged,
    with_free_sizes,
)

_STAND_INS = NumpyArray | NumpyScalar
_BY_FUNCTION: dict[str, Any] = {
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
}
_REFUSED_METHODS = ("resize", "setflags", "tofile", "dump")
_LONG = 16  # From this length on, Python's loop over a vector is replaced by NumPy's.


@operations.call_with.rule(object, Rank.NUMPY)
def _call(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    is_numpys = package_of(function) in ("numpy", "scipy", "ml_dtypes")
    return call(trace, function, args, kwargs) if is_numpys else DECLINED


@operations.unary.rule(_STAND_INS | np.generic | np.ndarray, Rank.NUMPY)
def _unary(trace: Trace, symbol: str, value: object) -> Any:
    return call(trace, UNARY_OPERATORS[symbol], (value,), {})


@operations.binary.rule(_STAND_INS | np.ndarray | np.generic, Rank.NUMPY)
def _binary(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    if text.is_text(left) or (is_exact(left) and is_exact(right)):
        return DECLINED
    if isinstance(left, list) and (symbol == "+=" or not isinstance(right, NumpyArray)):
        return DECLINED
    if symbol in ("==", "!=") and (_is_never_equal(left, right) or _is_never_equal(right, left)):
        return OPERATORS[symbol](*probes.example(trace, (left, right)))
    is_written = isinstance(left, NumpyArray | np.ndarray) and not is_plain_array(left)
    symbol = symbol if is_written else not_in_place(symbol)
    if isinstance(left, jax.Array) or isinstance(right, jax.Array):
        return DECLINED if symbol == not_in_place(symbol) else _with_jax(trace, symbol, left, right)
    if symbol in DIVISIONS and all(
        is_python_number(value) or trace.merges.may_be_pythons(value) for value in (left, right)
    ):
        _leave_zero_to_python(trace, right)
    return call(trace, OPERATORS[symbol], (left, right), {})


def _leave_zero_to_python(trace: Trace, divisor: object) -> None:
    """Python raises where NumPy gives NaN or an infinity."""
    is_zero = operations.truth(operations.binary("==", divisor, 0))
    if is_zero is not False:
        test = jax.numpy.asarray(True) if is_zero is True else staged(is_zero)
        redo_in_python_if(trace, test, "divides by zero what may be a Python number or NumPy's")


def _is_never_equal(value: object, other: object) -> bool:
    """As in `x == limit`, where the limit is None. That would be a call to the host."""
    return isinstance(value, NumpyScalar) and (other is None or type(other) is str)


@operations.binary.rule(Exact, Rank.NUMPY)
def _on_a_changing_scalar(trace: Trace, symbol: str, left: Any, right: Any) -> Any:
    is_numpys = any(isinstance(v, Exact) and v.is_numpys for v in (left, right))
    return _binary(trace, symbol, left, right) if is_numpys else DECLINED


def _with_jax(trace: Trace, symbol: str, array: NumpyArray, other: jax.Array) -> Any:
    """Whether `array += other` is done in place is for the two libraries to settle."""
    probe, other_probe = probes.example(trace, (array, other))
    with probes.eagerly():
        is_in_place = OPERATORS[symbol](probe, other_probe) is probe
    if is_in_place:
        return call(trace, OPERATORS[symbol], (array, other), {})
    return operations.binary(not_in_place(symbol), array, other)


@operations.truth.rule(NumpyArray, Rank.NUMPY)
def _truth(trace: Trace, array: NumpyArray) -> Any:
    if not isinstance(data := array.data, Tracer):
        return bool(data)
    if data.size != 1:
        bool(probes.example(trace, array, 0))  # Raises the error that eager mode gives.
    return operations.truth(widths.compute(lambda: data != 0))


def _data(value: NumpyArray | Scalar) -> Any:
    return value.data if isinstance(value, NumpyArray) else value.array


@operations.contains.rule(NumpyArray, Rank.NUMPY)
def _contains(trace: Trace, array: object, item: object) -> Any:
    if not isinstance(array, NumpyArray):
        return DECLINED
    return call(trace, operator.contains, (array, item), {})


@operations.length.rule(NumpyArray, Rank.NUMPY)
def _length(trace: Trace, array: NumpyArray) -> Any:
    data = array.data
    return with_free_sizes(data.shape[0]) if data.ndim else len(probes.example(trace, array))


@operations.by_position.rule(NumpyArray, Rank.NUMPY)
def _by_position(trace: Trace, array: NumpyArray) -> Rows | None:
    return Rows(array) if array.data.ndim else None


@operations.get_attribute.rule(_STAND_INS, Rank.NUMPY)
def get_attribute(trace: Trace, array: Any, name: str) -> Any:
    if name in ("item", "tolist"):
        return numbers.python_values(trace, array, name)
    if name in ("shape", "ndim", "size"):
        return with_free_sizes(getattr(_data(array), name))
    if name in ("dtype", "itemsize"):
        return array.dtype if name == "dtype" else array.dtype.itemsize
    if name == "__class__":
        return array.eager_type
    cls = np.ndarray if isinstance(array, NumpyArray) else array.eager_type
    member = getattr(cls, name, None) or getattr(probes.example(trace, array, 0), name)
    if name in _BY_FUNCTION:
        return call(trace, _BY_FUNCTION[name], (array,), {})
    if name == "nbytes":
        return with_free_sizes(_data(array).size * array.dtype.itemsize)
    if not callable(member) or name in _REFUSED_METHODS:
        raise Refusal(Reason.UNSUPPORTED, f"the attribute .{name} of a NumPy array")
    return Direct(lambda *args, **kwargs: operations.call(member, (array, *args), kwargs))


@operations.set_attribute.rule(NumpyArray, Rank.NUMPY)
def set_attribute(trace: Trace, array: NumpyArray, name: str, value: Any) -> None:
    if name in ("real", "imag") and value is not UNBOUND:
        return operations.set_item(get_attribute(trace, array, name), ..., value)
    if not hasattr(np.ndarray, name):  # NumPy raises, which code that also takes pandas catches.
        setattr(probes.example(trace, array, 0), name, None)
    if name != "shape" or value is UNBOUND or not _is_private(trace, array):
        raise Refusal(Reason.OPAQUE_OBJECT, f"a NumPy array, whose .{name} is assigned,")
    reshaped = call(trace, np.reshape, (array, value), {})
    example = probes.example(trace, array, 0)
    with warnings.catch_warnings(action="ignore"):
        example.shape = _data(reshaped).shape  # Raises where that would take a copy.
    if isinstance(array, NumpyView):
        before = NumpyView(array.base, array.select, array.indices, array.dtype)
        select = Selector.of(np.reshape, (example.shape,), {}, None)
        array.base, array.select, array.indices = before, select, ()
        array.last_read = None, None, None
    else:
        store(trace, array, reshaped.data)
    array.has_views = False


def _is_private(trace: Trace, array: NumpyArray) -> bool:
    """Whether no view, no caller and no other path relies on the array's shape."""
    is_packed = not isinstance(array, NumpyBuffer) or not order_of(array.blank())
    made_at = array.made_at if isinstance(array, NumpyView) else trace.journal.birth(array)
    is_new = made_at > trace.region.start.time and not trace.shadows.is_outside(array)
    return is_new and is_packed and not array.has_views and not trace.parked_since(made_at)


@operations.call.rule(BuiltinFunctionType, Rank.NUMPY)
def _built_in(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or not args or not isinstance(array := force(args[0]), _STAND_INS):
        return DECLINED
    if function is round and len(args) == 2 and isinstance(array, NumpyScalar):
        return DECLINED if args[1] is None else call(trace, np.round, args, {})
    if function not in (sum, any, all) or args[1:]:
        return DECLINED
    if not isinstance(data := _data(array), Tracer) or data.ndim != 1:
        return DECLINED
    if function in (any, all):
        return as_number(call(trace, np.any if function is any else np.all, args, {}).array, bool)
    if not isinstance(data.size, int) or data.size < _LONG or data.dtype.kind not in "iu":
        return DECLINED
    return call(trace, np.sum, args, {"dtype": data.dtype})
