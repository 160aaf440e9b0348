"""How one operation is made on a block of rows: which axis of each array those rows lie along."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from dy2st.ir.arrays import has_kind
from dy2st.ir.jaxprs import Atom, Equation, product_sizes

_BY_ITEM = frozenset(
    """abs add and clamp complex conj convert_element_type copy div dy2st_fence eq exp floor ge gt
    imag integer_pow is_finite le lt max min mul ne neg not or real reduce_precision rsqrt select_n
    sign sqrt square stop_gradient sub tanh xor""".split()
)
"""Those that cost about as much as the memory that they read. Slower ones are left to all cores."""
VIEWS = frozenset("broadcast_in_dim reshape rev slice squeeze transpose".split())
_TOTALS = {
    "reduce_and": "and",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "or",
    "reduce_sum": "add",
}
REDUCING = frozenset((*_TOTALS, "argmax", "argmin", "dot_general", "reduce_prod"))
_MOST_TERMS = 16
"""For each item of a product's larger factor. With more, a copy of it hardly counts."""


class Axes(NamedTuple):
    """Where the rows are in an equation."""

    operands: list[int | None]
    """None for one that each block takes whole."""
    result: int | str
    """An axis, or the name of the operation that joins the blocks' results into a total."""


def axes_of(equation: Equation, place: int, axis: int) -> Axes | None:
    """If the rows are along `axis` of the operand at `place`. None if it cannot go by blocks."""
    name, shape = equation.primitive.name, equation.invars[place].aval.shape
    if len(equation.outvars) != 1:
        return None
    if name in _BY_ITEM:
        is_along = [x.aval.shape[axis : axis + 1] == (shape[axis],) for x in equation.invars]
        return Axes([axis if flag else None for flag in is_along], axis)
    if equation.primitive is lax.dot_general_p:
        return _of_product(equation, place, axis)
    if name in REDUCING and axis in equation.params["axes"]:
        total = _TOTALS.get(name)
        return Axes([axis], total) if total and _may_be_a_total(equation.outvars[0]) else None
    is_known = (name in REDUCING or name in VIEWS) and len(equation.invars) == 1
    result = _moved(equation, axis) if is_known else None
    return None if result is None else Axes([axis], result)


def _may_be_a_total(result: Atom) -> bool:
    """Short floats would be rounded after each block."""
    return has_kind(result.aval, "biu") or (
        has_kind(result.aval, "fc") and result.aval.dtype.itemsize >= 4
    )


def _moved(equation: Equation, axis: int) -> int | None:
    """The axis of the result that has all the same rows, in their order."""
    name, params = equation.primitive.name, equation.params
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if name == "broadcast_in_dim":
        return int(params["broadcast_dimensions"][axis])
    if name == "transpose":
        return [*params["permutation"]].index(axis)
    if name == "rev":
        return None if axis in params["dimensions"] else axis
    if name == "slice":
        return axis if after[axis] == before[axis] else None
    if name == "reshape":
        outer = math.prod(before[:axis]), before[axis]
        same = (n for n, size in enumerate(after) if (math.prod(after[:n]), size) == outer)
        return next(same, None) if params["dimensions"] is None else None
    return _without(axis, params["dimensions" if name == "squeeze" else "axes"])


def _without(axis: int, dropped: Sequence[int]) -> int:
    return axis - sum(other < axis for other in dropped)


def _of_product(equation: Equation, side: int, axis: int) -> Axes | None:
    contracted, batched = equation.params["dimension_numbers"]
    factors, [result] = equation.invars, equation.outvars
    if math.prod(product_sizes(equation)) > _MOST_TERMS * factors[side].aval.size:
        return None
    if axis in contracted[side]:
        pair = [*contracted[side]].index(axis)
        is_summed = _may_be_a_total(result) and not has_kind(result.aval, "b")
        return Axes([axes[pair] for axes in contracted], "add") if is_summed else None
    if axis in batched[side]:
        pair = [*batched[side]].index(axis)
        return Axes([axes[pair] for axes in batched], pair)
    first = factors[0].aval.ndim - len(contracted[0]) if side else len(batched[0])
    free = first + _without(axis, [*contracted[side], *batched[side]])
    return Axes([None, axis] if side else [axis, None], free)


def resized(equation: Equation, operands: list[Atom], result: Atom, axes: Axes) -> Equation:
    """The equation for one block, whose operands and result these are."""
    name, params, shape = equation.primitive.name, dict(equation.params), result.aval.shape
    if name in ("broadcast_in_dim", "reshape"):
        params["new_sizes" if name == "reshape" else "shape"] = shape
    elif name == "slice":
        ends = enumerate(params["limit_indices"])
        params["limit_indices"] = tuple(shape[n] if n == axes.result else end for n, end in ends)
    return equation.replace(operands, [result], params=params)
