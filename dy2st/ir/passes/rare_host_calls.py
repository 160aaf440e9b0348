"""Taking calls to the host out of a small loop that makes them only now and then.

A kernel cannot call the host, so `if step % 1000 == 0: print(step)` would slow every trip. The loop
becomes a nest. The inner loop runs until a trip has something to say, and the outer one says it.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.kernels import fits_a_kernel
from dy2st.ir.passes.stoppable import may_never_end
from dy2st.ir.primitives.host_call import host_call_p
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, everywhere, literal, rewrite

_MAX_CARRIED = 1024
"""Elements. Each trip copies what the host might be given."""


def _calling_arm(equation: Equation) -> int | None:
    """For a `cond` without results, the one arm that has effects, if all are calls to the host."""
    if equation.primitive is not core.primitives.cond_p or equation.outvars:
        return None
    arms = list(jaxprs.inner_jaxprs(equation))
    acting = [number for number, arm in enumerate(arms) if arm.effects]
    kinds = {e.primitive for arm in arms for e in jaxprs.equations(arm) if e.effects}
    return acting[0] if len(acting) == 1 and kinds <= {host_call_p, equation.primitive} else None


def _trigger(equation: Equation) -> int | None:
    """For a call, or a `cond` that only calls, the first operand with which it does so."""
    return 1 if equation.primitive is host_call_p else _calling_arm(equation)


def _blank(like: Atom, value: int = 0) -> Atom:
    return literal(np.full(like.aval.shape, value, like.aval.dtype), like.aval)


def _silent_operands(call: Equation) -> list[Atom]:
    return [_blank(call.invars[0], int(_trigger(call) == 0)), *map(_blank, call.invars[1:])]


def _calls_afterwards(builder: Builder, equation: Equation) -> list[Atom] | None:
    """A branch that also has results gives its calls' operands, and the calls follow it."""
    is_cond = equation.primitive is core.primitives.cond_p
    if not (is_cond and equation.effects) or _calling_arm(equation) is not None:
        return None
    arms = [rewrite(arm, _calls_afterwards) for arm in jaxprs.inner_jaxprs(equation)]
    calls = [(number, e) for number, arm in enumerate(arms) for e in arm.eqns if e.effects]
    can_move = (_trigger(e) is not None and all(map(_is_small, e.invars)) for _, e in calls)
    if any(arm.constvars for arm in arms) or not all(can_move):
        return None

    def quiet(number: int, arm: Jaxpr) -> Jaxpr:
        operands = [e.invars if home == number else _silent_operands(e) for home, e in calls]
        outputs = [*arm.outvars, *itertools.chain(*operands)]
        body = [e for e in arm.eqns if not e.effects]
        return core.ClosedJaxpr(jaxprs.build(arm.invars, outputs, body, arm), [])

    moved = [call.replace(_fresh(call.invars)) for _, call in calls]
    results = [*equation.outvars, *(var for call in moved for var in call.invars)]
    params = equation.params | {"branches": tuple(itertools.starmap(quiet, enumerate(arms)))}
    builder.add(equation.replace(outvars=results, params=params, effects=core.no_effects))
    for call in moved:
        builder.add(call)
    return list(equation.outvars)


def _next(index: Any, again: Any, count: Any = None) -> list[Any]:
    index = lax.add(index, lax.full_like(index, 1))
    return [index, again if count is None else lax.bitwise_and(again, lax.lt(index, count))]


def _has_trips(enters: Any, count: Any) -> list[Any]:
    return [lax.bitwise_and(enters, lax.gt(count, lax.full_like(count, 0)))]


def _unless_taken(goes_on: Any, index: Any, arm: Any) -> list[Any]:
    return [lax.bitwise_and(goes_on, lax.ne(index, arm))]


def _fresh(atoms: Sequence[Atom]) -> list[Atom]:
    return [core.Var(atom.aval) for atom in atoms]


def _quiet_trips(loop: Loop, quiet: Jaxpr, calls: list[Equation], said: list[Atom]) -> Jaxpr:
    """The inner body. It carries whether the loop goes on, its index, its carries and `said`."""
    builder, (index, going, first_run) = Builder(), loop.trip_inputs
    builder.equations += quiet.eqns
    counts = [] if loop.count is None else _fresh([loop.count])
    following, goes_on = builder.emit_pure(_next, index, loop.body.outvars[0], *counts)
    is_quiet = goes_on
    for call in calls:
        arm = literal(_trigger(call), call.invars[0].aval)
        [is_quiet] = builder.emit_pure(_unless_taken, is_quiet, call.invars[0], arm)
    inputs = [*counts, *loop.constant_inputs, *_fresh([index]), going, first_run]
    inputs += [*_fresh([going]), index, *loop.carry_inputs, *_fresh(said)]
    outputs = [is_quiet, goes_on, following, *loop.carry_outputs, *said]
    return jaxprs.build(inputs, outputs, builder.equations, quiet)


def _outer_trip(
    like: Equation, loop: Loop, inner: Jaxpr, calls: list[Equation], said: list[Atom]
) -> Jaxpr:
    builder, yes = Builder(), literal(True, loop.trip_inputs[1].aval)
    constants = _fresh([*([] if loop.count is None else [loop.count]), *loop.constant_inputs])
    state = _fresh([loop.index, *loop.carry_inputs])
    blanks = list(map(_blank, said))
    results = _fresh([yes, *state, *said])
    builder.add(Loop(inner, yes, None, constants, [yes, *state, *blanks]).equation(like, results))
    names = dict(zip(reversed(loop.constant_inputs), reversed(constants), strict=False))
    names.update(zip(said, results[1 + len(state) :], strict=True))
    for call in calls:
        builder.apply(lambda *_: None, call, names)
    inputs = [*constants, *_fresh(loop.trip_inputs), *state]
    return jaxprs.build(inputs, results[: 1 + len(state)], builder.equations, loop.body)


def _is_small(var: Atom) -> bool:
    is_plain = isinstance(var.aval.dtype, np.dtype) and var.aval.sharding.mesh.empty
    return is_plain and math.prod(var.aval.shape) <= _MAX_CARRIED


def _as_nest(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not loop_p or not equation.effects:
        return None
    loop = Loop.of(equation.invars, equation.params)
    if loop.rows or any(e.primitive is host_call_p for e in loop.body.eqns):  # Each trip calls.
        return None
    loop = replace(loop, body=rewrite(loop.body, _calls_afterwards))
    calls = [e for e in loop.body.eqns if e.effects]
    if any(_trigger(call) is None for call in calls):
        return None
    quiet = jaxprs.build(
        loop.body.invars, [], [e for e in loop.body.eqns if not e.effects], loop.body
    )
    operands = jaxprs.variables([atom for call in calls for atom in call.invars])
    said = [var for var in operands if var not in loop.constant_inputs]
    if not (fits_a_kernel(quiet) and all(map(_is_small, said))) or may_never_end(quiet):
        return None
    body = _outer_trip(equation, loop, _quiet_trips(loop, quiet, calls, said), calls, said)
    counts = [] if loop.count is None else [loop.count]
    [enters] = builder.emit_pure(_has_trips, loop.enters, *counts) if counts else [loop.enters]
    start = [literal(0, loop.index.aval), *loop.carries]
    outer = Loop(body, enters, None, [*counts, *loop.constants], start)
    builder.add(outer.equation(equation, [*_fresh([loop.index]), *equation.outvars]))
    return list(equation.outvars)


hoist_rare_host_calls = everywhere(_as_nest)
