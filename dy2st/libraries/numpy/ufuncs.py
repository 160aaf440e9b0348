"""Ufuncs and the operators that stand for them. NumPy's own table of loops chooses the dtypes."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from dy2st.libraries.numpy import kernels, operands, ties
from dy2st.libraries.numpy.forms import Call, Function, NoForm, for_arithmetic, form, require
from dy2st.libraries.numpy.kernels import KERNELS
from dy2st.libraries.numpy.operands import Array, DType, Operand, Traced

COMPARISONS: dict[Any, np.ufunc] = {
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
}
OPERATORS: dict[Any, np.ufunc] = COMPARISONS | {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    operator.abs: np.absolute,
    abs: np.absolute,
    divmod: np.divmod,
}
_REGROUPED = (np.add, np.subtract, np.multiply)
"""XLA would combine the constants of two of these in a row."""


def loop_dtypes(ufunc: np.ufunc, inputs: Operand, dtype: DTypeLike | None = None) -> list[DType]:
    """Those of the inputs and then the outputs, in the loop that NumPy picks."""
    given = [
        type(operands.example_of(value)) if operands.is_weak(value) else operands.dtype_of(value)
        for value in inputs
    ]
    if all(map(operands.is_weak, inputs)):
        given = [operands.dtype_of(value) for value in inputs]
    fixed = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    found = ufunc.resolve_dtypes((*given, *(None,) * ufunc.nout), signature=fixed)
    require(all(map(operands.is_stageable, found)))
    return list(found)


def apply(call: Call, ufunc: np.ufunc, *inputs: Operand, dtype: DTypeLike | None = None) -> Any:
    """`ufunc(*inputs)`. Other forms use it too, so an input may also be a bare JAX array."""
    inputs = tuple(map(as_operand, inputs))
    if ufunc in COMPARISONS.values() and all(_is_integer(value) for value in inputs):
        return _compare_integers(call, ufunc, *inputs)
    dtypes = loop_dtypes(ufunc, inputs, dtype)
    arrays = [for_arithmetic(call.array(v, d)) for v, d in zip(inputs, dtypes, strict=False)]
    if ufunc is np.power:
        # The dtype of `flags ** n` depends on whether `n` is 2.
        require(operands.dtype_of(inputs[0]).kind != "b" or not _is_traced_number(inputs[1]))
        result = _power(call, inputs, *arrays)
    elif ufunc in ties.EXTREMES and ties.may_tie(dtypes[0], *inputs):
        result = ties.extreme(ufunc, dtypes[0], arrays[0], arrays[1])
    else:
        require(all(operands.kind_of(array.dtype) in KERNELS[ufunc].kinds for array in arrays))
        if ufunc in _REGROUPED and any(map(operands.is_constant, inputs)):
            arrays = [
                array if operands.is_constant(value) else operands.rounded(array)
                for array, value in zip(arrays, inputs, strict=True)
            ]
        if ufunc is np.add:  # The passes keep the sum with a zero only if they can see it.
            pairs = zip(arrays, inputs, strict=True)
            arrays = [
                jnp.zeros_like(array) if _is_zeros(value) else array for array, value in pairs
            ]
        result = KERNELS[ufunc].compute(*arrays)
    if ufunc.nout == 1:
        return operands.cast(result, dtypes[-1])
    return tuple(map(operands.cast, result, dtypes[ufunc.nin :]))


def _is_zeros(value: Operand) -> bool:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return is_real and not value.any() and not np.signbit(value).any()


def as_operand(value: Operand) -> Operand:
    return Traced(value, np.zeros((), value.dtype)) if isinstance(value, Array) else value


def _is_traced_number(value: Operand) -> bool:
    return isinstance(value, Traced) and type(value.example) is int


def _is_integer(value: Operand) -> bool:
    return type(value) is int or operands.dtype_of(value).kind in "iu"


def _compare_integers(call: Call, ufunc: np.ufunc, left: Operand, right: Operand) -> Array:
    """They are compared by value, even where no dtype holds both."""
    sides = []
    for value, other in ((left, right), (right, left)):
        if type(value) is not int:
            sides.append(call.array(value))
            continue
        limits = np.iinfo(operands.dtype_of(other))
        if not limits.min <= value <= limits.max:
            signs = [(v > 0) - (v < 0) if v is value else 0 for v in (left, right)]
            return jnp.full(call.array(other).shape, ufunc(*signs))
        sides.append(call.array(value, limits.dtype))
    x, y = sides
    compare, common = KERNELS[ufunc].compute, np.promote_types(x.dtype, y.dtype)
    if common.kind != "f":
        result: Array = compare(x.astype(common), y.astype(common))
        return result
    if_negative = ufunc(-1, 0) if x.dtype.kind == "i" else ufunc(0, -1)
    as_unsigned = compare(x.astype(np.uint64), y.astype(np.uint64))
    return jnp.where((x if x.dtype.kind == "i" else y) < 0, if_negative, as_unsigned)


def _power(call: Call, inputs: Operand, x: Array, y: Array) -> Array:
    base, exponent = inputs
    is_known = operands.is_constant(exponent) and np.ndim(exponent) == 0
    known = np.asarray(exponent).item() if is_known else None
    if x.dtype.kind in "iu":
        if known is not None and known >= 0:
            return lax.integer_pow(x, int(known)) if known < 2**31 else kernels.power(x, y)
        message = "Integers to negative integer powers are not allowed."
        call.fail_if(jnp.broadcast_arrays(x, y)[1] < 0, ValueError, message)
    elif known in (1, 2):
        return x if known == 1 else x * x
    elif x.dtype.kind == "c":
        raise NoForm
    elif known == 0.5 and not np.isscalar(operands.example_of(base)):
        root: Array = KERNELS[np.sqrt].compute(x)  # NumPy's shortcut, which differs at -inf.
        return root
    return kernels.power(x, y)


def _register(ufunc: np.ufunc) -> None:
    @form(ufunc, *(function for function, same in OPERATORS.items() if same is ufunc))
    def _ufunc(call: Call, *inputs: Operand, dtype: DTypeLike | None = None) -> Any:
        require(len(inputs) == ufunc.nin)
        return apply(call, ufunc, *inputs, dtype=dtype)


def _register_in_place(function: Function, ufunc: np.ufunc) -> None:
    @form(function, writes=True)
    def _in_place(call: Call, target: Operand, other: Operand, /) -> Array:
        call.writes.append((target, operands.cast(apply(call, ufunc, target, other), call.dtype)))
        return call.writes[-1][1]


for _ufunc in KERNELS:
    _register(_ufunc)
for _function, _ufunc in OPERATORS.items():
    if _in_place := getattr(operator, "i" + _function.__name__.rstrip("_"), None):
        _register_in_place(_in_place, _ufunc)


@form(np.ufunc.outer)
def _outer(call: Call, ufunc: np.ufunc, a: Array, b: Array, /) -> Any:
    require(ufunc in KERNELS)
    return apply(call, ufunc, a.reshape(a.shape + (1,) * b.ndim), b)
