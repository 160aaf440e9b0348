"""Keeping NaNs through a maximum or a minimum, with JAX 0.10.

On the CPU, XLA hands a long reduction to a library, with the arithmetic around it. That library's
`max` and `min` pass over a NaN. So `x.max()` misses one, and so does `maximum(x, 0).mean()`.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.kernels import MAX_REDUCED
from dy2st.ir.passes.shifts import is_only_a_shift
from dy2st.ir.passes.xla_faults import HAS_FAULTS
from dy2st.ir.rewriting import Builder, rewrite, without_calls

_EXTREMES = (lax.reduce_max_p, lax.reduce_min_p)


def _gives_floats(equation: Equation) -> bool:
    return bool(jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating))


def _is_long_reduction(equation: Equation) -> bool:
    is_reduction = equation.primitive in (*_EXTREMES, lax.reduce_sum_p)
    is_long = is_reduction and jaxprs.size_of(equation.invars[0]) > MAX_REDUCED
    return is_long and _gives_floats(equation)


def _nan_with(result: Any, *operands: Any) -> list[Any]:
    has_nan = functools.reduce(jnp.logical_or, (lax.ne(x, x) for x in operands))
    return [jnp.where(has_nan, np.nan, result)]


def _nan_along(axes: tuple[int, ...], result: Any, array: Any) -> list[Any]:
    """The same library makes this sum, in less time than XLA takes to look for a NaN."""
    return _nan_with(result, lax.reduce_sum(lax.abs(lax.stop_gradient(array)), axes))


def _rule(shifts: set[Atom], builder: Builder, equation: Equation) -> list[Atom] | None:
    if not shifts.isdisjoint(equation.outvars):
        return None
    if equation.primitive in _EXTREMES and _is_long_reduction(equation):
        form: Any = functools.partial(_nan_along, equation.params["axes"])
    elif equation.primitive in (lax.max_p, lax.min_p) and _gives_floats(equation):
        form = _nan_with
    else:
        return None
    builder.add(equation)
    return builder.replace(equation, form, [*equation.outvars, *equation.invars])


@jaxprs.once_per_jaxpr
def _everywhere(jaxpr: Jaxpr) -> Jaxpr:
    flat = without_calls(jaxpr)
    shifts = {
        e.outvars[0]
        for place, e in enumerate(flat.eqns)
        if e.primitive in _EXTREMES and _is_long_reduction(e) and is_only_a_shift(flat, place)
    }
    return rewrite(jaxpr, functools.partial(_rule, shifts), _everywhere)


def keep_nans(jaxpr: Jaxpr) -> Jaxpr:
    is_at_risk = HAS_FAULTS and any(map(_is_long_reduction, jaxprs.equations(jaxpr)))
    return _everywhere(jaxpr) if is_at_risk else jaxpr
