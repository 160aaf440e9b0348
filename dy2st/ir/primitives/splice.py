"""Putting a finished graph into the one being recorded, without tracing its equations again.

It goes in as one equation, and is spread out when the graph around it is closed.
"""

from typing import Any

from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.rewriting import Builder, rewrite

_splice_p = core.Primitive("dy2st_splice")
_splice_p.multiple_results = True
_splice_p.def_effectful_abstract_eval(
    lambda *_, jaxpr: (jaxprs.types_of(jaxpr.outvars), jaxpr.effects)
)


def splice(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    """As in a replay, an input or a literal that it hands back comes back as it is."""
    if not jaxpr.eqns or jaxpr.is_high or any(map(jaxprs.is_ref, jaxpr.invars)):
        return widths.run(jaxpr, *inputs)
    values = dict(zip(jaxpr.invars, widths.as_inputs(jaxpr, inputs), strict=True))
    made = [var for var in jaxprs.variables(jaxpr.outvars) if var not in values]
    body = jaxprs.build(jaxpr.invars, made, jaxpr.eqns, jaxpr)
    values.update(zip(made, _splice_p.bind(*values.values(), jaxpr=body), strict=True))
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in jaxpr.outvars]


def _spread(builder: Builder, equation: Equation) -> list[Atom] | None:
    if equation.primitive is _splice_p:
        return builder.inline(equation.params["jaxpr"], equation.invars)
    if equation.primitive is not core.primitives.cond_p:  # Only its arms are recorded apart.
        return None
    builder.add(jaxprs.with_inner(equation, spread_out))
    return list(equation.outvars)


def spread_out(jaxpr: Jaxpr) -> Jaxpr:
    holders = (_splice_p, core.primitives.cond_p)
    return rewrite(jaxpr, _spread) if any(e.primitive in holders for e in jaxpr.eqns) else jaxpr
