"""Views that functions make, such as `a.T` and `a.reshape(-1)`, and writing through them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.arrays import is_free
from dy2st.ir.sizes.examples import example_size
from dy2st.ir.sizes.size import Dim
from dy2st.libraries.numpy.forms import Call, Function, require
from dy2st.libraries.numpy.operands import Array, Operand, leaves, map_leaves

_RESHAPES = (
    *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.array, np.asarray, np.asanyarray),
    *(np.ndarray.reshape, np.ndarray.ravel, np.ndarray.squeeze, np.ascontiguousarray),
    *(np.atleast_1d, np.atleast_2d, np.atleast_3d),
)
_TRANSPOSES = (
    *(np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose),
    *(np.ndarray.transpose, np.ndarray.swapaxes),
)


@dataclass(frozen=True)
class Selector:
    """`function(*before, array, *args, **options)`, or one `part` of the views that it gives."""

    function: Function
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    part: int | None
    before: tuple[Any, ...]

    @classmethod
    def of(
        cls,
        function: Function,
        args: Operand,
        kwargs: dict[str, Operand],
        part: int | None,
        before: tuple[Any, ...] = (),
    ) -> "Selector":
        return cls(function, _hashable(args), _hashable(list(kwargs.items())), part, before)

    @functools.cached_property
    def sizes(self) -> list[Dim]:
        """Those among its arguments that are not fixed, as in `a.reshape(b.shape)`."""
        return [*filter(is_free, leaves((self.args, self.options)))]

    def arguments(self, array: Any, values: Sequence[Any]) -> tuple[Operand, dict[str, Operand]]:
        """With these in place of its `sizes`."""
        rest, given = iter(values), (self.args, self.options)
        args, options = map_leaves(lambda leaf: next(rest) if is_free(leaf) else leaf, given)
        return (*self.before, array, *args), dict(options)

    def __call__(self, array: Any, *values: int) -> Any:
        args, options = self.arguments(array, values or [*map(example_size, self.sizes)])
        result = self.function(*args, **options)
        return result if self.part is None else result[self.part]

    def written(self, array: Operand, view: Array) -> Array:
        """`array` after its view has been given these contents."""
        base = Call(None).array(array)
        if self.function in (np.real, np.imag) and base.dtype.kind == "c":
            parts = (view, base.imag) if self.function is np.real else (base.real, view)
            return lax.complex(*parts)
        if self.function is np.ndarray.view:
            require(base.dtype.kind not in "bc" or base.dtype == view.dtype)
            return view.view(base.dtype)
        if self.function in _RESHAPES and "F" not in (*self.args, *dict(self.options).values()):
            return view.reshape(base.shape)
        if self.function in _TRANSPOSES:
            axes = self(np.empty(range(base.ndim))).shape
            return view.transpose(np.argsort(axes).tolist())
        require(all(isinstance(size, int) for size in base.shape))
        places = self(np.arange(base.size).reshape(base.shape))
        require(np.unique(places).size == places.size)  # Else it shows an item twice.
        return jnp.ravel(base).at[places].set(view).reshape(base.shape)


def _hashable(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
