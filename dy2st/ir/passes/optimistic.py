"""A form of a graph that takes for granted that nothing is raised, and says if it was wrong.

An exception must leave each array as it was at that line. So after `a[i] = x; a[j] = y` the graph
chooses among three arrays, which costs a copy on each trip of a loop. In this form each test for an
exception counts as false, and `ranges.py` then folds those choices away. The tests go into one more
output instead. If that is true, the others mean nothing, and the exact graph has to be run.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs, paths
from dy2st.ir.arrays import spec
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.library_effects import ACTING
from dy2st.ir.primitives.host_call import Counted, host_call_p
from dy2st.ir.primitives.host_function import host_function_p
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, literal, rewrite, value_of

_FLAG = spec((), np.dtype(bool))
_FEWEST_ELEMENTS = 32
_NEEDING_A_MASK = ACTING | {"while", loop_p.name, host_call_p.name, host_function_p.name}


def gains_from_optimism(jaxpr: Jaxpr) -> bool:
    """Whether a loop that carries an array may raise, and all can be stopped once one has."""
    return any(map(_may_copy, jaxprs.equations(jaxpr))) and _can_be_stopped(jaxpr)


def _may_copy(equation: Equation) -> bool:
    if equation.primitive is not loop_p:
        return False
    loop = Loop.of(equation.invars, equation.params)
    sizes = (math.prod(var.aval.shape) for var in loop.carry_inputs)
    has_array = any(type(size) is int and size >= _FEWEST_ELEMENTS for size in sizes)
    return has_array and any(map(paths.is_raising, jaxprs.equations(loop.body)))


def _is_open(equation: Equation) -> bool:
    return equation.primitive in (loop_p, core.primitives.cond_p)


def _can_be_stopped(jaxpr: Jaxpr) -> bool:
    def is_safe(equation: Equation) -> bool:
        inner = list(jaxprs.inner_jaxprs(equation))
        if equation.primitive is host_call_p:
            return isinstance(equation.params["action"], Counted)
        if _is_open(equation):
            return all(map(_can_be_stopped, inner))
        parts = [equation, *(e for body in inner for e in jaxprs.equations(body))]
        return not any(e.effects or e.primitive.name in _NEEDING_A_MASK for e in parts)

    return all(map(is_safe, jaxpr.eqns))


def _is_endangered(equation: Equation) -> bool:
    """Whether it must not run on meaningless values. A loop of fixed length may."""
    if equation.primitive is loop_p:
        return value_of(equation.invars[0]) is not True or equation.params["length"] is None
    return equation.primitive is host_call_p


@jaxprs.once_per_jaxpr
def _is_concerned(jaxpr: Jaxpr) -> bool:
    return any(paths.is_raising(e) or _is_endangered(e) for e in jaxprs.equations(jaxpr))


def _either(this: Any, that: Any) -> list[Any]:
    return [lax.bitwise_or(this, that)]


def _unless(test: Any, has_failed: Any) -> list[Any]:
    return [lax.bitwise_and(test, lax.bitwise_not(has_failed))]


class _Optimist:
    """The rule for one jaxpr. `failed` tells whether a test so far has come out true."""

    def __init__(self, failed: Atom) -> None:
        self.failed = failed

    def __call__(self, builder: Builder, equation: Equation) -> list[Atom] | None:
        if paths.is_raising(equation):
            [self.failed] = builder.emit_pure(_either, self.failed, *equation.invars)
            return [literal(False, equation.outvars[0].aval)]
        if not (is_endangered := _is_endangered(equation)) and not _is_open(equation):
            return None
        if is_endangered:  # The first operand says whether it runs.
            [runs] = builder.emit_pure(_unless, equation.invars[0], self.failed)
            equation = equation.replace([runs, *equation.invars[1:]])
        if not any(map(_is_concerned, jaxprs.inner_jaxprs(equation))):
            builder.add(equation)
        elif equation.primitive is loop_p:
            builder.add(self._loop(equation))
        else:
            builder.add(self._branch(equation))
        return list(equation.outvars)

    def _branch(self, equation: Equation) -> Equation:
        def threaded(closed: Jaxpr) -> Jaxpr:
            arm, before, after = _threaded(closed.jaxpr)
            inputs, outputs = [*arm.invars, before], [*arm.outvars, after]
            return core.ClosedJaxpr(jaxprs.build(inputs, outputs, arm.eqns, arm), [])

        params = equation.params | {"branches": tuple(map(threaded, equation.params["branches"]))}
        inputs, self.failed = [*equation.invars, self.failed], core.Var(_FLAG)
        return equation.replace(inputs, [*equation.outvars, self.failed], params=params)

    def _loop(self, equation: Equation) -> Equation:
        loop, builder = Loop.of(equation.invars, equation.params), Builder()
        body, before, after = _threaded(loop.body)
        again, *outputs = body.outvars
        if loop.may_stop or loop.count is None:
            [again] = builder.emit_pure(_unless, again, after)
        split, results = len(loop.carries), equation.outvars
        outputs = [again, *outputs[:split], after, *outputs[split:]]
        body = jaxprs.build([*body.invars, before], outputs, [*body.eqns, *builder.equations], body)
        loop = replace(loop, body=body, carries=[*loop.carries, self.failed])
        self.failed = core.Var(_FLAG)
        return loop.equation(equation, [*results[:split], self.failed, *results[split:]])


def _threaded(jaxpr: Jaxpr) -> tuple[Jaxpr, Atom, Atom]:
    """The new equations, with the flag that they read and the one that they give."""
    optimist = _Optimist(before := core.Var(_FLAG))
    return rewrite(jaxpr, optimist), before, optimist.failed


def optimistic(jaxpr: Jaxpr) -> Jaxpr:
    """The last output is true if the graph would have raised."""
    optimist = _Optimist(literal(False, _FLAG))
    changed = rewrite(jaxpr, optimist)
    return jaxprs.build(changed.invars, [*changed.outvars, optimist.failed], changed.eqns, jaxpr)
