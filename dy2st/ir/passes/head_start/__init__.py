"""An inner loop that ends at another time on each outer trip, begun for many trips at once.

    for i in range(n):                  for i in range(n):
        x = start[i]                        if i % 32 == 0: xs = step_together(start[i : i + 32])
        while not done(x):                  x = xs[i % 32]
            x = step(x)                     while not done(x): x = step(x)

The outer loop stays, with its order, exits and effects, and the inner one finishes what is left of
it. So one long run does not hold up the others, as it would under `vmap`. `planning.py` finds such
a loop, `costs.py` says whether it gains, and `lanes.py` has what is added to the graph.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import zeros
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.head_start import lanes
from dy2st.ir.passes.head_start.costs import LANES
from dy2st.ir.passes.head_start.planning import Path, Plan, plan_of
from dy2st.ir.passes.kernels import LOOPS
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, constants_of, everywhere, rewrite

_FEWEST_TRIPS = 8 * LANES
"""Of a loop that runs once. Fewer save microseconds, and the lanes take some 50 ms to compile."""


def _resumed(plan: Plan, jaxpr: Jaxpr, path: Path, lane: Sequence[Atom]) -> Jaxpr:
    """The jaxpr, whose inner loop goes on from `lane`. The caller must define those."""
    (target, taken), *rest = path

    def changed_arm(number: int, arm: Jaxpr) -> Jaxpr:
        own = [core.Var(atom.aval) for atom in lane]
        body = _resumed(plan, arm.jaxpr, rest, own) if number == taken else arm.jaxpr
        builder, inputs = Builder(), [core.Var(var.aval) for var in (*body.invars, *own)]
        whole = jaxprs.build([*jaxprs.inputs_of(body), *own], body.outvars, body.eqns, body)
        outputs = builder.inline(whole, [*constants_of(arm), *inputs])
        return core.ClosedJaxpr(jaxprs.build(inputs, outputs, builder.equations, body), [])

    def rule(builder: Builder, equation: Equation) -> list[Atom] | None:
        if equation is not target:
            return None
        operands = [*equation.invars, *lane]
        if not rest:
            return builder.replace(equation, functools.partial(lanes.resume, plan), operands)
        arms = tuple(itertools.starmap(changed_arm, enumerate(equation.params["branches"])))
        builder.add(equation.replace(operands, params={"branches": arms}))
        return list(equation.outvars)

    return rewrite(jaxpr, rule)


def _with_head_start(builder: Builder, equation: Equation, plan: Plan) -> list[Atom]:
    """The outer loop gets its count as a constant, and carries the lanes."""
    outer, top, types = plan.outer, Builder(), lanes.types_of(plan)
    inputs = [core.Var(outer.count.aval), *outer.body.invars, *map(core.Var, types)]
    own_lane = functools.partial(lanes.own_lane, plan)
    if widths.has_wide_values(outer.body):
        own_lane = functools.partial(widths.compute, own_lane)
    results = top.emit(own_lane, inputs)
    body = _resumed(plan, outer.body, plan.path, results[len(types) :])
    split = len(outer.carries)
    outputs = [*body.outvars[: 1 + split], *results[: len(types)], *body.outvars[1 + split :]]
    body = jaxprs.build(inputs, outputs, [*top.equations, *body.eqns], body)
    carries = [*outer.carries, *builder.emit(lambda: [*map(zeros, types)], [])]
    loop = replace(outer, body=body, constants=[outer.count, *outer.constants], carries=carries)
    results = [*equation.outvars[:split], *map(core.Var, types), *equation.outvars[split:]]
    builder.add(loop.equation(equation, results))
    return list(equation.outvars)


def _rule(fewest_trips: int, builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not loop_p:
        return None
    outer = Loop.of(equation.invars, equation.params)
    is_short = type(outer.length) is int and outer.length < fewest_trips
    plan = None if is_short else plan_of(outer)
    return _with_head_start(builder, equation, plan) if plan else None


_within_loops = everywhere(functools.partial(_rule, LANES))


@jaxprs.once_per_jaxpr
def give_head_starts(jaxpr: Jaxpr) -> Jaxpr:
    def rule(builder: Builder, old: Equation) -> list[Atom] | None:
        is_loop = old.primitive.name in LOOPS
        new = jaxprs.with_inner(old, _within_loops if is_loop else give_head_starts)
        if (results := _rule(_FEWEST_TRIPS, builder, new)) or new is old:
            return results
        builder.add(new)
        return list(new.outvars)

    return rewrite(jaxpr, rule)
