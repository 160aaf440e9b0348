"""Sorting, searching and counting, and functions of a sampled curve."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir.primitives.host_function import compute_on_host
from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Call, Function, Shape, form, require, require_kinds
from dy2st.libraries.numpy.kernels import divide
from dy2st.libraries.numpy.operands import Array, Operand, rounded
from dy2st.libraries.numpy.ufuncs import apply

_COMPARED_AT_ONCE = 32
_SORTED_BY_XLA = 512  # NumPy sorts a longer array so much faster that its call pays.


@form(np.sort)
def _sort(call: Call, a: Array, axis: int | None = -1, kind: str | None = None) -> Array:
    require_kinds("biuf", a)
    return jnp.sort(a, axis)


@form(np.ndarray.sort, writes=True)
def _sort_in_place(call: Call, a: Operand, /, axis: int = -1, kind: str | None = None) -> None:
    call.writes.append((a, _sort(call, call.array(a), axis)))


@form(np.argsort, np.ndarray.argsort)
def _argsort(
    call: Call,
    a: Array,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
) -> Array:
    require_kinds("biuf", a)
    a, axis = (a.ravel(), 0) if axis is None or not a.ndim else (a, axis)
    if stable or kind in ("stable", "mergesort"):
        return jnp.argsort(a, axis)
    require(all(isinstance(size, int) for size in a.shape) and a.size <= _SORTED_BY_XLA)
    order = jnp.argsort(a, axis)
    ranked = jnp.moveaxis(jnp.take_along_axis(a, order, axis, mode="promise_in_bounds"), axis, 0)
    types, call.uses_host = [jax.ShapeDtypeStruct(a.shape, order.dtype)], True

    def by_numpy() -> Array:
        """The order that it gives to ties depends on the processor."""
        sort: Function = functools.partial(np.argsort, axis=axis, kind=kind)  # type: ignore[arg-type]
        return compute_on_host(lambda x: [sort(x)], types, [lax.stop_gradient(a)], "argsort")[0]

    result: Array = lax.cond((ranked[:-1] < ranked[1:]).all(), lambda: order, by_numpy)
    return result


def _search(call: Call, edges: Array, values: Array, side: str) -> Array:
    require(isinstance(edges.size, int))
    is_ordered = (edges[:-1] <= edges[1:]) | (edges[1:] != edges[1:])
    call.give_up_if(~is_ordered, "searches an array that is not sorted")

    def comes_before(edge: Array, value: Array) -> Array:
        if side == "left":
            return (edge < value) | ((value != value) & (edge == edge))
        return (edge <= value) | (value != value)

    if edges.size <= _COMPARED_AT_ONCE:
        return comes_before(edges, values[..., None]).sum(-1)

    def halve(round: Array, count: Array) -> Array:
        more = count + jnp.right_shift(highest, round)
        edge = edges.at[more - 1].get(mode="clip")
        return jnp.where((more <= edges.size) & comes_before(edge, values), more, count)

    rounds = edges.size.bit_length()
    highest = np.int64(1 << (rounds - 1))
    count: Array = lax.fori_loop(0, rounds, halve, jnp.zeros(values.shape, np.int64))
    return count


@form(np.searchsorted, np.ndarray.searchsorted)
def _searchsorted(call: Call, a: Array, v: Array, side: str = "left") -> Array:
    require_kinds("biuf", a, v)
    common = np.promote_types(a.dtype, v.dtype)
    return _search(call, a.astype(common), v.astype(common), side)


@form(np.bincount)
def _bincount(call: Call, x: Array, /, weights: Array | None = None, minlength: int = 0) -> Array:
    """The length is taken to be `minlength`, as it is where that is the number of classes."""
    require(minlength > 1)
    x = x.astype(np.int64)
    call.fail_if(x < 0, ValueError, "'list' argument must have no negative elements")
    call.give_up_if(x >= minlength, "counts a value beyond the minlength of numpy.bincount")
    added = 1 if weights is None else operands.cast(weights, call.dtype)
    return jnp.zeros(minlength, call.dtype).at[x].add(added)


@form(np.unravel_index)
def _unravel_index(call: Call, indices: Array, shape: Shape) -> tuple[Array, ...]:
    sizes = np.atleast_1d(shape).tolist()
    indices, size = indices.astype(np.int64), int(np.prod(sizes))
    require(size and sizes and indices.size)
    is_out = ((indices < 0) | (indices >= size)).ravel()
    message = f"index {{}} is out of bounds for array with size {size}"
    call.fail_if(is_out, ValueError, message, indices.ravel()[is_out.argmax()])
    return jnp.unravel_index(indices, sizes)


@form(np.diff)
def _diff(
    call: Call,
    a: Array,
    n: int = 1,
    axis: int = -1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Array:
    if n == 0:
        return a
    axis %= a.ndim
    edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    parts = [operands.cast(p, call.dtype) for p in (prepend, a, append) if p is not None]
    a = jnp.concatenate([p if p.ndim else jnp.broadcast_to(p, edge) for p in parts], axis)
    before = (slice(None),) * axis
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@form(np.gradient)
def _gradient(call: Call, f: Array, *varargs: Operand, axis: Shape | None = None) -> Operand:
    require_kinds("iuf", f)
    require(call.dtype != np.float16)
    axes = range(f.ndim) if axis is None else np.atleast_1d(axis).tolist()
    steps = [call.array(step, call.dtype) for step in varargs or (1,)]
    require(all(step.ndim == 0 for step in steps))
    slopes = []
    for along, step in zip(axes, steps * len(axes), strict=False):
        rows = jnp.moveaxis(f.astype(call.dtype), along, 0)
        first, last = divide(rows[1:2] - rows[:1], step), divide(rows[-1:] - rows[-2:-1], step)
        inner = divide(rows[2:] - rows[:-2], 2 * step)
        slopes.append(jnp.moveaxis(jnp.concatenate([first, inner, last]), 0, along))
    return slopes if len(slopes) > 1 else slopes[0]


@form(np.trapezoid)
def _trapezoid(
    call: Call, y: Array, x: Array | None = None, dx: Operand = 1.0, axis: int = -1
) -> Array:
    do = functools.partial(apply, call)
    y = jnp.moveaxis(y, axis, -1)
    require(y.dtype != bool and np.ndim(operands.example_of(dx)) == 0)
    if x is not None:
        require(x.ndim in (1, y.ndim) and x.dtype != bool)
        dx = jnp.diff(x if x.ndim == 1 else jnp.moveaxis(x, axis, -1))
    areas: Array = do(np.divide, do(np.multiply, dx, y[..., 1:] + y[..., :-1]), 2.0)
    return areas.sum(-1)


@form(np.interp)
def _interp(
    call: Call,
    x: Array,
    xp: Array,
    fp: Array,
    left: Array | None = None,
    right: Array | None = None,
) -> Array:
    require_kinds("biuf", x, xp, fp)
    require(len(xp) > 1)
    x, xp, fp = (array.astype(np.float64) for array in (x, xp, fp))
    call.give_up_if(~jnp.isfinite(xp + fp), "interpolates a curve that holds NaN or infinity")
    start = jnp.clip(_search(call, xp, x, "right") - 1, 0, len(xp) - 2)
    slope = divide(fp[start + 1] - fp[start], xp[start + 1] - xp[start])
    inside = jnp.where(x == xp[start], fp[start], slope * (x - xp[start]) + fp[start])
    inside = jnp.where(x == xp[-1], fp[-1], inside)
    below, above = fp[0] if left is None else left, fp[-1] if right is None else right
    return jnp.where(x < xp[0], below, jnp.where(x > xp[-1], above, inside))


@form(np.linspace)
def _linspace(
    call: Call, start: Operand, stop: Operand, num: int = 50, endpoint: bool = True
) -> Array:
    require(call.dtype.kind == "f")
    first, last = jnp.broadcast_arrays(*(call.array(end, call.dtype) for end in (start, stop)))
    gaps = num - 1 if endpoint else num
    counts = lax.broadcasted_iota(call.dtype, (num,) + (1,) * first.ndim, 0)
    step = divide(last - first, gaps) if gaps > 0 else last - first
    points = rounded(counts * step) + first
    return points.at[-1].set(last) if endpoint and num > 1 else points
