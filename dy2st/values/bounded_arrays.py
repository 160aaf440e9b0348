"""Arrays whose length depends on an array."""

from collections.abc import Hashable
from typing import Any, Self

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host import conversions
from dy2st.host.expressions import Applied, Constant, Form
from dy2st.values.protocol import Compound, Contents, Forms


class BoundedArray(Compound):
    """`buffer` cut to `length` along `axis`: the stack of a bounded list.

    If it has an `empty` dtype, then with no items it is `array([], empty)`. If it has a `numpy`
    dtype, it is a NumPy array.
    """

    def __init__(self, buffer: Any, length: Any, axis: int, empty: Any, numpy: Any = None) -> None:
        self.buffer, self.length = buffer, length
        self.axis, self.empty, self.numpy = axis, empty, numpy

    @property
    def eager_type(self) -> type:
        return jax.Array if self.numpy is None else np.ndarray

    def layout(self) -> Hashable:
        return self.axis, self.empty, self.numpy, self.buffer.shape

    def parts(self) -> Contents:
        return {"buffer": self.buffer, "length": self.length}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(parts["buffer"], parts["length"], *layout[:3])

    def on_host(self, forms: Forms) -> Form:
        options = map(Constant, (self.axis, self.empty, self.numpy))
        return Applied(
            conversions.cut, forms.array(self.buffer), forms.array(self.length), *options
        )

    def concrete(self) -> Any:
        raise Refusal(Reason.NEEDS_VALUE, "this use of the stack of a list that arrays grew")
