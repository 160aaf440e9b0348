"""Finding the stretches of a jaxpr that repeat, with each trip wired like the others."""

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.rerolling.signatures import Signatures

FEWEST_TRIPS = 24
_LONGEST_LAG, _PERIODS_TRIED, _ATTEMPTS, _PATTERN = 8, 12, 4, 4


class Wire(NamedTuple):
    """Where an operand comes from: a result of the equation at `place`, `lag` trips earlier."""

    lag: int
    place: int
    result: int


class Stretch(NamedTuple):
    """`trips[t][e]` is an equation, and `wires[e][a]` is None if its operand is from outside."""

    start: int
    trips: list[list[Equation]]
    wires: list[list[Wire | None]]

    @property
    def stop(self) -> int:
        return self.start + len(self.trips) * len(self.wires)

    def operands(self, place: int, operand: int) -> list[Atom]:
        return [trip[place].invars[operand] for trip in self.trips]


class Finder:
    """For one jaxpr."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._body = body = jaxpr.eqns
        self._numbers = numbers = list(map(Signatures().of, body))
        self._makers = {v: (at, n) for at, e in enumerate(body) for n, v in enumerate(e.outvars)}
        self.last_uses = {v: at for at, e in enumerate(body) for v in jaxprs.variables(e.invars)}
        self.last_uses |= dict.fromkeys(jaxprs.variables(jaxpr.outvars), len(body))
        self._next, found = [len(body)] * len(body), dict[tuple[int, ...], int]()
        for at in reversed(range(len(body))):
            pattern = tuple(numbers[at : at + _PATTERN])
            self._next[at], found[pattern] = found.get(pattern, len(body)), at

    def stretches(self) -> Iterator[Stretch]:
        start = 0
        while start < len(self._body):
            end = start + 1
            for period in self._periods(start):
                count = self._repeats(start, period)
                # The first trips may make what all later ones use.
                skips = range(min(_ATTEMPTS, count - FEWEST_TRIPS + 1))
                wired = (self._wired(start + n * period, period, count - n) for n in skips)
                if stretch := next(filter(None, wired), None):
                    yield stretch
                    end = stretch.stop
                    break
                end = max(end, start + (count - FEWEST_TRIPS) * period)
            start = end

    def _periods(self, start: int) -> Iterator[int]:
        numbers, again = self._numbers, start
        for _ in range(_PERIODS_TRIED):
            again = self._next[again]
            end = start + (again - start) * FEWEST_TRIPS
            if end > len(numbers):
                return
            if len({*numbers[start : end : again - start]}) == 1:
                yield again - start

    def _repeats(self, start: int, period: int) -> int:
        first, end = self._numbers[start : start + period], start + period
        while self._numbers[end : end + period] == first:
            end += period
        return (end - start) // period

    def _wired(self, start: int, period: int, count: int) -> Stretch | None:
        def wires_of(trip: int) -> list[list[Wire | None]]:
            def wire(atom: Atom) -> Wire | None:
                made = self._makers.get(atom) if isinstance(atom, core.Var) else None
                if made is None or made[0] < start:
                    return None
                made_on, place = divmod(made[0] - start, period)
                return Wire(trip - made_on, place, made[1])

            return [[*map(wire, equation.invars)] for equation in equations_of(trip)]

        def equations_of(trip: int) -> list[Equation]:
            return list(self._body[start + trip * period : start + (trip + 1) * period])

        def as_on(trip: int) -> list[list[Wire | None]]:
            return [[w if w and w.lag <= trip else None for w in row] for row in wires]

        wires = wires_of(FEWEST_TRIPS - 1)
        if any(wire and wire.lag > _LONGEST_LAG for row in wires for wire in row):
            return None
        expected = (as_on(trip) if trip < _LONGEST_LAG else wires for trip in range(count))
        count = next((t for t, usual in enumerate(expected) if wires_of(t) != usual), count)
        trips = [*map(equations_of, range(count))]
        return Stretch(start, trips, wires) if count >= FEWEST_TRIPS else None
