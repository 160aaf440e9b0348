"""A choice between an array and its update, as an update with a choice.

`if c: x[i] = v` would otherwise select between two whole arrays, and so copy one on each trip.
The same goes for a choice between an array and what a loop, which then does not start, makes of it.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, value_of


def changes_only_weakness(equation: Equation) -> bool:
    """As around each update of an array such as `jnp.full(n, inf)`. XLA does nothing for it."""
    if equation.primitive is not lax.convert_element_type_p:
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    return bool(before.update(weak_type=after.weak_type) == after)


def updates_behind(atom: Atom, makers: Mapping[Atom, Equation]) -> tuple[list[Equation], Atom]:
    """The `dynamic_update_slice`s that made `atom`, first to last, and the array before them."""
    chain = []
    while isinstance(atom, core.Var) and (maker := makers.get(atom)):
        if maker.primitive is lax.dynamic_update_slice_p:
            chain.append(maker)
        elif not changes_only_weakness(maker):
            break
        atom = maker.invars[0]
    return chain[::-1], atom


def _write_if(is_wanted: bool, test: Any, array: Any, new: Any, *starts: Any) -> list[Any]:
    old = lax.dynamic_slice(array, starts, new.shape, allow_negative_indices=False)
    chosen = lax.select(test, new, old) if is_wanted else lax.select(test, old, new)
    return [lax.dynamic_update_slice(array, chosen, starts, allow_negative_indices=False)]


def _write_either(test: Any, array: Any, if_true: Any, if_false: Any, *starts: Any) -> list[Any]:
    chosen = lax.select(test, if_true, if_false)
    return [lax.dynamic_update_slice(array, chosen, starts, allow_negative_indices=False)]


def _are_at_one_place(this: Equation, that: Equation) -> bool:
    starts = zip(this.invars[2:], that.invars[2:], strict=True)
    is_there = all(a is b or value_of(a) == value_of(b) is not None for a, b in starts)
    return is_there and this.invars[1].aval == that.invars[1].aval


def _follows(builder: Builder, atom: Atom, value: bool, facts: Mapping[Atom, bool]) -> bool:
    """Whether a boolean must have this value."""
    if isinstance(atom, core.Var) and atom in facts:
        return facts[atom] == value
    maker = builder.maker(atom)
    name = maker.primitive.name if maker else ""
    if not maker or name not in ("not", "or" if value else "and"):
        return False
    return any(_follows(builder, x, value != (name == "not"), facts) for x in maker.invars)


def _facts(builder: Builder, atom: Atom, value: bool) -> dict[Atom, bool]:
    """What is known of other booleans if this one has this value."""
    found, maker = dict.fromkeys(jaxprs.variables([atom]), value), builder.maker(atom)
    name = maker.primitive.name if maker else ""
    for operand in maker.invars if maker and name in ("not", "and" if value else "or") else ():
        found |= _facts(builder, operand, value != (name == "not"))
    return found


def _before_idle_loops(builder: Builder, atom: Atom, facts: Mapping[Atom, bool]) -> Atom:
    """What a carry's result equals, if the facts keep its loop from starting."""
    while (maker := builder.maker(atom)) and maker.primitive is loop_p:
        loop, place = Loop.of(maker.invars, maker.params), maker.outvars.index(atom)
        if place >= len(loop.carries) or not _follows(builder, loop.enters, False, facts):
            break
        atom = loop.carries[place]
    return atom


def select_what_is_written(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not lax.select_n_p:
        return None
    test, *cases = equation.invars
    if test.aval.shape or test.aval.dtype != bool or len(cases) != 2:
        return None
    for value, (picked, case) in (False, cases), (True, cases[::-1]):
        if case.aval.shape and case.aval == picked.aval:
            if _before_idle_loops(builder, case, _facts(builder, test, value)) is picked:
                return [case]
    (if_false, base), (if_true, other) = (updates_behind(case, builder.makers) for case in cases)
    if base is not other or not (if_false or if_true):
        return None
    while if_false and if_true and if_false[0] is if_true[0]:
        base, if_false, if_true = if_false[0].outvars[0], if_false[1:], if_true[1:]
    sizes = [math.prod(update.invars[1].aval.shape) for update in (*if_false, *if_true)]
    whole = math.prod(base.aval.shape)
    if not sizes or not all(type(n) is int for n in (whole, *sizes)) or 2 * sum(sizes) > whole:
        return None
    if len(if_false) == len(if_true) == 1 and _are_at_one_place(*if_false, *if_true):
        inputs = [test, base, if_true[0].invars[1], *if_false[0].invars[1:]]
        return builder.replace(equation, _write_either, inputs)
    for is_wanted, updates in (False, if_false), (True, if_true):
        for update in updates:
            write = functools.partial(_write_if, is_wanted)
            [base] = builder.replace(equation, write, [test, base, *update.invars[1:]])
    return [base]
