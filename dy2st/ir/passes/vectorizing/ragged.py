"""An inner loop that ends at another time on each outer trip, run for all of those together.

    going = enters                          # One flag for each outer trip.
    while going.any():
        again, *new = body(*carries)
        carries, going = where(going, new, carries), going & again

That pays on a GPU, where a step takes as long for one trip as for thousands. The CPU has
`head_start` instead.
"""

from dataclasses import replace
from typing import Any

from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import select
from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.passes.loop_lowering import goes_on_below, next_index
from dy2st.ir.primitives.loop import Loop
from dy2st.ir.rewriting import Builder, literal


def add_ragged(
    builder: Builder, like: Equation, loop: Loop, going: Atom, around: Atom
) -> list[Atom]:
    """Add the loop, and give its results.

    Its `enters`, `again` and carries have an axis for the outer trips, and its count may. Its body
    may read `going`. `around` is the same for a ragged loop around this one, or None.
    """
    inside, start, body = Builder(), loop.enters, loop.body
    again, *new = body.outvars[: 1 + len(loop.carries)]
    if around is not None:
        [start] = builder.emit_pure(_both, start, around)
    [still] = inside.emit_pure(_both, again, going)
    if loop.count is not None and loop.count.aval.shape:
        counts = core.Var(loop.count.aval)
        [start] = builder.emit_pure(goes_on_below, start, literal(0, loop.index.aval), loop.count)
        [following] = inside.emit_pure(next_index, loop.index)
        [still] = inside.emit_pure(goes_on_below, still, following, counts)
        loop = replace(with_constant(loop, counts, loop.count), count=None)
    pairs = zip(new, loop.carry_inputs, strict=True)
    kept = [inside.replace(like.replace([going, *pair], [pair[1]]), _where)[0] for pair in pairs]
    outputs = [*inside.emit_pure(_any, still), still, *kept, *loop.rows]
    inputs = [*loop.constant_inputs, *loop.trip_inputs, going, *loop.carry_inputs]
    body = jaxprs.build(inputs, outputs, [*body.eqns, *inside.equations], body)
    [enters] = builder.emit_pure(_any, start)
    loop = replace(loop, body=body, enters=enters, carries=[start, *loop.carries])
    results = [*map(core.Var, loop.result_types)]
    builder.add(loop.equation(like, results))
    return results[1:]


def with_constant(loop: Loop, var: Atom, value: Atom) -> Loop:
    """The loop, whose body gets `value` as `var`."""
    body = jaxprs.build([var, *loop.body.invars], loop.body.outvars, loop.body.eqns, loop.body)
    return replace(loop, body=body, constants=[value, *loop.constants])


def _both(these: Any, those: Any) -> list[Any]:
    return [lax.bitwise_and(these, those)]


def _any(flags: Any) -> list[Any]:
    return [lax.reduce_or(flags, [0])]


def _where(flags: Any, new: Any, old: Any) -> list[Any]:
    return [select(lax.broadcast_in_dim(flags, old.shape, [0]), new, old)]
