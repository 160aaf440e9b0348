"""The size of an axis that is known only at run time, as it appears in a tracer's shape.

JAX traces any of its functions on such shapes, as it does for `jax.export`. But JAX's own symbolic
sizes are at least 1 and answer `==` with a silent False. A `Size` may be 0, and a test that its
range does not settle raises `Undecided`, which says what was asked, so that the caller can stage
both answers. For a size that the host knows, the test is answered and noted as an assumption.
"""

from __future__ import annotations

import contextlib
import math
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core

from dy2st.ir.sizes.polynomials import Factor, Free, Polynomial, Positive, Quotient, Unknown

if TYPE_CHECKING:
    _FreeSize = object
else:
    # JAX takes an instance of this class, or of a subclass, for a number wherever it takes one.
    _FreeSize = type(jax.export.symbolic_shape("size")[0])

Dim: TypeAlias = Any
"""An entry of a shape: an `int`, a `Size`, or a free size of a saved model."""
Shape: TypeAlias = tuple[Dim, ...]

size_value_p = core.Primitive("dy2st_size_value")
size_value_p.def_abstract_eval(lambda *, size, dtype: jax.core.ShapedArray((), dtype, True))


class Question(NamedTuple):
    """Whether `difference` is 0, or if not `is_equality`, whether it is at least 0."""

    difference: Polynomial
    is_equality: bool


class Undecided(core.InconclusiveDimensionOperation):
    """A test on sizes has no answer before the program runs."""

    def __init__(self, question: Question) -> None:
        super().__init__(f"{question.difference} {'==' if question.is_equality else '>='} 0")
        self.question = question


_doubts: ContextVar[list[Question] | None] = ContextVar("dy2st_doubts", default=None)
_is_acting = ContextVar("dy2st_acts_on_sizes", default=False)
_room_limit: ContextVar[int | None] = ContextVar("dy2st_room_limit", default=None)


@contextlib.contextmanager
def collecting_doubts(doubts: list[Question]) -> Iterator[None]:
    """Gather the equalities that JAX's shape rules took to be false. One may explain an error."""
    reset = _doubts.set(doubts)
    try:
        yield
    finally:
        _doubts.reset(reset)


@contextlib.contextmanager
def acting_on_sizes() -> Iterator[None]:
    """Around code of dy2st's own that, like `jax.numpy`, may take another course for some size."""
    reset = _is_acting.set(True)
    try:
        yield
    finally:
        _is_acting.reset(reset)


def polynomial(dim: Dim) -> Polynomial | None:
    if isinstance(dim, Size):
        return dim.polynomial
    if isinstance(dim, int | np.integer):
        return Polynomial.of(int(dim))
    if isinstance(dim, np.ndarray) and not dim.shape and dim.dtype.kind in "iu":
        return Polynomial.of(int(dim))
    return Polynomial.of(Free(dim)) if isinstance(dim, _FreeSize) else None


def as_dim(value: Polynomial | Unknown) -> Dim:
    value = Polynomial.of(value) if isinstance(value, Unknown) else value
    if not value.unknowns:
        return value.evaluate(lambda free: free.size, jax.core.max_dim)
    return int(value.low) if value.low == value.high else Size(value)


def _arithmetic(
    exact: Callable[[Polynomial, Polynomial], Polynomial | None] | None,
    on_arrays: Callable[[Any, Any], Any],
) -> tuple[Callable[[Size, Any], Any], Callable[[Size, Any], Any]]:
    """An operator's method and its reflection. A result that is no size is an array."""

    def method(size: Size, other: Any) -> Any:
        if exact and (given := polynomial(other)) and (result := exact(size.polynomial, given)):
            return as_dim(result)
        return on_arrays(size.__jax_array__(), other)

    def reflected(size: Size, other: Any) -> Any:
        if exact and (given := polynomial(other)) and (result := exact(given, size.polynomial)):
            return as_dim(result)
        return on_arrays(other, size.__jax_array__())

    return method, reflected


