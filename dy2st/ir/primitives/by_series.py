"""A sine, logarithm or the like of a long array, which the CPU computes on many items at once.

It stays one equation until it is lowered, and has no rule for a transformation, so it is only for
a program that is run as it is. An array with a huge item is left to the C library.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from dy2st.ir import series, widths
from dy2st.ir.primitives.fence import stored
from dy2st.ir.series import LARGEST_ANGLE, LARGEST_SIDE, angle_of, other_side

by_series_p = Primitive("dy2st_by_series")
"""Its parameters are the `function` that it stands for, by name, and that one's `result` type."""

_TINY = 2.0**-27
"""Below it, the functions that start as the identity equal their argument."""
FORMS: dict[str, Callable[..., Any]] = {
    "sin": series.sine,
    "cos": functools.partial(series.sine, shift=1),
    "tan": series.tangent,
    "log": series.logarithm,
    "atan2": angle_of,
    "atan": lambda x, is_rough: angle_of(x, lax.full_like(x, 1), is_rough),
    "asin": lambda x, is_rough: angle_of(x, other_side(x), is_rough),
    "acos": lambda x, is_rough: angle_of(other_side(x), x, is_rough),
}
_LIMITS = dict.fromkeys(("sin", "cos", "tan"), LARGEST_ANGLE)
_LIMITS |= dict.fromkeys(("atan", "atan2"), LARGEST_SIDE)


def _in_doubles(function: str, *operands: Any) -> Any:
    """A float32 is computed as a float64, so that it is nearly always the nearest one."""
    x, shape = operands[0], lax.broadcast_shapes(*(operand.shape for operand in operands))
    doubles = (lax.convert_element_type(operand, np.float64) for operand in operands)
    spread = (lax.broadcast_in_dim(double, shape, range(double.ndim)) for double in doubles)
    result = lax.convert_element_type(FORMS[function](*spread, x.dtype != np.float64), x.dtype)
    is_odd = function in ("sin", "tan", "asin", "atan")
    return lax.select(lax.abs(x) < _TINY, x, result) if is_odd else result


def _compute(function: str, *operands: Any) -> Any:
    by_series = functools.partial(_in_doubles, function)
    if function not in _LIMITS:
        return stored(by_series(*operands))
    limit = min(_LIMITS[function], float(np.finfo(operands[0].dtype).max))
    are_huge = (lax.reduce_or(lax.abs(x) > limit, range(x.ndim)) for x in operands)
    has_huge = functools.reduce(lax.bitwise_or, are_huge)
    return lax.cond(has_huge, getattr(lax, function), by_series, *operands)


def _lower(context: Any, *operands: Any, function: str, result: object) -> Any:
    with widths.wide():
        return mlir.lower_fun(functools.partial(_compute, function), False)(context, *operands)


by_series_p.def_abstract_eval(lambda *_, function, result: result)
mlir.register_lowering(by_series_p, _lower)
