"""Stand-ins for single numbers."""

import contextlib
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from dy2st.errors import Reason, Refusal
from dy2st.host import conversions
from dy2st.host.expressions import Applied, Constant, Form
from dy2st.ir import widths
from dy2st.ir.arrays import cast, is_free, size_as_array
from dy2st.ir.jax_compat import TRACER_ERRORS, Tracer
from dy2st.ir.sizes.examples import example_size
from dy2st.ir.sizes.size import Size, is_known_on_host
from dy2st.values.bounds import INT32, INT64, SMALL, Bounds
from dy2st.values.operations import Operation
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
    bounds: Bounds | None = None
    """The range of a Python `int`, if more is known than its array's dtype says."""
    is_short: bool = False
    """Whether a Python `float` has so few digits that 32 bits keep them, as with 0.1."""

    @property
    def is_python(self) -> bool:
        return self.eager_type in NUMBERS

    def of(self, array: jax.Array) -> "Scalar":
        if self.is_python:
            return Number(array, self.bounds, self.is_short)
        return NumpyScalar(array, np.dtype(self.eager_type))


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
        with widths.as_user():
            return self._anew(cast(self.array, canonicalize_dtype(self.array.dtype), weak=False))

    def _anew(self, array: jax.Array) -> jax.Array:
        """A tracer of its own, by which the number is known again if a library hands it back."""
        if array is not self.array:
            return array
        return array & True if array.dtype == bool else array * 1

    def __jax_array__(self) -> jax.Array:
        return self.for_library()


class Number(Scalar):
    """A Python `bool`, `int`, `float` or `complex`, such as `int(x)` or a loop's counter.

    Its array has 64 bits, or 32 where those are known to hold the value.
    """

    def __init__(self, array: jax.Array, bounds: Bounds | None = None, is_short: bool = False):
        kind = array.dtype.kind
        self.array, self.is_short = array, is_short or array.dtype == np.float32
        self.bounds = (bounds or Bounds.of_dtype(array.dtype)) if kind in "bi" else INT64
        self.size_behind: FreeSize | None = None
        """A free size of at least 1 that it is known to equal."""

    @property
    def eager_type(self) -> type:
        return python_type(self.array.dtype)

    @property
    def scalar_type(self) -> ScalarType:
        kind = self.eager_type
        return ScalarType(kind, self.bounds if kind is int else None, self.is_short)

    @property
    def suits_jax(self) -> bool:
        return self.eager_type is not int or self.bounds.suits_jax

    def for_library(self) -> jax.Array:
        if not (self.suits_jax or widths.user_is_wide()):
            require_32_bits(self)
        return self._anew(conversions.as_jax_takes_it(self.array))

    def on_host(self, forms: Forms) -> Form:
        array = forms.array(self.array)
        if forms.is_piece:
            return Applied(conversions.plain_number, array)
        return Applied(conversions.python_number, array, Constant(self.suits_jax))


require_32_bits = Operation(StandIn.concrete)
"""Stages the check that an integer fits JAX's default width."""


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
        """Whether it is a saved model's, and at least 1 whatever the inputs are."""
        if type(self.size) is Size:
            return False
        with contextlib.suppress(*TRACER_ERRORS):
            return bool(self.size > 0)
        return False

    def as_exact(self) -> "Exact | None":
        """The same number as the host computes it, if it follows from the call's inputs alone."""
        if type(self.size) is not Size or not is_known_on_host(self.size.polynomial):
            return None
        exact: Exact = self.size.polynomial.original.evaluate(
            lambda unknown: unknown.number_on_host, lambda n, _: (n + abs(n)) // 2
        )
        return exact

    def example(self, examples: Examples) -> int:
        return example_size(self.size)

    def on_host(self, forms: Forms) -> Form:
        exact = self.as_exact()
        return forms.of(size_as_number(self) if exact is None else exact)

    def for_library(self) -> Any:
        return self.size

    def concrete(self) -> Any:
        if (exact := self.as_exact()) is not None:
            return exact.concrete()
        name = "a size that depends on an array" if type(self.size) is Size else None
        raise Refusal(Reason.NEEDS_VALUE, f"this use of {name or f'the free size {self.size}'}")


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

    @property
    def is_numpys(self) -> bool:
        return isinstance(self.sample, np.generic)

    def example(self, examples: Examples) -> Any:
        return self.sample

    @property
    def scalar_type(self) -> ScalarType | None:
        """What its array stands for, if one can hold all of its values."""
        raise NotImplementedError

    def array(self, dtype: np.dtype[Any], weak: bool) -> Any:
        """The value as a 0-d array, which may be of a narrower `dtype` than holds all digits."""
        raise NotImplementedError

    def staged(self) -> Any:
        """The value as a 0-d array that holds it exactly."""
        if (kind := self.scalar_type) is None:
            return self.concrete()
        return self.array(exact_dtype(kind), weak=kind.eager_type is int)

    def for_library(self) -> Any:
        kind = self.scalar_type
        with widths.as_user():
            dtype = canonicalize_dtype(self.eager_type) if kind else None
        if not (kind and dtype) or (kind.bounds and not kind.bounds.within(Bounds.of_dtype(dtype))):
            return self.concrete()
        return self.array(dtype, weak=self.eager_type in (int, float, complex))


