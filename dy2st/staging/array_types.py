"""The array that can stand for a value, and what eager mode would have in its place."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir.jaxprs import ArrayType
from dy2st.staging.plans import Forced
from dy2st.values.bounded_lists import BoundedList
from dy2st.values.plain import NUMBERS
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, FreeSize, Scalar, ScalarType, python_type


def type_of(value: Any) -> Any:
    """The type of the array that can stand for `value`, if there is one."""
    if isinstance(value, Forced):
        return value.type
    if isinstance(value, Scalar):
        return jax.typeof(value.array)
    if isinstance(value, FreeSize):
        return jax.typeof(0)
    value = value.sample if isinstance(value, Exact) else value
    if type(value) is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        if not limits.min <= value <= limits.max:
            return None
    is_numpy = isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufcV"
    if type(value) in NUMBERS or is_numpy or isinstance(value, jax.Array):
        return jax.typeof(value)
    return None


def scalar_type_of(value: Any) -> ScalarType | None:
    """What that array stands for, if not for a JAX array."""
    if isinstance(value, Forced | Scalar):
        return value.scalar_type
    if isinstance(value, BoundedList):
        return value.items
    cls = value.eager_type if isinstance(value, StandIn) else type(value)
    return ScalarType(cls) if cls in NUMBERS or issubclass(cls, np.generic) else None


def common_scalar_type(values: Iterable[object], dtype: np.dtype[Any]) -> ScalarType | None:
    """What an array of `dtype` that holds any one of these values stands for."""
    kinds = [scalar_type_of(value) for value in values]
    if not all(kinds):
        return None
    numpy = [np.dtype(kind.eager_type) for kind in kinds if kind and not kind.is_python]
    if not numpy:
        return ScalarType(python_type(dtype))
    return ScalarType(
        np.result_type(*numpy, *([dtype] if numpy[0].kind != dtype.kind else [])).type
    )


def promoted(types: list[ArrayType]) -> tuple[Any, bool]:
    first = types[0]
    if all(t.dtype == first.dtype for t in types):
        return first.dtype, all(t.weak_type for t in types)
    examples = [np.zeros((), t.dtype).item() if t.weak_type else t.dtype for t in types]
    dtype, weak = jax.dtypes.result_type(*examples, return_weak_type_flag=True)
    return dtype, weak


def is_key(array_type: ArrayType) -> bool:
    return bool(jnp.issubdtype(array_type.dtype, jax.dtypes.extended))