def _floor_divide(left: Polynomial, right: Polynomial) -> Polynomial | None:
    if (divisor := right.constant) is not None:
        return (left * (divisor // abs(divisor))).quotient(abs(divisor))
    if is_zero(right):
        raise ZeroDivisionError("integer division or modulo by zero")
    return left.divided(right) if left.terms else left


def _remainder(left: Polynomial, right: Polynomial) -> Polynomial | None:
    quotient = _floor_divide(left, right)
    return quotient and left - right * quotient


class Size(_FreeSize):
    """A polynomial of unknowns that acts as an integer.

    Where `==` only asks whether two sizes look the same, it never raises. That is so in JAX's shape
    rules, in dy2st outside `acting_on_sizes`, and in a module that sets `COMPARES_FORMS`.
    """

    def __init__(self, value: Polynomial) -> None:
        self.polynomial = value

    __add__, __radd__ = _arithmetic(operator.add, operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(_remainder, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __rpow__ = _arithmetic(None, operator.pow)[1]

    def __pow__(self, power: Any) -> Any:
        if type(power) is int and power >= 0:
            return math.prod([self] * power)
        return self.__jax_array__().astype(float) ** power

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self.max(-self)

    def max(self, other: Dim) -> Dim:
        return other + as_dim(self._minus(other).positive())

    def min(self, other: Dim) -> Dim:
        return self - as_dim(self._minus(other).positive())

    rmax, rmin = max, min

    def _minus(self, other: Any) -> Polynomial:
        if (given := polynomial(other)) is None:
            raise core.InconclusiveDimensionOperation(f"{self} is compared with no integer")
        return self.polynomial - given

    def __ge__(self, other: Any) -> bool:
        return is_at_least_zero(self._minus(other))

    def __le__(self, other: Any) -> bool:
        return is_at_least_zero(self._minus(other) * -1)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        return self._equals(other, sys._getframe(1))

    def __ne__(self, other: object) -> bool:
        return not self._equals(other, sys._getframe(1))

    def __bool__(self) -> bool:
        return not self._equals(0, sys._getframe(1))

    def _equals(self, other: object, asker: FrameType) -> bool:
        if isinstance(other, float | np.floating) and other.is_integer():
            other = int(other)
        if (given := polynomial(other)) is None or given == self.polynomial:
            return given is not None
        if not _compares_forms(asker):
            return is_zero(self.polynomial - given)
        if (doubts := _doubts.get()) is not None:
            doubts.append(Question(self.polynomial - given, True))
        return False

    def __hash__(self) -> int:
        return hash(self.polynomial)

    def __int__(self) -> int:
        raise core.InconclusiveDimensionOperation(f"the size {self} is needed as a Python integer")

    def __repr__(self) -> str:
        return repr(self.polynomial)

    __str__ = __repr__

    def __deepcopy__(self, memo: object) -> Size:
        return self

    # JAX reads the rest to use it as a weakly typed number.

    @property
    def aval(self) -> Any:
        return jax.typeof(0)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    def __jax_array__(self) -> Any:
        return size_value_p.bind(size=self, dtype=self.dtype)

    dimension_as_value = __jax_array__


def is_at_least_zero(difference: Polynomial) -> bool:
    if difference.low >= 0 or difference.high < 0:
        return difference.low >= 0
    if not is_known_on_host(difference):
        raise Undecided(Question(difference, False))
    difference = difference.original
    answer = bool(difference.evaluate(lambda unknown: unknown.sample) >= 0)
    for unknown in difference.unknowns:
        unknown.assumed.append((difference, answer))
    return answer


def is_zero(difference: Polynomial) -> bool:
    if difference.low > 0 or difference.high < 0 or difference.low == difference.high:
        return difference.low == 0
    if not is_known_on_host(difference):
        raise Undecided(Question(difference, True))
    return is_at_least_zero(difference * difference * -1)


def is_known_on_host(value: Polynomial) -> bool:
    return all(unknown.sample is not None for unknown in value.original.unknowns)


def _compares_forms(asker: FrameType) -> bool:
    """Whether this code is sound if sizes that look different count as unequal.

    JAX's shape rules and caches are: they raise an error, or miss a shortcut. So is dy2st, which
    stages the user's tests by other means. Other code, `jax.numpy` too, may act on the answer.
    """
    module = str(asker.f_globals.get("__name__"))
    if module.partition(".")[0] == __name__.partition(".")[0]:
        return not _is_acting.get() or "COMPARES_FORMS" in asker.f_globals
    return _JAX_MACHINERY.match(module) is not None


# What is trusted is listed, so code that JAX adds or moves is asked the safe way.
_JAX_MACHINERY = re.compile(
    r"""jax\._src\.(
        core | avals | abstract_arrays | dtypes | literals | hijax | lax | random | prng | indexing
        | state | ref | interpreters | api | api_util | pjit | stages | dispatch | export
        | linear_util | util | tree_util | flattree | ad_util | ad_checkpoint | custom_derivatives
        | custom_batching | callback | debugging | checkify | named_sharding | sharding
        | sharding_impls | shard_map
    )\b""",
    re.VERBOSE,
)


def is_bounded(shape: Iterable[Dim]) -> bool:
    return any(type(dim) is Size for dim in shape)


def original(dim: Dim) -> Dim:
    """The same size, with no unknown that is another name for something."""
    if type(dim) is not Size or dim.polynomial.original is dim.polynomial:
        return dim
    return as_dim(dim.polynomial.original)


def room(dim: Dim) -> Dim:
    """How long a buffer has to be for an axis of this size."""
    if type(dim := original(dim)) is not Size:
        return dim
    most, limit = jax.core.max_dim(_highest(dim.polynomial), 1), _room_limit.get()
    return most if limit is None else min(most, limit)


@contextlib.contextmanager
def limiting_rooms(limit: int | None) -> Iterator[None]:
    """Around the padding of code that runs only if no size in it exceeds `limit`."""
    reset = _room_limit.set(limit)
    try:
        yield
    finally:
        _room_limit.reset(reset)


def room_for(shape: Iterable[Dim]) -> Shape:
    return tuple(map(room, shape))


def _highest(value: Polynomial) -> Dim:
    if math.isfinite(value.high):
        return int(value.high)
    growing = [(product, k) for product, k in value.terms if k > 0]
    return sum(k * math.prod(map(_highest_factor, product)) for product, k in growing)


def _highest_factor(factor: Factor) -> Dim:
    if isinstance(factor, Positive | Quotient):
        return _highest(factor.inner) // getattr(factor, "divisor", 1)
    if isinstance(factor, Free):
        return factor.size
    return factor.room if math.isinf(factor.high) else int(factor.high)


def new_size(most: Dim, least: int = 0, is_gap: bool = False) -> Dim:
    """A size that is related to no other. `define` gives it its value."""
    if isinstance(most := room(most), int):
        return as_dim(Unknown(least, most, is_gap=is_gap))
    return as_dim(Unknown(least, math.inf, room=most))
