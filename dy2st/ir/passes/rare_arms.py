"""Letting a small loop be a kernel on the trips that skip its one costly arm.

    for step in range(n):               while step < n:
        u = advance(u)                      while step < n and step % 100:  # A kernel.
        if step % 100 == 0:                     u, step = advance(u), step + 1
            print(u.mean())                 (whole trips, until one would skip the arm)

The arm keeps the whole loop out of a kernel, so each trip pays for a call of each operation. This
needs a test that a few operations on scalars decide before the trip begins, as the body is split
nowhere. It is compiled twice instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import spec, zeros
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, size_of
from dy2st.ir.passes.kernels import LOOPS, fits, fits_a_kernel
from dy2st.ir.passes.loop_lowering import goes_on_below, next_index
from dy2st.ir.passes.selects import if_chosen
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, constants_of, everywhere, literal, rewrite

_FEWEST_TRIPS, _LONGEST_BODY = 500, 150
_FLAG = spec((), np.bool_)


def _quiet_arm(equation: Equation) -> int | None:
    """For a `cond` with two arms, the only one that could be in a kernel."""
    if equation.primitive is not core.primitives.cond_p or len(equation.params) > 1:
        return None
    fitting = [*map(fits_a_kernel, jaxprs.inner_jaxprs(equation))]
    return fitting.index(True) if sorted(fitting) == [False, True] else None


def _take_quiet_arm(builder: Builder, equation: Equation) -> list[Atom] | None:
    if (number := _quiet_arm(equation)) is None:
        return None
    arm = equation.params["branches"][number]
    return builder.inline(arm.jaxpr, [*constants_of(arm), *equation.invars[1:]])


def _tests(body: Jaxpr, conds: Sequence[Equation]) -> Jaxpr | None:
    """From the body's inputs to the conds' indices, if only scalars lie between."""
    indices, needed = [cond.invars[0] for cond in conds], list[Equation]()
    wanted = set(jaxprs.variables(indices))
    for equation in reversed(body.eqns):
        if not wanted.isdisjoint(equation.outvars):
            is_scalar = all(size_of(var) == 1 for var in equation.outvars)
            is_read = equation.primitive in (lax.slice_p, lax.dynamic_slice_p)
            is_cheap = is_read or all(size_of(atom) == 1 for atom in equation.invars)
            if not (is_scalar and is_cheap and fits(equation)):
                return None
            needed.append(equation)
            wanted.update(jaxprs.variables(equation.invars))
    return jaxprs.build(body.invars, indices, needed[::-1], body)


def _unless(goes_on: Any, is_quiet: Any) -> list[Any]:
    return [lax.bitwise_and(goes_on, lax.bitwise_not(is_quiet))]


def _put_row(rows: Any, row: Any, index: Any) -> list[Any]:
    return [lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)]


class _Nest:
    """Each of its loops carries whether the loop goes on, its index, its carries and its rows."""

    def __init__(self, like: Equation, quiet: Jaxpr, conds: list[Equation], tests: Jaxpr) -> None:
        self.like, self.loop = like, Loop.of(like.invars, like.params)
        self.quiet, self.conds, self.tests = quiet, conds, tests
        self.types = [_FLAG, self.loop.index.aval, *jaxprs.types_of(like.outvars)]

    def add_loop(
        self, builder: Builder, step: Any, enters: Atom, constants: list[Atom], state: list[Atom]
    ) -> list[Atom]:
        """`step(builder, constants, state)` gives whether it goes round again, and a new state."""
        inner, own = Builder(), [core.Var(aval) for aval in self.types]
        given = [core.Var(var.aval) for var in self.loop.constant_inputs]
        outputs = step(inner, given, own)
        inputs = [*given, *(core.Var(var.aval) for var in self.loop.trip_inputs), *own]
        body = jaxprs.build(inputs, outputs, inner.equations, self.loop.body)
        results = [core.Var(aval) for aval in self.types]
        builder.add(Loop(body, enters, None, constants, state).equation(self.like, results))
        return results

    def round(self, builder: Builder, constants: list[Atom], state: list[Atom]) -> list[Atom]:
        enters = self._is_quiet(builder, constants, state)
        state = self.add_loop(builder, self._quiet_trip, enters, constants, state)
        state = self.add_loop(builder, self._whole_trip, state[0], constants, state)
        return [state[0], *state]

    def _quiet_trip(self, builder: Builder, constants: list[Atom], state: list[Atom]) -> list[Atom]:
        state = self._trip(self.quiet, builder, constants, state)
        return [self._is_quiet(builder, constants, state), *state]

    def _whole_trip(self, builder: Builder, constants: list[Atom], state: list[Atom]) -> list[Atom]:
        state = self._trip(self.loop.body, builder, constants, state)
        is_quiet = self._is_quiet(builder, constants, state)
        return [*builder.emit_pure(_unless, state[0], is_quiet), *state]

    def _inputs(self, constants: list[Atom], state: list[Atom]) -> list[Atom]:
        yes = literal(True, _FLAG)
        return [*constants, state[1], yes, yes, *state[2 : 2 + len(self.loop.carries)]]

    def _trip(
        self, body: Jaxpr, builder: Builder, constants: list[Atom], state: list[Atom]
    ) -> list[Atom]:
        index, count = state[1], len(self.loop.carries)
        again, *outputs = builder.inline(body, self._inputs(constants, state))
        pairs = zip(state[2 + count :], outputs[count:], strict=True)
        rows = [builder.emit_pure(_put_row, *pair, index)[0] for pair in pairs]
        [index] = builder.emit_pure(next_index, index)
        if (length := self.loop.length) is not None:
            [again] = builder.emit_pure(goes_on_below, again, index, literal(length, index.aval))
        return [again, index, *outputs[:count], *rows]

    def _is_quiet(self, builder: Builder, constants: list[Atom], state: list[Atom]) -> Atom:
        """Whether another trip follows, and skips the costly arms."""
        holds, indices = state[0], builder.inline(self.tests, self._inputs(constants, state))
        for cond, index in zip(self.conds, indices, strict=True):
            number = literal(_quiet_arm(cond), index.aval)
            [holds] = builder.emit_pure(if_chosen, holds, index, number)
        return holds


def _as_nest(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not loop_p:
        return None
    loop = Loop.of(equation.invars, equation.params)
    is_long = type(loop.length) is int and loop.length >= _FEWEST_TRIPS
    if not (is_long or loop.count is None):
        return None
    conds = [e for e in loop.body.eqns if not fits(e)]
    if not conds or None in map(_quiet_arm, conds) or any(map(jaxprs.is_ref, loop.body.invars)):
        return None
    quiet = rewrite(loop.body, _take_quiet_arm)
    names = [e.primitive.name for e in jaxprs.equations(quiet)]
    is_brief = len(names) <= _LONGEST_BODY and LOOPS.isdisjoint(names)
    is_plain = all(var.aval.sharding.mesh.empty for var in loop.body.invars)
    if not (is_brief and is_plain) or (tests := _tests(loop.body, conds)) is None:
        return None
    nest, blank = _Nest(equation, quiet, conds, tests), equation.outvars[len(loop.carries) :]
    rows = builder.emit(lambda: [zeros(var.aval) for var in blank], [])
    start = [loop.enters, literal(0, loop.index.aval), *loop.carries, *rows]
    return nest.add_loop(builder, nest.round, loop.enters, [*loop.constants], start)[2:]


skip_rare_arms = everywhere(_as_nest)
