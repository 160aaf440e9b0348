"""Random keys among a model's inputs. Files and programs hold a key as its `uint32` data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.input_spec import InputSpec, is_key, shape_text
from dy2st.ir.arrays import cast


def stored_type(given: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if not is_key(given.dtype):
        return jax.ShapeDtypeStruct(given.shape, given.dtype)
    return jax.ShapeDtypeStruct((*given.shape, *_data_shape(given.dtype)), np.uint32)


def stored_form(spec: InputSpec) -> tuple[int, np.dtype[Any]]:
    """The rank and dtype of the program's input for this spec."""
    found = stored_type(jax.ShapeDtypeStruct((1,) * len(spec.shape), spec.dtype))
    return found.ndim, found.dtype


def stored(value: jax.Array, spec: InputSpec) -> jax.Array:
    return jax.random.key_data(value) if is_key(spec.dtype) else cast(value, spec.dtype, weak=False)


def restored(array: jax.Array, given: jax.ShapeDtypeStruct) -> jax.Array:
    if is_key(given.dtype):
        return jax.random.wrap_key_data(array, dtype=given.dtype)  # type: ignore[no-any-return]
    return cast(array, given.dtype, weak=True) if given.weak_type else array


def from_file(array: np.ndarray[Any, Any], spec: InputSpec) -> jax.Array:
    tail = _data_shape(spec.dtype)
    if array.dtype != np.uint32 or array.shape[len(spec.shape) :] != tail:
        raise ValueError(
            f"input {spec.name!r} is a random key, so its file must hold what jax.random.key_data "
            f"gives: uint32{shape_text([*spec.shape, *tail])}, not "
            f"{array.dtype}{shape_text(array.shape)}"
        )
    return restored(jnp.asarray(array), jax.ShapeDtypeStruct((), spec.dtype))


def _data_shape(dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape)
