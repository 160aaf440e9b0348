"""What each trip reads of an array by its index, as rows that a `scan` hands out.

    for t in range(n): ... xs[:, t] ...        scan(..., moveaxis(xs, 1, 0))

The gradient of such a read is an array of zeros but for one row, which each trip would add to a
whole array. A `scan` writes only the row.
"""

import functools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import clamped
from dy2st.ir.integers import Integers, Sum, is_integer
from dy2st.ir.jaxprs import Atom, Equation, size_of
from dy2st.ir.primitives.gates import gate_p
from dy2st.ir.primitives.loop import Loop
from dy2st.ir.rewriting import Builder, renamed


def _rows(
    shape: tuple[int, ...], axis: int, count: int, is_reversed: bool, starts: list[Any], *given: Any
) -> list[Any]:
    """`given` has the array, and then each start that is not a number."""
    array, *others = given
    sizes = [size * count if at == axis else size for at, size in enumerate(shape)]
    corner = [
        np.int32(min(max(start, 0), last))
        if start is not None
        else lax.convert_element_type(clamped(others.pop(0), last), np.int32)
        for start, last in zip(starts, np.subtract(array.shape, sizes).tolist(), strict=True)
    ]
    whole = lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False)
    rows = jnp.moveaxis(whole.reshape(*shape[:axis], count, *shape[axis:]), axis, 0)
    return [lax.rev(rows, [0]) if is_reversed else rows]


def _all_trips(builder: Builder, loop: Loop, integers: Integers, read: Equation) -> Atom | None:
    """Adds the rows, if the trips read one window after another along one axis."""
    outside = dict(zip(loop.constant_inputs, loop.constants, strict=True))
    array, shape = read.invars[0], read.outvars[0].aval.shape
    is_plain = array in jaxprs.variables(loop.constant_inputs) and array.aval.sharding.mesh.empty
    if not (is_plain and 0 < size_of(array) < 2**31):
        return None
    [index], sums = integers.of(loop.index).terms, [*map(integers.of, read.invars[1:])]
    moving = [axis for axis, start in enumerate(sums) if index in start.terms]
    if len(moving) != 1 or not jnp.issubdtype(array.aval.dtype, jnp.inexact):
        return None
    axis = moving[0]
    start, is_reversed = sums[axis], sums[axis].terms[index] < 0
    is_inside = 0 <= start.low and start.high + shape[axis] <= array.aval.shape[axis]
    if len(start.terms) > 1 or abs(start.terms[index]) != shape[axis] or not is_inside:
        return None
    sums[axis] = Sum(start.low)
    steady = [(integers.of(var), outside[var]) for var in outside if is_integer(var)]
    given = [next((a for s, a in steady if s == at), None) for at in sums if at.terms]
    if any(atom is None for atom in given):
        return None
    starts = [None if at.terms else at.offset for at in sums]
    cut = functools.partial(_rows, shape, axis, loop.length, is_reversed, starts)
    stacked = read.outvars[0].aval.update(shape=(loop.length, *shape))
    like = read.replace(outvars=[core.Var(stacked)])
    return builder.replace(like, cut, [outside[array], *given])[0]


def _on_rows(gate: Equation, rows: list[tuple[Atom, Atom]], is_needed: bool) -> list[Equation]:
    """A gate for each row in place of the array's, which stays too if it `is_needed`."""
    values = [(gate.invars[0], gate.outvars[0])] * is_needed + rows
    marks = [[core.Var(var.aval) for var in gate.outvars[1:]] for _ in values[1:]]
    steps = zip(values, [gate.invars[1:], *marks], [*marks, gate.outvars[1:]], strict=True)
    return [gate.replace([old, *before], [new, *after]) for (old, new), before, after in steps]


def with_scanned_rows(builder: Builder, loop: Loop) -> tuple[Loop, int]:
    """A loop of which so many first constants are rows, whose body takes one of each a trip."""
    if type(loop.length) is not int or loop.length < 2:
        return loop, 0
    behind = {e.outvars[0]: e.invars[0] for e in loop.body.eqns if e.primitive is gate_p}
    integers, rest, rows = Integers().in_body(loop), [], dict[Atom, Atom]()
    gated = defaultdict[Atom, list[tuple[Atom, Atom]]](list)
    for equation in loop.body.eqns:
        integers.learn(equation)
        stacked = None
        if equation.primitive is lax.dynamic_slice_p:
            [array, *starts], [row] = renamed(equation.invars, behind), equation.outvars
            stacked = _all_trips(builder, loop, integers, equation.replace([array, *starts]))
        if stacked is None:
            rest.append(equation)
        elif array is equation.invars[0]:
            rows[row] = stacked
        else:
            rows[given := core.Var(row.aval)] = stacked
            gated[equation.invars[0]].append((given, row))
    if not rows:
        return loop, 0
    used = set(jaxprs.variables([*loop.body.outvars, *(x for e in rest for x in e.invars)]))
    body = []
    for equation in rest:
        value = equation.outvars[0] if equation.primitive is gate_p else None
        body += _on_rows(equation, gated[value], value in used) if value in gated else [equation]
    changed = jaxprs.build([*rows, *loop.body.invars], loop.body.outvars, body, loop.body)
    return replace(loop, body=changed, constants=[*rows.values(), *loop.constants]), len(rows)
