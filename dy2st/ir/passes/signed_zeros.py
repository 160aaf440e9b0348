"""Keeping `x + 0.0`, which XLA drops, though it turns -0.0 into 0.0 and is written for that."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.rewriting import Builder, everywhere, value_of

_KEEPING = ("broadcast_in_dim", "convert_element_type")


def _is_zero(builder: Builder, atom: Atom) -> bool:
    while (maker := builder.maker(atom)) and maker.primitive.name in _KEEPING:
        atom = maker.invars[0]
    return str(value_of(atom)) in ("0", "0.0", "0j")


def _plus_zero(x: Any, zero: Any) -> list[Any]:
    """A zero that XLA cannot see through. A select of `x` itself would cut its gradient."""
    if jnp.iscomplexobj(x):  # The sign decides the side of a branch cut, as of a root.
        return [lax.complex(*(_plus_zero(part(x), part(zero))[0] for part in (lax.real, lax.imag)))]
    is_zero = lax.eq(x, zero)
    plus, minus = (lax.full_like(is_zero, value, x.dtype) for value in (0.0, -0.0))
    return [lax.add(x, lax.select(is_zero, plus, minus))]


def _rule(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is not lax.add_p:
        return None
    zeros = [atom for atom in equation.invars if _is_zero(builder, atom)]
    if len(zeros) != 1 or not jnp.issubdtype(zeros[0].aval.dtype, jnp.inexact):
        return None
    [other] = (atom for atom in equation.invars if atom is not zeros[0])
    return builder.replace(equation, _plus_zero, [other, *zeros])


keep_added_zeros = everywhere(_rule)
