"""A `cond` whose arms write to a large array, as one loop of at most one trip for each arm.

XLA copies the array on its way through a conditional, but lets a loop update it in place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import spec, zeros
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.primitives.fence import fence_p
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, constants_of, literal, renamed

_FEWEST_ELEMENTS = 64
_FLAG, _INDEX = spec((), np.bool_), spec((), np.int32)


def is_large(atom: Atom) -> bool:
    """Whether a copy of it would cost more than what avoids one."""
    return jaxprs.size_of(atom) >= _FEWEST_ELEMENTS


def updated_input(arm: Jaxpr, atom: Atom) -> int | None:
    """The place of the input that `atom` is, or is made of by writes."""
    for equation in reversed(arm.eqns):
        places = [place for place, var in enumerate(equation.outvars) if var is atom]
        sources: Sequence[Atom] = ()
        if equation.primitive is loop_p:
            sources = Loop.of(equation.invars, equation.params).carries
        elif equation.primitive in (fence_p, lax.dynamic_update_slice_p):
            sources = equation.invars
        if places and places[0] < len(sources):
            atom = sources[places[0]]
    return next((place for place, var in enumerate(arm.invars) if var is atom), None)


def _bases(equation: Equation) -> dict[int, int]:
    """For the large results that some arm makes of an operand, that operand's place."""
    found: dict[int, int] = {}
    for arm in jaxprs.inner_jaxprs(equation):
        for place, atom in enumerate(arm.outvars):
            base = updated_input(arm, atom) if is_large(atom) and place not in found else None
            if base is not None and base not in found.values():
                found |= {place: base} if equation.invars[1 + base].aval == atom.aval else {}
    return found


def _is_equal(index: Any, number: Any) -> list[Any]:
    return [lax.eq(index, number)]


def _as_body(arm: Jaxpr, bases: dict[int, int]) -> Jaxpr:
    builder = Builder()
    constants, carries = ([*map(core.Var, types)] for types in (arm.in_avals, arm.out_avals))
    updated = {base: carries[place] for place, base in bases.items()}
    inputs = [updated.get(place, var) for place, var in enumerate(constants)]
    outputs = builder.inline(arm.jaxpr, [*constants_of(arm), *inputs])
    others = [var for place, var in enumerate(constants) if place not in updated]
    inputs = [*others, *map(core.Var, (_INDEX, _FLAG, _FLAG)), *carries]
    return jaxprs.build(inputs, [literal(False, _FLAG), *outputs], builder.equations, arm.jaxpr)


def _start(builder: Builder, equation: Equation, bases: dict[int, int]) -> tuple[list[Atom], Any]:
    """The first carries, and the arm that gives just those and so needs no loop, if one does."""
    operands = equation.invars[1:]
    for arm in (arm for arm in equation.params["branches"] if not arm.eqns and not arm.consts):
        given = renamed(arm.jaxpr.outvars, dict(zip(arm.jaxpr.invars, operands, strict=True)))
        if all(given[place] is operands[base] for place, base in bases.items()):
            return given, arm
    others = [var.aval for place, var in enumerate(equation.outvars) if place not in bases]
    blanks = iter(builder.emit(lambda: [*map(zeros, others)], []))
    places = range(len(equation.outvars))
    return [operands[bases[place]] if place in bases else next(blanks) for place in places], None


def arms_as_loops(builder: Builder, equation: Equation) -> list[Atom] | None:
    # `lax.platform_dependent` is a `cond` too, with a further parameter.
    is_cond = equation.primitive is core.primitives.cond_p and len(equation.params) == 1
    if not is_cond or any(map(jaxprs.is_ref, equation.invars)) or not (bases := _bases(equation)):
        return None
    (index, *operands), arms = equation.invars, equation.params["branches"]
    types = jaxprs.types_of(equation.outvars)
    if any(arm.out_avals != types for arm in arms):
        return None
    values, idle = _start(builder, equation, bases)
    constants = [atom for place, atom in enumerate(operands) if place not in bases.values()]
    for number, arm in enumerate(arms):
        if arm is not idle:
            [enters] = builder.emit_pure(_is_equal, index, literal(number, index.aval))
            loop = Loop(_as_body(arm, bases), enters, None, constants, values)
            values = [*map(core.Var, types)]
            builder.add(loop.equation(equation.replace(primitive=loop_p), values))
    return values