def exact_dtype(kind: ScalarType) -> np.dtype[Any]:
    return kind.bounds.dtype if kind.bounds else np.dtype(kind.eager_type)


def as_number(array: Any, kind: type | None = None, bounds: Bounds | None = None) -> Any:
    """The Python number with the value of a one-element array: a `Number`, unless it is known.

    The value must be one that an `int` can have in 64 bits, if that is the `kind`.
    """
    kind = kind or python_type(array.dtype)
    if not isinstance(array, Tracer):
        return kind(array)
    scalar = widths.compute_as([array.dtype], jnp.reshape, array, ()) if array.shape else array
    dtype: np.dtype[Any] = np.dtype(kind)
    if kind is int:
        is_whole = array.dtype.kind in "biu" and array.dtype != np.uint64
        bounds = bounds or (Bounds.of_dtype(array.dtype) if is_whole else INT64)
        dtype = bounds.dtype
    elif kind is float and python_type(array.dtype) is float and array.dtype.itemsize <= 4:
        dtype = np.dtype(np.float32)
    return Number(cast(scalar, dtype, jax.typeof(scalar).weak_type and kind is not bool), bounds)


def as_count(array: jax.Array) -> Any:
    """The same for a length or a position, which memory keeps far from any limit."""
    return as_number(array, int, Bounds(0, SMALL.high))


def as_scalar(value: Any) -> Any:
    """An exact value or a free size as a `Scalar`. Any other value is left as it is."""
    if isinstance(value, Exact) and (kind := value.scalar_type):
        return kind.of(value.staged())
    return value.concrete() if isinstance(value, Exact) else size_as_number(value)


def rows_for_library(rows: jax.Array, kind: ScalarType | None) -> jax.Array:
    """What JAX makes of a list of the numbers that the rows of an array stand for."""
    if kind is None:
        return rows
    if not kind.is_python:
        with widths.as_user():
            return cast(rows, canonicalize_dtype(rows.dtype), weak=False)  # type: ignore[no-any-return]
    if kind.eager_type is int and not (kind.bounds and kind.bounds.suits_jax):
        for end in (jnp.min, jnp.max):
            Number(widths.compute(end, rows)).for_library()
    return conversions.as_jax_takes_it(rows)


def as_index(value: Any) -> Any:
    """An integer of any kind as an int32 array, for a position or a length. It saturates."""
    array = staged(value)
    if not isinstance(array, jax.Array):
        array = min(max(operator.index(array), INT32.low), INT32.high)
    elif not (own := Bounds.of_dtype(array.dtype)).within(INT32):
        array = widths.compute(jnp.clip, array, max(own.low, INT32.low), INT32.high)
    return cast(array, np.dtype(np.int32), weak=False)


def size_as_number(value: Any) -> Any:
    """A free size as a traced number. Any other value is left as it is."""
    if not isinstance(value, FreeSize):
        return value
    bounds = SMALL._replace(low=1) if value.is_positive else SMALL
    number = as_number(size_as_array(value.size), int, bounds)
    number.size_behind = value if value.is_positive else None
    return number


def staged(value: Any) -> Any:
    """The array, of up to 64 bits, that holds a stand-in for a number, or else the value itself."""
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
