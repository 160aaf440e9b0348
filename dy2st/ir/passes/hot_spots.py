"""Where a form that runs faster is worth its longer compilation: in a loop, or on a long array."""

import functools
from collections.abc import Sequence

from dy2st.ir import jaxprs
from dy2st.ir.arrays import has_kind
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, size_of
from dy2st.ir.passes.kernels import LOOPS
from dy2st.ir.passes.sines import is_long_function
from dy2st.ir.rewriting import Builder, Pass, Rule, everywhere, rewrite

_LONG, _SEARCHES = 2**12, ("argmax", "argmin", "sort")
_REDUCTIONS = ("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum")


def is_long(equation: Equation) -> bool:
    name = equation.primitive.name
    if name in _REDUCTIONS:  # XLA has a library for those of floats.
        return has_kind(equation.invars[0].aval, "biu") and size_of(equation.invars[0]) >= _LONG
    if name in _SEARCHES:
        return size_of(equation.invars[0]) >= _LONG
    return is_long_function(equation)


def _off_meshes(rule: Rule, builder: Builder, equation: Equation) -> Sequence[Atom] | None:
    sharding = getattr(equation.invars[0].aval, "sharding", None) if equation.invars else None
    return rule(builder, equation) if sharding and sharding.mesh.empty else None


def in_hot_spots(rule: Rule, outside_loops: Rule | None = None) -> Pass:
    """The pass that applies `rule` there, or `outside_loops` in its place. Not on a mesh."""
    within_loops = everywhere(functools.partial(_off_meshes, rule))

    def outside(builder: Builder, equation: Equation) -> Sequence[Atom] | None:
        if is_long(equation):
            return _off_meshes(outside_loops or rule, builder, equation)
        is_loop = equation.primitive.name in LOOPS
        return builder.descend(equation, within_loops if is_loop else apply)

    @jaxprs.once_per_jaxpr
    def apply(jaxpr: Jaxpr) -> Jaxpr:
        return rewrite(jaxpr, outside)

    return apply
