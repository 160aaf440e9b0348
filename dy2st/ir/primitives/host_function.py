"""Computing arrays in Python from within a running program.

This is `jax.pure_callback` for NumPy code: the function is given NumPy arrays, so that it never
calls back into JAX, and 64-bit values keep their width in a 32-bit process.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from numpy.typing import NDArray

from dy2st.errors import ConversionError

HostFunction = Callable[..., Sequence[NDArray[Any]]]

host_function_p = Primitive("dy2st_host_function")
host_function_p.multiple_results = True


def compute_on_host(
    function: HostFunction,
    results: Sequence[jax.ShapeDtypeStruct],
    values: Sequence[Any],
    name: str,
) -> list[jax.Array]:
    """`function(*values)`, which must be pure, must not raise, and must give these `results`."""

    def as_words(*arrays: NDArray[Any]) -> list[NDArray[Any]]:
        return [_words(array) for array in function(*arrays)]

    types = tuple(jax.core.ShapedArray(*_type_of_words(result)) for result in results)
    outputs = host_function_p.bind(*values, function=as_words, types=types, name=name)
    return list(map(_from_words, outputs, results))


def _words(array: NDArray[Any]) -> NDArray[Any]:
    """JAX narrows what a callback returns, so a wide array travels as 32-bit words."""
    return np.ravel(array).view(np.uint32) if array.itemsize >= 8 else array


def _from_words(words: jax.Array, result: jax.ShapeDtypeStruct) -> jax.Array:
    if result.dtype.kind != "c":
        return words.view(result.dtype).reshape(result.shape)
    parts = words.view(np.finfo(result.dtype).dtype)
    return lax.complex(parts[::2], parts[1::2]).reshape(result.shape)


def _type_of_words(result: jax.ShapeDtypeStruct) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if result.dtype.itemsize < 8:
        return result.shape, result.dtype
    return (math.prod(result.shape) * result.dtype.itemsize // 4,), np.dtype(np.uint32)


def _lower(context: Any, *values: Any, function: HostFunction, **_: Any) -> Any:
    results, _token, _callback = mlir.emit_python_callback(
        context,
        function,
        None,
        list(values),
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
    )
    return results


def _run(*values: Any, function: HostFunction, **_: Any) -> list[jax.Array]:
    return [jax.numpy.asarray(result) for result in function(*map(np.asarray, values))]


def _each_row(values: Sequence[Any], axes: Sequence[int | None], **options: Any) -> Any:
    mapped = {i: jax.numpy.moveaxis(values[i], a, 0) for i, a in enumerate(axes) if a is not None}

    def one_row(row: dict[int, Any]) -> Any:
        return host_function_p.bind(*(row.get(i, v) for i, v in enumerate(values)), **options)

    return lax.map(one_row, mapped), [0] * len(options["types"])


def _no_derivative(*_: Any, name: str, **options: Any) -> Any:
    raise ConversionError(f"{name} is computed by NumPy on the host, so it has no derivative")


host_function_p.def_impl(_run)
host_function_p.def_abstract_eval(lambda *_, types, **__: list(types))
mlir.register_lowering(host_function_p, _lower, cacheable=False)
batching.primitive_batchers[host_function_p] = _each_row
ad.primitive_jvps[host_function_p] = _no_derivative
