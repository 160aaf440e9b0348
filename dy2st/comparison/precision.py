"""How much two right answers may differ, given the arithmetic that a function's programs do."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dy2st.ir.jaxprs import Equation, Jaxpr, equations, inner_jaxprs

_PRODUCTS = ("dot_general", "conv_general_dilated")
_EXACT = frozenset(
    """abs broadcast_in_dim concatenate convert_element_type dynamic_slice dynamic_update_slice
    gather max min neg reshape select_n slice squeeze stop_gradient transpose""".split()
)
_OF_FAST_PRODUCTS = {"gpu": 2.0**-10, "tpu": 2.0**-7}  # TensorFloat-32 and bfloat16.


class Precision(NamedTuple):
    """Lower limits on the machine epsilon by which results are judged."""

    of_python_floats: float = 0.0
    """One that came from 32-bit arithmetic has that arithmetic's rounding, for all its digits."""
    of_products: float = 0.0
    """By default an accelerator multiplies float32 matrices with fewer bits."""


def precision_of(jaxprs: Iterable[Jaxpr]) -> Precision:
    of_floats = of_products = 0.0
    for equation in (e for jaxpr in jaxprs for e in equations(jaxpr) if _rounds(e)):
        dtype = equation.outvars[0].aval.dtype
        of_floats = max(of_floats, float(jnp.finfo(dtype).eps))
        if equation.primitive.name in _PRODUCTS and dtype.itemsize <= 4:
            if lax.Precision.HIGHEST not in jax.tree.leaves(equation.params["precision"]):
                of_products = _OF_FAST_PRODUCTS.get(jax.default_backend(), 0.0)
    return Precision(of_floats, of_products)


def _rounds(equation: Equation) -> bool:
    if equation.primitive.name in _EXACT or not equation.outvars or [*inner_jaxprs(equation)]:
        return False
    return bool(jnp.issubdtype(getattr(equation.outvars[0].aval, "dtype", bool), jnp.inexact))
