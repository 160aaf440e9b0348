"""Keeping a library's own effects, such as `jax.debug.print`, from following an exception.

What comes after a possible `raise` is computed on every path. A mark in the graph says on what
condition Python would be there, and the few operations that act on the outside get a `cond`.
"""

import functools
from typing import Any

from jax import lax
from jax.ad_checkpoint import checkpoint_name

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import zeros
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.rewriting import Builder, rewrite, value_of

_MARK = "dy2st_reached"
ACTING = frozenset(
    "addupdate swap check debug_callback debug_print io_callback pure_callback".split()
)


def mark(is_reached: Any) -> None:
    """It holds for what is traced from now on. None stands for always."""
    checkpoint_name(True if is_reached is None else is_reached, _MARK)


def acts(jaxpr: Jaxpr) -> bool:
    """Whether it has an effect, or a library's loop, which may never end on a rejected value."""
    return any(map(_acts, jaxpr.eqns))


def _acts(equation: Equation, is_masked: bool = False) -> bool:
    name = equation.primitive.name
    # A staged `while` that has been lowered is inside a `custom_jvp`, and has its own mask.
    is_masked = is_masked or name == "custom_jvp_call"
    inner = (e for jaxpr in jaxprs.inner_jaxprs(equation) for e in jaxpr.eqns)
    is_bare_loop = name == "while" and not is_masked
    return name in ACTING or is_bare_loop or any(_acts(e, is_masked) for e in inner)


def _is_mark(equation: Equation) -> bool:
    return bool(equation.primitive.name == "name" and equation.params["name"] == _MARK)


def mask_effects(jaxpr: Jaxpr) -> Jaxpr:
    """Take the marks out of a jaxpr, and put a `cond` around each operation that needs one."""
    if not any(map(_is_mark, jaxpr.eqns)):
        return jaxpr
    condition: Atom = None

    def rule(builder: Builder, equation: Equation) -> list[Atom] | None:
        nonlocal condition
        if _is_mark(equation):
            condition = None if value_of(equation.invars[0]) else equation.invars[0]
            return list(equation.invars)
        if condition is None or not _acts(equation):
            return None
        inputs = jaxprs.variables(equation.invars)
        alone = jaxprs.build(inputs, equation.outvars, [equation], jaxpr)
        return builder.emit(functools.partial(_if_reached, alone), [condition, *inputs])

    return rewrite(jaxpr, rule)


def _if_reached(jaxpr: Jaxpr, is_reached: Any, *inputs: Any) -> list[Any]:
    def blanks() -> list[Any]:
        return [zeros(var.aval) for var in jaxpr.outvars]

    run = functools.partial(jaxprs.call_recording, widths.run, jaxpr, *inputs)
    return list(lax.cond(is_reached, run, blanks))
