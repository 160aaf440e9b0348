"""Python values that differ between the trips of a rolled loop, kept exact.

Integer arithmetic whose bounds are known to fit is staged as it is. Anything else is computed in
Python for all trips and looked up in the loop. What can be done neither way unrolls the loop.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from dy2st.errors import Escape
from dy2st.host.expressions import calling
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.state.call_values import ExactPerCall, apply_to_call_values
from dy2st.values.bounds import INT32, INT64, SMALL, Bounds, hull
from dy2st.values.deferred import Deferred
from dy2st.values.lazy import same
from dy2st.values.plain import NUMBERS, PLAIN
from dy2st.values.scalars import Exact, ScalarType, staged

MAX_TABLE, LONGEST_PERIOD = 2**20, 16
_LIMIT, _MOST_RARE = INT32.high, 100
_OF_SEVERAL_TYPES = "a value that follows its index is not of one simple type"
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


@dataclass(eq=False)
class Axis:
    """One rolled loop."""

    size: int
    depth: int
    position: Any = None
    """The traced number of the current trip."""
    inexact: bool = False
    """Whether a Python number became an array in it for no other reason than its index."""
    is_promoted: bool = False
    """Whether a value changed its type for that reason."""
    stride: int = 1
    """How many trips of the statement make one of its own."""
    is_cut: bool = False
    """Whether it lies between rare trips. Its values are then listed, to find steady ones."""
    choices: int = 0
    """How many branches on its index have left a value that no one array holds."""
    period: int = 1
    """After how many trips their tests all repeat, as far as they soon do."""
    copied: int | None = None
    """If it goes through like objects, how many elements a trip copies out of them."""
    tests: list["ExactPerTrip"] = field(default_factory=list)
    """Those of the branches on its index."""

    def before_rare_trip(self) -> int | None:
        """How many trips come before the first on which a test goes the way that it seldom does."""
        firsts = list[int]()
        for test in self.tests if self.size <= MAX_TABLE else ():
            if not (test.provisional or test.inputs or test.axes[1:]):
                holds = np.array(test.table(), bool)
                trips = min(np.flatnonzero(holds), np.flatnonzero(~holds), key=len)
                if len(trips) <= min(_MOST_RARE, self.size // LONGEST_PERIOD):
                    firsts += trips[:1].tolist()
        return min(firsts, default=None)

    @functools.cached_property
    def for_calls(self) -> "Axis":
        """The same without its tracer, for tables that later calls work out."""
        return Axis(self.size, self.depth)


class Unroll(Escape):
    """The loop along `axis` cannot be rolled. The statement that tried catches this."""

    def __init__(self, axis: Axis, reason: str, like_trips: int | None = None) -> None:
        """If only a later trip differs from the first, `like_trips` says how many come before."""
        self.axis, self.reason, self.like_trips = axis, reason, like_trips


class ExactPerTrip(Exact):
    """`function(*args)`, or with no function, `args[0][position]` along one axis."""

    def __init__(
        self,
        axes: tuple[Axis, ...],
        function: Callable[..., Any] | None,
        args: Sequence[Any],
        sample: Any,
    ) -> None:
        self.axes, self.function, self.args, self.sample = axes, function, args, sample
        self.bounds: tuple[int, int] | None = None
        self.provisional = False
        """It depends on a counter whose values are still being worked out."""
        self.inputs: dict[int, ExactPerCall] = {}
        """The changing numbers that it is computed from, too."""
        self._table: list[Any] | None = None

    @classmethod
    def along(cls, axis: Axis, values: Sequence[Any]) -> "ExactPerTrip":
        value = cls((axis,), None, [values], values[0])
        if isinstance(values, range):
            value.bounds = _fitting([values[0], values[-1]])
        return value

    def unroll(self, reason: str) -> Unroll:
        return Unroll(self.axes[0], reason)

    def unroll_from_odd_trip(self, reason: str) -> Unroll:
        """For a value that on some trip raises an error, or has another type than on the first."""
        axis, kinds = self.axes[0], set()
        for trip in range(axis.size if len(self.axes) == 1 and not self.provisional else 0):
            try:
                value = self.at({axis: trip}, {})
                kinds.add(type(value.sample if isinstance(value, Exact) else value))
            except Exception:
                return Unroll(axis, reason, trip)
            if len(kinds) > 1:
                return Unroll(axis, reason, trip)
        return Unroll(axis, reason)

    def period(self) -> int:
        """After how few trips its values repeat, or 1 if they do not soon."""
        values = [] if self.provisional or self.inputs or self.axes[1:] else self._values()
        periods = range(2, min(LONGEST_PERIOD, len(values) // 2) + 1)
        return next((n for n in periods if values[n:] == values[:-n]), 1)

    def concrete(self) -> Any:
        raise self.unroll("a value that follows its index is needed as a Python value")

    def at(self, positions: Mapping[Axis, int], known: dict[int, Any]) -> Any:
        """Its value on the given trips, still a `ExactPerTrip` if it has other axes."""
        if id(self) not in known:
            if not any(axis in positions for axis in self.axes):
                return self
            if self.function is None:
                known[id(self)] = self.args[0][positions[self.axes[0]]]
            else:
                args = [
                    a.at(positions, known) if isinstance(a, ExactPerTrip) else a for a in self.args
                ]
                known[id(self)] = apply_exactly(self.function, args)
        return known[id(self)]

    def table(self) -> list[Any]:
        """All its values, in the order in which the trips come."""
        for value in self.inputs.values():
            value.concrete()
        return self._values()

    def _values(self) -> list[Any]:
        if self._table is None:
            if math.prod(axis.size for axis in self.axes) > MAX_TABLE:
                raise self.unroll("it has too many trips to work out its Python values")
            if self.function is None:
                self._table = list(self.args[0])
            else:
                self._table = list(map(self.function, *map(self._spread, self.args)))
        return self._table

    def _spread(self, arg: Any) -> Any:
        if not isinstance(arg, ExactPerTrip):
            return itertools.repeat(arg.sample if isinstance(arg, ExactPerCall) else arg)
        if arg.axes == self.axes:
            return arg._values()
        shape = [axis.size if axis in arg.axes else 1 for axis in self.axes]
        grid = np.array(arg._values(), object).reshape(shape)
        return np.broadcast_to(grid, [axis.size for axis in self.axes]).flat

    def flat_position(self) -> Any:
        position = self.axes[0].position
        for axis in self.axes[1:]:
            position = position * axis.size + axis.position
        return position

    @functools.cached_property
    def scalar_type(self) -> ScalarType | None:
        kind = self.eager_type
        if kind is not int:
            return ScalarType(kind) if issubclass(kind, (*NUMBERS, np.number, np.bool_)) else None
        bounds = Bounds.around(
            self.bounds or ([self.sample] if self.provisional else self._values())
        )
        if self.inputs or self.provisional:  # Other calls have other values.
            bounds = SMALL if bounds.within(SMALL) else hull([bounds, INT64])
        return ScalarType(int, bounds) if bounds.within(INT64) else None

    def array(self, dtype: np.dtype[Any], weak: bool) -> Any:
        if self.provisional:
            return cast(self.axes[0].position + 1, dtype, weak)  # This trace is thrown away.
        if self.bounds:
            return cast(self._computed(), dtype, weak)
        table = _as_array(self._values(), self.scalar_type, dtype)
        table = self._table_per_call(table) if self.inputs else cast(table, dtype, weak=False)
        take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False)
        return cast(widths.compute_as([dtype], take, table, self.flat_position()), dtype, weak)

    def _computed(self) -> Any:
        """With `bounds`, all of its arithmetic fits in 32 bits."""
        if self.function:
            return self.function(*map(staged, self.args))
        values, position = self.args[0], self.axes[0].position
        position = position if values.step == 1 else position * values.step
        return position + values.start if values.start else position

    def _table_per_call(self, sample: Any) -> Any:
        """Make the table an input, which each call works out from its own numbers."""
        inputs = list(self.inputs.values())
        shadows, sources = inputs[0].shadows, [value.source for value in inputs]
        remake, kind = self._maker, self.scalar_type

        def compute(known: dict[object, Any], *numbers: Any) -> Any:
            known.update(zip(sources, numbers, strict=True))
            return widths.exact(_as_array(remake(known).table(), kind, sample.dtype))

        code = calling(compute, shadows.reads.define(calling(dict), sources[0].label), *sources)
        return shadows.input(shadows.reads.define(code, sources[0].label), widths.exact(sample))

    @functools.cached_property
    def _maker(self) -> Callable[[dict[object, Any]], "ExactPerTrip"]:
        """How to make it from other numbers. The result refers to nothing of the trace.

        It is given those by their sources, in a dict that also keeps what the call has made so far.
        """
        axes, function, key = tuple(axis.for_calls for axis in self.axes), self.function, object()
        if not self.inputs:
            steady = ExactPerTrip(axes, None, [self._values()], None)
            return lambda _: steady

        def part(arg: Any) -> Callable[[dict[object, Any]], Any]:
            if isinstance(arg, ExactPerTrip):
                return arg._maker
            return (
                operator.itemgetter(arg.source) if isinstance(arg, ExactPerCall) else lambda _: arg
            )

        def make(known: dict[object, Any]) -> Any:
            if key not in known:
                known[key] = ExactPerTrip(axes, function, [get(known) for get in parts], None)
            return known[key]

        parts = [part(arg) for arg in self.args]
        return make

    def deferred(self) -> Deferred:
        """Its exact value on the host, at run time."""
        if self.provisional:
            return Deferred(type(self.sample), [], type(self.sample))
        if self.bounds:
            return Deferred(type(self.sample), [self.staged()], type(self.sample))
        if self.inputs and self.function:
            args = [a.deferred() if isinstance(a, ExactPerTrip) else a for a in self.args]
            return Deferred(self.function, args, type(self.sample))
        return Deferred(_Lookup(self.table()), [self.flat_position()], type(self.sample))


class _Lookup:
    """Gives a table's item. Those of equal texts are equal, so that a loop can carry one."""

    def __init__(self, table: list[Any]) -> None:
        self._table = table
        self._key = tuple(table) if all(type(item) is str for item in table) else id(self)

    def __call__(self, position: Any) -> Any:
        return self._table[int(position)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lookup) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class _IntOrFloat(ExactPerTrip):
    """An `int` on some trips and a `float` on others, as `min(1, step / 20)` is.

    Python's arithmetic may give it one type again. Any other use cuts the loop where it changes.
    """

    scalar_type, is_numpys = None, False

    def __init__(self, like: ExactPerTrip) -> None:
        self.axes, self.function, self.args = like.axes, like.function, like.args
        self.bounds, self.provisional, self.inputs, self._table = None, False, {}, like._values()

    @property
    def sample(self) -> Any:
        return self.concrete()

    def concrete(self) -> Any:
        raise self.unroll_from_odd_trip(_OF_SEVERAL_TYPES)


