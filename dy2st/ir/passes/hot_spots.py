"""Where a form that runs faster is worth its longer compilation: in a loop, or on a long array."""

from collections.abc import Sequence

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.kernels import LOOPS
from dy2st.ir.rewriting import Builder, Pass, Rule, everywhere, rewrite

_SEARCHES = frozenset(("argmax", "argmin", "sort"))
_LONG = 2**12


def is_long_search(equation: Equation) -> bool:
    return equation.primitive.name in _SEARCHES and jaxprs.size_of(equation.invars[0]) >= _LONG


def in_hot_spots(rule: Rule) -> Pass:
    """The pass that applies `rule` there, but not on a mesh."""

    def inside(builder: Builder, equation: Equation) -> Sequence[Atom] | None:
        sharding = getattr(equation.invars[0].aval, "sharding", None) if equation.invars else None
        return rule(builder, equation) if sharding and sharding.mesh.empty else None

    within_loops = everywhere(inside)

    def outside(builder: Builder, equation: Equation) -> Sequence[Atom] | None:
        if is_long_search(equation):
            return inside(builder, equation)
        is_loop = equation.primitive.name in LOOPS
        return builder.descend(equation, within_loops if is_loop else apply)

    @jaxprs.once_per_jaxpr
    def apply(jaxpr: Jaxpr) -> Jaxpr:
        return rewrite(jaxpr, outside)

    return apply
