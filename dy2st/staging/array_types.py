"""The array that can stand for a value, and what eager mode would have in its place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir.jax_compat import ArrayType, is_free
from dy2st.staging.plans import Forced
from dy2st.staging.trace import PYTHON, Trace
from dy2st.state.stand_ins import NUMBERS, Symbol, Tail


def type_of(value: Any) -> Any:
    """The type of the array that can stand for `value`, if there is one."""
    if isinstance(value, Forced):
        return value.type
    value = value.sample if isinstance(value, Symbol) else value
    if is_free(value):
        return jax.typeof(0)
    if type(value) is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        if not limits.min <= value <= limits.max:
            return None
    is_numpy = isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufcV"
    if type(value) in NUMBERS or is_numpy or isinstance(value, jax.Array):
        return jax.typeof(value)
    return None


def flavour_of(trace: Trace, value: Any) -> Any:
    if isinstance(value, Forced | Tail):
        return value.flavour
    value = value.sample if isinstance(value, Symbol) else value
    if isinstance(value, np.generic):
        return value.dtype
    return PYTHON if isinstance(value, NUMBERS) or is_free(value) else trace.flavour(value)


def promoted(types: list[ArrayType]) -> tuple[Any, bool]:
    first = types[0]
    if all(t.dtype == first.dtype for t in types):
        return first.dtype, all(t.weak_type for t in types)
    examples = [np.zeros((), t.dtype).item() if t.weak_type else t.dtype for t in types]
    dtype, weak = jax.dtypes.result_type(*examples, return_weak_type_flag=True)
    return dtype, weak


def is_key(array_type: ArrayType) -> bool:
    return bool(jnp.issubdtype(array_type.dtype, jax.dtypes.extended))
