"""The arguments of a NumPy call, some of which are traced, and how NumPy converts them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.arrays import precision_of

Array = jax.Array
DType = np.dtype[Any]
Operand = Annotated[Any, "a constant or a `Traced`, or nested sequences of them"]

_SMALL = 64  # A constant with more items than this is worth a look for repetition.


@dataclass(frozen=True, eq=False)
class Traced:
    """An argument whose value is not known yet.

    `data` is at NumPy's own dtype. `example` is what eager mode might have in its place: an array
    with the same strides, a NumPy scalar, a Python number or a JAX array.
    """

    data: Array
    example: Any


@dataclass(frozen=True, eq=False)
class Sized(Traced):
    """A Python integer that is also a symbolic `size`, and so may stand in a shape."""

    size: Any


def with_sizes(value: Operand) -> Operand:
    return map_leaves(lambda leaf: leaf.size if isinstance(leaf, Sized) else leaf, value)


def leaves(value: Operand) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif isinstance(value, slice):
        yield from leaves((value.start, value.stop, value.step))
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Operand) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def is_constant(value: Operand) -> bool:
    return not any(isinstance(leaf, Traced) for leaf in leaves(value))


def example_of(value: Operand) -> Any:
    return map_leaves(lambda leaf: leaf.example if isinstance(leaf, Traced) else leaf, value)


def is_weak(value: Operand) -> bool:
    """Whether it is a Python number, which takes the dtype of the array that it meets."""
    return type(value.example if isinstance(value, Traced) else value) in (int, float, complex)


def dtype_of(value: Operand) -> DType:
    """The dtype of `np.asarray(value)`, in the machine's byte order."""
    example = example_of(value)
    return native(example.dtype if hasattr(example, "dtype") else np.asarray(example).dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def kind_of(dtype: DType) -> str:
    """NumPy's letter for it, with `bfloat16` and its like counted as floats."""
    return "f" if dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating) else dtype.kind


def is_stageable(dtype: DType) -> bool:
    """Whether XLA has it. Text, dates, objects, records and long doubles stay with NumPy."""
    return kind_of(dtype) in "biufc" and dtype.type not in (np.longdouble, np.clongdouble)


def constant(value: Any) -> Array:
    """A NumPy array as part of a graph. One that repeats a single item takes no room in it."""
    array = np.asarray(value, dtype_of(value))
    if array.size > _SMALL:
        first = array[(slice(1),) * array.ndim].reshape(())
        items = np.ascontiguousarray(array).view(f"V{array.itemsize}")
        if array.flat[-1] == first and (items == items.flat[0]).all():
            return jnp.broadcast_to(first, array.shape)
    return jnp.asarray(array)


def rounded(x: Array) -> Array:
    """`x` itself, but opaque to rules such as `log(exp(a)) = a` and `(a + 1e9) - 1e9 = a`."""
    if kind_of(x.dtype) != "f":
        return x
    result: Array = lax.reduce_precision(x, **precision_of(x.dtype))
    return result


def cast(array: Array, dtype: DType) -> Array:
    """`array.astype(dtype)`, as NumPy does it on this machine."""
    dtype, source = native(dtype), kind_of(array.dtype)
    if source == "c" and dtype.kind != "c":
        return array != 0 if dtype.kind == "b" else cast(array.real, dtype)
    if source == "f" and dtype.kind in "iu":
        return _truncated(array, dtype)
    if source == "b" and kind_of(dtype) in "fc":  # XLA would make `nan * False` a select.
        return rounded(array.astype(jnp.finfo(dtype).dtype)).astype(dtype)
    return lax.convert_element_type(array, dtype)


def _truncated(array: Array, dtype: DType) -> Array:
    """C goes through a signed register and wraps, where XLA would saturate."""
    array = array.astype(np.promote_types(array.dtype, np.float32))
    is_short = dtype.itemsize < 4 or dtype == np.int32
    register = np.dtype(np.int32 if is_short else np.int64)
    whole, limit = array.astype(register).astype(dtype), 2.0 ** (8 * register.itemsize - 1)
    low, high = -limit, limit
    if dtype == np.uint64:
        whole, high = jnp.where(array < limit, whole, array.astype(dtype)), 2 * limit
    with np.errstate(invalid="ignore"):  # What has no integer is the processor's choice.
        below, above, undefined = (
            np.array([value], array.dtype).astype(dtype)[0] for value in (-np.inf, np.inf, np.nan)
        )
    beyond = below
    if len({below, above, undefined}) > 1:
        beyond = jnp.where(array < 0, below, jnp.where(array > 0, above, undefined))
    return jnp.where((array >= low) & (array < high), whole, beyond)
