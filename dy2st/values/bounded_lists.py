"""Lists whose length depends on an array: a buffer with room to spare, and a length."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host import conversions
from dy2st.host.expressions import Applied, Code, Constant, Form, Spliced
from dy2st.values.protocol import Compound, Contents, Forms
from dy2st.values.scalars import FreeSize, ScalarType


class BoundedList(Compound):
    """The last item of an ordinary list, standing for any number of them: `buffer[:length]`.

    So the list keeps its identity, and the items before, which may be of any kind.
    """

    def __init__(
        self, buffer: Any, length: Any, items: ScalarType | None = None, grows: bool = False
    ) -> None:
        self.buffer, self.length = buffer, length
        self.items = items
        """What the rows stand for, if not for JAX arrays."""
        self.grows = grows
        """Whether a loop fills it, so that its room is a guess."""
        self.size_behind: FreeSize | None = None
        """The free size that it is as long as, if that is known."""

    @property
    def eager_type(self) -> type:
        return self.items.eager_type if self.items else jax.Array

    def layout(self) -> Hashable:
        return self.items, self.grows, self.buffer.shape

    def parts(self) -> Contents:
        return {"buffer": self.buffer, "length": self.length}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(parts["buffer"], parts["length"], *layout[:2])

    def on_host(self, forms: Forms) -> Form:
        are_numbers = bool(self.items and self.items.is_python)
        options = Constant(are_numbers), Constant(self.buffer.weak_type)
        arrays = forms.array(self.buffer), forms.array(self.length)
        if self.items and not are_numbers:
            dtype = Constant(np.dtype(self.items.eager_type))
            return Spliced(Applied(conversions.numpy_scalars, *arrays, dtype))
        return Spliced(Applied(conversions.rows, *arrays, *options))

    def concrete(self) -> Any:
        raise Refusal(Reason.UNKNOWN_CONTENTS, "a list")


class BoundedTuples(BoundedList):
    """The same for items that are tuples of one `kind`: a bounded list for each of their parts."""

    def __init__(self, kind: type, columns: Sequence[BoundedList]) -> None:
        self.kind, self.columns, self.length = kind, tuple(columns), columns[0].length
        self.size_behind = None

    @property
    def eager_type(self) -> type:
        return self.kind

    def __getattr__(self, name: str) -> Any:
        if name in ("buffer", "items"):  # What needs them is not done for tuples.
            raise Refusal(Reason.UNKNOWN_CONTENTS, "a list of tuples")
        raise AttributeError(name)

    def layout(self) -> Hashable:
        return self.kind

    def parts(self) -> Contents:
        return dict(enumerate(self.columns))

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(layout, list(parts.values()))

    def on_host(self, forms: Forms) -> Form:
        columns = [Code("[{}]", forms.of(column)) for column in self.columns]
        return Spliced(Applied(conversions.tuples, Constant(self.kind), *columns))


def tail_of(values: object) -> Any:
    """The `BoundedList` that a list ends in, or None."""
    is_bounded = type(values) is list and values and isinstance(values[-1], BoundedList)
    return values[-1] if is_bounded else None  # type: ignore[index]
