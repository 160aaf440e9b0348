"""`%` and `//` by a power of two, as a mask and a shift.

XLA does not see through the rounding toward minus infinity that JAX adds to its division.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dy2st.ir import jaxprs, widths
from dy2st.ir.jaxprs import ArrayType, Atom, Equation
from dy2st.ir.rewriting import Builder, everywhere, value_of


def _mask(x: jax.Array, divisor: int) -> jax.Array:
    return lax.bitwise_and(x, x.dtype.type(divisor - 1))


def _shift(x: jax.Array, divisor: int) -> jax.Array:
    is_signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
    shift = lax.shift_right_arithmetic if is_signed else lax.shift_right_logical
    return shift(x, x.dtype.type(divisor.bit_length() - 1))


_FORMS: dict[str, tuple[Any, Callable[[Any, int], Any]]] = {
    "remainder": (jnp.remainder, _mask),
    "floor_divide": (jnp.floor_divide, _shift),
}


def _as_bits(builder: Builder, equation: Equation) -> list[Atom] | None:
    name = equation.params.get("name")
    if equation.primitive.name != "jit" or name not in _FORMS or len(equation.invars) != 2:
        return None
    left, right = equation.invars
    divisor, dtype = value_of(right), left.aval.dtype
    if type(divisor) is not int or not jnp.issubdtype(dtype, jnp.integer):
        return None
    if not 0 < divisor <= jnp.iinfo(dtype).max or divisor & (divisor - 1):
        return None
    # The user may have a jitted function of the same name.
    body, jaxs_own = equation.params["jaxpr"], _jaxs_own(name, left.aval, right.aval)
    if body is not jaxs_own and str(body) != str(jaxs_own):
        return None
    if equation.outvars[0].aval.dtype != dtype:
        return None
    return builder.replace(equation, lambda x, _: [_FORMS[name][1](x, divisor)])


def _jaxs_own(name: str, *types: ArrayType) -> object:
    def divide(*operands: jax.Array) -> list[Any]:
        return [widths.compute_as([t.dtype for t in types], _FORMS[name][0], *operands)]

    return jaxprs.record(divide, types, own=True)[0].eqns[-1].params.get("jaxpr")


use_bit_operations = everywhere(_as_bits)
