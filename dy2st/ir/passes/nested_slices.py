"""One item of a slice of an array, padded or not, read from the array itself.

A loop over `x[start:stop]` reads its items so, and one over a view such as `table[1:, 1:]`. XLA
might fuse the steps too, but the large arrays in between would keep the loop from being one kernel,
or be copied on each trip.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.arrays import clamped
from dy2st.ir.jaxprs import Atom, Equation, size_of
from dy2st.ir.passes.writing_arms import is_large
from dy2st.ir.rewriting import Builder, everywhere


def _is_a_step(equation: Equation, window: tuple[int, ...]) -> bool:
    """Whether it is a slice, or pads the end of axes along which one item is read."""
    if equation.primitive is lax.pad_p:
        pairs = zip(equation.params["padding_config"], window, strict=True)
        if not all(w == (0, 0, 0) or (w[::2] == (0, 0) and w[1] > 0 and n == 1) for w, n in pairs):
            return False
    elif equation.primitive is lax.slice_p:
        if any(stride != 1 for stride in equation.params["strides"] or ()):
            return False
    elif equation.primitive not in (lax.dynamic_slice_p, lax.squeeze_p):
        return False
    sizes = size_of(equation.invars[0]), size_of(equation.outvars[0])
    return 0 < min(sizes) and max(sizes) < 2**31


def _in_operand(step: Equation, values: Sequence[Any], filling: Any) -> tuple[Any, ...]:
    """A value for each axis of its result, as one for each axis of its operand."""
    gone, rest = step.params["dimensions"] if step.primitive is lax.squeeze_p else (), iter(values)
    return tuple(
        filling if axis in gone else next(rest) for axis in range(step.invars[0].aval.ndim)
    )


def _read(steps: list[Equation], window: tuple[int, ...], *operands: Any) -> list[Any]:
    """`operands` has all but the first of each step's, and then the array behind the last."""
    rest, corner = iter(operands), [np.int32(0)] * len(window)
    fills: list[tuple[Any, Any]] = []
    for step in steps:
        own, shape = [next(rest) for _ in step.invars[1:]], step.invars[0].aval.shape
        if step.primitive is lax.squeeze_p:
            corner, window = [*_in_operand(step, corner, np.int32(0))], _in_operand(step, window, 1)
        elif step.primitive is lax.pad_p:
            lasts = np.subtract(shape, window).tolist()
            fills.append((jnp.any(jnp.stack(corner) > np.int32(lasts)), own[0]))
            corner = [*map(clamped, corner, lasts)]
        elif step.primitive is lax.slice_p:
            starts = map(np.int32, step.params["start_indices"])
            corner = [at + start for at, start in zip(corner, starts, strict=True)]
        else:
            lasts = np.subtract(shape, step.outvars[0].aval.shape).tolist()
            pairs = zip(corner, map(clamped, own, lasts), strict=True)
            corner = [at + start.astype(np.int32) for at, start in pairs]
    part = lax.dynamic_slice(next(rest), corner, window, allow_negative_indices=False)
    for is_outside, value in reversed(fills):
        part = lax.select(is_outside, lax.broadcast(value, window), part)
    return [part.reshape(steps[0].outvars[0].aval.shape)]


def _from_the_source(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not lax.dynamic_slice_p or is_large(equation.outvars[0]):
        return None
    window, steps = equation.outvars[0].aval.shape, [equation]
    inner = window
    while (maker := builder.maker(steps[-1].invars[0])) and _is_a_step(maker, inner):
        steps.append(maker)
        inner = _in_operand(maker, inner, 1)
    is_cut = any(step.primitive in (lax.pad_p, lax.slice_p) for step in steps)
    if not is_cut or not is_large(steps[1].outvars[0]) or not _is_a_step(equation, window):
        return None
    operands = [*(atom for step in steps for atom in step.invars[1:]), steps[-1].invars[0]]
    return builder.replace(equation, functools.partial(_read, steps, window), operands)


read_from_the_source = everywhere(_from_the_source)
