"""Moving only a part of the caller's large NumPy array, where the program needs no more.

A row that is read by an index which the host knows becomes an input of its own. A write is noted,
for the host to repeat. If nothing else uses the whole array, it never reaches the device.
"""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dy2st.host.expressions import Code, Constant, Form, calling
from dy2st.host.memory_order import in_native_order
from dy2st.ir import widths
from dy2st.ir.sizes.size import is_bounded
from dy2st.libraries.numpy.indexing import InRange, Part
from dy2st.libraries.numpy.operands import Operand, Traced, leaves, map_leaves
from dy2st.staging.trace import Trace
from dy2st.state.call_values import ExactPerCall
from dy2st.state.shadows import Origin
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import Assignment, NumpyArray, NumpyBuffer

_LARGE = 2**18  # Bytes.
_SMALL_SHARE = 4
_MOST_PARTS = 16
"""An array that is read in more places than this is sent whole."""


def _large(trace: Trace, array: object) -> Origin | None:
    origin = trace.shadows.origins.get(id(array))
    if not origin or trace.options.is_for_saving or not isinstance(array, NumpyBuffer):
        return None
    return origin if origin.real.nbytes >= _LARGE and not is_bounded(array.data.shape) else None


def _is_unchanged(origin: Origin) -> bool:
    return origin.shadow.data is origin.initial["data"]


def read_on_host(trace: Trace, array: NumpyArray, index: object) -> jax.Array | None:
    """`array[index]` as an input, if the host can take it out before each call."""
    origin = _large(trace, array)
    if not origin or not _is_unchanged(origin) or len(origin.shadow.parts_read) >= _MOST_PARTS:
        return None
    parts = [_known_to_host(trace, part) for part in (index if type(index) is tuple else [index])]
    known = [part for part in parts if part]
    try:
        sample = _part(origin.real, *(value for value, _ in known))
    except IndexError:
        return None
    if len(known) < len(parts) or sample.size * _SMALL_SHARE > origin.real.size:
        return None
    code = calling(_part, origin.source, *(form for _, form in known))
    source = trace.shadows.reads.define(code, origin.source.label)
    origin.shadow.parts_read.add(source)
    with widths.wide():
        part: jax.Array = trace.shadows.input(source, sample)
    return part


def _known_to_host(trace: Trace, part: Any) -> tuple[Any, Form] | None:
    """A part of an index as it is in this call, and as the host finds it in the next."""
    part = force(part)
    if part is None or part is ... or type(part) is int:
        return part, Constant(part)
    if isinstance(part, ExactPerCall) and isinstance(part.sample, int | np.integer):
        return part.sample, part.source
    if isinstance(part, slice):
        bounds = part.start, part.stop, part.step
        if all(type(bound) in (int, type(None)) for bound in bounds):
            return part, Code("slice({}, {}, {})", *bounds)
    origin = trace.shadows.origins.get(id(part))
    if origin and isinstance(part, NumpyBuffer) and part.dtype.kind in "iu":
        return (origin.real, origin.source) if _is_unchanged(origin) else None
    return None


def _part(array: NDArray[Any], *index: Any) -> NDArray[Any]:
    return in_native_order(np.asarray(array[index]))


def note_assignment(
    trace: Trace, array: NumpyArray | None, before: Any, index: Operand, value: Operand
) -> None:
    """`array[index] = value` has just replaced the data `before`."""
    origin = _large(trace, array)
    if not origin or trace.region is not trace.root:
        return
    traced = [leaf for leaf in leaves((index, value)) if isinstance(leaf, Traced)]
    if any(type(v) not in (Traced, InRange, Part) or is_bounded(v.data.shape) for v in traced):
        return
    if sum(np.size(leaf.example) for leaf in traced) * _SMALL_SHARE > origin.real.size:
        return
    places = {id(leaf): _Place(i, type(leaf.example)) for i, leaf in enumerate(traced)}
    template = map_leaves(lambda leaf: places.get(id(leaf), leaf), (index, value))
    arrays = [leaf.data for leaf in traced]
    if (after := origin.shadow.data) is before:
        return
    origin.shadow.assignments[id(after)] = Assignment(before, after, _Repeat(template), arrays)


class _Place:
    """Where one of the program's results goes in an index or a value, and as what."""

    def __init__(self, position: int, kind: type) -> None:
        self.position, self.kind = position, kind

    def value(self, arrays: list[jax.Array]) -> Any:
        array = np.asarray(arrays[self.position])
        is_number = issubclass(self.kind, int | float | complex | np.generic)
        return self.kind(array[()]) if is_number else array


class _Repeat:
    """Makes an assignment again, on the host."""

    def __init__(self, template: Any) -> None:
        self.template = template

    def __call__(self, array: NDArray[Any], arrays: list[jax.Array]) -> None:
        index, value = map_leaves(
            lambda leaf: leaf.value(arrays) if isinstance(leaf, _Place) else leaf, self.template
        )
        with np.errstate(all="ignore"):
            array[index] = value
