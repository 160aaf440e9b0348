"""Steering round rewrites by which the XLA of JAX 0.10 changes values. JAX 0.12.1 has none of them.

Eager mode runs one operation at a time, and so never meets them.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.arrays import clamped, precision_of
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, size_of
from dy2st.ir.passes.in_place import fenced
from dy2st.ir.rewriting import Builder, rewrite

HAS_FAULTS = jax.__version_info__ < (0, 12, 1)
_LONG_ROW = 2**16  # Bytes. The shortest that was seen to go wrong is twice as long.
_UNDONE = {"log": ("exp",), "sqrt": ("integer_pow", "mul", "square")}
_KEEPING = frozenset("convert_element_type copy name reshape squeeze stop_gradient".split())
_CONTROL_FLOW = ("cond", "dy2st_loop", "scan", "while")


def _is_call(equation: Equation) -> bool:
    return equation.primitive.name not in _CONTROL_FLOW and any(jaxprs.inner_jaxprs(equation))


def _nested_slices(jaxpr: Jaxpr, is_called: bool) -> set[Atom]:
    """The results of slices that may be taken of another, or have one taken of them."""

    def may_slice(equation: Equation) -> bool:
        return equation.primitive is lax.dynamic_slice_p or _is_call(equation)

    if not (slices := [e for e in jaxpr.eqns if e.primitive is lax.dynamic_slice_p]):
        return set()
    made, cut = (
        set(jaxprs.variables(x) if is_called else ()) for x in (jaxpr.invars, jaxpr.outvars)
    )
    for equation in jaxpr.eqns:
        is_kept = equation.primitive.name in _KEEPING and not made.isdisjoint(_first(equation))
        made.update(equation.outvars if may_slice(equation) or is_kept else ())
    for equation in reversed(jaxpr.eqns):
        is_kept = equation.primitive.name in _KEEPING and equation.outvars[0] in cut
        cut.update(jaxprs.variables(equation.invars) if may_slice(equation) or is_kept else ())
    is_sliced = {var for var in cut if size_of(var) > 1}
    return {
        e.outvars[0] for e in slices if made.intersection(_first(e)) or e.outvars[0] in is_sliced
    }


def _first(equation: Equation) -> list[Atom]:
    return jaxprs.variables(equation.invars[:1])


def _clamped_slice(equation: Equation, array: Any, *starts: Any) -> list[Any]:
    """XLA makes one slice of two, and forgets that each keeps its start in range (xla#49121)."""
    lasts = np.subtract(array.shape, equation.outvars[0].aval.shape).tolist()
    return [equation.primitive.bind(array, *map(clamped, starts, lasts), **equation.params)]


def _cropped(equation: Equation, array: Any, value: Any) -> list[Any]:
    """XLA adds a negative padding to that of a window that follows it (xla#48715)."""
    widths = equation.params["padding_config"]
    padded = lax.pad(array, value, [(max(low, 0), max(high, 0), gap) for low, high, gap in widths])
    starts = np.array([max(-low, 0) for low, _, _ in widths])
    return [lax.slice(padded, starts.tolist(), (starts + equation.outvars[0].aval.shape).tolist())]


def after_rounding(equation: Equation, x: Any) -> list[Any]:
    """XLA takes `log(exp(x))` for `x` and `sqrt(x * x)` for `abs(x)`, even where those overflow."""
    x = lax.reduce_precision(x, **precision_of(x.dtype))
    return [equation.primitive.bind(x, **equation.params)]


def _has_a_long_row(product: Atom) -> bool:
    """Fused with a sum, such a product can be wrong at the end of its rows (jax#39103)."""
    sizes = [size for size in product.aval.shape if type(size) is not int or size > 1]
    longest = max((size for size in sizes if type(size) is int), default=0)
    is_long = longest * product.aval.dtype.itemsize >= _LONG_ROW
    return len(sizes) > 1 and (is_long or type(sizes[-1]) is not int)


def _steer(nested: Collection[Atom], builder: Builder, equation: Equation) -> list[Atom] | None:
    name = equation.primitive.name
    form: Callable[..., list[Any]] | None = None
    if name == "dot_general" and _has_a_long_row(equation.outvars[0]):
        builder.add(equation)
        return fenced(builder, equation, equation.outvars)
    if name == "dynamic_slice" and equation.outvars[0] in nested:
        form = _clamped_slice
    elif name == "pad":
        ends = [end for widths in equation.params["padding_config"] for end in widths]
        form = (
            _cropped if all(type(end) is int for end in ends) and min(ends, default=0) < 0 else None
        )
    elif name in _UNDONE and (maker := builder.maker(equation.invars[0])):
        is_real = jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)
        form = after_rounding if is_real and maker.primitive.name in _UNDONE[name] else None
    if form is None or np.inf in map(size_of, (equation.invars[0], equation.outvars[0])):
        return None
    return builder.replace(equation, functools.partial(form, equation))


def _steering(is_called: bool, jaxpr: Jaxpr) -> Jaxpr:
    if not HAS_FAULTS:
        return jaxpr
    inner = [jaxprs.with_inner(e, _in_a_call if _is_call(e) else avoid_faults) for e in jaxpr.eqns]
    jaxpr = jaxprs.with_equations(jaxpr, inner)
    return rewrite(jaxpr, functools.partial(_steer, _nested_slices(jaxpr, is_called)))


avoid_faults = jaxprs.once_per_jaxpr(functools.partial(_steering, False))
_in_a_call = jaxprs.once_per_jaxpr(functools.partial(_steering, True))
