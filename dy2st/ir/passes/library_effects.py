"""Keeping a library's own effects, such as `jax.debug.print`, from following an exception.

What comes after a possible `raise` is computed on every path. A mark in the graph says on what
condition Python would be there, and the few operations that act on the outside get a `cond`.
"""

import functools
from typing import Any

from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var, jaxprs_in_params

from dy2st.ir import widths
from dy2st.ir.jax_compat import ArrayType, Graph, equations, zeros

_MARK = "dy2st_reached"
_ACTING = frozenset(
    "addupdate swap check debug_callback debug_print io_callback pure_callback".split()
)


def mark(is_reached: Any) -> None:
    """It holds for what is traced from now on. None stands for always."""
    checkpoint_name(True if is_reached is None else is_reached, _MARK)


def acts(jaxpr: Any) -> bool:
    """Whether it has an effect, or a library's loop, which may never end on a rejected value."""
    return any(e.primitive.name in _ACTING for e in equations(jaxpr)) or _has_bare_loop(jaxpr)


def _has_bare_loop(jaxpr: Any) -> bool:
    """A staged `while` is inside a `custom_jvp`, and has its own mask."""
    others = [e for e in jaxpr.eqns if e.primitive.name != "custom_jvp_call"]
    inner = (nested for e in others for nested in jaxprs_in_params(e.params))
    return any(e.primitive.name == "while" for e in others) or any(map(_has_bare_loop, inner))


def _is_mark(equation: Any) -> bool:
    return bool(equation.primitive.name == "name" and equation.params["name"] == _MARK)


def without_marks(graph: Graph, *types: ArrayType) -> Graph:
    jaxpr = graph.jaxpr
    if not any(map(_is_mark, jaxpr.eqns)):
        return graph
    if acts(jaxpr):
        return Graph.trace(functools.partial(_replay, graph), *types)
    return Graph(jaxpr.replace(eqns=[e for e in jaxpr.eqns if not _is_mark(e)]), graph.constants)


def _replay(graph: Graph, *inputs: Any) -> list[Any]:
    jaxpr, is_reached = graph.jaxpr, None
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*graph.constants, *inputs], strict=True))
    info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    for equation in jaxpr.eqns:
        used = list(dict.fromkeys(var for var in equation.invars if isinstance(var, Var)))
        if _is_mark(equation):
            is_reached = values[used[0]] if used else None
            continue
        alone = jaxpr.replace(
            constvars=[], invars=used, outvars=equation.outvars, eqns=[equation], debug_info=info
        )
        run = functools.partial(widths.run, alone, *(values[var] for var in used))
        if is_reached is not None and acts(alone):
            results = lax.cond(is_reached, run, functools.partial(_blanks, equation))
        else:
            results = run()
        values.update(zip(equation.outvars, results, strict=True))
    return [values[var] if isinstance(var, Var) else var.val for var in jaxpr.outvars]


def _blanks(equation: Any) -> list[Any]:
    return [zeros(var.aval) for var in equation.outvars]
