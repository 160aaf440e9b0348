"""The one check on shapes that JAX leaves out for sizes that are not fixed: that of `reshape`.

The padding pass refuses a reshape that may change the number of items. Found here, as soon as it is
traced, it can be staged instead.
"""

import contextlib
import math
from collections.abc import Iterator

from dy2st.ir import jaxprs
from dy2st.ir.jax_compat import below_autodiff, current_jax_trace
from dy2st.ir.jaxprs import Equation, Jaxpr
from dy2st.ir.sizes.size import Shape


@contextlib.contextmanager
def checking_reshapes() -> Iterator[None]:
    """Raises a `TypeError` at its end, and leaves a doubt, for one that is traced inside it."""
    frame = getattr(below_autodiff(current_jax_trace()), "frame", None)
    traced = getattr(frame, "tracing_eqns", [])
    start = len(traced)
    yield
    equations = [entry() if callable(entry) else entry for entry in traced[start:]]
    for old, new in (pair for equation in equations if equation for pair in _reshapes(equation)):
        if math.prod(old) != math.prod(new):
            raise TypeError(f"cannot reshape an array of shape {old} into shape {new}")


def _reshapes(equation: Equation) -> list[tuple[Shape, Shape]]:
    if equation.primitive.name == "reshape":
        return [(equation.invars[0].aval.shape, equation.outvars[0].aval.shape)]
    return [pair for jaxpr in jaxprs.inner_jaxprs(equation) for pair in _reshapes_in(jaxpr)]


@jaxprs.once_per_jaxpr
def _reshapes_in(jaxpr: Jaxpr) -> list[tuple[Shape, Shape]]:
    return [pair for equation in jaxpr.eqns for pair in _reshapes(equation)]
