"""Stand-ins for NumPy arrays, which unlike JAX's can be written to and can share memory."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np

from dy2st.host import conversions
from dy2st.host.expressions import Applied, Constant, Form, Once, Spliced
from dy2st.ir.jax_compat import Tracer
from dy2st.values import operations
from dy2st.values.protocol import Compound, Contents, Examples, Forms, StandIn, Subscriptable

view_data = operations.Operation(StandIn.concrete)
"""The elements that a `NumpyView` shows now."""


def example_shape(array: jax.Array) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 2 for size in array.shape)


class NumpyArray(Compound, Subscriptable):
    """A NumPy array. It is mutable, but its `data`, a tracer or an `ndarray`, is only replaced."""

    data: Any
    dtype: np.dtype[Any]

    @property
    def eager_type(self) -> type:
        return np.ndarray

    def for_library(self) -> Any:
        return self.data

    def concrete(self) -> Any:
        return self.data if isinstance(self.data, np.ndarray) else super().concrete()

    def __copy__(self) -> Any:
        return operations.call(np.copy, (self,), {})

    def __jax_array__(self) -> Any:
        return self.for_library()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("data", "dtype") or not operations.active.get():
            raise AttributeError(name)
        return operations.get_attribute(self, name)


class NumpyBuffer(NumpyArray):
    """A NumPy array that owns its data."""

    is_mutable = True

    def __init__(self, data: Any, dtype: np.dtype[Any], writable: bool = True) -> None:
        self.data, self.dtype, self.writable = data, dtype, writable

    def layout(self) -> Hashable:
        return self.dtype, self.writable, self.data.shape

    def parts(self) -> Contents:
        return {"data": self.data}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        dtype, writable, shape = layout
        blank = jax.ShapeDtypeStruct(shape, dtype)  # All that is left of a spoiled array.
        return cls(parts.get("data", blank), dtype, writable)

    def set_parts(self, parts: Contents) -> None:
        self.data = parts.get("data", self.data)

    def example(self, examples: Examples) -> np.ndarray[Any, Any]:
        if isinstance(self.data, Tracer):
            return np.full(example_shape(self.data), examples.fill, self.dtype)
        return self.data.copy("K")  # type: ignore[no-any-return]

    def on_host(self, forms: Forms) -> Form:
        data = forms.array(forms.parts(self)["data"])
        return Once(Applied(conversions.numpy_array, data, Constant(self.dtype)))


class NumpyView(NumpyArray):
    """Some elements of another array: `select(base.data, *indices)`."""

    def __init__(self, base: NumpyArray, select: Callable[..., Any], indices: Any) -> None:
        self.base, self.select, self.indices = base, select, indices
        self.dtype = base.dtype

    @property
    def data(self) -> Any:
        return view_data(self)

    def layout(self) -> Hashable:
        return self.select, self.dtype

    def parts(self) -> Contents:
        return {"base": self.base, "indices": self.indices}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(parts["base"], layout[0], parts["indices"])

    def example(self, examples: Examples) -> Any:
        return self.select(examples.of(self.base), *examples.of(self.indices, fill=0))

    def on_host(self, forms: Forms) -> Form:
        return Applied(self.select, forms.of(self.base), Spliced(forms.plain(self.indices)))