def _first(value: Any) -> Any:
    if isinstance(value, _IntOrFloat):
        return value.table()[0]
    return value.sample if isinstance(value, Exact) else value


def apply_exactly(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Apply a pure function to plain values and symbols of either kind, in Python."""
    varying = [arg for arg in args if isinstance(arg, ExactPerTrip)]
    changing = {id(arg): arg for arg in args if isinstance(arg, ExactPerCall)}
    if not varying:
        return apply_to_call_values(function, args) if changing else function(*args)
    axes = tuple(sorted({axis for arg in varying for axis in arg.axes}, key=lambda a: a.depth))
    result = ExactPerTrip(axes, function, args, None)
    result.inputs = changing | {key: value for arg in varying for key, value in arg.inputs.items()}
    try:
        result.sample = function(*map(_first, args))
        result.provisional = any(arg.provisional for arg in varying)
        result.bounds = None if result.provisional or result.inputs else _bounds(function, args)
        if result.provisional:
            return result
        is_grouped = function is operator.mod and axes[0].stride > 1
        may_be_steady = not axes[1:] and (is_grouped or axes[0].is_cut)
        if result.bounds and not may_be_steady:
            return result.sample if result.bounds[0] == result.bounds[1] else result
        table = result._values()
    except Exception as error:
        reason = f"its Python arithmetic raises {type(error).__name__}"
        raise result.unroll_from_odd_trip(reason) from None
    kind, kinds = type(result.sample), set(map(type, table))
    if kinds == {int, float} and not (result.inputs or axes[1:]):
        return _IntOrFloat(result)
    if not (kind in PLAIN or issubclass(kind, np.generic)) or kinds != {kind}:
        raise result.unroll_from_odd_trip(_OF_SEVERAL_TYPES)
    is_constant = not result.inputs and all(same(value, result.sample) for value in table)
    return result.sample if is_constant else result


def _as_array(values: list[Any], kind: ScalarType | None, dtype: np.dtype[Any]) -> Any:
    """On a later call, an error here counts as a failed guard."""
    if not kind or set(map(type, values)) != {kind.eager_type}:
        raise TypeError("its values differ in type")
    if kind.bounds and not Bounds.around(values).within(kind.bounds):
        raise OverflowError("its values have grown")
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def at_least_zero(number: Any) -> Any:
    """For a count of trips. Like a sum, it is staged as it is, with no table."""
    return max(number, 0) if type(number) is int else jax.numpy.maximum(number, 0)


def int_bounds(value: Any) -> tuple[int, int] | None:
    """The least and the greatest of its values, if those are the same on every call."""
    if isinstance(value, _IntOrFloat):
        return None
    if isinstance(value, ExactPerTrip) and type(value.sample) is int and not value.provisional:
        return value.bounds or (None if value.inputs else _fitting(value.table()))
    return _fitting([value]) if type(value) is int else None


def pinned_bounds(value: Any) -> tuple[int, int] | None:
    """The same, with the changing numbers that it follows held to their values."""
    is_known = isinstance(value, ExactPerTrip) and value.inputs and not value.provisional
    return _fitting(value.table()) if is_known else int_bounds(value)


def _fitting(values: Sequence[int]) -> tuple[int, int] | None:
    low, high = min(values), max(values)
    return (low, high) if -_LIMIT <= low and high <= _LIMIT else None


def _bounds(function: Callable[..., Any], args: Sequence[Any]) -> tuple[int, int] | None:
    """The range of the result, if 32-bit arithmetic gives it exactly."""
    is_division = function in (operator.floordiv, operator.mod)
    is_ring = function in (operator.add, operator.sub, operator.mul, operator.neg, at_least_zero)
    if not (is_division or is_ring or function in _COMPARISONS):
        return None
    ranges = [bounds for arg in args if (bounds := int_bounds(arg))]
    if len(ranges) < len(args) or (is_division and ranges[1][0] <= 0):
        return None
    if function is operator.mod:
        return 0, ranges[1][1] - 1
    if function in (operator.eq, operator.ne) and max(r[0] for r in ranges) <= min(
        r[1] for r in ranges
    ):
        return 0, 1
    return _fitting([function(*corner) for corner in itertools.product(*ranges)])
