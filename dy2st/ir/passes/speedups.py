"""Equivalent forms of an operator that XLA runs faster."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def as_bit_operation(symbol: str, left: Any, right: Any) -> Callable[[Any, int], Any] | None:
    """`%` or `//` by a power of two. XLA does not see through JAX's rounding toward -inf."""
    is_integer = isinstance(left, jax.core.Tracer) and jnp.issubdtype(left.dtype, jnp.integer)
    if not (symbol in ("%", "//") and is_integer and type(right) is int):
        return None
    if not 0 < right <= jnp.iinfo(left.dtype).max or right & (right - 1):
        return None
    return (lambda x, n: x & (n - 1)) if symbol == "%" else lambda x, n: x >> (n.bit_length() - 1)
