"""Stand-ins for single numbers."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host import conversions
from dy2st.host.expressions import Applied, Constant, Form
from dy2st.ir.jax_compat import TRACER_ERRORS, Tracer, cast, is_free, size_as_array
from dy2st.values.plain import NUMBERS, PLAIN
from dy2st.values.protocol import Compound, Contents, Examples, Forms, StandIn

_KINDS = {"b": bool, "i": int, "u": int, "c": complex}


def python_type(dtype: np.dtype[Any]) -> type:
    """What `.item()` gives for an array of this dtype."""
    return _KINDS.get(dtype.kind, float)


@dataclass(frozen=True)
class ScalarType:
    """What a 0-d array stands for in eager mode: a Python number or a NumPy scalar."""

    eager_type: type

    @property
    def is_python(self) -> bool:
        return self.eager_type in NUMBERS

    def of(self, array: jax.Array) -> "Scalar":
        return Number(array) if self.is_python else NumpyScalar(array, np.dtype(self.eager_type))


def standing_for(kind: ScalarType | None, array: jax.Array) -> Any:
    """With no `kind`, the array stands for itself."""
    return kind.of(array) if kind else array


class Scalar(Compound):
    """A number that depends on an array, and so is held in a 0-d tracer."""

    array: jax.Array

    @property
    def scalar_type(self) -> ScalarType:
        return ScalarType(self.eager_type)

    def layout(self) -> Hashable:
        return self.scalar_type

    def parts(self) -> Contents:
        return {"array": self.array}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return layout.of(parts["array"])  # type: ignore[no-any-return]

    def example(self, examples: Examples) -> Any:
        return self.eager_type(examples.fill)

    def for_library(self) -> jax.Array:
        # A tracer of its own, by which the number is known again if the library hands it back.
        return self.array & True if self.array.dtype == bool else self.array * 1

    def __jax_array__(self) -> jax.Array:
        return self.for_library()


class Number(Scalar):
    """A Python `bool`, `int`, `float` or `complex`, such as `int(x)` or a loop's counter."""

    def __init__(self, array: jax.Array, size: "FreeSize | None" = None) -> None:
        self.array, self.size_behind = array, size
        """A free size of at least 1 that it is known to equal."""
        self.all_digits: Any = None

    @property
    def eager_type(self) -> type:
        return python_type(self.array.dtype)

    def on_host(self, forms: Forms) -> Form:
        array = forms.array(self.array)
        return Applied(conversions.python_number, array) if forms.is_plain else array


class NumpyScalar(Scalar):
    """An `np.float32` or the like, such as an element of a NumPy array."""

    def __init__(self, array: jax.Array, dtype: np.dtype[Any]) -> None:
        self.array, self.dtype = array, dtype

    @property
    def eager_type(self) -> type:
        return self.dtype.type

    def on_host(self, forms: Forms) -> Form:
        return Applied(conversions.numpy_scalar, forms.array(self.array), Constant(self.dtype))


class FreeSize(StandIn):
    """An `int` that is the size of an axis, and is not fixed: a saved model's batch size, say.

    It wraps JAX's symbolic size, which would answer `==` with a silent False.
    """

    def __init__(self, size: Any) -> None:
        self.size = size

    @property
    def eager_type(self) -> type:
        return int

    @property
    def is_positive(self) -> bool:
        """Whether it is at least 1 whatever the inputs are."""
        with contextlib.suppress(*TRACER_ERRORS):
            return bool(self.size > 0)
        return False

    def example(self, examples: Examples) -> int:
        return 2

    def on_host(self, forms: Forms) -> Form:
        return size_as_number(self).on_host(forms)  # type: ignore[no-any-return]

    def for_library(self) -> Any:
        return self.size

    def concrete(self) -> Any:
        raise Refusal(Reason.NEEDS_VALUE, f"this use of the free size {self.size}")


def with_free_sizes(value: Any) -> Any:
    """A size or a shape as JAX gives it, with a `FreeSize` for each symbolic size."""
    if type(value) is tuple:
        return tuple(map(with_free_sizes, value)) if any(map(is_free, value)) else value
    return FreeSize(value) if is_free(value) else value


class Exact(StandIn):
    """A Python value that differs between calls or trips, but depends on no array.

    Python itself computes it, so nothing is lost to an array's width.
    """

    sample: Any
    """One of its values. All have the same type."""

    @property
    def eager_type(self) -> type:
        return type(self.sample)

    def example(self, examples: Examples) -> Any:
        return self.sample

    def staged(self) -> Any:
        """The value as a 0-d array."""
        raise NotImplementedError

    def for_library(self) -> Any:
        return self.staged()


def as_number(array: Any, kind: type | None = None) -> Any:
    """The Python number with the value of a one-element array: a `Number`, unless it is known."""
    kind = kind or python_type(array.dtype)
    if not isinstance(array, Tracer):
        return kind(array)
    scalar = array.reshape(()) if array.shape else array
    return Number(cast(scalar, jax.dtypes.canonicalize_dtype(kind), weak=kind is not bool))


def size_as_number(value: Any) -> Any:
    """A free size as a traced number. Any other value is left as it is."""
    if not isinstance(value, FreeSize):
        return value
    number = as_number(size_as_array(value.size), int)
    number.size_behind = value if value.is_positive else None
    return number


def staged(value: Any) -> Any:
    """The array that holds a stand-in for a number. Any other value is left as it is."""
    if isinstance(value, Scalar):
        return value.array
    if isinstance(value, FreeSize):
        return size_as_array(value.size)
    return value.staged() if isinstance(value, Exact) else value


def is_exact(value: object) -> bool:
    """Whether Python can compute with it while tracing."""
    if type(value) is tuple:
        return all(type(item) in PLAIN for item in value)
    return type(value) in PLAIN or isinstance(value, Exact | np.generic)


def is_python_number(value: object) -> bool:
    return (value.eager_type if isinstance(value, Number | Exact) else type(value)) in NUMBERS
