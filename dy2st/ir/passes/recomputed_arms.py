"""A branch in a loop that reads large steady arrays, computed again for its gradient.

    for x in xs:
        if keep(x): h = tanh(w @ h + x)

JAX saves what an arm's derivative needs as a result of the branch, so the `scan` would store a copy
of `w` for each trip. A checkpoint saves the branch's operands, and `scan` keeps a steady one once.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.jaxprs import Atom, Equation, size_of
from dy2st.ir.primitives.gates import gate_p
from dy2st.ir.primitives.loop import Loop
from dy2st.ir.rewriting import Builder, rewrite

_FEWEST_ELEMENTS, _TIMES_THE_RESULTS = 256, 4
_KEEPING_THEIR_OWN = frozenset(("while", "scan", "custom_vjp_call", "custom_lin"))


def _checkpointed(alone: jaxprs.Jaxpr, *operands: Any) -> list[Any]:
    run = jax.checkpoint(functools.partial(widths.run, alone), prevent_cse=False)
    return list(run(*operands))


def with_recomputed_arms(loop: Loop) -> Loop:
    steady = set(loop.constant_inputs)

    def rule(builder: Builder, equation: Equation) -> list[Atom] | None:
        operands = jaxprs.variables(equation.invars)
        if equation.primitive is gate_p and equation.invars[0] in operands:
            steady.update(equation.outvars[:1] if equation.invars[0] in steady else ())
        if equation.primitive is not core.primitives.cond_p or equation.effects:
            return None
        limit = max(_FEWEST_ELEMENTS, _TIMES_THE_RESULTS * sum(map(size_of, equation.outvars)))
        if not any(var in steady and size_of(var) >= limit for var in operands):
            return None
        alone = jaxprs.build(operands, equation.outvars, [equation], loop.body)
        if any(e.primitive.name in _KEEPING_THEIR_OWN for e in jaxprs.equations(alone)):
            return None
        return builder.replace(equation, functools.partial(_checkpointed, alone), operands)

    return replace(loop, body=rewrite(loop.body, rule))
