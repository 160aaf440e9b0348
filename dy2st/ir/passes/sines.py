"""Computing each sine once.

XLA takes one for as cheap as a sum, and computes it again wherever it is needed: for each row of
`radii[:, None] * sin(angles)`. On the CPU each is a call to the C library.
"""

from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.primitives.fence import fence_p
from dy2st.ir.rewriting import Builder

SINES = frozenset(("sin", "cos", "tan", "atan"))


def as_stored_sine(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive.name not in SINES:
        return None
    builder.add(equation)
    return builder.replace(equation, fence_p.bind, equation.outvars)
