"""Rolling a loop in the graph, after tracing had to unroll it.

Python may need each trip's index, as for `states[t] = h`, and yet the trips compute the same. XLA
takes several milliseconds for each operation that it is given, so they become one loop again.
An operand that differs between trips is looked up in a stack, and a result that is used later
becomes a row.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import spec, zeros
from dy2st.ir.jaxprs import Atom, Jaxpr, size_of
from dy2st.ir.passes.rerolling.rows import Rows, row_at
from dy2st.ir.passes.rerolling.signatures import identity_of, is_window
from dy2st.ir.passes.rerolling.stretches import Finder, Stretch, Wire
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, literal, renamed, rewrite

_FEWEST_EQUATIONS = 200
_MOST_COPIED = 2**13
"""Elements a trip, into stacks, rows and queues of results. More would slow each call."""
_INDEX, _FLAG = np.dtype(np.int32), np.dtype(bool)


class _Roller:
    """Makes the loop for one stretch. `names` has what stands for the results of earlier ones."""

    def __init__(
        self, stretch: Stretch, last_uses: dict[Atom, int], names: dict[Atom, Atom], like: Jaxpr
    ) -> None:
        self.stretch, self.names, self.count, self.like = stretch, names, len(stretch.trips), like
        self.needed: dict[tuple[int, int], dict[int, Atom]] = {}
        """For each result that is used later, by trip."""
        for number, trip in enumerate(stretch.trips):
            for place, equation in enumerate(trip):
                for result, var in enumerate(equation.outvars):
                    if last_uses.get(var, 0) >= stretch.stop:
                        self.needed.setdefault((place, result), {})[number] = var
        self.outside = {
            (place, operand): renamed(stretch.operands(place, operand), names)
            for place, wires in enumerate(stretch.wires)
            for operand, wire in enumerate(wires)
            if wire is None
        }

    def _is_row(self, uses: dict[int, Atom]) -> bool:
        return [*uses] != [self.count - 1]

    def pays(self) -> bool:
        operands = {_key(atoms): atoms[0] for atoms in self.outside.values()}
        stacked = [atom for key, atom in operands.items() if len(key) > 1]
        rows = [next(iter(uses.values())) for uses in self.needed.values() if self._is_row(uses)]
        first, lagging = self.stretch.trips[0], {w for row in self.stretch.wires for w in row if w}
        queued = [first[w.place].outvars[w.result] for w in lagging for _ in range(1, w.lag)]
        return sum(map(size_of, [*stacked, *rows, *queued])) <= _MOST_COPIED

    def roll(self, builder: Builder, rows: Rows) -> None:
        self._rows, self._body, self._index = rows, Builder(), core.Var(spec((), _INDEX))
        self._constants: dict[Atom, Atom] = {}
        """By the body's input, what it is given."""
        self._operands: dict[Hashable, Atom] = {}
        self._carries: list[tuple[Atom, Atom, Atom | Wire]] = []
        """The body's input, its first value and its next one."""
        self._results: list[Sequence[Atom]] = []
        for place in range(len(self.stretch.wires)):
            self._results.append(self._copy(place))
        stacked = {key: uses for key, uses in self.needed.items() if self._is_row(uses)}
        last = {key: uses for key, uses in self.needed.items() if key not in stacked}
        for key, uses in last.items():
            kind = uses[self.count - 1].aval
            [start] = builder.emit(functools.partial(_zeros, kind), [])
            self._carries.append((core.Var(kind), start, Wire(0, *key)))
        outputs = self._emit(builder, [self._results[place][n] for place, n in stacked])
        ends = outputs[len(self._carries) - len(last) :]
        for (key, uses), output in zip((last | stacked).items(), ends, strict=True):
            values = [output] if key in last else rows.cut(output, [*uses])
            self.names.update(zip(uses.values(), values, strict=True))

    def _emit(self, builder: Builder, rows: list[Atom]) -> list[Atom]:
        flags = [core.Var(spec((), _FLAG)) for _ in range(2)]
        inputs = [*self._constants, self._index, *flags, *(var for var, _, _ in self._carries)]
        nexts = [
            self._results[v.place][v.result] if type(v) is Wire else v for *_, v in self._carries
        ]
        yes, like = literal(True, flags[0].aval), self.stretch.trips[0][0]
        body = jaxprs.build(inputs, [yes, *nexts, *rows], self._body.equations, self.like)
        starts = [start for _, start, _ in self._carries]
        count = literal(self.count, self._index.aval)
        loop = Loop(body, yes, count, [*self._constants.values()], starts, self.count)
        outputs = list(map(core.Var, loop.result_types))
        builder.add(loop.equation(like.replace(primitive=loop_p), outputs))
        return outputs

    def _copy(self, place: int) -> Sequence[Atom]:
        equation = self.stretch.trips[0][place]
        operands = [self._operand(place, n) for n in range(len(equation.invars))]
        if is_window(equation):
            starts = [trip[place].params["start_indices"] for trip in self.stretch.trips]
            if len({*map(tuple, starts)}) > 1:
                kind, shape = self._index.aval, equation.outvars[0].aval.shape
                columns = [
                    [literal(n, kind) for n in column] for column in zip(*starts, strict=True)
                ]
                operands += map(self._from_outside, columns)
                return self._body.replace(equation, functools.partial(_window, shape), operands)
        outputs = [core.Var(var.aval) for var in equation.outvars]
        self._body.add(equation.replace(operands, outputs))
        return outputs

    def _operand(self, place: int, operand: int) -> Atom:
        if (wire := self.stretch.wires[place][operand]) is None:
            return self._from_outside(self.outside[place, operand])
        if not wire.lag:
            return self._results[wire.place][wire.result]
        starts = renamed(self.stretch.operands(place, operand)[: wire.lag], self.names)
        if (key := (wire, *map(identity_of, starts))) not in self._operands:
            queue = [core.Var(start.aval) for start in starts]
            self._carries += zip(queue, starts, [*queue[1:], wire], strict=True)
            self._operands[key] = queue[0]
        return self._operands[key]

    def _from_outside(self, atoms: list[Atom]) -> Atom:
        """What is `atoms[t]` on each trip."""
        if (key := _key(atoms)) in self._operands:
            return self._operands[key]
        value = atoms[0] if len(key) == 1 else self._rows.stacked(atoms)
        if isinstance(value, core.Var) or len(key) > 1:
            self._constants[var := core.Var(value.aval)] = value
            value = var if len(key) == 1 else self._body.emit_pure(row_at, var, self._index)[0]
        return self._operands.setdefault(key, value)


