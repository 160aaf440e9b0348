"""Stand-ins for NumPy arrays, which unlike JAX's can be written to and can share memory."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from dy2st.errors import Reason, Refusal, Site
from dy2st.host import conversions
from dy2st.host.expressions import Applied, Constant, Form, Once, Spliced
from dy2st.host.memory_order import Order, in_native_order, in_order, order_of, zeros_in_order
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.sizes.examples import example_size, making_a_view
from dy2st.ir.sizes.indices import as_eager
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.protocol import Compound, Contents, Examples, Forms, StandIn, Subscriptable
from dy2st.values.scalars import FreeSize

view_data = operations.Operation(StandIn.concrete)
"""The elements that a `NumpyView` shows now."""


def fits_a_graph(dtype: np.dtype[Any]) -> bool:
    is_number = dtype.kind in "biufc" or jnp.issubdtype(dtype, np.floating)
    return is_number and dtype.type not in (np.longdouble, np.clongdouble)


def is_plain_array(value: object) -> bool:
    """Whether it is an `ndarray` itself, of NumPy's own numbers."""
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and fits_a_graph(value.dtype)


def example_shape(array: jax.Array) -> tuple[int, ...]:
    return tuple(map(example_size, array.shape))


class NumpyArray(Compound, Subscriptable):
    """A NumPy array. It is mutable, but its `data` is only ever replaced.

    That is a tracer at the array's own dtype, or an `ndarray` while it depends on no input.
    """

    data: Any
    dtype: np.dtype[Any]
    has_views = False

    @property
    def eager_type(self) -> type:
        return np.ndarray

    def for_library(self) -> Any:
        """JAX narrows a NumPy array that it is given."""
        if not isinstance(data := self.data, Tracer):
            return data
        with widths.as_user():
            return cast(data, jax.dtypes.canonicalize_dtype(data.dtype), weak=False)

    def concrete(self) -> Any:
        return self.data if isinstance(self.data, np.ndarray) else super().concrete()

    def __copy__(self) -> Any:
        return operations.call(np.copy, (self,), {"subok": True})

    def __jax_array__(self) -> Any:
        return self.for_library()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("data", "dtype") or not operations.active.get():
            raise AttributeError(name)
        return operations.get_attribute(self, name)


def kind_of(array: object) -> object:
    """As part of a layout, this keeps unlike arrays from merging inside what holds them."""
    return (type(array), array.layout()) if isinstance(array, NumpyArray) else None


class Assignment(NamedTuple):
    """`repeat(array, arrays)` does on the host what turned the data `before` into `after`."""

    before: jax.Array
    after: jax.Array
    repeat: Callable[[NDArray[Any], list[jax.Array]], None]
    arrays: list[jax.Array]


class NumpyBuffer(NumpyArray):
    """A NumPy array that shares memory with no other that the trace has, but for its own views."""

    is_mutable = True

    def __init__(
        self, data: Any, dtype: np.dtype[Any], writable: bool = True, order: Order = ()
    ) -> None:
        self.held = data
        """Its data, which is `Lazy` in an array that a rolled loop appended to a list."""
        self.dtype, self.writable, self.order = dtype, writable, order
        self.parts_read: set[object] = set()
        self.assignments: dict[int, Assignment] = {}
        """By the identity of the data that each left. Both are kept for a large input only."""

    @property
    def data(self) -> Any:
        return force(self.held)

    @data.setter
    def data(self, data: Any) -> None:
        self.held = data

    @classmethod
    def like(cls, example: NDArray[Any], data: Any) -> "NumpyBuffer":
        data = in_native_order(data) if isinstance(data, np.ndarray) else data
        return cls(data, example.dtype, example.flags.writeable, order_of(example))

    def layout(self) -> Hashable:
        return self.dtype, self.writable, self.order, self.data.shape

    def parts(self) -> Contents:
        return {"data": self.data}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        dtype, writable, order, shape = layout
        blank = jax.ShapeDtypeStruct(shape, dtype.newbyteorder("="))  # Left if it is spoiled.
        return cls(parts.get("data", blank), dtype, writable, order)

    def set_parts(self, parts: Contents) -> None:
        self.held = parts.get("data", self.held)

    def assignments_between(self, first: object, last: object) -> list[Assignment] | None:
        """Those that lead from one of its data to a later one, if nothing else does."""
        found: list[Assignment] = []
        while last is not first:
            if not (assignment := self.assignments.get(id(last))):
                return None
            found.append(assignment)
            last = assignment.before
        return found[::-1]

    def blank(self, fill: Any = None) -> NDArray[Any]:
        """An array like it in all but its contents."""
        array = zeros_in_order(example_shape(self.data), self.dtype, self.order)
        if fill is not None:
            array[...] = fill
        array.flags.writeable = self.writable
        return array

    def example(self, examples: Examples) -> NDArray[Any]:
        return self.blank(examples.fill or None if isinstance(self.data, Tracer) else self.data)

    def on_host(self, forms: Forms) -> Form:
        data = forms.array(forms.parts(self)["data"])
        array = Applied(conversions.numpy_array, data, Constant(self.dtype))
        return Once(Applied(in_order, array, Constant(self.order)) if self.order else array)


class NumpyView(NumpyArray):
    """Some elements of another array: `select(base, *indices)`."""

    def __init__(
        self,
        base: NumpyArray,
        select: Callable[..., Any],
        indices: tuple[Any, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self.base, self.select, self.indices, self.dtype = base, select, indices, dtype
        self.last_read: tuple[object, object, Any] = None, None, None
        """The base's data and JAX's trace when it was last read, and what that gave."""
        self.made_at = 0
        self.site: Site | None = None
        """The journal's time and the user's line, unless it came out of a merge."""
        base.has_views = True

    @property
    def data(self) -> Any:
        return view_data(self)

    def layout(self) -> Hashable:
        return self.select, self.dtype, kind_of(self.base)

    def parts(self) -> Contents:
        return {"base": self.base, "indices": self.indices}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(parts["base"], layout[0], parts["indices"], layout[1])

    def example(self, examples: Examples) -> Any:
        base, indices = examples.of(self.base), examples.of(self.indices, fill=0)
        with making_a_view():
            return self.select(base, *map(as_eager, indices))

    def on_host(self, forms: Forms) -> Form:
        indices = Applied(_with_slices, forms.plain(self.indices))
        sizes = [forms.plain(FreeSize(size)) for size in getattr(self.select, "sizes", ())]
        return Applied(self.select, forms.of(self.base), Spliced(indices), *sizes)


def _with_slices(indices: tuple[Any, ...]) -> list[Any]:
    return [as_eager(index, keeps_starts=True) for index in indices]


class UntrackedArray(StandIn):
    """The caller's array of text, dates or objects. It can be passed around, but not looked at."""

    def __init__(self, cls: type, description: str) -> None:
        self.cls, self.description = cls, description

    @property
    def eager_type(self) -> type:
        return self.cls

    def parts(self) -> Contents:
        return {}

    def concrete(self) -> Any:
        raise Refusal(Reason.OPAQUE_OBJECT, self.description)


def lone_integer(value: Any) -> Any:
    """The item of an integer array without axes, for use as an index. Any other value stays."""
    is_one = isinstance(value, NumpyArray) and value.dtype.kind in "iu" and not value.data.shape
    return operations.get_item(value, ()) if is_one else value
