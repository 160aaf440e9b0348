"""The table of staged forms: NumPy's functions written with JAX's operations.

NumPy has been run on examples before a form is, so a form meets only arguments that NumPy accepts,
and is told the result's dtype. It has to get the values right, and the errors that depend on them.

A form's signature says what it covers, and each parameter's annotation how it is passed:

    @form(np.roll)
    def _roll(call: Call, a: Array, shift: Operand, axis: Axis = None) -> Array: ...

An `Array` (or `list[Array]`) is converted as by `np.asarray`, an `Operand` is passed as it is, and
any other argument must be a constant. A call that does not fit is left to NumPy (see `host.py`).
"""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.operands import Array, DType, Operand, Traced

Axis = int | tuple[int, ...] | None
Shape = int | Sequence[int]
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class NoForm(Exception):
    """This call has no staged form."""


@dataclass(frozen=True)
class Check:
    """Where `failed` is true, NumPy raises `error` with `message`: a template for `values`, or a
    function of them.

    With no `error`, the program cannot give NumPy's answer there, and `message` completes
    "this line ...".
    """

    failed: Array
    error: type[Exception] | None
    message: str | Callable[..., str]
    values: tuple[Array, ...] = ()


@dataclass
class Call:
    """What a form knows of its call, and what it reports besides its result."""

    expected: Any
    """NumPy's result for the examples."""
    checks: list[Check] = field(default_factory=list)
    writes: list[tuple[Operand, Array]] = field(default_factory=list)
    """The arguments that are changed in place, each with its new contents."""
    uses_host: bool = False

    @property
    def dtype(self) -> DType:
        """That of the result, or of the first of several."""
        return operands.dtype_of(next(operands.leaves(self.expected)))

    def fail_if(
        self, failed: Array, error: type[Exception], message: str | Function, *values: Array
    ) -> None:
        self.checks.append(Check(jnp.any(failed), error, message, values))

    def give_up_if(self, failed: Array, why: str) -> None:
        self.checks.append(Check(jnp.any(failed), None, why))

    def array(self, value: Operand, dtype: DType | None = None) -> Array:
        """`np.asarray(value, dtype)`."""
        dtype = operands.dtype_of(value) if dtype is None else operands.native(dtype)
        if not operands.is_stageable(dtype):
            raise NoForm
        if operands.is_constant(value):
            with np.errstate(all="ignore"):
                return operands.constant(np.asarray(value, dtype))
        if isinstance(value, list | tuple):
            return jnp.stack([self.item(part, dtype) for part in value])
        if operands.is_weak(value):
            self._check_range(value, dtype)
        return operands.cast(value.data, dtype)

    def item(self, value: Operand, dtype: DType) -> Array:
        """The same for what is stored in an array. There a NumPy scalar's range matters too."""
        is_scalar = isinstance(value, Traced) and isinstance(value.example, np.generic)
        if is_scalar and dtype.kind == "i":
            self._check_range(value, dtype)
        return self.array(value, dtype)

    def _check_range(self, number: Traced, dtype: DType) -> None:
        data, kind = number.data, operands.kind_of(number.data.dtype)
        if dtype.kind not in "iu" or kind not in "iuf":
            return
        limits = np.iinfo(dtype)
        message = functools.partial(_storing_error, type(number.example), dtype)
        if kind == "f":
            whole = jnp.trunc(data.astype(np.float64))
            self.fail_if(jnp.isnan(data), ValueError, message, data)
            is_out = (whole < float(limits.min)) | (whole >= float(limits.max + 1))
            self.fail_if(is_out, OverflowError, message, data)
        elif not np.can_cast(data.dtype, dtype):
            own = np.iinfo(data.dtype)
            low, high = map(data.dtype.type, (max(own.min, limits.min), min(own.max, limits.max)))
            self.fail_if((data < low) | (data > high), OverflowError, message, data)


def _storing_error(kind: type, dtype: DType, number: Any) -> str:
    return error_text(lambda: np.array([kind(number)], dtype))


def error_text(attempt: Callable[[], object]) -> str:
    """NumPy's own words for a failure that the program has found."""
    try:
        attempt()
    except Exception as error:
        return str(error)
    return ""


@dataclass(frozen=True)
class Form:
    """One entry of the table."""

    compute: Function
    writes: bool
    """Whether the function changes an operand."""

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.compute)

    def bind(self, args: Sequence[Operand], kwargs: dict[str, Operand]) -> inspect.BoundArguments:
        """Raises `NoForm` for a keyword that it lacks, or a traced value in a constant's place."""
        try:
            bound = self.signature.bind(None, *args, **kwargs)
        except TypeError:
            raise NoForm from None
        for name, value in bound.arguments.items():
            require(value is not np._NoValue)
            if self.signature.parameters[name].annotation not in _DATA:
                bound.arguments[name] = operands.with_sizes(value)
                require(operands.is_constant(bound.arguments[name]))
        return bound

    def __call__(self, call: Call, /, *args: Operand, **kwargs: Operand) -> Any:
        bound = self.bind(args, kwargs)
        for name, value in bound.arguments.items():
            parameter = self.signature.parameters[name]
            if parameter.annotation == list[Array] or (
                parameter.annotation is Array and parameter.kind is parameter.VAR_POSITIONAL
            ):
                rows = value if isinstance(value, list | tuple) else None
                bound.arguments[name] = [*(map(call.array, rows) if rows else call.array(value))]
            elif parameter.annotation is Array or (
                parameter.annotation == Array | None and value is not None
            ):
                bound.arguments[name] = call.array(value)
        return self.compute(call, *bound.args[1:], **bound.kwargs)


_DATA = (Array, Array | None, list[Array], Operand)
FORMS: dict[Any, Form] = {}
"""By function. SciPy's are listed by their dotted names, so that it need not be imported."""
_DOTTED: dict[str, list[str]] = {}


def form(*functions: Any, writes: bool = False) -> Callable[[F], F]:
    def register(compute: F) -> F:
        entry = Form(compute, writes)
        for function in functions:
            FORMS[function] = entry
            if isinstance(function, str):
                _DOTTED.setdefault(function.rpartition(".")[2], []).append(function)
        return compute

    return register


def form_for(function: Any) -> Form | None:
    name = getattr(function, "__name__", "")
    if issubclass(getattr(function, "__objclass__", object), np.generic):
        function = getattr(np.ndarray, name, None)  # A scalar's methods are a 0-d array's.
    for dotted in _DOTTED.get(name, ()):
        if getattr(sys.modules.get(dotted.rpartition(".")[0]), name, None) is function:
            return FORMS[dotted]
    return FORMS.get(function) if isinstance(function, Hashable) else None


def require(is_covered: object) -> None:
    if not is_covered:
        raise NoForm


def require_kinds(kinds: str, *arrays: Array) -> None:
    """Each array must be of one of these `kinds` of dtype, such as "iu" for integers."""
    require(all(operands.kind_of(array.dtype) in kinds for array in arrays))


def in_common(call: Call, *values: Operand) -> list[Array]:
    """The values as arrays of the one dtype that NumPy promotes them to."""
    types = [
        operands.example_of(v) if operands.is_weak(v) else operands.dtype_of(v) for v in values
    ]
    return [call.array(value, np.result_type(*types)) for value in values]


def for_arithmetic(array: Array) -> Array:
    """NumPy computes with half-precision floats in single precision, and rounds once."""
    is_half = operands.kind_of(array.dtype) == "f" and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_half else array