def _key(atoms: list[Atom]) -> tuple[Hashable, ...]:
    """It has one item if they are all the same."""
    identities = tuple(map(identity_of, atoms))
    return identities[:1] if len({*identities}) == 1 else identities


def _zeros(array_type: jaxprs.ArrayType) -> list[Any]:
    return [zeros(array_type)]


def _window(shape: tuple[int, ...], array: Any, *starts: Any) -> list[Any]:
    return [lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)]


@jaxprs.once_per_jaxpr
def reroll(jaxpr: Jaxpr) -> Jaxpr:
    """For a graph that is not differentiated."""
    if len(jaxpr.eqns) >= _FEWEST_EQUATIONS:
        jaxpr = _with_loops(jaxprs.without_dead_code(jaxpr)) or jaxpr
    return rewrite(jaxpr, lambda *_: None, reroll)


def _with_loops(jaxpr: Jaxpr) -> Jaxpr | None:
    finder, builder, names, done = Finder(jaxpr), Builder(), dict[Atom, Atom](), 0
    rows = Rows(builder)
    for stretch in finder.stretches():
        is_long = stretch.stop - stretch.start >= _FEWEST_EQUATIONS
        for equation in jaxpr.eqns[done : stretch.start]:
            builder.apply(rows.join, equation, names)
        done = stretch.start
        # A short one may be what stacks the rows of a long one.
        if (is_long or names) and (
            roller := _Roller(stretch, finder.last_uses, names, jaxpr)
        ).pays():
            roller.roll(builder, rows)
            done = stretch.stop
    if not names:
        return None
    for equation in jaxpr.eqns[done:]:
        builder.apply(rows.join, equation, names)
    rolled = jaxpr.replace(eqns=builder.equations, outvars=renamed(jaxpr.outvars, names))
    return jaxprs.without_dead_code(rolled)
