"""Making and converting arrays of exactly one type, its width and weakness included."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dy2st.ir import widths
from dy2st.ir.jaxprs import ArrayType

_SYMBOLIC_SIZE = type(jax.export.symbolic_shape("size")[0])


def is_free(value: Any) -> bool:
    """Whether it is a size that a saved model leaves free, or that is known only at run time."""
    return issubclass(type(value), _SYMBOLIC_SIZE)


def size_as_array(size: Any) -> Any:
    # JAX folds arithmetic on sizes once they are known, and dies on `6 // 0` in a path not taken.
    return jax.lax.optimization_barrier(jnp.asarray(size))


def cast(value: Any, dtype: Any, weak: bool) -> Any:
    """Convert to exactly this type. No function of `jax.numpy` or `lax` can make a value weak."""
    if is_free(value):
        value = size_as_array(value)
    elif not isinstance(value, jax.Array):
        value = widths.compute_as([dtype], jnp.asarray, np.asarray(value).astype(dtype))
    have = jax.typeof(value)
    if have.dtype == dtype and have.weak_type == weak:
        return value
    convert = functools.partial(
        core.primitives.convert_element_type_p.bind,
        new_dtype=np.dtype(dtype),
        weak_type=weak,
        sharding=None,
    )
    return widths.compute_as([have.dtype, dtype], convert, value)


def select(test: Any, if_true: Any, if_false: Any) -> Any:
    """Between two arrays of one type, whose weakness it keeps."""
    chosen = widths.compute_as([if_true.dtype], jax.lax.select, test, if_true, if_false)
    return cast(chosen, if_true.dtype, jax.typeof(if_true).weak_type)


def zeros(array_type: ArrayType) -> Any:
    dtype = array_type.dtype
    plain = widths.compute_as([dtype], jnp.zeros, array_type.shape, dtype)
    return cast(plain, dtype, array_type.weak_type)


def spec(shape: Sequence[Any], dtype: Any, weak: bool = False) -> ArrayType:
    """Unlike a `ShapeDtypeStruct`, it is not narrowed when it is traced."""
    dtype = dtype if jnp.issubdtype(dtype, jax.dtypes.extended) else np.dtype(dtype)
    return jax.core.ShapedArray(tuple(shape), dtype, weak_type=weak)
