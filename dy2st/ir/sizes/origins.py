"""Looking back at how a tracer was computed, to see that two agree or that one is a constant.

JAX keeps with each tracer of a graph the equation that made it. Where a version of JAX does not,
every tracer looks like an input, and less is known about sizes.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from dy2st.ir import widths
from dy2st.ir.jax_compat import Tracer, owner_of
from dy2st.ir.jaxprs import Equation
from dy2st.ir.sizes.polynomials import Bound
from dy2st.ir.sizes.size import polynomial

_BUILT_IN = frozenset(p for p in vars(core.primitives).values() if isinstance(p, core.Primitive))
_SAME_ITEMS = frozenset(
    """broadcast_in_dim convert_element_type copy dynamic_slice optimization_barrier reduce_max
    reduce_min reshape rev slice squeeze stop_gradient transpose dy2st_take_selected""".split()
)
_DEPTH = 8
_MAX_CONSTANT_STEPS = 64


class Origin(NamedTuple):
    """The operation that made a tracer."""

    equation: Equation
    operands: list[Any]
    place: int
    """Which of its results the tracer is."""

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)


def source_of(value: Any) -> Any:
    """The constant or the outer tracer that a tracer only brings into its graph, or itself."""
    while isinstance(value, Tracer) and getattr(value, "parent", True) is None:
        held = getattr(owner_of(value), "get_const", lambda _: None)(value)
        if held is None:
            break
        value = held
    return value


def origin_of(value: Any) -> Origin | None:
    equation = getattr(value, "parent", None) if isinstance(value, Tracer) else None
    if equation is None or equation.effects or not hasattr(equation, "in_tracers"):
        return None
    operands = [*map(source_of, equation.in_tracers)]
    return Origin(equation, operands, equation.outvars.index(value.val))


def fingerprint(value: Any, depth: int = _DEPTH) -> Hashable:
    """Equal only for arrays that hold the same. The caller must keep the array alive."""
    if not isinstance(value, jax.Array) and np.ndim(value) == 0:
        return str(widths.type_of(value)), np.asarray(value).tobytes()
    origin = origin_of(value) if depth else None
    if origin is None or origin.equation.primitive not in _BUILT_IN:
        return id(value)
    params = tuple(origin.equation.params.items())
    try:
        hash(params)
    except TypeError:
        return id(value)
    return origin.name, params, origin.place, *(fingerprint(x, depth - 1) for x in origin.operands)


def counted_mask(value: Any) -> Any:
    """The mask of which this tracer is `mask.sum()`, or None."""
    origin = origin_of(value)
    if not origin or origin.name != "reduce_sum" or value.shape or value.dtype.itemsize < 4:
        return None
    [items] = origin.operands
    while (
        (origin := origin_of(items))
        and origin.name == "convert_element_type"
        and items.dtype != bool
    ):
        [items] = origin.operands
    return items if isinstance(items, Tracer) and items.dtype == bool and items.ndim else None


def constant_value(value: Any) -> np.ndarray | None:
    """What a tracer holds, if it was computed from constants in a few steps."""
    value, order = source_of(value), dict[int, tuple[Any, Origin]]()

    def visit(item: Any, depth: int) -> bool:
        if not isinstance(item, Tracer) or id(item) in order:
            return True
        origin = origin_of(item) if max(depth, len(order)) < _MAX_CONSTANT_STEPS else None
        if not origin or not _is_plain(origin.equation):
            return False
        is_constant = all(visit(operand, depth + 1) for operand in origin.operands)
        order[id(item)] = item, origin
        return is_constant

    if not visit(value, 0):
        return None
    known: dict[int, Any] = {}
    with jax.core.eval_context():
        for key, (item, origin) in order.items():
            known[key] = _evaluate(origin, item, [known.get(id(x), x) for x in origin.operands])
    return np.asarray(known.get(id(value), value))


def _is_plain(equation: Equation) -> bool:
    """Whether it can be run now: it has fixed shapes, and so have the graphs in it."""
    atoms = [*equation.outvars, *equation.invars]
    is_fixed = all(type(dim) is int for atom in atoms for dim in atom.aval.shape)
    inner = (e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    is_loop = equation.primitive.name == "while"
    return (
        is_fixed and not is_loop and equation.primitive in _BUILT_IN and all(map(_is_plain, inner))
    )


def _evaluate(origin: Origin, tracer: Any, operands: list[Any]) -> Any:
    primitive = origin.equation.primitive
    params = primitive.get_bind_params(origin.equation.params)
    dtypes = [tracer.dtype, *(x.aval.dtype for x in origin.equation.in_tracers)]
    result = widths.compute_as(dtypes, lambda: primitive.bind(*operands, **params))
    return result[origin.place] if primitive.multiple_results else result


def value_range(value: Any, depth: int = _DEPTH) -> tuple[Bound, Bound]:
    """Bounds on the items of an array of integers or booleans."""
    dtype = widths.type_of(value).dtype
    if not isinstance(value, Tracer) and np.size(value) and dtype.kind in "biu":
        return int(np.min(value)), int(np.max(value))
    if dtype.kind not in "iu":
        return (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    limits, origin = np.iinfo(dtype), origin_of(value) if depth else None
    found = _range_from(origin, depth - 1) if origin else None
    return (
        found
        if found and limits.min <= found[0] <= found[1] <= limits.max
        else (limits.min, limits.max)
    )


def _range_from(origin: Origin, depth: int) -> tuple[Bound, Bound] | None:
    name, operands = origin.name, origin.operands
    if name in _SAME_ITEMS:
        return value_range(operands[origin.place], depth)
    if name in ("reduce_sum", "argmax", "argmin"):
        size = polynomial(
            math.prod(np.shape(operands[0])[a] for a in origin.equation.params["axes"])
        )
        assert size
        if name != "reduce_sum":
            return 0, size.high - 1
        low, high = value_range(operands[0], depth)
        return (low * size.high if low < 0 else 0), (high * size.high if high > 0 else 0)
    if name not in ("add", "sub", "min", "max"):
        return None
    (a, b), (c, d) = (value_range(operand, depth) for operand in operands)
    if name in ("add", "sub"):
        return (a + c, b + d) if name == "add" else (a - d, b - c)
    return (min(a, c), min(b, d)) if name == "min" else (max(a, c), max(b, d))
