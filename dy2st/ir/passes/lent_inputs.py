"""Reading a NumPy input where it lies, though XLA takes only memory that starts on a cache line.

The program is given the lines that hold the array, and where in them it starts. XLA fuses that
slice into what reads it. It would copy it whole for a matrix product, so the product with a vector,
which costs less than the copy, is taken in blocks that stay in the cache.
"""

import functools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import spec
from dy2st.ir.jaxprs import ArrayType, Atom, Equation, Jaxpr
from dy2st.ir.passes.kernels import is_plain_arithmetic
from dy2st.ir.rewriting import Builder, renamed

LINE = 64
_BLOCK = 2**17  # Bytes.
_FEWEST_ROWS = 4
_LARGEST_REUSED = 2**25
"""Bytes. Larger buffers come fresh from the system, where NumPy gets larger pages than XLA."""


class Lent(NamedTuple):
    """An array as the flat `memory[start:]`, whose other items must not be read."""

    memory: Any
    start: Any


def memory_size(size: int, dtype: np.dtype[Any]) -> int:
    """Enough items for an array of this size, wherever in a line it starts."""
    return size + LINE // dtype.itemsize - 1


def _part(shape: Sequence[int], memory: Any, start: Any) -> list[Any]:
    flat = lax.dynamic_slice_in_dim(memory, start, math.prod(shape), allow_negative_indices=False)
    return [flat.reshape(shape)]


def _in_blocks(product: Equation, side: int, memory: Any, start: Any, vector: Any) -> list[Any]:
    """The matrix is the operand at `side`."""
    rows, columns = product.invars[side].aval.shape
    [axis] = product.params["dimension_numbers"][0][side]
    height = min(max(_BLOCK // (columns * memory.dtype.itemsize), _FEWEST_ROWS), rows)

    def of_block(first: Any, count: int) -> Any:
        [block] = _part((count, columns), memory, start + first * columns)
        factor = vector if axis else lax.dynamic_slice_in_dim(vector, first, count)
        return product.primitive.bind(*[block, factor][:: 1 - 2 * side], **product.params)

    firsts, rest = np.arange(rows // height, dtype=np.int32) * height, rows % height
    last = of_block(np.int32(rows - rest), rest)
    if axis:
        return [jnp.append(lax.map(lambda first: of_block(first, height), firsts), last)]
    return [lax.scan(lambda total, first: (total + of_block(first, height), None), last, firsts)[0]]


def _matrix_side(equation: Equation, lent: Container[Atom]) -> int | None:
    """Which operand of a product with a vector is a lent matrix."""
    if equation.primitive is not lax.dot_general_p:
        return None
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    ranks = [atom.aval.ndim for atom in equation.invars]
    if sorted(ranks) != [1, 2] or len(contracted) != 1 or batched:
        return None
    matrix, result = equation.invars[ranks.index(2)], equation.outvars[0].aval
    is_lent = isinstance(matrix, core.Var) and matrix in lent
    is_precise = result.dtype.kind in "fc" and result.dtype.itemsize >= 4  # For partial sums.
    return ranks.index(2) if is_lent and is_precise else None


def gains_from_a_loan(jaxpr: Jaxpr, var: Atom) -> bool:
    """Not if XLA would copy this input whole, and more slowly than NumPy."""
    if var.aval.size * var.aval.dtype.itemsize <= _LARGEST_REUSED:
        return True
    readers = [e for e in jaxpr.eqns if var in jaxprs.variables(e.invars)]
    return all(_is_fused(e) or _matrix_side(e, [var]) is not None for e in readers)


def _is_fused(equation: Equation) -> bool:
    is_write = equation.primitive is lax.dynamic_update_slice_p  # Then it needs its copy anyway.
    return is_write or (is_plain_arithmetic(equation) and "axes" not in equation.params)


def _as_lent(array_type: ArrayType) -> Lent:
    memory = spec([memory_size(array_type.size, array_type.dtype)], array_type.dtype)
    return Lent(core.Var(memory), core.Var(spec((), np.int32)))


def reading_in_place(jaxpr: Jaxpr, are_lent: Sequence[bool]) -> Jaxpr:
    """Unlike the passes, this changes the inputs: each that is lent becomes its two parts."""
    pairs = zip(jaxpr.invars, are_lent, strict=True)
    lent = {var: _as_lent(var.aval) for var, is_lent in pairs if is_lent}
    builder, names, wholes = Builder(), dict[Atom, Atom](), dict[Atom, Lent]()
    for var, parts in lent.items():
        whole = functools.partial(_part, var.aval.shape)
        [names[var]] = builder.emit_pure(whole, *parts)
        wholes[names[var]] = parts

    def rule(builder: Builder, equation: Equation) -> list[Atom] | None:
        if (side := _matrix_side(equation, wholes)) is None:
            return None
        operands = [*wholes[equation.invars[side]], equation.invars[1 - side]]
        return builder.replace(equation, functools.partial(_in_blocks, equation, side), operands)

    for equation in jaxpr.eqns:
        builder.apply(rule, equation, names)
    inputs = [part for var in jaxpr.invars for part in lent.get(var, [var])]
    return jaxprs.build(inputs, renamed(jaxpr.outvars, names), builder.equations, jaxpr)
