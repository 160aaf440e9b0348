"""Turning loop nodes into `scan`, where the trips are known, or else the reversible `while`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from dy2st.ir import widths
from dy2st.ir.arrays import is_free, select, zeros
from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.primitives.reversible_while import while_loop
from dy2st.ir.rewriting import Builder, everywhere, value_of


def run_loop(loop: Loop, is_entered: bool) -> list[Any]:
    """Bind a loop of arrays as JAX's own. `is_entered` says that `enters` is known to be true."""
    makes_all_trips = is_entered and not loop.may_stop
    if loop.rows or (makes_all_trips and loop.length is not None):
        return _as_scan(loop, makes_all_trips)
    return _as_while(loop)


def _on_index(function: Callable[..., Any], index: Any, *others: Any) -> Any:
    return widths.compute_as([index.dtype], function, index, *others)


def _following(index: Any) -> Any:
    return _on_index(lambda i: lax.add(i, lax.full_like(i, 1)), index)


def _as_scan(loop: Loop, makes_all_trips: bool) -> list[Any]:
    def trip(state: tuple[Any, Any, list[Any]], _: Any) -> tuple[Any, list[Any]]:
        index, going, carries = state
        # This is always true, but keeps JAX from hoisting a print out of the loop.
        mask = _on_index(lambda i: i >= 0, index) if makes_all_trips else going
        again, *outputs = widths.run(loop.body, *loop.constants, index, mask, True, *carries)
        new, rows = outputs[: len(carries)], outputs[len(carries) :]
        if not makes_all_trips:
            new = [select(going, *pair) for pair in zip(new, carries, strict=True)]
            going = going & again
        return (_following(index), going, new), rows

    start = zeros(loop.index.aval), None if makes_all_trips else loop.enters, list(loop.carries)
    # `length` cannot be a free size.
    xs, length = (jnp.arange(loop.length), None) if is_free(loop.length) else (None, loop.length)
    (_, _, carries), rows = lax.scan(trip, start, xs, length)
    return [*carries, *rows]


def _as_while(loop: Loop) -> list[Any]:
    def within(going: Any, index: Any) -> Any:
        return going if loop.count is None else going & _on_index(lax.lt, index, loop.count)

    def trip(state: list[Any], first_run: Any) -> list[Any]:
        going, index, *carries = state
        again, *new = widths.run(loop.body, *loop.constants, index, going, first_run, *carries)
        index = _following(index)
        return [within(again, index), index, *new]

    first = zeros(loop.index.aval)
    start = [within(loop.enters, first), first, *loop.carries]
    return while_loop(lambda state: state[0], trip, start)[2:]


def _lower(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not loop_p:
        return None
    is_entered = value_of(equation.invars[0]) is True
    return builder.replace(equation, lambda *x: run_loop(Loop.of(x, equation.params), is_entered))


lower_loops = everywhere(_lower)
