"""Whether a loop's trips are all used, or all dropped, by what follows.

`passes/unused_slopes.py` keeps a dropped value from putting NaN into a gradient. Once the trips
are one array it could no longer tell them apart.
"""

from collections import defaultdict
from collections.abc import Iterator

import jax.numpy as jnp
from jax import lax

from dy2st.ir import jaxprs, paths
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.vectorizing.dependence import Plan
from dy2st.ir.primitives import gradient_hook
from dy2st.ir.primitives.loop import Loop, loop_p

_CUTS = ("slice", "squeeze", "broadcast_in_dim")


def loops_with_cut_rows(jaxpr: Jaxpr) -> set[Atom]:
    """The first results of those whose rows are taken apart, and not just joined again."""
    users: dict[Atom, list[Equation | None]] = defaultdict(list)
    for equation in [*jaxpr.eqns, None]:
        for var in jaxprs.variables(equation.invars if equation else jaxpr.outvars):
            users[var].append(equation)

    def ends(var: Atom) -> Iterator[Equation | None]:
        for user in users[var]:
            is_same = user and user.primitive.name in ("squeeze", "broadcast_in_dim")
            yield from ends(user.outvars[0]) if user and is_same else [user]

    def is_cut(rows: Atom) -> bool:
        cuts = [user for user in users[rows] if user and user.primitive is lax.slice_p]
        starts = {cut.params["start_indices"][0] for cut in cuts}
        first, *others = [end for cut in cuts for end in ends(cut.outvars[0])] or [None]
        is_joined = first and first.primitive is lax.concatenate_p
        is_whole = len(starts) == rows.aval.shape[0] and all(end is first for end in others)
        return bool(cuts) and not (is_joined and is_whole)

    return {
        e.outvars[0]
        for e in jaxpr.eqns
        if e.primitive is loop_p
        and any(map(is_cut, e.outvars[len(Loop.of(e.invars, e.params).carries) :]))
    }


def keeps_each_trip(loop: Loop, plan: Plan) -> bool:
    """Whether it has no branch, and no carry whose value a later trip replaces."""
    inside = list(jaxprs.equations(loop.body))
    bodies = [loop.body, *(e.params["body"] for e in inside if e.primitive is loop_p)]
    if any(map(paths.is_mark, inside)) or any(map(loops_with_cut_rows, bodies)):
        return False
    for place, (old, new) in enumerate(zip(loop.carry_inputs, loop.carry_outputs, strict=True)):
        changes = plan.varies(new) or plan.is_serial(new)
        if changes and jnp.issubdtype(old.aval.dtype, jnp.inexact):
            if not jaxprs.depends_on(loop.body, [old])[1 + place]:
                return False
    return True


def has_backward_rules(loop: Loop) -> bool:
    """One that clips or prints must see each trip's gradient, even if its input is the same."""
    names = {equation.primitive.name for equation in jaxprs.equations(loop.body)}
    return not names.isdisjoint(("custom_vjp_call", "custom_lin", gradient_hook.NAME))
