"""Keeping arithmetic on bytes, and casts that round, from the library that makes long reductions.

On the CPU, XLA hands that library the operations around a reduction too. It takes bytes for
quantized real numbers, which saturate and round, and it skips a cast that another undoes. It has
no 32-bit integers, so here bytes are computed in those. XLA itself skips the rounding of a bfloat16
that is widened next, so that is spelled out too.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.arrays import precision_of
from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.passes.xla_faults import after_rounding
from dy2st.ir.rewriting import Builder, everywhere

_BYTES = np.dtype(np.int8), np.dtype(np.uint8)
_ARITHMETIC = frozenset("abs add cumsum div integer_pow mul neg reduce_sum sign square sub".split())


def _in_words(equation: Equation, *operands: Any) -> list[Any]:
    """Without the mask, XLA would see that the casts are needless."""
    params = {key: None if key == "out_dtype" else value for key, value in equation.params.items()}
    words = equation.primitive.bind(*(x.astype(np.int32) for x in operands), **params)
    return [lax.bitwise_and(words, np.int32(0xFF))]


def _to_bytes(dtype: np.dtype[Any], x: Any) -> list[Any]:
    """A float saturates, as in XLA's own cast."""
    words, limits = x.astype(np.int32), np.iinfo(dtype)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return [lax.clamp(np.int32(limits.min), words, np.int32(limits.max)) if is_float else words]


def _from_bfloat16(dtype: np.dtype[Any], x: Any) -> list[Any]:
    """XLA computes one in 32 bits, and would hand those on."""
    return [lax.reduce_precision(x.astype(dtype), **precision_of(x.dtype))]


def _width_change(equation: Equation | None) -> int:
    """In bytes, for a cast from one float to another."""
    if not equation or equation.primitive is not lax.convert_element_type_p:
        return 0
    before, after = (t.dtype for t in jaxprs.types_of([*equation.invars, *equation.outvars]))
    are_floats = jnp.issubdtype(before, jnp.floating) and jnp.issubdtype(after, jnp.floating)
    return int(after.itemsize - before.itemsize) if are_floats else 0


def _rule(builder: Builder, equation: Equation) -> list[Atom] | None:
    is_cast = equation.primitive is lax.convert_element_type_p
    if not is_cast and equation.primitive.name not in _ARITHMETIC:
        return None
    source, dtype = equation.invars[0], equation.outvars[0].aval.dtype
    if source.aval.sharding.spec.unreduced:  # Only linear operations take such an array.
        return None
    if dtype not in _BYTES:
        maker = builder.maker(source) if _width_change(equation) > 0 else None
        is_undone = source.aval.dtype == np.float32 and _width_change(maker) < 0
        form = functools.partial(after_rounding, equation) if is_undone else None
        if maker and source.aval.dtype == jnp.bfloat16:
            form = functools.partial(_from_bfloat16, dtype)
    elif not is_cast:
        form = functools.partial(_in_words, equation) if source.aval.dtype == dtype else None
    else:
        kind = source.aval.dtype
        is_at_risk = kind != dtype and (kind in _BYTES or jnp.issubdtype(kind, jnp.floating))
        form = functools.partial(_to_bytes, dtype) if is_at_risk else None
    return builder.replace(equation, form) if form else None


keep_narrow_types = everywhere(_rule)
