"""The NumPy functions whose namesakes in `jax.numpy` mean the same.

Left out are those that differ in errors (`take`, `linalg.inv`), in the order of ties (`argsort`) or
in signs (`linalg.svd`), and those whose result's shape depends on the data.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

_SAME = frozenset(
    """all allclose amax amin angle any append argmax argmin around array array_equal
    asarray atleast_1d atleast_2d average block broadcast_to clip column_stack
    concatenate conj convolve copy corrcoef correlate count_nonzero cov cross cumprod
    cumsum diag diagonal diff dot dstack einsum expand_dims flip fliplr flipud full
    full_like gradient hstack imag inner interp isclose isin kron linspace max mean
    median min moveaxis nan_to_num nanmax nanmean nanmin nanstd nansum nanvar ndim
    ones_like outer pad percentile polyval prod ptp quantile ravel real repeat reshape
    roll rot90 round searchsorted shape sinc size sort split squeeze stack std sum
    swapaxes tensordot tile trace transpose trapezoid tril triu var vdot vstack where
    zeros_like norm det slogdet eigvalsh matrix_power multi_dot fft ifft rfft irfft fft2
    ifft2 rfft2 irfft2 fftn ifftn fftshift ifftshift""".split()
)
_DIVISIONS = (np.floor_divide, np.remainder, np.fmod, operator.floordiv, operator.mod)
_METHODS: dict[str, Callable[..., Any]] = {
    "astype": lambda array, *_, **__: array,  # Every result is cast to NumPy's dtype anyway.
    "copy": lambda array, *_, **__: array,
    "flatten": jnp.ravel,
}


def counterpart(function: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    name = getattr(function, "__name__", "")
    if isinstance(function, type) and issubclass(function, np.generic):
        return jnp.asarray
    if name in ("array", "asarray", "ascontiguousarray", "asanyarray"):
        return None if kwargs.get("ndmin") else lambda data, *_, **__: jnp.array(data)
    if name == "empty_like":
        return jnp.zeros_like
    if getattr(function, "__objclass__", None) in (np.ndarray, np.generic):
        if name in _METHODS:
            return _METHODS[name]
        is_same = name in _SAME and name != "sort"
        return functools.partial(_call_method, name) if is_same else None
    is_stable_sort = name == "argsort" and kwargs.get("kind") == "stable"
    if is_stable_sort:
        return lambda array, axis=-1, **_: jnp.argsort(array, axis)
    for ours, theirs in ((np, jnp), (np.linalg, jnp.linalg), (np.fft, jnp.fft)):
        if getattr(ours, name, None) is function and (name in _SAME or type(function) is np.ufunc):
            return getattr(theirs, name, None)
    return None


def _call_method(name: str, array: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(jnp.asarray(array), name)(*args, **kwargs)


def mended(function: Any, result: Any, operands: list[Any]) -> Any:
    """NumPy's integer division by zero gives zero."""
    if any(function is division for division in _DIVISIONS) and result.dtype.kind in "iu":
        return jnp.where(jnp.asarray(operands[1]) == 0, 0, result)
    return result
