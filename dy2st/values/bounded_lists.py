"""Lists whose length depends on an array: a buffer with room to spare, and a length."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host import conversions, rows
from dy2st.host.expressions import Applied, Code, Constant, Form, Spliced
from dy2st.values.plain import Marker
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
        """What the rows stand for, if not for JAX arrays. With a shape, NumPy arrays."""
        self.grows = grows
        """Whether a loop fills it, so that its room is a guess."""
        self.size_behind: FreeSize | None = None
        """The free size that it is as long as, if that is known."""

    @property
    def eager_type(self) -> type:
        return self.items.eager_type if self.items else jax.Array

    @property
    def has_mutable_items(self) -> bool:
        return bool(self.items and self.buffer.shape[1:])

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
            convert = rows.numpy_arrays if self.buffer.shape[1:] else conversions.numpy_scalars
            return Spliced(Applied(convert, *arrays, dtype))
        return Spliced(Applied(conversions.rows, *arrays, *options))

    def concrete(self) -> Any:
        raise Refusal(Reason.UNKNOWN_CONTENTS, "a list")


class RecordType(NamedTuple):
    """How to make a tuple, dict, list or object: `create(layout, {key: part, ...})`."""

    cls: type
    create: Callable[..., object]
    layout: Hashable
    keys: tuple[Hashable, ...]


class BoundedRecords(BoundedList):
    """The same for items of one `kind` that have parts: a bounded list for each part."""

    def __init__(self, kind: Any, columns: Sequence[BoundedList]) -> None:
        self.kind, self.columns, self.length = kind, tuple(columns), columns[0].length
        self.size_behind = None

    @property
    def eager_type(self) -> type:
        return self.kind.cls  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name in ("buffer", "items"):  # What needs them is done only for numbers and arrays.
            raise Refusal(Reason.UNKNOWN_CONTENTS, "a list")
        raise AttributeError(name)

    @property
    def has_mutable_items(self) -> bool:
        return isinstance(self.kind, RecordType) and not issubclass(self.kind.cls, tuple)

    def with_columns(self, columns: Sequence[BoundedList]) -> Self:
        return type(self)(self.kind, columns)

    def layout(self) -> Hashable:
        return self.kind  # type: ignore[no-any-return]

    def parts(self) -> Contents:
        return dict(enumerate(self.columns))

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(layout, list(parts.values()))

    def on_host(self, forms: Forms) -> Form:
        columns = [Code("[{}]", forms.of(column)) for column in self.columns]
        return Spliced(Applied(rows.records, *map(Constant, self.kind[1:]), *columns))


class BoundedOptions(BoundedRecords):
    """The same for items that are each one of a few values. The one column holds their tags."""

    @property
    def by_tag(self) -> dict[int, Any]:
        return dict(sorted(self.kind.items()))

    @property
    def eager_type(self) -> type:
        return object

    def layout(self) -> Hashable:
        return tuple(self.by_tag)

    def parts(self) -> Contents:
        return {"tags": self.columns[0], **self.by_tag}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls({tag: parts[tag] for tag in layout}, [parts["tags"]])

    def on_host(self, forms: Forms) -> Form:
        pairs = [part for tag, option in self.by_tag.items() for part in (tag, forms.of(option))]
        table = Code("{{" + "{}: {}, " * len(self.kind) + "}}", *pairs)
        return Spliced(Applied(rows.options, Code("[{}]", forms.of(self.columns[0])), table))


def tail_of(values: Any) -> Any:
    """The `BoundedList` that a list or a deque ends in, or None."""
    is_bounded = type(values) in (list, deque) and values and isinstance(values[-1], BoundedList)
    return values[-1] if is_bounded else None


ENTRIES = Marker("ENTRIES")
"""The one key of a dict or a set whose real keys depend on arrays. Its value has the pairs."""


class SetEntries:
    """The one member of such a set, which has no other place for the pairs."""

    def __init__(self, pairs: BoundedRecords) -> None:
        self.pairs = pairs


def entries_of(table: object) -> Any:
    """The `BoundedRecords` of such a dict or set, or None."""
    if type(table) is set:
        return (
            next((m.pairs for m in table if type(m) is SetEntries), None)
            if len(table) == 1
            else None
        )
    return dict.get(table, ENTRIES) if isinstance(table, dict) else None
