"""Subscripts of NumPy arrays, with the errors that NumPy raises where JAX would clamp."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.kinds import numpy_arrays
from dy2st.runtime.objects import probes, text, tracking
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import Trace
from dy2st.staging.trips import int_bounds
from dy2st.values import operations
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, NumpyScalar


def _checked_index(trace: Trace, array: Any, index: Any) -> Any:
    """Stage the IndexError that NumPy raises where JAX would clamp."""
    parts = list(index) if type(index) is tuple else [index]
    shape = numpy_arrays.data_of(array).shape
    parts = [
        tracking.adopt(trace, np.array(p))
        if type(p) is list
        and p
        and not any(
            numpy_arrays.is_traced_value(trace, v) for v in numpy_arrays.leaves_of(trace, p)
        )
        else p
        for p in parts
    ]
    widths = [_axes_used(part) for part in parts]
    for position, part in enumerate(parts):
        axis = sum(widths[:position])
        if any(earlier is ... for earlier in parts[:position]):
            axis = len(shape) - sum(widths[position:])
        if not numpy_arrays.is_traced_value(trace, part) or not 0 <= axis < len(shape):
            continue
        size, bounds = shape[axis], int_bounds(part)
        if bounds and -size <= bounds[0] and bounds[1] < size:
            continue
        values = jnp.asarray(numpy_arrays.data_of(part))
        if values.dtype.kind in "iu" and values.size:
            flat = values.ravel().astype(int)
            is_out = (flat < -size) | (flat >= size)
            template = f"index {{}} is out of bounds for axis {axis} with size {size}"
            message = text.deferred(trace, template.format, [flat[is_out.argmax()]])
            raise_if(trace, is_out.any(), functools.partial(IndexError, message))
    return tuple(parts) if type(index) is tuple else parts[0]


def _axes_used(part: Any) -> int:
    if part is None or part is ...:
        return 0
    is_mask = isinstance(part, NumpyArray | jax.Array) and part.dtype == bool
    return int(numpy_arrays.data_of(part).ndim) if is_mask else 1


def _probe_index(trace: Trace, array: Any, index: Any) -> tuple[Any, Any, dict[int, Any]]:
    for leaf in numpy_arrays.leaves_of(
        trace, [p for p in (index if type(index) is tuple else [index]) if isinstance(p, slice)]
    ):
        if isinstance(leaf, StandIn | Tracer):
            leaf.concrete() if isinstance(leaf, Exact) else numpy_arrays.give_up(
                numpy_arrays.subscript, []
            )
    made: dict[int, Any] = {}
    return probes.example(trace, array, 1, made), probes.example(trace, index, 0, made), made


def _plain_slices(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_plain_slices, index))
    if isinstance(index, slice):
        return slice(
            *(
                v.concrete() if isinstance(v, Exact) else v
                for v in (index.start, index.stop, index.step)
            )
        )
    return index


@operations.get_item.rule(NumpyArray | NumpyScalar, Rank.NUMPY)
def _get_item(trace: Trace, array: Any, index: Any) -> Any:
    index = _checked_index(trace, array, _plain_slices(index))
    probe, probe_index, made = _probe_index(trace, array, index)
    leaves = numpy_arrays.leaves_of(trace, (array, index))
    with probes.eagerly():
        expected = probe[probe_index]
    values = None
    if any(numpy_arrays.is_traced_value(trace, leaf) for leaf in leaves):
        values = numpy_arrays.stage(
            trace,
            numpy_arrays.subscript,
            lambda a, i: jnp.asarray(a)[i],
            (array, index),
            {},
            expected,
            leaves,
        )
    return numpy_arrays.take_in(
        trace, numpy_arrays.subscript, (array, index), {}, expected, values, made
    )


@operations.set_item.rule(NumpyArray, Rank.NUMPY)
def _set_item(trace: Trace, array: NumpyArray, index: Any, value: Any) -> Any:
    if value is UNBOUND:
        return DECLINED
    index = _checked_index(trace, array, _plain_slices(index))
    probe, probe_index, made = _probe_index(trace, array, index)
    parts = index if type(index) is tuple else (index,)
    has_mask = any(
        numpy_arrays.is_traced_value(trace, part) and numpy_arrays.data_of(part).dtype == bool
        for part in parts
        if not isinstance(part, list)
    )
    if has_mask and type(index) is tuple:
        numpy_arrays.give_up(numpy_arrays.subscript, [])
    if not has_mask:
        with probes.eagerly():
            probe[probe_index] = probes.example(trace, value, 1, made)
    for leaf in numpy_arrays.leaves_of(trace, (array, value)):
        numpy_arrays.is_traced_value(trace, leaf)
    numpy_arrays.write(
        trace,
        array,
        numpy_arrays.assigned(array.data, numpy_arrays.data_of(index), numpy_arrays.data_of(value)),
    )
