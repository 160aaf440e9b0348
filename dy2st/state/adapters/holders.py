"""The stand-ins that hold other values."""

from collections.abc import Hashable
from typing import Any

import jax

from dy2st.state.adapters.base import Adapter, Contents
from dy2st.state.stand_ins import Choice, Deferred, NumpyBuffer, NumpyView, TupleTail


class ChoiceAdapter(Adapter):
    mutable = False

    def read(self, obj: Any) -> Contents:
        return {"tag": obj.tag, **dict(enumerate(obj.options))}

    def create(self, layout: Any, contents: Contents) -> Any:
        tag, *options = contents.values()
        return Choice(tag, options)


class DeferredAdapter(Adapter):
    mutable = False

    def layout(self, obj: Any) -> Hashable:
        return obj.function, obj.kind

    def read(self, obj: Any) -> Contents:
        return dict(enumerate(obj.args))

    def create(self, layout: Any, contents: Contents) -> Any:
        return Deferred(layout[0], list(contents.values()), layout[1])


class TailAdapter(Adapter):
    mutable = False

    def layout(self, obj: Any) -> Any:
        return type(obj), obj.options, obj.buffer.shape

    def read(self, obj: Any) -> Contents:
        return {"buffer": obj.buffer, "length": obj.length}

    def create(self, layout: Any, contents: Contents) -> Any:
        cls, options, _ = layout
        return cls(contents["buffer"], contents["length"], *options)


class TupleTailAdapter(Adapter):
    mutable = False

    def layout(self, obj: Any) -> Any:
        return obj.kind

    def read(self, obj: Any) -> Contents:
        return dict(enumerate(obj.columns))

    def create(self, layout: Any, contents: Contents) -> Any:
        return TupleTail(layout, list(contents.values()))


class BufferAdapter(Adapter):
    def layout(self, obj: Any) -> Hashable:
        return obj.dtype, obj.writable, obj.data.shape

    def read(self, obj: Any) -> Contents:
        return {"data": obj.data}

    def create(self, layout: Any, contents: Contents) -> Any:
        dtype, writable, shape = layout
        blank = jax.ShapeDtypeStruct(shape, dtype)  # All that is left of a spoiled array.
        return NumpyBuffer(contents.get("data", blank), dtype, writable)

    def write(self, obj: Any, contents: Contents) -> None:
        obj.data = contents.get("data", obj.data)


class ViewAdapter(Adapter):
    mutable = False

    def layout(self, obj: Any) -> Hashable:
        return obj.select, obj.dtype

    def read(self, obj: Any) -> Contents:
        return {"base": obj.base, "indices": obj.indices}

    def create(self, layout: Any, contents: Contents) -> Any:
        return NumpyView(contents["base"], layout[0], contents["indices"])
