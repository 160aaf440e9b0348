"""Letting a loop update an array in place, by finishing its reads before each write.

    x, y = a[i], a[j]
    a[i], a[j] = y, x

XLA would fuse the reading of `x` into the second write. That then needs the array as it was before
the first, so each trip would copy all of it. Here such a read gets a fence, which the write awaits.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.writing_arms import arms_as_loops, is_large
from dy2st.ir.primitives.fence import fence_p
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, rewrite

_SMALL_PART = 4
_LOOPS = (loop_p, core.primitives.while_p, core.primitives.scan_p)
_NEVER_FUSED = (*_LOOPS, core.primitives.cond_p)


def _written(equation: Equation) -> list[Atom]:
    """The large arrays whose memory its results could take over."""
    arrays: Sequence[Atom] = ()
    if equation.primitive is lax.dynamic_update_slice_p:
        # A stencil's update costs about as much as a copy, and gains more from being fused.
        is_small = jaxprs.size_of(equation.invars[1]) * _SMALL_PART <= jaxprs.size_of(
            equation.invars[0]
        )
        arrays = equation.invars[:is_small]
    elif equation.primitive is loop_p:
        arrays = Loop.of(equation.invars, equation.params).carries
    return [*filter(is_large, jaxprs.variables(arrays))]


def _with_late_updates(equations: Sequence[Equation]) -> Iterator[Equation]:
    """Each update waits until it is needed, so that all reads of the old array come before it."""
    waiting: dict[Atom, Equation] = {}
    for equation in equations:
        yield from (waiting.pop(var) for var in jaxprs.variables(equation.invars) if var in waiting)
        if equation.primitive is lax.dynamic_update_slice_p:
            waiting[equation.outvars[0]] = equation
        else:
            yield equation
    yield from waiting.values()


def _endangered_reads(jaxpr: Jaxpr) -> dict[Atom, list[Atom]]:
    """For each read that has a use which is not by way of the next write, those writes.

    An equation goes by its first result, which it keeps when it is rewritten.
    """
    ways: dict[Atom, int] = dict.fromkeys(jaxprs.variables(jaxpr.outvars), 0)
    """A bit for each write that lies on all ways from a value to the outputs."""
    writes: dict[Atom, tuple[Atom, int]] = {}
    found = defaultdict(list)
    for place, equation in reversed(list(enumerate(jaxpr.eqns))):
        if not equation.outvars:
            ways |= dict.fromkeys(jaxprs.variables(equation.invars), 0)
            continue
        after = [ways[var] for var in equation.outvars if var in ways]
        passed = functools.reduce(operator.and_, after) if after else 0
        written = _written(equation)
        passed |= bool(written) << place
        for var in jaxprs.variables(equation.invars):
            ways[var] = ways.get(var, passed) & passed
            is_part = all(
                jaxprs.size_of(result) < jaxprs.size_of(var) for result in equation.outvars
            )
            if var in writes and is_part and not passed >> writes[var][1] & 1:
                found[equation.outvars[0]].append(writes[var][0])
        writes |= dict.fromkeys(written, (equation.outvars[0], place))
    return found


def fenced(builder: Builder, like: Equation, atoms: Sequence[Atom]) -> list[Atom]:
    results = [core.Var(atom.aval) for atom in atoms]
    builder.add(like.replace(list(atoms), results, fence_p, {}, core.no_effects))
    return results


@jaxprs.once_per_jaxpr
def _in_a_loop(jaxpr: Jaxpr) -> Jaxpr:
    jaxpr = rewrite(jaxpr, arms_as_loops, _in_a_loop)
    if not any(map(_written, jaxpr.eqns)):
        return jaxpr
    jaxpr = jaxpr.replace(eqns=list(_with_late_updates(jaxpr.eqns)))
    writes_after, awaited = _endangered_reads(jaxpr), defaultdict[Atom, list[Atom]](list)
    readers = (e for e in jaxpr.eqns if e.primitive not in _NEVER_FUSED and not _written(e))
    read = {var for e in readers for var in jaxprs.variables(e.invars)}

    def rule(builder: Builder, equation: Equation) -> list[Atom] | None:
        key = equation.outvars[0] if equation.outvars else None
        is_reread = key in read and equation.primitive not in _NEVER_FUSED and _written(equation)
        if key not in awaited and key not in writes_after and not is_reread:
            return None
        if values := awaited.pop(key, None):
            place = int(equation.primitive is lax.dynamic_update_slice_p)
            first, *_ = fenced(builder, equation, [equation.invars[place], *values])
            equation = equation.replace(
                [*equation.invars[:place], first, *equation.invars[place + 1 :]]
            )
        builder.add(equation)
        results = list(equation.outvars)
        # XLA would also repeat a write inside a later read, which would then read the old array.
        if is_reread or (key in writes_after and equation.primitive not in _NEVER_FUSED):
            results = fenced(builder, equation, results)
        for write in writes_after.get(key, ()):
            awaited[write] += results
        return results

    return rewrite(jaxpr, rule)


def _outside(builder: Builder, equation: Equation) -> list[Atom] | None:
    is_loop = equation.primitive in _LOOPS
    return builder.descend(equation, _in_a_loop if is_loop else read_before_writing)


@jaxprs.once_per_jaxpr
def read_before_writing(jaxpr: Jaxpr) -> Jaxpr:
    return rewrite(jaxpr, _outside)
