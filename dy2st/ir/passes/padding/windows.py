"""Padding rules for convolution and pooling.

A bounded axis gets its margins and gaps beforehand, with what the operation would put there, so
that the padding of the buffer looks like the margin after the last item.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dy2st.ir.passes.padding import buffers
from dy2st.ir.passes.padding.layout import spread_out
from dy2st.ir.passes.padding.step import Rules, Step
from dy2st.ir.sizes.size import Dim, is_bounded, room

rules = Rules()


class _Sweep(NamedTuple):
    """How a window moves along one axis."""

    axis: int
    margins: tuple[Dim, Dim]
    dilation: int
    stride: int
    width: Dim
    window_dilation: int
    count: Dim
    """How many places it takes."""


def _with_margins(
    step: Step, array: Array, shape: Sequence[Dim], sweeps: Iterable[_Sweep], value: Any
) -> tuple[Array, tuple[Any, ...], tuple[int, ...]]:
    """The array, and the margins and dilations that are left to the operation."""
    margins, dilations = [], []
    for sweep in sweeps:
        size = shape[sweep.axis]
        is_plain = sweep.margins == (0, 0) and sweep.width == sweep.stride == sweep.dilation == 1
        if is_plain or not is_bounded([size, sweep.width, *sweep.margins]):
            margins.append(sweep.margins)
            dilations.append(sweep.dilation)
            continue
        step.require(not is_bounded([sweep.stride, sweep.dilation, sweep.window_dilation]))
        reach = (room(sweep.width) - 1) * sweep.window_dilation + 1
        span = (room(sweep.count) - 1) * sweep.stride + reach
        spacing = sweep.margins[0], sweep.dilation - 1
        array = spread_out(step, array, sweep.axis, size, spacing, span, value)
        margins.append((0, 0))
        dilations.append(1)
    return array, tuple(margins), tuple(dilations)


@rules.add("conv_general_dilated")
def _convolution(step: Step, array: Array, kernel: Array) -> Any:
    params, shapes = step.params, step.shapes
    in_axes, kernel_axes, out_axes = params["dimension_numbers"]
    sweeps = map(
        _Sweep,
        in_axes[2:],
        params["padding"],
        params["lhs_dilation"],
        params["window_strides"],
        [shapes[1][axis] for axis in kernel_axes[2:]],
        params["rhs_dilation"],
        [step.shape[axis] for axis in out_axes[2:]],
    )
    grouped = [shapes[1][kernel_axes[0]]]
    grouped += [shapes[0][in_axes[0]]] if params["batch_group_count"] != 1 else []
    grouped += [shapes[0][in_axes[1]]] if params["feature_group_count"] != 1 else []
    step.require(len(grouped) == 1 or not is_bounded(grouped))
    array, kernel = step.fill(array, shapes[0], 0), step.fill(kernel, shapes[1], 0)
    array, margins, dilations = _with_margins(
        step, array, shapes[0], sweeps, jnp.zeros((), array.dtype)
    )
    return step.bind(array, kernel, padding=margins, lhs_dilation=dilations)


def _pool_sweeps(step: Step, counts: Sequence[Dim]) -> list[_Sweep]:
    params, ones = step.params, [1] * len(counts)
    step.require(not is_bounded(params["window_dimensions"]))
    columns = (
        params["padding"],
        params.get("base_dilation", ones),
        params["window_strides"],
        params["window_dimensions"],
        params.get("window_dilation", ones),
    )
    return [*map(_Sweep, range(len(counts)), *columns, counts)]


def _identity(name: str, dtype: Any) -> Any:
    value = 0 if name.endswith("sum") else buffers.extreme(dtype, name.endswith(("min", "le")))
    return np.asarray(value, dtype)


@rules.add("reduce_window reduce_window_max reduce_window_min reduce_window_sum")
def _pool(step: Step, array: Array, *start: Any) -> Any:
    step.require(len(start) <= 1)
    value = start[0] if start else _identity(step.equation.primitive.name, array.dtype)
    sweeps = _pool_sweeps(step, step.shape)
    array, margins, dilations = _with_margins(step, array, step.shapes[0], sweeps, value)
    return step.bind(array, *start, padding=margins, base_dilation=dilations)


@rules.add("select_and_gather_add")
def _pool_tangent(step: Step, tangent: Array, array: Array) -> Any:
    value = _identity(step.params["select_prim"].name, array.dtype)
    sweeps, shape = _pool_sweeps(step, step.shape), step.shapes[1]
    tangent, _, _ = _with_margins(step, tangent, shape, sweeps, np.zeros((), tangent.dtype))
    array, margins, dilations = _with_margins(step, array, shape, sweeps, value)
    return step.bind(tangent, array, padding=margins, base_dilation=dilations)


@rules.add("select_and_scatter_add")
def _pool_cotangent(step: Step, cotangent: Array, array: Array) -> Any:
    value = _identity(step.params["select_prim"].name, array.dtype)
    sweeps = _pool_sweeps(step, step.shapes[0])
    array, margins, _ = _with_margins(step, array, step.shape, sweeps, value)
    result = step.bind(step.fill(cotangent, step.shapes[0], 0), array, padding=margins)
    for sweep, left in zip(sweeps, margins, strict=True):
        if left != sweep.margins:
            start = step.length(sweep.margins[0])
            result = buffers.starting_at(result, sweep.axis, start, step.room[sweep.axis])
    return result
