"""Computing each sine once, and those of a long array many at a time.

On the CPU, XLA calls the C library for each item of a trigonometric function, or of a float64's
logarithm. Yet it takes a sine for as cheap as a sum, and computes it again wherever it is needed:
for each row of `radii[:, None] * sin(angles)`.
"""

import numpy as np

from dy2st.ir.jaxprs import Atom, Equation, size_of
from dy2st.ir.primitives.by_series import FORMS, by_series_p
from dy2st.ir.primitives.fence import fence_p
from dy2st.ir.rewriting import Builder

_RECOMPUTED = frozenset(("sin", "cos", "tan", "atan"))
_FEWEST_STORED = 2**6
_FEWEST_IN_A_LOOP = {np.dtype(np.float64): 2**8, np.dtype(np.float32): 2**10}
_FEWEST_ALONE = {np.dtype(np.float64): 2**9, np.dtype(np.float32): 2**14}
"""Items that are worth a series, which takes about 30 ms to compile."""


def _takes_a_series(equation: Equation, is_alone: bool) -> bool:
    if equation.primitive.name not in FORMS or equation.params.get("accuracy") is not None:
        return False
    if equation.primitive.name == "log" and equation.invars[0].aval.dtype != np.float64:
        return False  # XLA has a series of its own for that.
    [result], fewest = equation.outvars, _FEWEST_ALONE if is_alone else _FEWEST_IN_A_LOOP
    return fewest.get(result.aval.dtype, np.inf) <= size_of(result) < np.inf


def is_long_function(equation: Equation) -> bool:
    """Whether it gains from `as_faster_sine` though it is in no loop."""
    if equation.primitive.name in _RECOMPUTED:
        return size_of(equation.invars[0]) >= _FEWEST_STORED
    return _takes_a_series(equation, is_alone=True)


def as_faster_sine(
    builder: Builder, equation: Equation, is_alone: bool = False
) -> list[Atom] | None:
    name = equation.primitive.name
    if _takes_a_series(equation, is_alone):
        params = {"function": name, "result": equation.outvars[0].aval}
        builder.add(equation.replace(primitive=by_series_p, params=params))
        return list(equation.outvars)
    if name not in _RECOMPUTED:
        return None
    builder.add(equation)
    return builder.replace(equation, fence_p.bind, equation.outvars)
