"""Foreseeing the types of the numbers that a loop adds to, which would take passes or a trip."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import CellType

from dy2st.ir.arrays import is_free, spec, zeros
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.sizes.size import is_bounded
from dy2st.staging.array_types import scalar_type_of, type_of
from dy2st.staging.exits import Exit
from dy2st.staging.plans import Computed, Forced
from dy2st.staging.trace import Trace
from dy2st.state.adapters.callables import VALUE, cell_value
from dy2st.state.journal import Journal, Snapshot
from dy2st.values.bounds import INT64, MAX_STEP, Bounds, of_sum, widened
from dy2st.values.lazy import peek
from dy2st.values.scalars import Number, NumpyScalar, ScalarType


def _bounds_of(value: object) -> Bounds | None:
    kind = scalar_type_of(value) if type(value) in (int, Number) else None
    return kind.bounds if kind else None


def _integer(bounds: Bounds) -> Forced:
    return Forced(spec((), bounds.dtype, weak=True), ScalarType(int, bounds))


class Sums:
    """Those of one loop. A guess is only a start: the loop still widens it until it holds."""

    def __init__(
        self, journal: Journal, cells: Mapping[str, CellType], steps: Mapping[str, int | None]
    ) -> None:
        self.journal, self.steps = journal, steps
        self.cells = [cells[name] for name in steps if name in cells]
        self._starts: list[Bounds | None] = []

    def counter(self, name: str, start: object) -> Forced | None:
        """What a variable becomes if every trip moves it by a small constant."""
        step, first = self.steps.get(name), _bounds_of(start)
        if not step or abs(step) > MAX_STEP or not first:
            return None
        return _integer(widened(first, [of_sum(first, Bounds(step, step))]))

    def begin_trip(self) -> None:
        self._starts = [_bounds_of(peek(cell_value(cell))) for cell in self.cells]

    def outgrown(self, exits: list[Exit], again: Hashable, since: int) -> list[Exit]:
        """Made-up exits that leave unbounded each sum to which an array has added much."""
        made = []
        for exit in (exit for exit in exits if exit.kind is again):
            for cell, start in zip(self.cells, self._starts, strict=True):
                value = peek(self.journal.read(cell, exit.state).get(VALUE))
                if not start or type(value) is not Number or not (end := _bounds_of(value)):
                    continue
                falls = start.ends[0] - end.ends[0] > MAX_STEP
                rises = end.ends[1] - start.ends[1] > MAX_STEP
                bounds = Bounds(INT64.low if falls else end.low, INT64.high if rises else end.high)
                if falls or rises:
                    saved = {id(cell): (cell, {VALUE: _integer(bounds)})}
                    made.append(Exit(again, None, Snapshot(since, saved)))
        return made


def start_from_arrays(
    trace: Trace, totals: Iterable[CellType], starts: Sequence[Exit], trip: Exit
) -> None:
    """Where `total = 0` becomes an array with the first trip's sum, begin with zeros of its type.

    `starts` are the exits that lead to that trip, which is then like the others.
    """
    journal = trace.journal
    for cell in totals:
        first, after = peek(cell_value(cell)), peek(journal.read(cell, trip.state).get(VALUE))
        is_zero = type(first) in (int, float) and repr(first) in ("0", "0.0")
        # An object's `__radd__` may tell Python's zero from an array of them.
        is_array = isinstance(after, Tracer | NumpyScalar) and id(after) in trace.merges.sums
        if not (is_zero and is_array):
            continue
        if not any(map(is_free, (kind := type_of(after)).shape)) and not is_bounded(kind.shape):
            start = Forced(kind, scalar_type_of(after), Computed(zeros, (kind,)))
            for exit in starts:
                exit.state.saved[id(cell)] = cell, {VALUE: start}
