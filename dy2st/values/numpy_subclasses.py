"""Stand-ins for instances of the user's own subclasses of `ndarray`."""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dy2st.host.expressions import Applied, Constant, Form, Once
from dy2st.values.numpy_arrays import NumpyArray, kind_of
from dy2st.values.protocol import Contents, Examples, Forms

_ITEMS = 0  # The key of the array among the parts. All others are names.


class NumpySubclass(NumpyArray):
    """An instance of `cls`: a plain `array` that holds its items, and its own attributes."""

    is_mutable = True

    def __init__(self, cls: type, parts: Contents) -> None:
        self.cls = cls
        self.set_parts(parts)

    @classmethod
    def around(cls, subclass: type, array: NumpyArray) -> Self:
        array.has_views = True
        return cls(subclass, {_ITEMS: array})

    @property
    def array(self) -> NumpyArray:
        array = self.contents[_ITEMS]
        return array if isinstance(array, NumpyArray) else array.concrete()

    @property
    def data(self) -> Any:
        return self.array.data

    @property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        return self.array.dtype

    @property
    def eager_type(self) -> type:
        return self.cls

    def layout(self) -> Hashable:
        return self.cls, kind_of(self.contents.get(_ITEMS))

    def parts(self) -> Contents:
        return dict(self.contents)

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(layout[0], parts)

    def set_parts(self, parts: Contents) -> None:
        self.contents = dict(parts)

    def example(self, examples: Examples) -> Any:
        """A plain array, since making an instance would run the user's code."""
        return examples.of(self.array)

    def on_host(self, forms: Forms) -> Form:
        parts = forms.parts(self)
        values = map(forms.of, parts.values())
        return Once(Applied(_instance, Constant(self.cls), Constant(tuple(parts)), *values))


def _instance(cls: type[NDArray[Any]], keys: tuple[Any, ...], *values: Any) -> Any:
    attributes = dict(zip(keys, values, strict=True))
    array = attributes.pop(_ITEMS)
    if not isinstance(array, np.ndarray):  # Under a caller's `jit` it is a tracer.
        return array
    instance = array.view(cls)
    instance.__dict__ = attributes
    return instance
